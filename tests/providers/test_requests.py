"""The first request that each provider and model gets is one that it accepts."""

import json
import sys

import pytest
from pydantic import BaseModel

import llmretry
from llmretry import ConfigError
from llmretry._protocols.requests.body import encode, reasoning_level
from llmretry._protocols.requests.messages import assistant_message
from llmretry._protocols.requests.request import Request
from llmretry._providers.endpoint import resolve

HI = {"role": "user", "content": "Hi"}
HELLO = {"role": "assistant", "content": "Hello"}
MARK = {"type": "ephemeral"}
TOOL = {"type": "function", "function": {"name": "f"}}
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f"}}]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "ok"}
# Only bodies are built here, and nothing is sent.
URL = "http://127.0.0.1"
VERTEX = f"{URL}/v1/projects/p/locations/l"


class City(BaseModel):
    name: str


class Tree(BaseModel):
    branches: list["Tree"]


def body_for(model, prompt="Hi", protocol=None, url=URL, **options):
    endpoint = resolve(model, protocol, VERTEX if model.startswith("vertex:") else url, "k")
    return json.loads(endpoint.body(Request(prompt, options), True))


def system(text):
    return {"role": "system", "content": text}


@pytest.mark.parametrize("url", [URL, f"{URL}/openai/v1/"])
def test_azure_is_asked_on_responses_without_storage(url):
    body = body_for("azure:gpt-5.6-sol", url=url, tools=[TOOL])
    assert (body["input"], body["store"]) == ([HI], False)
    assert body["include"] == ["reasoning.encrypted_content"]


@pytest.mark.parametrize(
    ("url", "store"),
    [
        ("https://api.openai.com/v1", False),
        ("https://eu.api.openai.com/v1", False),
        ("https://a.openai.azure.com/openai/v1", False),
        ("https://a.services.ai.azure.com/openai/v1", False),
        ("https://api.x.ai/v1", False),
        ("https://api.openai.com.example/v1", None),
    ],
)
def test_a_vendors_host_is_told_not_to_store(url, store):
    assert body_for("m", "Hi", "responses", url).get("store") is store
    assert "store" not in body_for("m", "Hi", "chat", url)


@pytest.mark.parametrize(
    ("prompt", "options"),
    [("Hi", {}), ("Hi", {"system": "Be brief"}), ([system("Be brief"), HI], {})],
)
def test_deepseek_gets_json_mode_and_the_schema_in_one_system_message(prompt, options):
    body = body_for("deepseek:m", prompt, output=City, **options)
    instructions, question = body["messages"]
    assert (body["response_format"], question) == ({"type": "json_object"}, HI)
    assert json.dumps(City.model_json_schema()) in instructions["content"]
    assert ("Be brief" in instructions["content"]) == ("Be brief" in str([prompt, options]))


@pytest.mark.parametrize("output", [Tree, dict[str, int]])
def test_a_schema_that_anthropic_cannot_enforce_goes_in_the_prompt(output):
    body = body_for("anthropic:m", output=output, system="Be brief")
    assert "output_config" not in body
    assert body["system"].startswith("Be brief\n\n") and '"type": "object"' in body["system"]


@pytest.mark.parametrize(
    ("model", "role"), [("claude-opus-5-5", "system"), ("my-deployment", "user")]
)
def test_a_later_system_message_changes_nothing_before_it(model, role):
    history = [system("First"), HI, CALL, system("Later"), RESULT, HELLO, system("Last"), HI]
    bodies = [body_for(f"anthropic:{model}", history[:end]) for end in (2, 5, 8)]
    assert [body["system"] for body in bodies] == ["First"] * 3
    turns = bodies[-1]["messages"]
    assert all(body["messages"] == turns[: len(body["messages"])] for body in bodies)
    assert turns[3:] == [
        {"role": role, "content": "Later"},
        HELLO,
        HI,
        {"role": role, "content": "Last"},
    ]


def test_a_system_message_with_no_user_turn_to_follow_goes_as_one():
    turns = body_for("anthropic:claude-opus-5-5", [HI, HELLO, system("Go on")])["messages"]
    assert turns[-1] == {"role": "user", "content": "Go on"}


def test_an_older_claude_has_its_system_messages_joined():
    body = body_for("anthropic:claude-haiku-4-5", [system("A"), HI, HELLO, system("B"), HI])
    assert (body["system"], body["messages"]) == ("A\n\nB", [HI, HELLO, HI])


