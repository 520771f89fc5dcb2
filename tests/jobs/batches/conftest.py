import pytest

from llmretry._jobs.batches import courier

from .jobs import FORMS, BatchJob


@pytest.fixture(autouse=True)
def _lists_are_up_to_date(monkeypatch):
    monkeypatch.setattr(courier, "LIST_DELAY", 0)
    monkeypatch.setattr(courier, "UNANSWERED_GRACE", 0)


@pytest.fixture
def job_on(tmp_path):
    jobs = []

    def make(protocol):
        jobs.append(BatchJob(tmp_path, protocol))
        return jobs[-1]

    yield make
    for job in jobs:
        job.provider.close()


@pytest.fixture(params=FORMS)
def job(request, job_on):
    return job_on(request.param)
