"""Each routing rule by itself, on a simulated clock."""

from itertools import pairwise
from math import inf

import pytest

import llmretry
from llmretry._call.effects import Effects
from llmretry._call.route import Terms
from llmretry._call.routing import Routing, Wait
from llmretry._memory.health import Health

from .simulator import (
    HANG,
    STALL,
    Answer,
    World,
    between,
    broken,
    client_of,
    in_turn,
    quick,
    refusal,
)

BUSY, BAD = refusal(), refusal(llmretry.BadRequest, status=400)
BAD_KEY, LIMITED = refusal(llmretry.AuthError, status=401), refusal(llmretry.RateLimited)
FILTERED = refusal(llmretry.BadRequest, status=400, code="content_filter")
INVALID = Answer(0.5, 1, llmretry.InvalidOutput)
READS, WRITES = Terms(Effects.READS), Terms(Effects.WRITES)


def hinting(seconds, kind=llmretry.ProviderError):
    return refusal(kind, status=503, retry_after=seconds)


def one_call(options=(), call=(), **servers):
    world = World(**servers)
    return world.call(world.client(**dict(options)), **dict(call))


def orders(world, client, count, gap=0.0, **options):
    """Who is asked in each of `count` calls, which come one after another."""
    return [world.call(client, at=world.now + gap, **options).order for _ in range(count)]


def with_health(client, index=0, **fields):
    client._models[index].known.health.value = Health(**fields)
    return client


def health_of(client, index=0):
    return client._models[index].known.health.value


DOWN = {"down": "no output", "turned": 0, "trouble": 0, "probe_due": 1e6}


# 1. Each model has its own retries.


def test_a_healthy_primary_is_the_only_one_asked():
    call = one_call(a=quick(14.9), b=quick())
    assert (call.order, call.by, call.hung_up) == ("a", "a", {})


@pytest.mark.parametrize("max_retries", [0, 2])
@pytest.mark.parametrize("fault", [BUSY, HANG, broken(), LIMITED], ids=repr)
def test_each_model_gets_its_retries_and_no_more(max_retries, fault):
    call = one_call({"max_retries": max_retries}, a=HANG, b=fault)
    assert sorted(call.order) == sorted("ab" * (max_retries + 1))
    assert call.routing.most_retries == 2 * max_retries + 1


def test_a_models_backoff_is_as_if_it_were_alone():
    call = one_call(a=refusal(after=0), b=refusal(after=0))
    times = [sent.at for sent in call.sent if sent.route.rank == 1]
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert all(2**n / 2 <= gap <= 2**n for n, gap in enumerate(gaps))


def test_the_models_take_turns_even_with_no_backoff():
    assert one_call({"backoff_initial": 0}, a=BUSY, b=BUSY, c=quick()).order == "abc"
    assert one_call({"backoff_initial": 0}, a=LIMITED, b=quick()).order == "ab"


def test_a_hint_holds_back_only_its_own_model():
    call = one_call(a=in_turn(hinting(100), quick()), b=BUSY)
    assert (call.order, call.times[-1], call.by) == ("a" + "b" * 6 + "a", 100.05, "a")


@pytest.mark.parametrize("options", [{"total_timeout": 90}, {"retry_after_max": 99}])
def test_a_wait_that_is_too_long_is_not_begun(options):
    call = one_call(options, a=hinting(100))
    assert (call.order, call.seconds, call.error.status) == ("a", 0.05, 503)


def test_the_error_is_the_latest_transient_one():
    assert one_call({"max_retries": 0}, a=BUSY, b=BAD).error.attempt == 1
    assert one_call({"max_retries": 0}, a=BUSY, b=BUSY).error.attempt == 2


def test_a_model_that_cannot_take_the_request_is_skipped():
    assert one_call(call={"terms": {"b": None}}, a=BUSY, b=quick(), c=quick()).order == "ac"


def test_a_mended_request_goes_first_and_uses_no_retry():
    call = one_call(
        {"max_retries": 0}, a=HANG, b=in_turn(Answer(inf, 1, "mend"), quick()), c=quick()
    )
    assert (call.order, call.times, call.by) == ("abb", [0, 15, 16], "b")


MENDED = Answer(inf, 1, "mend")


def test_a_mended_request_does_not_wait_for_another_models_silence():
    call = one_call(a=in_turn(Answer(inf, 16, "mend"), quick()), b=HANG)
    assert (call.times, call.hung_up) == ([0, 15, 16], {call.sent[1]: 75})


def test_a_mended_request_leaves_the_retries_as_they_were():
    assert one_call({"max_retries": 1}, a=in_turn(MENDED, BUSY)).order == "aaa"


def test_a_call_whose_time_is_up_before_it_sends_anything():
    routing = Routing(client_of("a", total_timeout=1)._models, 0, print, is_low=False)
    assert type(routing.next_step(2)) is llmretry.TotalTimeout


def test_the_wait_is_for_the_first_model_to_be_ready():
    call = one_call(a=in_turn(hinting(0.5), quick()), b=hinting(0.9))
    assert (call.order, call.times[-1]) == ("aba", 0.55)


