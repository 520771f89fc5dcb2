"""Keeps a process's records in step with a store. This is the only logic above the stores.

A change is a pure function. It is applied to the process's own copy at once, and kept until it has
also been applied to the stored record, which other processes may have changed meanwhile.

The store is a cache. When it fails, the process warns once and goes on alone with its own copies.
A worker thread then looks for the store now and again, so that no other call waits for it.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

from pydantic_core import from_json, to_json

from .._base import clock
from .._base.errors import ConfigError
from .._base.threads import workers
from .stores.store import PATIENCE, Found, Store

log = logging.getLogger("llmretry")

# Seconds between two looks for a store that has failed, and between two writes of routine changes.
_INTERVAL = 1.0
_MOST_UNWRITTEN = 256


class Record(Protocol):
    def stored(self, now: float) -> object: ...

    @classmethod
    def loaded(cls, values: Any, now: float) -> Self: ...


R = TypeVar("R", bound=Record)


class Cell(Generic[R]):
    """One record, as this process knows it."""

    def __init__(self, records: "Records", name: str, empty: R) -> None:
        self.name = name
        self.value = empty
        #: Who it is about, in words, for the ``status`` command.
        self.label: Sequence[str] = ()
        self._records = records
        # The record as it was last found in the store, and the changes that it still lacks.
        self._found, self._stored = Found(), empty
        self._changes: deque[Callable[[R], R]] = deque()
        self._written_at = -_INTERVAL

    def change(self, change: Callable[[R], R], *, routine: bool = False) -> None:
        """A `routine` change is no news to others, so a busy process writes several together."""
        records = self._records
        with records.lock:
            before = self.value
            self.value = change(before)
            if records.store and self.value is not before:
                self._changes.append(change)
                if not routine or clock.now() > self._written_at + _INTERVAL:
                    records.unwritten.add(self)
                if len(self._changes) > _MOST_UNWRITTEN and records.is_alone:
                    self._stored = self._changes.popleft()(self._stored)

    def _take(self, found: Found) -> None:
        """Take what the store holds. If it has lost the record, ours stands in for it."""
        if found.version == self._found.version:
            return
        stored = self._stored
        if found.version:
            try:
                label, values = from_json(found.text)
                stored, self.label = stored.loaded(values, found.written), self.label or label
            except (ValueError, TypeError, LookupError, AttributeError):
                self._records.warn("holds a damaged record, which will be replaced")
        with self._records.lock:
            self._found, self._stored = found, stored
            self.value = _applied(self._changes.copy(), stored)

    def _write(self, store: Store, now: float) -> None:
        written, count = self._stored, 0

        def rewrite(found: Found) -> bytes:
            nonlocal written, count
            self._take(found)
            with self._records.lock:
                written, count = self.value, len(self._changes)
            return to_json((self.label, written.stored(now)))

        found = store.update(self.name, self._found, rewrite, now)
        with self._records.lock:
            self._found, self._stored, self._written_at = found, written, now
            self._changes = deque(list(self._changes)[count:])


def _applied(changes: Iterable[Callable[[R], R]], record: R) -> R:
    for change in changes:
        record = change(record)
    return record


class Records:
    """The records of one process. Without a store, reading and writing do nothing."""

    def __init__(self, store: Store | None) -> None:
        self.store = store
        #: Guards the copies, and is never held during I/O. A finalizer may re-enter it.
        self.lock = threading.RLock()
        self.unwritten: set[Cell[Any]] = set()
        self.is_alone = False
        self._in_use = threading.Lock()
        self._look_again_at = 0.0
        self._has_warned = False

    def read(self, cells: Sequence[Cell[Any]]) -> None:
        """Bring the copies up to date, in one request to the store."""
        self._use(lambda store: self._read(store, cells))

    def write(self) -> None:
        """Pass on the changes that others should know of."""
        if self.unwritten:
            self._use(self._write)

    def warn(self, what: str) -> None:
        if self.store and not self._has_warned:
            self._has_warned = True
            log.warning("The memory at %s %s.", self.store.address, what)

    def read_or_raise(self, cells: Sequence[Cell[Any]]) -> None:
        """For the commands, which are of no use without the store."""
        assert self.store is not None
        self._read(self.store, cells)

    def write_or_raise(self) -> None:
        assert self.store is not None
        self._write(self.store)

    def _read(self, store: Store, cells: Sequence[Cell[Any]]) -> None:
        for cell, found in zip(cells, store.read([cell.name for cell in cells]), strict=True):
            cell._take(found)

    def _write(self, store: Store) -> None:
        for cell in self.unwritten.copy():
            self.unwritten.discard(cell)
            try:
                cell._write(store, clock.now())
            except BaseException:
                self.unwritten.add(cell)
                raise

    def _use(self, action: Callable[[Store], None]) -> None:
        if self.store is None:
            return
        if self.is_alone:
            if clock.now() >= self._look_again_at:
                self._look_again_at = clock.now() + _INTERVAL
                try:
                    workers.get().run(self._rejoin)
                except ConfigError:
                    pass  # there is no thread to be had just now
        elif self._in_use.acquire(timeout=PATIENCE):
            try:
                if not self.is_alone:  # the thread that we waited for may have found it mute
                    action(self.store)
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
            self._write(self.store)
        except Exception:
            return
        finally:
            self._in_use.release()
        self.is_alone = self._has_warned = False
        log.info("The memory at %s is in use again.", self.store.address)


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:200]}"
