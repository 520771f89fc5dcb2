"""Stalls are caught in every phase, and a healthy answer is never cut off."""

import math
import signal
import socket
import threading
import time

import pytest
from freezegun import freeze_time

import llmretry
from llmretry._attempt import deadlines as _deadlines
from llmretry.testing import Call, Finish, Pause, Reasoning, Stall, Status, Thinking

from ..phases import PHASES, stalled_in
from ..support import (
    PATIENCE,
    SHORT,
    assert_prompt,
    chunk,
    eventually,
    every_protocol,
    failure_of,
    raw_server,
    read_request,
    sse,
    wait_for_hang_up,
)

shows_hidden_work = pytest.mark.parametrize("protocol", ["responses", "anthropic", "gemini"])


def until(stream, kind):
    return next(event for event in stream if isinstance(event, kind))


@every_protocol
@pytest.mark.parametrize("phase", PHASES)
def test_a_stall_is_caught_on_time_in_each_phase(phase, protocol):
    def lateness():
        with stalled_in(phase, protocol) as stall:
            client = stall.client(start_timeout=SHORT, max_retries=0)
            stream = client.stream(stall.prompt)
            returned = time.monotonic()
            error = failure_of(stream.result)
            waited = time.monotonic() - returned
            assert type(error) is llmretry.StartTimeout
            assert error.limit == SHORT
            if not stall.reached.is_set():  # the machine was too busy to get that far in time
                return math.inf
            if error.attempts[0].elapsed < SHORT + 0.05:
                assert stall.saw_hang_up()
            return max(waited, error.attempts[0].elapsed) - SHORT

    assert_prompt(lateness)


def test_a_connect_that_the_kernel_leaves_hanging_is_caught():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        address = full.getsockname()
        with socket.create_connection(address):
            client = llmretry.Client(
                "m",
                protocol="chat",
                base_url=f"http://127.0.0.1:{address[1]}",
                start_timeout=SHORT,
                max_retries=0,
            )
            assert type(failure_of(client.complete, "Hi")) is llmretry.StartTimeout


@pytest.mark.parametrize(
    ("heartbeat", "words"), [(0.01, "only heartbeats"), (None, "no heartbeats")]
)
def test_start_timeout_says_whether_heartbeats_came(serve, heartbeat, words):
    client = serve([b"", Stall(heartbeat)]).client(start_timeout=0.5, max_retries=0)
    message = str(failure_of(client.complete, "Hi"))
    assert words in message
    assert "raise start_timeout" in message


@every_protocol
def test_whitespace_does_not_start_an_answer(serve, protocol):
    provider = serve(["\n", " ", Stall()], ["\n", " ", "Hi"])
    stream = provider.client(protocol, start_timeout=0.5).stream("Hi")
    assert list(stream.text()) == ["\n Hi"]
    assert [record.outcome for record in stream.result().attempts] == ["start timeout", "ok"]


@every_protocol
def test_heartbeats_do_not_refresh_the_idle_deadline(serve, protocol):
    provider = serve(["Hi", Stall(heartbeat=0.01)])
    events = []
    client = provider.client(protocol, idle_timeout=SHORT, on_event=events.append)
    assert type(failure_of(client.stream("Hi").result)) is llmretry.IdleTimeout
    assert events[-2] == llmretry.TimedOut("idle", SHORT)


@every_protocol
@pytest.mark.parametrize("piece", ["word ", Reasoning("hm "), Call("f")], ids=repr)
def test_a_flowing_stream_outlives_ten_minutes(serve, protocol, piece, skip_ahead):
    gates = [threading.Event() for _ in range(5)]
    provider = serve([*(step for gate in gates for step in (piece, Pause(gate))), "end"])
    stream = provider.client(protocol, max_retries=0).stream("Hi")
    for gate in gates:
        until(stream, llmretry.TextDelta | llmretry.ReasoningDelta | llmretry.ToolCallStart)
        skip_ahead(250)
        gate.set()
    assert stream.result().attempts[0].elapsed > 1250


