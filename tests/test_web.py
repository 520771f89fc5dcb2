import asyncio
import gc
import json
import logging
import threading

import pytest

import llmretry
from llmretry.testing import Call, Error, Pause, Reasoning, Stall, Status, Thinking
from llmretry.web import EventStream

from .forking import forks, in_child
from .hosts.processes import run_python
from .support import PATIENCE, chunk, eventually, every_protocol, sse


def events(body):
    lines = b"".join(body).decode().splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line not in ("", ":")]


def test_model_text_cannot_forge_an_event(serve):
    forgery = 'a\n\ndata: {"type": "done"}\r\r\u2028'
    sent = events(EventStream(serve(forgery).client().stream("Hi")))
    assert [event["type"] for event in sent] == ["attempt_started", "text_delta", "done"]
    assert sent[1]["text"] == sent[2]["reply"]["text"] == forgery


@pytest.mark.parametrize("last", [Error("internal-host-7"), "Fine"])
def test_nothing_of_the_upstream_reaches_the_browser(serve, last):
    provider = serve(Status(503, "internal-host-7"), [Reasoning("Hm"), "Hi", last])
    sent = events(EventStream(provider.client("anthropic", model="internal-model").stream("Hi")))
    assert not any(secret in json.dumps(sent) for secret in ("internal", "127.0.0.1", "c2NyaXB0"))
    if last != "Fine":
        assert sent[-1] == {"type": "error", "reason": "provider error", "transient": True}


def test_silence_has_a_heartbeat_and_closing_hangs_up(serve):
    provider = serve(Stall())
    body = EventStream(provider.client().stream("Hi"))
    assert b"waiting" in next(data for data in body if b"attempt" not in data)
    body.close()
    assert provider.wait_for_requests().hung_up.wait(PATIENCE)


def test_closing_a_body_that_was_never_read_hangs_up(serve):
    provider = serve(Stall())
    body = EventStream(provider.client().stream("Hi"))
    request = provider.wait_for_requests()
    body.close()
    assert request.hung_up.wait(PATIENCE)


def test_a_view_can_wait_for_the_first_payload(serve):
    client = serve(Status(401), ["a", "b"]).client()
    with pytest.raises(llmretry.AuthError):
        EventStream(client.stream("Hi")).wait()
    sent = events(EventStream(client.stream("Hi")).wait())
    assert [event["text"] for event in sent if "text" in event] == ["a", "b"]


def test_a_refusal_that_quotes_the_prompt_stays_out_of_the_log(serve, caplog):
    caplog.set_level(logging.DEBUG, "llmretry")
    provider = serve(Status(422, {"detail": [{"msg": "Bad", "input": "my diagnosis"}]}))
    sent = events(EventStream(provider.client().stream("my diagnosis")))
    assert (sent[-1]["type"], sent[-1]["transient"]) == ("error", False)
    assert [record.status for record in caplog.records if record.levelname == "ERROR"] == [422]
    assert "diagnosis" not in caplog.text + str([vars(record) for record in caplog.records])


@every_protocol
@pytest.mark.parametrize("reasoning", [False, True])
@pytest.mark.parametrize("tool_arguments", [False, True])
def test_reasoning_and_arguments_are_each_opt_in(serve, protocol, reasoning, tool_arguments):
    client = serve([Reasoning("a thought"), Call("find", {"q": "an argument"})]).client(protocol)
    asked = {"reasoning": reasoning, "tool_arguments": tool_arguments}
    body = EventStream(client.stream("Hi"), **{name: True for name in asked if asked[name]})
    *sent, done = events(body)
    for text in json.dumps(sent), json.dumps(done):
        assert ("a thought" in text, "an argument" in text) == (reasoning, tool_arguments)
        assert "find" in text


def more_arguments(text, **function):
    return sse(chunk(tool_calls=[{"index": 0, "function": {"arguments": text, **function}}]))


@pytest.mark.parametrize(
    ("protocol", "script"),
    [
        ("chat", [Reasoning("secret"), Pause(0.01)] * 2000),
        (
            "chat",
            [more_arguments('{"a": "', name="f"), *[more_arguments("secret"), Pause(0.01)] * 2000],
        ),
        ("anthropic", [Thinking(), Pause(PATIENCE, heartbeat=0.01), "Hi"]),
    ],
    ids=["reasoning", "arguments", "hidden"],
)
def test_work_that_is_not_shown_has_a_heartbeat(serve, protocol, script):
    provider, ticks = serve(script), []
    for frame in EventStream(provider.client(protocol).stream("Hi")):
        assert b"secret" not in frame
        ticks += [event["elapsed"] for event in events([frame]) if event.get("phase") == "thinking"]
        if len(ticks) == 2:
            break
    assert ticks[1] - ticks[0] >= 0.5
    assert provider.requests[0].hung_up.wait(PATIENCE)


def read_to_the_first_token(body):
    frames = iter(body)
    assert any(b"text_delta" in frame for frame in frames)
    return frames


