"""Fallbacks, replicas, memory and limits under an SDK."""

import pytest

import llmretry
from llmretry.testing import Call, Error, Hang, Status

from ..support import both_modes, every_protocol
from .sdks import BREAKS, KEY, MESSAGES, anthropic, ask, dumped, genai, openai, underneath

CHAT = {"model": "m", "messages": MESSAGES}
CLAUDES = ["anthropic", "bedrock", "vertex"]
VECTORS = Status(200, {"data": [{"embedding": [0.5], "index": 0}]})


def gpt(provider, http, **options):
    return openai.OpenAI(**{"api_key": KEY, **options}, base_url=provider.url, http_client=http)


@every_protocol
@both_modes
def test_a_fallback_gets_the_sdks_body_with_its_own_model_and_key(serve, protocol, streaming):
    primary, other = serve(Status(503)), serve("Other")
    http = underneath(fallbacks=[other.client(protocol, model="b", api_key="key-b")])
    assert "Other" in str(dumped(ask(protocol, primary.url, http, stream=streaming, retries=0)))
    [first], [second] = primary.requests, other.requests
    assert second.json == first.json | ({} if protocol == "gemini" else {"model": "b"})
    assert second.path.split("/")[-1] == first.path.split("/")[-1].replace("m:", "b:")
    assert "key-b" in str(second.headers) and KEY not in str(second.headers)


def test_nothing_of_the_primarys_account_goes_along_or_comes_back(serve):
    answer = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
    primary = serve(Status(200, answer, {"Set-Cookie": "first=secret"}), Status(503))
    other = serve(Status(200, answer, {"Set-Cookie": "second=1"}))

    def sign(request):
        request.headers["X-Signed"] = "secret"
        return request

    http = underneath(fallbacks=[other.client(name="spare")], auth=sign)
    account = {"organization": "secret", "project": "secret", "api_key": "secret"}
    added = {"default_headers": {"X-Mine": "secret"}, "default_query": {"code": "secret"}}
    sdk = gpt(primary, http, **account, **added)
    for _ in range(3):
        headers = sdk.chat.completions.with_raw_response.create(**CHAT).headers
    assert (headers["llmretry-name"], headers["llmretry-host"]) == ("spare", other.url[7:])
    assert "secret" not in str(other.requests)
    assert primary.requests[2].headers["cookie"] == "first=secret"


@pytest.mark.parametrize("protocol", ["chat", "responses"])
def test_azure_by_name_serves_either_of_openais_protocols(serve, monkeypatch, protocol):
    primary, azure = serve(Status(503)), serve("Azure")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", azure.url)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "key-b")
    http = underneath(fallbacks=["azure:mine"], auth=("me", "secret"))
    assert "Azure" in str(dumped(ask(protocol, primary.url, http, stream=True)))
    [sent] = azure.requests
    assert (sent.path, sent.json["model"]) == ("/openai/v1" + primary.requests[0].path, "mine")
    assert (sent.headers["api-key"], sent.headers.get("authorization")) == ("key-b", None)


@pytest.mark.parametrize("sdk", CLAUDES)
@pytest.mark.parametrize("place", [*CLAUDES, "foundry"])
@both_modes
def test_claude_moves_between_anthropic_and_the_clouds(serve, sdk, place, streaming):
    script = ["One", Call("f", {"a": 1})]
    primary, other, direct = serve(Error()), serve(script), serve(script)
    fallback = other.client(place, model="claude-b")
    options = {"stream": streaming, "extra_headers": {"anthropic-beta": "new-1"}}
    moved = dumped(ask(sdk, primary.url, underneath(fallbacks=[fallback]), **options))
    # What that place's own SDK sends and reads.
    own = "anthropic" if place == "foundry" else place
    written = dumped(ask(own, direct.url, None, model="claude-b", **options))
    assert {"stream": False} | other.requests[0].json == {"stream": False} | direct.requests[0].json
    assert [each.get("delta") or each.get("content") for each in moved] == [
        each.get("delta") or each.get("content") for each in written
    ]
    assert other.requests[0].headers["anthropic-beta"] == "new-1"
    assert KEY not in str(other.requests[0].headers)


@both_modes
def test_gemini_moves_to_vertex(serve, streaming):
    primary, other = serve(Status(503)), serve("Other")
    http = underneath(fallbacks=[other.client("vertex", model="gemini-b")])
    assert "Other" in str(dumped(ask("gemini", primary.url, http, stream=streaming)))
    assert other.requests[0].json == primary.requests[0].json
    assert "/publishers/google/models/gemini-b:" in other.requests[0].path


@pytest.mark.parametrize(
    ("protocol", "name"),
    [("chat", "b"), ("chat", "openai:b"), ("anthropic", "anthropic:b"), ("gemini", "b")],
)
def test_a_model_at_the_sdks_own_provider_has_the_sdks_key(serve, monkeypatch, protocol, name):
    provider = serve(Status(503), "Other")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url + "/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    monkeypatch.setenv("OPENAI_API_KEY", "the-owners")
    url = provider.url + "/v1" * (protocol == "chat")
    list(ask(protocol, url, underneath(fallbacks=[name]), stream=False, retries=0))
    first, second = provider.requests
    assert second.json.get("model", "b") == "b"
    assert second.path == first.path.replace("/m:", "/b:")
    assert second.headers | {"content-length": ""} == first.headers | {"content-length": ""}


def test_another_deployment_of_the_sdks_azure_resource(serve):
    provider, http = serve(Status(503), "Other"), underneath(fallbacks=["b"])
    sdk = openai.AzureOpenAI(
        azure_endpoint=provider.url, api_version="1", api_key=KEY, http_client=http
    )
    sdk.chat.completions.create(**CHAT)
    assert provider.requests[1].path == "/openai/deployments/b/chat/completions?api-version=1"


