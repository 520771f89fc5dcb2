"""What a call tells of itself: its attempts' records, log lines, its span and its last event.

Nothing here may hold a key, a prompt or a provider's words, which can quote the prompt.
"""

import logging
import os
from bisect import insort

from .._base.errors import Cancelled, LLMError
from .._base.events import CallEnded, Retrying
from .._base.reply import AttemptRecord, Reply, usage_of
from .._base.text import one_line
from .._protocols.requests.request import Request
from .._providers.endpoint import Endpoint
from .model import Model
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
        # A retry that a progress display shows would appear twice if it were also a warning.
        self._retry_level = logging.INFO if retries_shown else logging.WARNING

    def open(self, primary: Model, request: Request) -> None:
        self._span = start_span(primary, request, self.call_id)

    @property
    def trace_headers(self) -> dict[str, str]:
        return self._span.headers if self._span else {}

    def attempt_ended(self, record: AttemptRecord, began: float, model: Model) -> None:
        insort(self.records, record, key=lambda each: each.attempt)
        if record.first_payload is not None and record.outcome != "abandoned":
            self._first_payload = began + record.first_payload - self._began
        if self._span:
            self._span.add_attempt(record)
        if log.isEnabledFor(logging.DEBUG):
            log.debug(
                "attempt %d on %s at %s: %s after %.3fs, under %s",
                *(record.attempt, record.model, record.host, record.outcome, record.elapsed),
                model.policy,
                extra=log_fields(self.call_id, record),
            )

    def retrying(
        self, failed: int, most: int, to: Model, delay: float, *, planned: bool
    ) -> Retrying:
        """Log that attempt number `failed` is to be followed. A `planned` resend is no warning."""
        record = next(each for each in self.records if each.attempt == failed)
        name = to.endpoint.model
        event = Retrying(len(self.records), most, record.outcome, delay, call_id=self.call_id)
        log.log(
            logging.INFO if planned else self._retry_level,
            "%s: %s, retry %d/%d%s in %.1fs",
            *(record.model, record.outcome, event.attempt, most),
            *("" if name == record.model else f" on {name}", delay),
            extra=log_fields(self.call_id, record),
        )
        return event

    def skipping(self, model: Model, unfit: LLMError) -> None:
        endpoint = model.endpoint
        log.warning(
            "Skipping the fallback %s, which cannot take this request: %s",
            *(endpoint.model, unfit.args[0]),
            extra={"call_id": self.call_id, "model": endpoint.model, "host": endpoint.base.netloc},
        )

    def close(
        self, outcome: Reply | LLMError, last_errors: list[LLMError | None], now: float
    ) -> CallEnded:
        """Complete `outcome` with the attempts and, if several models failed, what each said."""
        attempts = outcome.attempts = tuple(self.records)
        if isinstance(outcome, LLMError):
            if outcome.partial:
                outcome.partial.attempts = attempts
            others = [error for error in last_errors if error and error is not outcome]
            if others and len(last_errors) > 1 and not isinstance(outcome, Cancelled):
                said = (f"[{other.model}: {one_line(other.args[0], 400)}]" for other in others)
                outcome.args = (f"{outcome.args[0]} Other models: {' '.join(said)}",)
        ended = CallEnded(
            "ok" if isinstance(outcome, Reply) else outcome.reason,
            outcome.model if isinstance(outcome, Reply) else None,
            self._first_payload,
            now - self._began,
            attempts,
            attempts[0].usage if len(attempts) == 1 else usage_of(attempts),
            call_id=self.call_id,
        )
        if self._span:
            self._span.end(outcome, ended)
        return ended


def log_fields(call_id: str, record: AttemptRecord) -> dict[str, object]:
    """The attributes of a log record about an attempt."""
    names = "attempt", "model", "host", "status", "request_id", "outcome"
    return {"call_id": call_id} | {name: getattr(record, name) for name in names}


def log_health(endpoint: Endpoint, failure: str | None) -> None:
    """Say that a model has gone down with `failure`, or has come back."""
    fields = {"model": endpoint.model, "host": endpoint.base.netloc}
    if failure:
        log.warning("%s at %s is down (%s)", *fields.values(), failure, extra=fields)
    else:
        log.warning("%s at %s is back", *fields.values(), extra=fields)
