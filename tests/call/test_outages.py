"""Hours of traffic through outages, and what must hold under any faults, on a simulated clock."""

import random
from collections import Counter
from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llmretry
from llmretry._call.blame import Blame, blame_for

from .simulator import HANG, STALL, Answer, World, between, broken, in_turn, quick, refusal


def longest(world):
    return max(call.seconds for call in world.calls)


def now_and_then(share, fault, otherwise=quick, seed=0):
    rng = random.Random(seed)
    return lambda now, call: fault if rng.random() < share else otherwise()


@pytest.mark.parametrize("fallback", [0.01, 0.03])
def test_a_short_hang_with_a_short_window(fallback):
    world = World(a=between(3, 18, HANG, quick(0.03, 0)), b=quick(fallback, 0))
    world.callers([world.client(start_timeout=1)], 40, pause=0.05).run()
    assert sum(max(call.seconds - 0.03, 0) for call in world.calls) < 1.5
    assert (world.failures, world.back_after(18) < 5) == (0, True)


@pytest.mark.parametrize(("is_shared", "extra"), [(False, 80), (True, 17)])
def test_a_hang_at_the_defaults_in_eight_processes(is_shared, extra):
    world = World(a=between(10, 130, HANG), b=quick())
    clients = [world.client()] * 8 if is_shared else [world.client() for _ in range(8)]
    world.callers(clients, 250, pause=0.1).run()
    assert (world.failures, round(longest(world))) == (0, 16)
    assert sum(call.seconds > 1.1 for call in world.calls) == 8  # later calls do not wait
    assert world.extra <= extra and world.back_after(130) < 30


def test_an_hour_of_silence():
    world = World(a=between(10, 3610, HANG), b=quick())
    world.arrivals(world.client(), 1, 3800).run()
    assert (world.failures, world.extra < 100, world.back_after(3610) < 62) == (0, True, True)


def test_stray_errors_among_slow_prompts_cost_a_request_each():
    rng = random.Random(1)
    world = World(
        a=now_and_then(0.01, refusal(), lambda: quick(10 if rng.random() < 0.05 else 1)), b=quick()
    )
    world.arrivals(world.client(), 1, 1500).run()
    assert world.extra == sum(call.by == "b" for call in world.calls) < 25


@pytest.mark.parametrize(("seconds", "extra"), [(20, 4), (45, 12)])
def test_a_primary_that_is_always_slow_gets_its_traffic_back(seconds, extra):
    world = World(a=quick(seconds), b=quick())
    world.callers([world.client()], 900).run()
    assert (world.share_of("a", since=300), world.extra <= extra) == (1, True)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("callers", [1, 16])
def test_a_share_of_broken_streams(callers, seed):
    def run(share):
        world = World(a=now_and_then(share, broken(), seed=seed), b=quick())
        clients = [world.client()] * callers
        return world.callers(clients, 180, pause=0.01, options=lambda: {"streams": True}).run()

    many, few = run(0.3), run(0.01)
    assert many.failures <= len(many.calls) / 10
    assert few.share_of("a") > 0.9


