"""Calls that share a client share what it learns of a rate limit."""

import math
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest

import llmretry
from llmretry._base import clock
from llmretry._base.policy import Policy
from llmretry._memory.pacer import Pacer, Turn
from llmretry.testing import Pause, Status

from .. import limits
from ..attempt.test_resources import forks, in_child
from ..limits import Bucket, Concurrency, SlidingWindow, Strays, Window
from ..support import PATIENCE, failure_of
from .simulation import Simulation

POLICY = Policy()
with_and_without_hints = pytest.mark.parametrize("hints", [True, False], ids=["hints", "no hints"])
#: A map at its default priority, and threads that call at theirs.
in_a_map_and_in_threads = pytest.mark.parametrize("way", ["map", "threads"])


def next_slot(pacer):
    return pacer._pace.next_slot


def queued(pacer, now, before=None, wake=lambda: None):
    turn = Turn(pacer, now, wake, before)
    assert turn.wait(now) > 0
    return turn


def sent(pacer, now, before=None):
    turn = Turn(pacer, now, lambda: None, before)
    assert turn.wait(now) == 0
    return turn


def refuse(turn, now, hint):
    turn.refused(now, hint, POLICY, retrying=True)
    turn.leave()
    return turn


def capped_at_two():
    """A pacer that has met a cap and tested it once, and the two requests that fill it."""
    pacer = Pacer()
    first, second, third = (sent(pacer, 0) for _ in range(3))
    refuse(third, 0.01, 1)
    refuse(sent(pacer, 0.03), 0.04, 1)
    first.answered(0.1)
    return pacer, [second, sent(pacer, 0.1)]


def paused(now=0, hint=20, trip=0):
    pacer = Pacer()
    for _ in range(3):
        refuse(sent(pacer, now), now + trip, hint)
    return pacer


def pause_with_tests_refused(pacer, until, hint):
    """How long each pause is, while every test is refused."""
    pauses = []
    while (now := next_slot(pacer)) < until:
        refuse(sent(pacer, now), now, hint)
        pauses.append(next_slot(pacer) - now)
    return pauses


def open_a_pause(client):
    for _ in range(3):
        assert type(failure_of(client.complete, "Hi")) is llmretry.RateLimited


@in_a_map_and_in_threads
@with_and_without_hints
@pytest.mark.parametrize(
    ("limit", "prompts", "latency", "seconds", "refusals"),
    [
        pytest.param(lambda: Bucket(40), 500, 0.05, 15, 40, id="40 a second"),
        pytest.param(lambda: Bucket(2), 40, 0.05, 26, 30, id="2 a second"),
        pytest.param(lambda: Bucket(0.05, 3), 20, 1, 400, 30, id="3 a minute"),
        pytest.param(lambda: Concurrency(4), 200, 0.2, 12, 30, id="4 at once"),
        pytest.param(lambda: Window(50, 3), 250, 0.05, 17, 40, id="short window"),
        pytest.param(lambda: Window(60, 60), 300, 1, 260, 80, id="long window"),
        pytest.param(lambda: limits.lifting(Bucket(10), 3), 1000, 0.05, 15, 25, id="lifts"),
        pytest.param(lambda: limits.lifting(Concurrency(2), 3), 1000, 0.05, 10, 25, id="cap lifts"),
        pytest.param(lambda: Bucket(10, 30, weighted=True), 500, 0.5, 52, 60, id="tokens"),
        pytest.param(lambda: SlidingWindow(100, 10), 600, 0.5, 85, 60, id="sliding window"),
    ],
)
def test_limits_are_met_without_failures_or_storms(
    limit, prompts, latency, seconds, refusals, hints, way
):
    run = getattr(Simulation(limit(), latency, hints=hints), way)(prompts)
    assert run.failures == 0
    assert run.seconds < seconds
    assert run.refusals <= refusals


@with_and_without_hints
@pytest.mark.parametrize("spread", [0, 0.5], ids=["even answers", "varied answers"])
@pytest.mark.parametrize(
    ("most", "threads", "latency"), [(1, 8, 0.05), (4, 16, 0.05), (15, 16, 0.5), (20, 64, 30)]
)
def test_a_cap_is_kept_full(most, threads, latency, spread, hints):
    run = Simulation(Concurrency(most), latency, hints=hints, spread=spread).threads(
        75 * most, threads
    )
    assert run.failures == 0
    assert run.seconds < 1.5 * 75 * latency
    assert run.refusals < threads + 30


