"""The limits of one key at one model, as buckets that refill: a record, and what changes it.

Calls stand in line. A bucket counts all that has been `booked` and all that it has `paid` for,
and the difference is its level. A booking's number is the count just after it, and its request may
go once the bucket has paid that far. So a large prompt cannot be starved, a correction moves
everyone who is waiting, and the booking of a process that has died simply passes.

Others may spend the same key without booking here. So while a bucket is short, calls leave some of
it spare, in proportion to what has lately gone missing.

A call of low priority does not join the line. It books only when it can go at once and still
leave a fifth of each bucket, so no other call ever waits behind it.

Each method returns a new record. Every time is handed in.
"""

from collections.abc import Mapping
from math import exp
from typing import Any, NamedTuple

from .health import NEVER
from .stated import Stated

HEADROOM = 0.2
#: The limits that the user gives are for a minute, and so is any other until its headers differ.
MINUTE = 60.0
#: The names of the buckets that the user declares begin with this.
DECLARED = "declared "
# Seconds by which one request may overtake another on its way to the server.
_JITTER = 0.05
# How long the first of the low-priority calls keeps its turn after it was due to take it.
_CLAIM_LAPSES = 2.0
# A bucket is short for so many seconds after a call had to wait, or it was seen this nearly empty.
_SHORT_FOR, _NEARLY_EMPTY = 30.0, 0.05
# The seconds over which what went missing is added up, and the most of a bucket that is kept spare.
# That is less than the headroom, so that a job on the same key does not hold other calls back.
_MISSING_FADES, _MOST_SPARE = 10.0, 0.15


class Demand(NamedTuple):
    """What a request is expected to take."""

    input_tokens: int
    #: Its cap on output, if the provider reserves that much on arrival.
    reserved_tokens: int = 0
    #: Whether the provider keeps all of that, however short the answer is.
    keeps_reserved: bool = False
    #: The limits that its client declares, as the size of each bucket by name.
    declared: Mapping[str, float] = {}


class Place(NamedTuple):
    """A booking in one bucket."""

    bucket_id: int
    cost: float
    number: float
    #: What the bucket must have paid before the request goes.
    due: float


Booking = Mapping[str, Place]


class Bucket(NamedTuple):
    #: Tells this bucket from an earlier one of the same name, whose places mean nothing here.
    id: int
    size: float
    #: Seconds in which it refills from empty.
    window: float
    booked: float
    paid: float
    #: How much has lately gone that nobody booked here, as when a stranger shares the key.
    missing: float
    #: When `paid` was right, when headers last stated this bucket, and when it was last short.
    at: float
    told_at: float = NEVER
    short_at: float = NEVER

    @property
    def level(self) -> float:
        return self.paid - self.booked

    @property
    def rate(self) -> float:
        return self.size / self.window

    @property
    def spare(self) -> float:
        """What calls leave in the bucket while it is short, for what they cannot foresee."""
        missing = self.missing - 1  # headers round down
        most = _MOST_SPARE * min(self.size, MINUTE * self.rate)  # a day's share would take hours
        return min(max(2 * missing, _JITTER * self.rate), most)

    def refilled(self, now: float, refund: float = 0) -> "Bucket":
        id, size, window, booked, paid, missing, at, told_at, short_at = self
        paid = min(paid + max(now - at, 0) * size / window + refund, booked + size)
        return Bucket(id, size, window, booked, paid, missing, max(now, at), told_at, short_at)

    def corrected(self, limit: Stated, place: Place | None, freed: float, sent: float) -> "Bucket":
        """By what the server stated when it answered the request in `place`, if that had one."""
        id, old_size, window, booked, old_paid, missing, now, told_at, short_at = self
        size, remaining, shortest_window, longest_window = limit
        window = min(max(window, shortest_window), longest_window)
        # The server counted at some moment between the request and now.
        least = (place.number if place else booked) + remaining
        most = min(least + (now - sent) * size / window, booked + size)
        freed += max(size - old_size, 0)
        paid = min(max(old_paid, min(least, old_paid + freed)), most)
        if place:
            missing *= exp(min(told_at - sent, 0) / _MISSING_FADES)
            missing = max(missing + old_paid - paid, 0)
        short_at = now if remaining < _NEARLY_EMPTY * size else short_at
        return Bucket(id, size, window, booked, paid, missing, now, now, short_at)

    def holds(self, place: Place) -> bool:
        """A booking is lost if its bucket was made anew, or if the store never heard of it."""
        return self.id == place.bucket_id and place.number <= self.booked + 1e-6


