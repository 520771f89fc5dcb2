"""When each request may go, where a model's limit can only be inferred from its 429s.

1. Three first attempts in a row that are refused show a limit. Fewer are taken for strays.
2. Calls then pause, and one at a time goes as a test. A few neighbouring prompts may be at fault,
   so tests come quickly until six in a row have been refused. That is proof, and tests get rarer.
3. After a test that is not refused, calls go at the rate that the server has accepted. That rises
   until it is refused again. Once it is back at the limit, one refusal is enough for a pause.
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
from typing import NamedTuple
from weakref import ref

from .._base.policy import Policy, longest_backoff

#: How many refusals in a row show a limit, and how many requests are enough to be sure of anything.
_SIGN, _SAMPLE = 3, 6
#: The bounds, in seconds, of the time between two tests of a pause.
_SHORTEST, _LONGEST = 1 / 3, 10.0
#: The factor between a wait and the next longer one.
_STEP = 3
#: Seconds to which a hint is rounded up. A pause as short as this is not worth a test.
_ROUNDING = 1.0
#: The age at which a rate is a twentieth above the known limit, so that a refusal is due.
_DUE_AGE = 0.4
#: Seconds that outlast the usual windows. A server that refuses for longer is shut for good.
_PATIENCE = 120.0
#: Seconds after which a queued call that has stopped asking no longer holds up those behind it.
_ABSENCE = 2.5

_places, _place_of = count(), attrgetter("place")


class _Shut(NamedTuple):
    at: float
    #: How many requests had been accepted by then.
    accepted: int


class _Pace:
    """A queue, and the rate at which it moves."""

    def __init__(self) -> None:
        self.queue: list[Turn] = []
        self.next_slot = self._paused_until = self._needed_at = self._found_at = -inf
        self._rate, self._doubling_time, self._round_trip = inf, _SHORTEST, 0.0
        #: For how many doubling times calls have waited on this rate. Infinite if there is none.
        self._age = inf
        #: Whether the rate comes from before the first pause, and so includes a saved-up allowance.
        self._is_guess = False
        #: The numbers of the latest requests that were refused.
        self.refused: deque[int] = deque(maxlen=_SAMPLE**2)
        self._proved_at = inf
        #: Whether the latest refusal was a stray, and whether it came where the limit would put it.
        self._was_stray = self._was_due = False
        #: The latest times at which the server began to refuse. The first request counts as one.
        self.shuts = deque([_Shut(0, 0)] * 2, maxlen=_SAMPLE)

    @property
    def _gap(self) -> float:
        # Cubing the age keeps the rate near the known limit at first, and then lets it soar.
        return min(0.5 ** (self._age**3) / self._rate, self._doubling_time)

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

    def rise(self, turn: "Turn", now: float) -> None:
        """The rate rises with each request that has waited for it."""
        if turn.is_paced:
            self._age += self._gap / self._doubling_time
            self._needed_at = max(self._needed_at, now)
        elif now > self._needed_at + max(_LONGEST, self._doubling_time):  # nobody waits any more
            self._age = inf

    def fall_back(self, turn: "Turn") -> None:
        """Take back the rise of a retry that was refused: it shows neither a limit nor room."""
        if turn.is_paced and self._age < inf:
            self._age = max(self._age - self._gap / self._doubling_time, 0)

    def take_slot(self, turn: "Turn", now: float) -> None:
        is_test = self.next_slot == self._paused_until and self._age < inf
        if is_test:  # its refusal needs time to come
            self.next_slot = now + max(self._gap, 2 * self._round_trip)
        else:  # a caller that wakes late may catch up by half a slot
            self.next_slot = max(self.next_slot, now - self._gap / 2) + self._gap
        self.remove(turn)

    def hold(self, now: float, round_trip: float) -> None:
        """Give the requests on their way time to be refused too, unless strays are usual here."""
        if not self._was_stray:
            self.next_slot = max(self.next_slot, now + min(2 * round_trip, _SHORTEST))

    def is_limit(self, turn: "Turn", number: int, accepted: int) -> bool:
        """Whether the refusal of request `number` is more than a stray."""
        if self._age == inf:
            self._proved_at = inf
        if self._is_in_a_row(number, _SAMPLE):
            self._proved_at = min(self._proved_at, turn.sent_at)
        self._was_due = not self._was_stray and self._is_due(turn, accepted)
        is_shown = self._was_due or self._is_in_a_row(number, _SIGN)
        self._was_stray = not (is_shown or self._is_still_shut(turn, accepted))
        return not self._was_stray

    def _is_due(self, turn: "Turn", accepted: int) -> bool:
        """A real limit refuses once the rate has risen, and allows about as much as before."""
        is_proved, allowed = self._proved_at < inf, accepted - self.shuts[-1].accepted
        if is_proved and self._is_guess:
            return True
        expected = 0 if self._is_guess else self._rate * (turn.sent_at - self.shuts[-1].at)
        is_enough = allowed >= max(0.75 * expected, 0 if is_proved else _SAMPLE)
        return _DUE_AGE < self._age < inf and is_enough

    def _is_in_a_row(self, number: int, length: int) -> bool:
        return sum(abs(number - each) < length for each in self.refused) >= length

    def _is_still_shut(self, turn: "Turn", accepted: int) -> bool:
        is_old_news = turn.sent_at < self._paused_until
        return self._age < inf and (is_old_news or accepted <= self.shuts[-1].accepted)

    def pause(self, turn: "Turn", now: float, accepted: int, hint: float, longest: float) -> None:
        """Pause, and set the rate that follows. `accepted` counts all that were not refused."""
        shuts = self.shuts
        if not (is_still_shut := self._is_still_shut(turn, accepted)):
            shuts.append(_Shut(now, accepted))
            self._is_guess = self._age == inf
        # Late refusals can show that fewer were accepted, or none since it was last shut.
        if len(shuts) > 2 and accepted <= shuts[-2].accepted and not self._is_guess:
            shuts.pop()
        shuts[-1] = shut_at, accepted = _Shut(shuts[-1].at, min(shuts[-1].accepted, accepted))
        # Both times the server had nothing left, so what it accepted in between is its rate.
        began, allowed = shuts[-2].at, max(accepted - shuts[-2].accepted, 1)
        rate = allowed / max(shut_at - began, _SHORTEST)
        # Under half the rate is a new limit. Or it is chance, which must not ratchet the rate down.
        if self._age == inf or (rate < self._rate / 2 and not is_still_shut):
            self._found_at = now
        held_for, shut_for = now - self._found_at, now - shut_at
        # Without a hint, it lasts a slot, or longer the longer nothing has got through.
        wanted = hint or max(_SHORTEST, 1 / rate, 0.6 * shut_for)
        pause = min(wanted, self._trusted_pause(now), longest)
        if self._is_guess:
            rate = allowed / max(now + pause - began, _SHORTEST)
        self._doubling_time = self._time_to_double(rate, held_for, pause, max(shut_for, wanted))
        self._rate, self._age, self._round_trip = rate, 0, now - turn.sent_at
        if shut_for > _PATIENCE:  # let every call use up its retries, and fail in good time
            self._rate, self._round_trip, pause = inf, 0, 0
        self.next_slot = self._paused_until = now + pause
        self._needed_at = now + max(pause, hint)

    def _trusted_pause(self, now: float) -> float:
        """A hint may be about one prompt, so a pause lasts only as long as the evidence bears."""
        if self._proved_at < inf:
            return max(_STEP * (now - self._proved_at), _ROUNDING)
        return _ROUNDING if self._was_due else _SHORTEST

    def _time_to_double(self, rate: float, held_for: float, pause: float, shut_for: float) -> float:
        """The rate rises quickly while the limit is in doubt, and slowly once it has held."""
        # A limit that stays shut for many slots is a window. Its allowance returns all at once.
        is_window, is_proved = shut_for > max(_SAMPLE / rate, _ROUNDING), self._proved_at < inf
        if not is_proved and (self._is_guess or is_window):
            return _SHORTEST
        if is_window:
            return min(shut_for / _STEP, _ROUNDING)
        shortest = max(_SHORTEST, pause, _SIGN / rate if is_proved else 0)
        return min(max(_STEP * held_for, shortest), max(_STEP * _ROUNDING, _SAMPLE / rate))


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
        self._test_gap /= _STEP  # unless this one is refused
        self._test_at = now + max(self._test_gap, 2 * self._round_trip)
        return 0

    def explains(self, turn: "Turn", now: float, in_flight: int) -> bool:
        """Learn from a refusal if it was for one request too many, and say whether it was."""
        # A request that was sent just after it may have overtaken it.
        is_record = max(turn.crowd, in_flight + 1) > max(self.accepted_crowds, default=1)
        is_evidence = not turn.is_retry or self.size < inf  # a retry only takes back a cap's growth
        if not in_flight or not (turn.tests_cap or (is_record and is_evidence)):
            return False
        is_repeated, self._size_found = in_flight == self._size_found, in_flight
        if not is_repeated:
            self._found_at = now
            if turn.is_paced:  # a rising rate sets records too, but never the same one twice
                return False
        # While the cap holds, each gap between tests is a step longer than the one before.
        gap = min(_SHORTEST + (_STEP - 1) * (now - self._found_at), _PATIENCE) if is_repeated else 0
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
        self._sent = self._first_attempts = self._refused = 0
        #: How many first attempts were answered that had not waited for a pace.
        self._free_passes = 0

    def _admit(self, turn: "Turn", now: float) -> float:
        if self._refused:
            if now < turn.go_by and (wait := self._wait(turn, now)):
                return min(wait, turn.go_by - now)
            self._pace.rise(turn, now)
            self._retry_pace.rise(turn, now)
            self._pace.take_slot(turn, now)
            if turn.is_retry:
                self._retry_pace.take_slot(turn, now)
        elif not self._sent:
            self._pace.shuts[-1] = self._retry_pace.shuts[-1] = _Shut(now, 0)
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
        accepted, turn.was_refused = self._sent - self._refused, True
        self._retry_pace.refused.append(turn.number)
        if not turn.is_retry:
            turn.free_passes = self._free_passes
            self._pace.refused.append(turn.first_number)
            if turn.number < self._sent:
                self._pace.hold(now, now - turn.sent_at)
        if self._cap.explains(turn, now, len(self._in_flight)):
            return
        if not turn.is_retry and self._pace.is_limit(turn, turn.first_number, accepted):
            self._pace.pause(turn, now, accepted, hint, min(longest, _LONGEST))
            self._cap.size = inf
        # If new calls have gone freely since its call was first refused, its prompt is at fault.
        is_passed_by = self._free_passes > turn.free_passes + _SAMPLE
        if not is_passed_by and self._retry_pace.is_limit(turn, turn.number, accepted):
            self._retry_pace.pause(turn, now, accepted, hint, longest)
        if turn.is_retry:
            self._pace.fall_back(turn)


class Turn:
    """One request's place in a pacer's queue. The runner uses its methods, the pacer its fields.

    `before` is the same call's last turn on this model. `wake` makes the call ask again. At `go_by`
    the request is let go whatever has been inferred, unless the server has refused the call itself.
    """

    def __init__(
        self,
        pacer: Pacer,
        now: float,
        wake: Callable[[], None],
        before: "Turn | None",
        go_by: float = inf,
    ) -> None:
        self._pacer, self.wake = pacer, wake
        self.was_refused: bool = before is not None and before.was_refused
        self.go_by = inf if self.was_refused else go_by
        self.place, self.asked_at, self.sent_at = next(_places), now, now
        self.is_retry: bool = before is not None and (before.is_retry or before.number > 0)
        #: Once it is sent, its number among all requests and among first attempts, and its crowd.
        self.number: int = 0
        self.first_number = self.crowd = 0
        #: The pacer's count of free passes when this call's first attempt was refused.
        self.free_passes: int = before.free_passes if before else 0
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
            self._pacer._free_passes += not (self.is_retry or self.is_paced)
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
