"""What a stream yields: content events, and lifecycle events that say what the call is doing."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal

from .reply import AttemptRecord, Reply, Usage, cost_of

Phase = Literal["start", "idle", "thinking", "request", "total", "backoff", "rate_limit"]


class _Event:
    __slots__ = ()
    __match_args__: ClassVar[tuple[str, ...]]
    type: ClassVar[str]

    def to_dict(self) -> dict[str, Any]:
        """The event's ``type`` and fields, as JSON-safe values."""
        return {"type": self.type} | {name: getattr(self, name) for name in self.__match_args__}

    def to_json(self) -> str:
        """The event as one line of JSON."""
        return json.dumps(self.to_dict())


@dataclass(frozen=True, slots=True)
class TextDelta(_Event):
    """The next piece of the answer."""

    type: ClassVar[Literal["text_delta"]] = "text_delta"
    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta(_Event):
    """The next piece of the model's visible reasoning."""

    type: ClassVar[Literal["reasoning_delta"]] = "reasoning_delta"
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallStart(_Event):
    """A tool call begins. ``index`` is its place in ``reply.tool_calls``."""

    type: ClassVar[Literal["tool_call_start"]] = "tool_call_start"
    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class ToolCallDelta(_Event):
    """The next piece of a tool call's JSON arguments."""

    type: ClassVar[Literal["tool_call_delta"]] = "tool_call_delta"
    index: int
    arguments: str


@dataclass(frozen=True, slots=True)
class Done(_Event):
    """The reply is whole. Always the last event of a call that succeeds."""

    type: ClassVar[Literal["done"]] = "done"
    reply: Reply

    def to_dict(self) -> dict[str, Any]:
        return {"type": self.type, "reply": self.reply.to_dict()}


@dataclass(frozen=True, slots=True)
class _Lifecycle(_Event):
    #: The same for all events of one call, and for its log records and its span.
    call_id: str = field(default="", kw_only=True, compare=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        return _Event.to_dict(self) | {"call_id": self.call_id}


@dataclass(frozen=True, slots=True)
class AttemptStarted(_Lifecycle):
    """A request is on its way. ``attempt`` counts from 1; ``timeout`` is its first deadline."""

    type: ClassVar[Literal["attempt_started"]] = "attempt_started"
    attempt: int
    max_retries: int
    timeout: float | None
    model: str
    #: The ``name`` of the client that it goes through, or else the model's.
    name: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Waiting(_Lifecycle):
    """Sent about once a second in any silence: ``elapsed`` of ``limit`` seconds have passed."""

    type: ClassVar[Literal["waiting"]] = "waiting"
    phase: Phase
    elapsed: float
    limit: float | None


@dataclass(frozen=True, slots=True)
class TimedOut(_Lifecycle):
    """A deadline of ``limit`` seconds ended the attempt."""

    type: ClassVar[Literal["timed_out"]] = "timed_out"
    phase: Phase
    limit: float


@dataclass(frozen=True, slots=True)
class Retrying(_Lifecycle):
    """Attempt number ``attempt`` failed, and the next follows in ``delay`` seconds."""

    type: ClassVar[Literal["retrying"]] = "retrying"
    attempt: int
    max_retries: int
    reason: str
    delay: float


@dataclass(frozen=True, slots=True)
class Restarted(_Lifecycle):
    """Discard all content so far: the answer starts again. Only with ``restart=True``."""

    type: ClassVar[Literal["restarted"]] = "restarted"


@dataclass(frozen=True, slots=True)
class CallEnded(_Lifecycle):
    """The last event that ``on_event`` gets, however the call ends. A stream never yields it."""

    type: ClassVar[Literal["call_ended"]] = "call_ended"
    #: ``"ok"``, or the ``reason`` of the error.
    outcome: str
    #: The model that answered, if one did.
    model: str | None
    #: Seconds from the start of the call to the first payload of the last attempt that had one.
    first_payload: float | None
    #: Seconds from the start of the call to its end.
    elapsed: float
    attempts: tuple[AttemptRecord, ...]
    #: All that the attempts reported, the failed and abandoned ones too.
    usage: Usage
    #: The ``name`` of the client that answered, or else the model's, if one did.
    name: str | None = None

    @property
    def cost(self) -> float | None:
        """What all the attempts cost, or ``None`` if a price is unknown."""
        return cost_of(self.attempts)

    def to_dict(self) -> dict[str, Any]:
        records = [asdict(record) for record in self.attempts]
        return _Lifecycle.to_dict(self) | {"attempts": records, "usage": asdict(self.usage)}


Payload = TextDelta | ReasoningDelta | ToolCallStart | ToolCallDelta
LifecycleEvent = AttemptStarted | Waiting | TimedOut | Retrying | Restarted | CallEnded
Event = Payload | Done | LifecycleEvent
