"""What was paid for is not thrown away or bought twice, and the user is told what it cost."""

import multiprocessing
import os
import shutil
import signal
import threading
from itertools import count

import pytest
from pydantic import BaseModel, computed_field

import llmretry
from llmretry._jobs import stopping, work
from llmretry._jobs.stored import views
from llmretry.testing import Cut, Finish, Stall, Status

from ..support import PATIENCE, failure_of
from .jobs import FailsOn13, rows

MANY = [str(number) for number in range(60)]
FILTERED = Status(400, {"error": {"code": "content_filter"}})


@pytest.mark.parametrize("lines", [MANY, ["a", "b"]], ids=["many", "few"])
def test_a_mistyped_model_stops_early_and_touches_nothing(job, lines):
    job.write(*lines)
    job.run()
    before = job.output.read_bytes()
    for _ in range(2):
        sent = len(job.provider.requests)
        said, code = job.command("-m", "typo")
        assert (code, len(job.provider.requests) - sent < 12) == (1, True), said
        assert (job.output.read_bytes(), job.superseded.exists()) == (before, False)
    assert (job.run(), job.failed.exists()) == ([], False)


def test_a_sample_that_only_fails_names_the_cause(job):
    job.write(*"abcdef")
    said, code = job.command("-m", "typo", "--limit", "2")
    assert (code, "HTTP 404" in said, "2 of 6 failed" in said) == (1, True, True)


def test_answers_come_back_when_the_settings_do(job):
    job.write(*"abc")
    job.run(system="old", concurrency=1)
    before = job.output.read_bytes()
    assert job.run(system="new", limit=2) == ["a", "b"]
    assert (job.run(system="old"), job.output.read_bytes()) == ([], before)
    assert job.run(system="new") == ["c"]


def test_a_half_written_input_without_ids_costs_nothing(job):
    lines = [{"prompt": prompt} for prompt in "abcda"]
    job.write(*lines)
    job.run()
    job.write(*lines[:2])
    assert (job.run(), len(job.answers())) == ([], 2)
    job.write(*lines)
    assert (job.run(), len(job.answers()), job.superseded.exists()) == ([], 5, False)


def test_renumbered_rows_keep_their_answers(job):
    job.write(*({"id": n, "prompt": prompt} for n, prompt in enumerate("abc")))
    job.run()
    job.write(*({"id": n, "prompt": prompt} for n, prompt in enumerate("xabc")))
    assert job.run() == ["x"]
    assert job.answers() == {0: "to x", 1: "to a", 2: "to b", 3: "to c"}


def test_each_copy_of_a_repeated_prompt_gets_an_answer_of_its_own_back(job):
    turns = count()
    job.scripts["same"] = lambda _: f"answer {next(turns)}"
    job.write(*({"prompt": "same", "day": 1} for _ in range(3)))
    job.run()
    job.run(system="other", limit=1)
    job.write(*({"prompt": "same", "day": 2} for _ in range(4)))
    assert job.run() == ["same"]
    assert sorted(job.answers().values()) == [f"answer {turn}" for turn in (0, 1, 2, 4)]


def test_a_new_field_on_lines_without_ids_costs_nothing(job):
    job.scripts["b"] = FILTERED
    job.write({"prompt": "a"}, {"prompt": "b"})
    job.run()
    job.write({"prompt": "a", "team": "x"}, {"prompt": "b", "team": "y"})
    assert (job.run(), [row["team"] for row in rows(job.output)], job.report.held) == ([], ["x"], 1)


def test_a_higher_token_limit_redoes_only_what_was_cut(job):
    job.write(*"abcde")
    job.scripts = dict.fromkeys("bd", ("cut", Finish("length")))
    said, code = job.command("--max-tokens", "9")
    assert (code, "token limit cut 2 short" in said) == (0, True)
    assert (job.run(max_tokens=9), job.run(max_tokens=5), job.report.cut_short) == ([], [], 2)
    job.scripts = {}
    assert (job.run(max_tokens=99), job.report.cut_short) == (["b", "d"], 0)
    assert (job.run(max_tokens=9), job.run(), job.answers()["b"]) == ([], [], "to b")


