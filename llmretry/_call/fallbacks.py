"""Which model a call tries next, and when. Pure state: every time is handed in.

Each model is tried once, in order, except that one which is down or resting goes last. Returning to
a model that has failed counts as a retry, and waits out that model's backoff or hint. A permanent
failure drops a model from the call. With a single model, this is plain retrying.
"""

from collections.abc import Callable, Collection, Sequence

from .._attempt.deadlines import due_at
from .._base.errors import ConfigError, LLMError, ProviderError
from .._base.policy import Policy, backoff
from .._protocols.requests.request import Request
from .candidate import Candidate
from .model import Model

#: Seconds of a shared rate limit that are a fair price for keeping the preferred model.
WORTH_WAITING = 0.5


def hint_of(error: LLMError) -> float | None:
    return error.retry_after if isinstance(error, ProviderError) else None


def is_too_long(hint: float | None, policy: Policy) -> bool:
    return bool(hint and policy.retry_after_max is not None and hint > policy.retry_after_max)


class FallbackQueue:
    def __init__(
        self, models: Sequence[Model], now: float, on_skip: Callable[[Model, ConfigError], None]
    ) -> None:
        #: The primary's, which sets the retries, the backoff and the total deadline for all.
        self.policy = models[0].policy
        self.total_due = due_at(now, self.policy.total_timeout)
        self._on_skip = on_skip
        #: Every model, the primary first, including those that have been dropped.
        self.all = [Candidate(model, rank) for rank, model in enumerate(models)]
        self._queue = self.all.copy()
        if len(models) > 1:
            first = next((each for each in self.all if each.claim_first_place(now)), None)
            self._queue.sort(key=lambda each: each is not first and each.health.is_avoided(now))
        #: How many attempts have begun.
        self.attempts = 0
        self.retries_left = self.policy.max_retries
        #: The most attempts that can follow the first.
        self.most_retries = self.retries_left + len(models) - 1

    def next(self, now: float, busy: Collection[Candidate] = ()) -> Candidate | None:
        """The model to try once it is ready, or None if none can be ready before the deadline."""
        usable = [each for each in self._queue if each not in busy and self.can_try(each, now)]
        if len(usable) < 2:
            return usable[0] if usable else None
        # They go in turn, except that one is passed over if it is held back when another can go.
        free = {each: free_at(each, now) for each in usable}
        soonest = min(max(free[each], each.ready_at) for each in usable)
        chosen = next(each for each in usable if free[each] <= soonest)
        for passed_over in usable[: usable.index(chosen)]:
            if self.keeps_last_retry(passed_over, rather_than=chosen):
                return passed_over
        return chosen

    def keeps_last_retry(self, candidate: Candidate, *, rather_than: Candidate) -> bool:
        """Whether both models need the last retry, and `candidate` is the preferred one."""
        both_need_it = self.retries_left < 2 and candidate.is_retry and rather_than.is_retry
        return both_need_it and candidate.rank < rather_than.rank

    def can_try(self, candidate: Candidate, now: float) -> bool:
        return (
            candidate in self._queue
            and (self.retries_left > 0 or not candidate.is_retry or self._is_owed(candidate))
            and max(now, candidate.ready_at, candidate.memory.pacer.opens_at) < self.total_due
        )

    def _is_owed(self, candidate: Candidate) -> bool:
        """Whether it would have had retries left to reach its long window, but for the others."""
        return candidate.may_only_be_slow and candidate.failures <= self.policy.max_retries

    def pass_over(self, candidate: Candidate, now: float, wait: float) -> bool:
        """Whether to leave a model's queue of `wait` seconds for an untried model that is free."""
        other = self.next(now, busy=[candidate]) if wait > WORTH_WAITING else None
        if other is None or not is_fresh(other, now):
            return False
        candidate.held_until = now + wait
        return True

    def prepare(self, candidate: Candidate, request: Request) -> bool:
        """Build a model's request. One that cannot take it is dropped."""
        try:
            candidate.prepare(request)
        except ConfigError as unfit:
            self._on_skip(candidate.model, unfit)
            self.drop(candidate)
            return False
        return True

    def begin(self, candidate: Candidate) -> None:
        """Count an attempt, and the retry that it uses."""
        self.attempts += 1
        if not self.retries_left:  # a retry gets this far only if it is owed
            self.refund(candidate)
        if candidate.is_retry:
            self.retries_left -= 1
        candidate.is_retry = True

    def refund(self, candidate: Candidate) -> None:
        """Let this model's next attempt not count as a retry."""
        if candidate.is_retry:
            self.most_retries += 1
            candidate.is_retry = False

    def allow_extra(self, candidate: Candidate) -> None:
        """Put this model first, for an attempt at once that does not count as a retry."""
        self.refund(candidate)
        self.drop(candidate)
        self._queue.insert(0, candidate)
        candidate.ready_at = 0.0

    def failed(self, candidate: Candidate, error: LLMError, now: float) -> None:
        """Put a model last, behind a wait, or drop it. A hedge on it may have failed already."""
        was_dropped = candidate not in self._queue
        self.drop(candidate)
        candidate.last_error = error
        hint = hint_of(error)
        if error.transient and not was_dropped and not is_too_long(hint, self.policy):
            candidate.failures += 1
            # The models share the retries, so every failure lengthens the backoff. Otherwise a
            # call with a fallback would give up far sooner than one without.
            failures = sum(each.failures for each in self.all)
            # A hint of zero is a wait that was rounded down, and would spend every retry at once.
            wait = hint or backoff(self.policy, failures)
            candidate.ready_at = max(candidate.ready_at, now + wait)
            candidate.held_until = max(candidate.held_until, now + (hint or 0))
            self._queue.append(candidate)

    def drop(self, candidate: Candidate) -> None:
        if candidate in self._queue:
            self._queue.remove(candidate)

    def close(self) -> None:
        """Give up every place at a rate limit."""
        for candidate in self.all:
            if candidate.turn:
                candidate.turn.leave()

    def error_to_raise(self) -> LLMError | None:
        """The latest error, but a transient one before any other: the call might yet succeed."""
        errors = [each.last_error for each in self.all if each.last_error]
        return max(errors, key=lambda error: (error.transient, error.attempt), default=None)


def free_at(candidate: Candidate, now: float) -> float:
    """When the server's hints and its rate limit stop holding a model back."""
    opens_at = candidate.memory.pacer.opens_at
    limited_until = opens_at if opens_at - now > WORTH_WAITING else now
    return max(limited_until, candidate.held_until)


def is_fresh(candidate: Candidate, now: float) -> bool:
    """Whether this call has yet to try a model, and knows no reason to keep away from it."""
    return not (
        candidate.is_retry or candidate.health.is_avoided(now) or free_at(candidate, now) > now
    )
