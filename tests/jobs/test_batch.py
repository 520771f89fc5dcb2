"""Batch jobs: nothing lost, and nothing paid for twice."""

import random
import signal
import sys
from datetime import UTC, datetime

import pytest

import llmretry
from llmretry.testing import Call, Pause, Stall, Status

from .jobs import rows


def test_a_line_of_output(job):
    job.scripts["a"] = ["Hi", Call("f", {"x": 1})]
    messages = [{"role": "user", "content": "a"}]
    job.write({"id": 7, "messages": messages, "system": "Be brief", "topic": "é", "text": "mine"})
    job.run(system="unused")
    [row] = rows(job.output)
    assert row.pop("fingerprint")
    assert row.pop("served_model") == "scripted"
    assert datetime.fromisoformat(row.pop("answered_at")).tzinfo == UTC
    assert row == {
        "format_version": 3,
        "provider_batch": None,
        "parsed": None,
        "max_tokens": None,
        "id": 7,
        "text": "Hi",
        "tool_calls": [{"id": "call_0_1", "name": "f", "arguments": {"x": 1}}],
        "finish_reason": "tool_calls",
        "usage": {
            "input_tokens": 10,
            "output_tokens": 2,
            "cached_tokens": None,
            "reasoning_tokens": None,
            "cache_write_tokens": None,
        },
        "model": "scripted",
        "topic": "é",
        "input_text": "mine",
    }
    assert job.provider.requests[0].json["messages"][0]["content"] == "Be brief"


def test_failures_go_beside_the_output_and_are_tried_again(job):
    job.write("a", "b", "c")
    job.scripts = {"b": Status(503), "c": []}
    job.run()
    assert job.answers() == {"a": "to a"}
    assert {row["id"]: row["error"] for row in rows(job.failed)} == {
        "b": "ProviderError",
        "c": "EmptyCompletion",
    }
    job.scripts = {}
    assert job.run() == ["b", "c"]
    assert (job.report.skipped, job.report.answered, job.failed.exists()) == (1, 2, False)
    assert job.run() == []


@pytest.mark.parametrize(
    "change", [{"model": "other"}, {"system": "New"}, {"seed": 0}, {"top_p": 1}, {"stop": "."}]
)
def test_a_changed_setting_sets_every_answer_aside(job, change):
    job.write("a", "b")
    job.run()
    before = job.output.read_bytes()
    assert (job.run(**change), job.report.superseded, len(job.answers())) == (["a", "b"], 2, 2)
    assert (job.run(), job.output.read_bytes()) == ([], before)


@pytest.mark.parametrize("ids", [True, False], ids=["with ids", "without"])
def test_a_changed_prompt_is_asked_again_and_its_old_answer_kept(job, ids):
    job.write("a", {"prompt": "old"} | ({"id": "x"} if ids else {}))
    job.run()
    job.write("a", {"prompt": "new"} | ({"id": "x"} if ids else {}))
    assert job.run() == ["new"]
    assert sorted(job.answers().values()) == ["to a", "to new"]
    assert job.paid_for() == ["to a", "to new", "to old"]


def test_a_changed_carried_field_is_updated_for_free(job):
    job.write({"id": 1, "prompt": "a", "label": "old"}, "b")
    job.run()
    job.write({"id": 1, "prompt": "a", "label": "new"})
    assert job.run() == []
    assert {row["id"]: row.get("label") for row in rows(job.output)} == {1: "new", "b": None}


def test_lines_without_ids_resume_after_reordering_and_extending(job):
    a, b, twin = {"prompt": "a"}, {"prompt": "b", "n": 1}, {"n": 2, "prompt": "b"}
    job.write(a, b, a)
    assert job.run() == ["a", "a", "b"]
    job.write(twin, b, a, a, a)
    assert job.run() == ["a", "b"]
    assert sorted(row.get("n", 0) for row in rows(job.output)) == [0, 0, 0, 1, 2]
    assert len(job.answers()) == 5


def test_a_last_line_torn_anywhere_is_mended(job):
    job.write("a", "b")
    job.run(concurrency=1)
    whole = job.output.read_bytes()
    for length in range(1, len(whole), 13):
        job.output.write_bytes(whole[:length])
        assert (job.run(), job.answers()) == ([], {"a": "to a", "b": "to b"})
        job.journal.unlink()
        job.output.write_bytes(whole[:length])
        assert len(job.run()) == 2 - whole[: length + 1].count(b"\n")
        assert job.answers() == {"a": "to a", "b": "to b"}


@pytest.mark.parametrize(
    "content",
    [
        b"notes",
        b'{"id": "a", "text": "mine"}\n',
        b'{"id": "a"',
        b'{"format_version": 2, "id": 1}\n',
        b'{"format_version": 4, "id": 1}\n',
    ],
)
def test_a_strangers_file_is_refused_untouched(job, content):
    job.write("a")
    for path in job.output, job.failed, job.superseded, job.journal:
        path.write_bytes(content)
        with pytest.raises(llmretry.ConfigError, match=r"untouched|later llmretry"):
            job.run()
        assert path.read_bytes() == content
        path.unlink()
    assert not job.provider.requests


def test_the_output_may_not_be_the_input(job):
    job.write("a")
    link_to = job.output.hardlink_to if sys.platform == "win32" else job.output.symlink_to
    link_to(job.source)
    with pytest.raises(llmretry.ConfigError, match="same file"):
        job.run()


