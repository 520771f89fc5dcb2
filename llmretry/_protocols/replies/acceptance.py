"""Whether a response that ended properly can be returned as a `Reply`. Nothing here has state."""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from ..._base.errors import (
    BadRequest,
    BrokenToolCall,
    ContextOverflow,
    EmptyCompletion,
    InvalidOutput,
    LLMError,
    ProviderError,
    TruncatedStream,
)
from ..._base.reply import FinishReason, Json
from ..values import excerpt
from .builder import ReplyBuilder
from .calls import PendingCall, distinct
from .decoder import Decoder
from .endings import NORMAL, Ending
from .expected import Expected
from .repeats import check_for_repeats

_FINISH_REASONS: dict[Ending | None, FinishReason] = {
    Ending.STOP: "stop",
    Ending.CALLS: "stop",
    Ending.LENGTH: "length",
    Ending.WINDOW: "context_window",
    Ending.FILTER: "content_filter",
}
# The endings that the same request would meet again, and what to do about each.
_LIMITS: dict[Ending | None, str] = {
    Ending.LENGTH: "The token limit was reached: raise max_tokens.",
    Ending.WINDOW: "The context window is full: shorten the prompt.",
    Ending.FILTER: "A filter or a refusal stopped it: change the prompt.",
}
# The endings that are errors whatever came before them: the error, whether a resend may help, and
# what to do.
_FAILURES: dict[Ending | None, tuple[type[LLMError], bool, str]] = {
    Ending.WINDOW: (ContextOverflow, False, _LIMITS[Ending.WINDOW]),
    Ending.FILTER: (TruncatedStream, False, _LIMITS[Ending.FILTER]),
    Ending.BAD_CALL: (BrokenToolCall, True, "Try again, or check the tools that you offer."),
    Ending.BAD_ANSWER: (ProviderError, True, "Try again."),
    Ending.BAD_SCHEMA: (InvalidOutput, False, "Simplify the schema."),
    Ending.BAD_HISTORY: (BadRequest, False, "Append each reply.message unchanged."),
    Ending.CONTINUE: (TruncatedStream, False, "It cannot be continued. Ask for less at a time."),
    Ending.UNFINISHED: (TruncatedStream, False, "Ask for less at a time."),
    Ending.FAILURE: (ProviderError, True, "Try again later."),
}
# These endings explain an empty answer or a broken call, so they are reported in its place.
_DECISIVE = (
    Ending.BAD_SCHEMA,
    Ending.BAD_HISTORY,
    Ending.CONTINUE,
    Ending.UNFINISHED,
    Ending.FAILURE,
)


def accepted_calls(decoder: Decoder) -> dict[PendingCall, Json]:
    """The reply's tool calls with their arguments, or raise why it is not an answer."""
    builder = decoder.builder
    ending, limit = _ending(builder), _limit(builder, decoder.request)
    if ending in _DECISIVE:
        raise _failure(builder)
    if fault := decoder.call_fault():
        fault.transient &= not limit
        raise fault
    is_paused = ending is Ending.PAUSE and (builder.progress.works or builder.progress.has_payload)
    if not (builder.calls or is_paused or any(map(str.strip, builder.texts))):
        raise _empty(builder, limit or _silence_after_a_tool(builder, decoder.request))
    if ending is Ending.BAD_CALL:  # the provider says why, so the arguments are not to blame
        raise _failure(builder)
    calls = {}
    for call, arguments in whole_calls(decoder, ended_normally=ending is None or ending in NORMAL):
        if arguments is None:
            raise BrokenToolCall(
                f"The arguments for {call.name!r} are cut off or are not a valid JSON object. "
                f"{limit or 'Try again, or simplify the tool.'}",
                transient=not limit,
            )
        calls[call] = arguments
    if ending in _FAILURES:
        raise _failure(builder)
    if not (calls or is_paused) and (why := _why_a_call_is_due(builder, decoder.request)):
        advice = limit or "Try again, or use a model that supports tools."
        raise BrokenToolCall(f"No tool call came, though {why}. {advice}", transient=not limit)
    for block in builder.blocks():
        check_for_repeats(block)
    return calls


def whole_calls(
    decoder: Decoder, *, ended_normally: bool
) -> Iterator[tuple[PendingCall, Json | None]]:
    """Each distinct call, with its arguments if they are whole."""
    for call in distinct(decoder.builder.calls):
        arguments = call.arguments(absent_is_empty=ended_normally)
        # Arguments that come as an object are valid JSON even if cut off, but lack some keys.
        required = () if ended_normally else decoder.request.required_arguments(call.name)
        if arguments is not None and any(key not in arguments for key in required):
            arguments = None
        yield call, None if decoder.builder.ending is Ending.BAD_SCHEMA else arguments


