"""The routing rules, as a state machine. This is Happy Eyeballs (RFC 8305) over models.

1. Each model has its own retries, backoff and hints, as if it were alone (`route`).
2. The next attempt starts when nothing is running, or all that is running is overdue. It goes to
   the first model that is ready. A model runs one attempt at a time. ``hedge`` allows it a second,
   and starts the next attempt sooner. A request that has effects at the server is never raced.
3. Overdue means silent for longer than the model's patience, or silent at all once it is down.
4. The first attempt to begin wins. Another model's attempt stays until it too begins or fails.
5. A failure drops only its own model. The call ends at once only on the total deadline, output
   already given, effects at the server, or a refusal by the first model that it asked.
6. A model is down after too many failures, or a silence (`_memory/health`).
7. A model that is down goes last. Now and then a call probes it beside the fallback (`order`).

The machine owns no thread, socket or clock. Its driver tells it the news, hangs up on the attempts
that it returns, and asks `next_step` what to do.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from .._attempt.deadlines import due_at, total_timeout
from .._base.errors import LLMError, TotalTimeout
from .blame import Blame
from .model import Model
from .order import choose, claim_probes, foretell, in_order, tier_of
from .route import PATIENCE, CallTerms, Route, Sent

# With ``hedge=True``, a call earns a little under a tenth of a hedge, and few can be saved up.
_HEDGES_PER_CALL, _MOST_SAVED_HEDGES = 0.09, 5.0


class Prepare(NamedTuple):
    """Build this model's request, and give the route its terms. If it is unfit, drop the route."""

    route: Route


class Wait(NamedTuple):
    """Ask again at this time, or when there is news."""

    until: float


#: Build a request, send an attempt, wait, or end the call with an error.
Step = Prepare | Sent | Wait | LLMError


