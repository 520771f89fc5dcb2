"""When a server refuses a form that we chose, the next is sent. What the caller chose stays."""

import json

import pytest
from pydantic import BaseModel

from llmretry import BadRequest, Client
from llmretry.testing import Call, Reasoning, Status

from ..support import failure_of

HI = {"role": "user", "content": "Hi"}
HELLO = {"role": "assistant", "content": "Hello"}
SIGNATURE = "c2NyaXB0ZWQ="
ANSWER = '{"name": "Oslo"}'
CALLS = [
    HI,
    {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f"}}]},
    {"role": "tool", "tool_call_id": "a", "content": "ok"},
]
BOUND = (
    "messages.1.content.0: Invalid `signature` in `thinking` block. "
    "The block is bound to a different conversation."
)
NO_THINKING = (
    "messages.1.content.0.type: Expected `thinking` or `redacted_thinking`, but found `tool_use`."
)


class City(BaseModel):
    name: str


class Town(BaseModel):
    name: str


def refusal(words):
    return Status(400, words if isinstance(words, dict) else {"error": {"message": words}})


def text_of(request):
    return json.dumps(request.json)


def refusing(form, words):
    return lambda request: refusal(words) if form in text_of(request) else ANSWER


# The protocol, the model, the call, what the server refuses, in which words, and what it gets next.
REFUSALS = [
    (
        "chat",
        "m",
        {},
        "stream_options",
        "Unrecognized request argument: stream_options",
        '"stream"',
    ),
    (
        *("chat", "m", {"max_tokens": 9}, '"max_tokens"'),
        "Unsupported parameter: 'max_tokens' is not supported with this model. "
        "Use 'max_completion_tokens' instead.",
        '"max_completion_tokens": 9',
    ),
    (
        *("anthropic", "m", {}, '"max_tokens": 8192'),
        *("max_tokens: 8192 > 4096, which is the maximum allowed", '"max_tokens": 4096'),
    ),
    (
        *("chat", "m", {"output": City}, "json_schema"),
        *("This response_format type is unavailable now", "json_object"),
    ),
    (
        *("responses", "m", {"output": City}, "json_schema"),
        "Invalid parameter: 'text.format' of type 'json_schema' is not supported with this model.",
        "match this JSON Schema",
    ),
    (
        *("chat", "m", {"output": City}, '"strict": true'),
        *(
            "Invalid schema for response_format 'City': 'title' is not permitted.",
            '"strict": false',
        ),
    ),
    (
        *("responses", "m", {"tools": [City]}, '"strict": true'),
        *("Invalid schema for function 'City': 'title' is not permitted.", '"strict": false'),
    ),
    (
        *("anthropic", "m", {"output": City}, "output_config"),
        *("output_config.format: Extra inputs are not permitted", "match this JSON Schema"),
    ),
    (
        *("anthropic", "m", {"output": City}, "output_config"),
        *("The compiled grammar is too large.", "match this JSON Schema"),
    ),
    (
        *("gemini", "m", {"output": City}, "responseJsonSchema"),
        *('Unknown name "responseJsonSchema": Cannot find field.', "application/json"),
    ),
    (
        *("chat", "m", {"reasoning": True}, '"medium"'),
        *("reasoning_effort='medium' is not supported for this model.", '"high"'),
    ),
    (
        *("responses", "m", {"reasoning": False}, '"none"'),
        *("Unsupported value: 'none' for reasoning.effort.", '"minimal"'),
    ),
    (
        *("anthropic", "m", {"reasoning": False}, '"disabled"'),
        '"thinking.type.disabled" is not supported for this model. Use "thinking.type.adaptive".',
        "between_tools",
    ),
    (
        *("anthropic", "m", {"reasoning": False}, '"disabled"'),
        'To turn thinking off, send {"type": "between_tools"} instead of {"type": "disabled"}',
        "between_tools",
    ),
    (
        *("anthropic", "claude-sonnet-5-5", {"reasoning": False}, "between_tools"),
        *('"thinking.type.between_tools" is not supported for this model.', '"effort": "low"'),
    ),
    (
        *("anthropic", "m", {"reasoning": True}, '"adaptive"'),
        *("thinking.type: Input should be 'enabled' or 'disabled'", "budget_tokens"),
    ),
    (
        *("anthropic", "m", {"reasoning": True}, '"adaptive"'),
        *("Input tag 'adaptive' does not match any of the expected tags", "budget_tokens"),
    ),
    (
        *("anthropic", "m", {"reasoning": True}, '"effort"'),
        *("output_config.effort: Extra inputs are not permitted", "budget_tokens"),
    ),
    (
        *("gemini", "m", {"reasoning": True}, "thinkingLevel"),
        *('Unknown name "thinkingLevel": Cannot find field.', '"thinkingBudget": 8192'),
    ),
    (
        *("chat", "m", {"max_tokens": 9}, '"max_tokens"'),
        *("This model doesn't accept max_tokens", '"max_completion_tokens": 9'),
    ),
    (
        *("chat", "m", {"max_tokens": 9}, '"max_tokens"'),
        *("This model requires max_completion_tokens", '"max_completion_tokens": 9'),
    ),
    (
        *("chat", "m", {"reasoning": False}, '"none"'),
        *('invalid think value: "none" (must be "high", "medium" or "low")', '"minimal"'),
    ),
    (
        *("anthropic", "m", {}, '"max_tokens": 8192'),
        *("The maximum tokens you requested exceeds the model limit", '"max_tokens": 4096'),
    ),
    (
        *("chat", "m", {"prompt": [HI | {"role": "developer"}, HI]}, "developer"),
        {"detail": [{"loc": ["messages", 0, "role"], "msg": "Not a choice", "input": "developer"}]},
        '"role": "system"',
    ),
    (
        *("anthropic", "m", {"reasoning": "low"}, '"adaptive"'),
        *("adaptive thinking is not supported on this model", '"budget_tokens": 2048'),
    ),
    (
        *("anthropic", "m", {"reasoning": True}, '"display"'),
        *("thinking.adaptive.display: Extra inputs are not permitted", '"effort": "medium"'),
    ),
    (
        *("gemini", "m", {"reasoning": False}, '"thinkingBudget": 0'),
        *("Budget 0 is invalid. This model only works in thinking mode.", "MINIMAL"),
    ),
    (
        *("gemini", "m", {"reasoning": "low"}, "thinkingLevel"),
        *("Thinking level is not supported for this model.", '"thinkingBudget": 2048'),
    ),
    (
        *("gemini", "gemini-9-mini", {}, "includeThoughts"),
        *("include_thoughts is only enabled when thinking is enabled.", "contents"),
    ),
    (
        *("gemini", "m", {"prompt": CALLS}, '"id"'),
        *("Unknown name \"id\" at 'contents[1].parts[0].function_call'", "functionResponse"),
    ),
    (
        *("gemini", "m", {"tools": [City, {"googleSearch": {}}]}, "includeServerSide"),
        *('Unknown name "includeServerSideToolInvocations"', "googleSearch"),
    ),
    (
        *("chat", "m", {"prompt": [HI | {"role": "developer"}, HI]}, "developer"),
        *("messages[0].role: unknown variant `developer`", '"role": "system"'),
    ),
    (
        *("anthropic", "claude-opus-5-5", {"prompt": [HI, HELLO, HI, HI | {"role": "system"}]}),
        *('"role": "system"', "role 'system' is not supported on this model", '"role": "user"'),
    ),
]


@pytest.mark.parametrize(("protocol", "model", "call", "form", "words", "instead"), REFUSALS)
def test_the_next_form_is_sent_and_remembered(serve, protocol, model, call, form, words, instead):
    provider = serve(refusing(form, words))
    client = provider.client(protocol, model=model, max_retries=0)
    for _ in range(2):
        assert client.complete(**{"prompt": "Hi", **call}).text == ANSWER
    _, second, third = provider.requests
    assert instead in text_of(second)
    assert third.json == second.json


def test_azure_is_not_asked_for_encrypted_reasoning_that_it_lacks(serve):
    provider = serve(refusing("include", "Encrypted content is not supported with this model."))
    with Client("azure:m", base_url=provider.url, api_key="k") as client:
        client.complete("Hi")
    assert provider.requests[1].json["store"] is False


def test_reasoning_that_a_server_sent_but_will_not_take_back(serve):
    words = "'messages.1': property 'reasoning_content' is unsupported"
    provider = serve([Reasoning("Hm"), "Hello"], refusing("reasoning_content", words))
    client = provider.client()
    client.complete([HI, client.complete("Hi").message, HI])
    assert provider.requests[2].json["messages"][1] == HELLO


def test_a_model_that_cannot_start_to_think_in_a_tool_loop_thinks_again_after_it(serve):
    provider = serve(refusal(NO_THINKING), "Hi")
    client = provider.client("anthropic", model="claude-haiku-4-5")
    for history in CALLS, CALLS, [*CALLS, HELLO, HI]:
        client.complete(history, reasoning=True)
    assert ["thinking" in r.json for r in provider.requests] == [True, False, False, True]


def test_several_refusals_in_one_error_are_met_one_by_one(serve):
    def validator(request):
        extra = request.json.keys() & {"stream_options", "max_tokens"}
        faults = [{"type": "extra_forbidden", "loc": ["body", name]} for name in extra]
        return Status(422, {"detail": faults}) if faults else "Hi"

    provider = serve(validator)
    provider.client(max_retries=0).complete("Hi", max_tokens=9)
    assert (len(provider.requests), provider.requests[-1].json["max_completion_tokens"]) == (3, 9)


@pytest.mark.parametrize(
    ("call", "words", "requests"),
    [
        ({"max_tokens": 9}, "Unknown field max_tokens or max_completion_tokens", 2),
        ({"output": City}, "response_format is not supported", 3),
        ({"reasoning": True}, "reasoning_effort is not supported", 4),
    ],
)
def test_each_form_is_tried_once(serve, call, words, requests):
    provider = serve(refusal(words))
    assert type(failure_of(provider.client().complete, "Hi", **call)) is BadRequest
    assert len({*map(text_of, provider.requests)}) == len(provider.requests) == requests


ECHO = {"stream_options": {"include_usage": True}}


@pytest.mark.parametrize(
    ("protocol", "call", "words"),
    [
        ("chat", {"temperature": 2}, "Unsupported parameter: 'temperature'"),
        ("chat", {"seed": 1, "stop": "."}, "Unsupported parameters: 'seed', 'stop'"),
        ("chat", {"reasoning": "medium"}, "reasoning_effort='medium' is not supported"),
        ("anthropic", {"reasoning": "none"}, '"thinking.type.disabled" is not supported'),
        ("gemini", {"reasoning": "minimal"}, "Thinking level MINIMAL is not supported"),
        ("anthropic", {"reasoning": True, "top_p": 0.1}, "top_p is refused while thinking is on"),
        ("anthropic", {"reasoning": True}, "`top_k` must be unset when thinking is enabled"),
        ("anthropic", {"reasoning": True}, "Prefill is not allowed with thinking"),
        ("anthropic", {"reasoning": "low", "prompt": CALLS}, NO_THINKING),
        ("chat", {"extra_body": ECHO}, "Unrecognized request argument: stream_options"),
        ("chat", {"tools": [{"name": "f", "strict": True}]}, "Invalid schema for function 'f'"),
        # A server might ignore the cap under its other name, and so have none.
        ("chat", {"max_tokens": 99}, "max_tokens is too large: 99. Unsupported."),
        ("chat", {"max_tokens": 99}, "max_tokens must be a multiple of 8"),
        ("anthropic", {"max_tokens": 8192}, "max_tokens: 8192 > 4096"),
        # These name what the request does not hold, or only quote it.
        ("chat", {}, "Unsupported parameter: 'max_tokens'"),
        ("anthropic", {}, BOUND),
        ("responses", {"reasoning": True}, "Flagged. See https://a.example/guides/reasoning"),
        ("chat", {}, {"detail": [{"msg": "Field required", "input": {"a": "stream_options"}}]}),
        ("chat", {}, f"[{{'type': 'missing', 'loc': ('body', 'a'), 'input': {ECHO}}}]"),
        # This is about the model's answer.
        (
            "chat",
            {"output": City},
            {"error": {"code": "json_validate_failed", "param": "json_schema"}},
        ),
    ],
)
def test_nothing_else_is_changed(serve, protocol, call, words):
    provider, call = serve(refusal(words), "Hi"), {"prompt": "Hi", **call}
    assert type(failure_of(provider.client(protocol).complete, **call)) is BadRequest
    assert len(provider.requests) == 1


def test_a_models_name_is_not_taken_for_a_refusal(serve):
    provider = serve(Status(404, "The model `k2-thinking` does not exist."))
    failure_of(provider.client(model="k2-thinking").complete, "Hi", reasoning=True)
    assert len(provider.requests) == 1


def test_a_field_may_be_named_by_a_key_of_the_error(serve):
    provider = serve(refusing("stream_options", {"errors": {"stream_options": ["Unknown"]}}))
    assert provider.client().complete("Hi").text == ANSWER


def test_one_refused_schema_does_not_loosen_another(serve):
    provider = serve(refusal("Invalid schema for response_format 'City'"), ANSWER)
    client = provider.client()
    for output in City, Town:
        client.complete("Hi", output=output)
    formats = [request.json["response_format"]["json_schema"] for request in provider.requests]
    assert [spec["strict"] for spec in formats] == [True, False, True]


@pytest.mark.parametrize(
    ("protocol", "words"),
    [
        ("anthropic", BOUND),
        ("responses", "The encrypted content for item rs_1 could not be verified."),
        ("gemini", "Corrupted thought signature."),
    ],
)
def test_only_the_refused_signatures_are_left_out(serve, protocol, words):
    turn = [Reasoning("Hm"), Call("f")]
    provider = serve(turn, refusal(words), turn)
    client = provider.client(protocol, max_retries=0)

    def step(history, **options):
        reply = client.complete(history, **options)
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "ok"}
        return [*history, reply.message, result]

    first = step([HI])
    step(step(first, system="Changed"), system="Changed")
    step(first)
    assert [text_of(r).count(SIGNATURE) for r in provider.requests] == [0, 1, 0, 1, 1]
    # The turn after the refusal was signed for the history as it was then sent.
    key = {"anthropic": "messages", "responses": "input", "gemini": "contents"}[protocol]
    resent, following = (request.json[key] for request in provider.requests[2:4])
    assert following[: len(resent)] == resent


def test_a_form_that_may_be_taken_from_others_is_avoided_in_one_call_only(serve):
    provider = serve(refusal("Request contains an invalid argument."), "Hi")
    client = provider.client("gemini", model="m", max_retries=0)
    for _ in range(2):
        client.complete("Hi", reasoning=False)
    first, resent, later = (request.json for request in provider.requests)
    assert first == later != resent