@pytest.mark.parametrize(
    ("model", "reasoning", "sent"),
    [
        ("anthropic:claude-opus-5-5", False, '"effort": "low"'),
        ("anthropic:claude-fable-5-2", False, '"effort": "low"'),
        ("anthropic:claude-sonnet-5-5", False, '"type": "between_tools"'),
        ("anthropic:claude-haiku-5-5", False, '"type": "disabled"'),
        ("anthropic:claude-opus-5-20260724", False, '"type": "disabled"'),
        ("gemini:gemini-2.5-pro", False, '"thinkingBudget": 128'),
        ("gemini:gemini-2.5-flash", False, '"thinkingBudget": 0'),
        ("gemini:gemini-3.1-pro-preview", False, '"thinkingLevel": "LOW"'),
        ("gemini:gemini-3.5-flash-lite", False, '"thinkingLevel": "MINIMAL"'),
        ("gemini:gemini-3-pro-preview", True, '"thinkingLevel": "HIGH"'),
        ("mistral:mistral-small-latest", True, '"reasoning_effort": "high"'),
        ("mistral:mistral-small-latest", False, '"reasoning_effort": "none"'),
        ("groq:openai/gpt-oss-120b", False, '"reasoning_effort": "low"'),
        ("openai:gpt-6-astra", False, '"effort": "low"'),
        ("openai:gpt-6-sol", False, '"effort": "none"'),
        # An effort that the caller named is sent, even if we expect a refusal.
        ("anthropic:claude-opus-5-5", "none", '"type": "disabled"'),
        ("gemini:gemini-2.5-pro", "none", '"thinkingBudget": 0'),
        ("mistral:mistral-small-latest", "medium", '"reasoning_effort": "medium"'),
    ],
)
def test_true_and_false_are_as_near_as_the_model_allows(model, reasoning, sent):
    assert sent in json.dumps(body_for(model, reasoning=reasoning))


@pytest.mark.parametrize(
    ("model", "tools", "is_flagged"),
    [
        ("gemini:gemini-3.8-flash", [TOOL, {"googleSearch": {}}], True),
        ("gemini:gemini-3.8-flash", [TOOL], False),
        ("gemini:gemini-3.8-flash", [{"googleSearch": {}}], False),
        ("gemini:gemini-2.5-flash", [TOOL, {"googleSearch": {}}], False),
        ("vertex:gemini-3.8-flash", [TOOL, {"googleSearch": {}}], False),
    ],
)
def test_functions_beside_a_built_in_tool(model, tools, is_flagged):
    flag, mode = {"includeServerSideToolInvocations": True}, "functionCallingConfig"
    config = body_for(model, tools=tools, tool_choice="auto")["toolConfig"]
    assert config == (flag if is_flagged else {mode: {"mode": "AUTO"}})
    config = body_for(model, tools=tools, tool_choice="required")["toolConfig"]
    assert config == (flag if is_flagged else {}) | {mode: {"mode": "ANY"}}


def test_vertex_gets_no_ids_on_the_calls_of_another_model():
    assert '"id"' not in json.dumps(body_for("vertex:gemini-3.8-flash", [HI, CALL, RESULT]))


def test_mistral_gets_a_pdf_as_a_document_url():
    body = body_for("mistral:m", [HI | {"content": [llmretry.attach(b"%PDF-1.4")]}])
    (part,) = body["messages"][0]["content"]
    assert part["type"] == "document_url"
    assert part["document_url"] == "data:application/pdf;base64,JVBERi0xLjQ="


@pytest.mark.parametrize(
    ("name", "role"), [("mistral", "system"), ("deepseek", "system"), ("groq", "developer")]
)
def test_the_developer_role(name, role):
    body = body_for(f"{name}:m", [{"role": "developer", "content": "Be brief"}, HI])
    assert body["messages"][0] == {"role": role, "content": "Be brief"}


def marked(*values):
    return [value | {"cache_control": MARK} for value in values]


def test_cache_control_reaches_claude_from_a_tool_and_from_every_message():
    history = marked(system("Be brief"), HI, CALL, RESULT, HELLO)
    body = body_for("anthropic:m", history, tools=marked(TOOL, {"name": "g"}))
    places = [*body["tools"], *body["system"], *(turn["content"][-1] for turn in body["messages"])]
    assert [place["cache_control"] for place in places] == [MARK] * 7
    assert json.dumps(body).count("cache_control") == 7


def test_cache_control_goes_on_a_replayed_turn_and_outside_a_result():
    native = [{"type": "text", "text": "Hello"}, {"type": "thinking", "signature": "s"}]
    turn = assistant_message(
        "Hello", [], native, resolve("anthropic:m", None, URL, "k").traits.origin
    )
    result = RESULT | {"content": marked({"type": "text", "text": "ok"})}
    _, replayed, results = body_for("anthropic:m", [HI, *marked(turn), result])["messages"]
    assert replayed["content"] == [*marked(native[0]), native[1]]
    assert results["content"][0]["cache_control"] == MARK
    assert results["content"][0]["content"] == [{"type": "text", "text": "ok"}]


def test_cache_control_reaches_a_gateway_on_chat():
    body = body_for("openrouter:anthropic/claude-opus-5.5", marked(HI), tools=marked(TOOL))
    assert body["tools"] == marked(TOOL)
    assert body["messages"] == [HI | {"content": marked({"type": "text", "text": "Hi"})}]


@pytest.mark.parametrize("name", ["openai", "groq", "mistral", "gemini"])
def test_cache_control_is_left_out_for_a_provider_that_caches_unasked(name):
    history = marked(HI, HI | {"content": marked({"type": "text", "text": "Hi"})})
    body = body_for(f"{name}:m", history, tools=marked(TOOL, {"name": "g"}))
    assert "cache_control" not in json.dumps(body)


