"""Which calls of a run may have a request in flight.

A call that a rate limit has refused gives up its seat while it waits. Otherwise a few prompts that
are always refused would hold up all the others. It gets the next free seat when its wait is over.
"""

import threading
from collections.abc import Callable


class Seats:
    def __init__(self, count: int, on_free: Callable[[], None]) -> None:
        self._count, self._on_free = count, on_free
        self._lock = threading.Lock()
        self._taken: set[int] = set()
        #: What wakes each call that is waiting for a seat, the earliest first.
        self._waiting: dict[int, Callable[[], None]] = {}

    @property
    def has_free(self) -> bool:
        return len(self._taken) + len(self._waiting) < self._count

    def take(self, place: int, wake: Callable[[], None]) -> bool:
        """Whether the call at `place` has a seat. If not, it is woken once it has."""
        with self._lock:
            if place in self._taken or self.has_free:
                self._taken.add(place)
                return True
            self._waiting[place] = wake
            return False

    def give_up(self, place: int) -> None:
        with self._lock:
            self._waiting.pop(place, None)
            if place not in self._taken:
                return
            self._taken.remove(place)
            if heir := next(iter(self._waiting.items()), None):
                del self._waiting[heir[0]]
                self._taken.add(heir[0])
        (heir[1] if heir else self._on_free)()


class Seat:
    """One call's use of the seats."""

    def __init__(self, seats: Seats, place: int) -> None:
        self._seats, self._place = seats, place

    def take(self, wake: Callable[[], None]) -> bool:
        return self._seats.take(self._place, wake)

    def give_up(self) -> None:
        self._seats.give_up(self._place)
