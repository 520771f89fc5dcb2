"""The official SDKs behind one interface, with their default retries."""

import ssl
from contextlib import closing
from functools import partial

import pytest

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")
genai = pytest.importorskip("google.genai")
httpx2 = pytest.importorskip("httpx2")

from llmretry.sdk import http_client  # noqa: E402

BREAKS = (openai.APIError, anthropic.APIError, genai.errors.APIError, httpx2.TransportError)
KEY = "not-a-key"
MESSAGES = [{"role": "user", "content": "Hi"}]
_NO_AUTHORITIES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the usual ones is slow
_KINDS = {
    "chat": partial(openai.OpenAI, api_key=KEY),
    "responses": partial(openai.OpenAI, api_key=KEY),
    "anthropic": partial(anthropic.Anthropic, api_key=KEY),
    "bedrock": partial(
        anthropic.AnthropicBedrock, aws_access_key=KEY, aws_secret_key=KEY, aws_region="us-east-1"
    ),
    "vertex": partial(anthropic.AnthropicVertex, region="global", project_id="p", access_token=KEY),
}


def underneath(**options):
    return http_client(**{"backoff_initial": 0.001, **options})


def ask(protocol, url, http, *, stream, timeout=None, retries=None, model="m", **fields):
    """Yield each object that the SDK gives. `http` is None for the SDK alone.

    The protocol may be "bedrock" or "vertex" too, for Anthropic's SDK on that cloud.
    """
    http = http or httpx2.Client(verify=_NO_AUTHORITIES)
    if protocol == "gemini":
        options = {
            "base_url": url,
            "httpx_client": http,
            "async_client_args": {"verify": _NO_AUTHORITIES, "ssl": _NO_AUTHORITIES},
            "client_args": {"verify": _NO_AUTHORITIES},
            "timeout": timeout and int(timeout * 1000),
        }
        if retries is not None:
            options["retry_options"] = {"attempts": retries + 1, "max_delay": 0.001}
        client = genai.Client(api_key=KEY, vertexai=False, http_options=options)
        create = client.models.generate_content_stream if stream else client.models.generate_content
        answer = partial(create, model=model, contents="Hi", **fields)
    else:
        limits = {"timeout": timeout, "max_retries": retries}
        limits = {name: value for name, value in limits.items() if value is not None}
        client = _KINDS[protocol](base_url=url, http_client=http, **limits)
        if protocol == "chat":
            create, given = client.chat.completions.create, {"messages": MESSAGES}
        elif protocol == "responses":
            create, given = client.responses.create, {"input": "Hi"}
        else:
            create, given = client.messages.create, {"messages": MESSAGES, "max_tokens": 9}
        answer = partial(create, model=model, stream=stream, **given | fields)
    with client, closing(http):
        yield from answer() if stream else [answer()]


def causes(error):
    return [error, *causes(error.__cause__)] if error else []


def dumped(objects):
    """The objects as plain values, without the response's headers that Google's SDK adds."""
    return [each.model_dump(exclude={"sdk_http_response"}, warnings=False) for each in objects]
