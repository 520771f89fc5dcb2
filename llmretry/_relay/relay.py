"""Runs an SDK's request as one of our calls, and turns the outcome back into an HTTP response."""

from codecs import BOM_UTF8
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import quote

from .._attempt.attempt import Attempt
from .._base import clock
from .._base.errors import LLMError, StartTimeout, TotalTimeout
from .._base.events import Done
from .._base.status_line import StatusLine
from .._call.blame import hint_of, is_too_long
from .._call.model import Model
from .._call.runner import OnEvent, Runner
from .failures import Break, ErrorResponse, Failure, form_of, passed_on
from .models import Models
from .question import Relayed
from .readers import LastPiece
from .request import SdkRequest
from .tries import Tries, tries_of

# After this many start timeouts, the SDK's next try gets the wider window, as our own retry would.
_TIMEOUTS_BEFORE_LONG_WINDOW = 2
_BINARY_STREAM, _TEXT_STREAM = "application/vnd.amazon.eventstream", "text/event-stream"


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
        """Wait for a first payload or a whole plain answer. `timeout` is the one set on the SDK."""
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
            shown, failed = _to_show(question, call, error)
            is_own = any(failed is each.attempt for each in question.failures)
            form = form_of(shown, failed, request.written.url, is_own=is_own)
            tries.start_timeouts += isinstance(shown, StartTimeout)
            is_worth_it = error.transient or _would_retry_alone(form, failed)
            may_retry = sdk_counts and is_worth_it and _may_retry(call, error, shown, tries, total)
            return Failure(shown, form, may_retry)
        assert call.deciding and call.deciding.attempt.status
        attempt, model = call.deciding.attempt, call.deciding.model
        headers = passed_on(attempt.headers, is_own=model is models[0])
        if request.streaming and model is not models[0]:
            headers["content-type"] = _BINARY_STREAM if request.target.is_bedrock else _TEXT_STREAM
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
            elif type(event) is LastPiece:
                # An SDK closes the stream at the end mark, so that waits until the call has ended.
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


def _to_show(question: Relayed, call: Runner, error: LLMError) -> tuple[LLMError, Attempt | None]:
    """The failure that the SDK raises: its own model's if it can be, as the user's code expects."""
    flight = call.deciding
    if not flight or isinstance(error, TotalTimeout):
        return error, None
    # If a fallback may have had effects at its server, the user must hear of that failure.
    if question.failures and flight.may_be_repeated:
        return question.failures[-1]
    return error, flight.attempt


def _would_retry_alone(form: ErrorResponse | Break, attempt: Attempt | None) -> bool:
    """Without us, an SDK retries any broken connection, and any 5xx that the server lets it."""
    if isinstance(form, Break):
        return True
    return bool(attempt and (attempt.status or 0) >= 500 and "x-should-retry" not in form.headers)


def _may_retry(
    call: Runner, error: LLMError, shown: LLMError, tries: Tries, total: float | None
) -> bool:
    """Whether another try is safe and in time. The call ended with `error`, shown as `shown`."""
    flight = call.deciding
    if isinstance(error, TotalTimeout) or not (flight and flight.may_be_repeated):
        return False
    hint = hint_of(shown)
    if is_too_long(hint, flight.model.policy):
        return False
    return not total or clock.now() + (hint or tries.next_wait) < tries.began + total
