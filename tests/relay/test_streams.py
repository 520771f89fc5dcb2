"""What an SDK makes of a stream that is odd, or that fails at any point."""

import json
import threading
from contextlib import nullcontext
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmretry._relay.events import EventCutter
from llmretry.testing import Cut, End, Finish, Pause, Reasoning, Stall, Status, Thinking

from ..bench.answers import Answer
from ..bench.frames import FRAMES, event
from ..support import PATIENCE, both_modes, chunk, every_protocol, sse
from .sdks import BREAKS, KEY, MESSAGES, ask, dumped, openai, underneath


def events_of(protocol):
    frames = FRAMES[protocol](Answer(3))
    return [event(protocol, frame) for frame in (*frames.opening, *frames.tokens, *frames.closing)]


def read(protocol, url, http):
    """The objects that came, and whether the stream then ended cleanly."""
    objects = []
    try:
        for each in ask(protocol, url, http, stream=True):
            objects.append(each)
    except BREAKS:
        return dumped(objects), False
    return dumped(objects), True


@pytest.mark.soak
@every_protocol
@pytest.mark.parametrize("fault", [Cut(), End()], ids=repr)
def test_a_cut_anywhere_gives_an_error_or_all_the_text_and_nothing_twice(serve, protocol, fault):
    events = events_of(protocol)
    body, script = b"".join(events), [[]]
    provider = serve(lambda request: script.pop() if script else events)
    script.clear()
    whole, _ = read(protocol, provider.url, None)
    for at in range(1, len(body), 23):
        script[:] = [[body[:at], fault]]
        objects, is_clean = read(protocol, provider.url, underneath())
        assert objects == whole[: len(objects)]
        assert not is_clean or all(token in str(objects) for token in Answer(3).tokens)


@pytest.mark.parametrize("protocol", ["chat", "responses"])
@pytest.mark.parametrize(
    "report",
    [
        sse({"object": "error", "message": "Out of memory"}),
        b'event: error\ndata: {"message": "Out of memory"}\n\n',
        b"upstream connect error\n\n",
    ],
)
def test_an_error_that_the_sdk_would_miss_is_not_hidden_by_the_end_mark(serve, protocol, report):
    provider = serve(["One", report + sse("[DONE]"), End()])
    objects, is_clean = read(protocol, provider.url, underneath())
    assert ("One" in str(objects), is_clean, len(provider.requests)) == (True, False, 1)


@pytest.mark.parametrize("protocol", ["responses", "anthropic"])
def test_the_last_event_of_a_failed_answer_is_not_given(serve, protocol):
    objects, is_clean = read(protocol, serve([Reasoning("Hm"), Finish()]).url, underneath())
    assert not is_clean
    assert objects[-1]["type"] not in ("response.completed", "message_stop")


def test_text_that_comes_with_the_end_mark_is_not_held_back(serve):
    provider, ended = serve([sse(chunk("One", "stop"), "[DONE]"), Stall()]), []
    http = underneath(on_event=lambda event: ended.append(event.type == "call_ended"))
    assert [any(ended) for _ in ask("chat", provider.url, http, stream=True)] == [False]
    assert any(ended)


@pytest.mark.parametrize("protocol", ["chat", "anthropic"])
@pytest.mark.parametrize("size", [1, 10_000])
def test_fields_may_follow_the_data_of_their_event(serve, protocol, size):
    lines = (each.strip().split(b"\n")[::-1] for each in events_of(protocol))
    *events, last = (b"\n".join([*each, b"id: 1", b"\n"]) for each in lines)
    body = b"".join(events)  # without the last, since nothing is read after the end mark's data
    provider = serve([*(body[at : at + size] for at in range(0, len(body), size)), last])
    assert read(protocol, provider.url, underneath()) == read(protocol, provider.url, None)


@given(st.lists(st.integers(0, 120)), st.sampled_from([b"\n", b"\n\n"]), st.integers(0, 2))
def test_each_event_gets_its_blank_line_however_it_is_read(cuts, end, missing):
    events = [b'event: a\ndata: {"a": "data: {}"}', b'data: {"b":\ndata: 1}\n', b"data: [DONE]"]
    body = events[0] + end + events[1] + b"\n" + events[2] + b"\n\n"[missing:]
    cutter, cuts = EventCutter(drops_comments=False), [0, *sorted(cuts), len(body)]
    passed = b"".join(cutter.feed(body[a:b]) for a, b in pairwise(cuts))
    assert passed + cutter.finish() == b"".join(each.strip() + b"\n\n" for each in events)


