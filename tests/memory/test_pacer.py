"""Calls that share a client share what it learns of a rate limit."""

import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest

import llmretry
from llmretry._memory.pacer import Pacer, Turn
from llmretry.testing import Pause, Status

from .. import limits
from ..attempt.test_resources import forks, in_child
from ..limits import Bucket, Concurrency, SlidingWindow, Strays, Window
from ..support import PATIENCE, failure_of
from .simulation import POLICY, Simulation

with_and_without_hints = pytest.mark.parametrize("hints", [True, False], ids=["hints", "no hints"])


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
    """A pacer that has met a cap, and the two requests that fill it."""
    pacer = Pacer()
    first, second, third = (sent(pacer, 0) for _ in range(3))
    refuse(third, 0.01, 1)
    first.answered(0.1)
    return pacer, [second, sent(pacer, 0.1)]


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
    limit, prompts, latency, seconds, refusals, hints
):
    run = Simulation(limit(), latency, hints=hints).map(prompts)
    assert run.failures == 0
    assert run.seconds < seconds
    assert run.refusals <= refusals


@with_and_without_hints
@pytest.mark.parametrize("spread", [0, 0.5], ids=["even answers", "varied answers"])
@pytest.mark.parametrize(
    ("most", "threads", "latency"), [(1, 8, 0.05), (4, 16, 0.05), (15, 16, 0.5), (20, 64, 30)]
)
def test_a_cap_is_kept_full(most, threads, latency, spread, hints):
    run = Simulation(Concurrency(most), latency, hints=hints, spread=spread).map(75 * most, threads)
    assert run.failures == 0
    assert run.seconds < 1.5 * 75 * latency
    assert run.refusals < threads + 30


@with_and_without_hints
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("most", "threads", "latency"), [(2, 6, 20), (4, 16, 40), (3, 16, 90)])
def test_no_call_spends_its_retries_on_tests_of_a_cap(most, threads, latency, seed, hints):
    run = Simulation(Concurrency(most), latency, hints=hints, spread=0.5, trip=0.04, seed=seed)
    assert run.map(30 * most, threads).failures == 0


@with_and_without_hints
def test_calls_fail_in_bounded_time_when_a_limit_closes_for_good(hints):
    run = Simulation(limits.closing(1, wait=20), 0.5, hints=hints).map(48)
    assert run.failures == 16
    assert run.now < 400


@pytest.mark.parametrize("second", [5, 5.2, 25.05, 25.5], ids=lambda time: f"second at {time}")
@pytest.mark.parametrize(("rate", "latency"), [(10, 0.03), (20, 1)])
def test_callers_are_at_full_speed_within_two_hints_of_two_strays(rate, latency, second):
    run = Simulation(Strays(5, second, wait=20), latency).arrivals(rate, 70, total_timeout=10)
    later = [ended - began for began, ended in run.answers if began > second + 21 + latency]
    assert len(later) > 20 * rate
    assert max(later) < latency + 0.01


@pytest.mark.parametrize("second", [5, 5.2, 25.05], ids=lambda time: f"second at {time}")
@pytest.mark.parametrize("threads", [4, 16])
def test_two_strays_cost_a_map_only_the_waits_of_their_own_calls(threads, second):
    run = Simulation(Strays(5, second, wait=20), 0.5).map(120 * threads, threads)
    assert (run.refusals, run.failures) == (2, 0)
    assert run.seconds < 60 + 2 * 20 / threads + 2


@pytest.mark.parametrize("hint", [None, 1, 5, 20])
@pytest.mark.parametrize("prompt", [0, 11])
@pytest.mark.parametrize(("threads", "latency"), [(3, 0.1), (8, 2), (64, 0.5)])
def test_a_prompt_that_is_always_refused_does_not_slow_the_others(threads, latency, prompt, hint):
    run = Simulation(limits.always_refusing(prompt, wait=hint or 1), latency, hints=bool(hint))
    run.map(round(8 / latency) * threads, threads)
    assert (run.refusals, run.failures) == (6, 1)
    assert run.seconds < 16


@with_and_without_hints
@pytest.mark.parametrize("share", [0.01, 0.05])
@pytest.mark.parametrize("threads", [1, 4, 64])
def test_refusals_at_random_cost_little_more_than_their_own_waits(threads, share, hints):
    prompts, latency = 300 + 20 * threads, 0.5
    run = Simulation(limits.at_random(share, wait=1), latency, hints=hints, spread=0.3)
    run.map(prompts, threads)
    assert run.failures == 0
    assert run.seconds < 1.6 * (prompts * latency + run.refusals) / threads


@with_and_without_hints
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("share", [0.1, 0.2])
def test_frequent_refusals_at_random_are_not_learned_as_a_rate(share, seed, hints):
    run = Simulation(limits.at_random(share, 1, seed), 0.5, hints=hints, spread=0.3).map(800)
    assert run.seconds < 2 * (800 * 0.5 + run.refusals) / 16


@with_and_without_hints
def test_a_limit_is_still_found_among_refusals_at_random(hints):
    limit = limits.both(limits.at_random(0.1, wait=1), Bucket(5))
    run = Simulation(limit, 0.5, hints=hints, spread=0.3).map(400, 32)
    assert run.failures == 0
    assert run.seconds < 1.5 * 80


def test_nobody_waits_before_the_first_refusal():
    pacer = Pacer()
    assert len([sent(pacer, 5) for _ in range(1000)]) == 1000
    assert pacer.opens_at < 5


def test_a_lone_hint_holds_every_call():
    pacer = Pacer()
    refuse(sent(pacer, 5), 5, 20)
    assert pacer.opens_at == 25
    assert [Turn(pacer, 6, lambda: None, None).wait(6) for _ in range(3)] == [19] * 3