# 2. When the next attempt starts.


def test_each_silence_brings_one_more_model():
    call = one_call(a=HANG, b=HANG, c=quick())
    assert (call.times, call.by) == ([0, 15, 30], "c")


def test_a_retry_waits_until_all_that_runs_is_overdue():
    call = one_call(a=in_turn(BUSY, quick()), b=HANG)
    assert (call.order, call.times) == ("aba", [0, 0.05, 15.05])


@pytest.mark.parametrize("terms", [READS, {"a": READS}, {"b": READS}], ids=repr)
def test_a_request_with_effects_is_never_raced(terms):
    call = one_call({"hedge": 90}, {"terms": terms}, a=HANG, b=quick())
    assert (call.times, call.by) == ([0, 60], "b")


def test_a_request_with_effects_is_not_hedged():
    assert one_call({"hedge": 1}, {"terms": READS}, a=quick(9), b=quick()).order == "a"


def test_a_request_that_may_have_changed_something_ends_the_call():
    assert one_call(call={"terms": WRITES}, a=BUSY, b=quick()).order == "a"
    assert one_call(call={"terms": WRITES}, a=BAD, b=quick()).order == "ab"


def test_a_hedge_goes_to_the_next_model_and_then_the_next():
    call = one_call({"hedge": 2}, a=HANG, b=HANG, c=quick())
    assert (call.order, call.times) == ("abc", [0, 2, 4])


def test_a_hedge_on_its_own_model_comes_once_and_uses_no_retry():
    call = one_call({"hedge": 2, "max_retries": 1}, a=HANG)
    assert (call.order, call.times[:2], call.times[2] > 62) == ("aaa", [0, 2], True)


def test_a_hedge_that_loses_to_its_own_model_is_hung_up_on_at_once():
    call = one_call({"hedge": 2}, a=in_turn(quick(3, 9), HANG))
    assert call.hung_up == {call.sent[1]: 3}
    plain = one_call({"hedge": 2, "streaming": False}, a=in_turn(quick(3, 9), HANG))
    assert plain.hung_up == {plain.sent[1]: 12}


def test_an_attempt_is_hedged_once_and_a_race_is_not_doubled():
    assert one_call({"hedge": 1}, a=quick(9), b=BUSY).order == "ab"
    assert one_call({"hedge": 1}, a=quick(9), b=HANG).order == "ab"


def test_a_hedge_avoids_a_model_that_is_down_or_backing_off():
    world = World(a=in_turn(HANG, quick()), b=quick())
    assert world.call(with_health(world.client(hedge=1), 1, **DOWN)).order == "aa"
    assert one_call({"hedge": 1}, a=hinting(100), b=in_turn(HANG, quick())).order == "abb"


def test_a_hedge_never_queues_for_a_limit():
    world = World(a=quick(9))
    call = world.call(world.client(hedge=1, requests_per_minute=1))
    assert (call.order, world.call(call.client, at=60).times) == ("a", [0])


def test_a_learned_hedge_needs_ten_answers_and_keeps_to_its_budget():
    slow = set()
    world = World(a=lambda now, call: quick(9) if call in slow else quick(1))
    client = world.client(hedge=True)

    def slow_call():
        slow.add(call := world.start(client))
        world.run()
        return call.times

    assert slow_call() == [0]
    orders(world, client, 200)
    assert [slow_call() for _ in range(7)] == [
        [0, 1.5],
        [0, 1.5],
        [0, 1.5],
        [0, 1.5],
        [0, 3],
        [0],
        [0],
    ]


def test_only_learned_hedges_earn_and_spend_the_budget():
    world = World(a=HANG, b=quick())
    world.call(client := world.client(hedge=1))
    assert client._models[0].known.model.hedges == 0


def test_a_hedge_on_another_model_is_one_of_its_attempts():
    assert one_call({"hedge": 1, "max_retries": 0}, a=HANG, b=BUSY).order == "ab"


def test_a_learned_delay_is_not_too_short_for_this_machine_nor_learned_too_soon():
    assert Health(starts=(0.001,) * 10).hedge_delay(True) == 0.01
    assert Health(starts=(1,) * 9).hedge_delay(True) is None
    assert Health(plain_starts=(2,) * 10).hedge_delay(False) == 3


# 3. Patience.


@pytest.mark.parametrize(
    ("options", "call", "seconds"),
    [
        ({}, {}, 15),
        ({"start_timeout": 40}, {}, 40),
        ({"start_timeout": 5}, {}, 5),
        ({"streaming": False}, {}, 180),
        ({}, {"terms": Terms(is_silent=True)}, 300),
        ({}, {"terms": Terms(is_flex=True)}, 900),
        ({"streaming": False}, {"terms": Terms(is_flex=True)}, 900),
        ({"streaming": False, "request_timeout": 7}, {"terms": Terms(is_flex=True)}, 7),
        ({"start_timeout": 7}, {"terms": Terms(is_flex=True)}, 7),
        ({}, {"low": True}, 60),
        ({"total_timeout": 25}, {}, 12.5),
        ({"total_timeout": 25, "start_timeout": 20}, {"low": True}, 12.5),
    ],
    ids=repr,
)
def test_how_long_a_silent_primary_is_waited_for(options, call, seconds):
    assert one_call(options, call, a=HANG, b=quick()).times == [0, seconds]