def test_sampling_options_that_are_spelled_differently_or_missing():
    assert body_for("mistral:m", seed=0)["random_seed"] == 0
    assert body_for("anthropic:m", seed=1) == body_for("anthropic:m")
    with pytest.raises(ConfigError, match=r'no stop sequences.*protocol="chat"'):
        body_for("openai:m", stop="END")


def test_a_turn_that_began_with_think_tags_goes_back_as_it_came():
    origin = resolve("vllm:m", None, URL).traits.origin
    turn = assistant_message("Hello", [], {"content": "<think>Hm</think>Hello"}, origin)
    assert body_for("vllm:m", [HI, turn])["messages"][1]["content"] == "<think>Hm</think>Hello"
    assert body_for("groq:m", [HI, turn])["messages"][1] == HELLO


def test_flex_is_asked_for_as_each_provider_wants_it():
    assert body_for("openai:m", flex=True)["service_tier"] == "flex"
    assert body_for("m", "Hi", "chat", "https://api.openai.com/v1", flex=True)["service_tier"]
    assert body_for("gemini:m", flex=True)["serviceTier"] == "flex"
    endpoint = resolve("vertex:gemini-3.8-flash", None, VERTEX, "k")
    for flex, tier in (True, "flex"), (False, None):
        headers = endpoint.outgoing(Request("Hi", {"flex": flex}), b"", True).headers
        assert headers.get("x-vertex-ai-llm-shared-request-type") == tier


@pytest.mark.parametrize(
    ("model", "protocol"),
    [("anthropic:m", None), ("groq:m", None), ("vertex:claude-opus-5-5", None), ("m", "chat")],
)
def test_flex_is_an_error_where_there_is_none(model, protocol):
    with pytest.raises(ConfigError, match="no flex tier"):
        body_for(model, "Hi", protocol, flex=True)


def test_priority_is_checked_and_is_not_sent():
    assert body_for("openai:m", priority="low") == body_for("openai:m")
    assert [Request("Hi", given).priority for given in ({}, {"priority": "low"})] == [None, "low"]
    with pytest.raises(ConfigError, match='"normal" or "low"'):
        Request("Hi", {"priority": "high"})


@pytest.mark.parametrize(
    ("model", "options", "level"),
    [
        ("openai:gpt-5", {"reasoning": False}, "minimal"),
        ("mistral:m", {"reasoning": True}, "high"),
        ("groq:m", {"reasoning": "low", "extra_body": {"reasoning_effort": "high"}}, "high"),
        ("anthropic:claude-opus-5-5", {"reasoning": "minimal"}, "low"),
        ("gemini:gemini-3-pro", {"reasoning": True}, "HIGH"),
        ("anthropic:claude-haiku-4-5", {"reasoning": "low"}, None),
        ("openai:m", {}, None),
    ],
)
def test_the_level_of_reasoning_is_read_from_the_body(model, options, level):
    assert reasoning_level(json.dumps(body_for(model, **options)).encode()) == level


@pytest.mark.parametrize(
    ("model", "thinking"),
    [
        ("claude-sonnet-5-5", {"type": "between_tools"}),
        ("claude-sonnet-5-6", {"type": "adaptive", "display": "summarized"}),
        ("claude-haiku-5-5", {"type": "disabled"}),
    ],
)
def test_only_one_claude_thinks_between_tools(model, thinking):
    assert body_for(f"anthropic:{model}", reasoning=False)["thinking"] == thinking


def test_the_latest_flash_lite_gets_no_budget_of_0():
    config = body_for("gemini:gemini-flash-lite-latest", reasoning=False)["generationConfig"]
    assert config["thinkingConfig"]["thinkingLevel"] == "MINIMAL"


@pytest.mark.parametrize("model", ["groq:m", "openai:m", "anthropic:m", "gemini:m"])
def test_null_arguments_in_a_history_are_no_arguments(model):
    call = {"id": "a", "function": {"name": "f", "arguments": "null"}}
    history = [HI, CALL | {"tool_calls": [call]}, RESULT]
    assert body_for(model, history) == body_for(model, [HI, CALL, RESULT])


def test_chat_sends_an_image_in_a_tool_result():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    result = RESULT | {"content": [image]}
    assert body_for("vllm:m", [HI, CALL, result])["messages"][-1] == result


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": "https://a.example/a.png"},
        {"type": "file", "file": {"file_url": "https://a.example/a.pdf"}},
    ],
)
@pytest.mark.parametrize("cloud", ["vertex", "bedrock"])
def test_claude_on_a_cloud_takes_no_url(cloud, part):
    if cloud == "bedrock":
        pytest.importorskip("botocore")
    prompt = [HI | {"content": [part]}]
    with pytest.raises(ConfigError, match="attach"):
        body_for(f"{cloud}:claude-x", prompt)
    for model in "anthropic:claude-x", "vertex:gemini-x":
        assert "a.example" in str(body_for(model, prompt))


def test_a_body_lets_go_of_a_long_string_without_the_collector(nothing_is_left_behind):
    text = "a" * 2_000_000
    holders = sys.getrefcount(text)
    encode({"text": text}, has_parts=True)
    assert sys.getrefcount(text) == holders
