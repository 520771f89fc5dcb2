"""Whether a model is answering, and how soon it starts: a record, and the facts that change it.

A model is **down** when three of its last ten attempts failed, or when an attempt is overdue and
none that was sent since has begun. An answer that begins brings it back. While it is down, a probe
falls due now and then.

A model that **breaks** its answers off begins them well, and a caller that probes it may be left
with half of one. So only a request sent since it went down brings it back, and probes are rarer.

Each method returns a new record. Every time is handed in.
"""

from typing import Any, NamedTuple

#: A time before all others. It is finite, so that a record can be stored as JSON.
NEVER = -1e9
_SHORTEST_GAP, _SHORTEST_GAP_IF_IT_BREAKS, LONGEST_GAP = 1.0, 10.0, 60.0
_LONGEST_HINT = 300.0
_LAST_TEN, _FAILURES_WHEN_DOWN = (1 << 10) - 1, 3
_STARTS_KEPT = 32
_FEWEST_TO_HEDGE = 10
_LEAST_HEDGE_DELAY = 0.01  # a shorter silence may be only this machine's own delay


class Health(NamedTuple):
    #: Why the model is down, or "" if it is not.
    down: str = ""
    #: Whether the failure that last took it down came in the middle of an answer.
    breaks: bool = False
    #: One bit for each of the last ten attempts, set if it failed.
    failures: int = 0
    #: Start timeouts since the model last did anything else.
    timeouts: int = 0
    #: Seconds until each of the latest streams began, and each plain answer came. Newest first.
    starts: tuple[float, ...] = ()
    plain_starts: tuple[float, ...] = ()
    #: When the newest request whose answer has begun was sent.
    answered: float = NEVER
    #: When the latest trouble began.
    trouble: float = NEVER
    #: When the model last went down, or else when the request that brought it back was sent.
    turned: float = NEVER
    probe_due: float = NEVER

    def began(self, sent: float, now: float, *, streamed: bool | None) -> "Health":
        """An answer began. `streamed` is None if its wait says nothing of the model's speed."""
        down, starts, plain_starts, turned = self.down, self.starts, self.plain_starts, self.turned
        if streamed:
            starts = (round(now - sent, 3), *starts[: _STARTS_KEPT - 1])
        elif streamed is not None:
            plain_starts = (round(now - sent, 3), *plain_starts[: _STARTS_KEPT - 1])
        # News can come late, and then an answer may be older than the trouble.
        if down and (sent if self.breaks else now) >= turned:
            down, turned = "", sent
        times = max(self.answered, sent), self.trouble, turned, self.probe_due
        return Health(down, self.breaks, self.failures, 0, starts, plain_starts, *times)

    def succeeded(self) -> "Health":
        return self._replace(failures=self.failures << 1 & _LAST_TEN)

    def failed(
        self,
        sent: float,
        now: float,
        reason: str,
        hint: float | None,
        *,
        breaks: bool = False,
        timeouts: int = 0,
    ) -> "Health":
        """An attempt failed, and not because of its prompt. `timeouts` is their new count."""
        if not self.down and sent < self.turned:  # it belongs to an outage that is over
            return self
        health = self._replace(failures=(self.failures << 1 | 1) & _LAST_TEN, timeouts=timeouts)
        if health.failures.bit_count() >= _FAILURES_WHEN_DOWN:
            health = health._gone_down(sent, now, reason, breaks=breaks)
        return health._replace(probe_due=now + min(hint, _LONGEST_HINT)) if hint else health

    def overdue(self, sent: float, now: float, *, streamed: bool) -> "Health":
        """An attempt has been silent for longer than its caller's patience."""
        # One hasty caller must not speak for the others.
        if self.answered > sent or now - sent < (self.usual_start(streamed) or 0):
            return self
        return self._gone_down(sent, now, "no output", breaks=False)

    def probed(self, now: float) -> "Health":
        shortest = _SHORTEST_GAP_IF_IT_BREAKS if self.breaks else _SHORTEST_GAP
        gap = min(max((now - self.trouble) / 4, shortest), LONGEST_GAP)
        return self._replace(probe_due=now + gap)

    def _gone_down(self, sent: float, now: float, reason: str, *, breaks: bool) -> "Health":
        if self.down:
            return self
        # One that breaks a share of its answers keeps coming back, and that is one long trouble.
        is_relapse = breaks and self.breaks and now - self.turned < LONGEST_GAP
        trouble = self.trouble if is_relapse else sent
        return self._replace(down=reason, breaks=breaks, trouble=trouble, turned=now).probed(now)

    def usual_start(self, streamed: bool) -> float | None:
        """The time within which nine answers in ten have started, if any has."""
        starts = self.starts if streamed else self.plain_starts
        return sorted(starts)[len(starts) * 9 // 10] if starts else None

    def hedge_delay(self, streamed: bool) -> float | None:
        """The silence that is worth a second attempt, or None if too little is known."""
        starts = sorted(self.starts if streamed else self.plain_starts)
        if len(starts) < _FEWEST_TO_HEDGE:
            return None
        # The median takes over where so many answers are slow that the usual time is one of them.
        delay = min(1.5 * starts[len(starts) * 9 // 10], 3 * starts[len(starts) // 2])
        return max(delay, _LEAST_HEDGE_DELAY)

    def stored(self, now: float) -> list[object]:
        """As JSON values, with each time counted from `now`."""
        return [*self[:6], *(time - now for time in self[6:])]

    @classmethod
    def loaded(cls, values: Any, now: float) -> "Health":
        down, breaks, failures, timeouts, starts, plain_starts, *times = values
        times = [time + now for time in times]
        return cls(down, breaks, failures, timeouts, (*starts,), (*plain_starts,), *times)
