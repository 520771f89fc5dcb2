"""What real calls book, and what they are told, through real sockets."""

import base64

import pytest

import llmretry
from llmretry.testing import Finish, Pause, Status

from ..support import chunk, every_protocol, failure_of, sse


def tokens_left(client):
    return client.status()[0]["limits"]["declared tokens"]["remaining"]


def left_during_a_call(serve, prompt, protocol="chat", size=100_000, **options):
    seen = []
    provider = serve(lambda _: seen.append(tokens_left(client)) or "Hi")
    client = provider.client(protocol, tokens_per_minute=size)
    client.complete(prompt, **options)
    return seen[0], tokens_left(client)


@every_protocol
def test_an_image_is_not_its_base64(serve, protocol):
    url = "data:image/png;base64," + base64.b64encode(b"\x89PNG" * 100_000).decode()
    prompt = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    assert left_during_a_call(serve, prompt, protocol)[0] > 98_000


def test_bedrock_reserves_max_tokens_until_the_answer_and_anthropic_does_not(serve):
    during, after = left_during_a_call(serve, "Hi", "bedrock", max_tokens=60_000)
    assert (during < 50_000, after > 99_000) == (True, True)
    assert left_during_a_call(serve, "Hi", "anthropic", max_tokens=60_000)[0] > 99_000


@pytest.mark.parametrize("protocol", ["bedrock", "anthropic"])
def test_a_429_names_max_tokens_only_where_that_is_reserved(serve, protocol):
    error = failure_of(serve(Status(429)).client(protocol, max_retries=0).complete, "Hi")
    assert ("max_tokens" in str(error)) == (protocol == "bedrock")


def test_usage_corrects_a_declared_limit(serve):
    provider = serve(["Hi", Finish(input_tokens=5000, output_tokens=7000)])
    client = provider.client(tokens_per_minute=6000, total_timeout=30)
    client.complete("Hi")
    assert isinstance(failure_of(client.complete, "Hi"), llmretry.RateLimited)
    assert len(provider.requests) == 1


def test_the_headers_of_a_success_make_the_next_call_wait_until_it_is_cancelled(serve):
    headers = {"X-RateLimit-Limit-Requests": "1", "X-RateLimit-Remaining-Requests": "0"}
    headers["Content-Type"] = "text/event-stream"
    provider = serve(Status(200, sse(chunk("Hi", "stop"), "[DONE]"), headers), Pause(0))
    client = provider.client()
    client.complete("Hi")
    with client.stream("Hi") as stream:
        event = next(iter(stream))
    assert (event.phase, len(provider.requests)) == ("rate_limit", 1)
    assert client._models[0].known.ledger.value.buckets["requests"].booked == 0