@pytest.mark.parametrize(
    ("script", "kind"), [("Hi", llmretry.Reply), (["Hi", Error()], llmretry.ProviderError)]
)
def test_on_done_is_called_once_before_the_last_event(serve, script, kind):
    outcomes = []
    body = EventStream(serve(script).client().stream("Hi"), on_done=outcomes.append)
    assert [len(outcomes) for _ in body] == [0, 0, 1]
    body.close()
    del body
    assert [type(outcome) for outcome in outcomes] == [kind]


def test_on_done_gets_the_text_so_far_when_the_browser_leaves(serve):
    outcomes = []
    body = EventStream(serve(["Hi", Stall()]).client().stream("Hi"), on_done=outcomes.append)
    frames = read_to_the_first_token(body)
    body.close()
    frames.close()
    assert [(type(error), error.partial.text) for error in outcomes] == [(llmretry.Cancelled, "Hi")]


def test_a_body_may_be_closed_while_another_thread_reads_it(serve):
    outcomes, rest = [], []
    body = EventStream(serve(["Hi", Stall()]).client().stream("Hi"), on_done=outcomes.append)
    reader = threading.Thread(target=rest.extend, args=[read_to_the_first_token(body)])
    reader.start()
    body.close()
    reader.join()
    assert [type(outcome) for outcome in outcomes] == [llmretry.Cancelled]
    assert events(rest)[-1]["reason"] == "cancelled"


@pytest.mark.parametrize("end", [EventStream.close, iter], ids=["closed", "dropped"])
def test_on_done_is_called_for_a_body_that_is_never_read(serve, end):
    outcomes = []
    end(EventStream(serve(Stall()).client().stream("Hi"), on_done=outcomes.append))
    assert [type(outcome) for outcome in outcomes] == [llmretry.Cancelled]


def test_on_done_gets_what_wait_raises(serve):
    outcomes = []
    body = EventStream(serve(Status(401)).client().stream("Hi"), on_done=outcomes.append)
    with pytest.raises(llmretry.AuthError) as caught:
        body.wait()
    assert outcomes == [caught.value]
    body.close()
    assert len(outcomes) == 1


def test_on_done_is_called_when_the_applications_own_code_raises(serve):
    def on_event(event):
        assert event.type != "retrying"

    outcomes = []
    stream = serve(Status(503)).client(on_event=on_event).stream("Hi")
    with pytest.raises(AssertionError):
        EventStream(stream, on_done=outcomes.append).wait()
    assert [isinstance(outcome, llmretry.LLMError) for outcome in outcomes] == [True]


def test_on_done_is_called_when_on_event_raises_at_the_end(serve):
    def on_event(event):
        assert event.type != "call_ended"

    outcomes = []
    stream = serve(Stall()).client(on_event=on_event).stream("Hi")
    body = EventStream(stream, on_done=outcomes.append)
    body.close()
    assert [type(outcome) for outcome in outcomes] == [llmretry.Cancelled]


def test_a_body_may_be_closed_from_inside_its_own_read(serve):
    """As a signal handler can do."""
    outcomes = []
    client = serve(Status(503)).client(on_event=lambda e: e.type == "retrying" and body.close())
    body = EventStream(client.stream("Hi"), on_done=outcomes.append)
    assert events(body)[-1]["reason"] == "cancelled"
    assert [type(outcome) for outcome in outcomes] == [llmretry.Cancelled]


@forks
def test_a_forked_child_does_not_save_its_parents_turn(serve):
    outcomes = []
    body = EventStream(serve("Hi").client().stream("Hi"), on_done=outcomes.append)
    assert in_child(lambda: body.close() or not outcomes)()
    assert events(body)[-1]["type"] == "done"
    assert len(outcomes) == 1


def test_a_failure_is_logged_with_the_fields_of_its_attempt(serve, caplog):
    provider = serve(Status(401, headers={"x-request-id": "req-7"}))
    seen = []
    events(EventStream(provider.client(on_event=seen.append).stream("Hi")))
    (record,) = caplog.records
    assert (record.call_id, record.status, record.request_id) == (seen[0].call_id, 401, "req-7")
    assert provider.url.endswith(record.host)


def test_a_failing_on_done_is_logged_and_the_answer_still_ends(serve, caplog):
    body = EventStream(serve("Hi").client().stream("Hi"), on_done=lambda reply: 1 / 0)
    assert events(body)[-1]["type"] == "done"
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("on_done", [asyncio.sleep, "save"])
def test_an_on_done_that_could_not_run_is_refused(serve, on_done):
    with pytest.raises(llmretry.ConfigError, match="on_done"):
        EventStream(serve("Hi").client().stream("Hi"), on_done=on_done)


