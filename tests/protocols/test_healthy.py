"""No guess changes or refuses an answer that the bare SDKs read."""

import json
import random
import re
from itertools import accumulate, pairwise

import pytest

from llmretry import BadRequest, EmptyCompletion, ProtocolError, ProviderError
from llmretry.testing import Call, Reasoning, Status

from ..support import both_modes, chunk, every_protocol, failure_of, read, sse
from .test_corpus import AFTER_A_TOOL
from .test_legs import frame as gemini_frame
from .test_proof import body, calls_in, outcome

LISTS = [
    *("1 10 100 1000 10000", "1 12 123 1234", "2 2.7 2.71 2.718", "I II III", "a ab abc abcd"),
    *(
        "play played player players",
        "nation national nationalization",
        "好 好好 好好学习",
        "* ** ***",
    ),
    *("/usr /usr/local /usr/local/bin", "ha ha ha ha ha ha", "# ## ### ####", "😀 😀😀 😀😀😀"),
]
PASSAGES = [
    "The capital of France is Paris.",
    "Error: the request timed out. Fatal exception, rate limit exceeded.",
    "I will not talk in class.\n" * 6,
    "This is the house.\nThis is the house that Jack built.\nThis is the house that Jack had.",
    'def f(x):\n    if x:\n        return {"a": {}, "b": "}{\\""}\n    return {}\n',
    'data: {"error": {"message": "no"}}\n\nevent: error\ndata: [DONE]\n\n',
    "<html><think>no</think></html>\r\n\u2028\x85\ufeff",
    "| a | b |\n|---|---|\n| 1 | 10 |\n" + "=" * 70,
    "1\n1 2\n1 2 3\n1 2 3 4",
]
# As a byte-pair tokenizer first cuts text: a word with its space, three digits, or a run of signs.
TOKEN = re.compile(r" ?[^\W\d]{1,12}|\d{1,3}| ?[^\w\s]{1,16}\n*|\n+|\s+?(?= \S)|\s+")


def texts(rng):
    for words in map(str.split, LISTS):
        for separator in "\n", "\n\n", " ", ", ", "\n- ":
            yield separator.join(words[: rng.randint(2, len(words))])
            yield separator.join(words)
    for passage in PASSAGES:
        yield from (passage, f"{passage} {passage}", f"\n{passage}\n\n{passage}")


def cuts(text, rng):
    """One token at a time, several at a time as busy servers send them, and by lines."""
    tokens = TOKEN.findall(text)
    assert "".join(tokens) == text
    yield tokens
    yield text.splitlines(keepends=True)
    for most in 2, 4, 12:
        ends = accumulate(rng.randint(1, most) for _ in tokens)
        yield [piece for a, b in pairwise([0, *ends]) if (piece := "".join(tokens[a:b]))]


def in_reads(data, rng):
    ends = sorted(rng.sample(range(1, len(data)), 8))
    return [data[a:b] for a, b in pairwise([0, *ends, len(data)])]


def said(events, kind="text_delta"):
    return "".join(event.text for event in events if event.type == kind)


@every_protocol
def test_ordinary_text_comes_out_as_it_went_in(protocol):
    rng = random.Random(0)
    for text in texts(rng):
        for pieces in cuts(text, rng):
            events, reply = read(protocol, in_reads(body(protocol, *pieces), rng))
            assert getattr(reply, "text", reply) == said(events) == text, pieces


@pytest.mark.parametrize("copy", [None, "so far", "piece", "ahead"])
@pytest.mark.parametrize("thinks", [True, False])
def test_think_tags_and_a_message_beside_each_delta_change_nothing(thinks, copy):
    rng = random.Random(1)
    for text in texts(rng):
        thought = rng.choice(LISTS).replace(" ", "\n") if thinks else ""
        content = f"<think>{thought}</think>\n\n{text.lstrip()}" if thinks else text
        pieces = rng.choice([*cuts(content, rng)])
        so_far = [*accumulate(pieces)]
        copies = {"so far": so_far, "piece": pieces, "ahead": [*so_far[1:], content]}
        frames = [chunk(piece) for piece in pieces]
        for frame, message in zip(frames, copies.get(copy, ()), strict=False):
            frame["choices"][0]["message"] = {"content": message}
        events, reply = read("chat", [sse(*frames, chunk(finish="stop"))])
        assert reply.text == said(events) == (text.lstrip() if thinks else text), pieces
        assert reply.reasoning == said(events, "reasoning_delta") == thought, pieces