def test_patience_is_twice_the_slowest_recent_start():
    world = World(a=in_turn(quick(12), *[quick()] * 31, HANG), b=quick())
    client = world.client()
    orders(world, client, 32)
    assert world.call(client).times == [0, 24]
    assert Health(starts=(1,) * 32).began(0, 2, streamed=True).starts == (2, *[1] * 31)


def test_a_wait_on_the_flex_tier_and_its_refusals_teach_nothing():
    world, flex = World(a=in_turn(quick(500), *[BUSY] * 6, HANG)), Terms(is_flex=True)
    client = world.client()
    orders(world, client, 2, terms=flex)
    world.call(client.with_options(total_timeout=100), terms=flex)
    assert (health_of(client).down, health_of(client).failures, health_of(client).starts) == (
        "",
        0,
        (),
    )


def test_patience_ends_once_the_model_is_found_down():
    world = World(a=HANG, b=quick())
    client = world.client()
    _, later = world.start(client), world.start(client, at=10)
    world.run()
    assert 5 <= later.times[1] <= 6


def windows(call):
    return [sent.window for sent in call.sent]


def test_a_slow_model_gets_one_long_window_and_then_a_wider_one():
    world = World(a=in_turn(*[quick(70)] * 4, quick()))
    client = world.client()
    assert [windows(world.call(client)) for _ in range(11)] == [
        *([60, 60, 300], *[[140]] * 9, [60])
    ]
    assert windows(one_call(a=HANG)) == [60, 60, 300, 60, 60, 60]
    assert windows(one_call({"idle_timeout": 30}, a=HANG)) == [60] * 6
    assert windows(one_call({"idle_timeout": None}, a=HANG))[2] == 300


def test_timeouts_of_earlier_calls_count_toward_the_long_window():
    world = World(a=HANG)
    client = world.client(max_retries=0)
    assert [windows(world.call(client)) for _ in range(4)] == [[60], [60], [300], [60]]


def test_another_failure_between_two_timeouts_starts_the_count_again():
    assert windows(one_call({"max_retries": 3}, a=in_turn(HANG, BUSY, HANG))) == [60] * 4


def test_one_slow_prompt_gets_its_long_window_among_quick_ones():
    world = World(a=lambda now, call: quick(70) if call is slow else quick())
    slow = world.start(client := world.client())
    world.arrivals(client, 1, 200).run()
    assert (windows(slow), slow.by) == ([60, 60, 300], "a")


# 4. Who wins, and who stays.


def test_the_first_to_begin_wins_and_the_other_stays_until_it_begins():
    call = one_call(a=quick(20), b=quick(1, 30))
    assert (call.by, call.hung_up) == ("b", {call.sent[0]: 20})
    call = one_call(a=quick(16, 30), b=quick(5))
    assert (call.by, call.hung_up) == ("a", {call.sent[1]: 20})


def test_no_attempt_starts_beside_a_winner():
    assert one_call({"hedge": 1}, a=quick(0.5, 100), b=quick()).order == "a"


def test_a_loser_takes_over_from_a_winner_that_fails():
    assert one_call({"max_retries": 0}, a=quick(20), b=broken()).by == "a"


def test_a_models_last_attempt_stays_while_the_winner_may_yet_fail():
    late_break = Answer(1, 10, llmretry.TruncatedStream)
    assert one_call({"max_retries": 0}, a=quick(20, 30), b=late_break).by == "a"
    assert (
        one_call({"max_retries": 1}, a=quick(20, 30), b=in_turn(late_break, BAD)).order[:3] == "aba"
    )
    call = one_call({"max_retries": 0}, a=quick(20, 30), b=quick(1, 10))
    assert (call.by, call.hung_up) == ("b", {call.sent[0]: 26})
    call = one_call({"max_retries": 0}, {"streams": True}, a=quick(20, 30), b=quick(1, 10))
    assert call.hung_up == {call.sent[0]: 20}


def test_a_losers_failure_does_not_change_the_winner():
    world = World(a=quick(4, 30), b=refusal(after=4), c=quick(1, 9))
    call = world.start(world.client(hedge=1, max_retries=0))
    world.at(6, lambda: winners.append(call.routing.winner.route.model.name))
    winners = []
    world.run()
    assert (call.order, winners) == ("abc", ["c"])


def test_with_a_short_window_a_leftover_yields_sooner():
    world = World(a=HANG, b=quick())
    client = with_health(world.client(start_timeout=10), **DOWN | {"probe_due": 0})
    first, _ = world.start(client), world.start(client, 5)
    world.run()
    assert first.hung_up[first.sent[0]] == 6


def test_a_losers_failure_does_not_end_the_call():
    assert one_call(a=refusal(llmretry.InvalidOutput, 20), b=quick(1, 30)).by == "b"


