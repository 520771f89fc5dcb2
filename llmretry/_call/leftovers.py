"""Attempts that outlive their call, so that we learn whether their model is down or only slow.

Nobody reads their output. A worker waits until each begins or fails, and then hangs up.
"""

from collections.abc import Callable
from functools import partial

from .._attempt.attempt import News
from .._base import clock
from .._base.cancel import CancelToken
from .._base.errors import Cancelled, LLMError
from .._base.threads import Mailbox, workers
from .flight import Flight
from .report import log_health

_TICK = 1.0


class Leftovers:
    def __init__(self, inbox: Mailbox[News | None], token: CancelToken | None) -> None:
        """`inbox` is the call's, which has no other reader once the call has ended."""
        self._inbox, self._token = inbox, token
        self._flights: dict[Flight, Callable[[], None]] = {}

    def adopt(self, flight: Flight, now: float) -> bool:
        """Whether `flight` may stay. If so, it takes the place of its model's earlier one."""
        hang_up = partial(self._hang_up, flight)
        if not flight.sent.outlive_call(hang_up, now):
            return False
        self._flights[flight] = hang_up
        return True

    def watch(self) -> None:
        if self._flights:
            try:
                workers.get().run(self._watch)
            except BaseException:
                self.cancel()
                raise

    def cancel(self) -> None:
        """Safe in any thread or a signal handler."""
        for flight in list(self._flights):
            self._hang_up(flight)

    def _hang_up(self, flight: Flight) -> None:
        flight.is_given_up = True  # first, or the shut socket would be taken for the model's fault
        flight.hang_up()
        self._inbox.put(None)

    def _watch(self) -> None:
        try:
            if self._token:
                self._token._subscribe(self.cancel)
            while self._flights:
                for flight in list(self._flights):
                    if _has_learned(flight):
                        self._release(flight)
                if self._flights:
                    self._inbox.get(_TICK)
        finally:
            if self._token:
                self._token._unsubscribe(self.cancel)
            for flight in list(self._flights):
                self._release(flight)
            self._inbox.items.clear()

    def _release(self, flight: Flight) -> None:
        known = flight.sent.route.known
        flight.stop()
        known.model.drop_leftover(self._flights.pop(flight))
        known.records.write()


def _has_learned(flight: Flight) -> bool:
    """Learn what the attempt has shown. Returns whether there is nothing more to wait for."""
    attempt, sent, route = flight.attempt, flight.sent, flight.sent.route
    if attempt.started is not None:
        route.learn_of_beginning(sent, attempt.started)
    elif attempt.ended is None or flight.is_given_up:
        attempt.waiting(clock.now(), 0)  # which backs up the monitor
        return flight.is_given_up
    else:
        try:
            outcome = attempt.outcome()
        except Exception:  # such as from the user's `auth`, with nobody left to raise it to
            return True
        if not isinstance(outcome, LLMError):
            route.learn_of_beginning(sent, attempt.ended)
        elif not isinstance(outcome, Cancelled):
            route.learn_of_failure(sent, outcome, flight.blame(outcome), attempt.ended)
    log_health(route)
    return True
