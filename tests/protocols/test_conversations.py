"""One message format on four protocols, and what goes back to whom."""

import json
from pathlib import Path

import pytest
from pydantic import BaseModel

import llmretry
from llmretry._protocols.requests.request import Request
from llmretry._providers.endpoint import resolve
from llmretry.testing import Call, Reasoning, Status

from ..support import PROTOCOLS, both_modes, chunk, every_protocol, sse

HI = {"role": "user", "content": "Hi"}
SIGNATURE = "c2NyaXB0ZWQ="
PNG, PDF = b"\x89PNG\r\n\x1a\n", b"%PDF-1.4"
signing = pytest.mark.parametrize("protocol", ["responses", "anthropic", "gemini"])


class Weather(BaseModel):
    """Look up the weather."""

    city: str


def sent(serve, protocol, prompt="Hi", model="m", **options):
    provider = serve("Hi")
    provider.client(protocol, model=model).complete(prompt, **options)
    return provider.requests[0].json


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def after(reply):
    results = [{"role": "tool", "tool_call_id": c.id, "content": c.name} for c in reply.tool_calls]
    return json.loads(json.dumps([HI, reply.message, *results]))


@pytest.mark.parametrize(
    ("protocol", "fields"),
    [
        ("chat", {"model", "messages", "stream", "stream_options"}),
        ("responses", {"model", "input", "stream"}),
        ("anthropic", {"model", "messages", "stream", "max_tokens"}),
        ("gemini", {"contents"}),
    ],
)
def test_unset_fields_are_not_sent(serve, protocol, fields):
    assert sent(serve, protocol, temperature=None, tools=[]).keys() == fields


@every_protocol
def test_a_temperature_of_zero_is_sent(serve, protocol):
    assert '"temperature": 0' in json.dumps(sent(serve, protocol, temperature=0))


def test_extra_body_merges_at_every_depth_and_none_removes(serve):
    extra = {"generationConfig": {"topK": 3, "temperature": None}, "labels": {"a": "b"}}
    body = sent(serve, "gemini", temperature=1, max_tokens=9, extra_body=extra)
    assert (body["generationConfig"], body["labels"]) == (
        {"maxOutputTokens": 9, "topK": 3},
        {"a": "b"},
    )


def test_headers_go_over_our_own(serve):
    provider = serve("Hi")
    client = provider.client("anthropic", headers={"Anthropic-Version": "2026-10-21"})
    client.with_options(headers={"X-Team": "a"}).complete("Hi")
    headers = provider.requests[0].headers
    assert (headers["anthropic-version"], headers["x-team"]) == ("2026-10-21", "a")


@pytest.mark.parametrize(
    ("protocol", "model", "effort", "fields"),
    [
        ("chat", "m", "low", {"reasoning_effort": "low"}),
        ("responses", "m", True, {"reasoning": {"effort": "medium"}}),
        (
            "anthropic",
            "claude-opus-4-6",
            "high",
            {
                "thinking": {"type": "adaptive", "display": "summarized"},
                "output_config": {"effort": "high"},
            },
        ),
        (
            "anthropic",
            "claude-sonnet-4-5",
            "low",
            {"thinking": {"type": "enabled", "budget_tokens": 2048}},
        ),
        (
            "anthropic",
            "claude-opus-4-20250514",
            "low",
            {"thinking": {"type": "enabled", "budget_tokens": 2048}},
        ),
        ("anthropic", "m", False, {"thinking": {"type": "disabled"}}),
        (
            "gemini",
            "gemini-3-pro",
            "low",
            {
                "generationConfig": {
                    "thinkingConfig": {"includeThoughts": True, "thinkingLevel": "LOW"}
                }
            },
        ),
        (
            "gemini",
            "gemini-2.5-pro",
            "low",
            {
                "generationConfig": {
                    "thinkingConfig": {"includeThoughts": True, "thinkingBudget": 2048}
                }
            },
        ),
    ],
)
def test_reasoning_is_spelled_as_each_wants_it(serve, protocol, model, effort, fields):
    body = sent(serve, protocol, model=model, reasoning=effort)
    assert {name: body[name] for name in fields} == fields


@signing
@both_modes
def test_a_signature_goes_back_to_its_maker_or_the_turn_fails(serve, protocol, streaming):
    def second_turn(request):
        return "Sunny" if SIGNATURE in json.dumps(request.json) else Status(400)

    provider = serve([Reasoning("Hm"), Call("Weather", {"city": "Oslo"})], second_turn)
    client = provider.client(protocol, streaming=streaming)
    assert client.complete(after(client.complete("Hi", tools=[Weather]))).text == "Sunny"