def test_an_attempt_that_outlives_its_call_shows_that_the_model_is_only_slow():
    world = World(a=quick(20), b=quick())
    client = world.client()
    assert orders(world, client, 3) == ["ab", "a", "a"]


def test_one_attempt_outlives_its_call_and_yields_after_half_of_its_window():
    world = World(a=HANG, b=quick())
    client = world.client()
    first, second, third = (world.start(client, at) for at in (0, 20, 31))
    world.run()
    assert [call.hung_up[call.sent[0]] for call in (first, second, third)] == [32, 1, 60]


def test_nothing_outlives_a_call_that_fails():
    call = one_call(call={"streams": True}, a=HANG, b=broken())
    assert call.hung_up == {call.sent[0]: 15.75}


# 5. What ends a call.


@pytest.mark.parametrize("answer", [FILTERED, INVALID], ids=["filter", "invalid"])
def test_only_the_primarys_own_answer_ends_the_call(answer):
    assert one_call(a=answer, b=quick()).order == "a"
    assert one_call(a=quick(20), b=answer).by == "a"
    assert one_call(a=BAD, b=answer, c=quick()).by == "c"


def test_a_primary_that_is_thought_down_still_overrules_a_fallbacks_filter():
    world = World(a=quick(), b=FILTERED)
    assert world.call(with_health(world.client(), **DOWN)).order == "ba"


@pytest.mark.parametrize("probe_due", [0, 1e6])
@pytest.mark.parametrize("primary", [HANG, BUSY, BAD], ids=["hang", "503", "400"])
def test_but_a_refusal_is_not_held_back_long_for_a_primary_that_is_down(primary, probe_due):
    world = World(a=primary, b=FILTERED, c=quick())
    call = world.call(with_health(world.client(), **DOWN | {"probe_due": probe_due}))
    assert (call.error.code, "c" in call.order) == ("content_filter", False)
    assert call.seconds == pytest.approx(15.05) or (primary is not HANG and call.seconds < 15)


def test_a_primary_that_begins_after_such_a_refusal_gets_all_the_time_it_needs():
    world = World(a=in_turn(Answer(1, 20, llmretry.TruncatedStream), quick()), b=FILTERED)
    assert world.call(with_health(world.client(), **DOWN)).by == "a"


def test_a_refusal_that_the_caller_has_been_shown_is_not_overruled():
    world = World(a=quick(), b=INVALID)
    assert world.call(with_health(world.client(), **DOWN), streams=True).order == "b"


def test_nor_is_one_that_may_have_had_effects():
    world = World(a=quick(), b=INVALID)
    assert world.call(with_health(world.client(), **DOWN), terms=WRITES).order == "b"


def test_at_the_total_deadline_it_waits_for_its_attempts_verdict_and_does_not_spin():
    world = World(a=HANG)
    call = world.start(world.client(total_timeout=5))
    world.at(1, lambda: steps.append(call.routing.next_step(5)))
    steps = []
    world.run()
    assert steps == [Wait(inf)]


def test_a_replicas_refusal_does_not_hang_up_on_the_primary():
    assert one_call({"replicas": ["b"], "fallbacks": []}, a=quick(20), b=FILTERED).by == "a"


def test_after_output_the_error_is_that_models():
    call = one_call(call={"streams": True}, a=BUSY, b=in_turn(Answer(1, 2, "mend"), BAD))
    assert (call.order, call.error.status) == ("abb", 400)


def test_after_output_no_other_models_silence_holds_up_the_next_leg():
    legs = in_turn(Answer(3, 4, "mend"), BUSY, quick())
    call = one_call({"hedge": 2}, {"streams": True}, a=legs, b=HANG)
    assert (call.order, call.seconds < 7) == ("abaa", True)


def test_a_preferred_model_that_has_begun_stays_where_time_may_run_out():
    assert one_call({"total_timeout": 20}, a=quick(13), b=STALL).by == "a"
    call = one_call({"total_timeout": 40}, a=quick(16, 9), b=quick(2, 9))
    assert call.hung_up == {call.sent[1]: 17}


def test_a_mended_request_replaces_its_hedge_and_goes_beside_any_other():
    call = one_call({"hedge": 1}, a=in_turn(Answer(inf, 2, "mend"), HANG, quick()))
    assert (call.order, call.hung_up) == ("aaa", {call.sent[1]: 2})
    call = one_call({"hedge": 1}, a=in_turn(Answer(inf, 2, "mend"), quick()), b=HANG)
    assert (call.order, call.times) == ("aba", [0, 1, 2])


def test_a_mended_request_that_must_wait_for_a_limit_lets_another_model_go():
    call = one_call({"requests_per_minute": 1}, a=Answer(inf, 2, "mend"), b=quick())
    assert (call.order, call.times) == ("ab", [0, 2])


def test_other_calls_timeouts_leave_a_call_time_for_a_retry():
    world = World(a=in_turn(HANG, quick()))
    call = world.call(with_health(world.client(total_timeout=200), timeouts=2))
    assert (windows(call), call.by) == ([100, 60], "a")