def test_hedging_cuts_the_tail_fourfold_for_a_tenth_more():
    def p99(hedge):
        rng = random.Random(1)

        def server(now, call):
            slowdown = rng.uniform(10, 20) if rng.random() < 0.04 else 1
            return quick(rng.uniform(0.7, 0.9) * slowdown, 0)

        world = World(a=server)
        world.callers([world.client(hedge=hedge)] * 8, 300).run()
        assert world.extra < len(world.calls) / 10
        times = sorted(call.seconds for call in world.calls[200:])
        return times[len(times) * 99 // 100]

    assert p99(True) < p99(False) / 4


def test_a_primary_that_flaps():
    world = World(a=lambda now, call: HANG if now // 60 % 2 else quick(), b=quick())
    world.callers([world.client()] * 4, 1200, pause=0.1).run()
    assert (world.failures, longest(world) < 17, world.share_of("a") > 0.4) == (0, True, True)


def test_a_share_of_requests_that_hang():
    world = World(a=now_and_then(0.3, HANG), b=quick())
    world.arrivals(world.client(), 1, 600).run()
    assert (world.failures, longest(world) < 17) == (0, True)
    assert world.extra < 0.35 * len(world.calls)


@pytest.mark.parametrize("fault", [HANG, refusal()], ids=["hang", "503"])
def test_both_models_down_fail_no_more_calls_than_one_alone(fault):
    def run(**others):
        world = World(a=between(10, 70, fault), **others)
        return world.arrivals(world.client(), 1, 200).run()

    both, alone = run(b=between(10, 70, fault)), run()
    assert both.failures <= alone.failures
    assert both.back_after(70) < 20


def test_two_of_three_models_down():
    world = World(a=between(10, 130, HANG), b=between(10, 130, HANG), c=quick())
    world.arrivals(world.client(), 1, 300).run()
    assert (world.failures, longest(world) < 32, world.back_after(130) < 40) == (0, True, True)
    assert max(call.seconds for call in world.calls if call.began > 45) < 1.1


def test_a_model_that_comes_back_slower():
    world = World(
        a=lambda now, call: quick() if now < 10 else HANG if now < 70 else quick(25), b=quick()
    )
    world.arrivals(world.client(), 1, 600).run()
    assert (world.failures, world.share_of("a", since=200)) == (0, 1)


# Properties. A model's `n`th request gets the `n`th answer, and then the last again.

seconds = st.sampled_from([0.1, 1, 10, 20, 50, 70])
errors = st.sampled_from(
    [
        lambda: llmretry.ProviderError(status=503),
        lambda: llmretry.ProviderError(status=503, retry_after=20),
        lambda: llmretry.BadRequest(status=400, code="content_filter"),
        *(llmretry.RateLimited, llmretry.BadRequest, llmretry.AuthError, llmretry.QuotaExceeded),
        *(llmretry.TruncatedStream, llmretry.InvalidOutput, llmretry.EmptyCompletion),
    ]
)
answers = st.builds(quick, seconds, seconds)
faults = st.one_of(
    st.sampled_from([HANG, STALL]),
    st.builds(Answer, st.just(inf), seconds, errors),
    st.builds(lambda at, more, error: Answer(at, at + more, error), seconds, seconds, errors),
)
scripts = st.lists(faults | answers, min_size=1, max_size=5)
# One that ends in an answer which it then keeps giving, so that a resend can stand in for it.
primaries = st.builds(lambda first, last: [*first, last], st.lists(faults, max_size=3), answers)
policies = st.fixed_dictionaries(
    {"max_retries": st.integers(0, 3)},
    optional={"start_timeout": st.sampled_from([5, 30]), "streaming": st.booleans()},
)
many = settings(max_examples=400)


def world_of(*scripts):
    return World(**{name: in_turn(*script) for name, script in zip("abc", scripts, strict=False)})


@many
@given(primaries, st.lists(scripts, min_size=1, max_size=2), policies, st.booleans())
def test_a_fallback_never_fails_a_call_that_succeeds_alone(primary, others, policy, low):
    alone, beside = world_of(primary), world_of(primary, *others)
    if alone.call(alone.client(**policy), low=low).by:
        assert beside.call(beside.client(**policy), low=low).by


@many
@given(
    st.lists(scripts, min_size=3, max_size=3), primaries, st.lists(scripts, max_size=2), policies
)
def test_nor_does_what_was_learned(history, primary, others, policy):
    new, used = world_of(primary, *others), world_of(primary, *others)
    client, later = used.client(**policy), used.servers
    used.servers = world_of(*history).servers
    for _ in range(5):
        used.start(client)
    used.run().servers = later
    alone = world_of(primary)
    if alone.call(alone.client(**policy)).by:
        assert new.call(new.client(**policy)).by
        # The one exception: a fallback's refusal waits only so long for a model that is down.
        call = used.call(client)
        assert call.by or (
            blame_for(call.error, client.policy) is Blame.ANSWER and call.seconds > 15
        )


@many
@given(
    st.lists(scripts, min_size=1, max_size=3),
    policies,
    st.sampled_from([None, 10, 100]),
    st.sampled_from([False, 2]),
    st.booleans(),
)
def test_requests_and_time_are_bounded_and_one_attempt_is_shown(
    models, policy, total, hedge, streams
):
    world = world_of(*models)
    client = world.client(**policy, total_timeout=total, hedge=hedge)
    for at in 0, 5, 40, 400:
        world.start(client, at, streams=streams)
    world.run()
    most = policy["max_retries"] + 1 + bool(hedge)
    for call in world.calls:
        assert max(Counter(call.order).values()) <= most
        assert call.seconds <= (total + 1e-6 if total else len(models) * most * (300 + 300 + 30))
        assert len(call.shown) <= 1
        assert not (call.shown and call.by) or call.by == call.shown[0].route.model.name
    assert not any(model.known.model.leftover for model in client._models)