@every_protocol
@pytest.mark.parametrize("other", PROTOCOLS)
def test_a_history_continues_elsewhere_without_its_secrets(serve, protocol, other):
    steps = [Reasoning("Private"), "Looking", Call("first", {"city": "Oslo"}), Call("second")]
    history = after(serve(steps).client(protocol).complete("Hi"))
    before = json.dumps(history)
    body = json.dumps(sent(serve, other, history))
    assert not any(secret in body for secret in (SIGNATURE, "Private", "llmretry"))
    assert all(word in body for word in ("Looking", "Oslo", "first", "second"))
    assert json.dumps(history) == before


@signing
def test_an_edited_turn_is_sent_as_edited(serve, protocol):
    provider = serve([Reasoning("Hm"), "The original"])
    client = provider.client(protocol)
    client.complete([HI, client.complete("Hi").message | {"content": "The edit"}, HI])
    body = json.dumps(provider.requests[1].json)
    assert ("The edit" in body, "The original" in body) == (True, False)


def test_a_stored_history_of_the_first_format_still_goes_back():
    history = json.loads((Path(__file__).parents[1] / "stored" / "history-1.json").read_bytes())
    for protocol, message in history.items():
        body = resolve("m", protocol, "http://127.0.0.1:1").body(Request([HI, message], {}), True)
        assert b"Hm" in body or SIGNATURE.encode() in body


def test_parallel_results_share_a_turn_in_the_order_of_the_calls(serve):
    history = after(serve([Call("a"), Call("b")]).client().complete("Hi"))
    history[2:] = reversed(history[2:])
    parts = sent(serve, "gemini", history)["contents"][2]["parts"]
    assert [part["functionResponse"]["name"] for part in parts] == ["a", "b"]
    assert len(sent(serve, "anthropic", history)["messages"][2]["content"]) == 2


def test_a_foreign_call_gets_an_id_and_a_signature_that_will_be_accepted(serve):
    call = {"id": "functions.f:0", "function": {"name": "f", "arguments": "{}"}}
    history = after(serve(sse(chunk(tool_calls=[call]), "[DONE]")).client().complete("Hi"))
    _, turn, results = sent(serve, "anthropic", history)["messages"]
    assert turn["content"][0]["id"] == results["content"][0]["tool_use_id"]
    assert turn["content"][0]["id"].isalnum()
    part = sent(serve, "gemini", history, "gemini-3-pro")["contents"][1]["parts"][0]
    assert part["thoughtSignature"] == "skip_thought_signature_validator"


@pytest.mark.parametrize(
    ("field", "key"), [("reasoning_details", "text"), ("thinking_blocks", "thinking")]
)
def test_fragments_of_signed_reasoning_go_back_joined(serve, field, key):
    fragments = [{key: "H"}, {key: "m"}, {"signature": "one"}, {"signature": "two"}]
    frames = [chunk(**{field: [{"index": 0, **f}]}, reasoning=f.get(key)) for f in fragments]
    provider = serve(sse(*frames, chunk("Hi"), "[DONE]"))
    client = provider.client()
    assert client.complete([HI, client.complete("Hi").message, HI]).reasoning == "Hm"
    assert provider.requests[1].json["messages"][1][field] == [
        {"index": 0, key: "Hm", "signature": "one"},
        {"index": 0, "signature": "two"},
    ]


@every_protocol
def test_images_and_pdfs_reach_every_protocol(serve, protocol, tmp_path):
    (tmp_path / "a.bin").write_bytes(PDF)
    body = json.dumps(
        sent(serve, protocol, user(llmretry.attach(PNG), llmretry.attach(tmp_path / "a.bin")))
    )
    assert all(
        word in body for word in ("image/png", "iVBORw0KGgo=", "application/pdf", "JVBERi0xLjQ=")
    )


@every_protocol
def test_long_parts_arrive_intact_on_each_attempt(serve, protocol):
    text, image = '"é\\\n😀' * 300_000, llmretry.attach(PNG + bytes(range(256)) * 9000)
    provider = serve(Status(500), "Hi")
    provider.client(protocol).complete(user({"type": "text", "text": text}, image))
    first, second = provider.requests
    assert (first.json, first.prompt) == (second.json, text)
    assert image["image_url"]["url"].partition(",")[2] + '"' in json.dumps(first.json)


