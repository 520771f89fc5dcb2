"""The choices that we make for the caller, and what to send when a server refuses one.

A request can often be written in several forms that all do what the caller asked. A builder lists
them, best first, and `Forms.choose` gives it the first that this server has not refused. After a
400, `Forms.blamed` says which of those choices the server's words are about. Whatever the caller
wrote is no choice of ours, so it is never changed.
"""

import json
import re
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any, NamedTuple, TypeVar

from pydantic_core import to_json

from .messages import NATIVE_KEY, native_of
from .request import Request
from .traits import SchemaMode, Traits

T = TypeVar("T")


class _Wording(NamedTuple):
    """A server refuses a choice if it says all of `words`, and not `unless`."""

    words: tuple[str, ...]
    unless: str | None = None

    def is_in(self, complaint: str) -> bool:
        def says(pattern: str) -> bool:
            return re.search(pattern, complaint, re.IGNORECASE) is not None

        return all(map(says, self.words)) and not (self.unless and says(self.unless))


_UNKNOWN = (
    r"unsupported|unknown|unrecogni[sz]ed|unexpected|extra|unavailable|deprecated|forbidden"
    r"|n[o']t (support|permit|allow|accept|recogni|a valid (param|field|arg))"
    r"|instead|(use|requires?) \W?max_|rejected|only (for|with)|no longer|additional ?propert"
    r"|invalid (parameter|field|argument)"
)
_OUT_OF_RANGE = (
    r"too (large|big|high|small)|at (most|least)|(less|greater) than|exceed|range|[<>]=? ?\d"
)
# The model wrote something that the server could not parse, which says nothing of the request.
_BAD_ANSWER = r"failed_generation|validate_failed|tool_use_failed"
# Reasoning clashes with something else in the request. The caller asked for both.
_CLASH = (
    r"signature|reasoning_content|(?<!between_)tool|temperature|top_[pk]|logprobs|summary|prefill"
    r"|messages\W+\d|(when|while) \W?(extended )?thinking\W? is (enabled|on)"
)

#: How servers word a refusal of each choice. If several fit, the earlier is blamed.
_REFUSALS = {
    "thinking_after_unsigned_call": _Wording((r"expected \W?thinking|start with a thinking",)),
    "signatures": _Wording(
        (r"signature|different conversation|encrypted.content|redacted_thinking|\brs_\w+",),
        unless=r"content is not supported|missing a thought|request signature",
    ),
    "stream_options": _Wording((r"stream_options|include_usage",)),
    "cap_field": _Wording((r"max_(completion_)?tokens", _UNKNOWN), unless=_OUT_OF_RANGE),
    "default_cap": _Wording(
        (r"max(imum)?.(output.)?tokens", _OUT_OF_RANGE), unless=r"budget|context"
    ),
    "developer_role": _Wording((r"\broles?\b|['\"`]developer",)),
    "late_system": _Wording((r"\brole\b.{0,60}\bsystem\b|\bsystem\W+role|messages\W+\d+\W+role",)),
    "reasoning_fields": _Wording(
        (r"reasoning_(content|details)|thinking_blocks|messages.{0,80}\breasoning\b", _UNKNOWN)
    ),
    "include": _Wording((r"encrypted.content|['\"`]include['\"`]|\binclude(:|$)",)),
    "call_ids": _Wording((r"unknown name \W*id\b",)),
    "built_in_tools": _Wording((r"server.?side.?tool.?invocations",)),
    "strict_tools": _Wording(
        (r"schema for (function|tool)|tools\W+\d+.{0,20}(parameters|strict)|\bstrict\b",),
        unless=rf"response_format|text\.format|{_BAD_ANSWER}",
    ),
    # This one schema is refused, though others may be taken.
    "schema": _Wording(
        (
            r"invalid (json )?schema|format\.schema|schema (is|has|contains|produces)|grammar"
            r"|recursi|circular|\$ref|\bstrict\b",
        ),
        unless=rf"for (function|tool)|input_schema|json_schema\W+ is (not|un)|{_BAD_ANSWER}",
    ),
    "schema_mode": _Wording(
        (
            r"response.?(format|(json.?)?schema|mime.?type)|json.(schema|object|mode)"
            r"|(text|output_config|output).format|structured.outputs?|output_config\W+extra",
        ),
        unless=rf"for (function|tool)|input_schema|parameters.?json|{_BAD_ANSWER}",
    ),
    "thinking_display": _Wording((r"thinking.{0,20}\bdisplay\b",)),
    "thoughts": _Wording((r"include.?thoughts|thinking.?config|thinking is not|support thinking",)),
    "thinking_type": _Wording(
        (
            r"thinking.type.(enabled|adaptive)\W+is not|adaptive thinking is not|tag \Wadaptive"
            r"|thinking.type\W+input should|output_config(.effort)?\W+extra|the effort parameter"
            r"|thinking.?(level|budget)\W+is not supported|unknown name \W*thinking.?(level|budg)",
        )
    ),
    "effort": _Wording((r"effort|reasoning|think|budget \d+ is invalid",), unless=_CLASH),
}
# Validators quote the request, and so would seem to name all that is in it.
_ECHO_IN_TEXT = r"""(?s)['"](input|body)['"]: .*?(?=\{['"]type['"]: ['"]\w+['"], ['"]loc|$)"""
_LONGEST_COMPLAINT = 8192