@with_and_without_hints
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("most", "threads", "latency"), [(2, 6, 20), (4, 16, 40), (3, 16, 90)])
def test_no_call_spends_its_retries_on_tests_of_a_cap(most, threads, latency, seed, hints):
    run = Simulation(Concurrency(most), latency, hints=hints, spread=0.5, trip=0.04, seed=seed)
    assert run.threads(30 * most, threads).failures == 0


@with_and_without_hints
def test_calls_fail_in_bounded_time_when_a_limit_closes_for_good(hints):
    run = Simulation(limits.closing(1, wait=20), 0.5, hints=hints).threads(48)
    assert run.failures == 16
    assert run.now < 400


@pytest.mark.parametrize("second", [5, 5.2, 25.05, 99], ids=lambda time: f"second at {time}")
@pytest.mark.parametrize(("rate", "latency"), [(0.5, 0.03), (10, 0.03), (20, 1)])
def test_strays_on_a_site_affect_only_the_calls_that_they_refuse(rate, latency, second):
    run = Simulation(Strays(5, second, wait=20), latency).site(rate, 70, total_timeout=10)
    assert run.failures == run.refusals == 1 + (second < 70)
    assert max(ended - began for began, ended in run.answers) < latency + 0.02


@with_and_without_hints
@pytest.mark.parametrize("first", [0, 3, 40])
@pytest.mark.parametrize(("slots", "latency"), [(2, 0.05), (4, 0.05), (8, 0.5), (64, 5)])
def test_five_neighbours_that_are_always_refused_barely_delay_the_rest(
    slots, latency, first, hints
):
    limit = limits.always_refusing(*range(first, first + 5), wait=20)
    run = Simulation(limit, latency, hints=hints).map(405, slots)
    usual = Simulation(limits.unlimited, latency).map(400, slots).seconds
    assert (len(run.answers), run.failures) == (400, 5)
    assert run.seconds < 1.05 * usual + 3


@pytest.mark.parametrize("second", [5, 5.2, 25.05], ids=lambda time: f"second at {time}")
@pytest.mark.parametrize("threads", [4, 16])
def test_two_strays_cost_a_map_only_the_waits_of_their_own_calls(threads, second):
    run = Simulation(Strays(5, second, wait=20), 0.5).threads(120 * threads, threads)
    assert (run.refusals, run.failures) == (2, 0)
    assert run.seconds < 60 + 2 * 20 / threads + 2


def test_retries_that_new_calls_have_passed_do_not_wait_for_each_other():
    run = Simulation(limits.always_refusing(*range(40, 45), wait=20)).map(405, 1)
    assert run.seconds < 400 * 0.05 + 4


@pytest.mark.parametrize("hint", [None, 1, 5, 20])
@pytest.mark.parametrize("prompt", [0, 11])
@pytest.mark.parametrize(("threads", "latency"), [(3, 0.1), (8, 2), (64, 0.5)])
def test_a_prompt_that_is_always_refused_does_not_slow_the_others(threads, latency, prompt, hint):
    run = Simulation(limits.always_refusing(prompt, wait=hint or 1), latency, hints=bool(hint))
    run.threads(round(8 / latency) * threads, threads)
    assert (run.refusals, run.failures) == (6, 1)
    assert run.seconds < 16


@with_and_without_hints
@pytest.mark.parametrize("share", [0.01, 0.05])
@pytest.mark.parametrize("threads", [1, 4, 64])
def test_refusals_at_random_cost_little_more_than_their_own_waits(threads, share, hints):
    prompts, latency = 300 + 20 * threads, 0.5
    run = Simulation(limits.at_random(share, wait=1), latency, hints=hints, spread=0.3)
    run.threads(prompts, threads)
    assert run.failures == 0
    assert run.seconds < 1.6 * (prompts * latency + run.refusals) / threads


@with_and_without_hints
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("share", [0.1, 0.2])
def test_frequent_refusals_at_random_are_not_learned_as_a_rate(share, seed, hints):
    run = Simulation(limits.at_random(share, 1, seed), 0.5, hints=hints, spread=0.3).threads(800)
    assert run.seconds < 2 * (800 * 0.5 + run.refusals) / 16


@with_and_without_hints
@pytest.mark.parametrize("seed", range(4))
def test_refusals_at_random_do_not_ratchet_the_rate_down(seed, hints):
    run = Simulation(limits.at_random(0.35, 1, seed), 0.5, hints=hints, spread=0.3)
    assert run.map(300).seconds < 120


@with_and_without_hints
def test_a_limit_is_still_found_among_refusals_at_random(hints):
    limit = limits.both(limits.at_random(0.1, wait=1), Bucket(5))
    run = Simulation(limit, 0.5, hints=hints, spread=0.3).threads(400, 32)
    assert run.failures == 0
    assert run.seconds < 1.5 * 80