def test_tool_arguments_alone_keep_a_stream_alive(serve, skip_ahead):
    def piece(text, **first):
        return sse(chunk(tool_calls=[{"index": 0, "function": {"arguments": text, **first}}]))

    gates = [threading.Event() for _ in range(4)]
    middle = [step for gate in gates for step in (piece("x"), Pause(gate))]
    provider = serve([piece('{"a": "', name="f"), *middle, piece('"}'), sse("[DONE]")])
    stream = provider.client(max_retries=0).stream("Hi")
    until(stream, llmretry.ToolCallDelta)
    for gate in gates:
        until(stream, llmretry.ToolCallDelta)
        skip_ahead(250)
        gate.set()
    assert stream.result().tool_calls[0].arguments == {"a": "xxxx"}


@every_protocol
def test_the_first_text_may_come_later_than_the_idle_timeout(serve, protocol):
    client = serve([Pause(SHORT * 4), "Hi"]).client(protocol, idle_timeout=SHORT * 3, max_retries=0)
    assert client.complete("Hi").text == "Hi"


@every_protocol
def test_a_slow_consumer_is_never_timed_out(serve, protocol, skip_ahead):
    provider = serve(["a", "b", "c"])
    stream = provider.client(protocol, max_retries=0).stream("Hi")
    texts = stream.text()
    assert next(texts) == "a"
    eventually(lambda: stream._call._race.flowing.ended)  # the worker reads on by itself
    skip_ahead(10_000)
    assert list(texts) == ["b", "c"]


@shows_hidden_work
def test_hidden_thinking_with_pings_outlives_both_deadlines(serve, protocol):
    provider = serve([Thinking(), Pause(1.2, heartbeat=0.02), "Hi"])
    client = provider.client(protocol, start_timeout=0.5, idle_timeout=0.5, max_retries=0)
    assert client.complete("Hi").text == "Hi"


@shows_hidden_work
def test_hidden_thinking_that_falls_silent_is_retried(serve, protocol):
    provider = serve([Thinking(), Stall()], "Hi")
    reply = provider.client(protocol, idle_timeout=0.3).stream("Hi").result()
    assert [record.outcome for record in reply.attempts] == ["idle timeout", "ok"]


@shows_hidden_work
def test_endless_thinking_ends_and_is_not_paid_for_again(serve, protocol):
    provider, events = serve([Thinking(), Stall(heartbeat=0.01)]), []
    client = provider.client(protocol, thinking_timeout=SHORT, on_event=events.append)
    error = failure_of(client.complete, "Hi")
    assert (type(error), error.limit, error.transient) == (llmretry.IdleTimeout, SHORT, False)
    assert events[-2] == llmretry.TimedOut("thinking", SHORT)
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("protocol", "options", "reasoning", "window"),
    [
        ("chat", {}, "high", 300),
        ("chat", {}, None, 60),
        ("chat", {}, "none", 60),
        ("chat", {"start_timeout": 60}, "high", 60),
        ("responses", {}, "high", 60),
        ("chat", {"streaming": False}, "high", 180),
    ],
)
def test_reasoning_on_chat_gets_the_idle_window(serve, protocol, options, reasoning, window):
    first = next(serve("Hi").client(protocol, **options).stream("Hi", reasoning=reasoning))
    assert first == llmretry.AttemptStarted(1, 5, window, "scripted")


@every_protocol
def test_request_timeout_covers_a_plain_body_that_trickles(serve, protocol):
    provider = serve(Stall(heartbeat=0.01))
    client = provider.client(protocol, streaming=False, request_timeout=SHORT, max_retries=1)
    error = failure_of(client.complete, "Hi")
    assert (type(error), error.attempt) == (llmretry.RequestTimeout, 2)


def test_start_timeout_does_not_apply_to_plain_requests(serve):
    client = serve([Pause(SHORT * 2), "Hi"]).client(streaming=False, start_timeout=SHORT)
    assert len(client.complete("Hi").attempts) == 1


def test_total_timeout_ends_a_flowing_stream(serve):
    provider = serve(lambda _: (step for _ in range(9999) for step in ("x", Pause(0.01))))
    error = failure_of(provider.client(total_timeout=0.5).complete, "Hi")
    assert (type(error), error.limit, error.attempt) == (llmretry.TotalTimeout, 0.5, 1)
    assert error.partial.text.startswith("x")


