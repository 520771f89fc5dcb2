"""The one retry loop. It runs on the caller's thread, as a generator of events.

Each round takes one piece of news to the `Race`, or else lets it take its next step, and then
yields what that has produced. What to do is decided by the rules in `routing`. This module has the
life of the call around them: waiting, the events of a wait, cancelling, and ending exactly once.
"""

import logging
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, Protocol

from .._attempt.attempt import News, Signal
from .._attempt.monitor import monitor
from .._base import clock
from .._base.errors import Cancelled, ConfigError, LLMError, TotalTimeout
from .._base.events import Done, LifecycleEvent, Waiting
from .._base.reply import Reply
from .._base.scope import Scope
from .._base.threads import check_threads_can_run, is_about_to_fork
from .flight import Flight, placed
from .model import Model
from .question import Question
from .race import Race
from .report import Report

log = logging.getLogger("llmretry")

#: Seconds between `Waiting` events.
TICK = 1.0
# Seconds for which what was read from a shared memory is fresh enough for the next step.
_FRESH = 0.05

OnEvent = Callable[[LifecycleEvent], object]


class Admission(Protocol):
    """A run's leave for one of its calls to have a request in flight."""

    def take(self, wake: Callable[[], None]) -> bool: ...

    def give_up(self) -> None: ...


def checked_on_event(on_event: OnEvent | None) -> OnEvent | None:
    if not (on_event is None or callable(on_event)):
        raise ConfigError("on_event must be a function that takes one event.")
    return on_event