def test_many_bodies_are_read_on_one_loop_and_cancelling_one_hangs_up(serve):
    provider, ends = serve(["Hi", Stall()]), []
    client = provider.client()

    def on_done(error):
        ends.append((error.partial.text, threading.current_thread() is threading.main_thread()))

    async def read(started):
        async for frame in EventStream(client.stream("Hi"), on_done=on_done):
            if b"text_delta" in frame:
                started.release()

    async def main():
        started = asyncio.Semaphore(0)
        readers = [asyncio.create_task(read(started)) for _ in range(40)]
        for _ in readers:
            await started.acquire()
        for reader in readers:
            reader.cancel()
        await asyncio.wait(readers)

    asyncio.run(main())
    assert ends == [("Hi", False)] * 40
    eventually(lambda: all(request.hung_up.is_set() for request in provider.requests))


def test_on_done_stays_off_the_loop_when_a_reader_is_cancelled_twice(serve):
    """Starlette cancels each await of a response, even those that clean up."""
    provider, threads, loop_is_free = serve(["Hi", Stall()]), [], threading.Event()

    def on_event(event):  # holds the thread that is closing the body, so that the loop is first
        if event.type == "call_ended" and threading.current_thread() is not threading.main_thread():
            loop_is_free.wait(PATIENCE)

    async def main():
        stream = provider.client(on_event=on_event).stream("Hi")
        body = EventStream(stream, on_done=lambda _: threads.append(threading.current_thread()))
        frames = aiter(body)
        await anext(frames)
        closing = asyncio.create_task(frames.aclose())
        await asyncio.sleep(0)
        closing.cancel()
        await asyncio.wait([closing])
        del closing, frames
        gc.collect()
        loop_is_free.set()

    asyncio.run(main())
    eventually(lambda: threads)
    assert threads != [threading.main_thread()]


def test_importing_it_does_not_load_asyncio():
    assert (
        run_python("-c", "import sys, llmretry.web; print('asyncio' in sys.modules)") == "False\n"
    )


def tool_loop(client, run_tool=lambda: None):
    while True:
        stream = client.stream("Hi")
        yield from stream
        if not stream.result().tool_calls:
            return
        run_tool()


LOOKING = ["Looking.", Call("f")]


@pytest.mark.parametrize(
    ("second", "last", "kind"),
    [("Found", "done", llmretry.Reply), (["Found", Error()], "error", llmretry.ProviderError)],
)
@pytest.mark.parametrize("asgi", [False, True])
def test_the_calls_of_a_tool_loop_end_once(serve, second, last, kind, asgi):
    async def frames():
        return [frame async for frame in body]

    outcomes = []
    body = EventStream(tool_loop(serve(LOOKING, second).client()), on_done=outcomes.append).wait()
    sent = events(asyncio.run(frames()) if asgi else body)
    assert [event["text"] for event in sent if "text" in event] == ["Looking.", "Found"]
    assert [event for event in sent if event["type"] in ("done", "error")] == sent[-1:]
    assert (sent[-1]["type"], [type(outcome) for outcome in outcomes]) == (last, [kind])
    assert getattr(outcomes[0], "partial", outcomes[0]).text == "Found"


@pytest.mark.parametrize("while_reading", [False, True])
def test_leaving_a_tool_loop_hangs_up_on_its_latest_call(serve, while_reading):
    outcomes, provider = [], serve(LOOKING, ["So far", Stall()])
    body = EventStream(tool_loop(provider.client()), on_done=outcomes.append)
    frames = iter(body)
    next(frame for frame in frames if b"So far" in frame)
    reader = threading.Thread(target=list, args=[frames if while_reading else ()])
    reader.start()
    body.close()
    reader.join()
    assert provider.requests[1].hung_up.wait(PATIENCE)
    assert [(type(e), e.partial.text) for e in outcomes] == [(llmretry.Cancelled, "So far")]


def test_on_done_is_called_when_a_tool_raises(serve):
    outcomes = []
    body = EventStream(tool_loop(serve(LOOKING).client(), lambda: 1 / 0), on_done=outcomes.append)
    with pytest.raises(ZeroDivisionError):
        events(body)
    assert [(type(e), e.partial.text) for e in outcomes] == [(llmretry.Cancelled, "Looking.")]


def test_on_done_is_called_when_a_generator_fails_to_close(serve):
    def turns():
        try:
            yield from serve(Stall()).client().stream("Hi")
        finally:
            raise OSError

    outcomes = []
    body = EventStream(turns(), on_done=outcomes.append)
    frames = iter(body)
    next(frames)
    frames.close()
    assert [type(outcome) for outcome in outcomes] == [llmretry.Cancelled]


def test_what_is_not_the_events_of_whole_calls_is_an_error(serve):
    client, outcomes = serve("Hi").client(), []
    with pytest.raises(llmretry.ConfigError, match="given Reply"):
        EventStream(client.complete("Hi"))
    unfinished = [*client.stream("Hi"), *list(client.stream("Hi"))[:-1]]
    for given in client.stream("Hi").text(), [], unfinished:
        assert events(EventStream(given, on_done=outcomes.append))[-1]["type"] == "error"
    assert [type(outcome) for outcome in outcomes] == [llmretry.ConfigError] * 3