def test_nobody_waits_before_the_first_refusal():
    pacer = Pacer()
    assert len([sent(pacer, 5) for _ in range(1000)]) == 1000
    assert next_slot(pacer) < 5


def test_two_refusals_hold_no_other_call():
    pacer = Pacer()
    for _ in range(2):
        refuse(sent(pacer, 5), 5, 20)
    assert len([sent(pacer, 5) for _ in range(100)]) == 100


def test_refused_retries_hold_other_retries_and_no_new_call():
    pacer, turn = Pacer(), None
    for _ in range(3):
        turn = refuse(sent(pacer, 5, before=turn), 5, 20)
    retry = queued(pacer, 5, before=turn)
    assert len([sent(pacer, 5) for _ in range(100)]) == 100
    assert retry.wait(6) == 0


def test_a_call_that_has_sent_nothing_is_still_on_its_first_attempt():
    pacer = Pacer()
    for _ in range(3):
        refuse(sent(pacer, 5, before=Turn(pacer, 5, lambda: None, None)), 5, 20)
    assert next_slot(pacer) > 5


def test_during_a_pause_one_call_at_a_time_goes_as_a_test():
    pacer = paused(trip=0.5)
    first, second = queued(pacer, 0.5), queued(pacer, 0.5)
    assert second.wait(1) > 0
    assert first.wait(1) == 0
    assert second.wait(1.5) > 0  # the first may yet be refused
    assert second.wait(2) == 0


@pytest.mark.parametrize("hint", [None, 100])
def test_tests_get_rarer_but_never_stop(hint):
    pauses = pause_with_tests_refused(paused(hint=hint), 100, hint)
    assert pauses[0] < 0.5
    assert len(pauses) < 20
    assert max(pauses) == pytest.approx(10)


@pytest.mark.parametrize(("initial", "retrying"), [(0.001, True), (1, False)])
def test_without_a_hint_calls_that_hardly_back_off_hardly_pause(initial, retrying):
    pacer = Pacer()
    for _ in range(3):
        sent(pacer, 0).refused(0, None, Policy(backoff_initial=initial), retrying=retrying)
    assert next_slot(pacer) < 0.05


def test_a_hint_spares_tests_of_a_limit_that_has_held():
    told, untold = (Simulation(Window(50, 3), hints=each).threads(1000) for each in (True, False))
    assert told.refusals < 0.7 * untold.refusals


def test_a_rate_is_measured_from_the_first_request_whatever_the_clock_reads():
    early, late = Simulation(Bucket(40)), Simulation(Bucket(40))
    late.now = 1000
    assert late.threads(80).seconds - 1000 == pytest.approx(early.threads(80).seconds, abs=0.05)


def test_a_request_that_was_overtaken_still_shows_a_cap():
    pacer = Pacer()
    overtaken, *_in_flight = (sent(pacer, 0) for _ in range(3))
    refuse(overtaken, 0.01, 1)
    refuse(sent(pacer, 0.03), 0.04, 1)
    queued(pacer, 0.1)


@pytest.mark.parametrize("seed", range(2))
def test_retries_soon_find_that_a_window_has_opened(seed):
    run = Simulation(Window(15, 60), 2, hints=False, spread=0.5, trip=0.05, seed=seed)
    assert run.map(75, 8).seconds < 280


def test_no_pause_is_longer_than_its_hint():
    assert max(pause_with_tests_refused(paused(hint=1), 30, 1)) == pytest.approx(1)


@pytest.mark.parametrize("limited", [lambda: (paused(), []), capped_at_two], ids=["pause", "cap"])
def test_a_turn_is_let_go_in_time_whatever_was_inferred(limited):
    pacer, _in_flight = limited()
    turn = Turn(pacer, 0.125, lambda: None, None, go_by=0.25)
    assert turn.wait(0.125) == 0.125
    assert turn.wait(0.25) == 0


def test_a_call_that_was_itself_refused_keeps_to_the_pause():
    refused = refuse(sent(Pacer(), 0), 0, 1)
    assert Turn(paused(), 0.125, lambda: None, refused, go_by=0.125).wait(0.125) > 0


@with_and_without_hints
def test_an_overloaded_site_sends_each_call_and_is_refused_about_once_for_each_failure(hints):
    run = Simulation(Bucket(5), 0.5, hints=hints).site(10, 60, total_timeout=10)
    assert all(call.sent for call in run.calls)
    assert len(run.answers) > 5 * 60
    assert run.refusals < 1.25 * run.failures