def test_an_attempt_with_no_window_does_not_keep_later_probes_out_for_ever():
    world = World(a=in_turn(HANG, quick(2)), b=quick(0.1, 0))
    client = with_health(world.client(start_timeout=None), **DOWN | {"probe_due": 0})
    assert [world.call(client, at=at).order for at in (0, 31, 40)] == ["ab", "ab", "a"]


def test_the_total_deadline_ends_the_call():
    call = one_call({"total_timeout": 20}, a=HANG, b=HANG, c=BUSY)
    assert (type(call.error), call.seconds) == (llmretry.TotalTimeout, 20)


def test_after_output_only_its_model_may_go_on():
    """As when an answer comes in several legs, and one of them fails before its own output."""
    legs = in_turn(Answer(1, 2, "mend"), BUSY, BUSY, quick(2))
    call = one_call({"hedge": 3}, {"streams": True}, a=quick(5.2), b=legs, c=quick())
    assert (call.order, call.by) == ("abbbb", "b")
    legs = in_turn(Answer(1, 2, "mend"), BUSY, quick())
    call = one_call({"hedge": 3}, {"streams": True}, a=refusal(llmretry.InvalidOutput, 5.2), b=legs)
    assert (call.order, call.by) == ("abbb", "b")


# 6. When a model is down.


@pytest.mark.parametrize(("answers_between", "is_down"), [(3, True), (4, False)])
def test_three_failures_in_the_last_ten_take_a_model_down(answers_between, is_down):
    answers = [BUSY, *[quick()] * answers_between, BUSY, *[quick()] * 4, BUSY]
    world = World(a=in_turn(*answers))
    orders(world, client := world.client(max_retries=0), len(answers))
    assert bool(health_of(client).down) == is_down


@pytest.mark.parametrize(
    "fault", [BAD, FILTERED, LIMITED, Answer(0.5, 1, llmretry.EmptyCompletion)]
)
def test_a_failure_that_may_be_the_prompts_is_no_outage(fault):
    world = World(a=fault)
    orders(world, client := world.client(max_retries=0), 5, gap=200)
    assert not client._models[0].known.is_down


@pytest.mark.parametrize(
    "fault",
    [
        BAD_KEY,
        refusal(llmretry.QuotaExceeded),
        refusal(llmretry.ConfigError),
        refusal(llmretry.BadRequest, status=404),
        hinting(1000, llmretry.RateLimited),
    ],
)
def test_trouble_with_a_key_is_kept_by_key_and_ends_with_an_answer(fault):
    world = World(a=between(0, 10, fault), b=quick(0.1, 0))
    client = world.client(api_key="one")
    assert orders(world, client, 4) == ["ab", "ab", "ab", "b"]
    assert world.call(client.with_options(api_key="two")).order == "ab"
    assert orders(world, client, 2, gap=400) == ["ab", "a"]
    orders(world, client, 10)
    assert client._models[0].known.key_health.value.failures == 0


def test_a_silence_is_no_outage_while_later_requests_are_answered():
    world = World(a=in_turn(HANG, quick()), b=quick())
    client = world.client()
    calls = [world.start(client, at) for at in (0, 1, 16)]
    world.run()
    assert [call.order for call in calls] == ["ab", "a", "a"]


def test_one_silence_takes_a_model_down_only_once():
    world = World(a=in_turn(quick(20), HANG))
    client = world.client()
    world.start(client), world.start(client, 1)
    world.at(18, lambda: states.append(health_of(client).down))
    world.at(30, lambda: states.append(health_of(client).down))
    states = []
    world.run()
    assert states == ["no output", ""]


def test_a_silence_that_ends_in_a_timeout_is_an_outage_at_once():
    world = World(a=HANG, b=quick(0.1, 0))
    assert orders(world, world.client(start_timeout=5), 2) == ["ab", "b"]


def test_a_hasty_caller_does_not_take_a_model_down():
    world = World(a=quick(5))
    world.call(client := world.client())
    orders(world, client.with_options(total_timeout=2), 5)
    assert (health_of(client).down, health_of(client).failures) == ("", 0)


def test_failures_of_an_outage_that_is_over_do_not_start_another():
    world = World(a=between(0, 5, HANG))
    client = world.client(max_retries=0)
    for at in 1, 2, 3, 4, 30:
        world.start(client, at)
    world.run()
    assert not health_of(client).down


def test_news_of_an_answer_from_before_the_trouble_does_not_end_it():
    down = Health().overdue(10, 25, streamed=True)
    assert down.began(1, 2, streamed=True).down
    assert not down.began(10, 30, streamed=True).down


def test_a_model_that_breaks_its_answers_is_brought_back_only_by_a_new_request():
    health = Health()
    for now in 1, 2, 3:
        health = health.failed(now - 1, now, "truncated answer", None, breaks=True)
    assert health.began(2.5, 4, streamed=True).down
    assert (health.began(7, 8, streamed=True).down, health.probe_due) == ("", 13)