@pytest.mark.parametrize("end", [b"\r\n\r\n", b"\r"])
def test_files_as_people_save_them(job, end):
    job.source.write_bytes(
        b'\xef\xbb\xbf\r\n{"id": 1, "prompt": "a"}\r\n \r\n{"prompt": "b\xe2\x80\xa8c"}'
    )
    assert job.run() == ["a", "b\u2028c"]
    job.output.write_bytes(b"\xef\xbb\xbf" + job.output.read_bytes().replace(b"\n", end))
    assert job.run() == []


def test_answers_that_have_run_together_are_not_taken_for_a_torn_line(job):
    job.write("a", "b")
    job.run()
    job.output.write_bytes(joined := job.output.read_bytes().replace(b"\n", b" "))
    with pytest.raises(llmretry.ConfigError, match="untouched"):
        job.run()
    assert job.output.read_bytes() == joined


def test_an_empty_input_sets_nothing_aside(job):
    job.write({"prompt": "a"})
    job.run()
    job.write()
    assert (job.run(), len(job.answers())) == ([], 1)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"prompt": "b"', "not valid JSON"),
        (b"id,prompt", "not valid JSON"),
        (b'[{"prompt": "b"}]', "not a JSON object"),
        (b'{"id": "1", "prompt": "b"}', "duplicate id '1', first used on line 1"),
        (b'{"Prompt": "b"}', "Rename it to 'prompt'"),
        (b'{"question": "b"}', '"prompt" or "messages"'),
        (b'{"prompt": " "}', "empty"),
        (b'{"id": [], "prompt": "b"}', '"id"'),
        (b'{"prompt": "b", "system": 1}', "system must be"),
        (b'{"messages": [{"role": "bot"}]}', "has the role"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
    ],
)
def test_the_whole_input_is_checked_before_anything_is_paid_for(job, line, words):
    job.source.write_bytes(b'{"id": 1, "prompt": "a"}\n\n' + line + b"\n")
    with pytest.raises(llmretry.ConfigError, match=f"line 3.*{words}"):
        job.run()
    assert (job.provider.requests, job.output.exists()) == ([], False)


def test_lines_that_failed_go_last_so_that_they_cannot_stop_every_run(job):
    job.write(*"abcdefghijk")
    job.scripts = dict.fromkeys("abcdefghij", Status(403))
    for _ in range(3):
        with pytest.raises(llmretry.AuthError):
            job.run(concurrency=1)
    assert list(job.answers()) == ["k"]
    assert [row["id"] for row in rows(job.failed)] == [*"efghijabcd"]


def test_a_bad_key_stops_the_run_and_keeps_what_came(job):
    job.write(*"abcdef")
    job.scripts["c"] = Status(401)
    with pytest.raises(llmretry.AuthError):
        job.run(concurrency=1)
    assert (list(job.answers()), len(job.provider.requests)) == (["a", "b"], 3)


@pytest.mark.parametrize(
    ("script", "code"), [([], 75), (Status(400), 1), (Status(401), 1), (["to b"], 0)]
)
def test_cron_hears_one_line_or_nothing(job, script, code):
    job.write("a", "b")
    job.scripts["b"] = script
    said, exit_code = job.command("--max-retries", "1", "--backoff-initial", "0")
    assert (len(said.splitlines()), exit_code) == (bool(code), code)


def test_a_second_run_leaves_at_once_and_sigterm_stops_the_first(job):
    job.write("a", "b")
    job.scripts["b"] = Stall()
    first = job.start("--concurrency", "1")
    request = job.provider.wait_for_requests(2, timeout=60)
    said, code = job.command()
    assert ("Another run" in said, code) == (True, 75)
    first.terminate()
    said = first.communicate()[0]
    if sys.platform != "win32":  # where that is a kill
        assert ("1 of 2 not done" in said, first.returncode) == (True, 130)
    assert request.hung_up.wait(10)
    assert (job.answers(), job.failed.exists()) == ({"a": "to a"}, False)


def test_max_time_ends_a_run(job):
    job.write("a")
    job.scripts["a"] = Stall()
    assert job.command("--max-time", "0.3")[1] == 75


@pytest.mark.posix
def test_a_full_disk_stops_the_run_and_leaves_whole_lines(job):
    import resource

    job.write(*map(str, range(100)))
    room = 200_000
    said, code = job.command(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    )
    assert (code, len(said.splitlines())) == (1, 1)
    assert said.startswith(f"llmretry: Cannot write {job.journal}: ")
    assert 0 < len(job.answers()) <= len(job.provider.requests) < 60
    kept = len(job.answers())
    assert len(job.run()) == 100 - kept


@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.soak)])
def test_killed_again_and_again_it_repeats_only_calls_in_flight(job, kills):
    prompts, rng = [str(number) for number in range(40 * kills)], random.Random(0)
    job.write(*prompts)
    job.scripts = {prompt: [Pause(rng.uniform(0.005, 0.03)), f"to {prompt}"] for prompt in prompts}
    for _ in range(kills):
        process = job.start("--concurrency", "4")
        job.provider.wait_for_requests(len(job.provider.requests) + rng.randint(1, 20), timeout=60)
        process.kill()
        process.communicate()
        assert process.returncode == (1 if sys.platform == "win32" else -signal.SIGKILL)
    job.run(concurrency=32)
    assert job.answers() == {prompt: f"to {prompt}" for prompt in prompts}
    assert len(job.provider.requests) <= len(prompts) + kills * 4