def test_a_first_refusal_holds_new_calls_until_those_on_their_way_could_be_refused():
    pacer = Pacer()
    refused, on_its_way = sent(pacer, 0), sent(pacer, 0)
    refuse(refused, 0.01, 20)
    waiting = queued(pacer, 0.02)
    assert waiting.wait(0.04) == 0
    on_its_way.leave()


def test_six_refusals_in_a_row_earn_a_longer_pause_than_five():
    pacer = Pacer()
    for _ in range(5):
        refuse(sent(pacer, now := max(next_slot(pacer), 0)), now, 20)
    assert next_slot(pacer) - now < 0.5
    refuse(sent(pacer, now := next_slot(pacer)), now, 20)
    assert next_slot(pacer) - now == pytest.approx(1)


def test_an_answer_wakes_the_first_in_line():
    (pacer, in_flight), woken = capped_at_two(), threading.Event()
    waiting = queued(pacer, 0.2, wake=woken.set)
    in_flight[0].answered(0.21)
    assert woken.is_set()
    assert waiting.wait(0.21) == 0


def test_a_limit_that_nobody_waits_for_is_forgotten():
    pacer = Simulation(Bucket(2)).threads(100).known.pacer
    assert len([sent(pacer, 100) for _ in range(50)]) == 50


def test_a_quiet_client_is_not_taken_for_a_low_limit():
    run = Simulation(limits.unlimited)
    for run.now in 1000, 2000, 3000:
        for _ in range(3):
            sent(run.known.pacer, run.now).answered(run.now)
        for _ in range(3):
            refuse(sent(run.known.pacer, run.now), run.now, 1)
    assert run.threads(160).seconds < 3000 + 3


def test_a_refusal_that_is_reported_late_holds_nobody():
    pacer = Pacer()
    unread = [sent(pacer, 0) for _ in range(3)]
    refuse(sent(pacer, 10), 10, 1)
    for turn in unread:
        refuse(turn, 0.1, 1)
    assert len([sent(pacer, 20) for _ in range(2)]) == 2


def test_a_call_that_stops_asking_does_not_hold_up_the_rest():
    pacer, in_flight = capped_at_two()
    absent, present = queued(pacer, 0.2), queued(pacer, 0.2)
    in_flight.pop().answered(0.21)
    assert present.wait(0.21) > 0
    assert present.wait(3) == 0
    assert absent.wait(60) == 0


def test_requests_that_are_never_left_do_not_hold_up_the_rest():
    pacer, in_flight = capped_at_two()
    waiting = queued(pacer, 0.2)
    assert waiting.wait(1) == 0
    assert len(in_flight) == 2


def test_memory_does_not_grow_with_turns_that_are_dropped():
    def drop_turns(start):
        for number in range(start, start + 2000):
            turn = Turn(pacer, number, lambda: None, None)
            if not turn.wait(number) and number % 3:
                turn.refused(number, 2, POLICY, retrying=True)
        return tracemalloc.get_traced_memory()[0]

    pacer = Pacer()
    tracemalloc.start()
    try:
        before, after = drop_turns(0), drop_turns(2000)
    finally:
        tracemalloc.stop()
    assert after - before < 10_000


def interrupted_runs(interrupt):
    """Meet a cap and a rate again and again, with `interrupt` run at the pacer's next line."""

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith("pacer.py"):
            return None
        if event == "line" and next(lines) == chosen:
            interrupt(run)
        return trace

    for chosen in count(step=7):
        lines, run = count(), Simulation(limits.both(Concurrency(2), Bucket(1, 3)))
        tracer = sys.gettrace()
        sys.settrace(trace)
        try:
            with suppress(KeyboardInterrupt):
                run.threads(6, 4)
        finally:
            sys.settrace(tracer)
        if next(lines) <= chosen:
            assert chosen > 500
            return
        yield run


def assert_works(run):
    after = Simulation(limits.unlimited)
    after.known.pacer, after.now = run.known.pacer, run.now
    assert after.threads(8, 4).seconds < run.now + 15


def test_ctrl_c_in_the_middle_of_a_method_leaves_it_working():
    def press(run):
        raise KeyboardInterrupt

    for run in interrupted_runs(press):
        assert_works(run)


def test_a_turn_can_be_left_by_another_thread_in_the_middle_of_a_method():
    def cancel(run):
        for turn in [
            *run.known.pacer._pace.queue,
            Turn(run.known.pacer, run.now, lambda: None, None),
        ]:
            thread = threading.Thread(target=turn.leave, daemon=True)
            thread.start()
            thread.join(PATIENCE)
            assert not thread.is_alive()

    for run in interrupted_runs(cancel):
        assert len(run.answers) == 6
        assert_works(run)