@pytest.mark.parametrize(
    "script", ["Well", ["Well", Finish("content_filter")]], ids=["invalid", "filtered"]
)
def test_a_useless_answer_is_kept_and_not_bought_again(job, script):
    job.write("a", "b")
    job.scripts = {"a": "1", "b": script, "c": script}
    job.run(output=int)
    [row] = rows(job.failed)
    assert (row["text"], row["usage"]["input_tokens"], row["line"]) == ("Well", 10, 2)
    assert (job.run(output=int), job.report.failed, job.report.held) == ([], 1, 1)
    assert job.run(output=int, retry_failed=True) == ["b"]
    assert job.run(output=int, max_tokens=99) == ["b"]
    assert job.run(output=int, model="typo") == ["a", "b"]
    assert (job.run(output=int), rows(job.failed)[0]["text"]) == ([], "Well")
    job.write("a", {"id": "b", "prompt": "c"})
    assert job.run(output=int) == ["c"]
    job.write("a")
    job.run(output=int)
    job.write("a", "b")
    assert job.run(output=int) == []


def replace_as_sed_does(path):
    shutil.copy(path, path.with_name("copy"))
    path.with_name("copy").replace(path)


def save_an_old_copy_in_place(path):
    path.write_bytes(path.read_bytes().splitlines(keepends=True)[0])


@pytest.mark.parametrize("edit", [replace_as_sed_does, save_an_old_copy_in_place, os.remove])
@pytest.mark.parametrize("at", ["c", "e"], ids=["midway", "at the last line"])
def test_a_change_to_the_output_during_a_run_costs_no_answer(job, edit, at):
    job.write(*"abcde")
    job.after[at] = lambda: edit(job.output)
    job.run(concurrency=1)
    assert (sorted(job.answers()), len(job.provider.requests)) == ([*"abcde"], 5)


def test_a_new_time_alone_is_no_change_to_the_output(job):
    job.write(*"abcde")
    job.scripts = dict.fromkeys("bd", lambda _: os.utime(job.output, (1, 1)) or "Hi")
    assert len(job.run(concurrency=1)) == len(job.answers()) == 5


def test_an_input_that_is_overwritten_during_the_run_is_reported(job):
    job.write("a", "b")
    job.scripts["a"] = lambda _: job.write("a", "c", "d") or "to a"
    assert "changed during the run" in str(failure_of(job.run, concurrency=1))
    assert job.run() == ["c", "d"]


def test_a_typed_answer_that_was_cut_is_counted_and_redone_by_a_higher_limit(job):
    job.write("a", "b")
    job.scripts = {"a": "[1]", "b": ["[1,", Finish("length")]}
    for sent in ["a", "b"], []:
        assert (job.run(output=list[int], max_tokens=9), job.report.cut_short) == (sent, 1)
    assert job.run(output=list[int], max_tokens=99) == ["b"]


@pytest.mark.posix
def test_what_is_set_aside_is_as_private_as_the_output(job):
    job.write("a")
    job.run()
    job.output.chmod(0o600)
    job.run(system="new")
    assert {path.stat().st_mode & 0o777 for path in (job.output, job.journal)} == {0o600}


