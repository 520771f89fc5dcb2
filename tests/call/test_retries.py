"""When a request is sent again, and when it is not."""

import logging
import socket
import subprocess
import sys
import threading

import pytest
from freezegun import freeze_time

import llmretry
from llmretry._base.policy import backoff
from llmretry.testing import Call, Cut, End, Error, Finish, Hang, Pause, Reset, Stall, Status

from ..support import SHORT, both_modes, every_protocol, failure_of, sse

MID_STREAM = [
    (Stall(), llmretry.IdleTimeout),
    (Cut(), llmretry.TruncatedStream),
    (End(), llmretry.TruncatedStream),
    (Reset(), llmretry.ConnectionFailed),
    (Error(), llmretry.ProviderError),
]


def first_delay(client):
    with client.stream("Hi") as stream:
        return next(event for event in stream if event.type == "retrying").delay


@every_protocol
@both_modes
def test_five_failures_and_a_success_make_six_requests(serve, protocol, streaming):
    empty = Finish(input_tokens=7, output_tokens=70)
    provider = serve(
        Status(500), Reset(), empty, Error(), Status(429), ["Hi", Finish("stop", 3, 4)]
    )
    stream = provider.client(protocol, streaming=streaming).stream("Hi")
    assert list(stream.text()) == ["Hi"]
    reply = stream.result()
    assert len(provider.requests) == 6
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (3, 4)
    assert [record.outcome for record in reply.attempts] == [
        *("provider error", "connection failed", "empty answer"),
        *("provider error", "rate limited", "ok"),
    ]
    assert reply.attempts[2].usage.output_tokens == 70


@every_protocol
def test_the_sixth_failure_is_raised_as_it_is(serve, protocol):
    provider = serve(*[Status(503)] * 5, [], "too late")
    error = failure_of(provider.client(protocol).complete, "Hi")
    assert type(error) is llmretry.EmptyCompletion
    assert len(provider.requests) == error.attempt == len(error.attempts) == 6
    assert f"({protocol}, scripted, attempt 6)" in str(error)


@pytest.mark.parametrize("fault", [Status(503, retry_after=0), Reset(), Hang()], ids=repr)
def test_nothing_below_the_runner_retries(serve, fault):
    provider = serve("Warm", fault, "too late")
    client = provider.client(max_retries=0)
    client.complete("Hi")
    assert failure_of(client.with_options(start_timeout=0.5).complete, "Hi").transient
    assert len(provider.requests) == 2


@every_protocol
@pytest.mark.parametrize(("fault", "kind"), MID_STREAM, ids=repr)
def test_a_stream_never_resends_after_its_first_payload(serve, protocol, fault, kind):
    seen = threading.Event()
    provider = serve(["One", Pause(seen), fault], "too late")
    stream = provider.client(protocol, idle_timeout=0.5).stream("Hi")
    assert next(stream.text()) == "One"
    seen.set()
    error = failure_of(stream.result)
    assert (type(error), error.partial.text, error.transient) == (kind, "One", True)
    assert len(provider.requests) == 1
    assert failure_of(stream.result) is error


@every_protocol
@pytest.mark.parametrize("fault", [fault for fault, _ in MID_STREAM], ids=repr)
def test_complete_recovers_in_mid_answer(serve, protocol, fault):
    provider = serve(["One", fault], ["One", " two"])
    assert provider.client(protocol, idle_timeout=0.5).complete("Hi").text == "One two"
    assert len(provider.requests) == 2


def test_restart_is_announced_before_the_answer_starts_again(serve):
    stream = serve(Status(500), ["a", Cut()], "b").client().stream("Hi", restart=True)
    with pytest.raises(llmretry.ConfigError, match="take back"):
        stream.text()
    assert [event.type for event in stream if event.type != "waiting"] == [
        *("attempt_started", "retrying", "attempt_started", "text_delta", "retrying"),
        *("restarted", "attempt_started", "text_delta", "done"),
    ]
    assert stream.result().text == "b"


def test_a_plain_answer_is_not_shown_until_it_proves_whole(serve):
    provider = serve(["a", Call("f", '{"cut')], "b")
    assert list(provider.client(streaming=False).stream("Hi").text()) == ["b"]


@pytest.mark.parametrize(
    ("protocol", "frame"),
    [
        ("responses", {"type": "response.output_item.added", "item": {"type": "mcp_call"}}),
        ("anthropic", {"type": "content_block_start", "content_block": {"type": "mcp_tool_use"}}),
        ("gemini", {"candidates": [{"content": {"parts": [{"executableCode": {}}]}}]}),
    ],
)
def test_a_provider_run_tool_is_never_run_twice(serve, protocol, frame):
    provider = serve([sse(frame), Cut()], "too late")
    assert type(failure_of(provider.client(protocol).complete, "Hi")) is llmretry.TruncatedStream
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("status", "headers", "requests"),
    [
        *[(status, {}, 2) for status in (408, 409, 429, 500, 502, 503, 504, 529)],
        *[(status, {}, 1) for status in (400, 401, 402, 403, 404, 413, 422, 501)],
        (400, {"x-should-retry": "true"}, 2),
        (503, {"X-Should-Retry": "false"}, 1),
    ],
)
def test_which_statuses_are_retried(serve, status, headers, requests):
    provider = serve(Status(status, headers=headers))
    error = failure_of(provider.client(max_retries=1).complete, "Hi")
    assert (error.status, len(provider.requests)) == (status, requests)