def test_a_shutdown_of_a_close_delimited_body_is_not_a_clean_end():
    def handle(sock):
        read_request(sock)
        sock.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + sse(chunk("Hi")))
        wait_for_hang_up(sock)

    with raw_server(handle) as port:
        url = f"http://127.0.0.1:{port}"
        stream = llmretry.Client("m", protocol="chat", base_url=url, idle_timeout=SHORT).stream(
            "Hi"
        )
        assert next(stream.text()) == "Hi"  # and it was not held back until the body's end
        assert type(failure_of(stream.result)) is llmretry.IdleTimeout


def test_the_final_end_mark_ends_the_call_though_the_body_lingers(serve):
    provider = serve([sse(chunk("Hi"), "[DONE]"), Stall()])
    assert provider.client(idle_timeout=None).complete("Hi").attempts[0].elapsed < 4
    assert provider.requests[0].hung_up.wait(PATIENCE)


def test_after_a_finish_reason_it_reads_on_for_a_while(serve, monkeypatch):
    monkeypatch.setattr(_deadlines, "CLOSING_TIME", 1)
    usage = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 2}}
    provider = serve([sse(chunk("Hi", "stop")), Pause(0.05), sse(usage), Stall(heartbeat=0.01)])
    reply = provider.client(max_retries=0).complete("Hi")
    assert (reply.text, reply.usage.output_tokens) == ("Hi", 2)


def test_total_timeout_does_not_pass_off_text_that_still_flows_after_a_finish_reason(serve):
    provider = serve([sse(chunk("a", "stop"), chunk("b")), Stall()])
    error = failure_of(provider.client(total_timeout=1).complete, "Hi")
    assert (type(error), error.partial.text) == (llmretry.TotalTimeout, "ab")


@pytest.mark.posix
def test_a_signal_handler_that_outlasts_a_wait_does_not_hang_the_call(serve):
    def on_event(event):
        if event.type == "retrying":
            threading.Timer(
                0.02, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]
            ).start()

    previous = signal.signal(signal.SIGUSR1, lambda *_: (time.sleep(SHORT * 2), handled.set()))
    handled = threading.Event()
    client = serve(Status(503, retry_after=SHORT), "Hi").client(on_event=on_event)
    assert client.complete("Hi").text == "Hi"
    assert handled.wait(PATIENCE)
    signal.signal(signal.SIGUSR1, previous)


def test_running_usage_is_not_taken_for_an_ending(serve, monkeypatch):
    monkeypatch.setattr(_deadlines, "CLOSING_TIME", 0.01)
    first = chunk("Hi") | {"usage": {"prompt_tokens": 1, "completion_tokens": 1}}
    client = serve([sse(first), Stall()]).client(idle_timeout=SHORT, max_retries=0)
    assert type(failure_of(client.complete, "Hi")) is llmretry.IdleTimeout


def test_a_gemini_stop_before_its_own_tool_runs_is_not_the_end(serve, monkeypatch):
    def frame(part):
        return sse({"candidates": [{"content": {"parts": [part]}, "finishReason": "STOP"}]})

    monkeypatch.setattr(_deadlines, "CLOSING_TIME", 0.01)
    provider = serve([frame({"executableCode": {"code": "1"}}), Pause(SHORT), frame({"text": "1"})])
    assert provider.client("gemini", max_retries=0).complete("Hi").text == "1"


def test_waiting_is_reported_about_once_a_second(serve):
    go_on = threading.Event()
    stream = serve([Pause(go_on, heartbeat=0.05), "Hi", Finish()]).client().stream("Hi")
    first, second = until(stream, llmretry.Waiting), until(stream, llmretry.Waiting)
    go_on.set()
    assert (first.phase, first.limit) == ("start", 60)
    assert 1 <= first.elapsed <= second.elapsed - 1
    assert stream.result().text == "Hi"


def test_deadlines_and_backoff_work_under_freezegun(serve):
    provider = serve(Stall(), "Hi")
    with freeze_time("2020-01-01"):
        reply = provider.client(start_timeout=0.5, backoff_initial=0.05).complete("Hi")
    assert [record.outcome for record in reply.attempts] == ["start timeout", "ok"]
