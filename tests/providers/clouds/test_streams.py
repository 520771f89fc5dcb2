"""Recorded cloud streams, and the faults of Bedrock's binary frames."""

import json
import random
from itertools import pairwise
from urllib.parse import unquote

import pytest

import llmretry
from llmretry import Client
from llmretry._protocols.framing.binary import binary_frame
from llmretry._protocols.requests.request import Request
from llmretry._providers.endpoint import resolve
from llmretry.testing import (
    Call,
    Cut,
    End,
    Error,
    Finish,
    Pause,
    Reasoning,
    Reset,
    Stall,
    Status,
    Thinking,
)
from llmretry.testing._bedrock import BedrockDialect

from ...corpus import CORPUS
from ...support import SHORT, both_modes, failure_of

pytest.importorskip("botocore")
HI = {"role": "user", "content": "Hi"}
RECORDINGS = sorted(CORPUS.glob("more/clouds/*.json"))


def split(body, count):
    cuts = sorted(random.Random(0).sample(range(1, len(body)), min(count, len(body) - 1)))
    return [body[start:end] for start, end in pairwise([0, *cuts, len(body)])]


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
@pytest.mark.parametrize("cuts", [0, 7, 900])
def test_recording(serve, project, monkeypatch, path, cuts):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "PROJECT")
    case = json.loads(path.read_bytes())
    provider = serve(split(path.with_suffix(".body").read_bytes(), cuts))
    with Client(case["model"], base_url=provider.url, api_key="k", max_retries=0) as client:
        reply = client.complete("Hi")
    assert case["expect"] == {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "tool_calls": [{"name": c.name, "arguments": c.arguments} for c in reply.tool_calls],
        "finish": reply.raw_finish_reason,
        "input_tokens": reply.usage.input_tokens,
        "output_tokens": reply.usage.output_tokens,
    }
    (request,) = provider.requests
    assert unquote(request.path) == unquote(case["request_path"])
    for name in "model", "stream", "anthropic_version":
        assert request.json.get(name) == case["request_fields"].get(name)


@pytest.mark.parametrize(
    ("cloud", "options"),
    [("bedrock", {}), ("vertex", {}), ("vertex", {"model": "gemini-3.8-flash"}), ("foundry", {})],
)
@both_modes
def test_the_scripted_provider_speaks_each_cloud(serve, cloud, options, streaming):
    provider = serve([Reasoning("Hm"), "Lo", "oké", Call("f", {"a": 1})])
    reply = provider.client(cloud, streaming=streaming, **options).complete("Hi")
    assert (reply.reasoning, reply.text, reply.tool_calls[0].arguments) == ("Hm", "Looké", {"a": 1})
    assert provider.requests[0].prompt == "Hi"


def test_a_scripted_clouds_model_may_have_its_prefix(serve):
    assert serve("Hi").client("bedrock", model="bedrock:claude-x").model == "claude-x"


def frames():
    """A stream in three parts: up to its first word, its second word, and its end."""
    dialect = BedrockDialect("m", 0)
    return (
        dialect.begin() + dialect.content("One"),
        dialect.content("Two"),
        dialect.finish(Finish()),
    )


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]


START, MIDDLE, ENDING = frames()
CHUNK = {":message-type": "event", ":event-type": "chunk"}
FAULTS = {
    "stall": (["One", Stall()], llmretry.IdleTimeout),
    "stall inside a frame": ([START, MIDDLE[:20], Stall()], llmretry.IdleTimeout),
    "cut": (["One", Cut()], llmretry.TruncatedStream),
    "clean end": (["One", End()], llmretry.TruncatedStream),
    "clean end inside a frame": ([START, MIDDLE[:20]], llmretry.TruncatedStream),
    "throttled": (["One", Error(status=429)], llmretry.RateLimited),
    "model error": (["One", Error(status=424)], llmretry.ProviderError),
    "error frame": (
        [START, binary_frame({":message-type": "error", ":error-code": "InternalError"}, {})],
        llmretry.ProviderError,
    ),
    "bad checksum": ([START + flipped(MIDDLE, 150) + ENDING], llmretry.TruncatedStream),
    "bad length": ([START + flipped(MIDDLE, 2) + ENDING], llmretry.TruncatedStream),
    "bad base64": (
        [START + binary_frame(CHUNK, {"bytes": "?"}) + ENDING],
        llmretry.TruncatedStream,
    ),
}


