"""The routing rules, as a state machine. This is Happy Eyeballs (RFC 8305) over models.

1. Each model has its own retries, backoff and hints, as if it were alone.
2. The next attempt starts when nothing is running, or all that is running is overdue. It goes to
   the first model that is ready. A model runs one attempt at a time. ``hedge`` allows it a second,
   and starts the next attempt sooner. A request that has effects at the server is never raced.
3. Overdue means silent for longer than the model's patience, or silent at all once it is down.
4. The first attempt to begin wins. Another model's attempt stays until it too begins or fails.
5. A failure drops only its own model. The call ends at once only on the total deadline, output
   already given, effects at the server, or a failure that is the primary's answer.
6. A model is down after too many failures, or a silence (`_memory/health`).
7. A model that is down goes last. Now and then a call probes it beside the fallback.

The machine owns no thread, socket or clock. Its driver tells it the news, hangs up on the attempts
that it returns, and asks `next_step` what to do.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from math import inf
from typing import NamedTuple

from .._attempt.deadlines import due_at, total_timeout
from .._base.errors import LLMError, RateLimited, TotalTimeout
from .._memory.gate import Gate
from .._memory.health import LONGEST_GAP
from .blame import Blame
from .model import Model
from .route import Route, Sent

#: Seconds at a rate limit that are a fair price for keeping the preferred model.
WORTH_WAITING = 0.5
# With ``hedge=True``, a call earns a little under a tenth of a hedge, and few can be saved up.
_HEDGES_PER_CALL, _MOST_SAVED_HEDGES = 0.09, 5.0


class _Tier(NamedTuple):
    """Sorts the models of a call. Replicas that are as good as each other have the same tier."""

    goes_last: bool = False
    is_drained: bool = False
    #: So that the models take turns, and a third is asked however short the backoff is.
    faults: int = 0
    rank: int = 0
    is_no_probe: bool = True


class Prepare(NamedTuple):
    """Build this model's request, and then call `prepared` or `unfit`."""

    route: Route


class Wait(NamedTuple):
    """Ask again at this time, or when there is news."""

    until: float


#: Build a request, send an attempt, wait, or end the call with an error.
Step = Prepare | Sent | Wait | LLMError
_FOR_NEWS, _ONLY = Wait(inf), _Tier()


