"""Which deadline an attempt is under. Pure state: every time is handed in.

::

    START ──> FLOWING <──> WORKING ──> RESTING        any of them ──> CLOSING ──> DRAINING
       └──────────────────────^

A ``streaming=False`` attempt stays in ``REQUEST`` until its end mark. ``total_timeout`` caps every
state. Running out of time while ``CLOSING`` or ``DRAINING`` is no failure: the reply is whole.
"""

from enum import Enum
from math import inf

from .._base.errors import IdleTimeout, RequestTimeout, StartTimeout, Timeout, TotalTimeout
from .._base.events import Phase, Waiting
from .._base.policy import Policy
from .._protocols.replies.progress import ReplyProgress, Stage

#: How long after a finish reason we wait for usage, an error or more text.
CLOSING_TIME = 5.0
#: How long after the final end mark we wait for the body to end, to keep the connection.
DRAINING_TIME = 0.05
#: How long we read the body of an error status.
ERROR_BODY_TIME = 2.0


class DeadlineState(Enum):
    REQUEST = "a plain request, under request_timeout"
    START = "no output or hidden work yet, under start_timeout"
    FLOWING = "each output restarts idle_timeout"
    WORKING = "hidden work is open: heartbeats restart idle_timeout too, up to thinking_timeout"
    RESTING = "hidden work has closed, and no output has followed: heartbeats count no longer"
    CLOSING = "a finish reason came, and CLOSING_TIME is left"
    DRAINING = "the outcome no longer depends on what comes"


# A global is quicker to read than an enum's member, and each token reads these.
_FLOWING, _OPEN = DeadlineState.FLOWING, Stage.OPEN


def due_at(since: float, limit: float | None) -> float:
    return inf if limit is None else since + limit


class Deadlines:
    def __init__(self, policy: Policy, now: float, total_due: float, *, streaming: bool) -> None:
        self.state = DeadlineState.START if streaming else DeadlineState.REQUEST
        #: The deadline in force: its name for users, its length, and when its clock started.
        self.phase: Phase = "start" if streaming else "request"
        self.limit = policy.start_timeout if streaming else policy.request_timeout
        self.since = now
        #: When the first payload and the latest output came.
        self.first_payload: float | None = None
        self.last_payload = now
        #: Whether a stream has left the start phase, by output or by hidden work.
        self.has_started = False
        #: Whether all that we need has come, so that running out of time is no failure.
        self.satisfied = False
        self._policy = policy
        self._total_due = self._cap = total_due
        self._outputs = self._works = self._blanks = 0  # the counts that were last observed
        self._work_began: float | None = None

    @property
    def due(self) -> float:
        return min(due_at(self.since, self.limit), self._cap)

    def waiting(self, now: float) -> Waiting:
        """The present wait. In hidden work it is for the work's end, not for the next heartbeat."""
        phase, since, limit = self.phase, self.since, self.limit
        if (began := self._work_began) is not None and self.state is DeadlineState.WORKING:
            phase, since, limit = "thinking", began, self._policy.thinking_timeout
        return Waiting(phase, max(now - since, 0), limit)

    def observe(self, progress: ReplyProgress, now: float) -> bool:
        """Take account of what a read did to `progress`. Returns whether `due` may be nearer."""
        if has_output := progress.outputs != self._outputs:
            self._outputs, self.last_payload, self._work_began = progress.outputs, now, None
            if self.first_payload is None and progress.has_payload:
                self.first_payload = now
        if self.state is _FLOWING and progress.stage is _OPEN and progress.works == self._works:
            if has_output:  # as for nearly every token
                self.since = now
            return False
        if self.state is not DeadlineState.DRAINING:
            self._advance(progress, now, has_output=has_output)
        return True

    def wind_down(self, now: float, seconds: float) -> None:
        """Allow `seconds` more at most: the outcome no longer depends on what comes."""
        self._cap = min(self._cap, now + seconds)
        self.state, self.satisfied = DeadlineState.DRAINING, True

    def expiry(self, progress: ReplyProgress, *, heard: bool) -> tuple[Phase, Timeout]:
        """The deadline that `due` stands for. `heard` is whether any of the body came."""
        phase, limit = self.phase, self.limit
        if self._total_due <= due_at(self.since, limit):
            return "total", total_timeout(self._policy)
        unread = f" The server had sent {progress.unread!r}." if progress.unread else ""
        if phase == "start":
            came = "only heartbeats came" if heard else "no heartbeats came either"
            return phase, StartTimeout(
                f"No output within {limit:g} s{'.' + unread if unread else f', and {came}.'} "
                "If this model is slow to begin, raise start_timeout.",
                limit=limit,
            )
        if phase == "request":
            return phase, RequestTimeout(
                f"No whole answer within {limit:g} s. Raise request_timeout, or use streaming.",
                limit=limit,
            )
        if phase == "thinking":
            return phase, IdleTimeout(
                f"The model worked for {limit:g} s without output. "
                "If it needs longer, raise thinking_timeout.",
                limit=limit,
                transient=False,
            )
        where = f" inside the tool call {progress.open_call!r}" if progress.open_call else ""
        return phase, IdleTimeout(
            f"The answer stopped for {limit:g} s{where}.{unread} "
            "If such pauses are normal, raise idle_timeout.",
            limit=limit,
        )

    def _advance(self, progress: ReplyProgress, now: float, *, has_output: bool) -> None:
        """Make the transition that a read calls for, if any."""
        state = self.state
        has_work, has_blanks = progress.works != self._works, progress.blanks != self._blanks
        self._works, self._blanks = progress.works, progress.blanks
        self.satisfied = progress.is_whole()
        if state is not DeadlineState.REQUEST:
            self.has_started |= has_output or has_work
        if progress.ended:
            self.wind_down(now, DRAINING_TIME)
        elif state is DeadlineState.REQUEST:
            return
        elif progress.stage is Stage.FINISHED:
            if state is not DeadlineState.CLOSING:
                self._enter(DeadlineState.CLOSING, "idle", CLOSING_TIME, now)
        elif has_output and not progress.working:
            self._enter(DeadlineState.FLOWING, "idle", self._policy.idle_timeout, now)
        elif has_work or state is DeadlineState.WORKING:
            # A model that writes only whitespace is stuck, so that is worth less than a heartbeat.
            is_stuck = has_blanks and not has_output and state is DeadlineState.WORKING
            if not (is_stuck and progress.working):
                self._keep_working(progress, now)

    def _keep_working(self, progress: ReplyProgress, now: float) -> None:
        if self._work_began is None:
            self._work_began = now
        state = DeadlineState.WORKING if progress.working else DeadlineState.RESTING
        idle, thinking = self._policy.idle_timeout, self._policy.thinking_timeout
        is_silent = progress.working and not progress.has_heartbeats and thinking is not None
        if is_silent or due_at(self._work_began, thinking) < due_at(now, idle):
            self._enter(state, "thinking", thinking, self._work_began)
        else:
            self._enter(state, "idle", idle, now)

    def _enter(self, state: DeadlineState, phase: Phase, limit: float | None, since: float) -> None:
        self.state, self.phase, self.limit, self.since = state, phase, limit, since


def total_timeout(policy: Policy) -> TotalTimeout:
    return TotalTimeout(
        f"The call cannot finish within {policy.total_timeout:g} s. "
        "Raise total_timeout to allow it longer.",
        limit=policy.total_timeout,
    )
