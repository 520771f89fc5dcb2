"""Runs an SDK's request as one of our calls, and turns the outcome back into an HTTP response."""

from codecs import BOM_UTF8
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import quote

from .._base import clock
from .._base.errors import LLMError, StartTimeout, TotalTimeout
from .._base.events import Done
from .._base.status_line import StatusLine
from .._call.blame import hint_of, is_too_long
from .._call.model import Model
from .._call.runner import OnEvent, Runner
from .failures import ErrorResponse, Failure, decoded, form_of
from .models import Models
from .question import Relayed
from .readers import LastPiece
from .request import SdkRequest
from .tries import Tries, tries_of

# The try after so many start timeouts gets the wider window, as a retry of our own would.
_TIMEOUTS_BEFORE_LONG_WINDOW = 2


class RelayedResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    #: All of it, or a stream that raises an `LLMError` if it fails, and hangs up if it is closed.
    body: "bytes | BodyStream"


class Relay:
    def __init__(self, models: Models, on_event: OnEvent | None, progress: bool) -> None:
        self.models = models
        self._on_event, self._progress = on_event, progress

    def answer(self, request: SdkRequest, timeout: float | None) -> RelayedResponse | Failure:
        """Wait for the first payload or the whole plain answer. `timeout` is the SDK's user's."""
        tries = tries_of(request)
        outcome = tries.ending or self._try(request, timeout, tries)
        if isinstance(outcome, Failure):
            tries.ending = None if outcome.may_retry else outcome
            tries.failed()
        return outcome

    def _try(
        self, request: SdkRequest, timeout: float | None, tries: Tries
    ) -> RelayedResponse | Failure:
        sdk_counts = tries.number is not None and "max_retries" not in self.models.settings
        models = self.models.of(request, timeout, once=sdk_counts)
        total = models[0].policy.total_timeout
        if total and tries.number:
            models = _within(models, total - (clock.now() - tries.began))
        may_be_slow = tries.start_timeouts == _TIMEOUTS_BEFORE_LONG_WINDOW
        question = Relayed(request, models[0], may_be_slow=may_be_slow)
        call = Runner(models, question, self._on_event, deliver=True, retries_shown=self._progress)
        events: Generator[Any, None, None] = call.events()
        if self._progress:
            events = StatusLine(bytes | Done).following(events)
        try:
            body = BodyStream(call, events).wait() if request.streaming else _whole(events)
        except Exception as error:
            if not (isinstance(error, LLMError) and call.failed_with(error)):
                return Failure(error, None)
            failure = _failure(request, question, call, error)
            tries.start_timeouts += isinstance(failure.error, StartTimeout)
            may_retry = sdk_counts and _is_worth_a_retry(call, error, failure, tries, total)
            return failure._replace(may_retry=may_retry)
        assert call.deciding and call.deciding.attempt.status
        attempt, model = call.deciding.attempt, call.deciding.model
        headers = decoded(attempt.headers)
        if model is not models[0]:
            _as_the_sdks_own(headers, request)
        headers["llmretry-name"] = quote(model.name, safe=" :/@")
        headers["llmretry-host"] = model.endpoint.base.netloc
        return RelayedResponse(call.deciding.attempt.status, headers, body)


class BodyStream:
    """The bytes of a call's answer."""

    def __init__(self, call: Runner, events: Generator[Any, None, None]) -> None:
        self._call = call
        self._events = events
        self._first = b""

    def wait(self) -> "BodyStream":
        """Block until there is something to hand over, or raise the error before it."""
        self._first = next((event for event in self._events if isinstance(event, bytes)), b"")
        return self

    def __iter__(self) -> Iterator[bytes]:
        last = b""
        for event in chain([self._first], self._events):
            if type(event) is bytes:
                yield event
            elif type(event) is LastPiece:  # an SDK closes at the end mark, so end the call first
                last = event
        self._call.result()  # which raises if another thread has closed this stream
        yield last

    def close(self) -> None:
        self._call.close()


def _whole(events: Iterator[object]) -> bytes:
    """A plain answer, without the byte order mark that Google's SDK would fail on."""
    return b"".join([event for event in events if type(event) is bytes]).removeprefix(BOM_UTF8)


def _within(models: Sequence[Model], seconds: float) -> tuple[Model, ...]:
    """`models`, with only what the SDK's earlier tries have left of the total deadline."""
    policy = replace(models[0].policy, total_timeout=max(seconds, 0.001))
    return replace(models[0], policy=policy), *models[1:]


def _as_the_sdks_own(headers: dict[str, str], request: SdkRequest) -> None:
    """Change another model's headers into ones that are right at the SDK's address."""
    headers.pop("set-cookie", None)
    if request.streaming:
        binary, text = "application/vnd.amazon.eventstream", "text/event-stream"
        headers["content-type"] = binary if request.target.is_bedrock else text


def _failure(request: SdkRequest, question: Relayed, call: Runner, error: LLMError) -> Failure:
    """The failure of the SDK's own model, if it had one. That is what its user's code expects."""
    flight, attempt = call.deciding, None
    if flight and not isinstance(error, TotalTimeout):
        attempt = flight.attempt
        if question.failures and flight.may_be_repeated:  # or else another may have had effects
            error, attempt = question.failures[-1]
    return Failure(error, form_of(error, attempt, request.written.url))


def _is_worth_a_retry(
    call: Runner, error: LLMError, failure: Failure, tries: Tries, total: float | None
) -> bool:
    """Whether the SDK may try again after a call that ended with `error`."""
    flight = call.deciding
    if isinstance(error, TotalTimeout) or not (flight and flight.may_be_repeated):
        return False
    assert isinstance(failure.error, LLMError)
    hint = hint_of(failure.error)
    if is_too_long(hint, flight.model.policy):
        return False
    if total and clock.now() + (hint or tries.next_wait) >= tries.began + total:
        return False
    if error.transient or not isinstance(failure.form, ErrorResponse):
        return True
    # Alone, an SDK would retry any 5xx that the server does not forbid it to.
    return (flight.attempt.status or 0) >= 500 and "x-should-retry" not in failure.form.headers