#: What ``reasoning=True`` and ``False`` may be sent as, nearest first.
_REASONING_ON = ("medium", "high", "low")
_REASONING_OFF = ("none", "minimal", "low")


class Forms:
    """The choices of one request. `refused` holds the names of the forms that it must avoid."""

    def __init__(self, refused: frozenset[str] = frozenset()) -> None:
        self._refused = refused
        #: The choices that have a next form, each with its present form and what it is about.
        self._open: dict[str, tuple[object, object]] = {}

    def choose(self, choice: str, forms: Sequence[T], about: object = None) -> T:
        """The first of `forms` that was not refused, or else the last.

        A refusal holds only for requests with the same `about`, such as the same schema.
        """
        for form in forms[:-1]:
            if not self._refused or _name(choice, form, about) not in self._refused:
                self._open[choice] = form, about
                return form
        return forms[-1]

    def allows(self, choice: str, about: object = None) -> bool:
        """Whether to send something that the request can do without."""
        return self.choose(choice, (True, False), about)

    def effort(
        self, request: Request, traits: Traits, off: Sequence[str] = _REASONING_OFF
    ) -> str | None:
        """The effort to send. Only one that stands for True or False is ours to change."""
        if not request.reasoning_is_loose:
            return request.reasoning
        nearest = off if request.reasoning == "none" else _REASONING_ON
        efforts = [effort for effort in nearest if effort not in traits.refused_efforts]
        return self.choose("effort", [*efforts, None])

    def schema_mode(
        self, request: Request, modes: Sequence[SchemaMode], streaming: bool
    ) -> SchemaMode:
        # Some servers take a schema, but not beside tools or in a stream.
        return self.choose("schema_mode", modes, about=(bool(request.tools), streaming))

    def signed_from(self, request: Request, origin: str) -> int:
        """The position in the history from which signatures go back.

        A signature can be bound to all that came before it. So a refusal is remembered for the
        history up to its last signed turn, and the turns that are added later keep theirs.
        """
        messages = request.messages
        # `last` is where the last signed turn ends.
        ends = (
            end
            for end in range(len(messages), 0, -1)
            if NATIVE_KEY in messages[end - 1] and native_of(messages[end - 1], origin)
        )
        last, start = next(ends, 0), 0
        if last and any(name.startswith("signatures") for name in self._refused):
            for end, digest in enumerate(_History(request, last).digests(), 1):
                if _name("signatures", True, digest) in self._refused:
                    start = end
        if start < last:
            self._open["signatures"] = True, _History(request, last)
        return start

    def blamed(self, said: str, model: str) -> Iterator[str]:
        """The names of the chosen forms that an error's body refuses, the likeliest first."""
        # A link or a model's name can hold a word that we look for, as "kimi-k2-thinking" does.
        complaint = re.sub(rf"https?://\S+|(?<!\w){re.escape(model)}(?!\w)", "", _complaint(said))
        for choice, refusal in _REFUSALS.items():
            if choice in self._open and refusal.is_in(complaint):
                form, about = self._open[choice]
                if isinstance(about, _History):
                    *_, about = about.digests()
                yield _name(choice, form, about)


class _History(NamedTuple):
    """The first `length` messages of a request. Hashing them is put off until it is needed."""

    request: Request
    length: int

    def digests(self) -> Iterator[str]:
        """For each message, a digest of it and of all that comes before it."""
        request = self.request
        tools = [getattr(tool, "function", tool) for tool in request.tools]
        state = sha256(to_json([request.system, tools], fallback=str))
        for message in request.messages[: self.length]:
            state.update(to_json(message, fallback=str))
            yield state.hexdigest()


def _name(choice: str, form: object, about: object) -> str:
    if about is None:
        return f"{choice}={form}"
    return f"{choice}={form} for {sha256(to_json(about, fallback=str)).hexdigest()[:16]}"


def _complaint(said: str) -> str:
    """The server's own words, without its quotations of the request."""

    def words(value: Any) -> Iterator[str]:
        if isinstance(value, dict):
            is_request = "contents" in value or value.keys() >= {"model", "messages"}
            value = [] if is_request else [pair for pair in value.items() if pair[0] != "input"]
        if isinstance(value, list | tuple):
            for item in value:
                yield from words(item)
        else:
            yield re.sub(_ECHO_IN_TEXT, "", str(value)[:_LONGEST_COMPLAINT])

    try:
        return " ".join(words(json.loads(said)))[:_LONGEST_COMPLAINT]
    except (ValueError, RecursionError):
        return " ".join(words(said))