@pytest.mark.parametrize(
    ("breaks", "later", "gap"), [(True, 10, 27.5), (True, 70, 10), (False, 10, 1)]
)
def test_only_a_model_that_keeps_breaking_is_in_one_long_trouble(breaks, later, gap):
    back = Health(breaks=breaks, failures=0b111, trouble=0, turned=100)
    now = 100 + later
    assert back.failed(now, now, "again", None, breaks=breaks).probe_due == now + gap


def test_one_prompts_hint_diverts_nobody():
    world = World(a=in_turn(hinting(100), quick()), b=quick())
    assert orders(world, world.client(), 2) == ["ab", "a"]


# 7. Probes.


def probe_times(world):
    return [round(call.began) for call in world.calls if call.order == "ab"]


def test_a_probe_goes_beside_the_fallback_and_ever_more_rarely():
    world = World(a=refusal(after=0.01), b=quick(0.05, 0))
    world.callers([world.client()], 500, pause=0.2).run()
    times = probe_times(world)
    assert times[:8] == [0, 0, 1, 2, 3, 4, 5, 6]
    assert times[-1] - times[-2] == 60
    assert 1.23 < times[-6] / times[-7] < 1.27
    assert {tuple(call.times) for call in world.calls[3:]} == {(0,), (0, 0)}


@pytest.mark.parametrize(("hint", "gap"), [(30, 30), (5000, 300)])
def test_a_hint_sets_the_gap_between_probes(hint, gap):
    world = World(a=hinting(hint), b=quick(0.3, 0))
    world.callers([world.client()], 2.5 * gap).run()
    assert probe_times(world)[3] == gap + 1
    assert len(probe_times(world)) == 5


def test_a_model_that_is_down_is_asked_last_but_is_asked():
    world = World(a=quick(), b=BAD, c=BAD)
    assert world.call(with_health(world.client(), **DOWN)).order == "bca"


def test_a_fallback_behind_a_healthy_primary_is_not_probed():
    world = World(a=quick(), b=quick())
    client = with_health(world.client(), 1, **DOWN | {"probe_due": 0})
    assert (world.call(client).order, health_of(client, 1).probe_due) == ("a", 0)


def test_when_all_are_down_they_are_asked_together_and_no_probe_is_claimed():
    world = World(a=HANG, b=quick())
    client = with_health(with_health(world.client(), **DOWN | {"probe_due": 0}), 1, **DOWN)
    assert (world.call(client).times, health_of(client).probe_due) == ([0, 0], 0)


def test_a_probe_that_fails_is_not_sent_again_before_the_fallback():
    world = World(a=BUSY, b=in_turn(refusal(after=5), quick()), c=quick())
    assert world.call(with_health(world.client(), **DOWN | {"probe_due": 0})).order == "abc"


def test_a_probe_does_not_get_the_long_window():
    world = World(a=HANG, b=quick())
    call = world.call(with_health(world.client(), **DOWN | {"probe_due": 0, "timeouts": 2}))
    assert windows(call) == [60, 60]


def test_a_probe_never_queues_for_a_limit():
    world = World(a=quick(), b=quick())
    world.call(client := world.client(requests_per_minute=1))
    call = world.call(with_health(client, **DOWN | {"probe_due": 0}), low=True)
    assert (call.order, call.times) == ("b", [0])


def test_a_request_that_cannot_be_raced_probes_only_if_no_other_has_for_a_minute():
    world = World(a=quick(), b=quick())
    client = with_health(world.client(), **DOWN | {"probe_due": 0})
    assert [world.call(client, at=at, terms=READS).order for at in (59, 61)] == ["b", "a"]


def drained(client, name):
    drains = client._models[0].known.drains
    drains.value = drains.value.with_name(name, 100, 0)
    return client


def test_a_drained_model_goes_after_one_that_is_down_and_is_not_probed():
    world = World(a=quick(), b=BAD, c=BAD)
    assert world.call(drained(world.client(), "a")).order == "bca"
    client = with_health(drained(world.client(), "a"), **DOWN | {"probe_due": 0})
    assert world.call(with_health(client, 1, **DOWN)).order == "cba"
    assert health_of(client).probe_due == 0
    assert world.call(client, at=101).order == "a"


def test_a_drained_model_is_no_way_round_a_limit():
    world = World(a=quick(), b=quick())
    assert world.call(drained(limited(world, 6, 6), "b")).order == "a"


# Limits, replicas and priority.


def limited(world, per_minute, spent, **options):
    client = world.client(requests_per_minute=per_minute, **options)
    for _ in range(spent):
        world.start(client.with_options(fallbacks=[], replicas=[]))
    return client


@pytest.mark.parametrize(
    ("per_minute", "low", "order"), [(600, 0, "a"), (60, 0, "b"), (60, 1, "a")]
)
def test_a_short_wait_for_a_limit_is_worth_it_and_any_is_at_low_priority(per_minute, low, order):
    world = World(a=quick(), b=quick())
    assert world.call(limited(world, per_minute, per_minute), low=low).order == order


