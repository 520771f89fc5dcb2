"""The rows of the output and of the failures file.

Users keep these files. A change to a row's fields needs a new version and a migration.
"""

from dataclasses import asdict
from datetime import UTC, datetime

from .._base.errors import AuthError, InvalidOutput, LLMError, QuotaExceeded
from .._base.reply import Json, Reply, Usage, usage_of
from .._protocols.failures.reports import is_filtered
from .inputs.checked import Job
from .settings import FORMAT_VERSION, Settings

_FIELDS_OF_FORMAT_1 = (
    *("format_version", "id", "text", "tool_calls", "finish_reason"),
    *("usage", "model", "fingerprint"),
)
_FIELDS = (
    *("format_version", "id", "text", "parsed", "tool_calls", "finish_reason", "usage"),
    *("model", "served_model", "answered_at", "max_tokens", "fingerprint"),
)
_RESERVED = frozenset(_FIELDS)


def answer_row(job: Job, reply: Reply, settings: Settings) -> Json:
    return {
        "format_version": FORMAT_VERSION,
        "id": job.id,
        "text": reply.text,
        "parsed": parsed_as_json(reply, settings),
        "tool_calls": [asdict(call) for call in reply.tool_calls],
        "finish_reason": reply.finish_reason,
        "usage": usage_of(reply.attempts).counts(),
        "model": reply.model,
        "served_model": reply.served_model,
        "answered_at": _now(),
        "max_tokens": settings.request.max_tokens,
        "fingerprint": settings.fingerprint(job),
    } | _renamed(job.carried)


def failure_row(job: Job, error: LLMError, settings: Settings, *, hold: bool) -> Json:
    """With `hold`, the line is not sent again while the row's fingerprint matches."""
    return {
        "format_version": FORMAT_VERSION,
        "id": job.id,
        "line": job.number,
        "error": type(error).__name__,
        "reason": error.reason,
        "message": str(error),
        "transient": error.transient,
        "text": error.partial.text if error.partial else None,
        "finish_reason": error.partial.finish_reason if error.partial else None,
        "usage": usage_of(error.attempts).counts(),
        "model": error.model,
        "failed_at": _now(),
        "fingerprint": settings.failure_fingerprint(job) if hold else None,
    }


def is_failure(row: Json) -> bool:
    return "error" in row and "tool_calls" not in row  # an answer may carry a field called "error"


def refreshed(row: Json, job: Job, settings: Settings) -> Json:
    """A stored answer in today's format, with the id and the carried fields of its line."""
    if row["format_version"] == 1:
        row = _from_format_1(row, settings)
    return row | {"id": job.id} | _renamed(job.carried)


def _from_format_1(row: Json, settings: Settings) -> Json:
    """`row` is what `Settings.as_current` returned, so it has its max_tokens."""
    ours = {name: row.get(name) for name in (*_FIELDS_OF_FORMAT_1, "max_tokens")}
    carried = {name: value for name, value in row.items() if name not in ours}
    upgraded = dict.fromkeys(_FIELDS) | ours | {"format_version": FORMAT_VERSION}
    if isinstance(ours["usage"], dict):
        upgraded["usage"] = Usage().counts() | ours["usage"]
    if (shape := settings.request.output) and isinstance(text := ours["text"], str):
        try:
            reply = Reply(text)
            reply.parsed = shape.validate(reply, text)
            upgraded["parsed"] = parsed_as_json(reply, settings)
        except InvalidOutput:
            pass  # a tool call has no text to parse
    return upgraded | _renamed(carried)


def _renamed(carried: Json) -> Json:
    """The input's fields. One that has the name of a field of ours gains ``input_``."""
    if _RESERVED.isdisjoint(carried):
        return carried
    fields = {}
    for name, value in carried.items():
        if name in _RESERVED:
            while name in _RESERVED or name in carried:
                name = f"input_{name}"
        fields[name] = value
    return fields


def is_useless_answer(error: LLMError) -> bool:
    """Whether the model or its filter did answer, so that asking again would buy the same."""
    if is_filtered(error):
        return True
    if error.partial is None or isinstance(error, AuthError | QuotaExceeded):
        return False
    return not error.transient or error.partial.finish_reason == "length"


def parsed_as_json(reply: Reply, settings: Settings) -> object:
    """Raises InvalidOutput if the user's type cannot be written, say for a computed field."""
    shape = settings.request.output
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


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
