import pytest

from .jobs import Job


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    with job.provider:
        yield job
