"""What the journal records of a result, and the line that shows it in the output or the failures.

Users keep these files. A change to their fields needs a new version, and a step in `convert.py`.
"""

from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime

from .._base.errors import InvalidOutput, LLMError
from .._base.reply import Json, Reply, usage_of
from .._protocols.failures.reports import is_filtered
from .._protocols.schemas.schema import Shape
from .inputs.checked import InputRow
from .inputs.lines import encode

FORMAT_VERSION = 3
LINE_START = f'{{"format_version": {FORMAT_VERSION}, "id": '

ANSWER_FIELDS = (
    *("text", "parsed", "tool_calls", "finish_reason", "usage", "model", "served_model"),
    *("answered_at", "max_tokens", "provider_batch"),
)
_RESERVED = frozenset({"format_version", "id", *ANSWER_FIELDS, "fingerprint"})


def answer_record(reply: Reply, parsed: object, max_tokens: int | None, batch: str | None) -> Json:
    return {
        "text": reply.text,
        "parsed": parsed,
        "tool_calls": [asdict(call) for call in reply.tool_calls],
        "finish_reason": reply.finish_reason,
        "usage": usage_of(reply.attempts).counts(),
        "model": reply.model,
        "served_model": reply.served_model,
        "answered_at": _now(),
        "max_tokens": max_tokens,
        "provider_batch": batch,
    }


def failure_record(error: LLMError) -> Json:
    return {
        "error": type(error).__name__,
        "reason": error.reason,
        "message": str(error),
        "transient": error.transient,
        "text": error.partial.text if error.partial else None,
        "finish_reason": error.partial.finish_reason if error.partial else None,
        "usage": usage_of(error.attempts).counts(),
        "model": error.model,
        "failed_at": _now(),
    }


def answer_line(row: InputRow, fingerprint: str, record: str) -> bytes:
    """Only the answer comes from the journal. The id and the other fields are today's row's."""
    rest = encode({"fingerprint": fingerprint, **renamed(row.carried, _RESERVED)})
    row_id = encode(row.id)
    return f"{LINE_START}{row_id}, {record[1:-1]}, {rest[1:]}\n".encode()


def failure_line(row: InputRow, held_under: str | None, record: str) -> bytes:
    where = f'{LINE_START}{encode(row.id)}, "line": {row.number}'
    return f'{where}, {record[1:-1]}, "fingerprint": {encode(held_under)}}}\n'.encode()


def is_failure(line: Json) -> bool:
    return "error" in line and "tool_calls" not in line  # an answer may carry a field "error"


def renamed(fields: Json, taken: frozenset[str], prefix: str = "input_") -> Json:
    """`fields`, with `prefix` before each name that is `taken`."""
    if taken.isdisjoint(fields):
        return fields
    result = {}
    for name, value in fields.items():
        if name in taken:
            while name in taken or name in fields:
                name = prefix + name
        result[name] = value
    return result


def would_recur(error: LLMError) -> bool:
    """Whether the model or its filter gave a whole verdict, so asking again would buy the same.

    A stream that broke or timed out says nothing about the next one.
    """
    ran_out = error.partial and error.partial.finish_reason in ("length", "context_window")
    return bool(ran_out or isinstance(error, InvalidOutput) or is_filtered(error))


def parsed_as_json(reply: Reply, shape: Shape | None) -> object:
    """Raises InvalidOutput if the user's type cannot be written, say for a computed field."""
    try:
        return shape.jsonable(reply.parsed) if shape and reply.parsed is not None else None
    except Exception as error:
        raise InvalidOutput(
            f"The answer is valid, but its value cannot be written as JSON: {error}",
            text=reply.text,
            partial=reply,
            attempts=reply.attempts,
            model=reply.model,
        ) from error


def validated(record: Json, shape: Shape) -> Json | None:
    """A stored answer with what today's validator makes of it, or None if that rejects it."""
    if record.get("tool_calls"):
        return record
    reply = Reply(str(record.get("text")), finish_reason=record.get("finish_reason") or "stop")
    with suppress(InvalidOutput):
        try:
            reply.parsed = shape.validate(reply, reply.text)
        except InvalidOutput:
            # A model's commentary can come before its JSON. Then the value is all that we have.
            if record.get("parsed") is None or reply.text.lstrip().startswith(("{", "[", "`")):
                raise
            reply.parsed = shape.validate(reply, encode(record["parsed"]))
        return record | {"parsed": parsed_as_json(reply, shape)}
    return None


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
