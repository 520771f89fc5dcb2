"""When each request may go, where a model's limit can only be inferred from its 429s.

1. Three first attempts in a row that are refused prove a limit. Fewer are taken for strays.
2. Calls then pause, and one at a time goes as a test. Tests get rarer while they are refused.
3. After a test that is not refused, calls go at the rate that the server has accepted. That rises
   until it is refused again. The longer a limit has held, the more slowly it rises.
4. A 429 with more requests in flight than the server has lately accepted caps their number
   instead. One more is let in as a test, and tests get rarer while the cap holds.
5. A retry may be refused for its prompt alone, so it is no evidence about new calls. Retries also
   keep to a second pace, and only that one learns from them.

Every time is handed in. If Ctrl-C cuts a method short, at worst a request goes early or late.
"""

import threading
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from math import inf
from operator import attrgetter
from weakref import ref

from .._base.policy import Policy, longest_backoff

#: How many refusals in a row prove a limit, and how many requests are enough to judge by.
_PROOF, _SAMPLE = 3, 6
#: The usual bounds, in seconds, of a pause and of the time in which a rate doubles.
_SHORTEST, _LONGEST = 0.4, 10.0
#: Seconds that outlast the usual windows. A server that refuses for longer is shut for good.
_PATIENCE = 120.0
#: Seconds after which a queued call that has stopped asking no longer holds up those behind it.
_ABSENCE = 2.5

_places, _place_of = count(), attrgetter("place")


class _Pace:
    """A queue, and the rate at which it moves."""

    def __init__(self) -> None:
        self.queue: list[Turn] = []
        self.next_slot = self._paused_until = self._needed_at = self._found_at = -inf
        self._rate, self._doubling_time, self._round_trip = inf, _SHORTEST, 0.0
        #: For how many doubling times calls have waited on this rate. Infinite if there is none.
        self._age = inf
        self._refused: deque[int] = deque(maxlen=_SAMPLE**2)
        self._has_strays = False
        #: When the server last began to refuse and how much it had accepted, and the time before.
        self.shut = self._shut_before = (0.0, 0)

    @property
    def _gap(self) -> float:
        # The rate starts a tenth below the limit. Cubing the age keeps it near, then lets it soar.
        return min(0.5 ** (self._age**3) / (0.9 * self._rate), self._doubling_time)

    def wait(self, turn: "Turn", now: float) -> float:
        """Queue a turn if it is new, and return about how long it is until its slot."""
        if turn not in self.queue:
            insort(self.queue, turn, key=_place_of)
        while (first := self.queue[:1]) and first[0].asked_at < now - _ABSENCE:
            self.remove(first[0])
        return max(self.next_slot - now, 0) + self.ahead_of(turn) * self._gap

    def ahead_of(self, turn: "Turn") -> int:
        return bisect_left(self.queue, turn.place, key=_place_of)

    def remove(self, turn: "Turn") -> None:
        if self.queue:
            # A call that only looked, as at each replica, makes no room and so wakes nobody.
            makes_room = turn.number or self.queue[:1] == [turn]
            with suppress(ValueError):
                self.queue.remove(turn)
            for first in self.queue[:1] if makes_room else ():
                first.wake()

    def take_slot(self, turn: "Turn", now: float) -> None:
        if turn.is_paced:
            self._age += self._gap / self._doubling_time
            self._needed_at = max(self._needed_at, now)
        elif now > self._needed_at + max(_LONGEST, self._doubling_time):  # nobody waits any more
            self._age = inf
        if self.next_slot == self._paused_until:  # a test, whose refusal needs time to come
            self.next_slot = now + max(self._gap, 2 * self._round_trip)
        else:  # a caller that wakes late may catch up by half a slot
            self.next_slot = max(self.next_slot, now - self._gap / 2) + self._gap
        self.remove(turn)

    def is_limit(self, turn: "Turn", number: int, accepted: int) -> bool:
        """Note that request `number` was refused, and say whether that is more than a stray."""
        self._refused.append(number)
        is_proved = sum(abs(number - each) < _PROOF for each in self._refused) >= _PROOF
        # One refusal confirms a known limit, if it is the first and the rate is back up to it.
        is_due = 0.4 < self._age < inf and accepted >= self.shut[1] + _SAMPLE
        is_proved = is_proved or (is_due and not self._has_strays)
        self._has_strays = not (is_proved or self._is_still_shut(turn, accepted))
        return not self._has_strays

    def _is_still_shut(self, turn: "Turn", accepted: int) -> bool:
        return self._age < inf and (turn.sent_at < self._paused_until or accepted <= self.shut[1])

    def pause(self, turn: "Turn", now: float, accepted: int, hint: float, longest: float) -> None:
        """Pause, and set the rate that follows. `accepted` counts all that were not refused."""
        if not (is_still_shut := self._is_still_shut(turn, accepted)):
            self._shut_before, self.shut = self.shut, (now, accepted)
        self.shut = shut_at, accepted = self.shut[0], min(self.shut[1], accepted)
        # Both times the server had nothing left, so what it accepted in between is its rate.
        began, accepted_before = self._shut_before
        rate = max(accepted - accepted_before, 1) / max(shut_at - began, _SHORTEST)
        # A much lower rate is a new limit. Or it is chance, which must not ratchet the rate down.
        if self._age == inf or (rate < 0.6 * self._rate and not is_still_shut):
            self._found_at = now
        held_for, shut_for = now - self._found_at, now - shut_at
        # A hint may be about one prompt, so it is trusted only for as long as the limit has held.
        pause = min(max(_SHORTEST, shut_for / 2, min(max(hint, 2 / rate), held_for)), longest)
        # A limit that stays shut for many slots is a window, whose allowance returns all at once.
        is_window = shut_for + pause > max(_SAMPLE / rate, 1)
        slowest = _SHORTEST if is_window else max(_LONGEST, _SAMPLE / rate)
        self._doubling_time = min(max(3 * held_for, _SHORTEST), slowest)
        self._rate, self._age, self._round_trip = rate, 0, now - turn.sent_at
        if shut_for > _PATIENCE:  # let every call use up its retries, and fail in good time
            self._rate, self._round_trip, pause = inf, 0, 0
        self.next_slot = self._paused_until = now + pause
        self._needed_at = now + max(pause, hint)


