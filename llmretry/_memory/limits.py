"""The two limits that a pacer can learn: a rate, and a cap on concurrency.

Each is tested again and again by sending a little more, so one that has lifted is soon forgotten.
The pacer decides which of them a 429 speaks for. The numbers were chosen against the simulated
limits in the pacer's tests.
"""

from dataclasses import dataclass
from math import inf

#: How many requests are enough to judge by.
SAMPLE = 6
#: The factor between a wait and the next longer one.
STEP = 3
#: Seconds after which a limit is tested again, unless requests are too rare or slow for that.
RETEST = 10.0
#: Seconds for which a limit is believed without further proof. This outlasts the usual windows.
PATIENCE = 120.0


@dataclass(slots=True)
class _Round:
    """The requests between two pauses."""

    began: float
    #: How many requests had been accepted before it.
    accepted: int = 0
    #: Requests a second at its start.
    rate: float = inf
    #: Seconds in which that rate doubles. Zero in the first round, which has no limit.
    doubling_time: float = 0.0
    #: Whether the rate comes from the first round, which may have spent a saved-up allowance.
    is_guess: bool = False
    #: Whether its latest request had to wait for the pace.
    is_paced: bool = False
    has_refusal: bool = False


class Pace:
    """A limit on the rate. After a pause, requests go one by one at the rate that was accepted.

    That rate is the requests accepted in a round, over the round and the pause that ends it. For a
    bucket or a window, this is the limit itself. It then rises, slowly at first and then steeply.
    """

    def __init__(self, now: float) -> None:
        #: The last is the current one. Rounds in which nothing was accepted are dropped.
        self._rounds: tuple[_Round, ...] = (_Round(now),)
        self.next_slot = -inf

    def gap(self, now: float) -> float:
        """Seconds from one request to the next."""
        current = self._rounds[-1]
        if not current.doubling_time:
            return 0.0
        age = min(max(now - current.began, 0) / current.doubling_time, SAMPLE)
        # Cubing the age keeps the rate near the known limit at first, and then lets it soar.
        return min(0.5 ** (age**3) / current.rate, current.doubling_time)

    def take_slot(self, now: float, *, waited: bool) -> None:
        gap = self.gap(now)
        self._rounds[-1].is_paced = waited
        # A caller that wakes late may catch up by half a slot, and no more.
        self.next_slot = max(self.next_slot, now - gap / 2) + gap if gap else -inf

    def explains(self, now: float, pause: float, accepted: int) -> bool:
        """Note a refusal, and say whether it came where the known limit would put it.

        A real limit refuses once the pace has risen, and allows about as much as it did before. A
        refusal that comes sooner looks like chance, and then the rest of the round's may be too.
        """
        current = self._rounds[-1]
        is_first, current.has_refusal = not current.has_refusal, True
        age = now - current.began
        if age < 0:  # the request was on its way when the pause began
            return True
        rate = (accepted - current.accepted) / (age + pause)
        is_due = age > min(current.doubling_time / 2, RETEST)
        is_recent = current.is_paced or age < PATIENCE
        is_as_known = current.is_guess or rate > current.rate / 2
        return is_first and is_due and is_recent and is_as_known

    def pause(
        self, now: float, seconds: float, accepted: int, *, hinted: bool, cost: float
    ) -> None:
        """End the round, and plan the next.

        `accepted` counts every request so far that was not refused. `cost` is about how many
        seconds a refusal takes from its call: the dearer it is, the more slowly the rate rises.
        """
        # Late refusals can show that a round had no success. Then the one before it is the basis.
        oldest, *later = rounds = self._rounds
        *earlier, basis = oldest, *(each for each in later if each.accepted < accepted)
        if now < basis.began:  # the refusal was reported late, and is old news
            return
        resume_at = max(rounds[-1].began, now + seconds)
        # A hint is rounded up to whole seconds, and not every limit saves up that extra time.
        length = resume_at - basis.began - (min(seconds, 1) / 2 if hinted else 0)
        rate = max(accepted - basis.accepted, 1) / length
        # A limit that stays shut for many slots is a window. Its whole allowance returns at once.
        is_window = seconds > max(1, SAMPLE / rate)
        if basis.is_paced and not is_window:
            doubling_time = max(min(STEP * cost, RETEST), SAMPLE / rate)
        elif basis.is_paced:
            doubling_time = seconds / STEP
        else:  # the rate may only show how little the callers wanted
            doubling_time = min(cost, 1)
        coming = _Round(resume_at, accepted, rate, doubling_time, is_guess=basis.rate == inf)
        self._rounds = (*earlier[-SAMPLE:], basis, coming)
        self.next_slot = resume_at


class Cap:
    """A limit on the requests in flight. After a while one more is let in, to test it.

    If that one is refused, the next test comes later. If not, more follow ever sooner.
    """

    def __init__(self) -> None:
        self.size = self._size_found = inf
        self.grows_at = self._found_at = -inf
        #: Seconds from a refusal to the first test, and from one test to the next.
        self._first_wait = self._next_wait = 0.0
        #: How long a refusal takes to come. A test waits for the verdict on the one before.
        self._round_trip = 0.0

    @property
    def is_being_tested(self) -> bool:
        return self.size == self._size_found + 1 < inf

    def grow(self, now: float) -> None:
        self._next_wait = max(self._next_wait / STEP, 2 * self._round_trip)
        self.size, self.grows_at = self.size + 1, now + self._next_wait

    def found(self, size: int, sent_at: float, now: float, shortest: float, longest: float) -> None:
        """The server had no room beside `size` requests. The next test waits between the bounds."""
        if sent_at > self._found_at:  # refusals that come together count as one
            self._round_trip = now - sent_at
            last_wait = self._first_wait if self.is_being_tested else 0
            self._first_wait = min(
                max(last_wait * STEP, self._round_trip * STEP, shortest), longest
            )
        self.size = self._size_found = size
        self._found_at, self._next_wait = now, self._first_wait
        self.grows_at = now + self._first_wait
