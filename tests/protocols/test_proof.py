"""Success needs proof: half an answer is never returned, and a good one never thrown away."""

import json
import pickle

import pytest
from pydantic_core import to_json

from llmretry import (
    BadRequest,
    BrokenToolCall,
    ContextOverflow,
    EmptyCompletion,
    ProtocolError,
    ProviderError,
    Reply,
    TruncatedStream,
)
from llmretry._protocols.failures.reports import is_filtered
from llmretry.testing import Call, Finish, Reasoning
from llmretry.testing._dialects import DIALECTS

from ..support import both_modes, chunk, every_protocol, read, reader_for, sse

TOOLS = [{"name": "f"}]
USAGE = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 2}}
LENGTH = {"chat": "length", "responses": "max_output_tokens", "anthropic": "max_tokens"}


def body(protocol, *steps, reason=None, streaming=True):
    """A response with these steps and, if given, this finish reason in the provider's own field."""
    dialect, finish = DIALECTS[protocol]("m", 0), Finish("length" if reason else "stop")
    data = dialect.begin() + b"".join(map(dialect.content, steps)) + dialect.finish(finish)
    if not streaming:
        data = json.dumps(dialect.document(finish)).encode()
    return data.replace(LENGTH.get(protocol, "MAX_TOKENS").encode(), (reason or "").encode())


def half(protocol):
    dialect = DIALECTS[protocol]("m", 0)
    return dialect.begin() + dialect.content("Half")


def outcome(protocol, *pieces, **options):
    pieces = [piece if isinstance(piece, bytes) else sse(piece) for piece in pieces]
    return read(protocol, pieces, **options)[1]