@pytest.mark.parametrize(
    ("protocol", "fields", "why"),
    [
        ("anthropic", {}, "anthropic protocol"),
        ("chat", {}, "chat protocol"),
        ("responses", {"previous_response_id": "r"}, "previous_response_id"),
        ("responses", {"input": [{"type": "input_file", "file_id": "f"}]}, "file"),
        ("responses", {"background": True}, "background job"),
    ],
)
def test_a_fallback_that_cannot_take_the_request_is_skipped(serve, caplog, protocol, fields, why):
    primary, other = serve(Status(429)), serve("Other")
    http = underneath(fallbacks=[other.client(protocol)])
    with pytest.raises(openai.RateLimitError):
        list(ask("responses", primary.url, http, stream=False, retries=0, **fields))
    assert (other.requests, why in caplog.text) == ([], True)


def test_embeddings_move_only_to_a_replica(serve):
    primary, replica, other = serve(Status(503)), serve(VECTORS), serve(VECTORS)
    with pytest.raises(openai.InternalServerError):
        gpt(primary, underneath(fallbacks=[other.client()])).embeddings.create(model="m", input="a")
    http = underneath(fallbacks=[other.client()], replicas=[replica.client("responses", model="b")])
    assert gpt(primary, http).embeddings.create(model="m", input="a").data[0].embedding == [0.5]
    assert [(each.path, each.json["model"]) for each in replica.requests] == [("/embeddings", "b")]
    assert other.requests == []


def test_geminis_embeddings_move_to_a_replica(serve):
    primary, replica = serve(Status(503)), serve(Status(200, {"embeddings": [{"values": [0.5]}]}))
    http = underneath(replicas=[replica.client("gemini", model="b")])
    options = {"base_url": primary.url, "httpx_client": http}
    with genai.Client(api_key=KEY, vertexai=False, http_options=options) as sdk:
        assert sdk.models.embed_content(model="m", contents="a").embeddings[0].values == [0.5]
    [sent] = replica.requests
    assert sent.path == "/v1beta/models/b:batchEmbedContents"
    assert sent.json["requests"][0]["model"] == "models/b"


@pytest.mark.parametrize(("ours", "requests"), [({}, 3), ({"max_retries": 1}, 2)])
def test_each_model_gets_the_count_once_and_the_error_is_the_primarys(serve, ours, requests):
    primary, other = serve(Status(529)), serve(Status(500))
    http = underneath(fallbacks=[other.client("anthropic")], **ours)
    with pytest.raises(anthropic.APIStatusError) as caught:
        list(ask("anthropic", primary.url, http, stream=True))
    assert caught.value.status_code == 529
    assert (len(primary.requests), len(other.requests)) == (requests, requests)


def test_a_fallbacks_expired_token_is_renewed_with_no_retry(serve):
    other, tokens = serve(Status(401), "Other"), iter(["old", "new"])
    http = underneath(fallbacks=[other.client(api_key=lambda: next(tokens))])
    list(ask("chat", serve(Status(500)).url, http, stream=False, retries=0))
    assert other.requests[1].headers["authorization"] == "Bearer new"


def test_a_signed_request_is_not_sent_for_another_model(serve, caplog):
    provider = serve(Status(500))
    with pytest.raises(anthropic.InternalServerError):
        list(ask("bedrock", provider.url, underneath(fallbacks=["b"]), stream=False, retries=0))
    assert (len(provider.requests), '"bedrock:b"' in caplog.text) == (1, True)


def test_the_sdks_timeout_holds_for_a_fallback_too(serve):
    http = underneath(fallbacks=[serve(Hang()).client()])
    with pytest.raises(BREAKS):
        list(ask("chat", serve(Status(500)).url, http, stream=True, timeout=0.2, retries=0))


@both_modes
def test_a_model_that_is_down_goes_last(serve, streaming):
    primary, other, events = serve(Hang()), serve("Other"), []
    http = underneath(fallbacks=[other.client()], on_event=events.append)
    for _ in range(3):
        list(ask("chat", primary.url, http, stream=streaming, timeout=1))
    ended = [event for event in events if event.type == "call_ended"]
    assert ["timeout" in call.attempts[0].outcome for call in ended] == [True, False, False]
    assert {call.model for call in ended} == {"scripted"}


@every_protocol
def test_an_sdk_and_a_client_share_health_and_limits(serve, tmp_path, protocol):
    limits = {"x-ratelimit-limit-requests": "60", "x-ratelimit-remaining-requests": "50"}
    provider = serve(Status(503, headers=limits | {"x-ratelimit-reset-requests": "10s"}))
    with pytest.raises(BREAKS):
        list(ask(protocol, provider.url, underneath(memory=tmp_path), stream=True, retries=2))
    [ours], [others] = (
        provider.client(protocol, model="m", api_key=key, memory=tmp_path).status()
        for key in (KEY, "another")
    )
    assert ours["health"] == others["health"] == "down"
    assert ours["limits"] and not others["limits"]


def test_a_declared_limit_sends_the_rest_to_a_replica_and_prices_count(serve):
    primary, replica, events = serve("One"), serve("Two"), []
    options = {"requests_per_minute": 1, "prices": {"input": 1e6, "output": 0}, "name": "main"}
    http = underneath(replicas=[replica.client()], on_event=events.append, **options)
    answers = [gpt(primary, http).chat.completions.create(**CHAT) for _ in range(2)]
    assert [each.choices[0].message.content for each in answers] == ["One", "Two"]
    records = [event.attempts[0] for event in events if isinstance(event, llmretry.CallEnded)]
    assert [(each.name, each.cost) for each in records] == [("main", 10), ("scripted", 10)]
