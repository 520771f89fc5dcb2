"""The choices that we make for the caller, and what to send when a server refuses one.

A request can often be written in several forms that all do what the caller asked. A builder lists
them, best first, and `Forms.choose` gives it the first that this server has not refused. After a
400, `Forms.blamed` names the forms to avoid. What the caller chose is never changed.
"""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple, TypeVar

from pydantic_core import to_json

from .messages import NATIVE_KEY, native_of
from .request import Request
from .traits import SchemaMode, Traits

T = TypeVar("T")

#: Starts the name of a form that only the call that met the refusal is to avoid.
ONCE = "once:"

# What ``reasoning=True`` and ``False`` may be sent as, nearest first.
_REASONING_ON = ("medium", "high", "low")
_REASONING_OFF = ("none", "minimal", "low")


class Forms:
    """The choices of one request. `refused` holds the names of the forms that it must avoid."""

    def __init__(
        self, request: Request, streaming: bool, refused: frozenset[str] = frozenset()
    ) -> None:
        self._request = request
        self._streaming = streaming
        self._refused = {name.removeprefix(ONCE) for name in refused}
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

    # A server may refuse reasoning or a schema because of another feature, and not say so. So in
    # the next three methods, a refusal holds only for requests that use the same features.

    def effort(self, traits: Traits, off: Sequence[str] = _REASONING_OFF) -> str | None:
        """The effort to send. Only one that stands for True or False is ours to change."""
        request = self._request
        if not request.reasoning_is_loose:
            return request.reasoning
        nearest = off if request.reasoning == "none" else _REASONING_ON
        efforts = [effort for effort in nearest if effort not in traits.refused_efforts]
        return self.choose("effort", [*efforts, None], about=self._features())

    def schema_mode(self, modes: Sequence[SchemaMode]) -> SchemaMode:
        return self.choose("schema_mode", modes, about=self._features())

    def for_schema(self, choice: str, forms: Sequence[T], schema: object) -> T:
        """As `choose`, for a choice that is made for each schema."""
        return self.choose(choice, forms, about=(schema, self._features()))

    def signed_from(self, origin: str) -> int:
        """The position in the history from which signatures go back.

        A signature can be bound to all that came before it. So a refusal is remembered for the
        history up to its last signed turn, and the turns that are added later keep theirs.
        """
        request, messages = self._request, self._request.messages
        ends_of_signed_turns = (
            end
            for end in range(len(messages), 0, -1)
            if NATIVE_KEY in messages[end - 1] and native_of(messages[end - 1], origin)
        )
        last, start = next(ends_of_signed_turns, 0), 0
        if last and any(name.startswith("signatures") for name in self._refused):
            for end, digest in enumerate(_History(request, last).digests(), 1):
                if _name("signatures", True, digest) in self._refused:
                    start = end
        if start < last:
            self._open["signatures"] = True, _History(request, last)
        return start

    def blamed(self, said: str, model: str) -> Iterator[str]:
        """The names of the chosen forms that an error's body refuses, the likeliest first."""
        from . import refusals  # only a 400 needs it

        chosen = {choice: form for choice, (form, _) in self._open.items()}
        for choice, is_lasting in refusals.blamed(said, model, chosen, self._features()):
            form, about = self._open[choice]
            if isinstance(about, _History):
                *_, about = about.digests()
            yield ("" if is_lasting else ONCE) + _name(choice, form, about)

    def _features(self) -> list[str]:
        return sorted(self._request.features() | ({"stream"} if self._streaming else set()))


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
