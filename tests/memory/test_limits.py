"""Whole workloads against stated and declared limits, on the simulated clock."""

import pytest

import llmretry

from ..call.simulator import quick, refusal
from .quotas import Fixed, Quota, Refilling
from .simulated_key import LimitedWorld

SECONDS, TOKENS = 120, 600_000


def usual_quota(kind=Refilling, tokens=TOKENS, **options):
    return Quota(requests=kind(1000), tokens=kind(tokens), **options)


def work(quota, workers=8, *, shared=True, low=False, options=None, **world_options):
    """Workers who each make one call after another."""
    world, options = LimitedWorld(a=quota, **world_options), options or {}
    clients = [world.client(**options) for _ in range(1 if shared else workers)]
    return world.callers(
        clients * (workers // len(clients)), SECONDS, 0.01, 0, world.mixed(low=low)
    )


def use_of(quota, world):
    return quota.tokens.total() / (quota.buckets["tokens"].size * (1 + world.now / 60))


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"workers": 64},
        {"shared": False},
        {"counts": 1.5},
        {"counts": 0.6},
        {"workers": 32, "lag": 5},
    ],
    ids=str,
)
def test_workers_use_nine_tenths_of_a_stated_limit_and_are_hardly_refused(how):
    quota = usual_quota()
    world = work(quota, **how).run()
    assert (world.failures, quota.refused_share() <= 0.02, use_of(quota, world) >= 0.9) == (0, 1, 1)


@pytest.mark.parametrize("counts", [0.7, 1, 1.3])
def test_a_declared_limit_does_the_same_where_the_server_tells_nothing(counts):
    quota = usual_quota(tells=None)
    world = work(quota, options={"tokens_per_minute": TOKENS}, counts=counts).run()
    assert (world.failures, quota.refused.total(), use_of(quota, world) >= 0.9) == (0, 0, True)


def test_a_declared_limit_that_is_lower_than_the_stated_one_holds():
    quota = usual_quota()
    world = work(quota, options={"tokens_per_minute": TOKENS / 4}).run()
    assert use_of(quota, world) == pytest.approx(0.25, rel=0.05)


def test_processes_that_share_only_the_key_keep_to_a_limit_on_requests():
    quota = Quota(requests=Refilling(100))
    assert (work(quota, shared=False).run().failures, quota.refused_share() <= 0.02) == (0, True)


@pytest.mark.parametrize("lag", [0.3, 5])
def test_a_stranger_spends_half_of_the_key(lag):
    quota = usual_quota()
    world = work(quota, 16, lag=lag)
    world.stranger(quota, 0.5, SECONDS)
    assert (world.run().failures, use_of(quota, world) >= 0.9) == (0, True)
    assert quota.refused["site"] <= 0.02 * quota.requests["site"]


@pytest.mark.parametrize("name", ["input_tokens", "output_tokens"])
def test_limits_on_input_and_output_in_headers_that_are_rounded(name):
    bucket = Refilling(200_000 if name == "input_tokens" else 80_000)
    quota = Quota("anthropic", requests=Refilling(1000), **{name: bucket})
    world = work(quota, output=800, lag=1).run()
    assert (world.failures, quota.refused_share() <= 0.02) == (0, True)
    assert bucket.level < 0.1 * bucket.size


@pytest.mark.parametrize(("hints", "most_refused"), [(True, 0.02), (False, 0.1)])
def test_a_window_that_refills_all_at_once(hints, most_refused):
    quota = usual_quota(Fixed, hints=hints)
    assert (work(quota).run().failures, quota.refused_share() <= most_refused) == (0, True)
    assert quota.tokens.total() > (1.8 if hints else 1) * TOKENS


def test_large_prompts_among_small_ones_get_their_turn():
    for low in False, True:
        quota = usual_quota(tokens=100_000)
        world = LimitedWorld(a=quota)
        client = world.client()
        world.callers([client] * 16, SECONDS, 0.01, options=lambda: {"tokens": 200, "low": low})  # noqa: B023
        large = [world.start(client, at, tokens=20_000, low=low) for at in range(50, 110, 20)]
        assert world.run().failures == 0
        assert max(call.seconds for call in large) < 20


def test_a_call_that_goes_long_after_its_turn_does_not_stall_the_line():
    quota = usual_quota()
    world = LimitedWorld(a=quota)
    client = world.client()
    world.callers([client] * 8, SECONDS, 0.01, options=world.mixed())
    late = world.start(client, 60, tokens=20_000)
    world.at(60.1, lambda: setattr(late, "_wake_at", 100))  # as if its process had been stopped
    world.at(100, late._advance)
    assert world.run() and late.times[0] == 40
    assert max(call.seconds for call in world.calls if call is not late) < 15


# Priority.


