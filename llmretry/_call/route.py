"""One model's part in one call: its retries, its start window, and what its attempts teach.

Every time is handed in.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from .._base.errors import LLMError, RateLimited, StartTimeout, Timeout, TotalTimeout
from .._base.policy import Policy, backoff
from .._memory.gate import LOW_PATIENCE, Gate
from .._memory.health import Health
from .._memory.ledger import Demand
from .blame import Blame, hint_of, is_too_long
from .effects import Effects
from .model import Model

#: Seconds of silence after which another model is asked too. It is half of gunicorn's timeout.
PATIENCE = 15.0
#: How long a request on the half-price tier may wait in the provider's queue.
FLEX_WINDOW = 900.0
_TIMEOUTS_BEFORE_LONG_WINDOW = 2
_STARTS_THAT_WIDEN = 8  # so many quick answers in a row give a wider window up again


class CallTerms(NamedTuple):
    """What holds for all the models of a call."""

    began: float
    total_due: float
    #: Whether its priority is low.
    is_low: bool
    #: Makes the driver ask again, when the call's turn at a limit has come early.
    wake: Callable[[], None]


class Terms(NamedTuple):
    """What the rules need to know of a request."""

    effects: Effects = Effects.NONE
    #: Whether the model is expected to reason without a sign of it.
    is_silent: bool = False
    is_flex: bool = False


@dataclass(eq=False, slots=True)
class Sent:
    """One attempt, as the rules see it."""

    number: int
    route: "Route"
    terms: Terms
    gate: Gate
    at: float
    #: The deadlines that it is under.
    policy: Policy
    #: When its silence has lasted too long, unless its model is found down before that.
    overdue_at: float
    has_begun: bool = False
    is_overdue: bool = False
    is_hedged: bool = False

    @property
    def window(self) -> float:
        """The time that it has to begin in."""
        policy = self.policy
        return (policy.start_timeout if self.route.streams else policy.request_timeout) or inf

    def outlive_call(self, hang_up: Callable[[], None], now: float) -> bool:
        """Whether it may stay after its call, in place of any earlier attempt on its model.

        An old attempt shows how slow a model is, and a new one that it is back. So each keeps the
        one place for half of its window at most.
        """
        until = self.at + min(self.window / 2, 2 * PATIENCE)
        return self.route.known.model.keep_leftover(until, hang_up, now)


class Route:
    def __init__(self, model: Model, call: CallTerms) -> None:
        self.model, self.call, self.rank, self.streams = model, call, model.rank, model.streaming
        self.known = model.known
        #: These two come with its request, which is not built before it is needed.
        self.terms: Terms | None = None
        self.demand: Callable[[], Demand] = lambda: Demand(0)
        #: Its way past the limits, for the attempt that is to come or else for the latest.
        self.gate: Gate | None = None
        self.is_at_gate = False
        self.attempts_left = model.policy.max_retries + 1
        self.may_hedge = True
        self.is_dropped = False
        #: Whether its next attempt is this call's probe of a model that is down.
        self.is_probe = False
        #: When its backoff, or its server's hint, ends.
        self.ready_at = 0.0
        self.last_error: LLMError | None = None
        #: When it was last refused by a rate limit, if that was its latest failure.
        self.limited_at: float | None = None
        #: How often it has failed in this call. Low priority does not count a rate limit.
        self.faults = 0
        self._failures = self._free_refusals = self._timeouts = 0
        self._had_long_window = False

    @property
    def has_effects(self) -> bool:
        return bool(self.terms and self.terms.effects)

    def can_be_asked(self, now: float) -> bool:
        is_in_time = max(now, self.ready_at) < self.call.total_due
        return is_in_time and self.attempts_left > 0 and not self.is_dropped

    def can_do_without(self, winner: Sent) -> bool:
        """Whether a losing attempt can be sent again, in case the `winner` fails after all."""
        may_lack_time = self.call.total_due < inf and self.rank <= winner.route.rank
        return self.attempts_left > 0 and not may_lack_time

    # Its limits.

    def wait_at_gate(self, now: float) -> float:
        """Return 0 if its limits let a request go now, or else about how long that takes."""
        if not (self.is_at_gate and self.gate):
            self.is_at_gate = True
            self.gate = Gate(
                self.known,
                self.demand,
                declares=bool(self.model.limits),
                before=self.gate,
                wake=self.call.wake,
                policy=self.model.policy,
                now=now,
                total_due=self.call.total_due,
                is_low=self.call.is_low,
                longest_queue=self.model.longest_queue,
            )
        return self.gate.wait(now)

    def may_queue(self) -> bool:
        """If not, it is no longer a probe, or else is dropped: its turn would come too late."""
        assert self.gate is not None
        if self.is_probe:
            self.is_probe = False
        elif self.gate.is_hopeless:
            self.is_dropped, self.last_error = True, self.last_error or self.no_turn()
        else:
            return True
        self.leave_gate()
        return False

    def no_turn(self) -> RateLimited:
        error = RateLimited(
            "The call's turn at the rate limit does not come within total_timeout. "
            "Try again later, or send less."
        )
        return self.explained(error)

    def explained(self, error: RateLimited) -> RateLimited:
        """`error`, with a word on our own part in it."""
        if reserved := self.demand().reserved_tokens:
            error.args = (
                f"{error.args[0]} This provider counts all of max_tokens, here {reserved}, "
                "against its limit on tokens, so a lower max_tokens lets more through.",
            )
        return error

    def stay_at_gate(self, now: float) -> None:
        assert self.gate is not None
        self.gate.stay(now)

    def leave_gate(self) -> None:
        if self.is_at_gate and self.gate:
            self.is_at_gate = False
            self.gate.leave()

    # Its attempts.

    def send(self, number: int, now: float) -> Sent:
        assert self.terms is not None and self.gate is not None
        terms, policy, settings = self.terms, self.model.policy, self.model.settings
        patience = half_the_rest = (self.call.total_due - now) / 2
        if not self.streams:
            if terms.is_flex and "request_timeout" not in settings:
                policy = replace(policy, request_timeout=FLEX_WINDOW)
        elif "start_timeout" in settings:
            pass
        elif terms.is_flex:
            policy = replace(policy, start_timeout=FLEX_WINDOW)
        elif terms.is_silent:
            policy = replace(policy, start_timeout=policy.idle_timeout)
        else:
            policy = self._widened(policy, half_the_rest)
            if not self.call.is_low:
                slowest = max(self.known.health.value.starts, default=0)
                patience = min(max(PATIENCE, 2 * slowest), half_the_rest)
        self.attempts_left -= 1
        self.is_at_gate = self.is_probe = False
        return Sent(number, self, terms, self.gate, now, policy, now + patience)

    def _widened(self, policy: Policy, half_the_rest: float) -> Policy:
        """A model that has been slow gets twice as long. One that may be slow gets one long try."""
        usual, health = policy.start_timeout or inf, self.known.health.value
        wanted = 2 * max(health.starts[:_STARTS_THAT_WIDEN], default=0)
        if not self._had_long_window:
            if self._timeouts >= _TIMEOUTS_BEFORE_LONG_WINDOW:
                wanted, self._had_long_window = inf, True
            # Other calls' timeouts count too, but must leave this one time for a retry.
            elif health.timeouts >= _TIMEOUTS_BEFORE_LONG_WINDOW and not self.is_probe:
                wanted, self._had_long_window = max(wanted, half_the_rest), half_the_rest > usual
        if wanted <= usual:
            return policy
        widest = policy.idle_timeout or Policy().idle_timeout or 0
        return replace(policy, start_timeout=max(min(wanted, widest), usual))

    def plan_retry(self, error: LLMError, blame: Blame, now: float) -> None:
        """Back off, or drop the model."""
        policy, hint, call = self.model.policy, hint_of(error), self.call
        last, self.limited_at = self.limited_at, now if blame is Blame.LIMIT else None
        is_waiting_its_turn = blame is Blame.LIMIT and call.is_low
        if not is_waiting_its_turn:
            self.faults += 1
        if not error.transient or is_too_long(hint, policy):
            self.is_dropped = True
            return
        # While other calls get through, a 429 only means that it is not yet this call's turn.
        do_others_pass = self.known.answered_at > (last or call.began)
        if is_waiting_its_turn and do_others_pass and now < call.began + LOW_PATIENCE:
            self.attempts_left += 1
            failures = self._free_refusals = self._free_refusals + 1
        else:
            failures = self._failures = self._failures + 1
        # A hint of zero is a wait that was rounded down, and would spend every retry at once.
        self.ready_at = max(self.ready_at, now + (hint or backoff(policy, failures)))

    # What its attempts teach. A flex request's wait and refusals are the normal life of that tier.

    def learn_of_beginning(self, sent: Sent, now: float) -> None:
        sent.has_begun, self._timeouts = True, 0
        health, key_health, at = self.known.health, self.known.key_health, sent.at
        streamed = None if sent.terms.is_flex else self.streams
        is_news = health.value.down or health.value.timeouts or now - at > PATIENCE / 2
        health.change(lambda each: each.began(at, now, streamed=streamed), routine=not is_news)
        if key_health.value.down:
            key_health.change(lambda each: each.began(at, now, streamed=None))

    def learn_of_answer(self) -> None:
        for cell in self.known.health, self.known.key_health:
            if cell.value.failures:
                cell.change(lambda each: each.succeeded())

    def learn_of_silence(self, sent: Sent, now: float) -> None:
        sent.is_overdue, at, streams = True, sent.at, self.streams
        if not sent.terms.is_flex:
            self.known.health.change(lambda each: each.overdue(at, now, streamed=streams))

    def learn_of_failure(self, sent: Sent, error: LLMError, blame: Blame, now: float) -> None:
        at, hint, reason = sent.at, hint_of(error), error.reason
        self._timeouts = self._timeouts + 1 if isinstance(error, StartTimeout) else 0
        if sent.terms.is_flex and error.transient:
            return
        if blame is Blame.LIMIT:
            sent.gate.refused(now, hint, retrying=self.attempts_left > 0)
        elif blame is Blame.KEY:
            self.known.key_health.change(lambda each: each.failed(at, now, reason, hint))
        elif blame is Blame.SERVER:
            if isinstance(error, Timeout) and not sent.has_begun:
                self.learn_of_silence(sent, now)
                if isinstance(error, TotalTimeout):  # the model may have been given very little
                    return
            # Once the long window has run out too, the count of timeouts starts again.
            is_counted, breaks = self._timeouts and not self._had_long_window, sent.has_begun

            def failed(health: Health) -> Health:
                timeouts = health.timeouts + 1 if is_counted else 0
                return health.failed(at, now, reason, hint, breaks=breaks, timeouts=timeouts)

            self.known.health.change(failed)
