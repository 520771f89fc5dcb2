"""Blocking calls to language models: a complete answer or a precise error, in bounded time."""

from ._attach import attach
from ._batch import BatchReport, run_batch
from ._cancel import CancelToken
from ._client import Client
from ._errors import (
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
from ._events import (
    AttemptStarted,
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
from ._policy import Policy
from ._reply import AttemptRecord, Reply, ToolCall, Usage
from ._stream import Stream
from ._version import VERSION

__version__ = VERSION

__all__ = [
    "AttemptRecord",
    "AttemptStarted",
    "AuthError",
    "BadRequest",
    "BatchReport",
    "BrokenToolCall",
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