def call(arguments, name=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def calls_in(events):
    """The calls as a caller who reads only the events would assemble them."""
    calls = {}
    for event in events:
        if event.type == "tool_call_start":
            calls[event.index] = ""
        elif event.type == "tool_call_delta":
            calls[event.index] += event.arguments
    return [json.loads(calls[index]) for index in range(len(calls))]


@every_protocol
@both_modes
@pytest.mark.parametrize("reason", [None, "length", "content_filter"])
def test_reasoning_alone_is_no_answer(protocol, streaming, reason):
    error = outcome(
        protocol, body(protocol, Reasoning("Hm"), " ", reason=reason, streaming=streaming)
    )
    assert (type(error), error.transient) == (EmptyCompletion, reason is None)
    assert (error.partial.reasoning, error.partial.finish_reason) == ("Hm", reason or "stop")


@pytest.mark.parametrize(
    ("protocol", "options", "transient"),
    [
        ("chat", {"stop": ["x"]}, False),
        ("chat", {"extra_body": {"stop": "x"}}, False),
        ("gemini", {"extra_body": {"generationConfig": {"stopSequences": ["x"]}}}, False),
        ("anthropic", {"stop": ["x"]}, True),  # it would have said stop_sequence
    ],
)
def test_a_stop_sequence_would_empty_the_answer_again(protocol, options, transient):
    assert outcome(protocol, body(protocol, Reasoning("Hm")), **options).transient is transient


@every_protocol
@pytest.mark.parametrize(
    ("line", "kind", "words"),
    [
        ('error: {"code":400,"message":"No room"}', BadRequest, "No room"),
        ('data: {"detail":"Internal Server Error"}', ProviderError, "Internal Server Error"),
        ("data: [ERROR] upstream timed out", ProviderError, "upstream timed out"),
        ("Error: backend gone", ProviderError, "backend gone"),
        ('data: {"code":503,"msg":"busy"}', ProviderError, "busy"),
        ('data: {"errors":[{"message":"busy"}]}', ProviderError, "busy"),
        ("event: error", ProviderError, "no reason"),
        ("data: upstream went away", TruncatedStream, "upstream went away"),
        ('data: {"message":"Sorry"}', TruncatedStream, "Sorry"),
        ('data: {"billing_error":"no funds"}', ProviderError, "no funds"),
        ("event: upstream_error\ndata: gone", ProviderError, "gone"),
        ("event: timeout\ndata: {}", TruncatedStream, "timeout"),
        ("data: heartbeat lost", TruncatedStream, "heartbeat lost"),
        ('data: {"type":"usage_limit_reached"}', TruncatedStream, "usage_limit_reached"),
        ('data: {"reason":"timeout","usage":{"total_tokens":1}}', TruncatedStream, "timeout"),
        ('data: {"event":"stopping"}', TruncatedStream, "stopping"),
        ('data: {"error":{}}', TruncatedStream, "error"),
        ('data: {"choices":[],"message":"Sorry"}', TruncatedStream, "Sorry"),
        ('data: {"choices":[{"delta":{}}],"detail":"Sorry"}', ProviderError, "Sorry"),
        ("<html>502 Bad Gateway</html>", TruncatedStream, "Bad Gateway"),
        ('data: nt":"lost"}}]}', ProtocolError, "part of the answer is lost"),
    ],
)
def test_done_proves_nothing_after_what_cannot_be_read(protocol, line, kind, words):
    error = outcome(protocol, half(protocol), f"{line}\n\n".encode(), "[DONE]")
    assert (type(error), error.partial.text, error.partial.finish_reason) == (kind, "Half", "other")
    assert words in str(error)


@pytest.mark.parametrize(
    "line",
    [
        *(": hi", "data: ping", "data: keep-alive", "data:", "data: {}", "data: null", "id: 3"),
        *('data: {"type":"ping"}', 'data: {"cost":"0.1"}', 'data: {"choices":[],"cost":"0"}'),
        *('data: {"id":"a","usage":{"total_tokens":3}}', "event: ping\ndata: 12:00"),
        *("data: ping - 2026-01-01T12:00Z", 'data: {"type":"ping","message":"ping"}'),
        *('data: {"credits_used":3}', 'data: {"choices":[],"prompt_filter_results":[{}]}'),
        'data: {"base_resp":{"status_code":0,"status_msg":""},"usage":{"total_tokens":1}}',
    ],
)
def test_pings_and_bills_are_harmless(line):
    assert outcome("chat", chunk("Hi"), f"{line}\n\n".encode(), "[DONE]").text == "Hi"


def test_an_error_inside_a_delta():
    assert "Gone" in str(outcome("chat", chunk("Half"), chunk(error="Gone"), "[DONE]"))


def test_a_cancelled_response_is_no_answer():
    data = body("responses", "Half").rpartition(b"event: ")[0]
    error = outcome("responses", data, {"type": "response.cancelled"}, "[DONE]")
    assert (type(error), error.partial.text) == (ProviderError, "Half")


@every_protocol
def test_a_finish_reason_outweighs_an_unknown_event(protocol):
    first, _, rest = body(protocol, "One", " two").partition(b"\n\n")
    assert outcome(protocol, first + b"\n\n", {"type": "news"}, rest).text == "One two"


@pytest.mark.parametrize("protocol", ["responses", "anthropic", "gemini"])
def test_a_gateways_done_does_not_close_what_the_protocol_left_open(protocol):
    assert type(outcome(protocol, half(protocol), "[DONE]")) is TruncatedStream


@pytest.mark.parametrize("word", ["null", "None", " ", "FINISH_REASON_UNSPECIFIED", "unknown"])
def test_a_word_for_no_reason_is_no_ending(word):
    assert type(outcome("chat", chunk("H", word), chunk("i", word))) is TruncatedStream
    assert outcome("chat", chunk("H", word), chunk("i", word), "[DONE]").text == "Hi"


@every_protocol
@both_modes
@pytest.mark.parametrize(
    ("reasons", "kind", "transient", "finish_reason"),
    [
        (
            "content_filter refusal SAFETY RECITATION guardrail_intervened sensitive ERROR_TOXIC",
            *(TruncatedStream, False, "content_filter"),
        ),
        (
            "model_length model_context_window_exceeded ERROR_LIMIT",
            ContextOverflow,
            False,
            "context_window",
        ),
        (
            "error ERROR abort cancelled timeout server_error out_of_memory partial OTHER",
            *(ProviderError, True, "other"),
        ),
        ("MALFORMED_FUNCTION_CALL malformed_tool_use", BrokenToolCall, True, "other"),
        ("CONTINUATION", TruncatedStream, False, "other"),
    ],
)
def test_endings_that_are_errors_in_any_spelling(
    protocol, streaming, reasons, kind, transient, finish_reason
):
    for reason in reasons.split():
        error = outcome(protocol, body(protocol, "Half", reason=reason, streaming=streaming))
        assert (type(error), error.transient) == (kind, transient), reason
        assert (error.partial.text, error.partial.finish_reason) == ("Half", finish_reason)
        assert error.partial.usage.output_tokens == 1
        assert is_filtered(error) is (finish_reason == "content_filter")
        assert reason in str(error)


@pytest.mark.parametrize("protocol", ["chat", "anthropic", "gemini"])
@pytest.mark.parametrize(
    "reason", ["complete", "pause_turn", "server_timeout", "finished", "eos", "MAX_TOKENS"]
)
def test_endings_that_are_returned(protocol, reason):
    reply = outcome(protocol, body(protocol, "Hi", reason=reason))
    assert (reply.text, reply.output_limited) == ("Hi", reason == "MAX_TOKENS")


def test_an_incomplete_response_is_an_error_whatever_its_reason():
    assert type(outcome("responses", body("responses", "Half", reason="new"))) is ProviderError


def test_a_gateways_own_stop_does_not_hide_the_real_ending():
    error = outcome("chat", chunk("Half", "content_filter"), chunk(finish="stop"), "[DONE]")
    assert error.partial.finish_reason == "content_filter"


@pytest.mark.parametrize("reason", ["pause_turn", "server_timeout"])
def test_a_paused_turn_needs_no_text(reason):
    content = [{"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}]
    reply = outcome("anthropic", {"content": content, "stop_reason": reason})
    assert reply.message["llmretry"]["native"] == content


def test_usage_in_the_middle_is_not_the_end():
    reader = reader_for("chat")
    reader.feed(sse(chunk("One"), USAGE))
    assert not reader.progress.is_whole()
    reader.feed(sse(chunk(" two"), "[DONE]"))
    assert reader.result(None).text == "One two"


def test_a_doubled_data_prefix_loses_no_word():
    doubled = b"data: " + sse(chunk(" two"))
    assert outcome("chat", chunk("One"), doubled, chunk(" three", "stop")).text == "One two three"


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1", "1", "0"], "110"),
        (["a", "ab", "c", "c"], "aabcc"),
        (["H", "He", "Hel", "Hel"], "Hel"),
        (["Hello", "Hello there"], "Hello there"),
        (["Hello", "Hello"], "Hello"),
        (["1", "10"], ProtocolError),
        (["1", "10", "100"], ProtocolError),
        (["1", "10", "100", "."], "110100."),
        (["1", "1"], ProtocolError),
        (["Hello", "Hello there", "What"], ProtocolError),
    ],
)
def test_text_under_message_is_right_or_an_error(texts, expected):
    frames = [{"choices": [{"message": {"content": text}}]} for text in texts]
    events, result = read("chat", [sse(*frames, "[DONE]")])
    assert (result.text if type(result) is Reply else type(result)) == expected
    assert type(result) is not Reply or "".join(event.text for event in events) == expected


@every_protocol
@pytest.mark.parametrize(
    "pieces",
    [
        ["The", "The sky", "The sky is"],
        ["天空", "天空是蓝色的", "天空是蓝色的。因为空气散射的蓝光比红光更多一些。"],
        ["\n", "The", "The sky", "The sky is"],
        ["Caf\ufffd", "Café au lait is", "Café au lait is hot", "Café au lait is hot milk"],
        ["<think>a", "<think>a b", "<think>a b</think>Hi", "<think>a b</think>Hi there"],
        ["The ", "sky ", "is blue.", "The sky is blue."],
    ],
)
def test_deltas_that_hold_all_the_text_so_far_are_an_error(protocol, pieces):
    assert type(outcome(protocol, body(protocol, *pieces))) is ProtocolError


@every_protocol
@pytest.mark.parametrize(
    "pieces",
    [
        *(["1", "10"], ["=", "==", "===="], ["-----", "--------"], ["ha", "ha ha"]),
        *(["a", "ab", "abc", "!"], ["x", "1", "10", "100"], ["Again and again. "] * 4),
    ],
)
def test_text_that_only_looks_repeated_is_returned(protocol, pieces):
    assert outcome(protocol, body(protocol, *pieces)).text == "".join(pieces)


@pytest.mark.parametrize("copies", [0, 2], ids=["lost", "doubled"])
def test_a_wrong_responses_delta_is_made_good_unless_it_was_shown(copies):
    events = body("responses", "One", " two", " three").split(b"\n\n")
    data = b"".join((e + b"\n\n") * (copies if b'"delta": " two"' in e else 1) for e in events)
    assert outcome("responses", data, collect_events=False).text == "One two three"
    assert type(outcome("responses", data)) is TruncatedStream


@every_protocol
def test_a_body_cut_inside_its_first_frame_is_retried(protocol):
    for data in body(protocol, "Hi").partition(b"}\n")[0], body(protocol, "Hi", streaming=False):
        for length in range(1, len(data)):
            error = outcome(protocol, data[:length])
            assert error.transient, data[:length]
            assert type(error) is TruncatedStream or data[:length].endswith(b"\n")


@pytest.mark.parametrize(
    ("protocol", "reason"), [("chat", "tool_calls"), ("anthropic", "tool_use")]
)
@both_modes
def test_a_finish_reason_that_promises_a_call(protocol, reason, streaming):
    error = outcome(protocol, body(protocol, "I will", reason=reason, streaming=streaming))
    assert (type(error), error.transient, error.partial.text) == (BrokenToolCall, True, "I will")


@every_protocol
@pytest.mark.parametrize(
    ("choice", "kind"),
    [
        *((choice, BrokenToolCall) for choice in ("required", "f", {"type": "any"})),
        *((choice, Reply) for choice in ("auto", "none", None, {"type": "auto"})),
        ({"type": "allowed_tools", "mode": "auto"}, Reply),
    ],
)
def test_a_tool_choice_that_demands_a_call(protocol, choice, kind):
    assert type(outcome(protocol, body(protocol, "No"), tools=TOOLS, tool_choice=choice)) is kind


def test_a_provider_run_tool_meets_a_demand_for_any_tool():
    output = [{"type": "web_search_call"}, {"type": "message", "content": "Found"}]
    assert outcome("responses", {"output": output}, tool_choice="required").text == "Found"


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        ([('{"a":1}', "f", "x", 0), ('{"a": ', "f", "x", 1), ("1}", None, None, 1)], [{"a": 1}]),
        ([('{"a":1}', "f", "x", 0), ('{"a":1}', "f", "y", 1)], [{"a": 1}] * 2),
        ([('{"a":1}', "f", None, 0), ('{"a":1}', "f", None, 1)], [{"a": 1}] * 2),
        ([('{"a":1}', "f", "x", 0), ('{"a":2}', "f", "x", 1)], [{"a": 1}, {"a": 2}]),
        ([("{}", "f", "x", 0), ("{}", "f", "x", 1), ('{"b":1}', "g", "y", 2)], [{}, {"b": 1}]),
        ([("{}", "f", "x", 0), ('{"a"', None, None, 0), (":1}", None, None, 0)], [{"a": 1}]),
        ([("{}", "f", "x", 0), ('{"a"', "f", "x", 1), (":1}", None, None, 1)], [{"a": 1}]),
        ([("", "f", "x", 0), ('{"a":1}', "f", "x", 1)], [{"a": 1}]),
        (
            [("", "f", "x", 0), ("", "f", "x", 1), ("{}", None, None, 0), ('{"a":1}', "", "", 1)],
            [{}, {"a": 1}],
        ),
        ([("{}", "f", None, 0), ('{"a":1}', "f", None, 0)], [{"a": 1}]),
        ([('{"a":1}', "f", "x", 0), ("{}", None, None, 0)], [{"a": 1}]),
        ([('{"a"', "f", "x", 0), (":1}", None, None, 0), ('{"a": 1}', "f", "x", 0)], [{"a": 1}]),
        ([('{"a":', "f", "x", 0), ("{}", None, None, 0), ("}", None, None, 0)], [{"a": {}}]),
        ([('{"a":"\\"}', "f", "x", 0), ('{"}', None, None, 0)], [{"a": '"}{'}]),
    ],
)
def test_calls_that_have_only_one_reading(deltas, expected):
    frames = [call(arguments, name, id=id, index=index) for arguments, name, id, index in deltas]
    events, reply = read("chat", [sse(*frames, chunk(finish="tool_calls"))])
    assert [c.arguments for c in reply.tool_calls] == calls_in(events) == expected


