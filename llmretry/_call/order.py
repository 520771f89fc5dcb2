"""Which of a call's models is asked next: their order, their probes and their limits."""

from itertools import groupby
from math import inf
from typing import NamedTuple

from .._memory.health import LONGEST_GAP
from .route import Route

#: Seconds at a rate limit that are a fair price for keeping the preferred model.
WORTH_WAITING = 0.5


class Tier(NamedTuple):
    """Sorts the models of a call. Replicas that are as good as each other have the same tier."""

    goes_last: bool
    is_drained: bool
    #: So that the models take turns, and a third is asked however short the backoff is.
    faults: int
    rank: int
    is_no_probe: bool


def tier_of(route: Route, now: float) -> Tier:
    is_drained = now < route.known.drained_until(route.model.name)
    goes_last = is_drained or (route.known.is_down and not route.is_probe)
    return Tier(goes_last, is_drained, route.faults, route.rank, not route.is_probe)


def in_order(routes: list[Route], now: float) -> list[Route]:
    """Those that can still be asked."""
    usable = [route for route in routes if route.can_be_asked(now)]
    return sorted(usable, key=lambda route: tier_of(route, now)) if usable[1:] else usable


def claim_probes(routes: list[Route], now: float, *, can_race: bool) -> None:
    """Claim the probes that are due, of the models that would go first if they were not down."""
    first = min(routes, key=lambda route: tier_of(route, now))
    # A probe that cannot be raced makes its caller wait, so it is left to others if they come.
    due_by = now if can_race else now - LONGEST_GAP
    for route in routes:
        if route.rank <= first.rank and route is not first and not tier_of(route, now).is_drained:
            route.is_probe = route.known.claim_probe(due_by, now)


def choose(routes: list[Route], now: float) -> Route | float:
    """The first of `routes` that is ready and that its limits let through, or when to ask again.

    One whose request has yet to be built is returned before its limits are asked. If all that are
    worth having must wait for a limit, the call stays in the shortest line.
    """
    wake_at, lines, is_limited = inf, dict[Route, float](), False
    for tier, peers in groupby(routes, lambda route: tier_of(route, now)):
        if lines and (tier.goes_last or min(lines.values()) <= WORTH_WAITING):
            break
        if is_limited and routes[0].call.is_low:  # it waits, rather than pay for a fallback
            break
        for route in peers:
            if now < route.ready_at:
                wake_at = min(wake_at, route.ready_at)
                is_limited |= route.limited_at is not None
            elif route.terms is None or not (wait := route.wait_at_gate(now)):
                return route
            elif not route.may_queue():
                return now  # its place in the order has changed
            else:
                lines[route], is_limited = wait, True
    shortest = min(lines, key=lines.__getitem__, default=None)
    for route in routes:
        if route is not shortest:
            route.leave_gate()
    if shortest is None:
        return wake_at
    shortest.stay_at_gate(now)
    return min(wake_at, now + lines[shortest])


def foretell(routes: list[Route], now: float) -> Route | None:
    """Which of `routes` `choose` will return, as far as that can be told without asking a limit."""
    limited = [tier_of(r, now) for r in routes if r.limited_at is not None and r.call.is_low]
    within_reach = [route for route in routes if not limited or tier_of(route, now) <= limited[0]]
    return min(within_reach, key=lambda route: max(route.ready_at, now), default=None)
