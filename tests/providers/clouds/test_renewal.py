"""A credential that a server refuses is renewed, if it can be."""

import json

import pytest

from llmretry import AuthError
from llmretry._protocols.failures.reports import from_status
from llmretry._protocols.requests.request import Request
from llmretry._providers.endpoint import resolve
from llmretry.testing import Status

from ...support import failure_of

URL = "http://127.0.0.1:1"
EXPIRED = b'{"message": "The security token included in the request is expired"}'


@pytest.mark.parametrize(
    ("status", "body", "renews"),
    [
        (401, b"", True),
        (403, EXPIRED, True),
        (403, b'{"Message": "Bearer Token has expired"}', True),
        (400, b'{"error": {"message": "API key expired. Please renew the API key."}}', True),
        (403, b'{"message": "You have no access to this model"}', False),
        (400, b'{"message": "The file has expired"}', False),
    ],
)
def test_only_a_refusal_of_the_credential_itself_renews_it(status, body, renews):
    assert resolve("m", "chat", URL, lambda: "k").renew(from_status(status, {}, body)) == renews


def test_a_fixed_key_is_not_renewed(aws, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    for model, key in ("openai:m", None), ("openai:m", "k"), ("bedrock:claude", "k"):
        assert not resolve(model, None, URL, key).renew(from_status(401, {}, b""))


def test_refusals_that_come_together_share_one_new_token(tokens):
    endpoint = resolve("vertex:gemini-x", None, URL)

    def token():
        return endpoint.outgoing(Request("Hi", {}), b"{}", True).headers["authorization"][-1]

    first = token()
    assert all(endpoint.renew(from_status(401, {}, b"")) for _ in range(3))
    assert [first, token(), token()] == ["1", "2", "2"]


def tokens_sent(provider, header="authorization"):
    return [request.headers[header].removeprefix("Bearer ") for request in provider.requests]


def test_a_key_function_is_asked_again_and_that_is_no_retry(serve):
    provider, keys = serve(Status(401), "Hi"), iter(["old", "new"])
    client = provider.client(api_key=lambda: next(keys), max_retries=0)
    assert client.complete("Hi").text == "Hi"
    assert tokens_sent(provider) == ["old", "new"]


def test_a_credential_is_renewed_only_once_in_a_call(serve):
    provider = serve(Status(401))
    assert type(failure_of(provider.client(api_key=lambda: "k").complete, "Hi")) is AuthError
    assert len(provider.requests) == 2


def test_a_revoked_google_token_is_replaced_for_later_calls_too(tokens, serve):
    provider = serve(Status(401), "Hi")
    client = provider.client("vertex", api_key=None, max_retries=0)
    assert [client.complete("Hi").text for _ in range(2)] == ["Hi", "Hi"]
    assert tokens_sent(provider) == ["made-up-token-1", "made-up-token-2", "made-up-token-2"]


def test_aws_keys_are_read_again_once_they_have_expired(aws, serve, monkeypatch):
    provider = serve("Hi", Status(403, json.loads(EXPIRED)), "Hi")
    client = provider.client("bedrock", api_key=None, max_retries=0)
    client.complete("Hi")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "renewed")
    assert client.complete("Hi").text == "Hi"
    assert tokens_sent(provider, "x-amz-security-token") == [*["made-up-session"] * 2, "renewed"]