def test_a_wait_for_a_limit_is_better_than_a_model_that_is_down():
    world = World(a=quick(), b=quick())
    assert world.call(with_health(limited(world, 6, 6), 1, **DOWN)).order == "a"


def test_a_call_waits_in_the_shortest_line_and_leaves_no_booking_in_another():
    world = World(a=quick(), b=quick())
    second = client_of("b", requests_per_minute=6)
    for _ in range(6):
        world.start(second)
    client = limited(world, 2, 2, fallbacks=[second])
    call = world.call(client)
    assert (call.order, round(call.times[0])) == ("b", 10)
    assert client._models[0].known.ledger.value.buckets["declared requests 2"].booked == 2


def test_a_call_gives_up_its_place_in_line_when_another_model_takes_it():
    world = World(a=in_turn(hinting(5), quick()), b=quick())
    world.start(second := client_of("b", requests_per_minute=1))
    call = world.call(world.client(fallbacks=[second]), at=1)
    assert call.order == "aa"
    assert second._models[0].known.ledger.value.buckets["declared requests 1"].booked == 1


def test_a_declared_limit_that_cannot_be_met_in_time_fails_at_once():
    world = World(a=quick())
    call = world.call(limited(world, 1, 1, total_timeout=30))
    assert (type(call.error), call.seconds, call.order) == (llmretry.RateLimited, 0, "")


@pytest.mark.parametrize("low", [False, True])
def test_a_free_replica_is_better_than_the_shortest_wait(low):
    world = World(a=quick(), b=quick(), c=quick())
    client = limited(world, 600, 600, replicas=["b"], fallbacks=["c"])
    assert world.call(client, low=low).order == "b"


def test_a_replica_that_is_down_is_probed_beside_its_twin():
    world = World(a=quick(), b=quick(0.1))
    client = with_health(world.client(replicas=["b"], fallbacks=[]), 1, **DOWN | {"probe_due": 0})
    assert orders(world, client, 2) == ["ba", "a"]


def test_low_priority_waits_out_a_429_and_leaves_after_any_other_failure():
    call = one_call(call={"low": True}, a=in_turn(LIMITED, LIMITED, BUSY), b=quick())
    assert call.order == "aaab"
    assert one_call({"max_retries": 1}, {"low": True}, a=LIMITED, b=quick()).order == "aab"


@pytest.mark.parametrize(
    ("low", "until", "by"), [(True, 100, "a"), (False, 100, None), (True, 800, None)]
)
def test_low_priority_spends_no_retry_on_a_429_while_others_get_through(low, until, by):
    world = World(a=lambda now, call: LIMITED if call is ours and now < until else quick(0.1, 0))
    ours = world.start(client := world.client(max_retries=1), at=1, low=low)
    world.callers([client], until, pause=0.3).run()
    assert ours.by == by
    assert ours.seconds < 700 and len(ours.sent) < 45


def test_the_next_retry_is_foretold():
    for low, expected in (False, ("b", 0)), (True, ("a", 7)):
        world = World(a=in_turn(hinting(7, llmretry.RateLimited), quick()), b=quick())
        call = world.call(world.client(), low=low)
        assert [(name, round(wait)) for name, wait in call.foretold] == [expected]
    call = one_call(
        {"max_retries": 1}, a=hinting(9), b=in_turn(hinting(4), Answer(inf, 1, "mend"), BAD)
    )
    assert [(name, round(wait)) for name, wait in call.foretold] == [
        ("b", 0),
        ("b", 4),
        ("b", 0),
        ("a", 4),
    ]


def test_the_model_that_is_foretold_is_the_first_that_is_ready_or_a_mended_one():
    call = one_call({"backoff_initial": 0}, a=in_turn(BUSY, quick()), b=in_turn(MENDED, BUSY))
    assert [name for name, _ in call.foretold] == ["b", "b", "a"]
    world = World(a=quick(), b=in_turn(MENDED, quick()))
    assert world.call(limited(world, 1, 1)).foretold == [("b", 0)]
    call = one_call(a=in_turn(hinting(9, llmretry.RateLimited), quick()), b=hinting(20), c=BAD)
    assert [name for name, _ in call.foretold] == ["b", "c", "a"]
    call = one_call(a=in_turn(BUSY, quick()), b=hinting(9, llmretry.RateLimited))
    assert [name for name, _ in call.foretold] == ["b", "a"]
    call = one_call({}, {"low": True}, a=in_turn(hinting(9), quick()), b=hinting(3))
    assert [name for name, _ in call.foretold[:2]] == ["b", "b"]


def gates_at(time, world, call):
    """The models at whose limits `call` is waiting at that time."""
    found = []
    world.at(time, lambda: found.extend(r.model.name for r in call.routing.routes if r.is_at_gate))
    world.run()
    return "".join(found)


def spent(world, name, per_minute, **options):
    """A client whose limit has just been used up."""
    client = client_of(name, requests_per_minute=per_minute, **options)
    for _ in range(per_minute):
        world.start(client)
    return client


