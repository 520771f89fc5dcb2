"""Where Gemini's answer can be continued from, and when that would go nowhere."""

import pytest

from llmretry import Usage
from llmretry._protocols.replies.legs import MOST_IDLE_LEGS, Checkpoint, with_leg

from ..support import reader_for, sse


def frame(*parts, token=None, finish=None, tokens=None):
    """One frame of a Gemini answer. A part that is a string is text."""
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    fields = {"content": {"parts": parts}, "continuationToken": token, "finishReason": finish}
    usage = {"usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": tokens}}
    return {"candidates": [{k: v for k, v in fields.items() if v}]} | (usage if tokens else {})


def checkpoint_after(*frames, may_drop_output=False):
    reader = reader_for("gemini")
    reader.feed(sse(*frames))
    reader.finish()
    return reader.checkpoint(may_drop_output=may_drop_output)


@pytest.mark.parametrize(
    ("frames", "kept", "kept_if_output_may_be_dropped"),
    [
        ([frame("A"), frame("B", token="t", finish="CONTINUATION")], "AB", "AB"),
        ([frame("A", token="t"), frame("", finish="CONTINUATION")], "A", "A"),
        ([frame("A", token="old"), frame("B", token="t")], "AB", "AB"),
        ([frame("A", token="t"), frame("B")], None, "A"),
        ([frame("A", token="t"), frame(" ")], None, "A"),
        ([frame("A", token="t"), frame({"executableCode": {}})], None, None),
        ([frame("A", finish="CONTINUATION")], None, None),
        ([frame("A", token="t", finish="STOP")], None, None),
        ([frame("A", token="t", finish="MAX_TOKENS")], None, None),
        ([frame("A", token="t"), {"promptFeedback": {"blockReason": "OTHER"}}], None, None),
    ],
)
def test_a_checkpoint_never_repeats_output(frames, kept, kept_if_output_may_be_dropped):
    for may_drop, expected in (False, kept), (True, kept_if_output_may_be_dropped):
        found = checkpoint_after(*frames, may_drop_output=may_drop)
        assert (found and "".join(part["text"] for part in found.parts)) == expected
        assert not found or found.fields == {"continuationToken": "t"}


def test_a_call_may_span_two_legs():
    def piece(text, more, **fields):
        fragment = {"jsonPath": "$.a", "stringValue": text}
        return {"functionCall": {"partialArgs": [fragment], "willContinue": more, **fields}}

    reader = reader_for("gemini")
    reader.go_on_from(checkpoint_after(frame(piece("x", True, name="f"), token="t")))
    assert reader.progress.outputs == 0
    reader.feed(sse(frame(piece("y", False), finish="STOP")))
    assert [call.arguments for call in reader.result(None).tool_calls] == [{"a": "xy"}]


def test_legs_go_on_only_while_they_get_somewhere():
    def after(*ends):
        legs = None
        for token, is_progress in ends:
            legs = with_leg(legs, Checkpoint({"token": token}, [], is_progress), Usage(1, 2))
        return legs

    idle = [(n, False) for n in range(MOST_IDLE_LEGS)]
    assert after(*((n, True) for n in range(100))).usage == Usage(100, 200)
    assert after(*idle, ("a", True), ("b", False))
    assert not after(*idle, ("b", False))
    assert not after(("a", True), ("b", True), ("a", True))
