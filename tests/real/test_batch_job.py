"""The manual's labelling job: a CSV, a sample, the full run, a kill, a rerun and a table."""

import csv
import json
import os
import re
import shlex
import shutil
import signal
from pathlib import Path

from tests.commands import run, start
from tests.hosts.processes import EXAMPLES
from tests.support import eventually

from .servers import KEY


def the_manuals_arguments(url):
    manual = (EXAMPLES.parent / "batch.rst").read_text().replace("\\\n", "")
    command = re.search(r'label\(\) \{ llmretry (.*) "\$@"; \}', manual)[1]
    return shlex.split(command.replace("http://127.0.0.1:8080", url))


def answers():
    return Path("out.jsonl").read_bytes().splitlines()


def test_the_labelling_job(llama, tmp_path, monkeypatch):
    for name in "tickets.csv", "label.json":
        shutil.copy(EXAMPLES / name, tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("LLAMA_API_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    job = the_manuals_arguments(llama.url)
    assert f"{llama.url}/v1" in job
    assert "Would send 20 of 20" in run(*job, "--dry-run")[2]

    code, _, said = run(*job, "--limit", "5")
    print(said)
    assert (code, len(answers()), "15 of 20 not done" in said) == (0, 5, True)

    with start(*job) as process:
        eventually(lambda: len(answers()) >= 8)
        process.kill()
    before = answers()
    assert (process.returncode, len(before) < 20) == (-signal.SIGKILL, True)

    assert run(*job) == (0, "", "")
    assert answers()[: len(before)] == before
    rows = [json.loads(line) for line in answers()]
    assert sorted(row["id"] for row in rows) == [f"{number:03}" for number in range(1, 21)]
    assert {row["parsed"]["label"] for row in rows} <= {"bug", "question", "praise"}
    assert all(row["usage"]["input_tokens"] and row["usage"]["output_tokens"] for row in rows)

    llama.kill()  # a finished job needs no server
    assert run(*job) == (0, "", "")
    with Path("labels.csv").open(encoding="utf-8-sig", newline="") as file:
        table = {row["id"]: (row["label"], row["status"]) for row in csv.DictReader(file)}
    assert table == {row["id"]: (row["parsed"]["label"], "answered") for row in rows}
    assert list(table) == sorted(table)
