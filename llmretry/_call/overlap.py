"""When a second attempt begins beside a silent one. Pure: every time is handed in.

There are four reasons, and the earliest counts:

* The silent model is **in doubt**, and has had as long as it usually needs.
* Waiting out its start window would leave a fallback too little of the **total deadline**.
* It is a fallback, and a **preferred model** is ready.
* The user asked for a **hedge**.

The first three are rescues. Where a rescue finds no room, it replaces an attempt.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from .._memory.latency import MARGIN
from .._protocols.requests.request import Request, Tool
from .candidate import Candidate
from .fallbacks import FallbackQueue, free_at, is_fresh
from .sending import Sent, changes_state

_LEAST_PATIENCE = 0.05
#: Fields of a body, besides ``tools``, through which servers offer tools that they run themselves.
PROVIDER_TOOL_FIELDS = ("web_search_options", "search_parameters", "plugins", "mcp_servers")
_TOOL_FIELDS = {"tools", *PROVIDER_TOOL_FIELDS}


class Overlap(NamedTuple):
    at: float
    candidate: Candidate
    #: The attempt to hang up on first, where there is no room for another.
    replaces: Sent | None = None


def next_overlap(
    running: Sequence[Sent], queue: FallbackQueue, request: Request, now: float
) -> Overlap | None:
    """The next attempt to begin, for as long as all that are `running` stay silent."""
    latest, other = running[-1], _next_model(running, queue, now)
    may_race = not _may_have_effects(request, queue.all)
    has_room = may_race and len(running) == 1
    is_doubled = len(running) == 2 and running[0].candidate is latest.candidate
    plans = []
    # A retry may take the place of a hedge, but not of a model's only attempt.
    if other and (has_room or is_doubled or not other.is_retry):
        delay = _doubt_delay(latest, request, now, has_room=has_room)
        if may_race:
            delay = min(delay, _deadline_delay(latest, queue), _preferred_delay(latest, other))
        at = max(latest.attempt.began + delay, other.ready_at, free_at(other, now))
        replaced = None if has_room else max(running, key=_hopelessness)
        plans.append(Overlap(at, other, replaced))
    if has_room and (hedge := _hedge(latest, other, queue, now)):
        plans.append(hedge)
    return min(plans, key=lambda plan: plan.at, default=None)


def _next_model(running: Sequence[Sent], queue: FallbackQueue, now: float) -> Candidate | None:
    """Another model to try, unless that takes the last retry from one that has time to use it."""
    latest, other = running[-1], queue.next(now, busy=[sent.candidate for sent in running])
    if other and queue.keeps_last_retry(latest.candidate, rather_than=other):
        return None if latest.attempt.due < queue.total_due else other
    return other


def _may_have_effects(request: Request, candidates: Sequence[Candidate]) -> bool:
    """Whether a provider may do more than generate for this request, such as run a tool."""
    bodies = request.extra_body, *(each.model.extra_body for each in candidates)
    if any(_TOOL_FIELDS.intersection(body) or changes_state(body) for body in bodies if body):
        return True
    return any(not isinstance(tool, Tool) and "input_schema" not in tool for tool in request.tools)


def _doubt_delay(sent: Sent, request: Request, now: float, *, has_room: bool) -> float:
    """How long a model may be silent, going by its health."""
    if request.flex or not sent.candidate.health.is_in_doubt(now):
        return inf
    if has_room and not sent.candidate.model.endpoint.may_be_silent(request):
        return _patience(sent)
    # Hanging up on an attempt, or leaving a model that is expected to be slow, needs more.
    return max(_patience(sent), sent.window / 4)


def _deadline_delay(sent: Sent, queue: FallbackQueue) -> float:
    """How long a model may be silent, if half of the time that was left is for the next."""
    half_the_rest = (queue.total_due - sent.attempt.began) / 2
    return half_the_rest if half_the_rest < (sent.attempt.window or inf) else inf


def _preferred_delay(sent: Sent, other: Candidate) -> float:
    """How long a fallback may be silent before a model that comes earlier in the list is asked."""
    if other.rank > sent.candidate.rank:
        return inf
    rest = other.health.resting_until - sent.attempt.began
    return max(_overdue(sent), sent.window / 4, rest)


def _hedge(sent: Sent, other: Candidate | None, queue: FallbackQueue, now: float) -> Overlap | None:
    """A hedge goes to the next model if that is untried and free, and else to the same one.

    There it counts as a retry, unless it is the call's second attempt.
    """
    silent, setting = sent.candidate, queue.policy.hedge
    delay = silent.latency.hedge_delay() if setting is True else setting or None
    if delay is None:
        return None
    at = sent.attempt.began + delay
    if setting is True and at <= now and not silent.latency.can_afford_hedge:
        return None
    if other and is_fresh(other, now):
        return Overlap(at, other)
    if other and queue.keeps_last_retry(other, rather_than=silent):
        return None
    if queue.attempts == 1 or queue.can_try(silent, now):
        return Overlap(max(at, silent.ready_at), silent)
    return None


def _patience(sent: Sent) -> float:
    """How long to wait for a model in doubt: until its answer is overdue.

    It may need longer now, and would then lose every race to a quick fallback. So some attempts
    wait for a multiple of that, though never for their whole window.
    """
    candidate = sent.candidate
    expected, probe = _expected(candidate), candidate.probe
    if candidate.health.has_been_silent:
        # The largest power of two in the probe's number: 1, 2, 1, 4, 1, 2, 1, 8 and so on.
        multiple = probe & -probe if probe else 1
    else:  # it has only given errors, so a silence may well be an answer on its way
        multiple = 8 if probe or expected is None else 1
    spare = sent.window - (expected or 0)
    return min(multiple * _overdue(sent), sent.window - spare / 4)


def _overdue(sent: Sent) -> float:
    """The silence after which an answer is late, going by the model's earlier ones, if any."""
    expected = _expected(sent.candidate)
    return max(sent.window / 20 if expected is None else MARGIN * expected, _LEAST_PATIENCE)


def _expected(candidate: Candidate) -> float | None:
    """A probe goes by the usual time alone, as the last answer before an outage is often slow."""
    return candidate.latency.usual() if candidate.probe else candidate.latency.usual_or_latest()


def _hopelessness(sent: Sent) -> tuple[int, int]:
    return sent.candidate.health.suspicion, sent.attempt.number