class _Cap:
    """How many requests may be in flight. A request's *crowd* is how many were, itself included."""

    def __init__(self) -> None:
        self.size = self._size_found = inf
        self.accepted_crowds: deque[int] = deque(maxlen=_SAMPLE)
        self._found_at = self._test_at = self._test_gap = self._round_trip = 0.0

    def wait(self, turn: "Turn", now: float, in_flight: int, ahead: int) -> float:
        """Return 0 if there is room or a test is due. An answer can cut any other wait short."""
        if in_flight + ahead < self.size:
            return 0
        turn.is_paced = False
        if ahead or now < self._test_at:
            return max(self._test_at - now, _SHORTEST if ahead else 0)
        self.size, turn.tests_cap = self.size + 1, True
        self._test_gap /= 3  # unless this one is refused
        self._test_at = now + max(self._test_gap, 2 * self._round_trip)
        return 0

    def explains(self, turn: "Turn", now: float, in_flight: int) -> bool:
        """Learn from a refusal if it was for one request too many, and say whether it was."""
        # A request that was sent just after it may have overtaken it.
        is_record = max(turn.crowd, in_flight + 1) > max(self.accepted_crowds, default=1)
        if not in_flight or not (turn.tests_cap or (is_record and not turn.is_retry)):
            return False
        is_repeated, self._size_found = in_flight == self._size_found, in_flight
        if not is_repeated:
            self._found_at = now
            if turn.is_paced:  # a rising rate sets records too, but never the same one twice
                return False
        gap = min(max(2 * (now - self._found_at), _SHORTEST), _PATIENCE) if is_repeated else 0
        self.size, self._test_gap, self._round_trip = in_flight, gap, now - turn.sent_at
        self._test_at = now + max(gap, self._round_trip)
        return True