class Routing:
    def __init__(
        self, models: Sequence[Model], now: float, wake: Callable[[], None], *, is_low: bool
    ) -> None:
        """`wake` makes the driver ask again, when a call's turn at a limit has come early."""
        #: The primary's, which sets the retries, the backoff and the total deadline for all.
        self.policy = models[0].policy
        self.total_due = due_at(now, self.policy.total_timeout)
        call = CallTerms(now, self.total_due, is_low, wake)
        self.routes = [Route(model, call) for model in models]
        #: In the order in which they were sent.
        self.running: list[Sent] = []
        #: The attempt whose output goes to the caller.
        self.winner: Sent | None = None
        #: The model whose output the caller has for good, so that no other can answer.
        self.committed: Route | None = None
        self.attempts = 0
        self._has_set_out = False
        self._first: Route | None = None  # the first model that was asked, apart from probes
        self._mended: Route | None = None
        # The first model's refusal, and until when a preferred model may yet overrule it.
        self._refusal: LLMError | None = None
        self._refusal_due = inf

    @property
    def most_retries(self) -> int:
        """The most attempts that can follow the first, unless a request has to be mended."""
        return self.attempts + sum(route.attempts_left for route in self.routes) - 1

    # What to do.

    def next_step(self, now: float) -> Step:
        if self.winner:
            return Wait(inf)
        if not self._has_set_out:
            self._set_out(now)
        if now >= self._refusal_due:
            return self._last_error()
        if mended := self._mended:
            self._mended = None
            if not isinstance(step := self._attempt([mended], now), Wait):
                return step
        if any(self.committed in (None, sent.route) for sent in self.running):
            step = self._beside_the_running(now)
        elif (step := self._attempt(in_order(self.routes, now), now)) == Wait(inf):
            return self._last_error()
        if isinstance(step, Wait) and now < self.total_due:
            return Wait(min(step.until, self._refusal_due, self.total_due))
        return step

    def next_retry(self, now: float) -> tuple[Route, float] | None:
        """After a failure that left nothing running: the model that is next, and its wait."""
        route = self._mended or foretell(in_order(self.routes, now), now)
        return (route, max(route.ready_at - now, 0)) if route else None

    def _set_out(self, now: float) -> None:
        self._has_set_out, primary = True, self.routes[0]
        if self.policy.hedge is True:
            model = primary.known.model
            model.hedges = min(model.hedges + _HEDGES_PER_CALL, _MOST_SAVED_HEDGES)
        if self.routes[1:]:
            claim_probes(self.routes, now, can_race=not primary.has_effects)

    def _attempt(self, routes: list[Route], now: float) -> Prepare | Sent | Wait:
        route = choose(routes, now)
        if not isinstance(route, Route):
            return Wait(route)
        return Prepare(route) if route.terms is None else self._send(route, now)

    def _beside_the_running(self, now: float) -> Prepare | Sent | Wait:
        """Rules 2 and 3: another attempt, if those that are running are overdue or to be hedged."""
        for sent in self.running:
            if now >= sent.overdue_at and not sent.is_overdue:
                sent.route.learn_of_silence(sent, now)
        overdue_at = max(now if s.route.known.is_down else s.overdue_at for s in self.running)
        busy = [sent.route for sent in self.running]
        if any(route.has_effects for route in busy):
            return Wait(inf)
        idle = [r for r in in_order(self.routes, now) if r not in busy and not r.has_effects]
        step = self._attempt(idle, now) if now >= overdue_at else Wait(overdue_at)
        if not isinstance(step, Wait):
            return step
        if now < (hedge_at := self._hedge_at()):
            return Wait(min(step.until, hedge_at))
        return self._hedge(idle, now) or step

    def _hedge_at(self) -> float:
        latest, setting = self.running[-1], self.policy.hedge
        if latest.is_hedged:
            return inf
        if setting is not True:
            return latest.at + (setting or inf)
        at = latest.at + (latest.route.known.health.value.hedge_delay(latest.route.streams) or inf)
        return at if self.routes[0].known.model.hedges >= 1 else inf

    def _hedge(self, idle: list[Route], now: float) -> Prepare | Sent | None:
        """It goes to another model that is up and free, or else once to the only one running."""
        latest = self.running[-1]
        own = [latest.route] if latest.route.may_hedge and len(self.running) == 1 else []
        for route in [each for each in idle if not tier_of(each, now).goes_last] + own:
            if now < route.ready_at or route.is_at_gate:
                continue
            if route.terms is None:
                return Prepare(route)
            if route.wait_at_gate(now):  # a hedge never queues
                route.leave_gate()
                continue
            if route is latest.route:  # this one uses no retry
                route.may_hedge, route.attempts_left = False, route.attempts_left + 1
            if self.policy.hedge is True:
                self.routes[0].known.model.hedges -= 1
            latest.is_hedged = True
            return self._send(route, now)
        return None

    def _send(self, route: Route, now: float) -> Sent:
        if not (self._first or route.is_probe):
            self._first = route
        self.attempts += 1
        self.running.append(sent := route.send(self.attempts, now))
        for other in self.routes:
            other.leave_gate()
        return sent

    def _last_error(self) -> LLMError:
        """The latest error, but a transient one before any other: the call might yet succeed."""
        if self._refusal:
            return self._refusal
        for route in self.routes:
            if route.is_at_gate:
                return route.no_turn()
        routes = [self.committed] if self.committed else self.routes
        errors = [route.last_error for route in routes if route.last_error]
        latest = max(errors, key=lambda error: (error.transient, error.attempt), default=None)
        return latest or total_timeout(self.policy)

    # The news. Where a method returns attempts, the driver hangs up on them.

    def began(self, sent: Sent, now: float) -> list[Sent]:
        """Rule 4: an attempt has begun its answer."""
        route = sent.route
        route.learn_of_beginning(sent, now)
        if self.committed not in (None, route):
            return self._without([sent])
        if self.winner is None:
            self.winner, self._refusal, self._refusal_due = sent, None, inf
        elif route.can_do_without(self.winner):
            return self._without([sent])
        return self._without([s for s in self.running if s.route is route and s is not sent])

    def answered(self, sent: Sent) -> list[Sent]:
        """An attempt has the whole answer. Those still running after this may outlive the call."""
        sent.route.learn_of_answer()
        self.winner = sent
        self.running.remove(sent)
        return self._without([s for s in self.running if s.has_begun or s.route is sent.route])

    def failed(self, sent: Sent, error: LLMError, blame: Blame, now: float, *, final: bool) -> bool:
        """Rule 5. Returns whether the call ends with this error. `final` forbids another try."""
        route, is_loser = sent.route, self.winner not in (None, sent)
        self._retire(sent, error)
        route.learn_of_failure(sent, error, blame, now)
        route.plan_retry(error, blame, now)
        if is_loser or self.committed not in (None, route):
            return False
        if blame is Blame.ANSWER and route is self._first:
            return final or not self._may_be_overruled(route, error, now)
        return final or isinstance(error, TotalTimeout)

    def mended(self, sent: Sent, error: LLMError) -> list[Sent]:
        """A failure has been mended by another request, which goes at once and uses no retry."""
        self._retire(sent, error)
        sent.route.attempts_left += 1
        self._mended = sent.route
        return self._without([each for each in self.running if each.route is sent.route])

    def commit(self) -> list[Sent]:
        """The caller has the winner's output for good, so no other model can answer."""
        assert self.winner is not None
        self.committed = self.winner.route
        for route in self.routes:
            route.is_dropped |= route is not self.committed
        return self._without([s for s in self.running if s.has_begun and s is not self.winner])

    def _may_be_overruled(self, first: Route, refusal: LLMError, now: float) -> bool:
        """What we remember must not fail a call, so a model that it put last still gets a chance.

        That model is probably down, and the caller has its answer, so the chance is a short one.
        """
        for route in self.routes:
            route.is_dropped |= route.rank >= first.rank
        self._refusal, self._refusal_due = refusal, now + PATIENCE
        return first.rank > 0

    def _retire(self, sent: Sent, error: LLMError) -> None:
        """If it was the winner, another that has begun takes over."""
        sent.route.last_error = error
        self.running.remove(sent)
        if sent is self.winner:
            self.winner = next((each for each in self.running if each.has_begun), None)

    def _without(self, attempts: list[Sent]) -> list[Sent]:
        for sent in attempts:
            self.running.remove(sent)
        return attempts
