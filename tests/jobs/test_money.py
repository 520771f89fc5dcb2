"""What a job costs, and the budgets that stop it."""

import json
import threading

import pytest

from llmretry import Usage
from llmretry.testing import Status

from ..support import failure_of

# A scripted answer reports 10 input tokens, and an output token for each piece of its text.
PRICED = {"prices": {"input": 0, "output": 1e6}}
PRICE_FLAG = "--prices", json.dumps(PRICED["prices"])
MANY = [str(number) for number in range(60)]
FRAME = {"choices": [{"index": 0, "delta": {"content": "Hi" * 20}, "finish_reason": "stop"}]}
NO_USAGE = f"data: {json.dumps(FRAME)}\n\ndata: [DONE]\n\n".encode()


def test_the_cost_covers_every_attempt_and_each_model(job):
    job.write("a", "b")
    job.scripts = {
        "a": "no",
        "b": lambda request: ["1", "2"] if request.json["model"] == "spare" else Status(503),
        "*": "1",
    }
    spare = job.provider.client(model="spare", prices={"input": 0, "output": 5e6})
    job.run(client=PRICED | {"fallbacks": [spare]}, output=int, reask=1)
    assert (job.report.cost, job.report.estimated) == (2 + 10, False)
    assert job.report.usage_by_model == {"scripted": Usage(20, 2), "spare": Usage(10, 2)}


def test_an_unknown_price_is_no_cost_of_zero_and_no_budget(job):
    job.write("a")
    assert "prices of scripted" in str(failure_of(job.run, max_cost=1))
    unpriced = job.provider.client(model="spare")
    error = failure_of(job.run, client=PRICED | {"fallbacks": [unpriced]}, max_cost=1)
    assert ("prices of spare" in str(error), job.provider.requests) == (True, [])
    for dry_run in True, False:
        job.run(dry_run=dry_run)
        assert job.report.cost is None


@pytest.mark.parametrize("max_tokens", [None, 3, 1000])
def test_max_cost_counts_the_calls_in_flight(job, max_tokens):
    job.write(*MANY)
    job.scripts["*"] = [*"abc"]
    sent = job.run(client=PRICED, max_cost=32, concurrency=32, max_tokens=max_tokens)
    assert (len(sent), job.report.cost, job.report.stopped_by) == (10, 30, "max_cost")
    assert sorted(job.answers()) == sent


def test_one_short_answer_does_not_let_many_long_ones_past_the_budget(job):
    job.write(*MANY)
    job.scripts = {"0": "a", "*": [*"abcdefghij"]}
    job.run(client=PRICED, max_cost=40, concurrency=32)
    assert job.report.cost == 31


@pytest.mark.parametrize(
    ("options", "most"),
    [({"max_tokens": 30}, 100), ({"max_tokens": 30, "output": int, "reask": 1}, 100), ({}, 129)],
)
def test_answers_that_grow_pass_the_budget_only_without_max_tokens_and_by_one_call(
    job, options, most
):
    job.write(*MANY)
    job.scripts = dict.fromkeys(MANY[:25], "1") | {"*": ["a"] * 30}
    job.run(client=PRICED, max_cost=100, concurrency=32, **options)
    assert (25 < job.report.cost <= most, job.report.stopped_by) == (True, "max_cost")


def test_max_tokens_makes_a_budget_safe_from_one_long_answer(job):
    job.write(*MANY)
    job.scripts = dict.fromkeys(MANY[:25], "1") | {"*": ["a"] * 30}
    job.run(client=PRICED, max_cost=40, max_tokens=30)
    assert job.report.cost == 11


def test_token_budget_counts_the_calls_in_flight(job):
    job.write(*MANY)
    sent = job.run(token_budget=200, concurrency=32)
    assert (150 < 11 * len(sent) <= 200, job.report.stopped_by) == (True, "token_budget")
    assert len(job.run()) == 60 - len(sent)


def test_an_ample_budget_does_not_slow_a_run(job):
    job.write(*"1234abcd")
    together = threading.Barrier(4, timeout=20)
    job.scripts = dict.fromkeys("abcd", lambda _: str(together.wait()))
    job.run(client=PRICED, max_cost=10_000, token_budget=10_000, max_tokens=100)
    assert (job.report.answered, job.report.stopped_by) == (8, None)


@pytest.mark.parametrize("flags", [["--max-cost", "2.5"], ["--token-budget", "60"]])
def test_a_spent_budget_exits_1_and_tells_the_cost(job, flags):
    job.write(*MANY)
    said, code = job.command(*PRICE_FLAG, *flags)
    assert (code, "budget was spent" in said, "tokens on scripted" in said) == (1, True, True)
    assert f"Cost: ${len(job.answers())}.00." in said


def test_a_budget_that_buys_nothing_says_so(job):
    job.write("a")
    said, code = job.command("--token-budget", "5")
    assert (code, "too small for one call" in said) == (1, True)


@pytest.mark.parametrize("budget", [{"max_cost": 50}, {"token_budget": 200}])
def test_usage_that_was_not_reported_is_estimated_and_said_to_be(job, budget):
    job.write(*MANY)
    job.scripts["*"] = NO_USAGE
    assert 2 < len(job.run(client=PRICED, **budget)) < 10
    assert (job.report.estimated, job.report.cost > 0, job.report.usage) == (True, True, Usage())
    assert "Cost: about $" in job.command(*PRICE_FLAG, "--limit", "1")[0]


def test_a_dry_run_estimates_from_max_tokens_and_then_from_stored_answers(job, tmp_path):
    job.write(*({"prompt": "word " * 400 + name} for name in "abc"))
    before = {*tmp_path.iterdir()}
    assert job.run(client=PRICED, dry_run=True, max_tokens=50) == []
    assert (job.report.to_send, job.report.cost, job.report.estimated) == (3, 150, True)
    assert (1400 < job.report.usage.input_tokens < 1700, {*tmp_path.iterdir()}) == (True, before)
    job.run(limit=1)
    before = job.journal.read_bytes()
    said, code = job.command(*PRICE_FLAG, "--dry-run", "--max-tokens", "50")
    assert (code, "Would send 2 of 3" in said, "for about $2.00" in said) == (0, True, True)
    assert job.journal.read_bytes() == before


def test_a_refused_rebuy_says_what_it_would_cost(job):
    job.write(*map(str, range(101)))
    job.run()
    assert "for about $101.00" in str(failure_of(job.run, client=PRICED, system="New"))


def test_priority_replicas_and_prices_are_no_part_of_a_request(job):
    job.write("a", "b")
    job.scripts = {"a": "1", "b": "no"}
    job.run(output=int)
    client = PRICED | {"name": "main", "replicas": [job.provider.client()]}
    assert (job.run(output=int, priority="normal", client=client), job.report.held) == ([], 1)
