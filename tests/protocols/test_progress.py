"""A reply's progress and an attempt's deadlines, as pure state."""

from math import inf

import pytest

import llmretry
from llmretry._attempt.deadlines import CLOSING_TIME, DRAINING_TIME, Deadlines, DeadlineState
from llmretry._base.policy import Policy
from llmretry._protocols.replies.progress import ReplyProgress, Stage, Stop
from llmretry.testing import Call, Reasoning
from llmretry.testing._dialects import DIALECTS

from ..support import chunk, every_protocol, reader_for, sse

STEPS = {
    "text": lambda progress: progress.payload(),
    "call": lambda progress: progress.payload("search"),
    "audio": lambda progress: progress.other_output(),
    "blank": lambda progress: progress.blank(),
    "ping": lambda progress: None,
    "work": lambda progress: progress.begin_work(),
    "rest": lambda progress: progress.end_work(),
    "usage": lambda progress: progress.usage(with_output=False),
    "text+usage": lambda progress: (progress.payload(), progress.usage(with_output=True)),
    "finish": lambda progress: progress.finish(),
    "reopen": lambda progress: progress.reopen(),
    "junk": lambda progress: progress.cannot_read("junk"),
    "end": lambda progress: progress.end(),
}
ANY = set(Stop)


def after(steps):
    progress = ReplyProgress()
    for step in steps.split():
        STEPS[step](progress)
    return progress


@pytest.mark.parametrize(
    ("steps", "stage", "whole_after"),
    [
        ("", Stage.OPEN, set()),
        ("text", Stage.OPEN, set()),
        ("text end", Stage.ENDED, ANY),
        ("text finish", Stage.FINISHED, ANY),
        ("text finish usage blank junk", Stage.FINISHED, ANY),
        ("text usage", Stage.COUNTED, {Stop.CLOSE, Stop.BREAK}),
        ("text text+usage", Stage.HINTED, {Stop.CLOSE}),
        ("text usage text", Stage.OPEN, set()),
        ("text+usage text+usage", Stage.OPEN, set()),
        ("usage text usage", Stage.OPEN, set()),
        ("text finish text", Stage.HINTED, {Stop.CLOSE}),
        ("text finish text finish", Stage.HINTED, {Stop.CLOSE}),
        ("text finish work", Stage.HINTED, {Stop.CLOSE}),
        ("text finish reopen work", Stage.OPEN, set()),
        ("text finish reopen text finish", Stage.FINISHED, ANY),
        ("text junk end", Stage.ENDED, set()),
        ("text junk usage", Stage.COUNTED, set()),
        ("text junk finish end", Stage.ENDED, ANY),
        ("text end text reopen", Stage.ENDED, ANY),
    ],
)
def test_when_a_reply_is_whole(steps, stage, whole_after):
    for stop in Stop:
        progress = after(steps)
        if stop is not Stop.SILENCE:
            progress.stop(Stop.CLOSE if stop is Stop.BREAK else stop)
        assert progress.stage is stage
        assert progress.is_whole(broken=stop is Stop.BREAK) is (stop in whole_after)


def observed(steps, *, streaming=True, total_due=inf, heartbeats=True, **policy):
    """The deadlines after one step a second, from second 1."""
    policy = Policy(**{"start_timeout": 10, "idle_timeout": 20, "thinking_timeout": 100} | policy)
    progress, deadlines = ReplyProgress(), Deadlines(policy, 0, total_due, streaming=streaming)
    if not heartbeats:
        progress.expect_no_heartbeats()
    for now, step in enumerate(steps.split(), 1):
        due = deadlines.due
        STEPS[step](progress)
        assert deadlines.observe(progress, now) or deadlines.due >= due
    return deadlines, progress


@pytest.mark.parametrize(
    ("steps", "state", "due"),
    [
        ("ping blank junk", "START", 10),
        ("text", "FLOWING", 21),
        ("text call audio", "FLOWING", 23),
        ("text ping blank junk", "FLOWING", 21),
        ("text usage", "FLOWING", 21),
        ("work ping", "WORKING", 22),
        ("work blank blank", "WORKING", 21),
        ("work text ping", "WORKING", 23),
        ("work rest ping ping", "RESTING", 22),
        ("work rest text ping", "FLOWING", 23),
        ("text work ping", "WORKING", 23),
        ("text finish usage blank finish", "CLOSING", 2 + CLOSING_TIME),
        ("text finish text", "FLOWING", 23),
        ("text finish text finish", "FLOWING", 23),
        ("text finish work ping", "WORKING", 24),
        ("text end", "DRAINING", 2 + DRAINING_TIME),
    ],
)
def test_the_deadline_after_each_step(steps, state, due):
    deadlines, _ = observed(steps)
    assert (deadlines.state, deadlines.due) == (DeadlineState[state], due)
    assert deadlines.satisfied is (state in ("CLOSING", "DRAINING"))
    assert deadlines.has_started is (state != "START")


