"""Worker threads, and state that must not cross a fork.

Nothing here is made at import. So importing starts no thread, and a host that patches
``threading`` after importing us, as gevent does, gets the patched locks.
"""

import _thread
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Generic, TypeVar

from . import clock
from .errors import ConfigError

T = TypeVar("T")

#: How long a thread with nothing to do waits for the next call before it ends.
LINGER = 0.2
_CTRL_C_DELAY = 0.03

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


def this_process() -> tuple[int, int]:
    # Neither is enough alone: ids are reused, and uWSGI forks without running Python's hooks.
    return os.getpid(), _forks


class PerProcess(Generic[T]):
    """A value that each process makes for itself on first use."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # A parent's value stays here untouched: one of its threads may have held its locks.
        self._values: dict[tuple[int, int], T] = {}

    def get(self) -> T:
        process = this_process()
        value = self._values.get(process)
        return self._values.setdefault(process, self._make()) if value is None else value

    def take(self) -> T | None:
        """Remove this process's value, so that the next use makes a new one."""
        return self._values.pop(this_process(), None)


def check_threads_can_run() -> None:
    if sys.is_finalizing():
        raise ConfigError(
            "llmretry needs threads, and Python is exiting and runs no more. "
            "Make the call earlier, and not from __del__."
        )


def start_thread(name: str, target: Callable[[], None]) -> None:
    refusals: Mailbox[RuntimeError | None] = Mailbox()

    def start() -> None:
        try:
            threading.Thread(target=target, name=name, daemon=True).start()
        except RuntimeError as error:
            refusals.put(error)
        else:
            refusals.put(None)

    try:
        if threading.get_ident() == threading.main_thread().ident:
            # Signal handlers run here. One that raises inside `Thread.start` can leave a lock held
            # and the new thread stuck on it, so a bare thread does the starting.
            _thread.start_new_thread(start, ())
        else:
            start()
        if refusal := refusals.get(1):
            raise refusal
    except RuntimeError as error:
        raise ConfigError(
            f"llmretry needs threads, and this process cannot start one ({error}). "
            "Enable threads in the host, or raise its limit on them."
        ) from error


class Mailbox(Generic[T]):
    """A queue with one reader, which a signal handler or a finalizer may also put to.

    `queue.SimpleQueue` would do, but before Python 3.13 its timed wait can become an endless one:
    when a signal handler runs past the timeout, or the timeout is tiny.
    """

    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self._bell = threading.Lock()  # released to wake the reader
        self._bell.acquire()

    def put(self, item: T) -> None:
        self.items.append(item)
        try:
            self._bell.release()
        except RuntimeError:
            pass  # it is released already

    def get(self, timeout: float) -> T | None:
        """The next item, or None after `timeout` seconds."""
        while not self.items:
            if sys.platform == "win32":
                has_rung = _acquire_heeding_ctrl_c(self._bell, timeout)
            else:
                has_rung = self._bell.acquire(True, timeout)
            if not has_rung:
                return None
        return self.items.popleft()


def _acquire_heeding_ctrl_c(lock: _thread.LockType, timeout: float) -> bool:
    """On Windows no signal handler runs during a wait, so the main thread waits in short steps."""
    give_up_at = clock.now() + timeout
    step = _CTRL_C_DELAY if threading.get_ident() == threading.main_thread().ident else timeout
    while not lock.acquire(True, min(step, timeout)):
        if (timeout := give_up_at - clock.now()) <= 0:
            return False
    return True


class Workers:
    """Runs each job at once on a thread of its own, reusing one that has just finished.

    A job is queued before a thread is woken for it, and no thread waits for one job in particular.
    So a signal handler that raises between those two steps strands no thread.
    """

    def __init__(self) -> None:
        self._jobs: list[Callable[[], None]] = []
        self._idle: list[Mailbox[bool]] = []

    def run(self, job: Callable[[], None]) -> None:
        job = partial(copy_context().run, job)
        self._jobs.append(job)
        try:
            self._idle.pop().put(True)
        except IndexError:
            self._add_thread(job)

    def _add_thread(self, job: Callable[[], None]) -> None:
        try:
            start_thread("llmretry-worker", self._serve)
        except ConfigError:
            with suppress(ValueError):  # unless a thread that was busy has taken it meanwhile
                self._jobs.remove(job)
                raise

    def _serve(self) -> None:
        bell: Mailbox[bool] = Mailbox()
        has_lingered = False  # after which the thread looks for a job once more, and ends
        while True:
            try:
                job = self._jobs.pop()
            except IndexError:
                if has_lingered:
                    return
            else:
                job()
                del job
                has_lingered = False
                continue
            self._idle.append(bell)
            has_lingered = not bell.get(LINGER)
            if bell in self._idle:  # no caller has taken it, so none is counting on this thread
                with suppress(ValueError):  # a caller has just taken it, after queuing a job
                    self._idle.remove(bell)


workers = PerProcess(Workers)


def is_about_to_fork() -> bool:
    """Whether this is a uWSGI master, which has yet to make its workers."""
    uwsgi = sys.modules.get("uwsgi")
    return not (uwsgi is None or uwsgi.worker_id() or uwsgi.masterpid() not in (0, os.getpid()))


def finish_before_fork() -> None:
    """In a uWSGI master, which is about to fork, wait for our threads to end.

    uWSGI forks without telling Python. If a thread is waiting for the GIL at that moment, the
    child inherits a GIL that it can never hand over, and hangs beyond the reach of any deadline.
    """
    if is_about_to_fork() and threading.current_thread() is threading.main_thread():
        give_up_at = clock.now() + 10 * LINGER  # another stream may still be open
        for thread in threading.enumerate():
            if thread.name.startswith("llmretry-") and thread.is_alive():
                thread.join(max(give_up_at - clock.now(), 0))