@pytest.mark.parametrize("rest", ["weather", "get_weather"])
def test_a_name_that_comes_in_pieces_is_one_call(rest):
    frames = call("", "get_", id="x", index=0), call("", rest, index=0), call("{}", index=0)
    assert [c.name for c in outcome("chat", *frames, "[DONE]").tool_calls] == ["get_weather"]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([json.dumps('{"a":1}')], {"a": 1}),
        (['{"a', '{"a":', '{"a":1}'], {"a": 1}),
        (['{}{"a":1}'], {"a": 1}),
        (['{"a":1}', '{"a":2}'], None),
        (['{"a":1}', '{"a"'], None),
        (["{}", '{"a"'], None),
    ],
)
def test_arguments_are_read_only_if_they_are_unambiguous(pieces, expected):
    result = outcome("chat", call("", "f", id="x"), *map(call, pieces), "[DONE]")
    assert (None if type(result) is BrokenToolCall else result.tool_calls[0].arguments) == expected


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
@both_modes
def test_a_repeated_call_is_run_and_sent_back_once(protocol, streaming):
    steps = Reasoning("Hm"), Call("f", {"a": 1}), Call("f", {"a": 1})
    data = body(protocol, *steps, streaming=streaming).replace(b"call_0_2", b"call_0_1")
    events, reply = read(protocol, [data])
    assert [c.arguments for c in reply.tool_calls] == calls_in(events) == [{"a": 1}]
    assert json.dumps(reply.message["llmretry"]).count('"f"') == (protocol != "chat")