@pytest.mark.parametrize("limit", [lambda: Bucket(100, 50), lambda: Concurrency(4)])
def test_real_threads_meet_a_limit_together(serve, caplog, limit):
    caplog.set_level("ERROR")
    refuses, lock, began = limit(), threading.Lock(), time.monotonic()

    def script(request):
        with lock:
            wait = refuses(time.monotonic() - began, 0.02, request.prompt)
        return Status(429) if wait else [Pause(0.02), request.prompt]

    provider, prompts = serve(script), [str(number) for number in range(300)]
    assert [r.text for r in provider.client(backoff_initial=1).map(prompts, 16)] == prompts
    assert len(provider.requests) - len(prompts) <= 40


def test_other_prompts_are_answered_while_a_refused_one_waits_out_its_hint(serve):
    token, others, is_busy = llmretry.CancelToken(), count(1), threading.Event()

    def script(request):
        if request.prompt == "0":
            is_busy.wait(PATIENCE)
            return Status(429, retry_after=100)
        is_busy.set()
        if next(others) == 39:
            token.cancel()
        return [Pause(0.01), "Hi"]

    timer, provider = threading.Timer(PATIENCE, token.cancel), serve(script)
    timer.start()
    with suppress(llmretry.Cancelled):
        list(provider.client().map(map(str, range(40)), 4, cancel=token))
    timer.cancel()
    assert sorted(int(request.prompt) for request in provider.requests) == list(range(40))


def test_a_shared_pause_shows_as_waiting_and_is_not_start_time(serve):
    provider, events = serve("Hi"), []
    client = provider.client(start_timeout=0.6, on_event=events.append)
    pacer = client._models[0].known.pacer
    for _ in range(3):
        refuse(sent(pacer, clock.now()), clock.now() + 0.5, 20)
    reply = client.complete("Hi")
    assert (reply.text, events[0].type, events[0].phase) == ("Hi", "waiting", "rate_limit")


@pytest.mark.parametrize("refusals", [1, 3])
def test_a_long_hint_fails_no_other_call_unsent(serve, refusals):
    client = serve(*[Status(429, retry_after=100)] * refusals, "Hi").client(total_timeout=50)
    for _ in range(refusals):
        assert type(failure_of(client.complete, "Hi")) is llmretry.RateLimited
    assert client.complete("Hi").text == "Hi"


def test_a_call_that_is_cancelled_in_the_queue_does_not_strand_those_behind(serve):
    def join_queue(prompt, cancel=None):
        is_queued = threading.Event()

        def watch(event):
            if event.type == "waiting" and event.phase == "rate_limit":
                is_queued.set()

        future = pool.submit(client.with_options(on_event=watch).complete, prompt, cancel=cancel)
        assert is_queued.wait(PATIENCE)
        return future

    provider, token = serve("Hi"), llmretry.CancelToken()
    client = provider.client()
    pace = client._models[0].known.pacer._pace
    limits.pause(client, 1000)
    with ThreadPoolExecutor(2) as pool:
        cancelled, patient = join_queue("cancelled", token), join_queue("patient")
        token.cancel()
        assert type(cancelled.exception(PATIENCE)) is llmretry.Cancelled
        assert len(pace.queue) == 1
        pace.next_slot = 0
        assert patient.result(PATIENCE).text == "Hi"
    assert [request.prompt for request in provider.requests] == ["patient"]


def has_paused(client):
    return next_slot(client._models[0].known.pacer) > -math.inf


def test_a_flex_tier_without_capacity_holds_no_other_call(serve):
    provider = serve(Status(429, retry_after=100))
    client = llmretry.Client("openai:m", base_url=provider.url, api_key="k", total_timeout=50)
    for _ in range(3):
        assert type(failure_of(client.complete, "Hi", flex=True)) is llmretry.RateLimited
    assert not has_paused(client)


def test_a_pause_is_shared_by_copies_and_not_with_other_models_or_clients(serve):
    provider = serve(Status(429, retry_after=100))
    open_a_pause(client := provider.client(total_timeout=50))
    assert has_paused(client.with_options(max_retries=1))
    assert not has_paused(client.with_options(model="other"))
    assert not has_paused(provider.client())


@forks
def test_a_forked_child_does_not_inherit_a_pause(serve):
    open_a_pause(client := serve(Status(429, retry_after=100)).client(total_timeout=50))
    assert in_child(lambda: not has_paused(client))()
    assert has_paused(client)
