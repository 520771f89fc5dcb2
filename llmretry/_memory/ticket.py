"""One request's dealings with a ledger: it looks, books, waits, and reports what it is told.

A shared ledger runs each change again on the stored record, where the booking may come out further
back. So a change reads and sets `_booking` when it runs, and never keeps a copy.
"""

from collections.abc import Mapping
from random import SystemRandom

from .._base.reply import Usage
from .health import NEVER
from .ledger import DECLARED, MINUTE, Booking, Demand, Ledger
from .records import Cell
from .stated import Stated

# Where a bucket is half full and can pay for so many like requests, no race between processes can
# empty it. A request then goes without waiting for its booking to be stored.
_AMPLE = 100
_NO_TIME = 1e-6
_random_bits = SystemRandom().getrandbits


class Ticket:
    def __init__(self, cell: Cell[Ledger], demand: Demand, now: float, low_until: float) -> None:
        """Until `low_until` the call has low priority."""
        self._cell, self._demand, self._id = cell, demand, _random_bits(48)
        self._since, self._low_until, self._is_low = now, low_until, low_until > now
        self._booking: Booking = {}
        self._has_claim = self._defies_server = False
        #: When the ledger expects the request to go. Others' requests may overtake a late one.
        self._due_at = now
        #: The seconds for which each bucket held the call back when it last looked.
        self._waits: dict[str, float] = {}
        # The ledger at the last look, and what booking then made of it. Most calls go on to book.
        self._trial: tuple[Ledger, tuple[Ledger, Booking]] | None = None

    @property
    def declared_wait(self) -> float:
        """The part of the last wait that a declared limit forces on a call of any priority."""
        waits = (wait for name, wait in self._waits.items() if name.startswith(DECLARED))
        return max(waits, default=0) if self._low_until == NEVER else 0

    def wait(self, now: float) -> float:
        """Book and return 0 if the request can go now. Otherwise return the wait."""
        wait = self._look(now)
        if not wait and not self._booking:
            self._book(now)
            if not (self._trial and self._cell.value is self._trial[1][0]):
                wait = self._look(now)  # another call may have been quicker
        if wait:
            self._due_at = now + wait
        return wait

    def stay(self, now: float, go_by: float, longest_hint: float) -> bool:
        """Keep the call's place while it waits. Returns False if it should ask again at once.

        What we remember of a server's limit may be out of date. So where waiting for one would be
        as good as failing, the request goes, and the server decides.
        """
        ledger, is_low = self._cell.value, self._low_until != NEVER
        told = {name: wait for name, wait in self._waits.items() if not name.startswith(DECLARED)}
        # A line at a minute's limit is waited out, but a day's limit is like a long hint.
        is_slow = any(
            wait > longest_hint and bucket.window > 2 * MINUTE
            for name, wait in told.items()
            if (bucket := ledger.buckets.get(name))
        )
        if is_low and is_slow:
            self._low_until = NEVER
            return False
        if is_low:
            id, since, due, self._has_claim = self._id, self._since, self._due_at, True
            self._cell.change(lambda ledger: ledger.claimed(id, since, due, now))
        elif is_slow or (told and now + max(told.values()) > go_by):
            self._defies_server = True
            return False
        elif not self._booking:
            self._book(now)
        return True

    def leave(self) -> None:
        """The request will not be sent."""
        if self._booking or self._has_claim:
            self._cell.change(lambda ledger: ledger.left(self._booking, self._id))

    def accepted(self, now: float) -> None:
        """If the server takes a request while it is thought to be shut, we were wrong about it."""
        if self._defies_server and now < self._cell.value.shut_until:
            self._cell.change(lambda ledger: ledger.told_since(now)._replace(shut_until=NEVER))

    def told(self, limits: Mapping[str, Stated], sent: float, now: float) -> None:
        """The response's headers have stated these limits."""
        sent = min(sent, self._due_at)
        self._cell.change(
            lambda ledger: ledger.told(limits, self._booking, sent, now, self._id), routine=True
        )
        if not self._is_ample():
            self._cell.publish()

    def refused(self, limits: Mapping[str, Stated], hint: float | None, now: float) -> bool:
        """Take note of a 429, and return whether its headers explain it."""
        ledger = self._cell.value
        costs = {
            name: ledger.cost(name, limit.size, self._demand) for name, limit in limits.items()
        }
        empty = [name for name, cost in costs.items() if limits[name].remaining < cost]
        # Nobody waits behind a call of low priority, or behind one that may never fit.
        fits = all(costs[name] < limits[name].size for name in empty)
        if empty and fits and hint and not self._is_low:
            self._cell.change(lambda ledger: ledger._replace(shut_until=now + hint))
        return bool(empty and hint)

    def settle(self, usage: Usage, sent: float, now: float) -> None:
        """The request has been answered. Correct its booking by what it used."""
        self.accepted(now)
        used, made, demand = usage.input_tokens, usage.output_tokens or 0, self._demand
        # A limit that the server has stopped stating would otherwise bind us for ever.
        self._cell.change(lambda ledger: ledger.told_since(sent - MINUTE))
        if used is not None and any("tokens" in name for name in self._cell.value.buckets):
            self._cell.change(
                lambda ledger: ledger.settled(self._booking, demand, used, made, now),
                routine=not demand.declared and self._is_ample(),
            )

    def _look(self, now: float) -> float:
        with self._cell.lock:
            ledger = self._cell.value
            waits = ledger.waits(self._booking, now)
            if len(waits) < len(self._booking):  # its place is lost, so it takes another
                self._booking = {}
        if now >= self._low_until or self._booking:
            self._low_until = NEVER
        if self._low_until != NEVER:
            waits = ledger.waits_for_headroom(self._demand, now)
        elif not self._booking:
            booked, booking = ledger.book(self._demand, now, self._id)
            waits, self._trial = booked.waits(booking, now), (ledger, (booked, booking))
        self._waits = {
            name: wait if name.startswith(DECLARED) else max(wait, ledger.shut_until - now)
            for name, wait in waits.items()
            if name.startswith(DECLARED) or not self._defies_server
        }
        wait = max(self._waits.values(), default=0)
        if self._low_until != NEVER:
            wait = max(wait, ledger.wait_for_claim(self._id, self._since, now))
            wait = min(wait, self._low_until - now)
        return wait if wait > _NO_TIME else 0

    def _book(self, now: float) -> None:
        trial = self._trial

        def book(ledger: Ledger) -> Ledger:
            tried = trial[1] if trial and trial[0] is ledger else None
            ledger, self._booking = tried or ledger.book(self._demand, now, self._id)
            return ledger

        # No header corrects a declared limit, so others must hear of each booking in one.
        self._cell.change(book, routine=not (self._demand.declared or self._has_claim))
        if not self._is_ample():
            self._cell.publish()

    def _is_ample(self) -> bool:
        """Whether other processes can do without the news for now."""
        ledger = self._cell.value
        return not self._cell.is_shared or all(
            bucket.level
            > max(_AMPLE * ledger.cost(name, bucket.size, self._demand), bucket.size / 2)
            for name, bucket in ledger.buckets.items()
        )
