"""How a failure reaches an SDK: as what the SDK would have met without us."""

import json
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple
from urllib.parse import urljoin

from .._attempt.attempt import Attempt
from .._base.errors import (
    AuthError,
    BadRequest,
    Cancelled,
    ConfigError,
    ConnectionFailed,
    ContextOverflow,
    LLMError,
    ProtocolError,
    QuotaExceeded,
    RateLimited,
    Timeout,
    TruncatedStream,
)
from .._http.request import split_url

# These describe the body as it travelled, and we hand it over decoded.
_FRAMING_HEADERS = ("content-encoding", "content-length", "transfer-encoding")
# The SDK would apply these to its own address, whichever server had sent them.
_ORIGINS_HEADERS = ("set-cookie", "location")
# The status for a failure that came without one. An error that is not listed gets 502.
_STATUSES: dict[type[LLMError], int] = {
    RateLimited: 429,
    QuotaExceeded: 429,
    AuthError: 401,
    BadRequest: 400,
    ContextOverflow: 400,
    ConfigError: 400,
}


class Break(Enum):
    """The ways to get no whole response. Each value is the name of its exception in ``httpx2``."""

    NO_CONNECTION_IN_TIME = "ConnectTimeout"
    NO_CONNECTION = "ConnectError"
    SILENCE = "ReadTimeout"
    RESET = "ReadError"
    CUT = "RemoteProtocolError"


class ErrorResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class Failure(NamedTuple):
    #: Our error, or the exception of ``on_event``.
    error: Exception
    #: None for the exception of ``on_event``, which is raised as it is.
    form: ErrorResponse | Break | None
    #: Whether the SDK may try again.
    may_retry: bool = False


def form_of(
    error: LLMError, attempt: Attempt | None, url: str, *, is_own: bool
) -> ErrorResponse | Break:
    """The server's own error response if it gave one, or else the nearest thing to `error`."""
    headers = passed_on(attempt.headers if attempt else {}, is_own=is_own)
    sent = (attempt and attempt.status) or 0
    if attempt and (sent >= 400 or (sent in (307, 308) and _stays_at_origin(url, headers))):
        return ErrorResponse(sent, headers, attempt.error_body)
    is_not_http = isinstance(error, ProtocolError) and not sent
    if is_not_http or isinstance(error, Timeout | ConnectionFailed | TruncatedStream):
        return break_of(error, has_connected=bool(attempt and attempt.may_have_been_accepted))
    usual = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 502)
    status = getattr(error, "status", None) or usual
    code = getattr(error, "code", None)
    kind = code or type(error).__name__  # each SDK looks for it under a name of its own
    report = {"message": str(error), "type": kind, "status": kind, "code": code or status}
    headers["content-type"] = "application/json"
    if retry_after := getattr(error, "retry_after", None):
        headers["retry-after"] = f"{retry_after:.3f}"
    return ErrorResponse(status, headers, json.dumps({"type": "error", "error": report}).encode())


def break_of(error: LLMError, *, has_connected: bool = True) -> Break:
    if isinstance(error, Timeout) or isinstance(error.__cause__, TimeoutError):
        return Break.SILENCE if has_connected else Break.NO_CONNECTION_IN_TIME
    if not has_connected:
        return Break.NO_CONNECTION
    # A reset has an errno. A server that only closes the connection too early causes none.
    is_reset = getattr(error.__cause__, "errno", None) or isinstance(error, Cancelled)
    return Break.RESET if is_reset else Break.CUT


def passed_on(headers: Mapping[str, str], *, is_own: bool) -> dict[str, str]:
    """The headers of a response that the SDK gets. `is_own` is whether its own model sent them."""
    dropped = _FRAMING_HEADERS if is_own else _FRAMING_HEADERS + _ORIGINS_HEADERS
    return {name: value for name, value in headers.items() if name not in dropped}


def _stays_at_origin(url: str, headers: Mapping[str, str]) -> bool:
    """Whether a redirect is safe for the SDK to follow. Another origin would be sent the key."""
    try:
        return split_url(urljoin(url, headers["location"]))[0] == split_url(url)[0]
    except (KeyError, ValueError):
        return False
