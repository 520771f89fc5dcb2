"""What a call returns."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal, cast

from typing_extensions import TypeVar

Json = dict[str, Any]
FinishReason = Literal["stop", "tool_calls", "length", "content_filter", "context_window", "other"]
Parsed = TypeVar("Parsed", default=Any, covariant=True)


class Headers(dict[str, str]):
    """A response's headers. Their names are kept in lower case, and found in any case."""

    def __getitem__(self, name: str) -> str:
        return super().__getitem__(name.lower())

    def __contains__(self, name: object) -> bool:
        return super().__contains__(str(name).lower())

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name.lower(), default)


def total(*counts: int | None) -> int | None:
    """The sum of the counts that were reported, or None if none was."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts, with one meaning on every protocol. ``None`` means not reported.

    They add up, with ``+`` or ``sum()``.
    """

    #: Includes the tokens that were read from a cache or written to one.
    input_tokens: int | None = None
    #: Includes reasoning tokens.
    output_tokens: int | None = None
    #: Read from the provider's prompt cache.
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    #: Written to the provider's prompt cache, which costs more than other input.
    cache_write_tokens: int | None = None
    #: The provider's own report, which may hold a gateway's cost. It is empty in a sum.
    raw: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def counts(self) -> dict[str, int | None]:
        """The five counts, by name."""
        return {name: getattr(self, name) for name in _COUNTS}

    def __add__(self, other: "Usage") -> "Usage":
        if not isinstance(other, Usage):
            return NotImplemented
        sums: Json = {name: total(getattr(self, name), getattr(other, name)) for name in _COUNTS}
        return Usage(**sums)

    def __radd__(self, other: int) -> "Usage":
        return self + Usage() if other == 0 else NotImplemented  # sum() starts from 0


_COUNTS = tuple(name for name in Usage.__match_args__ if name != "raw")


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call of one of your tools."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class AttemptRecord:
    """How one request of a call went."""

    attempt: int
    model: str
    #: ``"ok"``, the ``reason`` of the error that ended it, or ``"abandoned"`` if another won.
    outcome: str
    #: Seconds from its start to its end.
    elapsed: float
    #: Seconds from its start to its first payload, if one came.
    first_payload: float | None
    usage: Usage
    #: The server's name and port.
    host: str = ""
    #: The HTTP status, if a response came.
    status: int | None = None
    request_id: str | None = None
    #: The ``name`` of the client that it went through, or else the model's.
    name: str = ""
    #: Our guess at what may be billed, where the provider did not report all of it.
    estimate: Usage | None = None

    @property
    def estimated(self) -> bool:
        """Whether ``cost`` rests on ``estimate``, and not on ``usage``."""
        return self.estimate is not None

    @cached_property
    def cost(self) -> float | None:
        """What it cost, or ``None`` if the model's prices are unknown."""
        price: Callable[[Usage], float | None] | None = vars(self).get("_price")
        usage = self.estimate or self.usage
        return price(Usage(0, 0) if usage == Usage() else usage) if price else None

    def priced_by(self, price: Callable[[Usage], float | None]) -> "AttemptRecord":
        # Not a field, and not called before it is needed, since a price table is slow to load.
        vars(self)["_price"] = price
        return self


def cost_of(attempts: Iterable[AttemptRecord]) -> float | None:
    """What these attempts cost together, or None if that of any is unknown."""
    costs = [record.cost for record in attempts]
    return None if None in costs else sum(filter(None, costs), 0.0)


def usage_of(attempts: Iterable[AttemptRecord]) -> Usage:
    """All that these attempts reported, whether they answered or not."""
    return sum((record.usage for record in attempts), Usage())


@dataclass(slots=True, repr=False)
class Reply(Generic[Parsed]):
    """A model's answer. It prints as its text."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: FinishReason = "stop"
    #: The provider's own word for why the reply ended.
    raw_finish_reason: str | None = None
    #: The answering attempt's alone.
    usage: Usage = Usage()
    #: The text, validated as the type given in ``output=``.
    parsed: Parsed = cast("Parsed", None)  # noqa: RUF009
    #: Who answered, as named in the client or its fallback.
    model: str = ""
    request_id: str | None = None
    attempts: tuple[AttemptRecord, ...] = ()
    #: This turn as a JSON-safe dict, to append to the history.
    message: dict[str, Any] = field(default_factory=dict)
    #: Who answered, as the server named it. It may be a dated version, or a gateway's choice.
    served_model: str | None = None
    #: The response's headers.
    headers: Mapping[str, str] = field(default_factory=Headers)

    @property
    def output_limited(self) -> bool:
        """Whether the token limit cut the answer short."""
        return self.finish_reason == "length" and not self.tool_calls

    @property
    def cost(self) -> float | None:
        """What all of the call's attempts cost, or ``None`` if a price is unknown."""
        return cost_of(self.attempts) if self.attempts else None

    def to_dict(self) -> dict[str, Any]:
        """Everything but ``parsed``, ``headers`` and ``cost``, as JSON-safe values."""
        return {
            "text": self.text,
            "reasoning": self.reasoning,
            "tool_calls": [asdict(call) for call in self.tool_calls],
            "finish_reason": self.finish_reason,
            "raw_finish_reason": self.raw_finish_reason,
            "output_limited": self.output_limited,
            "usage": asdict(self.usage),
            "model": self.model,
            "served_model": self.served_model,
            "request_id": self.request_id,
            "attempts": [asdict(record) for record in self.attempts],
            "message": self.message,
        }

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        facts = [repr(self.text if len(self.text) <= 60 else self.text[:57] + "...")]
        if self.tool_calls:
            names = ", ".join(repr(call.name) for call in self.tool_calls[:3])
            facts.append(f"tool_calls=[{names}{', ...' if self.tool_calls[3:] else ''}]")
        facts.append(f"model={self.model!r} finish_reason={self.finish_reason!r}")
        if self.usage.output_tokens is not None:
            facts.append(f"output_tokens={self.usage.output_tokens}")
        return f"<Reply {' '.join(facts)}>"
