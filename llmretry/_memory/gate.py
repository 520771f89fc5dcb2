"""One call's way past one model's limits: those in the ledger, and then those that are inferred."""

from collections.abc import Callable, Mapping
from math import inf
from random import SystemRandom

from .._base.policy import Policy
from .._base.reply import Usage
from .health import NEVER
from .ledger import DECLARED, Booking, Demand, Ledger, is_settled_by_usage
from .memory import Known
from .pacer import Turn
from .stated import Stated

#: Seconds after which a call of low priority is treated as any other, so that its time is bounded.
LOW_PATIENCE = 600.0
# Where a bucket can pay for so many like requests, no race between processes can empty it. A
# request then goes without waiting for its booking to be stored.
_AMPLE = 100
_random_bits = SystemRandom().getrandbits


class Gate:
    """It serves one attempt. `wait` and `stay` come before the request, and the rest after it."""

    def __init__(
        self,
        known: Known,
        demand: Callable[[], Demand],
        *,
        declares: bool,
        before: "Gate | None",
        wake: Callable[[], None],
        policy: Policy,
        now: float,
        total_due: float,
        is_low: bool,
        longest_queue: float = inf,
    ) -> None:
        """`before` served the call's last request to this model. `wake` makes it ask again."""
        self._known, self._ledger, self._demand = known, known.ledger, demand
        self._declares, self._wake, self._policy = declares, wake, policy
        self._since, self._total_due = now, total_due
        self._low_until = now + min(LOW_PATIENCE, (total_due - now) / 2) if is_low else NEVER
        self._go_by = inf if is_low else now + longest_queue
        self._last_turn: Turn | None = before._turn if before else None
        self._turn: Turn | None = None
        self._id = 0
        self._booking: Booking = {}
        self._has_claim = False
        self._is_unbidden = False  # it goes though the ledger says that it cannot
        self._sent: float | None = None
        self._stated: Mapping[str, Stated] = {}
        #: Whether a limit that the user declared cannot be met in time.
        self.is_hopeless = False

    @property
    def is_set_aside(self) -> bool:
        """Whether it is a retry that no new call waits behind."""
        return bool(self._turn and self._turn.is_set_aside)

    def wait(self, now: float) -> float:
        """Return 0 if the request goes now, or else about how long it would have to wait."""
        has_limits = self._declares or self._ledger.value.buckets
        if has_limits and (wait := self._wait_for_ledger(now)):
            return wait
        if self._turn is None:
            # A guess may delay a call, but it must leave the call time to be answered.
            go_by = min(self._go_by, self._since + (self._total_due - self._since) / 2)
            self._turn = Turn(self._known.pacer, now, self._wake, self._last_turn, go_by)
            self._last_turn = None
        if wait := self._turn.wait(now):
            return wait
        if has_limits and not self._booking:
            self._book(now)
            if wait := self._wait_for_ledger(now):  # another process was quicker
                self._turn.leave()
                return wait
        self._sent = now
        return 0

    def stay(self, now: float) -> None:
        """Keep the call's place while it waits."""
        ledger = self._ledger
        if self._booking or not (self._declares or ledger.value.buckets):
            return
        if now >= self._low_until:
            self._book(now)
        elif wait := ledger.value.wait_for_headroom(self._demand(), now, self._id, self._since):
            id, since, self._has_claim = self._id, self._since, True
            ledger.change(lambda ledger: ledger.claimed(id, since, now + wait, now))

    def leave(self) -> None:
        """Give back whatever was taken and not used. Safe to repeat."""
        self.leave_turn()
        if self._sent is None and (self._booking or self._has_claim):
            booking, id, self._booking, self._has_claim = self._booking, self._id, {}, False
            self._ledger.change(lambda ledger: ledger.left(booking, id))

    def leave_turn(self) -> None:
        """The part of `leave` that takes no lock, and so is safe in a signal handler."""
        if self._turn:
            self._turn.leave()

    def heard(self, stated: Mapping[str, Stated], status: int, now: float) -> None:
        """A response's headers have stated limits. This is called on the attempt's worker."""
        booking, sent, id = self._booking, self._sent or now, self._id or _random_bits(48)
        self._stated = stated
        self._ledger.change(lambda ledger: ledger.told(stated, booking, sent, now, id))
        if status < 300 and self._ledger.value.shut_until > now and self._is_unbidden:
            self._ledger.change(lambda ledger: ledger.shut(NEVER))
        self._known.records.write()

    def answered(self, now: float) -> None:
        """The server has given a whole answer. This is called on the attempt's worker."""
        self._known.answered_at = now
        if self._turn:
            self._turn.answered(now)

    def refused(self, now: float, hint: float | None, *, retrying: bool) -> None:
        """The server answered with a 429. Unless its headers explain that, it is inferred from."""
        demand = self._demand()
        tokens = demand.input_tokens * max(self._ledger.value.scale, 1) + demand.reserved_tokens
        costs = {name: tokens if _counts_input(name) else 1 for name in self._stated}
        empty = [name for name, cost in costs.items() if self._stated[name].remaining < cost]
        if not empty:
            assert self._turn is not None
            self._turn.refused(now, hint, self._policy, retrying=retrying)
            return
        could_fit = all(costs[name] <= self._stated[name].size for name in empty)
        if hint and could_fit and now >= self._low_until:  # nobody waits behind a low priority
            self._ledger.change(lambda ledger: ledger.shut(now + hint))

    def settle(self, usage: Usage, now: float) -> None:
        """Correct the booking by what the request used."""
        booking, used, made = self._booking, usage.input_tokens, usage.output_tokens or 0
        if used is not None and any("tokens" in name for name in booking):
            demand = self._demand()
            made = max(made, demand.reserved_tokens) if demand.keeps_reserved else made
            self._ledger.change(
                lambda ledger: ledger.settled(booking, demand.input_tokens, used, made, now),
                routine=not any(map(is_settled_by_usage, booking)),
            )

    def _wait_for_ledger(self, now: float) -> float:
        ledger, self._id = self._ledger.value, self._id or _random_bits(48)
        if now < self._low_until and not self._booking:
            wait = ledger.wait_for_headroom(self._demand(), now, self._id, self._since)
            if not wait or wait < self._longest_wait(now, ledger):
                return min(wait, self._low_until - now)
            self._low_until = NEVER
        booking = self._booking
        if not booking:
            ledger, booking = ledger.book(self._demand(), now, self._id)  # only to see
        waits = ledger.waits(booking, now)
        for name, wait in list(waits.items()):
            if wait >= self._longest_wait(now, ledger, name):
                if name.startswith(DECLARED):
                    self.is_hopeless = True
                else:  # what we remember may be out of date, so the server decides
                    self._is_unbidden = True
                    del waits[name]
        return max(waits.values(), default=0)

    def _longest_wait(self, now: float, ledger: Ledger, name: str | None = None) -> float:
        """A line is waited out, but a limit that comes back slowly is like a long hint."""
        most = self._policy.retry_after_max
        buckets = [ledger.buckets[name]] if name else ledger.buckets.values()
        window = max([ledger.shut_until - now, *(bucket.window for bucket in buckets)])
        if (name or "").startswith(DECLARED):
            return self._total_due - now
        longest = most if most is not None and window > most else inf
        return min(self._total_due - now, self._go_by - now, longest)

    def _book(self, now: float) -> None:
        demand, id = self._demand(), self._id

        def book(ledger: Ledger) -> Ledger:
            # It runs again on the stored record, where the place may be further back.
            ledger, self._booking = ledger.book(demand, now, id)
            return ledger

        self._ledger.change(book)
        if self._known.records.store:
            buckets = self._ledger.value.buckets
            places = ((buckets.get(name), place) for name, place in self._booking.items())
            if any(bucket and bucket.level < _AMPLE * place.cost for bucket, place in places):
                self._known.records.write()


def _counts_input(name: str) -> bool:
    return "tokens" in name and "output" not in name