@every_protocol
@both_modes
def test_a_limit_that_leaves_no_text_is_a_finish_reason_like_any_other(serve, protocol, streaming):
    provider = serve([Thinking(), Finish("length")])
    ours, theirs = (
        ask(protocol, provider.url, each, stream=streaming) for each in (underneath(), None)
    )
    assert dumped(ours) == dumped(theirs)
    assert len(provider.requests) == 2


def test_text_with_a_rejected_call_passes_with_its_finish_reason(serve):
    answer = {"content": {"parts": [{"text": "a"}]}, "finishReason": "MALFORMED_FUNCTION_CALL"}
    assert read("gemini", serve(sse({"candidates": [answer]})).url, underneath())[1]


def test_the_failure_of_any_choice_is_an_error(serve):
    failed = {"choices": [{"index": 1, "delta": {}, "finish_reason": "error"}]}
    provider = serve(sse(chunk("a", "stop"), failed, "[DONE]"))
    with pytest.raises(openai.APIConnectionError):
        list(ask("chat", provider.url, underneath(), stream=True, n=2))


@pytest.mark.parametrize("then", [Cut(), sse("[DONE]")], ids=["cut", "empty"])
def test_several_choices_that_only_name_their_role_are_retried_unseen(serve, then):
    roles = [{"choices": [{"index": n, "delta": {"role": "assistant"}}]} for n in (0, 1)]
    texts = [{"choices": [{"index": n, "delta": {"content": "a"}}]} for n in (1, 0)]
    provider = serve([sse(*roles), then], sse(*roles, *texts, "[DONE]"))
    assert len(list(ask("chat", provider.url, underneath(), stream=True, n=2))) == 4


def test_several_plain_choices_are_retried_only_if_all_are_empty(serve):
    def answer(*texts):
        choices = [{"index": n, "message": {"content": text}} for n, text in enumerate(texts)]
        return Status(200, {"choices": choices})

    provider = serve(answer("", ""), answer("", "b"))
    [completion] = ask("chat", provider.url, underneath(), stream=False, n=2)
    assert (completion.choices[1].message.content, len(provider.requests)) == ("b", 2)


@pytest.mark.parametrize("is_whole", [True, False])
def test_geminis_candidates_are_whole_only_when_each_is(serve, is_whole):
    def candidate(index, finish):
        content = {"parts": [{"text": "a"}]}
        return {"candidates": [{"index": index, "content": content, "finishReason": finish}]}

    provider = serve(sse(candidate(0, "STOP"), candidate(1, "STOP" if is_whole else None)))
    config = {"candidate_count": 2}
    with nullcontext() if is_whole else pytest.raises(BREAKS):
        assert len(list(ask("gemini", provider.url, underneath(), stream=True, config=config))) == 2


def test_a_stream_in_answer_to_a_plain_request_is_an_error(serve):
    provider = serve(Status(200, sse(chunk("a", "stop")), {"Content-Type": "text/event-stream"}))
    with pytest.raises(openai.APIStatusError, match="Call it with streaming"):
        list(ask("chat", provider.url, underneath(), stream=False))


def test_a_plain_answer_is_whole_however_it_is_read(serve):
    document = {"choices": [{"message": {"content": "a}" * 5}, "finish_reason": "stop"}]}
    body = json.dumps(document, indent=1).encode()
    provider = serve([*(body[at : at + 3] for at in range(0, len(body), 3)), Stall()])
    with underneath() as http:
        assert http.post(f"{provider.url}/chat/completions", json={}).json() == document


@pytest.mark.parametrize("then", [End(), Cut(), Stall()], ids=repr)
def test_a_long_plain_answer_passes_if_it_is_whole_however_its_body_ends(serve, then):
    document = {"choices": [{"message": {"content": "é" * 50_000}, "finish_reason": "stop"}]}
    body = json.dumps(document).encode()
    provider = serve([body[:-1], then], [body, then])
    with underneath(request_timeout=2) as http:
        assert http.post(f"{provider.url}/chat/completions", json={}).content == body
    assert len(provider.requests) == 2


def test_a_stream_closed_by_another_thread_does_not_end_cleanly(serve):
    provider = serve(["Hi", Pause(threading.Event())])
    client = openai.OpenAI(base_url=provider.url, api_key=KEY, http_client=underneath())
    stream = client.chat.completions.create(model="m", messages=MESSAGES, stream=True)
    closer = threading.Thread(target=stream.close)
    with pytest.raises(openai.APIConnectionError):
        for each in stream:
            if each.choices[0].delta.content:
                closer.start()
    closer.join()
    assert provider.requests[0].hung_up.wait(PATIENCE)
