"""When each request may go, from what the calls on one model have learned of its limits.

Until the first 429 this only counts. The refused call always waits by itself. What the others do
depends on the evidence:

1. If the same call is refused twice running, that says nothing about the others, and they go on.
2. Any other *holds* everyone for its hint, or briefly without one. An answer ends the hold, as it
   shows that the server is still serving. So a stray 429 costs a busy client next to nothing.
3. If more requests were in flight than the server has lately accepted, that sets a `Cap`.
4. Otherwise, if `Chance` cannot explain the refusal or the known rate can, everyone *pauses* in
   full, and resumes at the `Pace` that the server had been accepting.

Every time is handed in, so the rules can be tested without waiting. A signal handler can make a
call, and Ctrl-C can strike, in the middle of any method. So each change is made in one step, and at
worst a request goes a little early or late.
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

from .._base.policy import Policy
from .chance import Chance
from .limits import PATIENCE, RETEST, SAMPLE, STEP, Cap, Pace

#: Seconds after which a queued call that has stopped asking no longer holds up those behind it.
_ABSENCE = 2.5
#: Without a hint, a pause lasts this share of the time for which nothing has got through.
_PAUSE_SHARE = 0.6

_place_of, _refusals_of = attrgetter("place"), attrgetter("refusals")
_serial_numbers = count()


class Pacer:
    """The queue for one model. A request's *crowd* is how many were in flight, itself included."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._queue: list[Turn] = []
        #: When each was sent. A turn that is dropped without being left takes itself out.
        self._in_flight: dict[ref[Turn], float] = {}
        self._pace, self._cap, self._chance = Pace(0), Cap(), Chance()
        self._sent = self._refused = 0
        #: How many requests were in flight with each of the latest that were answered.
        self._accepted_crowds: deque[int] = deque(maxlen=SAMPLE)
        #: Which call was refused last, and how many requests were in flight with it.
        self._refused_call, self._refused_crowd = -1, 0
        #: When the latest answer came, and when the newest request that has an answer was sent.
        self._answered_at = self._accepted_at = -inf
        #: The first refusal after which no request has been sent and answered.
        self._shut_since = -inf
        #: The hold lasts until the second time, unless an answer has come since the first.
        self._hold = (-inf, -inf)

    @property
    def opens_at(self) -> float:
        """No request will be let go before this."""
        return max(self._pace.next_slot, -inf if self._in_flight else self._held_until())

    def _held_until(self) -> float:
        since, until = self._hold
        return until if self._answered_at < since else -inf

    def _admit(self, turn: "Turn", now: float) -> float:
        with self._lock:
            if self._refused:
                if wait := self._wait_in_queue(turn, now):
                    return wait
                self._pace.take_slot(now, waited=turn.is_paced)
                self._dequeue(turn)
            elif not self._sent:
                self._pace = Pace(now)
            self._sent += 1
            self._in_flight[ref(turn, self._in_flight.pop)] = now
            turn.number, turn.crowd, turn.sent_at = self._sent, len(self._in_flight), now
            return 0

    def _wait_in_queue(self, turn: "Turn", now: float) -> float:
        """Queue a turn if it is new. Returns 0 once the hold, the pace and the cap let it go."""
        queue, pace, cap = self._queue, self._pace, self._cap
        turn.asked_at = now
        if turn not in queue:
            insort(queue, turn, key=_place_of)
        while (first := queue[:1]) and first[0].asked_at < now - _ABSENCE:
            self._dequeue(first[0])
        ahead = bisect_left(queue, turn.place, key=_place_of)
        slot = pace.next_slot + ahead * pace.gap(now)
        if (start := max(slot, self._held_until())) > now:
            turn.is_paced = slot > now
            return start - now
        if len(self._in_flight) + ahead < cap.size:
            return 0
        turn.is_paced = False
        # A test may cost a retry, so it falls to the first call among those with the most left.
        may_test = len(self._in_flight) >= cap.size and now >= cap.grows_at
        if may_test and turn is min(queue, key=_refusals_of, default=turn):
            cap.grow(now)
            turn.tests_cap = cap.is_being_tested
            return 0
        # Only an estimate: the first in line is woken as soon as there is room.
        until_test = cap.grows_at - now if now < cap.grows_at else _ABSENCE
        until_answer = (now - self._accepted_at) * (ahead + 1) / cap.size
        return min(until_test, until_answer) if until_answer > 0 else until_test

    def _dequeue(self, turn: "Turn") -> None:
        """Take a turn out of the queue if it is there, and let the first in line ask again."""
        if self._queue:
            with suppress(ValueError):
                self._queue.remove(turn)
            for first in self._queue[:1]:
                first.wake()

    def _leave(self, turn: "Turn") -> None:
        self._in_flight.pop(ref(turn), None)
        self._dequeue(turn)

    def _note_answer(self, turn: "Turn", now: float) -> None:
        # No lock: its holder may be in a signal handler, waiting for this very answer.
        self._accepted_crowds.append(min(turn.crowd, len(self._in_flight)))
        self._answered_at = now
        self._accepted_at = max(self._accepted_at, turn.sent_at)
        self._leave(turn)

    def _note_refusal(
        self, turn: "Turn", now: float, hint: float | None, policy: Policy, retrying: bool
    ) -> None:
        with self._lock:
            if self._cap.size < inf:  # a request that was sent just after it may have overtaken it
                turn.crowd = max(turn.crowd, len(self._in_flight))
            self._in_flight.pop(ref(turn), None)
            self._refused += 1
            if self._accepted_at >= self._shut_since:
                self._shut_since = now
            if now > self._hold[1] + RETEST:  # a quiet client's refusals do not add up to a limit
                self._chance.forget()

            is_same_call = turn.call == self._refused_call
            if not is_same_call:
                self._chance.refused(turn.number)
            is_capped = self._is_over_cap(turn) and (turn.tests_cap or not self._chance.is_likely)
            self._refused_call, self._refused_crowd = turn.call, turn.crowd
            turn.refusals += 1
            # After a hint the first place is the safest, and goes to the call that was refused.
            # Otherwise the first place is a test of the limit, and the calls take turns at it.
            turn.keeps_place = bool(hint) and not is_capped

            if is_capped:
                self._learn_cap(turn, now, policy)
            pause = hint or (self._pause_without_hint(now, policy) if retrying else 0)
            if is_same_call or not pause:
                return
            self._hold = max(self._hold[0], turn.sent_at), max(self._held_until(), now + pause)
            if not is_capped:
                self._learn_pace(now, pause, hint, policy)

    def _is_over_cap(self, turn: "Turn") -> bool:
        """Whether a refused request was one more than the server has lately had in flight."""
        is_record = turn.tests_cap or turn.crowd > max(self._accepted_crowds, default=1)
        # A rising pace sets records too, but only a cap refuses at the same one twice.
        is_repeated = turn.crowd == self._refused_crowd
        return bool(self._in_flight) and is_record and (is_repeated or not turn.is_paced)

    def _learn_cap(self, turn: "Turn", now: float, policy: Policy) -> None:
        size = max(min(len(self._in_flight), turn.crowd - 1), 1)
        # Where answers are slow, tests of the cap are rarer.
        longest = min(max(RETEST, (now - self._accepted_at) * STEP), PATIENCE)
        self._cap.found(size, turn.sent_at, now, policy.backoff_initial / STEP, longest)
        if turn.tests_cap or self._chance.is_ruled_out:
            self._chance.explained()

    def _learn_pace(self, now: float, pause: float, hint: float | None, policy: Policy) -> None:
        if self._is_shut_for_good(now):
            self._cap = Cap()
            return
        chance, accepted = self._chance, self._sent - self._refused
        is_expected = self._pace.explains(now, pause, accepted) and not chance.is_likely
        if is_expected or chance.is_ruled_out:
            cost = max(hint or 0, policy.backoff_initial)
            self._pace.pause(now, pause, accepted, hinted=bool(hint), cost=cost)
            self._cap = Cap()
            chance.explained()

    def _pause_without_hint(self, now: float, policy: Policy) -> float:
        """A slot at least, and longer while nothing gets through."""
        if self._is_shut_for_good(now):
            return 0
        shut_for = now - max([self._shut_since, *self._in_flight.values()])
        shortest = max(policy.backoff_initial / STEP, self._pace.gap(now))
        return min(max(shortest, min(shut_for * _PAUSE_SHARE, RETEST)), policy.backoff_max)

    def _is_shut_for_good(self, now: float) -> bool:
        """Whether to stop pacing, so that every call uses up its retries and fails in good time."""
        return now > self._shut_since + PATIENCE