def test_ordinary_arguments_come_out_as_they_went_in():
    rng = random.Random(2)
    for text in texts(rng):
        arguments = {"text": text, "rows": [{}, {"a": {}}], "n": 10}
        for pieces in cuts(json.dumps(arguments, indent=rng.choice([None, 1])), rng):
            first = {"index": 0, "id": "c", "function": {"name": "f"}}
            rest = [{"index": 0, "function": {"arguments": piece}} for piece in pieces]
            frames = [chunk(tool_calls=[delta]) for delta in (first, *rest)]
            events, reply = read("chat", [sse(*frames, chunk(finish="tool_calls"))])
            assert [call.arguments for call in reply.tool_calls] == calls_in(events) == [arguments]


@every_protocol
@pytest.mark.parametrize("text", PASSAGES[:5])
def test_a_stream_that_really_is_cumulative_is_still_refused(protocol, text):
    assert (
        type(outcome(protocol, body(protocol, *accumulate(TOKEN.findall(text))))) is ProtocolError
    )


GROWING = ["The sky", "The sky is", "The sky is blue."]


@pytest.mark.parametrize(
    ("protocol", "answer"),
    [
        ("anthropic", {"content": [{"type": "text", "text": text} for text in GROWING]}),
        ("chat", chunk([{"type": "text", "text": text} for text in GROWING], "stop")),
        (
            "gemini",
            {
                "candidates": [
                    {"content": {"parts": [{"text": t} for t in GROWING]}, "finishReason": "STOP"}
                ]
            },
        ),
    ],
)
def test_blocks_may_repeat_each_other(protocol, answer):
    assert outcome(protocol, answer).text == "".join(GROWING)


@pytest.mark.parametrize(
    "boundary", ["content_part.added", "output_item.added", "output_item.done"]
)
def test_the_messages_of_a_response_may_repeat_each_other(boundary):
    between = {"type": f"response.{boundary}", "item": {"type": "message"}}
    deltas = [{"type": "response.output_text.delta", "delta": text} for text in GROWING]
    frames = [frame for delta in deltas for frame in (delta, between)]
    assert outcome("responses", *frames, {"type": "response.completed"}).text == "".join(GROWING)


@every_protocol
@pytest.mark.parametrize(
    "aside", [{"tool": "search", "status": "failed"}, {"type": "status", "detail": "Searching"}]
)
def test_a_frame_that_looks_like_a_report_is_one_only_if_the_answer_stops(protocol, aside):
    first, _, rest = body(protocol, "One", " two").partition(b"\n\n")
    assert outcome(protocol, first + b"\n\n", aside, rest).text == "One two"
    assert type(outcome(protocol, first + b"\n\n", aside)) is ProviderError


def test_a_gateways_stop_does_not_hide_a_frame_that_looks_like_a_report():
    error = outcome("chat", chunk("Half"), {"detail": "Gone"}, chunk(finish="stop"), "[DONE]")
    assert (type(error), "Gone" in str(error)) == (ProviderError, True)


def test_a_servers_own_code_for_success_is_no_failure():
    frames = chunk("Hi"), chunk(finish="stop"), {"choices": [], "usage": {"total_tokens": 3}}
    assert outcome("chat", *(f | {"code": "OK", "message": "success"} for f in frames)).text == "Hi"


def test_a_hosted_tool_that_is_new_to_us_is_no_obstacle():
    output = [{"type": "web_extractor_call", "id": "w"}, {"type": "message", "content": "Hi"}]
    assert outcome("responses", {"output": output}).text == "Hi"


@pytest.mark.parametrize(("fields", "limited"), [({"incomplete_details": None}, False), ({}, True)])
def test_a_server_that_can_report_the_token_limit_is_believed(fields, limited):
    answer = {"output": [{"type": "message", "content": "Hi"}], "usage": {"output_tokens": 16}}
    assert outcome("responses", answer | fields, max_tokens=16).output_limited is limited


@both_modes
@pytest.mark.parametrize(
    ("protocol", "history", "requests"),
    [
        ("anthropic", AFTER_A_TOOL, 1),
        ("anthropic", [*AFTER_A_TOOL, {"role": "user", "content": "There."}], 1),
        ("anthropic", [*AFTER_A_TOOL, {"role": "assistant", "content": "So"}, AFTER_A_TOOL[0]], 2),
        ("chat", AFTER_A_TOOL, 2),
    ],
)
@pytest.mark.parametrize("steps", [[""], [Reasoning("Done")]])
def test_only_claudes_silence_after_a_tool_is_bought_once(
    serve, protocol, streaming, history, requests, steps
):
    provider = serve(steps)
    error = failure_of(
        provider.client(protocol, streaming=streaming, max_retries=1).complete, history
    )
    assert (type(error), len(provider.requests)) == (EmptyCompletion, requests)


