"""Whenever the process dies or a response is lost, each row is billed once and none is lost."""

import subprocess
import sys
from itertools import count, product

import pytest

from llmretry import Client, ConfigError, LLMError, TruncatedStream
from llmretry._jobs.batches import courier, sender
from llmretry.testing import Cut, Hang, Reset, Status

from ..jobs import rows
from .jobs import FORMS, ROWS, BatchJob, in_turn, sampled

DIE_AT_A_COMMIT = """
import os, sys
from llmretry._jobs.stored.journal import Journal
from llmretry.cli import main

left, commit = int(sys.argv.pop(1)), Journal.commit

def commit_and_die(self, **options):
    global left
    commit(self, **options)
    if (left := left - 1) < 0:
        os._exit(9)

Journal.commit = commit_and_die
sys.exit(main())
"""


def each_turn(tmp_path, protocol):
    """A new job for each number. One row fails once, so that there is a second batch."""
    for turn in count():
        (folder := tmp_path / str(turn)).mkdir()
        job = BatchJob(folder, protocol)
        job.scripts["c"] = in_turn(Status(500), "to c")
        with job.provider:
            yield turn, job


def at_step(job, when, turn, act):
    """Call `act` at one request of the Batch API. Returns a list, which then has its step."""
    steps, met = count(), []

    def hook(step, request):
        if next(steps) == turn:
            met.append(step)
            return act()
        return None

    setattr(job.batches, when, hook)
    return met


FAULTS = [
    *(("before", fault) for fault in (Reset(), Status(500), Status(429, retry_after=0.001))),
    *(("after", fault) for fault in (Reset(), Cut(), Status(502), Status(408))),
]


@pytest.mark.parametrize(
    ("protocol", "when", "fault"),
    sampled(
        [(protocol, *fault) for protocol, fault in product(FORMS, FAULTS)],
        [("chat", "after", Reset()), ("anthropic", "after", Cut())],
    ),
    ids=str,
)
def test_a_fault_at_each_step(tmp_path, protocol, when, fault):
    steps = set()
    for turn, job in each_turn(tmp_path, protocol):
        met = at_step(job, when, turn, lambda: fault)
        job.run()
        job.check_is_done()
        if not met:
            break
        steps.update(met)
    assert steps >= {"create", "poll", "download", "delete"}


def test_a_kill_as_the_provider_makes_the_batch(job_on):
    job = job_on("anthropic")
    job.batches.after = lambda step, request: (
        (process.kill() or Hang()) if step == "create" else None
    )
    process = subprocess.Popen([sys.executable, "-m", "llmretry", *job.arguments("--batch-api")])
    assert process.wait()
    job.batches.after = None
    job.run()
    job.check_is_done()


@pytest.mark.soak
@pytest.mark.parametrize("protocol", FORMS)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_kill_at_each_step(tmp_path, protocol, when):
    for turn, job in each_turn(tmp_path, protocol):
        job.scripts.clear()
        running = []
        met = at_step(job, when, turn, lambda running=running: running[0].kill() or Hang())
        running.append(
            subprocess.Popen([sys.executable, "-m", "llmretry", *job.arguments("--batch-api")])
        )
        assert bool(running[0].wait()) == bool(met)
        job.run()
        job.check_is_done()
        if not met:
            break
    assert turn >= 5


@pytest.mark.soak
@pytest.mark.parametrize("protocol", FORMS)
def test_a_kill_after_each_commit(tmp_path, protocol):
    for turn, job in each_turn(tmp_path, protocol):
        job.scripts.clear()
        command = [sys.executable, "-c", DIE_AT_A_COMMIT, str(turn), *job.arguments("--batch-api")]
        code = subprocess.run(command).returncode
        job.run()
        job.check_is_done()
        if code != 9:
            break
    assert (code, turn >= 7) == (0, True)


def test_a_create_that_times_out_is_found_and_not_sent_again(job):
    job.once("after", "create", Hang())
    job.run(client={"request_timeout": 0.5})
    job.check_is_done()
    assert len(job.batches) == 1


