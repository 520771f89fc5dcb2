"""One HTTP client under several SDK objects, models and keys."""

from contextlib import suppress

import pytest

from llmretry._http.options import ConnectionOptions
from llmretry._http.request import HttpRequest
from llmretry._relay.models import Models
from llmretry._relay.request import sdk_request
from llmretry.testing import Status

from .sdks import MESSAGES, anthropic, ask, httpx2, openai, underneath
from .test_failover import CHAT, VECTORS, gpt

ANSWER = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}


def is_answered(provider, http, model="m", **options):
    with suppress(openai.InternalServerError):
        sdk = gpt(provider, http, max_retries=0, **options)
        return bool(sdk.chat.completions.create(model=model, messages=MESSAGES))
    return False


def test_with_several_models_a_replica_serves_only_its_own(serve, caplog):
    primary, replica = serve(Status(503)), serve("Hi")
    http = underneath(replicas=[replica.client(model="big")])
    answered = [is_answered(primary, http, model) for model in ("big", "small", "big")]
    assert answered == [True, False, True]
    assert "Skipping the replica big for small" in caplog.text


def test_a_replica_with_a_name_of_its_own_serves_until_a_second_model_comes(serve):
    primary, http = serve(Status(503)), underneath(replicas=[serve("Hi").client(model="mine")])
    answered = [is_answered(primary, http, model) for model in ("big", "big", "small", "big")]
    assert answered == [True, True, False, False]


def test_a_chat_models_replica_gives_no_vectors_and_still_answers(serve):
    primary, replica = serve(Status(503)), serve("Hi", VECTORS)
    http = underneath(replicas=[replica.client(model="mine")])
    assert is_answered(primary, http)
    with pytest.raises(openai.InternalServerError):
        gpt(primary, http).embeddings.create(model="embed", input="a")
    assert len(replica.requests) == 1
    is_answered(primary, http)
    assert len(replica.requests) == 2


@pytest.mark.parametrize(
    ("cloud", "name"),
    [("bedrock", "global.anthropic.claude-x-20260101-v1:0"), ("vertex", "claude-x@20260101")],
)
def test_a_clouds_name_for_a_model_is_that_models(serve, cloud, name):
    primary, replica = serve("Hi", Status(503)), serve("Hi")
    http = underneath(replicas=[replica.client(cloud, model=name)])
    for model in "claude-y", "claude-x-20260101":
        list(ask("anthropic", primary.url, http, stream=False, model=model))
    assert len(replica.requests) == 1


@pytest.mark.parametrize("role", ["fallbacks", "replicas"])
def test_a_tenant_is_not_served_on_the_owners_key(serve, monkeypatch, caplog, role):
    monkeypatch.setenv("MY_KEY", "owners")
    primary, other = serve(Status(503)), serve("Hi")
    http = underneath(**{role: [other.client(api_key="spare")]})
    answered = [is_answered(primary, http, api_key=key) for key in ("owners", "tenants", "owners")]
    assert answered == [True, False, True]
    assert "may be a tenant's" in caplog.text and "tenants" not in caplog.text


@pytest.mark.parametrize(
    ("environments", "key", "count"),
    [("owners", "owners", 2), ("owners", "ann", 1), ("", "ann", 2)],
)
def test_the_providers_variable_tells_a_tenant_at_once(monkeypatch, environments, key, count):
    monkeypatch.setenv("OPENAI_API_KEY", environments)
    monkeypatch.setenv("GROQ_API_KEY", "spare")
    models = Models(ConnectionOptions(), {"replicas": [], "fallbacks": ["groq:b"]})
    url = "https://api.openai.com/v1/chat/completions"  # nothing is sent
    request = sdk_request(HttpRequest(url, {"authorization": f"Bearer {key}"}, b'{"model":"m"}'))
    assert len(models.of(request, None, once=True)) == count


def test_a_tenant_keeps_the_fallbacks_that_cost_the_owner_nothing(serve):
    primary, free = serve(Status(503)), serve("Hi")
    http = underneath(fallbacks=["b", free.client()])
    assert all(is_answered(primary, http, api_key=key) for key in ("ann", "bob"))
    bobs = [each.json["model"] for each in primary.requests if "bob" in str(each.headers)]
    assert bobs == ["m", "b"]


def test_a_renewed_token_and_another_vendors_key_are_no_tenants(serve):
    primary, http = serve(Status(503)), underneath(fallbacks=[serve("Hi").client(api_key="spare")])
    list(ask("anthropic", serve("Hi").url, http, stream=False))
    assert all(is_answered(primary, http, api_key=key) for key in ("eyJ1", "eyJ2", "mine"))


def test_a_cookie_stays_with_a_key_in_the_query(serve):
    provider, http = serve(Status(200, ANSWER, {"Set-Cookie": "a=1"}), "Hi"), underneath()
    for key in "ann", "bob", "ann":
        gpt(provider, http, default_query={"Subscription-Key": key}).chat.completions.create(**CHAT)
    assert [each.headers.get("cookie") for each in provider.requests] == [None, None, "a=1"]


def test_a_failing_fallbacks_cookie_does_not_reach_the_primary(serve):
    primary = serve(Status(429), "Hi")
    other = serve(Status(200, {"error": {"message": "No"}}, {"Set-Cookie": "theirs=1"}))
    sdk = gpt(primary, underneath(fallbacks=[other.client("responses")]))
    with pytest.raises(openai.InternalServerError):  # the fallback's, as its tool may have run
        sdk.responses.create(model="m", input="Hi", tools=[{"type": "mcp", "server_label": "s"}])
    sdk.with_options(max_retries=0).post("/other", cast_to=httpx2.Response, body=CHAT)
    assert "cookie" not in primary.requests[1].headers


def test_the_sdk_renews_a_refused_token(serve):
    credentials = pytest.importorskip("anthropic.lib.credentials")
    provider, tokens = serve(Status(401), "Hi"), iter(["old", "new"])
    sdk = anthropic.Anthropic(
        base_url=provider.url,
        credentials=lambda **_: credentials.AccessToken(next(tokens)),
        http_client=underneath(),
    )
    sdk.messages.create(**CHAT, max_tokens=9)
    assert provider.requests[1].headers["authorization"] == "Bearer new"


def test_a_call_whose_first_try_never_reached_us_gets_no_other_calls_error(serve):
    provider, http = serve(Status(400), "Hi"), underneath()
    with pytest.raises(openai.BadRequestError):
        gpt(provider, http).chat.completions.create(**CHAT)

    def fail_first_try(request):
        if request.headers["x-stainless-retry-count"] == "0":
            raise httpx2.ConnectError("No")

    http.event_hooks["request"].append(fail_first_try)
    assert gpt(provider, http).chat.completions.create(model="other", messages=MESSAGES).choices


def test_a_fallbacks_refusal_does_not_cost_the_primary_its_retry(serve):
    primary, http = serve(Status(501), "Hi"), underneath(fallbacks=[serve(Status(400)).client()])
    assert gpt(primary, http).chat.completions.create(**CHAT).choices