def test_ctrl_c_between_an_answer_and_its_write_loses_nothing(job, monkeypatch):
    record = work.Work.record

    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        record(*arguments, **options)

    job.write(*"abc")
    monkeypatch.setattr(work.Work, "record", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        job.run(concurrency=1)
    assert (job.answers(), caught.value.report.remaining) == ({"a": "to a"}, 2)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_error_in_on_event_loses_no_answer(job):
    def on_event(event):
        if event.type == "call_ended":
            raise KeyError

    job.write(*"abc")
    with pytest.raises(KeyError):
        llmretry.run_batch(
            job.provider.client(on_event=on_event), job.source, job.output, concurrency=1
        )
    assert job.answers() == {"a": "to a"}


def test_an_outage_is_probed_a_few_times_and_exits_75(job):
    job.write(*map(str, range(10_000)))
    job.scripts["*"] = Status(503)
    said, code = job.command("--backoff-initial", "0.001", "--max-retries", "2")
    assert (code, "calls in a row failed" in said) == (75, True)
    assert (4 + 3) * 3 <= len(job.provider.requests) <= (8 + 3 + 3) * 3


def test_a_run_goes_on_when_a_probe_is_answered(job):
    job.write(*MANY)
    job.scripts = dict.fromkeys(MANY[3:9], Status(503))
    job.run(concurrency=1)
    assert (job.report.answered, job.report.failed) == (54, 6)


def test_max_time_ends_the_pause_of_an_outage(job):
    job.write(*MANY)
    job.scripts["*"] = Status(503)
    client = job.provider.client(max_retries=0, backoff_initial=999, backoff_max=999)
    report = llmretry.run_batch(client, job.source, job.output, max_time=1, concurrency=1)
    assert (report.stopped_by, report.failed) == ("max_time", 4)


def test_lines_that_are_known_to_be_bad_do_not_stop_a_job_that_works(job):
    bad = [f"bad {number}" for number in range(130)]
    job.write(*bad[:10], "a", *bad[10:70], "b", *bad[70:])
    job.scripts = dict.fromkeys(bad, Status(400))
    for _ in range(2):
        job.run(concurrency=2)
        assert (job.report.failed, job.report.remaining) == (130, 0)


def test_the_report_counts_failed_and_abandoned_attempts(job):
    job.write("a", "b", "c")
    token, turns = llmretry.CancelToken(), count()
    job.scripts = {
        "a": lambda _: "to a" if next(turns) else ["to", Cut()],
        "b": [Finish("content_filter")],
        "c": ["to", Stall()],
    }

    def on_event(event):
        if event.type == "waiting":
            token.cancel()

    client = job.provider.client("anthropic", on_event=on_event)
    report = llmretry.run_batch(client, job.source, job.output, cancel=token)
    assert (report.usage.input_tokens, report.stopped_by) == (40, "cancel")


def test_a_run_that_is_stopped_by_an_error_still_tells_its_cost(job):
    job.write(*"abc")
    job.scripts["b"] = Status(401)
    assert failure_of(job.run, concurrency=1).report.usage.input_tokens == 10
    for path in job.output, job.failed, job.journal:
        path.unlink()
    assert "Used 10 input and 1 output tokens" in job.command("--concurrency", "1")[0]


def test_a_limit_is_a_sample_that_the_full_run_keeps(job):
    job.write(*"abcd")
    said, code = job.command("--limit", "3")
    assert (code, "1 of 4 not done" in said, job.run()) == (0, True, ["d"])


def test_the_clients_extra_body_is_a_setting_and_reask_is_not(job):
    job.write("a")
    job.run(extra_body={"user": "x"})
    for user, answered in ("x", 0), ("y", 1):
        client = job.provider.client(extra_body={"user": user})
        assert llmretry.run_batch(client, job.source, job.output, reask=1).answered == answered


def test_rows_that_are_dropped_before_renumbering_cost_nothing(job):
    job.scripts["b"] = FILTERED
    job.write(*({"id": n, "prompt": prompt} for n, prompt in enumerate("abcd")))
    job.run()
    job.write(*({"id": n, "prompt": prompt} for n, prompt in enumerate("bcd")))
    assert (job.run(), job.answers()) == ([], {1: "to c", 2: "to d", 3: "to d"})
    assert [row["id"] for row in rows(job.failed)] == [0]


def test_retrying_a_few_failures_at_a_time_goes_through_them_all(job):
    job.write(*"abcd")
    job.scripts["*"] = FILTERED
    job.run(concurrency=1)
    assert [job.run(retry_failed=True, limit=2) for _ in range(2)] == [["a", "b"], ["c", "d"]]


class Ratio(BaseModel):
    count: int

    @computed_field
    def share(self) -> float:
        return 1 / self.count


@pytest.mark.parametrize(
    ("output", "good", "bad"),
    [(None, "Hi", ["Half", Finish("content_filter")]), (Ratio, '{"count": 1}', ['{"count": 0}'])],
    ids=["cut by a filter", "cannot be written"],
)
def test_a_reply_that_makes_no_row_is_a_failure_that_is_held(job, output, good, bad):
    job.write("a", "b")
    job.scripts = {"a": bad, "b": good}
    job.run(output=output)
    [row] = rows(job.failed)
    assert (row["text"], row["usage"]["input_tokens"], list(job.answers())) == (bad[0], 10, ["b"])
    assert (job.run(output=output), job.report.held) == ([], 1)


def test_a_validator_that_raises_leaves_the_text_and_the_cost(job):
    job.write(*"abc")
    job.scripts = {"a": "1", "b": "13", "c": "3"}
    with pytest.raises(KeyError) as caught:
        job.run(output=FailsOn13, concurrency=1)
    assert (caught.value.report.usage.input_tokens, rows(job.failed)[0]["text"]) == (20, "13")
    assert job.run(output=int) == ["b", "c"]


def test_an_on_event_that_keeps_raising_loses_no_answer_and_no_count(job):
    together = threading.Barrier(3)

    def on_event(event):
        if event.type == "call_ended":
            raise KeyError

    def script(_):
        together.wait(PATIENCE)
        return "Hi"

    job.write(*"abc")
    job.scripts["*"] = script
    with pytest.raises(KeyError) as caught:
        llmretry.run_batch(job.provider.client(on_event=on_event), job.source, job.output)
    report = caught.value.report
    assert report.usage.input_tokens >= 10 * report.answered == 10 * len(job.answers()) > 0


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_was_forked_during_a_run_does_not_keep_its_lock(job):
    context = multiprocessing.get_context("fork")
    leave = context.Event()
    child = context.Process(target=leave.wait, args=(60,))

    def loader():
        child.start()
        yield {"prompt": "a"}

    job.output.touch()
    try:
        assert (job.run(source=loader()), job.run(source=[{"prompt": "a"}])) == (["a"], [])
    finally:
        leave.set()
        child.join()


@pytest.mark.posix
def test_a_failures_file_that_comes_back_is_as_private_as_the_output(job):
    job.write("a")
    job.output.touch(0o600)
    job.scripts["a"] = FILTERED
    job.run(system="old")
    job.scripts = {}
    job.run(system="new")
    job.run(system="old")
    assert job.failed.stat().st_mode & 0o777 == 0o600


def test_a_row_that_always_fails_does_not_keep_the_output_out_of_date(job):
    job.scripts["bad"] = Status(400)
    for prompts in ["a", "b", "c", "bad"], ["b", "a", "bad"]:
        job.write(*({"id": f"row {n}", "prompt": prompt} for n, prompt in enumerate(prompts)))
        job.run()
    assert job.answers() == {"row 0": "to b", "row 1": "to a"}


def test_a_long_rewrite_can_be_stopped_and_is_not_called_done(job, monkeypatch):
    job.write(*"abc")
    job.run(system="old")
    job.run(system="new")
    before = job.output.read_bytes()
    token, write = llmretry.CancelToken(), views.Views.write_output
    with monkeypatch.context() as patch:
        patch.setattr(stopping, "_ITEMS_PER_CHECKPOINT", 2)
        patch.setattr(views.Views, "write_output", lambda *both: token.cancel() or write(*both))
        job.run(system="old", cancel=token)
    assert (job.report.stopped_by, job.output.read_bytes()) == ("cancel", before)
    assert (job.run(system="old"), job.run(system="new")) == ([], [])


@pytest.mark.parametrize("step", ["append", "replace"])
def test_an_output_that_cannot_be_written_costs_no_answer(job, monkeypatch, step):
    def refuse(*_, **__):
        raise OSError(28, "No space left on device")

    job.write(*"ab")
    job.run(system="old")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space") as caught:
        patch.setattr(views.files, step, refuse)
        job.run(system="new", concurrency=1)
    assert caught.value.report.usage.input_tokens == 10 * caught.value.report.answered > 0
    job.run(system="new")
    assert (len(job.answers()), len(job.provider.requests)) == (2, 4)
