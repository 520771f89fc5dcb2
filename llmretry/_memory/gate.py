"""One attempt's way past a model's limits: first those in the ledger, then any that is inferred."""

from collections.abc import Callable, Mapping
from math import inf

from .._base.policy import Policy
from .._base.reply import Usage
from .health import NEVER
from .ledger import Demand
from .memory import Known
from .pacer import Turn
from .stated import Stated
from .ticket import Ticket

#: Seconds after which a call of low priority is treated as any other, so that its time is bounded.
LOW_PATIENCE = 600.0
# The shares of what `total_timeout` leaves that a call gives to a guess or to its low priority,
# and to a limit that the server has stated. The rest is for the answer.
_FOR_A_GUESS, _FOR_A_STATED_LIMIT = 0.5, 0.8


class Gate:
    """`wait`, `stay` and `leave` come before the request, and the rest after it."""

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
        self._known, self._demand, self._declares = known, demand, declares
        self._wake, self._policy = wake, policy
        self._since, self._total_due = now, total_due
        self._longest_queue = inf if is_low else longest_queue
        self._low_until = min(self._after(_FOR_A_GUESS), now + LOW_PATIENCE) if is_low else NEVER
        self._last_turn: Turn | None = (before._turn or before._last_turn) if before else None
        self._turn: Turn | None = None
        self._ticket: Ticket | None = None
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
        if self._declares or self._known.ledger.value.buckets:
            ticket = self._own_ticket()
            if wait := ticket.wait(now):
                self.is_hopeless = now + ticket.declared_wait >= self._total_due
                return wait
        if self._turn is None:
            go_by = self._after(_FOR_A_GUESS)
            self._turn = Turn(self._known.pacer, now, self._wake, self._last_turn, go_by)
            self._last_turn = None
        if wait := self._turn.wait(now):
            return wait
        self._sent = now
        self._known.key_health.register()
        return 0

    def stay(self, now: float) -> None:
        """No other model is better, so keep the call's place while it waits."""
        longest_hint = inf if (most := self._policy.retry_after_max) is None else most
        go_by = self._after(_FOR_A_STATED_LIMIT)
        if self._ticket and not self._ticket.stay(now, go_by, longest_hint):
            self._wake()

    def leave(self) -> None:
        """Give back whatever was taken and not used. Safe to repeat."""
        self.leave_turn()
        if self._ticket and self._sent is None:
            self._ticket.leave()
            self._ticket = None

    def leave_turn(self) -> None:
        """The part of `leave` that takes no lock, and so is safe in a signal handler."""
        if self._turn:
            self._turn.leave()

    def heard(self, stated: Mapping[str, Stated], status: int, now: float) -> None:
        """A response's headers have stated limits. This is called on the attempt's worker."""
        assert self._sent is not None
        self._stated, ticket = stated, self._own_ticket()
        if status < 300:
            ticket.accepted(now)
        ticket.told(stated, self._sent, now)

    def answered(self, now: float) -> None:
        """The server has given a whole answer. This is called on the attempt's worker."""
        assert self._turn is not None
        self._known.answered_at = now
        self._turn.answered(now)

    def refused(self, now: float, hint: float | None, *, retrying: bool) -> None:
        """The server answered with a 429. A limit is inferred from it unless it says enough."""
        assert self._turn is not None
        if not (self._ticket and self._ticket.refused(self._stated, hint, now)):
            self._turn.refused(now, hint, self._policy, retrying=retrying)

    def settle(self, usage: Usage, now: float) -> None:
        """Correct the booking by what the answer used."""
        if self._ticket and self._sent is not None:
            self._ticket.settle(usage, self._sent, now)

    def _own_ticket(self) -> Ticket:
        """A call that meets no limit needs none, and so its tokens are never estimated."""
        if self._ticket is None:
            self._ticket = Ticket(self._known.ledger, self._demand(), self._since, self._low_until)
        return self._ticket

    def _after(self, share: float) -> float:
        return self._since + min(share * (self._total_due - self._since), self._longest_queue)
