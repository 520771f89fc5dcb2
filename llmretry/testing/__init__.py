"""A scripted provider on a loopback port, for testing code against the real client."""

from ._batch_apis.batches import ScriptedBatch, ScriptedBatches
from ._provider import ScriptedProvider
from ._received import ReceivedRequest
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
    "ScriptedBatch",
    "ScriptedBatches",
    "ScriptedProvider",
    "Stall",
    "Status",
    "Thinking",
]