def test_an_answer_ends_the_hold_and_wakes_the_first_in_line():
    pacer, woken = Pacer(), threading.Event()
    refused, other = sent(pacer, 5), sent(pacer, 5)
    refuse(refused, 5.01, 20)
    waiting = queued(pacer, 5.5, wake=woken.set)
    assert pacer.opens_at < 5.5
    other.answered(6)
    assert woken.is_set()
    assert waiting.wait(6) == 0


def test_an_answer_does_not_end_the_pause_after_many_refusals():
    pacer = Pacer()
    first, second, *rest = (sent(pacer, 5) for _ in range(8))
    rest.pop().answered(6)
    for turn in rest[:3]:
        refuse(turn, 6, 20)
    first.answered(7)
    second.answered(7)
    assert pacer.opens_at == 26


def test_a_quiet_client_is_not_taken_for_a_low_limit():
    pacer, now = Pacer(), 1000
    for turn in [sent(pacer, now) for _ in range(6)][3:]:
        refuse(turn, now, 1)
    for gap in 2, 8, 30, 100:
        sent(pacer, now + 1).answered(now + 1.1)
        now += gap
        refuse(sent(pacer, now), now, 1)
    assert len([sent(pacer, now + 1) for _ in range(8)]) == 8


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
        if "llmretry/_memory" not in frame.f_code.co_filename:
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
                run.map(6, 4)
        finally:
            sys.settrace(tracer)
        if next(lines) <= chosen:
            assert chosen > 500
            return
        yield run


def assert_works(run):
    after = Simulation(limits.unlimited)
    after.pacer, after.now = run.pacer, run.now
    assert after.map(8, 4).seconds < run.now + 15


def test_ctrl_c_in_the_middle_of_a_method_leaves_it_working():
    def press(run):
        raise KeyboardInterrupt

    for run in interrupted_runs(press):
        assert_works(run)


def test_a_signal_handler_can_make_a_call_in_the_middle_of_a_method():
    def call(run):
        turn = Turn(run.pacer, run.now, lambda: None, None)
        if not turn.wait(run.now):
            worker = threading.Thread(target=turn.answered, args=[run.now], daemon=True)
            worker.start()
            worker.join(PATIENCE)
            assert not worker.is_alive()
        turn.leave()

    for run in interrupted_runs(call):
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
    provider, events = serve(Status(429, retry_after=1), "Hi"), []
    client = provider.client(max_retries=0)
    failure_of(client.complete, "Hi")
    reply = client.with_options(start_timeout=0.6, on_event=events.append).complete("Hi")
    assert (reply.text, events[0].type, events[0].phase) == ("Hi", "waiting", "rate_limit")


def test_a_shared_pause_counts_toward_the_total(serve):
    provider = serve(Status(429, retry_after=100), "Hi")
    client = provider.client(total_timeout=50)
    assert type(failure_of(client.complete, "Hi")) is llmretry.RateLimited
    assert type(failure_of(client.complete, "Hi")) is llmretry.RateLimited
    assert len(provider.requests) == 1
    assert provider.client().complete("Hi").text == "Hi"  # another client knows nothing of it


def test_calls_that_give_up_in_the_queue_do_not_strand_those_behind(serve):
    has_room, is_full = threading.Event(), threading.Event()

    def script(request):
        if request.prompt == "long":
            is_full.set()
            has_room.wait(PATIENCE)
        return "Hi" if has_room.is_set() else Status(429)

    def join_queue(prompt, cancel=None, **options):
        is_queued = threading.Event()

        def watch(event):
            if event.type == "waiting" and event.phase == "rate_limit":
                is_queued.set()

        copy = client.with_options(on_event=watch, **options)
        future = pool.submit(copy.complete, prompt, cancel=cancel)
        assert is_queued.wait(PATIENCE)
        return future

    provider, token = serve(script), llmretry.CancelToken()
    client = provider.client(backoff_initial=30, max_retries=0)
    with ThreadPoolExecutor(4) as pool:
        long = pool.submit(client.complete, "long")
        assert is_full.wait(PATIENCE)
        assert type(failure_of(client.complete, "refused")) is llmretry.RateLimited
        cancelled = join_queue("cancelled", cancel=token)
        late = join_queue("late", total_timeout=0.3)
        patient = join_queue("patient")
        token.cancel()
        assert type(cancelled.exception(PATIENCE)) is llmretry.Cancelled
        assert type(late.exception(PATIENCE)) is llmretry.RateLimited
        has_room.set()
        assert long.result(PATIENCE).text == patient.result(PATIENCE).text == "Hi"
    assert [request.prompt for request in provider.requests] == ["long", "refused", "patient"]


def test_a_flex_tier_without_capacity_holds_no_other_call(serve):
    provider = serve(Status(429, retry_after=100), "Hi")
    client = llmretry.Client("openai:m", base_url=provider.url, api_key="k", total_timeout=50)
    assert type(failure_of(client.complete, "Hi", flex=True)) is llmretry.RateLimited
    assert client.complete("Hi").text == "Hi"


def test_a_pause_on_one_model_holds_no_other(serve):
    provider = serve(Status(429, retry_after=100), "Hi")
    client = provider.client(total_timeout=50)
    assert type(failure_of(client.complete, "Hi")) is llmretry.RateLimited
    assert client.with_options(model="other").complete("Hi").text == "Hi"


@forks
def test_a_forked_child_does_not_inherit_a_pause(serve):
    client = serve(Status(429, retry_after=100), "Hi").client(total_timeout=50)
    assert type(failure_of(client.complete, "Hi")) is llmretry.RateLimited
    assert in_child(lambda: client.complete("Hi").text == "Hi")()
    assert type(failure_of(client.complete, "Hi")) is llmretry.RateLimited
