"""The flags for limits and memory, and the commands for whoever is on call."""

import json
import os

import pytest

from llmretry.testing import Status

from ..commands import model, run


def test_status_shows_what_another_process_has_learned(serve, tmp_path):
    flags = ["--memory", tmp_path, "--name", "east", "--requests-per-minute", "6"]
    assert run("ask", "Hi", *flags, "--priority", "low", *model(serve("Hi")))[0] == 0
    [row] = json.loads(run("status", "--json", "--memory", tmp_path)[1])
    assert (row["name"], row["model"], row["health"]) == ("east", "m", "up")
    assert row["usual_start"] > 0
    code, out, _ = run("status", env=os.environ | {"LLMRETRY_MEMORY": str(tmp_path)})
    assert (code, out.splitlines()[1].split()[:2]) == (0, ["east", "m"])
    assert "left of 6 a minute" in out


def test_a_drained_model_is_asked_last_until_that_is_undone(serve, tmp_path):
    provider, config = serve(lambda request: request.json["model"]), tmp_path / "provider.yaml"
    config.write_text(f"model: openai:m\nmemory: {tmp_path}\n")
    client = provider.client(model="m", memory=tmp_path, fallbacks=["backup"])
    assert client.complete("Hi").text == "m"
    code, _, err = run("drain", "m", "--for", "60", "--config", config)
    assert (code, err) == (0, "llmretry: m is asked last for 60 s.\n")
    assert client.complete("Hi").text == "backup"
    assert [row["health"] for row in client.status()] == ["drained", "up"]
    assert "drained for" in run("status", "--memory", tmp_path)[1]
    run("drain", "m", "--for", "0", "--memory", tmp_path)
    assert client.complete("Hi").text == "m"


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["status"], 2, "LLMRETRY_MEMORY"),
        (["status", "--memory", "."], 0, "knows of no model"),
        (["drain", "typo", "--for", "5", "--memory", "."], 0, "no model of that name"),
        (["drain", "m", "--for", "nan", "--memory", "."], 2, "from 0 to"),
        (["drain", "m", "--for", "5", "--memory", "file"], 75, "cannot be used"),
        (["ask", "Hi", "-m", "openai:m", "--prices", "cheap"], 2, "input=1.25"),
    ],
)
def test_a_mistake_is_explained(tmp_path, arguments, code, words):
    (tmp_path / "file").touch()
    result = run(*arguments, cwd=tmp_path)
    assert (result[0], result[1], words in result[2]) == (code, "", True), result


@pytest.mark.parametrize("prices", ["input=1e6, output=0", '{"input": 1e6, "output": 0}'])
def test_a_replica_from_a_file_and_prices(serve, tmp_path, prices):
    replica = tmp_path / "west.yaml"
    replica.write_text(f"name: west\nmodel: m\nprotocol: chat\nbase_url: {serve('Hi').url}\n")
    flags = ["--replica", replica, "--prices", prices, *model(serve(Status(503)))]
    (tmp_path / "in.csv").write_text("prompt\nHi\n")
    assert run("batch", "in.csv", "out.jsonl", *flags, cwd=tmp_path)[0] == 0
    code, _, err = run("batch", "in.csv", "more.jsonl", "--max-cost", "1", *flags, cwd=tmp_path)
    assert (code, "cost budget" in err) == (1, True), err