def others_batch(job, folder, prompts):
    """A batch that another job makes with the same key."""
    folder.mkdir()
    other = BatchJob(folder, job.protocol)
    other.provider.close()
    other.provider, other.batches = job.provider, job.batches
    other.write(*prompts)
    return other.submit()


def lose_create_and_list(job, when):
    job.batches.hold, lost = True, []

    def hook(step, request):
        lost.extend([step] if step == "create" else [])
        return Reset() if lost else None

    setattr(job.batches, when, hook)
    with pytest.raises(LLMError, match="stay pending"):
        job.run(wait=False)
    job.batches.before = job.batches.after = None
    job.batches.hold = False


def test_a_lost_batch_is_found_on_a_later_page(job):
    lose_create_and_list(job, "after")
    ours = job.batches[0]
    for number in range(250):
        given = ours._given | {"metadata": None, "input_file_id": "f", "displayName": str(number)}
        job.batches.append(job.batches._new(ours.id[:-16], {}, given))
    ours.end()
    job.run()
    job.check_is_done()


def test_a_batch_that_the_list_does_not_show_yet_is_waited_for(job, monkeypatch, caplog):
    monkeypatch.setattr(courier, "LIST_DELAY", 30)
    empty = {} if job.protocol == "gemini" else {"data": [], "has_more": False}
    job.batches.before = lambda step, request: Status(200, empty) if step == "list" else None
    job.once("after", "create", Reset())
    for _ in range(2):
        assert job.run(wait=False).pending == len(ROWS)
    assert "in doubt" in caplog.text
    job.batches.before = None
    job.run()
    job.check_is_done()


@pytest.mark.parametrize("ours_arrived", [True, False])
def test_a_twin_at_anthropic_is_left_alone(job_on, tmp_path, ours_arrived, caplog):
    job = job_on("anthropic")
    lose_create_and_list(job, "after" if ours_arrived else "before")
    twin = others_batch(job, tmp_path / "other", "uvwxyz")
    assert job.run(cancel_batches=True).pending == len(ROWS)
    assert job.run(wait=False).pending == len(ROWS)
    assert "in doubt" in caplog.text
    assert {batch.state for batch in job.batches} == {"running"}
    for batch in job.batches:
        batch.end()
    job.run()
    assert job.answers() == {prompt: f"to {prompt}" for prompt in ROWS}
    assert set(job.billed().values()) == {1}
    assert not twin._is_deleted


def test_batches_from_before_and_after_do_not_prolong_the_doubt(job_on, tmp_path):
    job = job_on("anthropic")
    others_batch(job, tmp_path / "earlier", "uvwxyz")
    lose_create_and_list(job, "before")
    twin = others_batch(job, tmp_path / "twin", "uvwxyz")
    job.run(wait=False)
    others_batch(job, tmp_path / "later", "uvwxyz")
    twin.end()
    assert job.run().answered == len(ROWS)


def test_another_key_cannot_prove_that_a_batch_never_arrived(job):
    lose_create_and_list(job, "before")
    with pytest.raises(ConfigError, match="same account"):
        job.run(client={"api_key": "another-key"})
    assert job.batches == []
    job.run()
    job.check_is_done()


def test_a_new_key_of_the_same_account_collects(job):
    job.submit().end()
    job.run(client={"api_key": "another-key"})
    job.check_is_done()


def test_a_batch_at_another_address_stays_pending_and_gets_no_key(job, serve):
    job.submit().end()
    elsewhere, seen = serve("no"), []
    job.batches.before = lambda step, request: seen.append(request)
    with pytest.raises(ConfigError, match=f"stay pending.*{job.provider.url}") as caught:
        job.run(client={"base_url": elsewhere.url, "api_key": "another-key"})
    assert (caught.value.report.pending, seen, elsewhere.requests) == (len(ROWS), [], [])
    job.run()
    job.check_is_done()