def test_a_prompt_may_hold_the_marker_of_a_long_string(serve):
    texts = ["llmretry: a long string goes here", "long " * 300_000]
    body = sent(serve, "chat", user(*({"type": "text", "text": text} for text in texts)))
    assert [part["text"] for part in body["messages"][0]["content"]] == texts


@pytest.mark.parametrize("source", [b"plain words", "no/such/file.png"])
def test_attach_says_what_is_wrong(source):
    with pytest.raises(llmretry.ConfigError, match=r"media_type|No such file"):
        llmretry.attach(source)


@pytest.mark.parametrize(
    ("protocol", "role", "part"),
    [
        *[(protocol, "user", {"type": "hologram"}) for protocol in PROTOCOLS],
        ("anthropic", "user", {"type": "input_audio", "input_audio": {}}),
        ("anthropic", "user", llmretry.attach(b"x", "application/zip")),
        ("gemini", "user", {"type": "file", "file": {"file_id": "file-1"}}),
        ("chat", "system", llmretry.attach(PNG)),
        ("anthropic", "system", llmretry.attach(PNG)),
        ("responses", "assistant", llmretry.attach(PNG)),
    ],
)
def test_a_part_that_cannot_be_carried_is_an_error_before_sending(serve, protocol, role, part):
    provider = serve("Hi")
    with pytest.raises(llmretry.ConfigError, match="cannot carry"):
        provider.client(protocol).stream([{"role": role, "content": [part], "tool_call_id": "a"}])
    assert not provider.requests


@every_protocol
@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ([], {}, "non-empty list"),
        (HI, {}, "non-empty list"),
        (["Hi"], {}, r"messages\[0\] must be a dict"),
        ([HI, {"role": "bot", "content": "x"}], {}, r"messages\[1\] has the role"),
        ([{"role": "tool", "content": {"a": 1}}], {}, "needs a string"),
        ([{"role": "assistant", "tool_calls": [{}]}], {}, "tool call"),
        (user({"type": "image_url"}), {}, "malformed"),
        ("\ud800", {}, "JSON"),
        ("Hi", {"max_token": 1}, "Did you mean 'max_tokens'"),
        ("Hi", {"max_tokens": 0}, "above 0"),
        ("Hi", {"temperature": float("nan")}, "a number"),
        ("Hi", {"top_p": "1"}, "a number"),
        ("Hi", {"seed": 1.5}, "whole number"),
        ("Hi", {"stop": [""]}, "non-empty string"),
        ("Hi", {"stop": 1}, "non-empty string"),
        (
            user({"type": "image", "source": {}}),
            {},
            r"Write llmretry.attach\(path\), or .*image_url",
        ),
        (user({"type": "document", "source": {}}), {}, "Write .*file_data"),
        (user({"type": "input_text", "text": "Hi"}), {}, 'Write {"type": "text"'),
        (user({"type": "tool_result"}), {}, 'Write a message {"role": "tool"'),
        ([{"role": "assistant", "content": [{"type": "tool_use"}]}], {}, "Write .*tool_calls"),
        (
            [{"role": "assistant", "content": [{"type": "thinking", "signature": "a"}]}],
            {},
            "Write reply.message",
        ),
        (user({"type": "search_result"}), {}, 'Write {"type": "text".* or llmretry.attach'),
        ([{"role": "assistant", "content": [{"type": "server_tool_use"}]}], {}, "Write reply.mes"),
        ("Hi", {"reasoning": "huge"}, "reasoning effort"),
        ("Hi", {"tools": [print]}, "dict or a pydantic model"),
        ("Hi", {"tools": [Weather], "tool_choice": "weather"}, "Did you mean 'Weather'"),
        ("Hi", {"tools": [int]}, "not a JSON object"),
        ("Hi", {"extra_body": {"a": object()}}, "JSON"),
    ],
)
def test_bad_arguments_are_named(protocol, prompt, options, words, serve):
    with pytest.raises(llmretry.ConfigError, match=words):
        serve("Hi").client(protocol).complete(prompt, **options)


def test_a_reply_prints_as_its_text_and_has_a_short_repr(serve):
    reply = serve(["word " * 999, Call("f")]).client().complete("Hi")
    assert str(reply) == reply.text
    assert repr(reply).endswith(
        "...' tool_calls=['f'] model='scripted' finish_reason='tool_calls' output_tokens=2>"
    )
    assert len(repr(reply)) < 160
