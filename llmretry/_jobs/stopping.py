"""Stopping a run at a moment when that costs no answer."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import TypeVar

T = TypeVar("T")

# A pass with fewer items than this is quick enough to finish.
_ITEMS_PER_CHECKPOINT = 10_000


class Stopped(Exception):
    """What a checkpoint raises when the run must stop."""


def stoppable(items: Iterable[T], checkpoint: Callable[[], None]) -> Iterator[T]:
    """`items`, with a checkpoint now and then. No Python code runs for the items in between."""

    def parts(rest: Iterator[T]) -> Iterator[Iterable[T]]:
        for count, first in enumerate(rest):
            if count:
                checkpoint()
            yield chain([first], islice(rest, _ITEMS_PER_CHECKPOINT - 1))

    return chain.from_iterable(parts(iter(items)))


@contextmanager
def delaying_ctrl_c(stop: Callable[[], None]) -> Iterator[None]:
    """Make a first Ctrl-C call `stop`, and raise it only at the end of the block.

    Otherwise it could come between an answer's arrival and its write. A second Ctrl-C is raised at
    once. A handler that the program has set is left alone.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
        yield
        return
    was_pressed = False

    def on_ctrl_c(*_: object) -> None:
        nonlocal was_pressed
        was_pressed = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stop()

    signal.signal(signal.SIGINT, on_ctrl_c)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if was_pressed:
        raise KeyboardInterrupt