@every_protocol
@both_modes
@pytest.mark.parametrize("reason", ["length", "content_filter"])
def test_an_empty_answer_from_a_limit_is_not_retried(serve, protocol, streaming, reason):
    provider = serve(Finish(reason))
    error = failure_of(provider.client(protocol, streaming=streaming).complete, "Hi")
    assert (type(error), error.transient) == (llmretry.EmptyCompletion, False)
    assert len(provider.requests) == 1


def test_a_refused_connection_is_retried():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        client = llmretry.Client("m", protocol="chat", base_url=url, backoff_initial=0)
        error = failure_of(client.complete, "Hi")
    assert (type(error), error.attempt) == (llmretry.ConnectionFailed, 6)
    assert isinstance(error.__cause__, ConnectionRefusedError)


@pytest.mark.parametrize(
    ("refusal", "delay"),
    [
        (Status(429, retry_after=7.5), 7.5),
        (Status(503, headers={"retry-after-ms": "1500", "Retry-After": "9"}), 1.5),
        (Status(429, headers={"Retry-After": "Wed, 01 Jan 2020 00:01:40 GMT"}), 100),
        (Status(429, {"error": {"details": [{"retryDelay": "36s"}]}}), 36),
    ],
)
def test_a_hint_is_waited_in_full(serve, refusal, delay):
    with freeze_time("2020-01-01"):
        assert first_delay(serve(refusal).client(backoff_max=1)) == delay


@pytest.mark.parametrize("hint", ["soon", "-5", "nan", "inf", "0"])
def test_a_useless_hint_gives_way_to_backoff(serve, hint):
    provider = serve(Status(429, headers={"Retry-After": hint}))
    assert 40 < first_delay(provider.client(backoff_initial=100, backoff_max=100)) <= 100


def test_a_hint_above_the_limit_fails_at_once(serve):
    provider = serve(Status(429, retry_after=170), "Hi")
    client = provider.client()
    error = failure_of(client.complete, "Hi")
    assert (type(error), error.retry_after, error.attempt) == (llmretry.RateLimited, 170, 1)
    assert client.complete("Hi").text == "Hi"


def test_a_wait_that_cannot_fit_is_not_begun(serve):
    client = serve(Status(503, retry_after=100)).client(total_timeout=90)
    error = failure_of(client.complete, "Hi")
    assert (error.status, error.attempt) == (503, 1)


def test_backoff_doubles_and_its_jitter_survives_the_cap():
    policy = llmretry.Policy()
    for failures, longest in (1, 1), (2, 2), (5, 16), (6, 30), (5000, 30):
        waits = [backoff(policy, failures) for _ in range(200)]
        assert longest / 2 <= min(waits) < longest * 0.7 < longest * 0.8 < max(waits) <= longest


def test_waiting_is_reported_during_backoff(serve):
    with serve(Status(503, retry_after=60)).client().stream("Hi") as stream:
        waiting = next(e for e in stream if e.type == "waiting" and e.phase != "start")
    assert (waiting.phase, waiting.limit) == ("backoff", 60)


def test_on_event_runs_on_the_calling_thread_and_may_raise(serve):
    threads = []

    def on_event(event):
        threads.append(threading.current_thread())
        if event.type == "retrying":
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        serve(Stall()).client(on_event=on_event, start_timeout=SHORT).complete("Hi")
    assert threads == [threading.current_thread()] * 4


def test_an_error_of_ours_that_on_event_raises_is_not_taken_for_the_calls(serve):
    def on_event(event):
        raise llmretry.QuotaExceeded

    with pytest.raises(llmretry.QuotaExceeded):
        serve("Hi").client(on_event=on_event).stream("Hi")


def test_retries_are_warnings_and_attempts_are_debug(serve, caplog):
    caplog.set_level(logging.DEBUG)
    serve(Status(503), "Hi").client(api_key="sk-very-secret").complete("a private prompt")
    ours = [record for record in caplog.records if record.name == "llmretry"]
    assert [record.levelname for record in ours] == ["DEBUG", "WARNING", "DEBUG"]
    assert "provider error, retry 1/5" in ours[1].getMessage()
    assert "127.0.0.1" in ours[0].getMessage()
    assert "secret" not in caplog.text
    assert "private" not in caplog.text


def test_a_retry_is_visible_with_no_set_up():
    code = (
        "from llmretry.testing import *\n"
        "with ScriptedProvider(Status(503), 'Hi') as p: p.client().complete('Hi')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "retry 1/5" in done.stderr


@pytest.mark.parametrize("declared", [None, 1000])
def test_a_rate_limit_says_where_max_tokens_is_reserved(serve, declared):
    pytest.importorskip("botocore")
    provider = serve(Status(429))
    client = provider.client("bedrock", tokens_per_minute=declared, max_retries=0, total_timeout=9)
    for _ in range(2):
        assert "max_tokens, here 900" in str(failure_of(client.complete, "Hi", max_tokens=900))
    assert len(provider.requests) == (1 if declared else 2)
