"""One lenient parser, whose frames do not depend on how the bytes are split."""

import json
from itertools import pairwise

import pytest
import sseclient
from hypothesis import given
from hypothesis import strategies as st

import llmretry
from llmretry._protocols.framing.joiner import Mark
from llmretry._protocols.framing.text import TextFramer
from llmretry.testing import Call, Finish, Reasoning, Stall
from llmretry.testing._dialects import DIALECTS

from ..support import PROTOCOLS, chunk, decode, sse

A, B = {"a": "x\u2028y\u0085}"}, {"b": [{"c": '"{'}]}
a, b = (json.dumps(frame, ensure_ascii=False) for frame in (A, B))
pretty = json.dumps(B, indent=2)

values = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
objects = st.dictionaries(st.text(), values, max_size=3)


def splits(draw, body):
    cuts = draw(st.sets(st.integers(0, len(body)), max_size=25))
    return [body[start:end] for start, end in pairwise(sorted({0, *cuts, len(body)}))]


def frames_of(pieces):
    framer, frames = TextFramer(), []
    for piece in pieces:
        frames += framer.feed(piece)
        if frames and isinstance(frames[-1], llmretry.ProtocolError):
            frames[-1] = "fault"
            break
    else:
        frames += framer.finish()
    return [f.name.lower() if type(f) is Mark else f for f in frames if f is not Mark.PLAIN]


@pytest.mark.parametrize(
    ("body", "frames"),
    [
        (f"data: {a}\n\ndata: {b}\n\ndata: [DONE]\n\n", [A, B, "done"]),
        (f"data:{a}\r\ndata:  {b}\r\ndata:[DONE]", [A, B, "done"]),
        (f"data: {a}\r\rdata: {b}", [A, B]),
        (f"\ufeffevent: x\n\nid: 1\nretry: 5\n: hi\ndata\ndata:\ndata: ping\ndata: {a}\n", [A]),
        ("".join(f"data: {line}\r\n" for line in pretty.split("\n")) + f"data: {a}\n", [B, A]),
        (f"data: {pretty}\n\n", [B]),
        (f"data: {a}{b}\n", [A, B]),
        (f"\n \n{pretty}", [B]),
        (f"\ufeff{a}", [A]),
        (f"[{pretty}\n,\r\n{a}]", [B, A]),
        (f"data: {a}\n\n{pretty}\n", [A, B]),
        (f"event: error\ndata: {a}\n\ndata: {b}\n", [{"error": A}, B]),
        ("event:error\ndata: no luck\n\n", [{"error": {"message": "no luck"}}]),
        (f'data: {a}\n\ndata: {{"b": 1\n\ndata: {b}\n\n', [A, "fault"]),
        (f'data: {{"b": "cut\ndata: {b}\n', ["fault"]),
        ('data: {"b": \ndata: [DONE]\n', ["fault"]),
        ("data: {b}\n", ["fault"]),
        (f'data: {a}\n\ndata: {{"b": "cut', [A, "cut"]),
        (pretty[:-2], ["cut"]),
        ("dat", ["dat", "cut"]),
        ("data: ", ["cut"]),
        ("event: message_st", ["cut"]),
        ("[", ["cut"]),
        (f"data: {a}\n\ndata: [DO", [A, "[DO", "cut"]),
        (f"data: data: {a}\n\ndata: event: x\n\ndata: data: [DONE]\n\n", [A, "done"]),
        ("".join(f"data: {line}\n\n" for line in pretty.split("\n")), [B]),
        (f": wait\n\n: wait\r\n{pretty}", [B]),
        (f"{a}\n{b}\ndata: [DONE]", [A, B, "done"]),
        (f"data: {a}\n\nerror: {pretty}\n\n", [A, {"error": B}]),
        (f"data: {a}\n\ndata: what\nnow: this\n", [A, "what", "now: this"]),
        (f"event: ping\ndata: 2026-01-01 12:00\n\ndata: {a}\n: {{x}}\nid: [1]\n", [A]),
        ("event: error\n\n", [{"error": {"message": "no reason given"}}]),
    ],
)
def test_forms_of_a_body(body, frames):
    body = body.encode()
    assert frames_of([body]) == frames
    assert frames_of(body[at : at + 1] for at in range(len(body))) == frames