class Turn:
    """One request's place in a pacer's queue. The runner uses its methods, the pacer its fields."""

    def __init__(
        self, pacer: Pacer, now: float, wake: Callable[[], None], before: "Turn | None"
    ) -> None:
        """`before` is the same call's last turn on this model. `wake` makes the call ask again."""
        self._pacer, self.wake = pacer, wake
        serial = next(_serial_numbers)
        self.call: int = before.call if before else serial
        #: The queue is sorted by this.
        self.place: tuple[float, int] = (
            before.place[0] if before and before.keeps_place else now,
            serial,
        )
        #: How often the call has been refused.
        self.refusals: int = before.refusals if before else 0
        self.asked_at = self.sent_at = now
        #: How many requests had been sent when this one was, and how many were in flight with it.
        self.number = self.crowd = 0
        #: Whether it waited for the pace, and whether it was let in above the cap.
        self.is_paced = self.tests_cap = False
        #: Whether the call's next turn inherits its place.
        self.keeps_place: bool = False

    def wait(self, now: float) -> float:
        """Return 0 if the request may go now, or else about how long it has to wait."""
        return self._pacer._admit(self, now)

    def answered(self, now: float) -> None:
        """The server has given a whole answer. This is called on the attempt's worker."""
        self._pacer._note_answer(self, now)

    def refused(self, now: float, hint: float | None, policy: Policy, *, retrying: bool) -> None:
        """The server answered with a 429 at `now`."""
        self._pacer._note_refusal(self, now, hint, policy, retrying)

    def leave(self) -> None:
        """The request is over, or will not be sent. Safe to repeat, and safe in a finalizer."""
        self._pacer._leave(self)