@pytest.mark.parametrize("shared", [False, True], ids=["sharing only the key", "sharing a memory"])
@pytest.mark.parametrize("tokens", [200_000, TOKENS])
def test_a_job_takes_the_limit_and_a_site_beside_it_never_waits(shared, tokens):
    quota = usual_quota(tokens=tokens)
    world = LimitedWorld(a=quota)
    job = world.client()
    world.callers([job] * 16, SECONDS, 0.01, options=world.mixed(low=True))
    world.arrivals(job if shared else world.client(), tokens / 2e6, SECONDS, world.mixed()).run()
    assert (world.failures, quota.refused.total(), max(world.added_waits())) == (0, 0, 0)
    assert use_of(quota, world) >= 0.9


@pytest.mark.parametrize("tells", ["openai", None])
@pytest.mark.parametrize("low", [True, False])
def test_only_a_call_of_normal_priority_leaves_a_limit_for_a_fallback(tells, low):
    world = LimitedWorld(a=usual_quota(tells=tells), b=quick())
    world.callers([world.client()] * 8, SECONDS, 0.01, options=world.mixed(low=low)).run()
    assert (world.failures, world.requests["b"] == 0) == (0, low)


def test_a_job_spends_no_retries_on_refusals_while_others_get_through():
    quota = usual_quota(tells=None)
    assert work(quota, 16, low=True, options={"max_retries": 1}).run().failures == 0
    assert quota.refused.total() > 20


def test_low_priority_ends_in_time_for_the_call_to_be_answered():
    world = LimitedWorld(a=usual_quota())
    client = world.client()
    world.callers([client] * 8, SECONDS, 0.01, options=world.mixed())
    call = world.start(client.with_options(total_timeout=40), 60, low=True, tokens=1000)
    assert world.run() and call.by == "a" and 20 <= call.seconds < 30


# When the wait would be too long.


def spent(size, window=60, **options):
    """A world whose client has just seen the limit of its first model run out."""
    bucket = Refilling(size, window, level=1)
    return LimitedWorld(a=Quota(requests=bucket), **options), bucket


@pytest.mark.parametrize("low", [False, True])
def test_a_days_limit_is_used_to_its_end_and_then_fails_calls_at_once(low):
    quota = Quota(requests=Refilling(100, 86_400))
    world = LimitedWorld(a=quota)
    client = world.client()
    calls = [world.call(client, low=low) for _ in range(101)]
    assert (world.failures, quota.refused.total(), max(world.added_waits(low=low))) == (1, 1, 0)
    assert calls[-1].error.retry_after > 700


def test_a_limit_that_has_run_out_sends_calls_to_the_fallback_unrefused():
    for window, total in (86_400, None), (60, 5):
        world, _ = spent(10, window, b=quick())
        client = world.client(total_timeout=total)
        assert [world.call(client).order for _ in range(3)] == ["a", "b", "b"]


def test_a_remembered_limit_never_fails_a_call_unsent():
    world, bucket = spent(2)
    client = world.client(total_timeout=10)
    world.call(client)
    bucket.level = 2
    assert (world.call(client).times, world.failures) == ([0], 0)


def test_a_declared_limit_that_cannot_be_met_in_time_fails_at_once():
    world = LimitedWorld(a=quick())
    client = world.client(requests_per_minute=1, total_timeout=10)
    world.call(client)
    call = world.call(client)
    assert (type(call.error), call.seconds, call.sent) == (llmretry.RateLimited, 0, [])


@pytest.mark.parametrize("remaining", [None, 0, 99], ids="remaining {}".format)
def test_one_stray_429_holds_back_only_its_own_call(remaining):
    stray = refusal(llmretry.RateLimited, status=429, retry_after=20)
    if remaining is not None:
        stray.headers = Quota(requests=Refilling(100)).headers(0)
        stray.headers["x-ratelimit-remaining-requests"] = str(remaining)
    world = LimitedWorld(a=lambda now, call: stray if now == 5 else quick())
    client = world.client(total_timeout=10)
    calls = [world.start(client, at) for at in range(100)]
    assert world.run().failures == 1
    assert max(call.seconds for call in calls) < 2


def test_a_limit_that_the_server_no_longer_states_is_forgotten():
    world, _ = spent(10)
    client = world.client()
    world.call(client)
    world.servers["a"] = lambda now, call: quick()
    world.callers([client], 100).run()
    assert [call.times for call in world.calls[-10:]] == [[0]] * 10


# Replicas.


@pytest.mark.parametrize("low", [False, True])
@pytest.mark.parametrize("known", ["told", "declared", "inferred"])
def test_three_replicas_give_nearly_three_times_one_limit(known, low):
    def answered(names):
        tells = "openai" if known == "told" else None
        world = LimitedWorld(**{name: Quota(tells, requests=Refilling(120)) for name in names})
        limit = 120 if known == "declared" else None
        client = world.client(fallbacks=[], replicas=list(names[1:]), requests_per_minute=limit)
        world.callers([client] * 16, SECONDS, 0.01, options=lambda: {"low": low}).run()
        assert world.failures == 0
        return sum(call.began + call.seconds < SECONDS for call in world.calls)

    assert answered("abc") >= 2.7 * answered("a")