@both_modes
def test_a_call_that_gemini_rejects_is_reported_in_its_words(streaming):
    data = body("gemini", Call("f", {}), reason="UNEXPECTED_TOOL_CALL", streaming=streaming)
    assert "UNEXPECTED_TOOL_CALL" in str(outcome("gemini", data))


@pytest.mark.parametrize("status", ["queued", "in_progress"])
def test_a_background_job_is_named_and_not_started_again(status):
    job = {"id": "resp_7", "object": "response", "status": status, "background": True, "output": []}
    error = outcome("responses", json.dumps(job).encode())
    assert (type(error), error.transient, error.code) == (ProviderError, False, status)
    assert f"resp_7 is a background job that is {status}" in str(error)


@every_protocol
@pytest.mark.parametrize(
    ("status", "fault", "advice"),
    [
        (200, "Unexpected endpoint or method. (POST /chat/completions)", "/v1"),
        (200, "No models loaded. Please load a model in the developer page.", "not set up"),
        (500, {"code": 500, "message": "tools param requires --jinja flag"}, "not set up"),
        (500, {"message": "image input is not supported by this server"}, "not set up"),
        (200, {"code": "data_residency_mismatch", "message": "No"}, "region"),
    ],
)
def test_a_wrong_setup_is_named_and_not_tried_again(serve, protocol, status, fault, advice):
    provider = serve(Status(status, {"error": fault}))
    error = failure_of(provider.client(protocol).complete, "Hi")
    assert (type(error), error.transient, len(provider.requests)) == (BadRequest, False, 1)
    assert advice in str(error)


def message(content=None, **fields):
    return {"choices": [{"message": {"content": content, **fields}}]}


def claude(index, **delta):
    return {"type": "content_block_delta", "index": index, "delta": delta}


F = {"id": "c", "function": {"name": "f", "arguments": '{"a":1}'}}
ITEM = {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a":1}'}


@pytest.mark.parametrize(
    ("protocol", "frames", "text", "calls"),
    [
        ("chat", [chunk(function_call=F["function"])], "", "f"),
        ("chat", [chunk(tool_calls=[F]), message(tool_calls=[F])], "", "f"),
        ("chat", [chunk(tool_calls=[F, F | {"function": {"name": "g"}}])], "", "fg"),
        ("chat", [message(["H", {"type": "image_url"}, {"type": "text", "text": "i"}])], "Hi", ""),
        (
            "anthropic",
            [claude(0, text="Hi"), claude(1, signature="s"), {"type": "message_stop"}],
            "Hi",
            "",
        ),
        (
            "responses",
            [
                {"type": "response.output_item.added", "item": ITEM | {"arguments": ""}},
                {"type": "response.function_call_arguments.delta", "delta": ":1}"},
                {"type": "response.completed", "response": {"output": [ITEM]}},
            ],
            *("", "f"),
        ),
    ],
)
def test_rarer_forms_of_a_healthy_answer(protocol, frames, text, calls):
    reply = outcome(protocol, *frames, "[DONE]")
    assert (reply.text, "".join(call.name for call in reply.tool_calls)) == (text, calls)
    assert not calls or reply.tool_calls[0].arguments == {"a": 1}


def test_reasoning_in_both_a_delta_and_a_message_comes_once():
    steps = [({"role": "assistant"}, ""), ({"reasoning": "H"}, "H"), ({"reasoning": "m"}, "Hm")]
    frames = [{"choices": [{"delta": d, "message": {"reasoning": so_far}}]} for d, so_far in steps]
    assert outcome("chat", *frames, chunk("Hi", "stop")).reasoning == "Hm"


@pytest.mark.parametrize(
    ("protocol", "frame", "words"),
    [
        ("chat", chunk("H", "stop") | {"base_resp": {"status_code": 1, "status_msg": "No"}}, "No"),
        ("chat", {"error": "Too many requests"}, "send fewer requests"),
        ("responses", {"type": "response.error", "message": "Gone"}, "Gone"),
        ("responses", {"output": [{"type": "image_generation_call"}]}, "Ask for text"),
        (
            "gemini",
            gemini_frame({"functionCall": {"args": {"a": 1}}}, finish="STOP"),
            "has no name",
        ),
    ],
)
def test_rarer_failures_name_their_cause(protocol, frame, words):
    assert words in str(outcome(protocol, frame))
