"""Keeps a process's records in step with a store. This is the only logic above the stores.

A change is a pure function. It is applied to the process's own copy at once, and kept until it has
also been applied to the stored record, which other processes may have changed meanwhile.

The store is a cache. When it fails, the process warns once and goes on alone with its own copies.
A worker thread then looks for the store now and again, so that no other call waits for it.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from typing import Any, Generic, Protocol, Self, TypeVar

from pydantic_core import from_json, to_json

from .._base import clock
from .._base.errors import ConfigError
from .._base.threads import workers
from .stores.store import PATIENCE, Found, Store

log = logging.getLogger("llmretry")

# Seconds between two looks for a store that has failed, and between two writes of routine changes.
_INTERVAL = 1.0
# Seconds after which a change that was never written is too old to apply to what others wrote.
_STALE = 5.0
# Seconds without trouble after which trouble is news again, and gets another warning.
_QUIET = 60.0


class Record(Protocol):
    def stored(self, now: float) -> object: ...

    @classmethod
    def loaded(cls, values: Any, now: float) -> Self: ...


R = TypeVar("R", bound=Record)


class Cell(Generic[R]):
    """One record, as this process knows it."""

    def __init__(self, records: "Records", name: str, empty: R) -> None:
        self.name, self.value, self.lock = name, empty, records.lock
        #: Who it is about, in words, for the ``status`` command.
        self.label: Sequence[str] = ()
        self.is_shared = records.store is not None
        self._records = records
        # What was last found in the store, and the changes that it still lacks, with their times.
        self._found = Found()
        self._changes: deque[tuple[float, Callable[[R], R]]] = deque()
        self._read_at = self._written_at = -inf

    def change(self, change: Callable[[R], R], *, routine: bool = False) -> None:
        """A `routine` change is no news to others, so a busy process writes several together."""
        records = self._records
        with self.lock:
            before = self.value
            self.value = change(before)
            if records.store and self.value is not before:
                now = clock.now()
                self._changes.append((now, change))
                self._drop_changes_before(now - _STALE)
                if not routine or now > self._written_at + _INTERVAL:
                    records.unwritten.add(self)

    def publish(self) -> None:
        """Write every change now, even a routine one."""
        if self._changes:
            self._records.unwritten.add(self)
            self._records.write()

    def register(self) -> None:
        """See that the store has this record, even if there is nothing in it but its label."""
        if self._records.store and not self._found.version:
            self._records.unwritten.add(self)

    def _drop_changes_before(self, time: float) -> None:
        while self._changes and self._changes[0][0] < time:
            self._changes.popleft()

    def _take(self, found: Found) -> None:
        """Take what the store holds. If it has lost the record, ours stands in for it."""
        if found.version == self._found.version:
            return
        try:
            if found.version:
                label, values = from_json(found.text)
                record, self.label = self.value.loaded(values, found.written), self.label or label
                with self.lock:
                    self._drop_changes_before(clock.now() - _STALE)
                    for _, change in self._changes.copy():
                        record = change(record)
                    self.value = record
        except (ValueError, TypeError, LookupError, AttributeError):
            self._records.warn("holds a damaged record, which will be replaced")
            self._records.unwritten.add(self)
        self._found = found

    def _write(self, store: Store, now: float) -> None:
        written: set[object] = set()

        def rewrite(found: Found) -> bytes:
            self._take(found)
            with self.lock:
                record = self.value
                written.update(self._changes.copy())
            return to_json((self.label, record.stored(now)))

        self._found = store.update(self.name, self._found, rewrite, now)
        self._written_at = now
        with self.lock:
            while self._changes and self._changes[0] in written:
                self._changes.popleft()


class Records:
    """The records of one process. Without a store, reading and writing do nothing."""

    def __init__(self, store: Store | None) -> None:
        self.store = store
        #: Guards the copies, and is never held during I/O. A finalizer may re-enter it.
        self.lock = threading.RLock()
        self.unwritten: set[Cell[Any]] = set()
        self.is_alone = False
        self._in_use = threading.Lock()
        self._look_again_at = self._troubled_at = -inf

    def read(self, cells: Sequence[Cell[Any]]) -> None:
        """Bring the copies up to date, in one request to the store."""
        asked = clock.now()
        # Threads take turns at the store, and one read serves all that were waiting for it.
        self._use(lambda: self.read_or_raise([cell for cell in cells if cell._read_at <= asked]))

    def write(self) -> None:
        """Pass on the changes that others should know of."""
        if self.unwritten:
            self._use(self.write_or_raise)

    def warn(self, what: str) -> None:
        assert self.store is not None
        last, self._troubled_at = self._troubled_at, clock.now()
        if self._troubled_at > last + _QUIET:
            log.warning("The memory at %s %s.", self.store.address, what)

    def read_or_raise(self, cells: Sequence[Cell[Any]]) -> None:
        if self.store and cells:
            now, names = clock.now(), [cell.name for cell in cells]
            for cell, found in zip(cells, self.store.read(names), strict=True):
                cell._take(found)
                cell._read_at = now

    def write_or_raise(self) -> None:
        assert self.store is not None
        for cell in self.unwritten.copy():
            self.unwritten.discard(cell)
            try:
                cell._write(self.store, clock.now())
            except BaseException:
                self.unwritten.add(cell)
                raise

    def _use(self, action: Callable[[], None]) -> None:
        if self.store is None:
            return
        if self.is_alone:
            if clock.now() >= self._look_again_at:
                self._look_again_at = clock.now() + _INTERVAL
                with suppress(ConfigError):  # there is no thread to be had just now
                    workers.get().run(self._rejoin)
        elif self._in_use.acquire(timeout=PATIENCE):
            try:
                if not self.is_alone:  # the thread that we waited for may have found it mute
                    action()
            except Exception as error:
                self.is_alone, self._look_again_at = True, clock.now() + _INTERVAL
                self.warn(f"cannot be used ({described(error)}). This process goes on alone")
            finally:
                self._in_use.release()

    def _rejoin(self) -> None:
        """A write is the test, since a store that is full or read-only can still be read."""
        assert self.store is not None
        if not self._in_use.acquire(blocking=False):
            return
        try:
            self.store.update(".test", Found(), lambda _: b"", clock.now())
            self.write_or_raise()
        except Exception:
            return
        finally:
            self._troubled_at = clock.now()
            self._in_use.release()
        self.is_alone = False
        log.info("The memory at %s is in use again.", self.store.address)


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:200]}"