def test_calls_before_a_fallback_are_dropped():
    def use(id):
        return {"type": "tool_use", "id": id, "name": "f", "input": {"by": id}}

    text, fallback = {"type": "text", "text": "Hi"}, {"type": "fallback", "to": {"model": "second"}}
    blocks = [{"type": "thinking", "thinking": "Hm"}, text, use("a"), fallback, use("b")]
    frames = [
        {"type": "content_block_start", "index": n, "content_block": b}
        for n, b in enumerate(blocks)
    ]
    stream = sse(*frames, {"type": "message_delta", "delta": {"stop_reason": "tool_use"}})
    for data in stream, sse({"content": blocks, "stop_reason": "tool_use"}):
        events, reply = read("anthropic", [data])
        assert [c.arguments for c in reply.tool_calls] == calls_in(events) == [{"by": "b"}]
        assert reply.message["llmretry"]["native"] == [text, fallback, use("b")]
        assert reply.served_model == "second"


@pytest.mark.parametrize(
    "kind",
    ["custom_tool_call", "shell_call", "computer_call", "mcp_approval_request", "brand_new_call"],
)
def test_an_item_for_the_caller_is_never_lost(kind):
    output = [{"type": "message", "content": "Hi"}, {"type": kind, "call_id": "c"}]
    error = outcome("responses", {"output": output})
    assert (error.transient, error.partial.text, kind in str(error)) == (False, "Hi", True)


