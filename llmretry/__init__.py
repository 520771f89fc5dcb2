"""Blocking calls to language models: a complete answer or a precise error, in bounded time."""

from typing import TYPE_CHECKING

from ._base.attach import attach
from ._base.cancel import CancelToken
from ._base.errors import (
    AuthError,
    BadRequest,
    BrokenToolCall,
    Cancelled,
    ConfigError,
    ConnectionFailed,
    ContextOverflow,
    EmptyCompletion,
    IdleTimeout,
    InvalidOutput,
    LLMError,
    ProtocolError,
    ProviderError,
    QuotaExceeded,
    RateLimited,
    RequestTimeout,
    StartTimeout,
    Timeout,
    TotalTimeout,
    TruncatedStream,
)
from ._base.events import (
    AttemptStarted,
    CallEnded,
    Done,
    Event,
    LifecycleEvent,
    ReasoningDelta,
    Restarted,
    Retrying,
    TextDelta,
    TimedOut,
    ToolCallDelta,
    ToolCallStart,
    Waiting,
)
from ._base.policy import Policy
from ._base.reply import AttemptRecord, Reply, ToolCall, Usage
from ._base.version import VERSION
from ._client import Client
from ._stream import Stream

if TYPE_CHECKING:
    from ._run_batch import BatchReport, run_batch
else:

    def __getattr__(name):
        """Most programs run no job, so these two names are imported when they are first used."""
        if name not in ("BatchReport", "run_batch"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _run_batch

        return getattr(_run_batch, name)

    def __dir__():
        return sorted({*globals(), *__all__} - {"TYPE_CHECKING"})


__version__ = VERSION

__all__ = [
    "AttemptRecord",
    "AttemptStarted",
    "AuthError",
    "BadRequest",
    "BatchReport",
    "BrokenToolCall",
    "CallEnded",
    "CancelToken",
    "Cancelled",
    "Client",
    "ConfigError",
    "ConnectionFailed",
    "ContextOverflow",
    "Done",
    "EmptyCompletion",
    "Event",
    "IdleTimeout",
    "InvalidOutput",
    "LLMError",
    "LifecycleEvent",
    "Policy",
    "ProtocolError",
    "ProviderError",
    "QuotaExceeded",
    "RateLimited",
    "ReasoningDelta",
    "Reply",
    "RequestTimeout",
    "Restarted",
    "Retrying",
    "StartTimeout",
    "Stream",
    "TextDelta",
    "TimedOut",
    "Timeout",
    "ToolCall",
    "ToolCallDelta",
    "ToolCallStart",
    "TotalTimeout",
    "TruncatedStream",
    "Usage",
    "Waiting",
    "attach",
    "run_batch",
]
