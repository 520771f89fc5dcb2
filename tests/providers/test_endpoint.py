"""Other models and keys at one address: no key reaches a party that it is not meant for."""

import pickle
from dataclasses import replace

import pytest

from llmretry import Client, ConfigError
from llmretry._protocols.requests.request import Request
from llmretry._providers.endpoint import resolve
from llmretry.testing import Status

URL = "http://127.0.0.1"
VERTEX = f"{URL}/v1/projects/p/locations/l"


def credentials_of(endpoint):
    headers = endpoint.outgoing(Request("Hi", {}), b"", True).headers
    return {name: value for name, value in headers.items() if "key" in name or "auth" in name}


@pytest.mark.parametrize(
    ("protocol", "url_variable", "header"),
    [
        ("anthropic", "ANTHROPIC_BASE_URL", "x-api-key"),
        ("gemini", "GOOGLE_GEMINI_BASE_URL", "x-goog-api-key"),
    ],
)
def test_a_gateway_is_not_the_vendor_whose_protocol_it_speaks(
    serve, monkeypatch, protocol, url_variable, header
):
    gateway, vendor = serve(Status(500)), serve("Hi")
    monkeypatch.setenv(url_variable, vendor.url)
    monkeypatch.setenv(f"{protocol.upper()}_API_KEY", "vendor-key")
    gateway.client(protocol, api_key="gateway-key", fallbacks=[f"{protocol}:x"]).complete("Hi")
    assert [request.headers[header] for request in gateway.requests] == ["gateway-key"]
    assert [request.headers[header] for request in vendor.requests] == ["vendor-key"]


def test_a_protocol_at_the_vendors_own_host_is_that_vendor():
    endpoint = resolve("m", "anthropic", "https://api.anthropic.com", "k").sibling("anthropic:x")
    assert (endpoint.model, endpoint.key) == ("x", "k")


@pytest.mark.parametrize(("prefix", "protocol"), [("azure:", None), ("", "chat")])
def test_a_fallback_on_azure_goes_to_its_own_deployment(serve, prefix, protocol):
    provider = serve(Status(500), "Hi")
    url = f"{provider.url}/openai/deployments/big?api-version=1"
    client = Client(
        f"{prefix}m", protocol=protocol, base_url=url, api_key="k", fallbacks=[f"{prefix}small"]
    )
    assert client.complete("Hi").model == "small"
    assert [request.path for request in provider.requests] == [
        f"/openai/deployments/{name}/chat/completions?api-version=1" for name in ("big", "small")
    ]


@pytest.mark.parametrize("name", ["claude-haiku-4-5", "Anthropic:claude-haiku-4-5"])
def test_another_model_has_its_own_traits_and_the_same_origin(name):
    first = resolve("anthropic:claude-opus-5-5", None, URL, "k")
    other = first.with_model(name, None)
    assert (other.model, other.key, other.traits.origin) == (name[-16:], "k", first.traits.origin)
    assert (first.traits.thinking_budget, other.traits.thinking_budget) == (False, True)


def test_another_model_on_vertex_may_have_another_protocol():
    other = resolve("vertex:gemini-3.8-flash", None, VERTEX, "k").with_model("claude-opus-5", None)
    assert other.protocol_name == "anthropic"
    assert other.urls[False] == f"{VERTEX}/publishers/anthropic/models/claude-opus-5:rawPredict"


@pytest.mark.parametrize(
    ("model", "key", "words"),
    [
        ("openai:m", "new", "another provider"),
        ("anthropic:", None, "must be a string"),
        (" ", None, "must be a string"),
        (None, "", "empty"),
        (None, " \n", "empty"),
        (None, "a\nb", "character"),
        (None, 7, "must be a string"),
    ],
)
def test_a_bad_model_or_key_is_refused(model, key, words):
    with pytest.raises(ConfigError, match=words):
        resolve("anthropic:m", None, URL, "house").with_model(model, key)


@pytest.mark.parametrize(
    ("model", "key", "headers"),
    [
        ("openai:m", "new", {"authorization": "Bearer new"}),
        ("anthropic:m", "new", {"x-api-key": "new"}),
        ("gemini:m", "new", {"x-goog-api-key": "new"}),
        ("azure:m", "new", {"api-key": "new"}),
        ("azure:m", lambda: "new", {"authorization": "Bearer new"}),
        ("foundry:m", "new", {"x-api-key": "new", "api-key": "new"}),
        ("foundry:m", lambda: "new", {"authorization": "Bearer new"}),
        ("vertex:gemini-3.8-flash", "new", {"authorization": "Bearer new"}),
    ],
)
def test_a_new_key_replaces_every_old_one(model, key, headers):
    house = resolve(model, None, f"{VERTEX}?key=house&v=1", lambda: "house")
    house = replace(house, extra_headers={"authorization": "Bearer house", "api-key": "house"})
    tenant = house.with_model(None, key)
    assert (credentials_of(tenant), tenant.base.query) == (headers, "v=1")
    assert "house" not in tenant.urls[True]


def test_a_new_key_goes_where_the_only_old_one_went():
    house = replace(resolve("m", "chat", URL), extra_headers={"api-key": "house"})
    assert credentials_of(house.with_model(None, "new")) == {"api-key": "new"}


@pytest.mark.parametrize("model", ["vllm:m", "vertex:gemini-3.8-flash"])
def test_a_function_that_gives_an_empty_key_is_an_error(model):
    with pytest.raises(ConfigError, match="empty"):
        credentials_of(resolve(model, None, VERTEX, "house").with_model(None, lambda: ""))


def test_an_endpoint_pickles_without_the_key_from_the_environment(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "house-key")
    stored = pickle.dumps(resolve("anthropic:m").with_model("n", None))
    assert b"house-key" not in stored
    assert credentials_of(pickle.loads(stored)) == {"x-api-key": "house-key"}
