"""The command line, as a shell or a terminal sees it."""

import json
import os
import signal
import subprocess

import pytest

from llmretry.testing import Call, Cut, Finish, Pause, Reasoning, Stall, Status

from .commands import model, on_a_terminal, run, start
from .support import PATIENCE


def test_the_answer_goes_to_stdout_and_each_retry_once_to_stderr(serve):
    provider = serve(Status(503), ["Hé", "llo"])
    flags = ["--system", "Be brief", "--api-key-env", "MY_KEY", *model(provider)]
    environment = os.environ | {"MY_KEY": "k", "LC_ALL": "C"}
    code, out, err = run("ask", "Sum up", *flags, stdin=b"\xef\xbb\xbfpiped", env=environment)
    assert (code, out, err.count("retry 1/5")) == (0, "Héllo\n", 1)
    request = provider.requests[0]
    assert (request.prompt, request.headers["authorization"]) == ("Sum up\n\npiped", "Bearer k")


def test_json_and_a_fallback(serve):
    provider = serve(["One", Cut()], "Two")
    code, out, _ = run("ask", "Hi", "--json", "--fallback", "backup", *model(provider))
    assert (code, json.loads(out)["text"], json.loads(out)["model"]) == (0, "Two", "backup")


@pytest.mark.parametrize(
    ("script", "flags", "code", "words"),
    [
        (Status(401), [], 1, "Check the API key"),
        (Status(503), ["--max-retries", "0"], 75, "HTTP 503"),
        (Stall(), ["--max-retries", "0", "--start-timeout", "0.1"], 75, "raise start_timeout"),
        (["Hi", Cut()], ["--idle-timeout", "none"], 75, "closed"),
        (["Hi", Finish("length")], [], 0, "token limit"),
        ("Hi", ["--start-timeout", "0"], 2, "start_timeout must be"),
        ("Hi", ["--api-key-env", "NOT_SET_ANYWHERE"], 2, "NOT_SET_ANYWHERE"),
        ("Hi", ["--api-key", "sk-secret"], 2, "--api-key-env"),
        ("Hi", ["--api-key-env", "sk-secret"], 2, "--api-key-env"),
        ("Hi", ["--config", "no-such.yaml"], 2, "no-such.yaml"),
    ],
)
def test_exit_codes_and_one_line_of_why(serve, script, flags, code, words):
    exit_code, _, err = run("ask", "Hi", *model(serve(script)), *flags)
    assert (exit_code, len(err.splitlines())) == (code, 1)
    assert words in err
    assert "sk-secret" not in err


def test_no_prompt_is_a_usage_error(serve):
    assert run("ask", *model(serve("Hi")))[0] == 2


@pytest.mark.posix
def test_ctrl_c_is_quiet_and_hangs_up(serve):
    provider = serve(Stall())
    process = start("ask", "Hi", *model(provider))
    request = provider.wait_for_requests(timeout=60)
    process.send_signal(signal.SIGINT)
    assert b"Traceback" not in process.communicate()[1]
    assert (process.returncode, request.hung_up.wait(PATIENCE)) == (130, True)


def test_a_closed_pipe_is_quiet(serve):
    provider = serve(lambda _: (step for _ in range(9999) for step in ("word\n", Pause(0.01))))
    with start("ask", "Hi", *model(provider)) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.posix
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_control_sequences_never_reach_a_terminal(serve, flags):
    attack = "a\x1b]0;title\x07\x9b2J\x08"
    provider = serve(attack, Status(400, {"error": {"message": attack}}), attack)
    for _ in range(2):
        assert not {*on_a_terminal("ask", "Hi", *flags, *model(provider))} & {*"\x1b\x07\x9b\x08"}
    assert run("ask", "Hi", *model(provider))[1] == attack + "\n"  # a file gets the exact text


@pytest.mark.posix
def test_a_terminal_shows_one_live_line_that_clears_before_the_answer(serve):
    provider = serve(Stall(), "The answer")
    shown = on_a_terminal("ask", "Hi", *model(provider), "--start-timeout", "1.5")
    assert "\rwaiting for model 1s / 1.5s" in shown
    assert shown.count("start timeout, retry 1/5") == 1
    *_, blanked, answer, _ = shown.split("\r")
    assert (blanked.strip(), answer, shown.count("\n")) == ("", "The answer", 1)


@pytest.mark.posix
def test_reasoning_that_is_not_printed_is_not_a_silent_screen(serve):
    thoughts = [step for _ in range(16) for step in (Reasoning("Hm"), Pause(0.1))]
    shown = on_a_terminal("ask", "Hi", *model(serve([*thoughts, "The ", Pause(1.2), "answer"])))
    assert "model is thinking 1s" in shown
    assert shown.endswith("\rThe answer\r\n")  # and the pause in it was not drawn over it


def test_elsewhere_waits_are_plain_lines(serve):
    err = run("ask", "Hi", *model(serve([Pause(1.5), "Hi"])))[2]
    assert err == "waiting for model 1s / 60s\n"


def test_a_silent_stdin_does_not_outlast_the_total_timeout(serve):
    provider = serve("Hi")
    with start(
        "ask", "Hi", *model(provider), "--total-timeout", "0.2", stdin=subprocess.PIPE
    ) as ask:
        assert (ask.wait(60), f"<{os.devnull}".encode() in ask.stderr.read()) == (75, True)
    assert not provider.requests


def test_a_schema_makes_the_answer_valid_json(serve, tmp_path):
    (tmp_path / "s.json").write_text('{"type": "array"}')
    flags = "--schema", tmp_path / "s.json", "--reask", "1"
    assert run("ask", "Hi", *model(serve("Well", "[1]")), *flags)[:2] == (0, "[1]\n")


@pytest.mark.parametrize(("flags", "is_said"), [([], True), (["--json"], False)])
def test_an_answer_with_no_text_points_to_json(serve, flags, is_said):
    code, _, err = run("ask", "Hi", *model(serve([Call("look")])), *flags)
    assert (code, "Use --json" in err) == (0, is_said)
