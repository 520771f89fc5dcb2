"""The limits of one key at one model, as buckets that refill: a record, and what changes it.

Calls stand in line. A bucket counts all that has been `booked` and all that it has `paid` for,
and the difference is its level. A booking's place is the count just after it, and its request may
go once the bucket has paid that far. So a large prompt cannot be starved, a correction moves
everyone who is waiting, and the booking of a process that has died simply passes.

A call of low priority does not join the line. It books only when it can go at once and still
leave a fifth of each bucket, so no other call ever waits behind it.

Each method returns a new record. Every time is handed in.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .health import NEVER
from .stated import Stated

HEADROOM = 0.2
#: The limits that the user gives are for a minute, and so is any other until its headers differ.
MINUTE = 60.0
#: The names of the buckets that the user declares begin with this.
DECLARED = "declared "
# A call that has to wait anyway waits for a little to spare, between these seconds of refill.
_LEAST_SPARE, _MOST_SPARE = 0.05, 12.0
# How long the first of the low-priority calls keeps its turn after it was due to take it.
_CLAIM_LAPSES = 2.0


class Demand(NamedTuple):
    """What a request is expected to take."""

    input_tokens: int
    #: Its cap on output, if the provider reserves that much on arrival.
    reserved_tokens: int = 0
    #: Whether the provider keeps all of that, however short the answer is.
    keeps_reserved: bool = False
    #: The limits that its client declares, as the size of each bucket by name.
    declared: Mapping[str, float] = {}


class Bucket(NamedTuple):
    #: Tells this bucket from an earlier one of the same name, whose places mean nothing here.
    id: int
    size: float
    #: Seconds in which it refills from empty.
    window: float
    booked: float
    paid: float
    #: By how much the level has lately been lower than we thought, as when others share the key.
    surprise: float
    at: float

    @property
    def level(self) -> float:
        return self.paid - self.booked

    @property
    def rate(self) -> float:
        return self.size / self.window

    def refilled(self, now: float, refund: float = 0) -> "Bucket":
        id, size, window, booked, paid, surprise, at = self
        paid = min(paid + max(now - at, 0) * size / window + refund, booked + size)
        return Bucket(id, size, window, booked, paid, surprise, max(now, at))


class Place(NamedTuple):
    """A booking in one bucket."""

    bucket_id: int
    cost: float
    number: float
    #: What the bucket must have paid before the request goes.
    due: float


Booking = Mapping[str, Place]


class Claim(NamedTuple):
    """The turn of the low-priority call that has waited longest. Others leave it its share."""

    by: int = 0
    since: float = NEVER
    due: float = NEVER


class Ledger(NamedTuple):
    buckets: Mapping[str, Bucket] = {}
    #: The input tokens that the provider counts, for each one that we estimate.
    scale: float = 1.0
    usual_output: float = 0.0
    #: Until when the server has said that a bucket stays empty.
    shut_until: float = NEVER
    claim: Claim = Claim()

    def book(self, demand: Demand, now: float, id: int) -> tuple["Ledger", Booking]:
        """Join the line. `id` is for any bucket that has to be made."""
        # A limit that no client declares any longer is forgotten once it has refilled.
        buckets = {
            name: bucket
            for name, bucket in self.buckets.items()
            if now - bucket.at < bucket.window - bucket.level / bucket.rate
        }
        booking = {}
        for name, bucket in self._met_by(demand, now, id).items():
            cost = self._cost(name, bucket, demand)
            number, rate = bucket.booked + cost, bucket.rate
            spare = min(max(bucket.surprise, _LEAST_SPARE * rate), _MOST_SPARE * rate)
            due = number + spare if number > bucket.paid else number
            booking[name] = Place(bucket.id, cost, number, due)
            buckets[name] = Bucket(*bucket[:3], number, *bucket[4:])
        claim = Claim() if self.claim.by == id else self.claim
        return Ledger(buckets, self.scale, self.usual_output, self.shut_until, claim), booking

    def waits(self, booking: Booking, now: float) -> dict[str, float]:
        """The seconds for which each bucket still holds a booking back, if it does."""
        waits = {}
        for name, place, bucket in self._places(booking):
            wait = (place.due - bucket.paid) / bucket.rate - (now - bucket.at)
            if not name.startswith(DECLARED):
                wait = max(wait, self.shut_until - now)
            if wait > 1e-6:
                waits[name] = wait
        return waits

    def wait_for_headroom(self, demand: Demand, now: float, id: int, since: float) -> float:
        """Seconds until a low-priority call, which has waited `since` then, may book."""
        wait = self.shut_until - now
        for name, bucket in self._met_by(demand, now, id).items():
            wanted = min(self._cost(name, bucket, demand) + HEADROOM * bucket.size, bucket.size)
            wait = max(wait, (wanted - bucket.level) / bucket.rate)
        if not self._is_first(id, since, now):
            wait = max(wait, self.claim.due - now, 0) + _LEAST_SPARE
        return wait if wait > 1e-6 else 0

    def claimed(self, id: int, since: float, due: float, now: float) -> "Ledger":
        """A low-priority call waits until `due`. An older one's claim stands."""
        is_known = self.claim.by == id and abs(self.claim.due - due) < _CLAIM_LAPSES / 2
        if is_known or not self._is_first(id, since, now):
            return self
        return self._replace(claim=Claim(id, since, due))

    def left(self, booking: Booking, id: int) -> "Ledger":
        """A call will not send after all. A place that others stand behind is left to pass."""
        buckets = dict(self.buckets)
        for name, place, bucket in self._places(booking):
            if bucket.booked == place.number:
                buckets[name] = bucket._replace(booked=place.number - place.cost)
        return self._replace(buckets=buckets, claim=Claim() if self.claim.by == id else self.claim)

    def told(
        self, limits: Mapping[str, Stated], booking: Booking, sent: float, now: float, id: int
    ) -> "Ledger":
        """The response to a booked request has stated these limits."""
        buckets = {name: each for name, each in self.buckets.items() if name.startswith(DECLARED)}
        for name, (size, remaining, shortest, longest) in limits.items():
            old = self.buckets.get(name) or Bucket(id, size, MINUTE, 0, remaining, 0, now)
            old = old.refilled(now)
            window = min(max(old.window, shortest), longest)
            place = booking.get(name)
            if not place or place.bucket_id != old.id:
                place = Place(old.id, 0, old.booked, 0)
            # The server counted at some moment between the request and now.
            least = place.number + remaining
            most = least + (now - sent) * size / window
            # Requests overtake each other, so good news frees no more than this one had booked.
            # Output is counted only as it is made, so the headers cannot speak for what is booked.
            freed = 0 if "output" in name else place.cost + max(size - old.size, 0)
            paid = min(max(old.paid, min(least, old.paid + freed)), most, old.booked + size)
            surprise = max(old.paid - paid, 0.9 * old.surprise)
            buckets[name] = Bucket(old.id, size, window, old.booked, paid, surprise, old.at)
        return Ledger(buckets, *self[1:])

    def shut(self, until: float) -> "Ledger":
        """A bucket was empty, and the server said for how long. Some refill all at once."""
        return self._replace(shut_until=until)

    def settled(
        self, booking: Booking, estimate: int, used: int, made: int, now: float
    ) -> "Ledger":
        """A request that we put at `estimate` input tokens `used` so many, and `made` so many."""
        buckets = dict(self.buckets)
        for name, place, bucket in self._places(booking):
            if is_settled_by_usage(name):
                actual = made if "output" in name else used + made
                buckets[name] = bucket.refilled(now, refund=place.cost - actual)
        # A short prompt is mostly fixed overhead, which says little about a long one.
        weight = estimate / (2 * estimate + 2000)
        ratio = min(max(used / max(estimate, 1), 0.25), 4)
        scale = self.scale + (ratio - self.scale) * weight
        usual = self.usual_output + (made - self.usual_output) / 4 if self.usual_output else made
        return Ledger(buckets, scale, usual, self.shut_until, self.claim)

    def _met_by(self, demand: Demand, now: float, id: int) -> dict[str, Bucket]:
        """The buckets that a request must pay, as they are now."""
        buckets = {
            name: bucket.refilled(now)
            for name, bucket in self.buckets.items()
            if name in demand.declared or not name.startswith(DECLARED)
        }
        for name, size in demand.declared.items():
            buckets.setdefault(name, Bucket(id, size, MINUTE, 0, size, 0, now))
        return buckets

    def _cost(self, name: str, bucket: Bucket, demand: Demand) -> float:
        """A request that is larger than the bucket waits for a full one, and the server decides."""
        if "tokens" not in name:
            cost = 1.0
        elif "output" in name:
            cost = max(self.usual_output, 1)
        elif name.startswith(DECLARED):
            cost = demand.input_tokens * self.scale + (demand.reserved_tokens or self.usual_output)
        else:  # too much is soon put right by the headers, and too little would be refused
            cost = demand.input_tokens * max(self.scale, 1) + demand.reserved_tokens
        return min(cost, bucket.size)

    def _places(self, booking: Booking) -> list[tuple[str, Place, Bucket]]:
        return [
            (name, place, bucket)
            for name, place in booking.items()
            if (bucket := self.buckets.get(name)) and bucket.id == place.bucket_id
        ]

    def _is_first(self, id: int, since: float, now: float) -> bool:
        claim = self.claim
        return claim.by == id or since < claim.since or now > claim.due + _CLAIM_LAPSES

    def stored(self, now: float) -> list[object]:
        """As JSON values, with each time counted from `now`."""
        buckets = {name: (*each[:-1], each.at - now) for name, each in self.buckets.items()}
        by, since, due = self.claim
        times = self.shut_until - now, since - now, due - now
        return [buckets, self.scale, self.usual_output, by, *times]

    @classmethod
    def loaded(cls, values: Any, now: float) -> "Ledger":
        stored, scale, usual_output, by, shut_until, since, due = values
        buckets = {name: Bucket._make((*v[:-1], v[-1] + now)) for name, v in stored.items()}
        return cls(
            buckets, scale, usual_output, shut_until + now, Claim(by, since + now, due + now)
        )


def is_settled_by_usage(name: str) -> bool:
    """Whether a reply's usage corrects this bucket. The others have headers that do."""
    return "output" in name or name.startswith(f"{DECLARED}tokens")
