"""The one retry loop. It runs on the caller's thread, as a generator of events.

Each round of the loop takes one piece of news from the inbox, does what has come due, and waits
for more. A call is always in one of three states:

* **Between attempts.** It has chosen the next model, and waits for its backoff and rate limit.
* **Waiting for a start.** One attempt runs, or two. The first to start wins, and the other ends.
* **Following the winner.** Its output goes to the caller.

A failure leads to another attempt unless the caller has output that it cannot take back, the
server would do something twice, such as run a tool, or the failure is itself an answer, such as a
refusal.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

from .._attempt.attempt import Attempt, News, Signal
from .._attempt.deadlines import total_timeout
from .._base import clock
from .._base.errors import (
    Cancelled,
    ConfigError,
    InvalidOutput,
    LLMError,
    RateLimited,
    Timeout,
    TotalTimeout,
)
from .._base.events import (
    Done,
    Event,
    LifecycleEvent,
    Restarted,
    TimedOut,
    Waiting,
)
from .._base.reply import Reply
from .._base.scope import Scope
from .._base.threads import Mailbox, check_threads_can_run
from .._memory.pacer import Turn
from .._protocols.requests.request import Request
from .candidate import Candidate
from .fallbacks import FallbackQueue
from .model import Model
from .race import Race
from .report import Report
from .sending import Sent, ends_the_call

#: Seconds between `Waiting` events.
TICK = 1.0

OnEvent = Callable[[LifecycleEvent], object]


def checked_on_event(on_event: OnEvent | None) -> OnEvent | None:
    if not (on_event is None or callable(on_event)):
        raise ConfigError("on_event must be a function that takes one event.")
    return on_event


class Runner:
    def __init__(
        self,
        models: Sequence[Model],
        request: Request,
        on_event: OnEvent | None,
        *,
        deliver: bool,
        restart: bool = False,
        retries_shown: bool = False,
        keep_answer: bool = False,
    ) -> None:
        """`deliver` hands output over as it comes, and `restart` lets a new attempt replace it.

        With `keep_answer`, a cancel does not overrule a response that had ended before it.
        """
        check_threads_can_run()
        self._request = request
        self._on_event = on_event
        self._restart = restart
        self._keep_answer = keep_answer
        now = clock.now()
        self._report = Report(now, retries_shown=retries_shown)
        self._queue = FallbackQueue(models, now, self._report.skipping)
        self._inbox: Mailbox[News | None] = Mailbox()
        self._events: deque[LifecycleEvent] = deque()  # to be yielded after this step
        self._race = Race(
            self._queue, self._report, self._inbox, self._events.append, deliver=deliver
        )
        self._scope = Scope(request.cancel, self._race.cancel)
        # Held during a step and during `on_event`, so that `close` does not end the call then.
        self._busy = threading.Lock()
        self._tick_at = now + TICK

        # Between attempts: the model that is next, and the wait that is under way.
        self._next: Candidate | None = None
        self._backoff: tuple[float, float] | None = None  # when it began, and its length
        self._queued_at: float | None = None

        self._delivered = False
        self._held: Sequence[Any] = ()  # the output of a plain answer
        self._verdict: Reply | LLMError | None = None  # which a cancel can still overrule
        self._outcome: Reply | LLMError | None = None
        try:
            self._queue.all[0].prepare(request)
        except ConfigError as error:
            raise _placed(error, self._queue.all[0]) from error.__cause__

    def events(self) -> Generator[Event, None, None]:
        """Run the call. Closing or dropping this generator hangs up."""
        race, receive, news = self._race, self._inbox.get, None
        try:
            self._scope.open()
            self._report.open(race.latest.model, self._request)
            while not (self._verdict or self._outcome):
                with self._busy:
                    wake_at = self._step(news)
                while self._events:
                    event = self._events.popleft()
                    if self._on_event:
                        with self._busy:
                            if self._outcome is None:
                                self._on_event(event)
                    if race.cancelled_at is None:  # or else there may be no further read
                        yield event
                news = None if self._verdict else receive(max(wake_at - clock.now(), 0))
                # The winner's output needs no step, which keeps each token cheap.
                while news and news[0] is race.winner and not isinstance(output := news[1], Signal):
                    self._delivered = True
                    for piece in output:
                        if race.cancelled_at is None:
                            yield piece
                    news = receive(TICK)
            for piece in self._held:
                if race.cancelled_at is None:
                    yield piece
        except Exception as error:  # from on_event or a validator. It is raised as it is.
            self._verdict = LLMError(f"The call was ended by a {type(error).__name__}.")
            raise
        except BaseException:  # Ctrl-C, or this generator was dropped
            self.cancel()
            raise
        finally:
            self._end()
            self._inbox.items.clear()  # an attempt and its unread news would keep each other alive
        yield Done(self.result())

    def result(self) -> Reply:
        """The reply or the error, once the call has ended."""
        if isinstance(self._outcome, Reply):
            return self._outcome
        raise self._outcome or Cancelled("The stream was closed before its end.")

    def failed_with(self, error: BaseException) -> bool:
        return error is self._outcome

    @property
    def deciding_attempt(self) -> Attempt | None:
        """The attempt that is answering, or else the one that failed last."""
        return self._race.deciding

    def last_errors(self) -> list[LLMError | None]:
        """How each model last failed, or None for one that did not."""
        return [candidate.last_error for candidate in self._queue.all]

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
                self._verdict = self._verdict or Cancelled("The call was cancelled.")
                self._events.clear()
                return 0
            self._scope.check_process()
            if news:
                self._hear(*news)
            if self._events or self._verdict:  # the caller may cancel on seeing a retry
                return 0
            now = clock.now()
            due = race.overlap(self._request, now) if race.running else self._begin_next(now)
            if now >= self._tick_at:
                self._tell_of_wait(now, due)
            return min(due, self._tick_at)
        except LLMError as error:
            self._verdict = error
            return 0

    def _begin_next(self, now: float) -> float:
        """Begin an attempt, if its waits are over. Returns when to look again."""
        queue = self._queue
        candidate = self._next = self._next or self._choose(now)
        if now < candidate.ready_at:
            return candidate.ready_at
        self._backoff = None
        if self._queued_at is None or candidate.turn is None:
            wake = partial(self._inbox.put, None)
            candidate.turn = Turn(candidate.memory.pacer, now, wake, candidate.turn)
        wait = candidate.turn.wait(now) if queue.can_try(candidate, now) else inf
        if not wait:
            if self._delivered:
                self._delivered = False
                self._events.append(Restarted(call_id=self._report.call_id))
            self._next, self._queued_at, self._tick_at = None, None, clock.now() + TICK
            return self._race.send(candidate, self._request, now)
        if wait == inf or queue.pass_over(candidate, now, wait):  # another model may do
            candidate.turn.leave()
            self._next, self._queued_at = self._choose(now), None
            return now
        if self._queued_at is None:
            self._queued_at = self._tick_at = now
        return min(now + wait, queue.total_due)

    def _choose(self, now: float) -> Candidate:
        """The model to try next. If there is none, raises the error that ends the call."""
        queue = self._queue
        while candidate := queue.next(now):
            if queue.prepare(candidate, self._request):
                return candidate
        error = queue.error_to_raise()
        pause = min(each.memory.pacer.opens_at for each in queue.all) - now
        if self._queued_at is not None or (error is None and pause > 0):
            raise RateLimited(
                "The call gave up waiting for its turn at the server's rate limit. "
                "Try again later, or send fewer requests.",
                retry_after=pause if pause > 0 else None,
            )
        raise error or total_timeout(queue.policy)

    def _tell_of_wait(self, now: float, due: float) -> None:
        self._tick_at = now + TICK
        waiting = None
        if running := self._race.running:
            # Each attempt is asked, as that also checks its deadline. The first has waited longest.
            waiting, *_ = [sent.attempt.waiting(now, TICK / 2) for sent in running]
        elif self._backoff:
            waiting = Waiting("backoff", now - self._backoff[0], self._backoff[1])
        elif self._queued_at is not None:
            waiting = Waiting("rate_limit", now - self._queued_at, due - self._queued_at)
        if waiting:
            self._events.append(replace(waiting, call_id=self._report.call_id))

    def _hear(self, attempt: Attempt, news: object) -> None:
        """Act on an attempt's start or its end. News of one that was abandoned is dropped."""
        race = self._race
        if (sent := race.find(attempt)) is None:
            return
        if news is Signal.STARTED:
            race.won_by(sent)
            sent.responded(whole=False)
            return
        outcome = attempt.outcome()
        if isinstance(outcome, Reply):
            race.won_by(sent)
            sent.responded(whole=True)
            outcome = self._parsed(outcome, attempt)
        try:
            if isinstance(outcome, Reply):
                race.retire(sent, "ok", outcome)
                self._held, self._verdict = attempt.held_output(), outcome
            else:
                race.retire(sent, outcome.reason, outcome)
                self._recover(sent, _placed(outcome, sent.candidate, attempt.number))
        finally:
            sent.close()  # last, as the pacer must first hear of a 429

    def _hear_ends_before(self, time: float) -> None:
        for sent in self._race.running.copy():
            if sent.attempt.ended is not None and sent.attempt.ended < time:
                self._hear(sent.attempt, Signal.OVER)

    def _parsed(self, reply: Reply, attempt: Attempt) -> Reply | LLMError:
        if self._request.output and not reply.tool_calls:
            try:
                reply.parsed = self._request.output.validate(reply, attempt.answer())
            except LLMError as error:
                error.partial, error.headers = reply, reply.headers
                return error
        return reply

    def _recover(self, sent: Sent, error: LLMError) -> None:
        """Plan what follows a failure, or raise it if nothing may."""
        attempt, candidate, queue, now = sent.attempt, sent.candidate, self._queue, clock.now()
        if attempt.timed_out and isinstance(error, Timeout):
            call_id = self._report.call_id
            self._events.append(TimedOut(attempt.timed_out, error.limit or 0, call_id=call_id))
        may_resend = (self._restart or not self._delivered) and sent.may_be_repeated
        is_mended = may_resend and self._mend_request(sent, error)
        if is_mended:
            queue.allow_extra(candidate)
            candidate.last_error = error
        else:
            queue.failed(candidate, error, now)
            retrying = may_resend and candidate.failures <= queue.policy.max_retries
            sent.failed(error, queue.policy, retrying=retrying)
            if not may_resend or ends_the_call(error) or isinstance(error, TotalTimeout):
                raise error
        if self._race.running:  # the other attempt goes on
            return
        self._next = chosen = self._choose(now)
        delay = round(max(chosen.ready_at - now, 0), 6)  # so that a hint is shown as it was given
        self._backoff, self._tick_at = (now, delay), now + TICK
        self._events.append(
            self._report.retrying(
                attempt.number, queue.most_retries, chosen.model, delay, planned=is_mended
            )
        )

    def _mend_request(self, sent: Sent, error: LLMError) -> bool:
        """Change the request, if that can mend this failure: with a correction, or another form."""
        if not isinstance(error, InvalidOutput):
            return sent.adapt(error)
        if not (self._request.reask and error.partial and not error.partial.output_limited):
            return False
        self._request = self._request.reasked(error.partial, error)
        for candidate in self._queue.all:
            candidate.body = None
        return True

    def _end(self) -> None:
        """Stop all that is under way and settle the outcome, once."""
        with self._busy:
            if self._outcome is not None:
                return
            race, outcome, token = self._race, self._verdict, self._request.cancel
            # A token reads as cancelled a moment before it has told each of its calls.
            is_cancelled = race.cancelled_at is not None or (token and token.cancelled)
            if outcome is None or (is_cancelled and not self._keep_answer):
                so_far = outcome.partial if isinstance(outcome, LLMError) else outcome
                outcome = Cancelled("The call was cancelled.", partial=so_far)
            if isinstance(outcome, LLMError):
                is_for_all = isinstance(outcome, Cancelled | TotalTimeout)
                so_far = race.stop(outcome.reason if is_for_all else "abandoned")
                if outcome.model is None:  # it is the call's error, and not one attempt's
                    outcome.partial = outcome.partial or so_far
                    _placed(outcome, race.latest, self._queue.attempts)
            self._queue.close()
            ended = self._report.close(outcome, self.last_errors(), clock.now())
            self._outcome = outcome
        self._scope.close()
        if self._on_event and not self._scope.is_inherited:
            self._on_event(ended)


def _placed(error: LLMError, candidate: Candidate, attempt: int = 0) -> LLMError:
    """`error`, marked with the model and the attempt that it came from."""
    endpoint = candidate.model.endpoint
    error.provider, error.protocol = endpoint.label or endpoint.name, endpoint.protocol_name
    error.model, error.attempt = endpoint.model, attempt
    return error