def test_a_call_stands_in_one_line_at_a_time_and_in_none_once_it_has_sent():
    for time, gates in (1, "b"), (10.3, ""):
        world = World(a=quick(), b=quick())
        client = spent(world, "a", 2).with_options(fallbacks=[spent(world, "b", 6)])
        assert gates_at(time, world, world.start(client)) == gates


def test_calls_keep_their_places_in_line():
    world = World(a=quick())
    client = spent(world, "a", 6)
    calls = [world.start(client, at) for at in (0.9, 1.5, 2.2)]
    world.run()
    assert [round(call.sent[0].at) for call in calls] == [10, 20, 30]


def test_a_retry_does_not_wait_for_another_models_line():
    world = World(a=in_turn(hinting(0.5), quick()), b=quick())
    call = world.call(world.client(fallbacks=[spent(world, "b", 1)]))
    assert (call.order, call.times) == ("aa", [0, 0.55])


@pytest.mark.parametrize(("time", "gates"), [(5.5, ""), (16.5, "b")])
def test_a_hedge_takes_no_place_in_line_and_gives_up_none(time, gates):
    world = World(a=in_turn(quick(), quick(), quick(40)), b=quick())
    client = spent(world, "a", 2).with_options(hedge=1, fallbacks=[spent(world, "b", 1)])
    assert gates_at(time + 30, world, world.start(client, 30.1)) == gates


def test_a_call_that_is_still_in_line_at_its_deadline_is_rate_limited():
    world = World(a=quick())
    call = world.start(spent(world, "a", 6, total_timeout=20))
    world.at(1, lambda: steps.append(call.routing.next_step(20)))
    steps = []
    world.run()
    assert type(steps[0]) is llmretry.RateLimited


def test_a_retry_whose_turn_would_come_too_late_leaves_the_real_error():
    call = one_call({"requests_per_minute": 1, "total_timeout": 30}, a=BUSY)
    assert (call.order, call.error.status) == ("a", 503)


def test_other_calls_timeouts_never_narrow_a_window_that_was_learned():
    world = World(a=quick(110))
    client = with_health(world.client(total_timeout=200), timeouts=2, starts=(70,))
    assert windows(world.call(client)) == [140]


def test_low_priority_spends_retries_on_other_failures_and_leaves_that_model():
    world = World(a=lambda now, call: hinting(5) if call is ours else quick(0.1, 0), b=BAD)
    ours = world.start(client := world.client(max_retries=1), at=1, low=True)
    world.callers([client], 30, pause=0.3).run()
    assert (ours.order, ours.times[1]) == ("aba", 0.05)


def test_low_priority_spends_retries_again_once_nothing_else_gets_through():
    world = World(a=lambda now, call: LIMITED if call is ours else quick(0.01, 0))
    ours = world.start(client := world.client(max_retries=1), low=True)
    world.start(client)
    world.run()
    assert ours.order == "aaa"


# What is remembered.


def test_what_a_hedge_was_told_holds_after_the_first_attempt_fails():
    call = one_call({"hedge": 1}, a=in_turn(refusal(after=5), hinting(50), quick()))
    assert call.times == [0, 1, 51.05]


@pytest.mark.parametrize(
    ("health", "begins", "is_news"),
    [({}, 1, False), (DOWN, 1, True), ({"timeouts": 1}, 1, True), ({}, 10, True)],
)
def test_other_processes_are_told_at_once_only_of_news(health, begins, is_news, monkeypatch):
    world, changes = World(a=quick(begins)), []
    known = with_health(client := world.client(), **health)._models[0].known
    for cell in known.health, known.key_health:
        monkeypatch.setattr(cell, "change", lambda _, routine=False: changes.append(routine))
    world.call(client)
    assert changes == [not is_news]


def test_a_bad_key_counts_on_the_flex_tier_too():
    world = World(a=BAD_KEY)
    orders(world, client := world.client(), 3, terms=Terms(is_flex=True))
    assert client._models[0].known.is_down


def test_refusals_teach_a_limit():
    world = World(a=LIMITED)
    client = world.client(max_retries=1)
    calls = [world.start(client, at) for at in (0, 0.1, 0.2, 0.3)]
    world.run()
    assert [call.times[0] > 0 for call in calls] == [False, False, False, True]


def test_one_stall_is_no_silence():
    world = World(a=STALL)
    world.call(client := world.client(max_retries=0))
    assert (health_of(client).down, health_of(client).failures) == ("", 1)


def test_what_a_beginning_changes():
    health = Health(answered=5, turned=1).began(3, 7, streamed=False)
    assert (health.answered, health.turned, health.starts, health.plain_starts) == (5, 1, (), (4,))
    assert (health.usual_start(False), health.usual_start(True)) == (4, None)
    assert Health().began(3, 7, streamed=None).plain_starts == ()


@pytest.mark.parametrize(("before", "now"), [(True, False), (False, True)])
def test_trouble_of_another_kind_is_new_trouble(before, now):
    back = Health(breaks=before, failures=0b111, trouble=0, turned=100)
    assert back.failed(110, 110, "again", None, breaks=now).trouble == 110
