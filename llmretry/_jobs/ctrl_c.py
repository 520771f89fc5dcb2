"""Delaying Ctrl-C until it can cost no answer."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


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
