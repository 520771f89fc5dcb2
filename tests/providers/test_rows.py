"""Providers by name: their addresses, keys and quirks."""

import json

import pytest
import responses

import llmretry
from llmretry import Client, ConfigError
from llmretry._protocols.requests.request import Request
from llmretry._providers.endpoint import resolve
from llmretry.testing import Call, Reasoning, Status

from ..support import chunk, failure_of, sse

HI = {"role": "user", "content": "Hi"}


def body_for(model, prompt="Hi", *address, **options):
    return json.loads(resolve(model, *address, api_key="k").body(Request(prompt, options), True))


@pytest.mark.parametrize(
    ("model", "variable", "url", "header"),
    [
        ("openai:a:b", "OPENAI_API_KEY", "https://api.openai.com/v1/responses", "authorization"),
        ("anthropic:m", "ANTHROPIC_API_KEY", "https://api.anthropic.com/v1/messages", "x-api-key"),
        (
            "anthropic:m",
            "ANTHROPIC_AUTH_TOKEN",
            "https://api.anthropic.com/v1/messages",
            "authorization",
        ),
        (
            "gemini:m",
            "GEMINI_API_KEY",
            "https://generativelanguage.googleapis.com/v1beta/models/m:streamGenerateContent?alt=sse",
            "x-goog-api-key",
        ),
        (
            "deepseek:m",
            "DEEPSEEK_API_KEY",
            "https://api.deepseek.com/chat/completions",
            "authorization",
        ),
        (
            "openrouter:a/b",
            "OPENROUTER_API_KEY",
            "https://openrouter.ai/api/v1/chat/completions",
            "authorization",
        ),
        (
            "groq:m",
            "GROQ_API_KEY",
            "https://api.groq.com/openai/v1/chat/completions",
            "authorization",
        ),
        (
            "mistral:m",
            "MISTRAL_API_KEY",
            "https://api.mistral.ai/v1/chat/completions",
            "authorization",
        ),
        ("xai:m", "XAI_API_KEY", "https://api.x.ai/v1/chat/completions", "authorization"),
        (
            "together:m",
            "TOGETHER_API_KEY",
            "https://api.together.ai/v1/chat/completions",
            "authorization",
        ),
    ],
)
def test_each_provider_has_its_address_and_key(monkeypatch, model, variable, url, header):
    with pytest.raises(ConfigError, match=variable):
        Client(model)
    monkeypatch.setenv(variable, "the-key")
    endpoint = resolve(model)
    assert (endpoint.urls[True], endpoint.model) == (url, model.partition(":")[2])
    headers = endpoint.outgoing(Request("Hi", {}), b"", True).headers
    assert headers[header] == ("Bearer " * (header == "authorization")) + "the-key"


@pytest.mark.parametrize("name", ["ollama", "vllm", "llamacpp"])
def test_a_local_server_needs_no_key(serve, name):
    provider = serve("Hi")
    Client(f"{name}:m", base_url=provider.url).complete("Hi")
    assert provider.requests[0].path == "/v1/chat/completions"
    assert "authorization" not in provider.requests[0].headers


@pytest.mark.parametrize(
    ("name", "variable", "path"),
    [
        ("openai", "OPENAI_BASE_URL", "/x/responses"),
        ("anthropic", "ANTHROPIC_BASE_URL", "/x/v1/messages"),
        ("gemini", "GOOGLE_GEMINI_BASE_URL", "/x/v1beta/models/m:streamGenerateContent?alt=sse"),
    ],
)
def test_the_usual_variable_sets_the_address(serve, monkeypatch, name, variable, path):
    provider = serve("Hi")
    monkeypatch.setenv(variable, f"{provider.url}/x/")
    assert Client(f"{name}:m", api_key="k").complete("Hi").text == "Hi"
    assert provider.requests[0].path == path


def test_azure_in_both_its_forms(serve, monkeypatch):
    provider = serve("Hi")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "the-key")
    with pytest.raises(ConfigError, match="AZURE_OPENAI_ENDPOINT"):
        Client("azure:m")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", provider.url)
    Client("azure:m").complete("Hi")
    deployment = f"{provider.url}/openai/deployments/d?api-version=1"
    Client("azure:m", base_url=deployment, api_key=lambda: "token").complete("Hi")
    first, second = provider.requests
    assert (first.path, first.headers["api-key"]) == ("/openai/v1/responses", "the-key")
    assert second.path == "/openai/deployments/d/chat/completions?api-version=1"
    assert second.headers["authorization"] == "Bearer token"