def test_an_item_that_the_provider_ran_is_no_obstacle():
    run = [{"type": kind, "call_id": "c"} for kind in ("shell_call", "shell_call_output")]
    assert (
        outcome("responses", {"output": [*run, {"type": "message", "content": "Hi"}]}).text == "Hi"
    )


def test_a_custom_call_on_chat_is_never_lost():
    custom = {"id": "c", "type": "custom", "custom": {"name": "sql", "input": "SELECT"}}
    error = outcome("chat", chunk("Hi", "tool_calls", tool_calls=[custom]))
    assert (error.transient, "'sql'" in str(error)) == (False, True)


@pytest.mark.parametrize(
    ("content", "reasoning", "text"),
    [
        ("\n<think>a < b</think>\n\nSo <think>.", "a < b", "So <think>."),
        ("<think></think>Hi", "", "Hi"),
        ("<thinking>Hi", "", "<thinking>Hi"),
        (" <th", "", " <th"),
        ("Say <think>x</think>", "", "Say <think>x</think>"),
    ],
)
def test_a_leading_think_tag_is_reasoning_wherever_it_is_split(content, reasoning, text):
    splits = [[content[:at], content[at:]] for at in range(len(content))]
    bodies = [body("chat", *pieces) for pieces in (*splits, content)]
    for data in (*bodies, body("chat", content, streaming=False)):
        events, reply = read("chat", [data])
        assert (reply.reasoning, reply.text) == (reasoning, text)
        assert "".join(event.text for event in events if event.type == "text_delta") == text
        assert (
            reply.message.get("llmretry", {"native": reply.message})["native"]["content"] == content
        )


