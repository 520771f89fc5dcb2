"""What a call tells of itself: its attempts' records, log lines, its span and its last event.

Nothing here may hold a key, a prompt or a provider's words, which can quote the prompt.
"""

import logging
import os
from bisect import insort

from .._base import clock
from .._base.errors import Cancelled, LLMError
from .._base.events import CallEnded, Retrying
from .._base.reply import AttemptRecord, Reply, usage_of
from .._base.text import one_line
from .flight import Flight
from .model import Model
from .question import ModelRequest
from .route import Route
from .tracing import Span, start_span

log = logging.getLogger("llmretry")


class Report:
    def __init__(self, began: float, *, retries_shown: bool) -> None:
        self.call_id = os.urandom(8).hex()
        #: In the order in which the attempts began.
        self.records: list[AttemptRecord] = []
        self._began = began
        self._first_payload: float | None = None
        self._span: Span | None = None
        self._overtaken: Flight | None = None  # the first attempt that was given up as overdue
        # A retry that a progress display shows would appear twice if it were also a warning.
        self._retry_level = logging.INFO if retries_shown else logging.WARNING

    def open(self, primary: Model, request: ModelRequest) -> None:
        self._span = start_span(primary, request, self.call_id)

    @property
    def trace_headers(self) -> dict[str, str]:
        return self._span.headers if self._span else {}

    def attempt_ended(self, record: AttemptRecord, flight: Flight) -> None:
        insort(self.records, record, key=lambda each: each.attempt)
        if record.first_payload is not None and record.outcome != "abandoned":
            self._first_payload = flight.sent.at + record.first_payload - self._began
        if flight.sent.is_overdue and record.outcome == "abandoned":
            self._overtaken = self._overtaken or flight
        if self._span:
            self._span.add_attempt(record)
        if log.isEnabledFor(logging.DEBUG):
            log.debug(
                "attempt %d on %s at %s: %s after %.3fs, under %s",
                *(record.attempt, record.name, record.host, record.outcome, record.elapsed),
                flight.model.policy,
                extra=log_fields(self.call_id, record),
            )

    def retrying(
        self, failed: int, most: int, to: Model, delay: float, *, planned: bool
    ) -> Retrying:
        """Log that attempt number `failed` is to be followed. A `planned` resend is no warning."""
        record = next(each for each in self.records if each.attempt == failed)
        name = to.name
        event = Retrying(len(self.records), most, record.outcome, delay, call_id=self.call_id)
        log.log(
            logging.INFO if planned else self._retry_level,
            "%s: %s, retry %d/%d%s in %.1fs",
            *(record.name, record.outcome, event.attempt, most),
            *("" if name == record.name else f" on {name}", delay),
            extra=log_fields(self.call_id, record),
        )
        return event

    def skipping(self, model: Model, unfit: LLMError) -> None:
        log.warning(
            "Skipping the fallback %s, which cannot take this request: %s",
            *(model.name, unfit.args[0]),
            extra={"call_id": self.call_id, **_fields_of(model)},
        )

    def close(
        self,
        outcome: Reply | LLMError,
        last_errors: list[LLMError | None],
        deciding: Flight | None,
        *,
        is_heard: bool,
    ) -> CallEnded | None:
        """Complete `outcome` with the attempts and, if several models failed, what each said.

        Returns the call's last event, if that `is_heard` by anyone.
        """
        attempts = outcome.attempts = tuple(self.records)
        if isinstance(outcome, LLMError):
            if outcome.partial:
                outcome.partial.attempts = attempts
            others = [error for error in last_errors if error and error is not outcome]
            if others and len(last_errors) > 1 and not isinstance(outcome, Cancelled):
                said = (f"[{other.model}: {one_line(other.args[0], 400)}]" for other in others)
                outcome.args = (f"{outcome.args[0]} Other models: {' '.join(said)}",)
        answerer = deciding.model if deciding and isinstance(outcome, Reply) else None
        if answerer and self._overtaken and self._overtaken.model is not answerer:
            self._overtaking(self._overtaken, answerer)
        if not (is_heard or self._span):
            return None
        ended = CallEnded(
            "ok" if isinstance(outcome, Reply) else outcome.reason,
            outcome.model if isinstance(outcome, Reply) else None,
            self._first_payload,
            clock.now() - self._began,
            attempts,
            attempts[0].usage if len(attempts) == 1 else usage_of(attempts),
            answerer.name if answerer else None,
            call_id=self.call_id,
        )
        if self._span:
            self._span.end(outcome, ended, deciding)
        return ended

    def _overtaking(self, silent: Flight, answerer: Model) -> None:
        """A process that makes one call cannot learn that its primary is only slow."""
        log.log(
            self._retry_level,
            "%s was silent for %.0fs, so %s answered in its place. If it is only slow, set "
            "start_timeout or memory to keep its answers.",
            *(silent.model.name, silent.sent.overdue_at - silent.sent.at, answerer.name),
            extra={"call_id": self.call_id, **_fields_of(silent.model)},
        )


def log_fields(call_id: str, record: AttemptRecord) -> dict[str, object]:
    """The attributes of a log record about an attempt."""
    names = "attempt", "model", "host", "status", "request_id", "outcome"
    # A log record has a name of its own, which is its logger's.
    return {"call_id": call_id, "client": record.name} | {
        name: getattr(record, name) for name in names
    }


def log_health(route: Route) -> None:
    """Say that a model has gone down or has come back, if this process has not said so yet."""
    known, model = route.known, route.model
    for holder, cell in (known.model, known.health), (known, known.key_health):
        if holder.is_said_to_be_down == bool(cell.value.down):
            continue
        with known.records.lock:
            down = cell.value.down
            is_news, holder.is_said_to_be_down = holder.is_said_to_be_down != bool(down), bool(down)
        if is_news:
            state = f"down ({down})" if down else "back"
            host = model.endpoint.base.netloc
            log.warning("%s at %s is %s", model.name, host, state, extra=_fields_of(model))


def _fields_of(model: Model) -> dict[str, object]:
    return {"client": model.name, "model": model.endpoint.model, "host": model.endpoint.base.netloc}
