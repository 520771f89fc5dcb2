"""The SDK's own retries, each of which reaches us as a new request.

An SDK that has retries does the counting, unless we were given a count. Each of its tries is then
one of our calls, in which every model is asked once. So no model is sent more than the SDK allows.
"""

import sys
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

from .._base import clock
from .failures import ErrorResponse, Failure
from .request import SdkRequest

# The longest waits of the OpenAI and Anthropic SDKs: before their first retry, and before any.
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 8.0


@dataclass(slots=True)
class Tries:
    """What is kept from one try of an SDK's call to the next."""

    request: SdkRequest
    #: The present try, from 0. It is None if the SDK makes only one.
    number: int | None
    began: float
    start_timeouts: int = 0
    #: A failure that must not be retried. If the SDK tries anyway, it gets this again at once.
    ending: Failure | None = None

    @property
    def next_wait(self) -> float:
        """About how long the SDK waits before its next try, unless the server names a time."""
        return min(_FIRST_WAIT * 2.0 ** min(self.number or 0, 10), _LONGEST_WAIT)

    def failed(self) -> None:
        """Keep this for the SDK's next try, which comes on the same thread."""
        if self.number is not None:
            _failed.set(self)


_failed: ContextVar[Tries | None] = ContextVar("llmretry_tries", default=None)


def tries_of(request: SdkRequest) -> Tries:
    number = _number_of_try(request.written.headers)
    if earlier := _failed.get():
        _failed.set(None)
        if number and earlier.number == number - 1 and _is_same(earlier.request, request):
            # An SDK answers a 401 with a new token, which may succeed where the old one failed.
            was_refused = earlier.ending and isinstance(earlier.ending.form, ErrorResponse)
            if was_refused and earlier.request.account != request.account:
                earlier.ending = None
            earlier.request, earlier.number = request, number
            return earlier
    return Tries(request, number, clock.now())


def _is_same(first: SdkRequest, second: SdkRequest) -> bool:
    """The number alone is no proof, because a call's first try may fail before it reaches us."""
    return (first.written.url, first.written.body) == (second.written.url, second.written.body)


def _number_of_try(headers: Mapping[str, str]) -> int | None:
    count = headers.get("x-stainless-retry-count", "")
    if count.isdecimal():
        return int(count)
    if "x-stainless-lang" in headers:  # the SDK counts, though its user has removed the header
        return 0
    return _number_of_googles_try() if "x-goog-api-client" in headers else None


def _number_of_googles_try() -> int | None:
    """Google's SDK retries only with ``retry_options``, and nothing in a request shows those.

    So we look up the stack for its retry loop. If that is not found, we do the retrying.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_request_once":
        frame = frame.f_back
    state = frame and frame.f_back and frame.f_back.f_locals.get("retry_state")
    has_options = getattr(getattr(state, "retry_object", None), "before_sleep", None)
    return getattr(state, "attempt_number", 1) - 1 if has_options else None
