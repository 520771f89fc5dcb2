"""Worker threads, and state that must not cross a fork.

Nothing here is made at import. So importing starts no thread, and a host that patches
``threading`` and ``queue`` after importing us, as gevent does, gets the patched kinds.
"""

import os
import queue
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Generic, TypeVar

from ._errors import ConfigError

T = TypeVar("T")

#: How long a thread with nothing to do waits for the next call before it ends.
LINGER = 0.2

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


def start_thread(name: str, target: Callable[[], None]) -> None:
    try:
        threading.Thread(target=target, name=name, daemon=True).start()
    except RuntimeError as error:
        raise ConfigError(
            f"llmretry needs threads, and this process cannot start one ({error}). "
            "Enable threads in the host, or raise its limit on them."
        ) from error


class Workers:
    """Runs each job at once on a thread of its own, reusing one that has just finished."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Callable[[], None]]] = []

    def run(self, job: Callable[[], None]) -> None:
        job = partial(copy_context().run, job)
        try:
            mailbox = self._idle.pop()
        except IndexError:
            mailbox = queue.SimpleQueue()
            mailbox.put(job)
            start_thread("llmretry-worker", partial(self._serve, mailbox))
        else:
            mailbox.put(job)

    def _serve(self, mailbox: "queue.SimpleQueue[Callable[[], None]]") -> None:
        job = mailbox.get()
        while True:
            job()
            del job
            self._idle.append(mailbox)
            try:
                job = mailbox.get(timeout=LINGER)
            except queue.Empty:
                try:
                    self._idle.remove(mailbox)
                    return
                except ValueError:  # a caller has just taken this mailbox, and a job is on its way
                    job = mailbox.get()


workers = PerProcess(Workers)
