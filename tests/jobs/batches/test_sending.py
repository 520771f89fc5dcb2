"""A job through a Batch API is the same job."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import product

import pytest
from pydantic import BaseModel

from llmretry import (
    AuthError,
    BadRequest,
    CancelToken,
    Client,
    ConfigError,
    ProviderError,
    RateLimited,
)
from llmretry._jobs.batches import room, vendors
from llmretry._jobs.batches.options import batch_options, due_at
from llmretry.testing import Call, Finish, Pause, ReceivedRequest, ScriptedBatch, Stall, Status

from ..jobs import STORED, FailsOn13, rows
from .jobs import FORMS, ROWS, in_turn, sampled

PRICES = {"prices": {"input": 1e6, "output": 2e6}}  # a scripted answer costs 6 in a batch


class Label(BaseModel):
    label: int


@pytest.fixture
def limit_batches(monkeypatch):
    def limit(**terms):
        for name, (api, usual) in vendors._APIS.items():
            monkeypatch.setitem(vendors._APIS, name, (api, replace(usual, **terms)))

    return limit


def cron(job, most=60, **options):
    """Run without waiting until nothing is pending. Returns the last report."""
    for _ in range(most):
        if not job.run(wait=False, **options).pending:
            return job.report
    raise AssertionError("the job does not end")


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic", "gemini"])
def test_a_job_is_answered_at_half_the_price(job_on, protocol):
    job = job_on(protocol)
    report = job.run(client=PRICES)
    job.check_is_done()
    assert (report.answered, report.pending, report.stopped_by, report.cost) == (6, 0, None, 36)
    assert {row["provider_batch"] for row in rows(job.output)} == {job.batches[0].id}
    assert (job.run().skipped, len(job.batches)) == (6, 1)


def test_a_rows_request_is_that_of_a_live_call(job):
    options = {"system": "Be brief.", "output": Label, "max_tokens": 99, "temperature": 0}
    job.write({"id": 1, "prompt": 'é \r\n "\u2028'})
    job.scripts["*"] = '{"label": 1}'
    job.run(**options)
    job.run(client={"streaming": False}, batch_api=False, redo=[1], **options)
    in_batch, live = job.provider.requests
    assert in_batch.json == live.json


def test_equal_rows_are_separate_samples(job):
    job.write({"id": 1, "prompt": "a"}, {"id": 2, "prompt": "a"})
    job.scripts["a"] = in_turn("first", "second")
    cron(job)
    assert job.answers() == {1: "first", 2: "second"}


@pytest.mark.parametrize("protocol", sampled([(form,) for form in FORMS], [("chat",)]))
def test_the_same_command_submits_and_later_collects(job_on, protocol):
    job = job_on(protocol)

    def command(*flags):
        arguments = [sys.executable, "-m", "llmretry", *job.arguments(*flags)]
        done = subprocess.run(arguments, capture_output=True, text=True)
        return done.returncode, done.stderr

    job.batches.hold, job.scripts["b"] = True, Status(400)
    assert command("--batch-api", "--no-wait")[0] == 75
    code, said = command()
    assert (code, "6 are pending" in said) == (75, True)
    job.batches[0].run(3)
    assert command("--cancel")[0] == 0
    assert command("--batch-api", "--no-wait")[0] == 75
    job.batches[1].end()
    code, said = command("--batch-api", "--no-wait")
    assert (code, "1 of 6 failed" in said, len(job.answers())) == (1, True, 5)


@pytest.mark.parametrize(
    "options",
    [
        {"client": Client("mistral:m", base_url="http://127.0.0.1:1", api_key="key")},
        {"batch_api": False, "wait": False},
        {"batch_api": False, "finish_by": "06:00"},
        {"finish_by": "6"},
        {"finish_by": "25:00"},
        {"flex": True},
        {"max_cost": 1},
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_sent_or_written(job_on, options):
    job = job_on("chat")
    job.batches.before = lambda step, request: pytest.fail(step)
    with pytest.raises(ConfigError):
        job.run(**options)
    assert [*job.source.parent.iterdir()] == [job.source]


def test_a_dry_run_estimates_at_the_batch_price(job):
    live = job.run(client=PRICES, dry_run=True, batch_api=False).cost
    assert job.run(client=PRICES, dry_run=True).cost == live / 2
    assert job.batches == []


def test_a_job_is_split_by_rows_and_by_bytes(job, limit_batches):
    limit_batches(most_rows=4, most_bytes=4000)
    long, too_long = ["x" * 1600, "y" * 1600], "z" * 3000
    job.write(*ROWS, *long, too_long)
    report = job.run()
    job.check_is_done([*ROWS, *long])
    assert [len(batch.rows) for batch in job.batches] == [4, 3, 1]
    assert report.failures == {"bad request": 1}


@pytest.mark.parametrize(
    ("protocol", "waits"),
    sampled([*product(FORMS, [True, False])], [("chat", False), ("gemini", True)]),
)
def test_a_job_goes_on_under_the_cap_on_enqueued_tokens(job_on, protocol, waits):
    job, prompts = job_on(protocol), [f"row {number}" for number in range(200)]
    job.write(*prompts)
    job.batches.max_enqueued_tokens = 600
    job.run() if waits else cron(job)
    job.check_is_done(prompts)
    assert len(job.batches) < 70


def test_azure_may_refuse_a_create_for_lack_of_room(job_on):
    job = job_on("chat")
    job.once("before", "create", Status(400, {"error": {"code": "token_limit_exceeded"}}))
    job.run()
    job.check_is_done()


def test_a_queue_with_no_room_at_all_ends_the_run(job):
    job.batches.max_enqueued_tokens = 0
    with pytest.raises(RateLimited, match="no room"):
        job.run()
    assert job.batches.files == {}
    job.batches.max_enqueued_tokens = None
    job.run()
    job.check_is_done()


def test_the_room_grows_back():
    free, batches = room.after_refusal(None, ahead=0, size=200), 0
    while (size := room.next_size(free, 0, 10**6)) < 10**6:
        free, batches = room.after_success(free, size), batches + 1
    assert batches < 30


@pytest.mark.parametrize("how", ["expired", "cancelled"])
def test_the_finished_rows_of_a_batch_that_ended_early_are_kept(job, how):
    has_results = (job.protocol, how) != ("gemini", "expired")
    batch = job.submit()
    batch.run(4 * has_results)
    batch.end(how)
    job.run(client={"max_retries": 0})
    job.check_is_done()
    assert len(job.batches[1].rows) == 6 - 4 * has_results


def test_batches_that_never_run_do_not_go_on_for_ever(job):
    job.batches.hold = True
    job.batches.after = lambda step, request: (
        (step == "create" and job.batches[-1].end("expired")) or None
    )
    assert cron(job).failed == len(ROWS)
    assert len(job.batches) == 5


def test_a_batch_that_fails_at_the_server_is_sent_again(job):
    job.submit().end("failed")
    job.run()
    job.check_is_done()


def test_a_line_that_fails_a_batch_fails_alone(job_on):
    job = job_on("chat")
    batch = job.submit()
    batch._failure = {"code": "invalid_request", "message": "Bad line", "line": 2}
    batch.end("failed")
    assert job.run().failures == {"bad request": 1}
    job.check_is_done([prompt for prompt in ROWS if prompt != "b"])


@pytest.mark.parametrize("waits", [True, False])
def test_a_rows_error_is_judged_as_a_live_calls_is(job, waits):
    job.scripts = {
        "a": Status(400),
        "b": Status(500),
        "c": in_turn(Status(429), Finish(), "to c"),
        "d": ["cut", Finish("length")],
        "e": Finish("content_filter"),
        "f": Call("find", {"x": 1}),
    }
    client = {"max_retries": 2}
    report = job.run(client=client) if waits else cron(job, client=client)
    tries = [request.prompt for request in job.provider.requests]
    assert [tries.count(prompt) for prompt in ROWS] == [1, 3, 3, 1, 1, 1]
    assert job.answers() == {"c": "to c", "d": "cut", "f": ""}
    assert (report.failed, report.permanent_failures, report.cut_short) == (3, 2, 1)
    assert sorted(row["id"] for row in rows(job.failed)) == ["a", "b", "e"]
    job.scripts.clear()
    assert job.run().answered == 2  # but not the filtered row, which is held


def test_an_invalid_answer_is_asked_again_in_a_later_batch(job):
    job.write("a", "b")
    job.scripts["*"] = lambda request: (
        '{"label": 1}' if b'"a"' in request.body and request.prompt != "a" else "{}"
    )
    report = cron(job, output=Label, reask=2)
    [row] = rows(job.output)
    assert (row["id"], row["parsed"], row["usage"]["input_tokens"]) == ("a", {"label": 1}, 20)
    assert [len(batch.rows) for batch in job.batches] == [2, 2, 1]
    assert report.failures == {"invalid output": 1}


def test_a_form_that_the_server_refuses_is_changed_in_a_later_batch(job_on):
    job = job_on("chat")
    words = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    job.scripts["*"] = lambda request: (
        Status(400, {"error": {"message": words}})
        if "max_tokens" in request.json
        else f"to {request.prompt}"
    )
    job.run(max_tokens=9)
    job.check_is_done()


def test_a_validator_that_crashes_loses_no_answer(job):
    job.scripts = {"*": "1", "c": "13"}
    with pytest.raises(KeyError):
        job.run(output=FailsOn13)
    job.run(output=int)
    assert (len(job.answers()), len(job.batches)) == (6, 1)


def test_a_missing_attachment_fails_only_its_row(job):
    (job.source.parent / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(1 << 20))
    job.write({"id": "a", "scan": "a.png"}, {"id": "b", "scan": "b.png"})
    report = cron(job, template="Read it", attach="scan")
    assert (job.answers(), report.failed) == ({"a": "to Read it"}, 1)


def test_stopping_a_run_cancels_nothing(job):
    job.batches.hold, token = True, CancelToken()
    job.batches.before = lambda step, request: token.cancel() if step == "poll" else None
    report = job.run(cancel=token)
    assert (report.stopped_by, report.pending, job.batches[0].state) == ("cancel", 6, "running")
    assert job.run(max_time=0.2).stopped_by == "max_time"
    job.batches[0].end()
    job.run()
    job.check_is_done()


def test_cancelling_collects_what_was_done_and_sends_nothing(job):
    job.submit().run(2)
    report = job.run(cancel_batches=True)
    assert (report.answered, report.pending, report.remaining) == (2, 0, 4)
    job.check_is_done(ROWS[:2])


@pytest.mark.parametrize("waits", [True, False])
def test_at_the_time_to_finish_by_the_rest_goes_live(job, waits):
    job.submit(finish_by=datetime.now() + timedelta(hours=1)).run(2)
    job.run(finish_by=datetime.now() + timedelta(seconds=0.3 * waits), wait=waits)
    job.check_is_done()
    assert [bool(row["provider_batch"]) for row in rows(job.output)] == [True] * 2 + [False] * 4


@pytest.mark.parametrize(
    ("began", "now", "due"),
    [
        ("01 22:00", "01 22:00", "02 06:30"),
        ("01 22:00", "02 06:31", "02 06:30"),
        ("02 06:31", "02 06:31", "03 06:30"),
        ("01 22:00", "02 22:00", "03 06:30"),
    ],
)
def test_a_time_of_day_does_not_move_on_for_a_run_just_after_it(began, now, due):
    began, now, due = (
        datetime.fromisoformat(f"2027-02-{t}").timestamp() for t in (began, now, due)
    )
    options = batch_options(batch_api=True, wait=True, cancel=False, finish_by="6:30", tell=print)
    assert due_at(options.finish_by, began, now) == due


@pytest.mark.parametrize("max_tokens", [1, None])
def test_one_budget_holds_for_all_the_runs_of_a_round(job, max_tokens):
    job.write(*map(str, range(100)))
    report = cron(job, client=PRICES, max_cost=200, max_tokens=max_tokens)
    assert report.stopped_by == "max_cost"
    assert (150 if max_tokens else 0) <= 6 * len(job.batches.billed) <= 200


def test_with_nothing_to_go_by_a_sample_shows_what_an_answer_costs(job):
    job.write(*map(str, range(100)))
    job.scripts["*"] = ["long", Finish(output_tokens=2000)]
    assert job.run(token_budget=40_000).stopped_by == "token_budget"
    assert 30_000 < 2010 * len(job.batches.billed) <= 40_000


def test_the_rest_that_goes_live_is_under_the_same_budget(job):
    job.write(*map(str, range(20)))
    options = {"client": PRICES, "max_cost": 100, "max_tokens": 1, "wait": False}
    job.run(**options)
    job.run(**options)
    assert job.run(finish_by=datetime.now(), **options).stopped_by == "max_cost"
    live = len(job.provider.requests) - len(job.batches.billed)
    assert 6 * len(job.batches.billed) + 12 * live <= 100


@pytest.mark.parametrize("failing", ["poll", "upload"])
def test_an_outage_does_not_renew_the_budget(job_on, failing):
    job, options = job_on("chat"), {"client": PRICES, "max_cost": 200, "max_tokens": 1}
    job.write(*map(str, range(100)))
    job.submit(limit=10, **options).end()
    job.batches.before = lambda step, request: Status(503) if step in (failing, "upload") else None
    with pytest.raises(ProviderError):
        job.run(wait=False, **options)
    job.batches.before = None
    assert cron(job, **options).stopped_by == "max_cost"
    assert 6 * len(job.batches.billed) <= 200


def test_a_cancel_that_is_refused_at_first_is_asked_for_again(job):
    job.submit().run(2)
    job.once("before", "cancel", Status(409))
    job.run(cancel_batches=True)
    job.check_is_done(ROWS[:2])


def test_a_limit_and_a_redo_hold_for_all_the_runs_of_a_round(job):
    assert cron(job, limit=2).stopped_by == "limit"
    job.check_is_done(ROWS[:2])
    job.scripts["b"] = in_turn(Status(500), "to b")
    cron(job, limit=2, redo=["a", "b"])
    assert job.billed() == {"a": 2, "b": 2}


def test_a_short_outage_does_not_end_a_run_that_waits(job):
    job.submit().end()
    faults = [Status(503)] * 3
    job.batches.before = lambda step, request: faults.pop() if faults else None
    job.run(client={"max_retries": 0})
    job.check_is_done()


def test_a_download_that_stalls_is_tried_again_and_one_that_flows_is_not_cut(job_on):
    job = job_on("gemini")
    job.submit().end()
    tries = []

    def slowly(step, request):
        if step == "download":
            tries.append(request)
            lines = [*job.batches.files.values()][-1].splitlines(True)
            steps = [step for line in lines for step in (line, Pause(0.15))]
            return steps if len(tries) > 1 else [lines[0], Stall()]
        return None

    job.batches.before = slowly
    job.run(client={"idle_timeout": 0.6, "request_timeout": 0.6})
    job.check_is_done()


def test_the_key_is_in_no_error_and_no_file(job):
    key = "sk-a-very-secret-key-0123456789"
    echo = {"error": {"message": f"Bad key {key}", "type": "invalid_request_error", "code": 400}}
    job.scripts["a"] = Status(400, echo)
    job.once("before", "create", Status(401, echo))
    with pytest.raises(AuthError, match="redacted") as caught:
        job.run(client={"api_key": key})
    assert (caught.value.report.pending, job.batches.files) == (0, {})
    job.run(client={"api_key": key})
    assert "[redacted]" in job.failed.read_text()
    assert not any(key.encode() in path.read_bytes() for path in job.source.parent.iterdir())


def test_the_key_follows_no_address_to_another_origin(job, serve):
    elsewhere, seen = serve("no"), []
    elsewhere.batches.before = lambda step, request: seen.append(request)
    job.provider.url, ours = elsewhere.url, {"base_url": job.provider.url}  # as its responses say
    away = Status(302, headers={"Location": f"{elsewhere.url}/v1/files/x/content"})
    job.once("before", "download", away)
    with pytest.raises(Exception, match="Redirects are not followed"):
        job.run(client=ours)
    job.run(client=ours)
    job.check_is_done()
    assert seen == []


def test_a_download_follows_a_redirect_within_the_origin(job):
    def redirect(step, request):
        if step == "download" and not request.path.startswith("/download"):
            return Status(302, headers={"Location": f"{job.provider.url}/download{request.path}"})
        return None

    job.batches.before = redirect
    job.run()
    job.check_is_done()


def test_a_file_that_is_not_there_yet_is_waited_for(job_on):
    job, steps = job_on("chat"), []
    not_yet = [Status(400, {"error": {"message": "Cannot find file file-1"}})]

    def importing(step, request):
        steps.append(step)
        if step == "upload":
            return Status(200, {"id": [*job.batches.files][-1], "status": "pending"})
        return None

    job.batches.after = importing
    job.batches.before = lambda step, request: (
        (not_yet and step == "create" and not_yet.pop()) or None
    )
    job.run()
    job.check_is_done()
    assert steps[:3] == ["upload", "poll", "create"]


def test_files_that_could_not_be_deleted_are_deleted_by_the_next_run(job, caplog):
    job.batches.before = lambda step, request: Status(503) if step == "delete" else None
    assert job.run().answered == 6
    assert "not deleted yet" in caplog.text
    job.batches.before = None
    job.run()
    job.check_is_done()


def test_progress_is_shown_while_waiting(job_on, capsys):
    job = job_on("chat")
    job.submit().run(2)
    job.run(progress=True, max_time=0.3)
    assert capsys.readouterr().err.count("6 are pending in 1 batch, where 2 have run.") == 1


def test_a_stored_journal_with_pending_batches_is_collected(job_on):
    """It has a running batch, one whose create got no answer, and a row that is being reasked."""
    job = job_on("chat")
    shutil.copy(STORED / "batch-journal-1-pending.sqlite", job.journal)
    job.scripts["*"], job.batches.hold = '{"label": 1}', True
    for stored in json.loads((STORED / "batch-journal-1-pending.json").read_text()):
        requests = {
            row_id: ReceivedRequest("chat", "", {}, body, 0)
            for row_id, body in stored["rows"].items()
        }
        job.batches.append(ScriptedBatch(job.batches, stored["id"], requests, stored["given"]))
        job.batches[-1].end()
    report = job.run(output=Label, reask=1, wait=False)
    assert (report.skipped, report.answered, len(job.batches)) == (1, 5, 2)
    usage = {row["id"]: row["usage"]["input_tokens"] for row in rows(job.output)}
    assert usage == dict.fromkeys(ROWS, 10) | {"b": 20}


def test_results_that_are_not_there_yet_are_asked_for_again(job):
    job.once("before", "download", Status(404))
    cron(job)
    job.check_is_done()


def test_a_server_with_no_batch_api_is_named_as_the_cause(job):
    job.batches.before = lambda step, request: Status(404)
    with pytest.raises(BadRequest, match="no Batch API"):
        job.run()
    assert job.run(batch_api=False).answered == len(ROWS)


def test_a_row_that_is_too_large_for_a_gateway_fails_alone(job):
    job.write("a", "x" * 5000, "b")
    job.batches.before = lambda step, request: Status(413) if len(request.body) > 5000 else None
    assert job.run().failures == {"bad request": 1}
    job.check_is_done(["a", "b"])


def test_a_batch_api_leaves_no_mark_on_live_calls(job):
    events = []
    client = job.provider.client(job.protocol, on_event=events.append, max_retries=0)
    job.batches.before = lambda step, request: Status(503)
    with pytest.raises(ProviderError):
        job.run(client=client)
    assert events == [] and not client._models[0].known.is_down


@pytest.mark.parametrize("protocol", sampled([(form,) for form in FORMS], [("anthropic",)]))
def test_a_large_rebuy_is_asked_for_once_in_a_round(job_on, protocol):
    job = job_on(protocol)
    job.write(*map(str, range(300)))
    job.run()
    job.batches.max_enqueued_tokens = 2000
    job.run(system="new", redo=True, wait=False)
    assert cron(job, system="new").remaining == 0
    assert set(job.billed().values()) == {2}
    with pytest.raises(ConfigError, match="--redo"):
        job.run(system="newer")


def test_long_rows_are_not_held_in_memory(job_on):
    job = job_on("chat")
    job.write(*({"id": n, "prompt": str(n), "notes": "x" * 500_000} for n in range(100)))
    job.submit().end()
    tracemalloc.start()
    try:
        assert job.run().answered == 100
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()