def test_a_batch_that_is_lost_for_good_is_given_up_only_on_request(job):
    job.submit()
    job.batches.clear()
    with pytest.raises(ConfigError, match="--cancel --redo"):
        job.run(cancel_batches=True)
    assert job.run(cancel_batches=True, redo=True).pending == 0
    assert job.run().answered == len(ROWS)


def test_another_model_collects_the_old_batch_and_keeps_its_answers(job):
    job.submit().end()
    job.scripts["*"] = "new"
    report = job.run(client={"model": "other"})
    assert set(job.answers().values()) == {"new"}
    assert set(report.usage_by_model) == {"scripted", "other"}
    before = job.billed()
    job.run(batch_api=False)
    assert (job.answers(), job.billed()) == ({p: f"to {p}" for p in ROWS}, before)


def test_another_provider_collects_with_the_old_providers_own_key(job_on, serve, monkeypatch):
    job, keys = job_on("anthropic"), set()
    monkeypatch.setenv("ANTHROPIC_BASE_URL", job.provider.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key-of-anthropic")
    job.batches.before = lambda step, request: keys.add(request.headers.get("x-api-key"))
    with Client("anthropic:old") as client:
        job.submit(client=client).end()
    with Client("groq:new", base_url=serve("new").url, api_key="key-of-groq") as client:
        job.run(client=client)
    assert job.paid_for() == ["new"] * len(ROWS) + [f"to {p}" for p in ROWS]
    assert keys == {"key-of-anthropic"}


def test_a_large_rebuy_of_pending_rows_has_to_be_asked_for(job):
    job.write(*map(str, range(101)))
    job.submit()
    with pytest.raises(ConfigError, match="the model changed"):
        job.run(client={"model": "other"})
    assert job.run(client={"model": "other"}, cancel_batches=True).pending == 0
    assert [batch.state for batch in job.batches] == ["cancelled"]


def test_a_row_that_was_edited_while_pending_gets_no_stale_answer(job):
    job.submit().end()
    job.write({"id": "a", "prompt": "edited"}, *ROWS[1:])
    job.run(wait=False)
    assert "a" not in job.answers()
    job.run()
    assert job.answers()["a"] == "to edited"
    job.write(*ROWS)
    job.run()
    assert job.answers()["a"] == "to a" and set(job.billed().values()) == {1}


def test_rows_that_change_ids_while_pending_get_their_answers(job):
    job.submit().end()
    job.write(*({"id": f"new {prompt}", "prompt": prompt} for prompt in ROWS))
    job.run()
    assert job.answers() == {f"new {prompt}": f"to {prompt}" for prompt in ROWS}
    assert len(job.batches) == 1


def test_a_live_run_does_not_buy_pending_rows(job):
    batch = job.submit()
    job.write(*ROWS, "g")
    report = job.run(batch_api=False)
    assert (report.answered, report.pending) == (1, len(ROWS))
    batch.end()
    job.run()
    job.check_is_done([*ROWS, "g"])
    assert [row["provider_batch"] for row in rows(job.output)] == [None, *[batch.id] * len(ROWS)]


def test_results_that_end_early_are_not_taken_for_rows_that_did_not_run(job_on):
    job = job_on("gemini")
    job.submit().end()

    def shortened(step, request):
        if step == "download":
            return Status(200, b"".join([*job.batches.files.values()][-1].splitlines(True)[:2]))
        return None

    job.batches.before = shortened
    with pytest.raises(TruncatedStream, match="lack 4 rows"):
        job.run()
    assert len(job.answers()) == 2
    job.batches.before = None
    job.run()
    job.check_is_done()


def test_a_batch_older_than_any_results_is_given_up(job, monkeypatch, caplog):
    job.submit()
    job.batches.clear()
    monkeypatch.setattr(sender, "_LONGEST_KEPT", 0)
    job.run()
    assert (job.report.answered, "Gave up" in caplog.text) == (len(ROWS), True)
