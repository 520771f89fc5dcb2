"""Whether a model is answering, as the calls of one client have found. Every time is handed in.

::

    healthy ── a failure ──> in doubt ── more in a row ──> down
       ^                        │                            │
       └──────── an answer ─────┴────────────────────────────┘

* **In doubt**, a model is still asked first, but with a fallback close behind. After a long
  silence the doubt outlasts the next answer, since an outage may hang only some of the calls.
* **Down**, it is asked last, except by one call now and then: a probe.

Only calls that have a fallback act on this. It never takes an attempt away from a call.
"""

import threading
from collections.abc import Callable

#: The weight of failures in a row at which a model is down. An error weighs 1, and a timeout 2.
_DOWN_AT = 3
#: Doubt lasts this many times as long as the silence that caused it.
_DOUBT_LASTS = 10


class Health:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler may make a call in the middle of ours
        #: The weight of the failures since the last answer.
        self.suspicion = 0
        #: Whether any of those failures was a silence, and not an error.
        self.has_been_silent = False
        #: Until when the server has asked to be left alone.
        self.resting_until = 0.0
        #: Functions that wake the calls which are waiting on this model and have a fallback.
        self.waiting: set[Callable[[], None]] = set()
        self._was_announced_down = False
        self._failing_since = 0.0
        self._fails_late = False  # it begins its answers, and then fails
        self._last_answered_sent = 0.0
        self._doubt_until = 0.0
        self._probes = 0
        self._next_probe = 0.0
        self._probe_interval = 0.0

    @property
    def is_down(self) -> bool:
        return self.suspicion >= _DOWN_AT

    def is_in_doubt(self, now: float) -> bool:
        return self.suspicion > 0 or now < self._doubt_until

    def is_avoided(self, now: float) -> bool:
        """Whether other models should be asked before this one."""
        return self.is_down or now < self.resting_until

    def claim_probe(self, now: float) -> int:
        """If an avoided model is due a probe, that probe's number in this outage. Otherwise 0."""
        with self._lock:
            if now < max(self._next_probe, self.resting_until):
                return 0
            self._next_probe = now + self._probe_interval
            self._probes += 1
            return self._probes

    def failed(
        self, sent: float, now: float, *, weight: int, late: bool, silent: bool, probe: bool
    ) -> None:
        """Take the failure of a request sent at `sent`. It is `late` if the answer had begun."""
        with self._lock:
            was_in_doubt = self.is_in_doubt(now)
            if weight > 1 and not late:
                self._doubt_until = max(self._doubt_until, now + _DOUBT_LASTS * (now - sent))
            if sent >= self._last_answered_sent:  # or else a later request has been answered
                if not self.suspicion:
                    self._failing_since = now
                if not self.has_been_silent:
                    self._probes = 0
                self.suspicion += weight
                self.has_been_silent |= silent
                self._fails_late = late
                # A fallback cuts a probe's silence short, but cannot once the answer has begun.
                cost = now - sent if probe or late else 0
                outage = now - self._failing_since
                self._probe_interval = _probe_interval(cost, outage, is_felt=silent or late)
                self._next_probe = now + self._probe_interval
        if self.is_in_doubt(now) and not was_in_doubt:
            for wake in self.waiting.copy():
                wake()

    def responded(self, sent: float, began: float, *, whole: bool) -> None:
        """Take an answer that `began` to come at that time, or only its beginning."""
        with self._lock:
            is_old_news = began < self._failing_since
            if self.suspicion and (is_old_news or (self._fails_late and not whole)):
                return
            if whole:  # a beginning leaves no proof that the answer will end well
                self._last_answered_sent = max(self._last_answered_sent, sent)
            self.suspicion, self.has_been_silent = 0, False

    def announce(self, *, down: bool) -> bool:
        """Whether it is news that the model is down, or that it is back. Each is news only once."""
        with self._lock:
            if self.is_down != down or self._was_announced_down == down:
                return False
            self._was_announced_down = down
            return True


def _probe_interval(cost: float, outage: float, *, is_felt: bool) -> float:
    """Seconds to the next probe, given how long one takes to fail and the outage has lasted.

    A prompt error costs its caller little, and is tried again after a second. A probe that its
    caller feels, as a wait or a broken answer, comes less often. So do the probes of a long outage.
    """
    wanted = max(4 if is_felt else 1, 4 * cost, outage / 20)
    return min(wanted, max(60, cost))