class Claim(NamedTuple):
    """The turn of the low-priority call that has waited longest. The others go after it."""

    by: int = 0
    since: float = NEVER
    due: float = NEVER


class Ledger(NamedTuple):
    buckets: Mapping[str, Bucket] = {}
    #: The input tokens that the provider counts, for each one that we estimate.
    scale: float = 1.0
    usual_output: float = 0.0
    #: Until when the server has said that a bucket stays empty. Some refill all at once.
    shut_until: float = NEVER
    claim: Claim = Claim()

    # Before a request. `id` is the call's own random number.

    def book(self, demand: Demand, now: float, id: int) -> tuple["Ledger", Booking]:
        """Join the line."""
        # A limit that no client declares any longer is forgotten once it has refilled.
        buckets = {
            name: bucket
            for name, bucket in self.buckets.items()
            if now - bucket.at < bucket.window - bucket.level / bucket.rate
        }
        booking = {}
        for name, bucket in self._met_by(demand, now, id).items():
            cost = self.cost(name, bucket.size, demand)
            number = due = bucket.booked + cost
            if number > bucket.paid or now < bucket.short_at + _SHORT_FOR:
                due += min(bucket.spare, bucket.size - cost)
            booking[name] = Place(bucket.id, cost, number, due)
            short_at = now if due > bucket.paid else bucket.short_at
            buckets[name] = bucket._replace(booked=number, short_at=short_at)
        claim = Claim() if self.claim.by == id else self.claim
        return Ledger(buckets, self.scale, self.usual_output, self.shut_until, claim), booking

    def waits(self, booking: Booking, now: float) -> dict[str, float]:
        """The seconds until each bucket can pay for a booking. It omits one that has lost it."""
        return {
            name: (place.due - bucket.paid) / bucket.rate - (now - bucket.at)
            for name, place, bucket in self._places(booking)
        }

    def waits_for_headroom(self, demand: Demand, now: float) -> dict[str, float]:
        """The seconds until each bucket has room for a call of low priority."""
        waits = {}
        for name, bucket in self._met_by(demand, now, 0).items():
            wanted = self.cost(name, bucket.size, demand) + HEADROOM * bucket.size + bucket.spare
            waits[name] = (min(wanted, bucket.size) - bucket.level) / bucket.rate
        return waits

    def wait_for_claim(self, id: int, since: float, now: float) -> float:
        """The seconds for which a low-priority call, waiting `since` then, lets an older one by."""
        by, older, due = self.claim
        is_behind = by != id and older <= since and now < due + _CLAIM_LAPSES
        return max(due - now, 0) + _JITTER if is_behind else 0

    def claimed(self, id: int, since: float, due: float, now: float) -> "Ledger":
        """A low-priority call waits until `due`. An older one's claim stands."""
        is_known = self.claim.by == id and abs(self.claim.due - due) < _CLAIM_LAPSES / 2
        if is_known or self.wait_for_claim(id, since, now):
            return self
        return self._replace(claim=Claim(id, since, due))

    def left(self, booking: Booking, id: int) -> "Ledger":
        """A call will not send after all. A place that others stand behind is left to pass."""
        buckets = dict(self.buckets)
        for name, place, bucket in self._places(booking):
            if bucket.booked == place.number:
                buckets[name] = bucket._replace(booked=place.number - place.cost)
        return self._replace(buckets=buckets, claim=Claim() if self.claim.by == id else self.claim)

    # After a request.

    def told(
        self, limits: Mapping[str, Stated], booking: Booking, sent: float, now: float, id: int
    ) -> "Ledger":
        """The response to a request has stated these limits."""
        buckets = dict(self.buckets)
        for name, limit in limits.items():
            bucket = buckets.get(name) or Bucket(id, limit.size, MINUTE, 0, limit.remaining, 0, now)
            place = booking.get(name)
            place = place if place and bucket.holds(place) else None
            # Requests overtake each other, so good news frees no more than this one had booked,
            # and what had seemed to be missing.
            # Output is counted only as it is made, so the headers cannot speak for what is booked.
            freed = place.cost + bucket.missing if place and "output" not in name else 0
            buckets[name] = bucket.refilled(now).corrected(limit, place, freed, sent)
        return Ledger(buckets, *self[1:])

    def told_since(self, time: float) -> "Ledger":
        """Without the limits that the server has not stated since then."""
        buckets = {
            name: bucket
            for name, bucket in self.buckets.items()
            if bucket.told_at > time or name.startswith(DECLARED)
        }
        return self if len(buckets) == len(self.buckets) else self._replace(buckets=buckets)

    def settled(
        self, booking: Booking, demand: Demand, used: int, made: int, now: float
    ) -> "Ledger":
        """A request `used` so many input tokens, and `made` so many of output."""
        buckets, estimate = dict(self.buckets), demand.input_tokens
        charged = used + max(made, demand.reserved_tokens * demand.keeps_reserved)
        for name, place, bucket in self._places(booking):
            if "output" in name:
                buckets[name] = bucket.refilled(now, refund=place.cost - made)
            elif name.startswith(f"{DECLARED}tokens"):  # the others have headers to correct them
                buckets[name] = bucket.refilled(now, refund=place.cost - charged)
        # A short prompt is mostly fixed overhead, which says little about a long one.
        weight = estimate / (2 * estimate + 2000)
        ratio = min(max(used / max(estimate, 1), 0.25), 4)
        scale = self.scale + (ratio - self.scale) * weight
        usual = self.usual_output + (made - self.usual_output) / 4 if self.usual_output else made
        return Ledger(buckets, scale, usual, self.shut_until, self.claim)

    def cost(self, name: str, size: float, demand: Demand) -> float:
        """A request that is larger than the bucket waits for a full one, and the server decides."""
        if "tokens" not in name:
            cost = 1.0
        elif "output" in name:
            cost = max(self.usual_output, 1)
        elif name.startswith(DECLARED):
            cost = demand.input_tokens * self.scale + (demand.reserved_tokens or self.usual_output)
        else:  # too much is soon put right by the headers, and too little would be refused
            cost = demand.input_tokens * max(self.scale, 1) + demand.reserved_tokens
        return min(cost, size)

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

    def _places(self, booking: Booking) -> list[tuple[str, Place, Bucket]]:
        return [
            (name, place, bucket)
            for name, place in booking.items()
            if (bucket := self.buckets.get(name)) and bucket.holds(place)
        ]

    def stored(self, now: float) -> list[object]:
        """As JSON values, with each time counted from `now`."""
        buckets = {name: _shifted(bucket, -now) for name, bucket in self.buckets.items()}
        by, since, due = self.claim
        times = self.shut_until - now, since - now, due - now
        return [buckets, self.scale, self.usual_output, by, *times]

    @classmethod
    def loaded(cls, values: Any, now: float) -> "Ledger":
        stored, scale, usual_output, by, shut_until, since, due = values
        buckets = {name: Bucket._make(_shifted(bucket, now)) for name, bucket in stored.items()}
        claim = Claim(by, since + now, due + now)
        return cls(buckets, scale, usual_output, shut_until + now, claim)


def _shifted(bucket: Any, seconds: float) -> tuple[Any, ...]:
    *amounts, at, told_at, short_at = bucket
    return *amounts, at + seconds, told_at + seconds, short_at + seconds