def test_think_tags_go_back_as_they_came(serve):
    provider = serve("<think>Hm</think>\nHi")
    client = provider.client()
    client.complete([client.complete("Hi").message, {"role": "user", "content": "More"}])
    assert provider.requests[1].json["messages"][0]["content"] == "<think>Hm</think>\nHi"


def test_a_think_tag_that_never_closes_is_no_answer():
    error = outcome("chat", chunk("<think>Hm </th", "length"))
    assert (type(error), error.partial.reasoning) == (EmptyCompletion, "Hm </th")


@every_protocol
@both_modes
@pytest.mark.parametrize("value", ["NaN", "1e999", "-Infinity", '"\\ud83d"', "[" * 600 + "]" * 600])
def test_arguments_can_be_carried_by_every_later_step(protocol, streaming, value):
    steps = Reasoning("Hm"), Call("f", f'{{"a": {value}}}')
    result = outcome(protocol, body(protocol, *steps, streaming=streaming))
    assert type(result) is BrokenToolCall or "d83d" in value
    carried = getattr(result, "partial", result)
    assert json.loads(to_json(carried.to_dict())) == json.loads(
        json.dumps(carried.to_dict(), allow_nan=False)
    )
    assert pickle.loads(pickle.dumps(carried)) == carried


@pytest.mark.parametrize(
    ("messages", "answer"),
    [
        ([("commentary", "Looking."), ("final_answer", "{}")], "{}"),
        ([(None, "{}"), ("commentary", "Done.")], "{}"),
        ([(None, "[1]"), (None, "[2]")], "[2]"),
        ([(None, "[1,"), (None, "2]")], "[1,2]"),
    ],
)
def test_the_answer_among_several_messages(messages, answer):
    output = [{"type": "message", "phase": phase, "content": text} for phase, text in messages]
    reader = reader_for("responses")
    reader.feed(sse({"output": output}))
    assert reader.answer() == answer


@every_protocol
@both_modes
def test_a_reply_names_the_served_model_and_keeps_the_raw_usage(protocol, streaming):
    data = body(protocol, "Hi", streaming=streaming).replace(b'"m"', b'"m-2026"')
    reply = outcome(protocol, data)
    assert (reply.model, reply.served_model) == ("m", "m-2026")
    assert reply.usage.output_tokens in reply.usage.raw.values()


@pytest.mark.parametrize(
    ("protocol", "usage", "count"),
    [
        ("chat", {"reasoning_tokens": 7}, "reasoning_tokens"),
        ("chat", {"num_cached_tokens": 7}, "cached_tokens"),
        ("chat", {"prompt_tokens_details": {"cache_write_tokens": 7}}, "cache_write_tokens"),
        ("responses", {"input_tokens_details": {"cache_write_tokens": 7}}, "cache_write_tokens"),
        ("anthropic", {"cache_creation_input_tokens": 7}, "cache_write_tokens"),
    ],
)
def test_usage_beside_an_error_is_kept(protocol, usage, count):
    error = outcome(protocol, {"error": {"message": "No"}, "usage": usage | {"cost": float("nan")}})
    assert error.partial.usage.counts()[count] == 7
    assert error.partial.usage.raw == usage | {"cost": None}


@pytest.mark.parametrize(
    ("protocol", "answer"),
    [
        ("anthropic", {"content": [{"type": "hologram"}], "stop_reason": "end_turn"}),
        (
            "gemini",
            {"candidates": [{"content": {"parts": [{"fileData": {}}]}, "finishReason": "STOP"}]},
        ),
    ],
)
def test_an_answer_of_what_a_reply_cannot_hold_is_not_bought_again(protocol, answer):
    _, error = read(protocol, [json.dumps(answer).encode()])
    assert (type(error), error.transient) == (EmptyCompletion, False)
