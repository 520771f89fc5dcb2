"""An answer that Gemini gives in several requests is one reply, and none of it comes twice."""

import json

import pytest
from pydantic import BaseModel

from llmretry import BadRequest, InvalidOutput, ProviderError, TruncatedStream, Usage
from llmretry._protocols.replies.legs import MOST_IDLE_LEGS
from llmretry.testing import Cut, Stall, Status

from ..protocols.test_legs import frame
from ..support import SHORT, both_modes, failure_of, sse


def leg(*parts, token=None):
    """A whole response, which reads the same whether or not a stream was asked for."""
    return sse(frame(*parts, token=token, finish="CONTINUATION" if token else "STOP", tokens=2))


def tokens_sent(provider):
    return [request.json.get("continuationToken") for request in provider.requests]


def shown(events):
    """The text on the screen of a caller who obeys `Restarted`."""
    text = ""
    for event in events:
        text = "" if event.type == "restarted" else text
        text += event.text if event.type == "text_delta" else ""
    return text


@both_modes
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "texts", [("One", " two", " three"), ("One", " two", ""), ("", " ", "a"), ("a", "\n", "\n")]
)
def test_the_legs_make_one_reply(serve, caplog, streaming, restart, texts):
    provider = serve(leg(texts[0], token="a"), leg(texts[1], token="b"), leg(texts[2]))
    client = provider.client("gemini", streaming=streaming, max_retries=0)
    stream = client.stream("Hi", restart=restart)
    events, reply = list(stream), stream.result()
    assert shown(events) == reply.text == reply.message["content"] == "".join(texts)
    assert not {"retrying", "restarted"} & {event.type for event in events}
    assert (reply.finish_reason, reply.usage) == ("stop", Usage(30, 6))
    assert [(each.outcome, each.usage) for each in reply.attempts] == [("ok", Usage(10, 2))] * 3
    first = provider.requests[0].json
    assert [r.json for r in provider.requests[1:]] == [
        first | {"continuationToken": t} for t in "ab"
    ]
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []


@both_modes
def test_calls_and_signatures_of_every_leg_go_back(serve, streaming):
    thought = {"text": "Hm", "thought": True}
    f, g = ({"functionCall": {"name": n, "args": {"a": 1}}, "thoughtSignature": n} for n in "fg")
    provider = serve(leg(thought, "On", f, token="a"), leg("e", g), leg("Fine"))
    client = provider.client("gemini", streaming=streaming)
    stream = client.stream("Hi")
    starts = [(e.index, e.id) for e in stream if e.type == "tool_call_start"]
    reply = stream.result()
    assert starts == [(0, reply.tool_calls[0].id), (1, reply.tool_calls[1].id)]
    results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in reply.tool_calls]
    client.complete(
        [{"role": "user", "content": "Hi"}, json.loads(json.dumps(reply.message)), *results]
    )
    sent = provider.requests[2].json["contents"][1]["parts"]
    assert (reply.reasoning, sent) == ("Hm", [thought, {"text": "On"}, f, {"text": "e"}, g])


class Count(BaseModel):
    n: int


@both_modes
def test_typed_output_is_the_whole_text_and_a_reask_starts_afresh(serve, streaming):
    provider = serve(leg('{"n":', token="a"), leg('"x"}'), leg('{"n": 1', token="a"), leg("2}"))
    client = provider.client("gemini", streaming=streaming, max_retries=0)
    assert client.complete("Hi", output=Count, reask=1).parsed == Count(n=12)
    assert tokens_sent(provider) == [None, "a", None, "a"]


@both_modes
def test_a_leg_that_fails_before_its_output_is_sent_again(serve, streaming):
    provider = serve(leg("A", token="a"), Status(503), leg("B"))
    stream = provider.client("gemini", streaming=streaming, max_retries=1).stream("Hi")
    assert (list(stream.text()), tokens_sent(provider)) == (["A", "B"], [None, "a", "a"])


def test_each_leg_has_its_own_start_timeout(serve):
    provider = serve(leg("A", token="a"), [b": ping\n\n", Stall()], leg("B"))
    reply = provider.client("gemini", start_timeout=SHORT * 4).stream("Hi").result()
    assert (reply.text, reply.attempts[1].outcome) == ("AB", "start timeout")


@both_modes
@pytest.mark.parametrize(("status", "kind"), [(503, ProviderError), (400, BadRequest)])
def test_a_leg_that_fails_for_good_keeps_the_text_so_far(serve, streaming, status, kind):
    provider = serve(leg("A", token="a"), Status(status))
    error = failure_of(provider.client("gemini", streaming=streaming, max_retries=0).complete, "Hi")
    assert (type(error), error.partial.text, len(provider.requests)) == (kind, "A", 2)


def test_a_cut_at_a_checkpoint_is_mended_with_no_retry(serve):
    provider = serve([sse(frame("A", token="a")), Cut()], leg("B"))
    stream = provider.client("gemini", max_retries=0).stream("Hi")
    assert (list(stream.text()), tokens_sent(provider)) == (["A", "B"], [None, "a"])


@pytest.mark.parametrize(
    "start",
    [
        [[sse(frame("A", token="a"), frame("B")), Cut()]],
        [leg("A", token="a"), [sse(frame("B")), Cut()]],
    ],
    ids=["in the first leg", "in the second"],
)
def test_a_cut_after_more_text_never_repeats_it(serve, start):
    def client():
        def rest(request):
            return leg("B", "C") if "continuationToken" in request.json else leg("A", "B", "C")

        return serve(*start, rest).client("gemini")

    assert client().complete("Hi").text == "ABC"
    assert shown(client().stream("Hi", restart=True)) == "ABC"
    events, stream = [], client().stream("Hi")
    error = failure_of(lambda: [events.append(event) for event in stream])
    assert (shown(events), error.partial.text, error.transient) == ("AB", "AB", True)


@pytest.mark.parametrize("restart", [False, True])
def test_a_fallback_never_gets_the_token_or_adds_to_the_text(serve, restart):
    other = serve("Other")
    provider = serve(leg("A", token="a"), Status(400))
    client = provider.client("gemini", fallbacks=[other.client("gemini")])
    reply = client.complete("Hi")
    assert (reply.text, tokens_sent(other)) == ("Other", [None])

    client = serve(leg("A", token="a"), Status(400)).client("gemini", fallbacks=[other.client()])
    stream = client.stream("Hi", restart=restart)
    if restart:
        assert shown(stream) == "Other"
    else:
        assert failure_of(stream.result).partial.text == "A"


@both_modes
def test_a_server_that_goes_nowhere_is_left(serve, streaming):
    def new_token_only(request):
        return leg(token=request.json.get("continuationToken", "") + "x")

    scripts = [(leg("A", token="a"), 2), (new_token_only, MOST_IDLE_LEGS + 1)]
    for script, requests in [*scripts, (sse(frame("A", finish="CONTINUATION")), 1)]:
        provider = serve(script)
        error = failure_of(provider.client("gemini", streaming=streaming).complete, "Hi")
        assert (type(error), error.transient) == (TruncatedStream, False)
        assert len(provider.requests) == requests


def test_an_invalid_answer_is_not_reasked_once_an_earlier_leg_has_been_shown(serve):
    provider = serve(leg("prose", token="a"), leg(""), leg("1"))
    stream = provider.client("gemini").stream("Hi", output=int, reask=1)
    texts = []
    error = failure_of(lambda: texts.extend(stream.text()))
    assert (type(error), texts, len(provider.requests)) == (InvalidOutput, ["prose"], 2)