class Routing:
    def __init__(
        self, models: Sequence[Model], now: float, wake: Callable[[], None], *, is_low: bool
    ) -> None:
        """`wake` makes the driver ask again, when a call's turn at a limit has come early."""
        #: The primary's, which sets the retries, the backoff and the total deadline for all.
        self.policy = models[0].policy
        self.total_due = due_at(now, self.policy.total_timeout)
        self.routes = [Route(model) for model in models]
        #: In the order in which they were sent.
        self.running: list[Sent] = []
        #: The attempt whose output goes to the caller.
        self.winner: Sent | None = None
        self.attempts = 0
        #: The model whose output the caller has for good, so that no other can answer.
        self.committed: Route | None = None
        self._wake = wake
        self._low_since = now if is_low else None
        self._probes: list[Route] = []
        self._mended: Route | None = None
        self._has_set_out = False

    @property
    def most_retries(self) -> int:
        """The most attempts that can follow the first, unless a request has to be mended."""
        return self.attempts + sum(route.attempts_left for route in self.routes) - 1

    # What to do.

    def next_step(self, now: float) -> Step:
        if self.winner:
            return _FOR_NEWS
        if not self._has_set_out:
            self._set_out(now)
        busy = [sent.route for sent in self.running if self.committed in (None, sent.route)]
        if (mended := self._mended) and mended not in busy and not mended.is_dropped:
            step: Step = self._next_attempt([mended], now)
            if not isinstance(step, Wait):
                return step
        self._mended = None
        if not busy:
            step = self._next_attempt(self._usable(now), now)
            return self._last_error() if step is _FOR_NEWS else step
        overdue_at, hedge_at = self._overdue_at(now), self._hedge_at(now)
        if self.committed or any(sent.terms.effects for sent in self.running):
            return Wait(overdue_at) if now < overdue_at else _FOR_NEWS
        idle = [r for r in self._usable(now) if r not in busy and not (r.terms and r.terms.effects)]
        if now >= overdue_at:
            step = self._next_attempt(idle, now)
        else:
            step = Wait(overdue_at)
            for route in idle:
                route.leave_gate()
        if not isinstance(step, Wait):
            return step
        if now < hedge_at:
            return Wait(min(step.until, hedge_at))
        return self._hedge(idle, now) or step

    def _set_out(self, now: float) -> None:
        """Rule 7: claim the probes that are due, of the models that would otherwise go first."""
        self._has_set_out, primary = True, self.routes[0]
        if self.policy.hedge is True:
            model = primary.known.model
            model.hedges = min(model.hedges + _HEDGES_PER_CALL, _MOST_SAVED_HEDGES)
        if len(self.routes) == 1:
            return
        first = self._in_order(self.routes, now)[0]
        # A probe that cannot be raced makes its caller wait, so it is left to others if they come.
        due_by = now - LONGEST_GAP if primary.terms and primary.terms.effects else now
        self._probes = [
            route
            for route in self.routes
            if route.rank <= first.rank
            and route is not first
            and now >= route.known.drained_until(route.model.name)
            and route.known.claim_probe(due_by, now)
        ]

    def _tier(self, route: Route, now: float) -> _Tier:
        is_probe, known = route in self._probes, route.known
        is_drained = now < known.drained_until(route.model.name)
        return _Tier(
            is_drained or (known.is_down and not is_probe),
            is_drained,
            route.faults,
            route.rank,
            not is_probe,
        )

    def _in_order(self, routes: list[Route], now: float) -> list[Route]:
        return sorted(routes, key=lambda route: self._tier(route, now))

    def _usable(self, now: float) -> list[Route]:
        routes = [
            route
            for route in self.routes
            if route.attempts_left > 0
            and not route.is_dropped
            and max(now, route.ready_at) < self.total_due
        ]
        return self._in_order(routes, now) if len(routes) > 1 else routes

    def _next_attempt(self, routes: list[Route], now: float) -> Prepare | Sent | Wait:
        """Rule 2: the first model that is ready, unless its limits are worth less than another."""
        wake_at, queues, is_limited = inf, dict[Route, float](), False
        for tier, peers in groupby(routes, lambda r: self._tier(r, now) if routes[1:] else _ONLY):
            # Low priority waits for a limit rather than pay for a fallback.
            if (is_limited and self._low_since is not None) or (
                queues and (tier.goes_last or min(queues.values()) <= WORTH_WAITING)
            ):
                break
            for route in peers:
                if now < route.ready_at:
                    wake_at = min(wake_at, route.ready_at)
                    is_limited |= route.limited_at is not None
                elif route.terms is None:
                    return Prepare(route)
                elif not (wait := self._gate(route, now).wait(now)):
                    return self._send(route, now)
                elif route in self._probes or self._is_hopeless(route):
                    self._pass_over(route)
                    return Wait(now)
                else:
                    queues[route], is_limited = wait, True
        soonest = min(queues, key=queues.__getitem__) if queues else None
        for route in routes:
            if route is not soonest:
                route.leave_gate()
        if soonest:
            self._gate(soonest, now).stay(now)
            wake_at = min(wake_at, now + queues[soonest], self.total_due)
        return _FOR_NEWS if wake_at == inf else Wait(wake_at)

    def _is_hopeless(self, route: Route) -> bool:
        return bool(route.gate and route.gate.is_hopeless)

    def _pass_over(self, route: Route) -> None:
        route.leave_gate()
        if route in self._probes:
            self._probes.remove(route)
        else:
            route.is_dropped, route.last_error = True, route.last_error or _no_turn()

    def _gate(self, route: Route, now: float) -> Gate:
        if not (route.is_at_gate and route.gate):
            route.is_at_gate = True
            route.gate = Gate(
                route.known,
                route.demand,
                declares=bool(route.model.limits),
                before=route.gate,
                wake=self._wake,
                policy=self.policy,
                now=now,
                total_due=self.total_due,
                is_low=self._low_since is not None,
            )
        return route.gate

    def _send(self, route: Route, now: float) -> Sent:
        self.attempts += 1
        is_low, is_probe = self._low_since is not None, route in self._probes
        sent = route.send(self.attempts, now, self.total_due, is_low=is_low, is_probe=is_probe)
        self.running.append(sent)
        self._mended = None
        if is_probe:
            self._probes.remove(route)
        for other in self.routes:
            other.leave_gate()
        return sent

    def _overdue_at(self, now: float) -> float:
        """Rule 3: when all that is running is overdue. A silence that has become so is news."""
        for sent in self.running:
            if now >= sent.overdue_at and not sent.is_overdue:
                sent.route.learn_of_silence(sent, now)
        return max(now if each.route.known.is_down else each.overdue_at for each in self.running)

    def _hedge_at(self, now: float) -> float:
        latest, setting = self.running[-1], self.policy.hedge
        if latest.is_hedged:
            return inf
        if setting is not True:
            return latest.at + (setting or inf)
        at = latest.at + (latest.route.known.health.value.hedge_delay(latest.route.streams) or inf)
        return inf if at <= now and self.routes[0].known.model.hedges < 1 else at

    def _hedge(self, idle: list[Route], now: float) -> Prepare | Sent | None:
        """It goes to another model that is up and free, or else once to the only one."""
        silent = self.running[-1].route
        own = [silent] if silent.may_hedge and len(self.running) == 1 else []
        for route in [each for each in idle if not self._tier(each, now).goes_last] + own:
            if now < route.ready_at or route.is_at_gate:
                continue
            if route.terms is None:
                return Prepare(route)
            if self._gate(route, now).wait(now):  # a hedge never queues
                route.leave_gate()
                continue
            if route is silent:  # this one uses no retry
                route.may_hedge, route.attempts_left = False, route.attempts_left + 1
            self.routes[0].known.model.hedges -= self.policy.hedge is True
            self.running[-1].is_hedged = True
            return self._send(route, now)
        return None

    def _last_error(self) -> LLMError:
        """The latest error, but a transient one before any other: the call might yet succeed."""
        if any(route.is_at_gate for route in self.routes):
            return _no_turn()
        errors = [route.last_error for route in self.routes if route.last_error]
        latest = max(errors, key=lambda error: (error.transient, error.attempt), default=None)
        return latest or total_timeout(self.policy)

    def next_retry(self, now: float) -> tuple[Route, float] | None:
        """After a failure that left nothing running: the model that is next, and its wait."""
        if self._mended:
            return self._mended, 0
        routes = self._usable(now)
        if self._low_since is not None:
            limited = [self._tier(route, now) for route in routes if route.limited_at is not None]
            routes = [r for r in routes if not limited or self._tier(r, now) <= limited[0]]
        route = min(routes, key=lambda route: max(route.ready_at, now), default=None)
        return (route, max(route.ready_at - now, 0)) if route else None

    # The news. Where a method returns attempts, the driver hangs up on them.

    def began(self, sent: Sent, now: float) -> list[Sent]:
        """Rule 4: an attempt has begun its answer."""
        sent.route.learn_of_beginning(sent, now)
        if self.winner is None and self.committed in (None, sent.route):
            self.winner = sent
        # A model's last attempt is all that it has to offer if the winner fails, so that one stays.
        elif self.committed or sent.route.attempts_left > 0:
            return self._ended([sent])
        return self._ended([s for s in self.running if s.route is sent.route and s is not sent])

    def answered(self, sent: Sent) -> list[Sent]:
        """An attempt has the whole answer. Those still running after this may outlive the call."""
        sent.route.learn_of_answer()
        self.winner = sent
        self.running.remove(sent)
        return self._ended([s for s in self.running if s.has_begun or s.route is sent.route])

    def failed(self, sent: Sent, error: LLMError, blame: Blame, now: float, *, final: bool) -> bool:
        """Rule 5. Returns whether the call ends with this error. `final` forbids another try."""
        route, was_winner = sent.route, self._retire(sent, error)
        route.learn_of_failure(sent, error, blame, now)
        route.plan_retry(error, blame, now, self._low_since)
        if (self.winner and not was_winner) or self.committed not in (None, route):
            return False  # a loser's failure is no reason to give up an answer
        return (
            final or isinstance(error, TotalTimeout) or (blame is Blame.ANSWER and not route.rank)
        )

    def mended(self, sent: Sent, error: LLMError) -> None:
        """A failure has been mended by another request, which goes at once and uses no retry."""
        self._retire(sent, error)
        sent.route.attempts_left += 1
        self._mended = sent.route

    def unfit(self, route: Route) -> None:
        route.is_dropped = True

    def commit(self) -> list[Sent]:
        """The caller has the winner's output for good, so no other model can answer."""
        assert self.winner is not None
        self.committed = self.winner.route
        for route in self.routes:
            route.is_dropped |= route is not self.committed
        return self._ended([s for s in self.running if s.has_begun and s is not self.winner])

    def _retire(self, sent: Sent, error: LLMError) -> bool:
        """Returns whether it was the winner. If so, another that has begun takes over."""
        sent.route.last_error = error
        self.running.remove(sent)
        was_winner = sent is self.winner
        if was_winner:
            self.winner = next((each for each in self.running if each.has_begun), None)
        return was_winner

    def _ended(self, attempts: list[Sent]) -> list[Sent]:
        for sent in attempts:
            self.running.remove(sent)
        return attempts


def _no_turn() -> RateLimited:
    return RateLimited(
        "The call's turn at the rate limit does not come within total_timeout. "
        "Try again later, or send less."
    )