def test_heartbeats_keep_work_alive_only_up_to_thinking_timeout():
    deadlines, progress = observed("work" + " ping" * 95)
    phase, error = deadlines.expiry(progress, heard=True)
    assert (deadlines.due, phase, error.transient) == (101, "thinking", False)


@pytest.mark.parametrize(
    ("steps", "thinking", "due"), [("work", 100, 101), ("work", None, 21), ("work rest", 100, 22)]
)
def test_work_needs_no_heartbeats_from_a_provider_that_sends_none(steps, thinking, due):
    assert observed(steps, heartbeats=False, thinking_timeout=thinking)[0].due == due


@pytest.mark.parametrize(
    ("steps", "wait"),
    [
        ("ping", ("start", 9, 10)),
        ("text ping", ("idle", 8, 20)),
        ("work ping ping", ("thinking", 8, 100)),
        ("text work ping rest work ping", ("thinking", 7, 100)),
        ("work ping text ping", ("thinking", 6, 100)),
        ("work ping rest ping", ("idle", 6, 20)),
    ],
)
def test_what_a_wait_is_said_to_be_for(steps, wait):
    assert observed(steps)[0].waiting(9) == llmretry.Waiting(*wait)


def test_a_plain_request_has_one_deadline():
    deadlines, _ = observed("work text finish", streaming=False)
    assert (deadlines.due, deadlines.has_started, deadlines.satisfied) == (180, False, True)
    assert deadlines.first_payload == 2


def test_total_timeout_caps_every_state():
    deadlines, progress = observed("text", total_due=5, total_timeout=5)
    assert deadlines.due == 5
    assert type(deadlines.expiry(progress, heard=True)[1]) is llmretry.TotalTimeout


@pytest.mark.parametrize(
    ("steps", "words"),
    [("call blank", "inside the tool call 'search'"), ("call text", "20 s. If"), ("junk", "junk")],
)
def test_a_timeout_says_where_the_answer_stopped(steps, words):
    deadlines, progress = observed(steps)
    assert words in str(deadlines.expiry(progress, heard=True)[1])


@every_protocol
@pytest.mark.parametrize("kind", [str, Reasoning])
def test_whitespace_is_delivered_but_is_no_progress(protocol, kind):
    reader, dialect = reader_for(protocol), DIALECTS[protocol]("m", 0)
    deadlines = Deadlines(Policy(), 0, inf, streaming=True)
    for now, piece in enumerate(["x", " ", "\n", "\u3000"]):
        reader.feed(dialect.content(kind(piece)))
        deadlines.observe(reader.progress, now)
    assert "".join(event.text for event in reader.take()) == "x \n\u3000"
    assert deadlines.due == 300


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
def test_whitespace_in_arguments_is_no_progress(protocol):
    reader = reader_for(protocol)
    reader.feed(DIALECTS[protocol]("m", 0).content(Call("f", "{")))
    outputs = reader.progress.outputs
    frames = {
        "chat": chunk(tool_calls=[{"index": 0, "function": {"arguments": " "}}]),
        "responses": {"type": "response.function_call_arguments.delta", "delta": " "},
        "anthropic": {"type": "content_block_delta", "index": 0, "delta": {"partial_json": " "}},
    }
    reader.feed(sse(frames[protocol]))
    assert reader.take()[-1] == llmretry.ToolCallDelta(0, " ")
    assert (reader.progress.outputs, reader.progress.open_call) == (outputs, "f")


@pytest.mark.parametrize("body_ends", [False, True])
def test_half_a_frame_after_a_finish_reason_changes_nothing(body_ends):
    reader = reader_for("chat")
    reader.feed(sse(chunk("Hi", "stop")) + b'data: {"usage": {"prom')
    if body_ends:
        reader.finish()
    assert reader.result(None) == reader.result(None) == reader.partial()
    assert reader.result(None).text == "Hi"


def test_a_response_can_end_properly_with_content_that_a_reply_cannot_hold():
    reader = reader_for("chat")
    reader.feed(sse(chunk(audio={"data": "AA"}), chunk(refusal="No", finish="content_filter")))
    reader.check_ended(None)
    assert (reader.progress.outputs, reader.progress.has_payload) == (2, False)
    with pytest.raises(llmretry.EmptyCompletion):
        reader.result(None)
