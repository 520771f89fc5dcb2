"""A credential that a server refuses is renewed, if it can be."""

import pytest

from llmretry._protocols.failures.reports import from_status
from llmretry._protocols.requests.request import Request
from llmretry._providers.endpoint import resolve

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