def finish_reason(builder: ReplyBuilder, *, has_calls: bool) -> FinishReason:
    ending = _ending(builder)
    if ending is None and builder.progress.is_whole():
        ending = Ending.STOP
    return "tool_calls" if has_calls and ending in NORMAL else _FINISH_REASONS.get(ending, "other")


def _ending(builder: ReplyBuilder) -> Ending | None:
    return Ending.FILTER if any(map(str.strip, builder.refusal)) else builder.ending


def _limit(builder: ReplyBuilder, request: Expected) -> str | None:
    """The advice for an ending that the same request would meet again, or None for any other."""
    raw, extra = (builder.raw_finish_reason or "").lower(), request.extra_body
    # Chat and Gemini say "stop" both for a stop sequence and for the model's own end.
    if raw == "stop_sequence" or (
        raw == "stop"
        and not (builder.calls or builder.refusal or builder.ending is not Ending.STOP)
        and (
            request.stop
            or extra.get("stop")
            or extra.get("stop_sequences")
            or _at(extra, "generationConfig", "stopSequences")
        )
    ):
        return "A stop sequence ended it: change the stop sequences or the prompt."
    return _LIMITS.get(_ending(builder))


def _silence_after_a_tool(builder: ReplyBuilder, request: Expected) -> str | None:
    """The advice if Claude chose to add nothing to a tool's result. A resend would get the same."""
    last_turn = takewhile(lambda m: m["role"] != "assistant", reversed(request.messages))
    if builder.raw_finish_reason == "end_turn" and any(m["role"] == "tool" for m in last_turn):
        return "The model had nothing to add to the tool's result. To get more, add a user message."
    return None


def _why_a_call_is_due(builder: ReplyBuilder, request: Expected) -> str | None:
    """What says that the reply should have a tool call, or None if nothing does."""
    if builder.ending is Ending.CALLS:
        return f"the finish reason is {builder.raw_finish_reason!r}"
    if not (request.tool_choice or request.extra_body):
        return None
    choice = request.extra_body.get("tool_choice", request.tool_choice)
    mode = _at(request.extra_body, "toolConfig", "functionCallingConfig", "mode") or choice
    if isinstance(mode, Mapping):  # the provider's own terms
        nested = _at(mode, "allowed_tools", "mode") or _at(mode, "functionCallingConfig", "mode")
        mode = nested or mode.get("mode") or mode.get("type")
    elif mode is choice and mode not in (None, "auto", "none", "required", "any"):
        return f"tool_choice demanded a call of {mode!r}"
    is_free = str(mode).lower() in ("none", "auto", "validated", "mode_unspecified")
    return None if is_free or builder.progress.provider_tool_began else "tool_choice demanded one"


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if value and isinstance(value, Mapping) else None
    return value


def _how_it_ended(builder: ReplyBuilder) -> str:
    """The rest of a sentence: the finish reason, and whatever the provider said."""
    raw, words = builder.raw_finish_reason, "".join(builder.refusal) or builder.finish_details
    why = f" (finish reason {excerpt(raw)})." if raw else "."
    return f'{why} The provider said: "{excerpt(words, 1500)}"' if words else why


def _empty(builder: ReplyBuilder, limit: str | None) -> EmptyCompletion:
    if builder.unsupported and not limit:
        words = f"The answer is only {builder.unsupported}, and llmretry reads text. Ask for text."
        return EmptyCompletion(words, transient=False)
    what = "has reasoning and nothing else" if builder.progress.has_payload else "is empty"
    advice = limit or "Try again, or reword the prompt."
    words = f"The answer {what}{_how_it_ended(builder)} {advice}"
    return EmptyCompletion(words, transient=not limit)


def _failure(builder: ReplyBuilder) -> LLMError:
    kind, transient, advice = _FAILURES[_ending(builder)]
    words = f"The provider did not complete the answer{_how_it_ended(builder)} {advice}"
    if kind is InvalidOutput:
        if builder.calls:
            return BrokenToolCall(words)
        return InvalidOutput(words, text="".join(builder.texts))
    if issubclass(kind, ProviderError):
        return kind(words, transient=transient, code=builder.raw_finish_reason)
    return kind(words, transient=transient)
