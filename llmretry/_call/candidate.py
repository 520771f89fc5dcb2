"""One model's part in one call: its request, its start window and how it has fared."""

from dataclasses import replace
from math import inf

from .._base.errors import LLMError
from .._base.policy import Policy
from .._memory.pacer import Turn
from .._protocols.requests.body import Body
from .._protocols.requests.request import Request
from .model import Model

#: How long a request on the half-price tier may wait in the provider's queue.
FLEX_WINDOW = 900.0
_TIMEOUTS_BEFORE_LONG_WINDOW = 2


class Candidate:
    def __init__(self, model: Model, rank: int) -> None:
        self.model = model
        #: Its place in the client's list. The primary's is 0.
        self.rank = rank
        self.memory = model.memory
        self.latency = self.memory.latency[model.streaming]
        self.health = self.memory.health
        self.body: Body | None = None
        self.refused_forms = self.memory.refused_forms
        #: Whether its next attempt would count as a retry. The first does not.
        self.is_retry = False
        self.failures = 0
        self.last_error: LLMError | None = None
        #: When its backoff ends.
        self.ready_at = 0.0
        #: Until when a server's hint or the shared rate limit holds it back.
        self.held_until = 0.0
        #: Its latest place in the rate limit's queue.
        self.turn: Turn | None = None
        #: If this call is probing a model that is down, the probe's number. Otherwise 0.
        self.probe = 0
        self._start_timeouts = 0
        self._had_long_window = False

    def claim_first_place(self, now: float) -> bool:
        """Whether a new call may begin with this model. If it is down, that takes a probe."""
        if not self.health.is_avoided(now):
            return True
        self.probe = self.health.claim_probe(now)
        return self.probe > 0

    def prepare(self, request: Request) -> None:
        """Build the body, unless it is built. Raises a ConfigError if this model cannot take it."""
        if self.body is None:
            self.body = self.model.body(request, self.refused_forms)

    def usual_policy(self, request: Request) -> Policy:
        """The policy, with a window that suits this model. Only a default window is changed."""
        model, policy = self.model, self.model.policy
        if not model.streaming and request.flex and "request_timeout" not in model.settings:
            return replace(policy, request_timeout=FLEX_WINDOW)
        if not self._may_widen:
            return policy
        if request.flex:
            return replace(policy, start_timeout=FLEX_WINDOW)
        if model.endpoint.may_be_silent(request):
            return replace(policy, start_timeout=policy.idle_timeout)
        slowest = self.latency.slowest_lately()
        return _widened(policy, 2 * slowest) if slowest > (policy.start_timeout or inf) else policy

    def take_long_window(self, policy: Policy) -> Policy:
        """`policy` with the long window if that is due, for an attempt that is about to begin."""
        timeouts = max(self._start_timeouts, self.latency.timeouts_in_a_row)
        if timeouts < _TIMEOUTS_BEFORE_LONG_WINDOW or self._had_long_window or not self._may_widen:
            return policy
        self._had_long_window = True
        return _widened(policy, inf)

    @property
    def may_only_be_slow(self) -> bool:
        """Whether its last failure was a start timeout, and its long window is still to come."""
        return self._start_timeouts > 0 and self._may_widen and not self._had_long_window

    @property
    def _may_widen(self) -> bool:
        return self.model.streaming and "start_timeout" not in self.model.settings

    def count_start_timeouts(self, *, timed_out: bool) -> None:
        """Take a failure. The call and the client each count the start timeouts in a row."""
        self._start_timeouts = self._start_timeouts + 1 if timed_out else 0
        if timed_out and not self._had_long_window:
            self.latency.timeouts_in_a_row += 1
        else:
            self.latency.timeouts_in_a_row = 0


def _widened(policy: Policy, wanted: float) -> Policy:
    """`policy` with a start window that is nearer to `wanted`, but within `idle_timeout`."""
    window = min(wanted, policy.idle_timeout or Policy().idle_timeout or 0)
    is_wider = window > (policy.start_timeout or inf)
    return replace(policy, start_timeout=window) if is_wider else policy
