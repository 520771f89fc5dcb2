"""The attempts that a call has running: one, or two until either of them starts its answer."""

from collections.abc import Callable
from math import inf

from .._attempt.attempt import Attempt, News
from .._base import clock
from .._base.errors import Cancelled, LLMError
from .._base.events import AttemptStarted
from .._base.reply import Reply
from .._base.threads import Mailbox
from .._memory.pacer import Turn
from .._protocols.requests.request import Request
from .candidate import Candidate
from .fallbacks import WORTH_WAITING, FallbackQueue
from .overlap import next_overlap
from .report import Report
from .sending import Sent


class Race:
    def __init__(
        self,
        queue: FallbackQueue,
        report: Report,
        inbox: Mailbox[News | None],
        on_start: Callable[[AttemptStarted], None],
        *,
        deliver: bool,
    ) -> None:
        self._queue = queue
        self._report = report
        self._inbox = inbox
        self._on_start = on_start
        self._deliver = deliver
        self._learns_hedge = queue.policy.hedge is True
        self._may_overlap = len(queue.all) > 1 or bool(queue.policy.hedge)
        self.cancelled_at: float | None = None
        #: In the order in which they began.
        self.running: list[Sent] = []
        #: The attempt whose output goes to the caller.
        self.winner: Attempt | None = None
        #: The winner, or else the attempt that failed last.
        self.deciding: Attempt | None = None
        #: The model of the winner, or else of the latest attempt.
        self.latest = queue.all[0]

    def send(self, candidate: Candidate, request: Request, now: float) -> float:
        """Begin an attempt on a model that is ready and has its turn. Returns when to overlap."""
        queue = self._queue
        if self._learns_hedge and not queue.attempts:
            candidate.latency.earn_hedge()
        queue.begin(candidate)
        self.latest, number = candidate, queue.attempts
        sent = Sent(
            number,
            candidate,
            request,
            self._inbox,
            queue.total_due,
            deliver=self._deliver,
            may_overlap=self._may_overlap,
        )
        self.running.append(sent)
        if self.cancelled_at is not None:  # `cancel` came too early to see this attempt
            raise Cancelled("The call was cancelled.")
        sent.start(self._report.trace_headers)
        window, model = sent.attempt.window, candidate.model.endpoint.model
        self._on_start(
            AttemptStarted(number, queue.most_retries, window, model, call_id=self._report.call_id)
        )
        return now if self._may_overlap else inf

    def overlap(self, request: Request, now: float) -> float:
        """Begin another attempt if those running have been silent too long.

        Returns when to look again.
        """
        if not self._may_overlap or any(
            sent.changes_state or not sent.attempt.is_silent for sent in self.running
        ):
            return inf
        plan = next_overlap(self.running, self._queue, request, now)
        if plan is None or now < plan.at:
            return plan.at if plan else inf
        candidate, silent = plan.candidate, self.running[-1].candidate
        if candidate.body is None:
            self._queue.prepare(candidate, request)
            return now  # a large body takes time to build, and the silence may have ended
        turn = Turn(candidate.memory.pacer, now, lambda: None, candidate.turn)
        if wait := turn.wait(now):  # a second attempt never queues for a rate limit
            turn.leave()
            candidate.held_until = now + wait
            return now + min(wait, WORTH_WAITING)
        candidate.turn = turn
        if plan.replaces:
            self._abandon(plan.replaces)
            plan.replaces.lost()
        if candidate is silent and self._queue.attempts == 1:  # a first hedge is not a retry
            self._queue.allow_extra(candidate)
        if self._learns_hedge:  # a rescue is charged too, though it never waits for the budget
            silent.latency.spend_hedge()
        return self.send(candidate, request, now)

    def find(self, attempt: Attempt) -> Sent | None:
        """The attempt's entry, unless it has been abandoned."""
        for sent in self.running:
            if sent.attempt is attempt:
                return sent
        return None

    def won_by(self, winner: Sent) -> None:
        """Hang up on the other attempt, if there is one."""
        self.winner = self.deciding = winner.attempt
        self.latest = winner.candidate
        for loser in self.running.copy():
            if loser is not winner:
                self._abandon(loser)
                if loser.candidate is not winner.candidate:
                    self._queue.refund(loser.candidate)  # the winner may yet fail
                    if loser.attempt.number < winner.attempt.number:
                        loser.lost()

    def retire(self, sent: Sent, outcome: str, result: Reply | LLMError | None = None) -> None:
        """Record an attempt that has its verdict."""
        record = sent.attempt.record(outcome, result)
        self.running.remove(sent)
        if result is not None:
            self.deciding = sent.attempt
        if self.winner is sent.attempt:
            self.winner = None
        self._report.attempt_ended(record, sent.attempt.began, sent.candidate.model)

    def cancel(self) -> None:
        """Hang up, and wake the reader. Safe in any thread, a signal handler or a finalizer."""
        if self.cancelled_at is None:
            self.cancelled_at = clock.now()
        for sent in self.running.copy():
            sent.attempt.hang_up()
            sent.close()  # now, as there may be no reader
        self._inbox.put(None)

    def stop(self, outcome: str) -> Reply | None:
        """End the attempts that are still running, and return what had come of an answer."""
        partial = None
        for sent in self.running.copy():
            self._abandon(sent, outcome)
            partial = partial or sent.attempt.partial()
        return partial

    def _abandon(self, sent: Sent, outcome: str = "abandoned") -> None:
        sent.attempt.stop()
        sent.close()
        self.retire(sent, outcome)