class Runner:
    def __init__(
        self,
        models: Sequence[Model],
        question: Question,
        on_event: OnEvent | None,
        *,
        deliver: bool,
        restart: bool = False,
        retries_shown: bool = False,
        keep_answer: bool = False,
        seat: Admission | None = None,
    ) -> None:
        """`deliver` hands output over as it comes, and `restart` lets a new attempt replace it.

        With `keep_answer`, a cancel does not overrule a response that had ended before it.
        """
        check_threads_can_run()
        now = clock.now()
        self._token, self._on_event, self._keep_answer = question.cancel, on_event, keep_answer
        self._report = Report(now, retries_shown=retries_shown)
        self._race = Race(models, question, self._report, now, deliver=deliver, restart=restart)
        #: Makes the call look again at what it is waiting for. Safe in any thread.
        self.wake = partial(self._race.inbox.put, None)
        self._seat = seat
        self._routes = self._race.routing.routes
        self._shared = [route.known for route in self._routes if route.known.records.store]
        self._scope = Scope(question.cancel, self._race.cancel)
        # Held during a step and during `on_event`, so that `close` does not end the call then.
        self._busy = threading.Lock()
        self._tick_at, self._read_at = now + TICK, -inf
        self._queued_at: float | None = None
        self._verdict: Reply | LLMError | None = None  # which a cancel can still overrule
        self._outcome: Reply | LLMError | None = None

    def events(self) -> Generator[Any, None, None]:
        """Run the call. Closing or dropping this generator hangs up."""
        race, news = self._race, None
        outbox, receive = race.outbox, race.inbox.get
        try:
            self._scope.open()
            self._report.open(self._routes[0].model, race.requests[self._routes[0]])
            while not (self._verdict or self._outcome):
                with self._busy:
                    wake_at = self._step(news)
                while outbox:
                    event = outbox.popleft()
                    if self._on_event and isinstance(event, LifecycleEvent):
                        with self._busy:
                            if self._outcome is None:
                                self._on_event(event)
                    if race.cancelled_at is None:  # or else there may be no further read
                        yield event
                if self._verdict or self._outcome:
                    break
                if self._shared and wake_at > clock.now() and not race.inbox.items:
                    self._write_memory()
                news = receive(max(wake_at - clock.now(), 0))
                # The winner's output needs no step, which keeps each token cheap.
                while news and news[0] is race.flowing and not isinstance(news[1], Signal):
                    for piece in news[1]:
                        if race.cancelled_at is None:
                            yield piece
                    news = receive(TICK)
        except Exception as error:  # from on_event or a validator. It is raised as it is.
            self._verdict = LLMError(f"The call was ended by a {type(error).__name__}.")
            raise
        except BaseException:  # Ctrl-C, or this generator was dropped
            self.cancel()
            raise
        finally:
            try:
                self._end()
            except BaseException:  # Ctrl-C, which must still leave nothing running
                self.cancel()
                self._scope.close()
                raise
            finally:
                race.let_go()
        yield Done(self.result())

    def result(self) -> Reply:
        """The reply or the error, once the call has ended."""
        if isinstance(self._outcome, Reply):
            return self._outcome
        raise self._outcome or Cancelled("The stream was closed before its end.")

    def failed_with(self, error: BaseException) -> bool:
        return error is self._outcome

    @property
    def deciding(self) -> Flight | None:
        """The attempt that is answering, or else the one that failed last."""
        return self._race.deciding

    def last_errors(self) -> list[LLMError | None]:
        """How each model last failed, or None for one that did not."""
        return [route.last_error for route in self._routes]

    def cancel(self) -> None:
        """Hang up, and make the reader raise. Safe in any thread and in a signal handler."""
        self._race.cancel()

    def close(self) -> None:
        """Cancel and end the call now. If its reader is busy, that ends it before it yields."""
        if self._outcome is None:
            self.cancel()
            if not self._busy.locked():
                self._end()

    def _step(self, news: News | None) -> float:
        """Act on `news` and on the time. Returns when to be called again, if no news comes."""
        race = self._race
        try:
            if race.cancelled_at is not None:
                if self._keep_answer:
                    self._hear_ends_before(race.cancelled_at)
                self._verdict = race.reply or Cancelled("The call was cancelled.")
                race.outbox.clear()
                return 0
            self._scope.check_process()
            if news:
                race.hear(*news)
                self._verdict = race.reply
            # The caller may cancel on seeing a retry, and no step is taken on old news.
            if race.outbox or race.reply or (news and race.inbox.items):
                return 0
            return self._advance(clock.now())
        except LLMError as error:
            self._verdict = error
            return 0

    def _advance(self, now: float) -> float:
        race = self._race
        if self._shared and not race.routing.winner and now > self._read_at + _FRESH:
            self._read_memory()
            now = self._read_at = clock.now()
        if race.flights and (race.inbox.items or monitor.get().has_just_resumed(now)):
            due = now + _FRESH  # an answer may be lying unread, so nothing is overdue yet
        elif self._must_wait_for_seat(now):
            due = inf
        else:
            attempts = race.routing.attempts
            due = race.advance(now)
            if self._seat and due > now and self._is_set_aside():
                self._seat.give_up()
            if race.routing.attempts > attempts and len(race.flights) == 1:
                self._tick_at, self._queued_at = now + TICK, None
        is_queued = not race.flights and due > now and any(r.is_at_gate for r in self._routes)
        if is_queued and self._queued_at is None:
            self._queued_at = self._tick_at = now
        if now >= self._tick_at:
            self._tell_of_wait(now, due)
        return min(due, self._tick_at)

    def _is_set_aside(self) -> bool:
        """Whether it waits out a refusal, with nobody in line behind it and no deadline."""
        race = self._race
        if race.flights or race.routing.total_due < inf:
            return False
        refused = [route for route in self._routes if route.limited_at is not None]
        return any(not (r.is_at_gate and r.gate) or r.gate.is_set_aside for r in refused)

    def _must_wait_for_seat(self, now: float) -> bool:
        backoff = self._race.backoff
        is_resting = backoff and now < backoff.began + backoff.length - 1e-3  # which is rounded
        return bool(self._seat and not is_resting and not self._seat.take(self.wake))

    def _read_memory(self) -> None:
        for records in {known.records for known in self._shared}:
            knowns = [known for known in self._shared if known.records is records]
            records.read([knowns[0].drains, *(cell for known in knowns for cell in known.cells)])

    def _write_memory(self) -> None:
        for known in self._shared:
            known.records.write()

    def _tell_of_wait(self, now: float, due: float) -> None:
        race, waiting, self._tick_at = self._race, None, now + TICK
        if race.flights:
            # Each attempt is asked, as that also checks its deadline. The first has waited longest.
            waits = {f.sent: f.attempt.waiting(now, TICK / 2) for f in race.flights.values()}
            waiting = waits[race.routing.winner or next(iter(waits))]
        elif self._queued_at is not None:
            waiting = Waiting("rate_limit", now - self._queued_at, due - self._queued_at)
        elif race.backoff and now - race.backoff.began > TICK / 2:
            waiting = Waiting("backoff", now - race.backoff.began, race.backoff.length)
        if waiting:
            race.outbox.append(replace(waiting, call_id=self._report.call_id))

    def _hear_ends_before(self, time: float) -> None:
        for attempt in list(self._race.flights):
            if attempt.ended is not None and attempt.ended < time and not self._race.reply:
                self._race.hear(attempt, Signal.OVER)

    def _end(self) -> None:
        """Stop all that is under way and settle the outcome, once."""
        with self._busy:
            if self._outcome is not None:
                return
            race, outcome, token = self._race, self._verdict, self._token
            # A token reads as cancelled a moment before it has told each of its calls.
            is_cancelled = race.cancelled_at is not None or (token and token.cancelled)
            if outcome is None or (is_cancelled and not self._keep_answer):
                so_far = outcome.partial if isinstance(outcome, LLMError) else outcome
                outcome = Cancelled("The call was cancelled.", partial=so_far)
            latest = race.deciding or next(reversed(race.flights.values()), None)
            is_for_all = isinstance(outcome, Cancelled | TotalTimeout)
            so_far = race.stop(
                outcome.reason if isinstance(outcome, LLMError) and is_for_all else "abandoned",
                may_stay=isinstance(outcome, Reply) and not (is_cancelled or is_about_to_fork()),
            )
            if isinstance(outcome, LLMError) and outcome.model is None:  # the call's own error
                outcome.partial = outcome.partial or so_far
                placed(outcome, (latest or self._routes[0]).model, race.routing.attempts)
            ended = self._report.close(
                outcome, self.last_errors(), race.deciding, is_heard=bool(self._on_event)
            )
            self._outcome = outcome
        self._scope.close()
        if self._scope.is_inherited:
            return
        self._write_memory()
        if self._on_event and ended:
            try:
                self._on_event(ended)
            except Exception:  # the answer has been paid for, and the error is the call's own
                log.exception(
                    "on_event failed at the end of a call", extra={"call_id": ended.call_id}
                )