class Pacer:
    """What the calls on one model have learned. Until the first 429 it only counts."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pace, self._retry_pace, self._cap = _Pace(), _Pace(), _Cap()
        #: A turn that is dropped without being left takes itself out.
        self._in_flight: set[ref[Turn]] = set()
        self._sent = self._first_attempts = self._refused = self._firsts_refused = 0

    @property
    def opens_at(self) -> float:
        """No request will be let go before this, unless its `go_by` comes first."""
        return self._pace.next_slot

    def _admit(self, turn: "Turn", now: float) -> float:
        if self._refused:
            if now < turn.go_by and (wait := self._wait(turn, now)):
                return min(wait, turn.go_by - now)
            self._pace.take_slot(turn, now)
            if turn.is_retry:
                self._retry_pace.take_slot(turn, now)
        elif not self._sent:
            self._pace.shut = self._retry_pace.shut = now, 0
        self._sent += 1
        self._first_attempts += not turn.is_retry
        self._in_flight.add(ref(turn, self._in_flight.discard))
        turn.number, turn.first_number = self._sent, self._first_attempts
        turn.crowd, turn.sent_at = len(self._in_flight), now
        return 0

    def _wait(self, turn: "Turn", now: float) -> float:
        turn.asked_at = now
        if turn.is_retry and (wait := self._retry_pace.wait(turn, now)):
            if turn in self._pace.queue:  # new calls must not wait behind it
                self._pace.remove(turn)
        elif not (wait := self._pace.wait(turn, now)):
            return self._cap.wait(turn, now, len(self._in_flight), self._pace.ahead_of(turn))
        turn.is_paced = True
        return wait

    def _learn(self, turn: "Turn", now: float, hint: float, longest: float) -> None:
        self._in_flight.discard(ref(turn))
        self._refused += 1
        self._firsts_refused += not turn.is_retry
        accepted, firsts = self._sent - self._refused, self._first_attempts - self._firsts_refused
        if not turn.is_retry:
            turn.firsts_accepted = firsts
        if self._cap.explains(turn, now, len(self._in_flight)):
            return
        if not turn.is_retry and self._pace.is_limit(turn, turn.first_number, accepted):
            self._pace.pause(turn, now, accepted, hint, min(longest, _LONGEST))
            self._cap.size = inf
        is_passed_by = firsts > turn.firsts_accepted + _SAMPLE  # then new calls are the evidence
        if not is_passed_by and self._retry_pace.is_limit(turn, turn.number, accepted):
            self._retry_pace.pause(turn, now, accepted, hint, longest)


class Turn:
    """One request's place in a pacer's queue. The runner uses its methods, the pacer its fields.

    `before` is the same call's last turn on this model. `wake` makes the call ask again. At `go_by`
    the request is let go, whatever has been inferred.
    """

    def __init__(
        self,
        pacer: Pacer,
        now: float,
        wake: Callable[[], None],
        before: "Turn | None",
        go_by: float = inf,
    ) -> None:
        self._pacer, self.wake, self.go_by = pacer, wake, go_by
        self.place, self.asked_at, self.sent_at = next(_places), now, now
        self.is_retry: bool = before is not None and (before.is_retry or before.number > 0)
        #: Once it is sent, its number among all requests and among first attempts, and its crowd.
        self.number: int = 0
        self.first_number = self.crowd = 0
        #: How many first attempts had been accepted when this call's was refused.
        self.firsts_accepted: int = before.firsts_accepted if before else 0
        #: Whether it waited for a pace, and whether it was let in above the cap.
        self.is_paced = self.tests_cap = False

    @property
    def is_set_aside(self) -> bool:
        """Whether it is a retry that waits only for other retries, while new calls pass it."""
        return self.is_retry and self not in self._pacer._pace.queue

    def wait(self, now: float) -> float:
        """Return 0 if the request may go now, or else about how long it has to wait."""
        with self._pacer._lock:
            return self._pacer._admit(self, now)

    def answered(self, now: float) -> None:
        """The server has given a whole answer. This is called on the attempt's worker."""
        with self._pacer._lock:
            self._pacer._cap.accepted_crowds.append(min(self.crowd, len(self._pacer._in_flight)))
        self.leave()

    def refused(self, now: float, hint: float | None, policy: Policy, *, retrying: bool) -> None:
        """The server answered with a 429 at `now`."""
        # Without a hint, calls pause no longer than their settings would let them back off.
        longest = hint or min(longest_backoff(policy, _SAMPLE) if retrying else 0, _LONGEST)
        with self._pacer._lock:
            self._pacer._learn(self, now, hint or 0, longest)

    def leave(self) -> None:
        """The request is over, or will not be sent. It takes no lock, and is safe to repeat."""
        self._pacer._in_flight.discard(ref(self))
        self._pacer._pace.remove(self)
        self._pacer._retry_pace.remove(self)
