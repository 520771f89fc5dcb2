"""Cancellation and Ctrl-C, in every phase and in races."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest

import llmretry
from llmretry._call.asking import Asking
from llmretry._call.runner import Runner
from llmretry._protocols.requests.request import Request
from llmretry.testing import Hang, Pause, ScriptedProvider, Stall, Status

from ..phases import PHASES, stalled_in
from ..support import PATIENCE, assert_prompt, eventually, failure_of


def lateness_of(way, client, prompt, wait):
    """Interrupt a call once `wait` returns, and say how much later the call ended."""
    token, struck = llmretry.CancelToken(), []

    def strike():
        wait()
        time.sleep(0.01)  # so that it is most likely blocked, which is the harder case
        struck.append(time.monotonic())
        if way == "token":
            token.cancel()
        elif sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)  # there Ctrl-C always comes on another thread
        else:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = (lambda *_: token.cancel()) if way == "handler" else signal.default_int_handler
    previous = signal.signal(signal.SIGINT, handler)
    striker = threading.Thread(target=strike)
    try:
        with pytest.raises(KeyboardInterrupt if way == "ctrl-c" else llmretry.Cancelled):
            striker.start()
            client.complete(prompt, cancel=token)
        return time.monotonic() - struck[0]
    finally:
        striker.join()
        signal.signal(signal.SIGINT, previous)


every_way = pytest.mark.parametrize("way", ["token", "handler", "ctrl-c"])


@every_way
@pytest.mark.parametrize("phase", PHASES)
def test_an_interruption_is_prompt_and_hangs_up(phase, way):
    def lateness():
        with stalled_in(phase) as stall:
            late = lateness_of(way, stall.client(), stall.prompt, stall.wait)
            assert stall.saw_hang_up()
            return late

    assert_prompt(lateness)


@every_way
@pytest.mark.parametrize("status", [503, 429], ids=["backoff", "rate limit"])
def test_a_wait_is_interrupted_promptly(serve, way, status):
    def lateness():
        waiting = threading.Event()
        spent = {"x-ratelimit-limit-requests": "2", "x-ratelimit-remaining-requests": "0"}
        provider = serve(Status(status, headers=spent, retry_after=60))
        client = provider.client(on_event=lambda e: e.type != "attempt_started" and waiting.set())
        if status == 429:
            failure_of(client.with_options(max_retries=0, on_event=None).complete, "Hi")
        late = lateness_of(way, client, "Hi", lambda: waiting.wait(PATIENCE))
        assert len(provider.requests) == 1
        return late

    assert_prompt(lateness)


def test_cancel_hangs_up_though_nobody_is_reading(serve):
    provider = serve(["One", "Two", Stall()])
    stream = provider.client().stream("Hi")
    assert next(stream.text()) == "One"
    stream.cancel()
    assert provider.requests[0].hung_up.wait(PATIENCE)
    error = failure_of(next, stream)
    assert (type(error), error.transient) == (llmretry.Cancelled, False)
    assert error.partial.text.startswith("One")


def test_a_cancelled_token_sends_nothing(serve):
    provider, token = serve("Hi"), llmretry.CancelToken()
    token.cancel()
    stream = provider.client().stream("Hi", cancel=token)
    assert type(failure_of(list, stream)) is llmretry.Cancelled
    provider.client().complete("next")
    assert [request.prompt for request in provider.requests] == ["next"]


def test_one_token_serves_many_calls_and_keeps_none(serve):
    provider, token = serve("Hi", Stall()), llmretry.CancelToken()
    client = provider.client()
    client.complete("Hi", cancel=token)
    streams = [client.stream("Hi", cancel=token) for _ in range(5)]
    token.cancel()
    assert {type(failure_of(stream.result)) for stream in streams} == {llmretry.Cancelled}
    assert not token._listeners


def test_a_cancel_outranks_a_verdict_that_has_not_been_read(serve):
    provider = serve(Stall())
    stream = provider.client(start_timeout=0.5, max_retries=0).stream("Hi")
    assert provider.wait_for_requests().hung_up.wait(PATIENCE)
    stream.cancel()
    assert type(failure_of(stream.result)) is llmretry.Cancelled


def test_a_cancel_after_the_end_changes_nothing(serve):
    provider = serve("Hi")
    client = provider.client()
    with client.stream("Hi") as stream:
        reply = stream.result()
    stream.cancel()
    assert stream.result() is reply
    client.complete("Hi")
    assert provider.requests[1].connection == 0


def test_a_stream_closed_under_its_reader_does_not_seem_to_end_well(serve):
    stream = serve(["One", Stall()]).client().stream("Hi")
    texts = stream.text()
    next(texts)
    stream.close()
    assert type(failure_of(list, texts)) is llmretry.Cancelled


@pytest.mark.parametrize("first", ["cancel", "deadline", "payload"])
def test_the_first_of_cancel_deadline_and_payload_decides(serve, first):
    go_on = threading.Event()
    provider = serve([Pause(go_on), "Hi"])
    window = 0.5 if first == "deadline" else None
    stream = provider.client(start_timeout=window, max_retries=0).stream("Hi")
    request = provider.wait_for_requests()
    if first == "payload":
        go_on.set()
        assert stream.result().text == "Hi"
        return
    if first == "cancel":
        stream.cancel()
    assert request.hung_up.wait(PATIENCE)
    go_on.set()
    error = failure_of(stream.result)
    kind = llmretry.Cancelled if first == "cancel" else llmretry.StartTimeout
    assert (type(error), error.partial) == (kind, None)


@pytest.mark.parametrize("keep_answer", [False, True])
def test_a_run_keeps_an_answer_that_had_come_before_the_cancel(serve, keep_answer):
    def cancel_once_answered(event):
        if event.type == "attempt_started":
            eventually(lambda: next(iter(call._race.flights)).ended)
            call.cancel()

    models = serve("Hi").client()._models
    call = Runner(
        models,
        Asking(Request("Hi", {}), models[0]),
        cancel_once_answered,
        deliver=False,
        keep_answer=keep_answer,
    )
    if keep_answer:
        assert list(call.events())[-1].reply.text == "Hi"
    else:
        assert type(failure_of(list, call.events())) is llmretry.Cancelled


def test_a_close_from_another_thread_does_not_overtake_on_event(serve):
    told, is_inside, is_closed = [], threading.Event(), threading.Event()

    def on_event(event):
        if event.type == "retrying":
            is_inside.set()
            is_closed.wait(PATIENCE)
        told.append(event.type)

    stream = serve(Status(503)).client(on_event=on_event).stream("Hi")
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(failure_of, stream.result)
        assert is_inside.wait(PATIENCE)
        stream.close()
        is_closed.set()
        assert type(reading.result(PATIENCE)) is llmretry.Cancelled
    assert told == ["attempt_started", "retrying", "call_ended"]


def test_a_cancelled_stream_gives_back_its_turn_though_nobody_reads(serve):
    client = serve(Hang()).client(fallbacks=["b"])
    stream, pacer = client.stream("Hi"), client._models[0].known.pacer
    assert pacer._in_flight
    stream.cancel()
    assert not pacer._in_flight


def at_line(number, act):
    """A trace function that calls `act`, as a signal would, at that line run in the retry loop."""
    lines = count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("llmretry._call"):
            return None
        if event == "line" and next(lines) == number:
            act()
        return trace

    return trace


@pytest.mark.usefixtures("nothing_is_left_behind")
@pytest.mark.parametrize("way", ["cancel", "close"])
@pytest.mark.parametrize("stride", [97, pytest.param(1, marks=pytest.mark.soak)])
def test_a_handler_may_act_at_any_line_of_a_retry_and_a_race(way, stride, caplog):
    caplog.set_level("ERROR")

    def script(request):
        return next(faults, ["One", "Two"])

    def act():
        acted.append(True)
        getattr(stream, way)()

    for line in count(0, stride):
        told, texts, acted, tracer = [], [], [], sys.gettrace()
        faults = iter([Status(429), Hang()])
        with ScriptedProvider(script) as provider:
            client = provider.client(model="a", fallbacks=["b"], hedge=0.01, on_event=told.append)
            stream = client.stream("Hi")
            provider.wait_for_requests()
            sys.settrace(at_line(line, act))
            try:
                with suppress(llmretry.Cancelled):
                    for event in stream:
                        texts += [event.text] if event.type == "text_delta" else []
                        if acted and way == "close":
                            break  # the call must end with no further read
            finally:
                sys.settrace(tracer)
            assert [event for event in told if event.type == "call_ended"] == told[-1:]
            assert told[-1].outcome == "ok" or acted
            assert "OneTwo".startswith("".join(texts))
            assert len(told[-1].attempts) >= sum(r.prompt == "Hi" for r in provider.requests)
            client.close()
            pacers = [model.known.pacer for model in client._models]
            assert not any(pacer._in_flight for pacer in pacers)
        if not acted:
            break
    assert line > 300


@pytest.mark.parametrize("script", ["Hi", Status(400)], ids=repr)
def test_a_token_that_has_yet_to_tell_its_calls_outranks_their_ends(serve, script):
    token = llmretry.CancelToken()
    stream = serve(script).client().stream("Hi", cancel=token)
    token._cancelled = True  # as if the thread in `cancel` had been switched out after this line
    assert type(failure_of(stream.result)) is llmretry.Cancelled
