"""Drives the routing rules with real attempts: it carries out their steps, and brings them news."""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple

from .._attempt.attempt import Attempt, News, Signal
from .._base import clock
from .._base.errors import Cancelled, ConfigError, LLMError, Timeout
from .._base.events import AttemptStarted, Restarted, TimedOut
from .._base.reply import Reply
from .._base.threads import Mailbox
from .flight import Flight, placed
from .leftovers import Leftovers
from .model import Model
from .question import ModelRequest, Question
from .report import Report, log_health
from .route import Route, Sent
from .routing import Prepare, Routing, Wait


class Backoff(NamedTuple):
    began: float
    length: float


class Race:
    def __init__(
        self,
        models: Sequence[Model],
        question: Question,
        report: Report,
        now: float,
        *,
        deliver: bool,
        restart: bool,
    ) -> None:
        self.inbox: Mailbox[News | None] = Mailbox()
        is_low = (question.priority or models[0].priority) == "low"
        self.routing = Routing(models, now, partial(self.inbox.put, None), is_low=is_low)
        #: Lifecycle events and output, in the order in which the caller is to get them.
        self.outbox: deque[Any] = deque()
        self.flights: dict[Attempt, Flight] = {}
        #: The winner, once its output goes straight to the caller.
        self.flowing: Attempt | None = None
        #: The attempt that is answering, or else the one that failed last, or else the latest.
        self.deciding: Flight | None = None
        #: The wait after the latest failure, until the next attempt is sent.
        self.backoff: Backoff | None = None
        self.reply: Reply | None = None
        self.cancelled_at: float | None = None
        self.may_race = len(models) > 1 or bool(models[0].policy.hedge)
        self.requests: dict[Route, ModelRequest] = {}
        self._question, self._report = question, report
        self._deliver, self._restart = deliver, restart
        self._shown: Flight | None = None  # the latest whose output the caller has been given
        self._leftovers: Leftovers | None = None
        primary = self.routing.routes[0]
        try:
            self._prepare(primary, question.request_for(primary.model))
        except ConfigError as error:
            raise placed(error, primary.model) from error.__cause__

    def advance(self, now: float) -> float:
        """Take the next step. Returns when to come back, or raises the call's error."""
        for flight in self.flights.values():
            if flight.attempt.started is not None and not flight.sent.has_begun:
                if self.may_race or self._deliver:
                    return inf  # the news is on its way
                self.routing.began(flight.sent, flight.attempt.started)
            elif (flight.attempt.status or 0) >= 300:
                return inf  # and so is this failure
        step = self.routing.next_step(now)
        if self.may_race:
            for route in self.routing.routes:
                log_health(route)
        if isinstance(step, Sent):
            self._send(step)
            return now if self.may_race else inf
        if isinstance(step, Wait):
            return step.until
        if not isinstance(step, Prepare):
            raise step
        try:
            self._prepare(step.route, self._question.request_for(step.route.model))
        except ConfigError as unfit:
            self._report.skipping(step.route.model, unfit)
            step.route.is_dropped = True
        return now  # a large body takes time to build, and there may be news

    def hear(self, attempt: Attempt, news: Signal | Sequence[Any]) -> None:
        """Act on an attempt's news. Raises the error that ends the call."""
        if (flight := self.flights.get(attempt)) is None:
            return  # it was abandoned
        if news is Signal.STARTED:
            assert attempt.started is not None
            self._abandon(self.routing.began(flight.sent, attempt.started))
        elif news is Signal.OVER:
            self._conclude(flight)
        else:
            flight.backlog += news
        if (winner := self.routing.winner) and self.reply is None:
            self._show(self._flight_of(winner))
        if self.may_race:
            log_health(flight.sent.route)

    def cancel(self) -> None:
        """Hang up, and wake the reader. Safe in any thread, a signal handler or a finalizer."""
        if self.cancelled_at is None:
            self.cancelled_at = clock.now()
        for flight in self.flights.copy().values():
            flight.hang_up()
        for route in self.routing.routes:
            if route.gate:
                route.gate.leave_turn()
        if self._leftovers:
            self._leftovers.cancel()
        self.inbox.put(None)

    def stop(self, reason: str, *, may_stay: bool) -> Reply | None:
        """End what is still under way, and return what had come of an answer."""
        so_far, now = None, clock.now()
        for route in self.routing.routes:
            route.leave_gate()
        if may_stay and self.flights:
            self._leftovers = Leftovers(self.inbox, self._question.cancel)
        for flight in list(self.flights.values()):
            if self._leftovers and self._leftovers.adopt(flight, now):
                self._retire(flight, reason)
            else:
                flight.stop()
                self._retire(flight, reason)
                if so_far is None or flight is self.deciding:
                    so_far = flight.attempt.partial() or so_far
        return so_far

    def let_go(self) -> None:
        """The call has ended, and its inbox is read no more."""
        self.inbox.items.clear()  # an attempt and its unread news would keep each other alive
        if self._leftovers:
            if self.cancelled_at is not None:  # `cancel` may have come too early to see them
                self._leftovers.cancel()
            self._leftovers.watch()

    def _prepare(self, route: Route, request: ModelRequest) -> None:
        self.requests[route] = request
        route.terms, route.demand = request.terms, request.demand

    def _send(self, sent: Sent) -> None:
        routing, request, model = self.routing, self.requests[sent.route], sent.route.model
        flight = Flight(
            sent,
            request,
            self.inbox,
            routing.total_due,
            deliver=self._deliver,
            may_race=self.may_race,
        )
        self.flights[flight.attempt], self.backoff = flight, None
        if self.cancelled_at is not None:  # `cancel` came too early to see this attempt
            raise Cancelled("The call was cancelled.")
        self._take_back_unless_continued_by(flight)
        self.outbox.append(
            AttemptStarted(
                sent.number,
                routing.most_retries,
                flight.attempt.window,
                model.endpoint.model,
                model.name,
                call_id=self._report.call_id,
            )
        )
        flight.start(self._report.trace_headers)  # last, or its worker would wait for the GIL

    def _show(self, flight: Flight, *, is_whole: bool = False) -> None:
        """Give the caller what the winner has written so far."""
        self.deciding = flight
        goes_on = flight.request.goes_on and self._deliver
        if not (flight.backlog or (goes_on and is_whole)):
            return
        if not flight.is_shown:
            self._take_back_unless_continued_by(flight)
            if goes_on and self._shown is None:
                self.outbox += flight.request.earlier_output()
            flight.is_shown, self._shown, self.flowing = True, flight, flight.attempt
            if not self._restart:
                self._abandon(self.routing.commit())
        self.outbox += flight.backlog
        flight.backlog.clear()

    def _take_back_unless_continued_by(self, flight: Flight) -> None:
        shown = self._shown
        if shown and not (flight.request.goes_on and flight.sent.route is shown.sent.route):
            self._shown = None
            self.outbox.append(Restarted(call_id=self._report.call_id))
            self._start_over(shown.sent.route)

    def _start_over(self, route: Route) -> None:
        """A request that goes on from earlier output is of no use once that is taken back."""
        if self.requests[route].goes_on:
            self._prepare(route, self._question.request_for(route.model))

    def _conclude(self, flight: Flight) -> None:
        attempt, sent, routing = flight.attempt, flight.sent, self.routing
        outcome = attempt.outcome()
        assert attempt.ended is not None
        if not sent.has_begun and (attempt.started is not None or isinstance(outcome, Reply)):
            if isinstance(outcome, Reply) and routing.committed in (None, sent.route):
                sent.route.learn_of_beginning(sent, attempt.started or attempt.ended)
            else:
                self._abandon(routing.began(sent, attempt.started or attempt.ended))
                if attempt not in self.flights:
                    return
        if isinstance(outcome, Reply):
            sent.gate.settle(outcome.usage, attempt.ended)
            try:
                reply = flight.request.result(outcome, attempt)
            except LLMError as error:
                outcome = error
            else:
                self._abandon(routing.answered(sent))
                self._retire(flight, "ok", outcome)
                flight.backlog += attempt.reader.take()  # a plain answer's, held until it was whole
                self._show(flight, is_whole=True)
                self.reply = reply
                return
        elif leg := flight.request.next_leg(attempt):
            self._go_on(flight, leg, outcome)
            return
        self._retire(flight, outcome.reason, outcome)
        try:
            self._recover(flight, flight.explained(outcome))
        finally:
            sent.gate.leave_turn()  # last, as the pacer must first hear of a 429

    def _go_on(self, flight: Flight, leg: ModelRequest, ending: LLMError) -> None:
        """Plan the next leg of an answer. The one that has ended is no failure."""
        attempt, sent = flight.attempt, flight.sent
        sent.gate.settle(attempt.reply_so_far().usage, clock.now())
        sent.gate.leave_turn()
        self._retire(flight, "ok")
        self._follow(flight, leg, ending)

    def _follow(self, flight: Flight, request: ModelRequest, error: LLMError) -> None:
        """Have `request` follow `flight` on its model, at once and with no retry."""
        route = flight.sent.route
        if request.goes_on and self._shown and self._shown.sent.route is route:
            self.outbox += flight.attempt.reader.take()  # whitespace alone is not yet handed over
        self._prepare(route, request)
        self._abandon(self.routing.mended(flight.sent, error))

    def _recover(self, flight: Flight, error: LLMError) -> None:
        """Plan what follows a failure, or raise it if nothing may."""
        attempt, sent, routing, now = flight.attempt, flight.sent, self.routing, clock.now()
        call_id = self._report.call_id
        if attempt.timed_out and isinstance(error, Timeout):
            self.outbox.append(TimedOut(attempt.timed_out, error.limit or 0, call_id=call_id))
        if routing.winner in (None, sent):
            self.deciding, self.flowing = flight, None
        is_final = (flight.is_shown and not self._restart) or not flight.may_be_repeated
        mended = flight.request.replacement(error, attempt)
        if mended and (is_final or routing.committed) and not mended.goes_on:
            mended = None  # it would begin the answer again
        if mended:
            self._follow(flight, mended, error)
        elif routing.failed(sent, error, flight.blame(error), now, final=is_final):
            if self.may_race:
                log_health(sent.route)
            raise error
        elif flight.is_shown:
            self._start_over(sent.route)
        if not self.flights and (retry := routing.next_retry(now)):
            route, delay = retry[0], round(retry[1], 6)  # so that a hint is shown as it was given
            self.backoff = Backoff(now, delay)
            self.outbox.append(
                self._report.retrying(
                    sent.number, routing.most_retries, route.model, delay, planned=bool(mended)
                )
            )

    def _flight_of(self, sent: Sent) -> Flight:
        return next(flight for flight in self.flights.values() if flight.sent is sent)

    def _abandon(self, attempts: Iterable[Sent]) -> None:
        for flight in map(self._flight_of, attempts):
            flight.stop()
            self._retire(flight, "abandoned")

    def _retire(self, flight: Flight, outcome: str, result: Reply | LLMError | None = None) -> None:
        record = flight.record(outcome, result, clock.now())
        del self.flights[flight.attempt]
        self._report.attempt_ended(record, flight)