@pytest.mark.parametrize(("script", "kind"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_raised_after_output_and_retried_before(serve, script, kind):
    provider = serve(script, script, "Whole")
    client = provider.client("bedrock", idle_timeout=SHORT * 2)
    shown = []
    with pytest.raises(kind) as caught:
        shown.extend(client.stream("Hi").text())
    assert (shown, caught.value.partial.text, len(provider.requests)) == (["One"], "One", 1)
    assert client.complete("Hi").text == "Whole"


@pytest.mark.parametrize("script", [[Reset()], [START[:5]], [flipped(START, 0)], [Stall()]])
def test_a_fault_in_the_first_frame_is_retried(serve, script):
    client = serve(script, "Whole").client("bedrock", start_timeout=SHORT * 2)
    assert client.stream("Hi").result().text == "Whole"


def test_no_damaged_byte_or_cut_gives_a_wrong_answer():
    endpoint, body = resolve("bedrock:claude", None, "http://127.0.0.1", "k"), b"".join(frames())
    answers = set()
    for at in range(1, len(body)):
        for data in flipped(body, at), body[:at]:
            reader = endpoint.reader(Request("Hi", {}), b"", collect_events=False)
            try:
                reader.feed(data)
                reader.finish()
                answers.add(reader.result(None).text)
            except llmretry.TruncatedStream:
                answers.add(None)
    assert answers == {"OneTwo", None}


def test_an_unknown_kind_of_frame_is_skipped(serve):
    unknown = binary_frame(CHUNK | {":event-type": "metrics"}, {})
    assert serve([START, unknown, ENDING]).client("bedrock").complete("Hi").text == "One"


def test_a_page_in_place_of_frames_is_quoted(serve):
    error = failure_of(serve(b"<html>Sign in</html>").client("bedrock").complete, "Hi")
    assert (type(error), "Sign in" in str(error)) == (llmretry.ProtocolError, True)


@pytest.mark.parametrize(
    ("script", "kind", "is_transient"),
    [
        (Status(429), llmretry.RateLimited, True),
        (Status(403), llmretry.AuthError, False),
        (Status(400), llmretry.BadRequest, False),
        (Status(408), llmretry.ProviderError, True),
        (Status(424), llmretry.ProviderError, True),
        (Status(503), llmretry.ProviderError, True),
        (Error("Bad field", 400), llmretry.BadRequest, False),
        (Error("Input is too long for requested model.", 400), llmretry.ContextOverflow, False),
        (Error(status=408), llmretry.ProviderError, True),
        (Error(status=503), llmretry.ProviderError, True),
    ],
)
def test_bedrocks_errors_are_ours(serve, script, kind, is_transient):
    error = failure_of(serve(script).client("bedrock", max_retries=0).complete, "Hi")
    assert (type(error), error.transient, error.provider) == (kind, is_transient, "bedrock")


def test_thinking_without_pings_is_limited_by_thinking_timeout_alone(serve):
    provider = serve([Thinking(), Pause(SHORT * 4), "Hi"], [Thinking(), Stall()])
    client = provider.client("bedrock", idle_timeout=SHORT * 2, max_retries=0)
    assert client.complete("Hi").text == "Hi"
    with pytest.raises(llmretry.IdleTimeout, match="thinking_timeout"):
        client.with_options(thinking_timeout=SHORT).complete("Hi")


@pytest.mark.parametrize(
    ("model", "reasoning", "may_be_silent"),
    [
        ("bedrock:anthropic.claude-haiku-4-5", None, False),
        ("bedrock:anthropic.claude-haiku-4-5", True, True),
        ("bedrock:anthropic.claude-opus-5-5", None, True),
        ("anthropic:claude-opus-5-5", True, False),
    ],
)
def test_a_model_that_thinks_on_bedrock_has_longer_to_begin(model, reasoning, may_be_silent):
    endpoint = resolve(model, None, "http://127.0.0.1", "k")
    assert endpoint.may_be_silent(Request("Hi", {"reasoning": reasoning})) is may_be_silent


def test_a_tool_loop_moves_from_anthropic_to_bedrock(serve, aws, monkeypatch):
    vendor = serve([Reasoning("Private"), Call("weather", {"city": "Oslo"})], Status(529))
    cloud = serve([Reasoning("Hm"), Call("weather", {"city": "Lima"})], "Rain, then sun")
    monkeypatch.setenv("ANTHROPIC_BEDROCK_BASE_URL", cloud.url)
    messages, tools = [HI], [{"name": "weather"}]
    with Client(
        "anthropic:claude-sonnet-5-5",
        base_url=vendor.url,
        api_key="vendor-key",
        fallbacks=["bedrock:global.anthropic.claude-sonnet-5-5"],
    ) as client:
        while (reply := client.complete(messages, tools=tools)).tool_calls:
            result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "ok"}
            messages += [reply.message, result]
    assert reply.text == "Rain, then sun"
    last = cloud.requests[-1]
    assert [[block["type"] for block in turn["content"]] for turn in last.json["messages"][1:]] == [
        *(["tool_use"], ["tool_result"]),
        *(["thinking", "tool_use"], ["tool_result"]),
    ]
    assert last.headers["authorization"].startswith("AWS4-HMAC-SHA256")
    assert "vendor-key" not in str(last.headers) and b"Private" not in last.body
    assert b"Hm" not in vendor.requests[-1].body


def test_an_extra_body_for_gemini_does_not_reach_claude_at_the_same_address(serve):
    provider = serve(Status(500), "Hi")
    options = {"extra_body": {"labels": {"a": "b"}}, "fallbacks": ["vertex:claude-sonnet-5-5"]}
    client = provider.client("vertex", model="gemini-3.8-flash", **options)
    client.complete("Hi", extra_body={"safetySettings": []})
    sent = [request.json.keys() & {"labels", "safetySettings"} for request in provider.requests]
    assert sent == [{"labels", "safetySettings"}, set()]
