"""How soon a model has been starting its answers, and what follows for the next attempt."""

#: An answer is overdue once it has taken this many times as long as expected.
MARGIN = 1.5
_SAMPLES = 128
_RECENT = 8  # how many quick answers it takes to give up a wider start window
_FEWEST_TO_HEDGE = 10
_LEAST_HEDGE_DELAY = 0.01  # a shorter silence may be only this machine's own delay
# Each call earns a little under a tenth of a second attempt, and only a few can be saved up.
_HEDGES_PER_CALL = 0.09
_MOST_SAVED_HEDGES = 5.0


class Latency:
    """Calls share this without a lock. A lost update, which is rare, costs a sample or a hedge."""

    def __init__(self) -> None:
        #: Start timeouts since the model last did anything else.
        self.timeouts_in_a_row = 0
        # The latest first. It is replaced and never changed, as other calls may be reading it.
        self._starts: tuple[float, ...] = ()
        self._hedges = 0.0

    def started(self, seconds: float) -> None:
        self._starts = (seconds, *self._starts[: _SAMPLES - 1])
        self.timeouts_in_a_row = 0

    def usual(self) -> float | None:
        """The time within which nine answers in ten have started, if any has."""
        return _nine_in_ten(sorted(self._starts)) if self._starts else None

    def usual_or_latest(self) -> float | None:
        """The usual time, or the latest if that was longer: the model may have slowed down."""
        usual = self.usual()
        return None if usual is None else max(usual, self._starts[0])

    def slowest_lately(self) -> float:
        return max(self._starts[:_RECENT], default=0)

    def earn_hedge(self) -> None:
        self._hedges = min(self._hedges + _HEDGES_PER_CALL, _MOST_SAVED_HEDGES)

    def spend_hedge(self) -> None:
        self._hedges = max(self._hedges - 1, -_MOST_SAVED_HEDGES)

    @property
    def can_afford_hedge(self) -> bool:
        return self._hedges >= 1

    def hedge_delay(self) -> float | None:
        """The silence that is worth a second attempt, or None if too little is known."""
        starts = sorted(self._starts)
        if len(starts) < _FEWEST_TO_HEDGE:
            return None
        # The median takes over where so many answers are slow that the usual time is one of them.
        delay = min(MARGIN * _nine_in_ten(starts), 5 * starts[len(starts) // 2])
        return max(delay, _LEAST_HEDGE_DELAY)


def _nine_in_ten(in_order: list[float]) -> float:
    return in_order[len(in_order) * 9 // 10]
