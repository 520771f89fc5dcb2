"""What a healthy server answers, and what it refuses."""

import json

import pytest

import llmretry
from tests.support import both_modes, eventually, failure_of

from .servers import CONTEXT_SIZE
from .support import QUESTION, STORY, both_routes, outcomes

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "enum": ["Paris", "Oslo"]}},
            "required": ["city"],
        },
    },
}


@both_routes
def test_a_stream_adds_up_to_its_reply(connect):
    with connect().stream(QUESTION, temperature=0) as stream:
        pieces = list(stream.text())
        reply = stream.result()
    assert len(pieces) > 1
    assert "".join(pieces) == reply.text
    assert "Paris" in reply.text
    assert (reply.finish_reason, reply.output_limited, outcomes(reply)) == ("stop", False, ["ok"])
    assert reply.usage.input_tokens > 0
    assert reply.usage.output_tokens >= len(pieces)


@both_routes
def test_a_plain_answer_is_the_same_as_a_streamed_one(connect):
    streamed = connect().complete(QUESTION, temperature=0)
    plain = connect(streaming=False).complete(QUESTION, temperature=0)
    assert (plain.text, plain.finish_reason) == (streamed.text, "stop")
    # The server had the second prompt in its cache, and cached tokens count as input.
    assert plain.usage.cached_tokens > 0
    assert plain.usage.input_tokens == streamed.usage.input_tokens
    assert plain.usage.output_tokens == streamed.usage.output_tokens


@both_routes
def test_tokens_come_as_they_are_made_and_leaving_stops_the_model(connect, llama):
    with connect().stream(STORY, temperature=0) as stream:
        next(stream.text())
        assert llama.is_generating()
    eventually(lambda: not llama.is_generating())
    assert llama.tokens_made() < 100


@both_modes
def test_the_token_limit_is_reported(connect, streaming):
    reply = connect(streaming=streaming).complete(STORY, temperature=0, max_tokens=16)
    assert reply.usage.output_tokens == 16
    assert (reply.finish_reason, reply.output_limited) == ("length", True)


def test_a_history_is_remembered(connect):
    client = connect()
    history = [{"role": "user", "content": "Hello! My name is Ingrid."}]
    first = client.complete(history, system="Answer briefly.", temperature=0, max_tokens=40)
    history += [stored(first.message), {"role": "user", "content": "What is my name?"}]
    second = client.complete(history, system="Answer briefly.", temperature=0, max_tokens=40)
    assert "Ingrid" in second.text
    assert second.usage.input_tokens > first.usage.input_tokens + first.usage.output_tokens


@both_modes
def test_a_tool_is_called_and_its_result_is_used(connect, streaming):
    client = connect(streaming=streaming)
    history = [{"role": "user", "content": "What is the weather in Paris?"}]
    first = client.complete(history, tools=[WEATHER], temperature=0)
    [call] = first.tool_calls
    assert (call.name, call.arguments) == ("get_weather", {"city": "Paris"})
    assert first.finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is snowing in Paris."}
    history += [stored(first.message), result]
    second = client.complete(history, tools=[WEATHER], temperature=0)
    assert "snowing" in second.text
    assert (second.tool_calls, second.finish_reason) == ([], "stop")


@both_modes
@pytest.mark.parametrize(
    ("options", "prompt", "kind", "status"),
    [
        ({"api_key": "wrong-key"}, QUESTION, llmretry.AuthError, 401),
        ({}, "word " * 2 * CONTEXT_SIZE, llmretry.ContextOverflow, 400),
    ],
    ids=["bad key", "long prompt"],
)
def test_a_refusal_is_named_and_not_retried(connect, streaming, options, prompt, kind, status):
    error = failure_of(connect(streaming=streaming, **options).complete, prompt)
    assert (type(error), error.status, error.transient, error.attempt) == (kind, status, False, 1)


def stored(message):
    return json.loads(json.dumps(message))
