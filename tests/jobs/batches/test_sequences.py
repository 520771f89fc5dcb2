"""Any mix of edits, runs, faults and endings bills each request once, and then finishes."""

import random
from contextlib import suppress
from itertools import product

import pytest

from llmretry import LLMError
from llmretry.testing import Cut, Reset, Status

from .jobs import FORMS, sampled

RUNS = [{"wait": False}] * 4 + [{"batch_api": False}, {"cancel_batches": True, "wait": False}]


@pytest.mark.parametrize(
    ("protocol", "seed"),
    sampled([*product(FORMS, range(10))], [*zip(FORMS, range(3), strict=True)]),
)
def test_a_sequence(job_on, protocol, seed):
    job = job_on(protocol)
    chance, batches = random.Random(seed), job.batches
    prompts = {row_id: f"{row_id}0" for row_id in "abcdefghij"}

    def faulty(*faults):
        return lambda step, request: chance.choice(faults) if chance.random() < 0.12 else None

    def check_output():
        shown = job.answers() if job.output.exists() else {}
        assert all(text == f"to {prompts[row_id]}" for row_id, text in shown.items())
        assert set(job.billed().values()) <= {1}

    batches.hold = True
    batches.before, batches.after = faulty(Reset(), Status(503)), faulty(Reset(), Cut())
    job.scripts["*"] = lambda request: (
        Status(500) if request.batch and chance.random() < 0.2 else f"to {request.prompt}"
    )
    for _ in range(12):
        edited = chance.choice([*prompts])
        prompts[edited] = f"{edited}{chance.randrange(3)}"
        job.write(*({"id": row_id, "prompt": prompt} for row_id, prompt in prompts.items()))
        batches.max_enqueued_tokens = chance.choice([None, 80])
        with suppress(LLMError):
            job.run(client={"max_retries": chance.randrange(2)}, **chance.choice(RUNS))
        check_output()
        for batch in batches:
            batch.run(chance.randrange(3))
            if chance.random() < 0.4:
                batch.end(chance.choice(["completed", "cancelled"]))

    batches.hold, batches.before, batches.after, job.scripts = False, None, None, {}
    for batch in batches:
        batch.end()
    job.run()
    job.run()  # for the rows that had used up their retries
    check_output()
    assert job.answers().keys() == prompts.keys()
    assert job.paid_for() == sorted(f"to {prompt}" for prompt in job.billed())
    assert batches.files == {}
