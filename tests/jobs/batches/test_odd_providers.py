"""Providers that are slower, or say less, or say more than the scripted one does by itself."""

import time
from types import SimpleNamespace

import pytest

from llmretry import TruncatedStream
from llmretry._jobs.batches import courier
from llmretry.testing import Cut, Reset, Status
from llmretry.testing._batch_apis.openai import OpenAIApi

from .jobs import ROWS


@pytest.fixture
def job(job_on):
    return job_on("chat")


@pytest.fixture
def clock(_lists_are_up_to_date, monkeypatch):
    """Puts the real delays back. They pass when the test moves `ahead` on."""
    monkeypatch.undo()
    clock = SimpleNamespace(ahead=0, time=lambda: time.time() + clock.ahead)
    monkeypatch.setattr(courier, "time", clock)
    return clock


@pytest.fixture
def says(monkeypatch):
    """Fields that replace those of each batch that the provider describes."""
    fields, describe = {}, OpenAIApi.describe
    monkeypatch.setattr(OpenAIApi, "describe", lambda api, batch: describe(api, batch) | fields)
    return fields


def hide_the_list(job):
    job.batches.before = lambda step, request: Status(200, {"data": []}) if step == "list" else None


@pytest.mark.parametrize(("fault", "late"), [(Reset(), 180), (Status(504), 180), (Cut(), 3000)])
def test_a_batch_that_is_listed_minutes_late_is_not_bought_again(job, clock, caplog, fault, late):
    hide_the_list(job)
    job.once("after", "create", fault)
    job.run(wait=False)
    clock.ahead = late
    assert (job.run(wait=False).pending, len(job.batches)) == (len(ROWS), 1)
    assert "still lacks it at" in caplog.text
    job.batches.before = None
    job.run()
    job.check_is_done()


@pytest.mark.parametrize(
    ("fault", "client", "seconds"),
    [(Reset(), {}, 211), (Reset(), {"request_timeout": 20}, 51), (Status(500), {}, 31)],
)
def test_the_wait_for_a_batch_that_never_arrived_ends(job, clock, fault, client, seconds):
    job.once("before", "create", fault)
    job.run(client=client, wait=False)
    clock.ahead = seconds
    job.run()
    job.check_is_done()


def test_a_run_that_died_before_its_create_costs_half_a_minute(job, clock):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        keep = courier.Courier._keep

        def keep_and_die(self, batch, **options):
            keep(self, batch, **options)
            if batch.step == "creating":
                raise SystemExit

        patch.setattr(courier.Courier, "_keep", keep_and_die)
        job.run()
    assert (job.run(wait=False).pending, job.batches) == (len(ROWS), [])
    clock.ahead = 31
    job.run()
    job.check_is_done()


def test_a_doubt_can_be_given_up(job, clock):
    job.once("before", "create", Reset())
    job.run(wait=False)
    assert job.run(cancel_batches=True, redo=True).pending == 0


@pytest.mark.parametrize("extra", ["repeated", "foreign", "out of range"])
def test_an_extra_line_does_not_hide_a_missing_answer(job, extra):
    job.submit().end()

    def download(step, request):
        if step != "download":
            return None
        first, *_, last = lines = [*job.batches.files.values()][-1].splitlines(True)
        added = {
            "repeated": first,
            "foreign": last.replace(b"llmretry-", b"other-"),
            "out of range": last.replace(b'-0"', b'-6"', 1),
        }
        return Status(200, b"".join([*lines[:-1], added[extra]]))

    job.batches.before = download
    with pytest.raises(TruncatedStream, match="lack 1 row"):
        job.run(wait=False)
    job.batches.before = None
    job.run()
    job.check_is_done()


def test_with_no_counts_an_output_file_that_is_named_late_is_waited_for(job, says):
    job.scripts["a"] = Status(400)
    job.submit().end()
    says.update(request_counts=None, output_file_id="")
    with pytest.raises(TruncatedStream, match="lack 5 rows"):
        job.run(wait=False)
    del says["output_file_id"]
    job.run()
    job.check_is_done(ROWS[1:])


def test_a_file_of_errors_that_no_row_needs_may_be_missing(job, says):
    says["error_file_id"] = "file-missing"
    job.run()
    job.check_is_done()


def test_a_batch_with_no_metadata_and_half_counted_rows_is_known_by_its_file(job, says):
    says.update(metadata=None, request_counts={"total": 2})
    job.once("after", "create", Reset())
    job.submit().end()
    job.run()
    job.check_is_done()


def test_our_files_are_not_deleted_at_another_address(job, serve):
    job.batches.before = lambda step, request: Status(503) if step == "delete" else None
    job.run()
    elsewhere, seen = serve("no"), []
    elsewhere.batches.before = lambda step, request: seen.append(step)
    job.batches.before = None
    job.run(client={"base_url": elsewhere.url})
    assert seen == []
    job.run()
    job.check_is_done()


def test_a_new_address_of_the_same_server_collects_and_deletes(job):
    job.submit().end()
    job.run(client={"base_url": job.provider.url.replace("127.0.0.1", "localhost")})
    job.check_is_done()
