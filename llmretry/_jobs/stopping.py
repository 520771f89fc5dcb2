"""Ending a long pass over a file when the run is cancelled or its time is up."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# A pass with fewer items than this is quick enough to finish.
_ITEMS_PER_CHECKPOINT = 10_000


class Stopped(Exception):
    """What a checkpoint raises when the run must stop."""


def stoppable(items: Iterable[T], checkpoint: Callable[[], None]) -> Iterator[T]:
    for count, item in enumerate(items, 1):
        if count % _ITEMS_PER_CHECKPOINT == 0:
            checkpoint()
        yield item
