"""A scripted provider on a loopback port, for testing code against the real client."""

from ._provider import ReceivedRequest, ScriptedProvider
from ._steps import (
    Call,
    Cut,
    End,
    Error,
    Finish,
    Hang,
    Pause,
    Reasoning,
    Reset,
    Script,
    Stall,
    Status,
    Thinking,
)

__all__ = [
    "Call",
    "Cut",
    "End",
    "Error",
    "Finish",
    "Hang",
    "Pause",
    "Reasoning",
    "ReceivedRequest",
    "Reset",
    "Script",
    "ScriptedProvider",
    "Stall",
    "Status",
    "Thinking",
]
