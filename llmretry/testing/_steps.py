"""The steps of a script. A string is a piece of text, and bytes are sent as they are."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Reasoning:
    """A piece of visible reasoning."""

    text: str


@dataclass(frozen=True)
class Thinking:
    """Open hidden reasoning, which lasts until the next content. Chat has no way to show it."""


@dataclass(frozen=True)
class Call:
    """A tool call. ``arguments`` is a dict, or JSON text, which may be broken."""

    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)


@dataclass(frozen=True)
class Finish:
    """End the answer properly. Every script that does not end otherwise ends with this."""

    reason: Literal["stop", "length", "content_filter"] = "stop"
    input_tokens: int = 10
    #: The default is one for each piece of content.
    output_tokens: int | None = None


@dataclass(frozen=True)
class Pause:
    """Wait for some seconds, or for an event. Send a heartbeat every ``heartbeat`` seconds."""

    until: float | threading.Event
    heartbeat: float | None = None


@dataclass(frozen=True)
class Stall:
    """Send no more until the client hangs up, but for a heartbeat every ``heartbeat`` seconds."""

    heartbeat: float | None = None


@dataclass(frozen=True)
class Hang:
    """As a first step: never send the response's headers."""


@dataclass(frozen=True)
class Status:
    """As a first step: answer with this status. The default body is the protocol's usual error."""

    status: int
    body: Mapping[str, Any] | str | bytes | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    retry_after: float | None = None


@dataclass(frozen=True)
class Error:
    """Report a failure inside the 200, as the equivalent of ``status``."""

    message: str = "Overloaded"
    status: int = 503


@dataclass(frozen=True)
class End:
    """End the body cleanly, with no end mark."""


@dataclass(frozen=True)
class Cut:
    """Close the connection in the middle of the body."""


@dataclass(frozen=True)
class Reset:
    """Reset the connection."""


Content = str | Reasoning | Thinking | Call
Step = Content | bytes | Finish | Pause | Stall | Hang | Status | Error | End | Cut | Reset
#: The answer to one request: a step, or several.
Script = Step | Iterable[Step]


def steps_of(script: Script) -> Iterable[Step]:
    if isinstance(script, Iterable) and not isinstance(script, str | bytes):
        return script
    return [script]