@pytest.mark.parametrize(
    "body", [f"data: {a}", f"data: {a}\n", f"data: {a}\r", a, f"[{json.dumps(A, indent=1)}"]
)
@pytest.mark.parametrize("size", [1, 999])
def test_a_frame_comes_out_with_its_last_byte(body, size):
    framer, body = TextFramer(), body.encode()
    reads = [framer.feed(body[at : at + size]) for at in range(0, len(body), size)]
    assert [frame for frames in reads for frame in frames if frame is not Mark.PLAIN] == [A]


def test_bytes_that_are_not_utf_8_are_never_replaced():
    assert frames_of([b'data: {"a": "caf\xe9"}\n\n']) == ["fault"]


def test_sseclient_frames_a_stream(monkeypatch):
    monkeypatch.setattr(sseclient.SSEClient, "events", lambda self: iter(()))
    assert frames_of([sse(A, B)]) == []


@given(st.lists(objects), st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), st.data())
def test_strict_sse_reads_as_a_strict_parser_reads_it(frames, end, indent, data):
    texts = (json.dumps(frame, ensure_ascii=False, indent=indent or None) for frame in frames)
    events = ("".join(f"data: {line}{end}" for line in text.split("\n")) for text in texts)
    body = "".join(f": hi{end}event: e{end}{event}{end}" for event in events).encode()
    expected = [json.loads(event.data) for event in sseclient.SSEClient([body]).events()]
    assert frames_of(splits(data.draw, body)) == expected == frames


@given(
    st.sampled_from(PROTOCOLS),
    st.lists(st.text() | st.builds(Reasoning, st.text()) | st.builds(Call, st.just("f"), objects)),
    st.data(),
)
def test_events_do_not_depend_on_the_split(protocol, steps, data):
    dialect = DIALECTS[protocol]("m", 0)
    body = dialect.begin() + b"".join(map(dialect.content, steps)) + dialect.finish(Finish())
    events, outcome = decode(protocol, [body])
    assert decode(protocol, splits(data.draw, body)) == (events, outcome)
    if outcome is not llmretry.EmptyCompletion:
        text = "".join(step for step in steps if isinstance(step, str))
        assert outcome.text == text == "".join(e.text for e in events if e.type == "text_delta")
        arguments = [step.arguments for step in steps if isinstance(step, Call)]
        assert [call.arguments for call in outcome.tool_calls] == arguments


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("form", ["data: {0}{1}{1}data: {0}{1}", "data:{0}{1}{0}", "[{0},{1}{0}]"])
@pytest.mark.parametrize("size", [1, 1000, 4099])
def test_long_lines_read_as_short_ones_do(form, end, size):
    frame = {"a": "x" * 9000}
    body = form.format(json.dumps(frame), end).encode()
    assert frames_of(body[at : at + size] for at in range(0, len(body), size)) == [frame, frame]


def test_weak_sse_is_read_without_delay_or_a_second_request(serve):
    provider = serve([sse(chunk("Hi")).rstrip() + b"\n", Stall()])
    with provider.client().stream("Hi") as stream:
        assert next(stream.text()) == "Hi"
    assert len(provider.requests) == 1


def test_a_plain_answer_to_a_stream_request_ends_at_once(serve):
    document = json.dumps({"choices": [{"message": {"content": "Hi"}}]}).encode()
    assert serve([document, Stall()]).client(max_retries=0).complete("Hi").text == "Hi"


def test_line_separators_in_text_arrive_intact(serve):
    assert serve("é\u2028a\u0085b").client().complete("Hi").text == "é\u2028a\u0085b"


@pytest.mark.parametrize("lines", [1, 40_000], ids=["one line", "many lines"])
def test_an_event_over_the_limit_is_refused_before_its_end(lines):
    line = b'data: "' + b"x" * ((33 << 20) // lines) + b'",\n'
    body, framer = b"data: {\n" + line * lines, TextFramer()
    for start in range(0, len(body), 65536):
        if frames := framer.feed(body[start : start + 65536]):
            break
    assert "32 MiB" in str(frames[-1])
    assert start < 33 << 20