def test_with_a_protocol_no_key_is_read_and_the_model_is_verbatim(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-key")
    provider = serve("Hi")
    provider.client(model="openai:m").complete("Hi")
    assert "authorization" not in provider.requests[0].headers
    assert provider.requests[0].json["model"] == "openai:m"


def test_a_key_function_is_asked_before_each_attempt(serve):
    provider, keys = serve(Status(500), "Hi"), iter("ab")
    client = provider.client(api_key=lambda: next(keys))
    client.complete("Hi")
    assert [r.headers["authorization"] for r in provider.requests] == ["Bearer a", "Bearer b"]
    assert isinstance(failure_of(client.complete, "Hi").__cause__, StopIteration)


def test_quirks_of_the_request():
    deployment = "http://127.0.0.1/openai/deployments/d"
    assert body_for("azure:m", "Hi", None, deployment, max_tokens=9)["max_completion_tokens"] == 9
    assert (
        body_for("m", "Hi", "chat", "https://api.openai.com/v1", max_tokens=9)[
            "max_completion_tokens"
        ]
        == 9
    )
    assert body_for("ollama:m", max_tokens=9)["max_tokens"] == 9
    assert "stream_options" not in body_for("mistral:m")
    assert body_for("openai:m")["store"] is False
    assert body_for("deepseek:m", reasoning="none")["thinking"] == {"type": "disabled"}
    with pytest.raises(ConfigError, match="remote URL"):
        body_for(
            "ollama:m",
            [HI | {"content": [{"type": "image_url", "image_url": "https://a.example/b"}]}],
        )


@pytest.mark.parametrize(
    ("model", "asks"),
    [
        ("gemini-2.5-flash", True),
        ("gemini-3-pro", True),
        ("gemini-flash-latest", True),
        ("gemini-2.5-flash-lite", False),
        ("gemini-2.0-flash", False),
    ],
)
def test_gemini_asks_for_the_thoughts_of_a_model_that_thinks(model, asks):
    assert ("includeThoughts" in str(body_for(f"gemini:{model}"))) is asks


@pytest.mark.parametrize(
    ("name", "goes_back"), [("deepseek", True), ("groq", False), ("vllm", True)]
)
def test_how_reasoning_goes_back(serve, name, goes_back):
    provider = serve([Reasoning("Hm"), Call("f")])
    client = Client(f"{name}:m", base_url=provider.url, api_key="k")
    client.complete([HI, client.complete("Hi").message])
    assert ("reasoning_content" in provider.requests[1].json["messages"][1]) is goes_back


def test_a_foreign_history_is_made_acceptable(serve):
    reply = serve(Call("f")).client("anthropic").complete("Hi")
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "ok"}
    assert (
        body_for("deepseek:m", [HI, reply.message, result])["messages"][1]["reasoning_content"]
        == ""
    )
    _, turn, answer = body_for("mistral:m", [HI, reply.message, result])["messages"]
    assert turn["tool_calls"][0]["id"] == answer["tool_call_id"]
    assert (len(answer["tool_call_id"]), answer["tool_call_id"].isalnum()) == (9, True)


def test_the_shape_of_a_whole_request(serve):
    url = serve("never asked").url
    with responses.RequestsMock() as mock:
        expected = {
            "model": "m",
            "messages": [{"role": "system", "content": "Be brief"}, HI],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        mock.post(
            f"{url}/chat/completions",
            body=sse(chunk("Hi", "stop")),
            match=[
                responses.matchers.json_params_matcher(expected),
                responses.matchers.header_matcher({"accept-encoding": "identity"}),
            ],
        )
        client = Client("groq:m", base_url=url, api_key="k", max_retries=0)
        assert client.complete("Hi", system="Be brief").text == "Hi"


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("gpt-5", {}, "provider:model"),
        ("antropic:m", {}, "Did you mean 'anthropic'"),
        ("m", {"protocol": "chat"}, "needs a base_url"),
        ("m", {"protocol": "openai", "base_url": "http://127.0.0.1"}, "Unknown protocol"),
        ("vllm:m", {"base_url": "127.0.0.1:80"}, "http://"),
        ("vllm:m", {"base_url": "http://127.0.0.1:port"}, "valid host and port"),
        ("vllm:m", {"base_url": "http://me:pw@127.0.0.1"}, "credentials"),
        ("vllm:m", {"start_timout": 1}, "Did you mean 'start_timeout'"),
        ("vllm:m", {"start_timeout": 0}, "None to switch it off"),
        ("vllm:m", {"idle_timeout": "60"}, "idle_timeout must be"),
        ("vllm:m", {"max_retries": -1}, "whole number"),
        ("vllm:m", {"max_retries": True}, "whole number"),
        ("vllm:m", {"fallbacks": "vllm:n"}, "must be a list"),
    ],
)
def test_bad_settings_say_what_to_set(model, options, words):
    with pytest.raises(ConfigError, match=words):
        Client(model, **options)


def test_with_options_leaves_the_original_alone():
    client = Client("vllm:m", idle_timeout=9)
    hasty = client.with_options(start_timeout=None, max_retries=0)
    assert hasty.policy == llmretry.Policy(idle_timeout=9, start_timeout=None, max_retries=0)
    assert client.policy == llmretry.Policy(idle_timeout=9)


def test_the_organization_and_project_go_only_to_openai_and_with_its_key(serve, monkeypatch):
    provider, other = serve("Hi", "Hi", "Hi", Status(500)), serve("Hi")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", other.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "k")
    with Client("openai:m", base_url=provider.url, api_key="k", max_retries=0) as client:
        client.complete("Hi")
        client.with_options(headers={"OpenAI-Project": "proj-2"}).complete("Hi")
        client.with_options(api_key="tenant").complete("Hi")
        client.with_options(fallbacks=["anthropic:m"]).complete("Hi")
    other.client("responses").complete("Hi")
    sent = [
        (request.headers.get("openai-organization"), request.headers.get("openai-project"))
        for request in [*provider.requests[:3], *other.requests]
    ]
    assert sent == [("org-1", "proj-1"), ("org-1", "proj-2"), *[(None, None)] * 3]
