"""What the journal records of a result, and the line that shows it in the output or the failures.

Users keep these files. A change to their fields needs a new version, and a step in `convert.py`.
"""

import json
import re
from dataclasses import asdict
from datetime import UTC, datetime

from ..._base.errors import InvalidOutput, LLMError
from ..._base.reply import Json, Reply, usage_of
from ..._protocols.failures.reports import is_filtered
from ..._protocols.schemas.schema import Shape
from ..inputs.checked import InputRow
from ..inputs.lines import encode

FORMAT_VERSION = 3
_LINE_START = f'{{"format_version": {FORMAT_VERSION}, "id": '

ANSWER_FIELDS = (
    *("text", "parsed", "tool_calls", "finish_reason", "usage", "model", "served_model"),
    *("answered_at", "max_tokens", "provider_batch"),
)
_RESERVED = frozenset({"format_version", "id", *ANSWER_FIELDS, "fingerprint"})
_UP_TO_THE_ID = re.compile(re.escape(_LINE_START.encode()) + rb'("(?:[^"\\]+|\\.)*+"|-?\d+), ')
_INVALID = object()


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
    carried = encode(renamed(row.carried, _RESERVED))
    end = "}" if carried == "{}" else f", {carried[1:]}"
    answer = f'{record[1:-1]}, "fingerprint": "{fingerprint}"'
    return f"{_LINE_START}{encode(row.id)}, {answer}{end}\n".encode()


def split_answer_line(line: bytes) -> tuple[str, bytes, bytes] | None:
    """The id, the record without its braces, and the fingerprint. It is far quicker than decoding.

    Returns None unless the line is laid out as `answer_line` writes it.
    """
    before, _, after = line.rpartition(b', "fingerprint": "')
    if not (found := _UP_TO_THE_ID.match(before)):
        return None
    try:
        row_id = found[1].decode()
        key = json.loads(row_id) if "\\" in row_id else row_id.strip('"')
    except ValueError:
        return None
    return key, before[found.end() :], after.partition(b'"')[0]


def failure_line(row: InputRow, held_under: str | None, record: str) -> bytes:
    where = f'{_LINE_START}{encode(row.id)}, "line": {row.number}'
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
    """A stored answer as today's validator sees it, or None if that rejects it.

    The stored ``parsed`` is replaced only by a value that means the same. One that says something
    else than the text may have been corrected by hand, so it stays.
    """
    if record.get("tool_calls"):
        return record
    stored, from_text = record.get("parsed"), _value_in(str(record.get("text")), record, shape)
    if stored is None or stored == from_text:
        return None if from_text is _INVALID else record | {"parsed": from_text}
    try:
        from_stored = _value_in(encode(stored), record, shape)
    except Exception:  # a validator need not expect its own result
        from_stored = _INVALID
    if from_text is _INVALID:  # as when commentary comes before the JSON
        return record if from_stored == stored else None
    if from_stored != from_text:
        return record
    if isinstance(stored, dict) and isinstance(from_text, dict):
        from_text = stored | from_text  # keeps a key that the user has added
    return record | {"parsed": from_text}


def _value_in(text: str, record: Json, shape: Shape) -> object:
    reply = Reply(text, finish_reason=record.get("finish_reason") or "stop")
    try:
        reply.parsed = shape.validate(reply, text)
        return parsed_as_json(reply, shape)
    except InvalidOutput:
        return _INVALID


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
