"""Records as small files, for the processes of one machine.

Writers share one lock, which the system frees if its holder dies. Readers take none: a record has
a checksum, and one that was caught half written is read again under the lock. No file stays open,
so a fork, or a directory that is deleted, does no harm.
"""

import os
import stat
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from filelock import FileLock

from ..._base import clock
from ..._base.threads import workers
from .store import LIFETIME, PREFIX, Found, checksum

_FLAGS = getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_LARGEST_RECORD = 1 << 16
_SWEEP_EVERY = 3600


class Directory:
    def __init__(self, path: str, patience: float) -> None:
        self.address = path
        # A folder of our own, as the one that was named may hold other things or be open to others.
        self._folder = os.path.join(path, PREFIX, "")
        self._lock = FileLock(self._folder + ".lock", timeout=patience)
        self._is_checked = False

    def read(self, names: Sequence[str]) -> list[Found]:
        self._open()
        found = []
        for name in names:
            if (record := self._read(name)) is None:
                with self._lock.acquire(poll_interval=0.0005):
                    record = self._read(name)
            found.append(record or Found(b"damaged"))
        return found

    def update(
        self, name: str, seen: Found, rewrite: Callable[[Found], bytes], now: float
    ) -> Found:
        if not seen.version:  # the folder may not be there, or may have been deleted
            self._is_checked = False
        self._open()
        with self._lock.acquire(poll_interval=0.0005):
            text = rewrite(self._read(name) or Found(b"damaged"))
            line = b"%.6f %.3f %s" % (now, time.time() - (clock.now() - now), text)
            version = checksum(line)
            file = os.open(self._folder + name, os.O_WRONLY | os.O_CREAT | _FLAGS, 0o600)
            try:
                record = b"%s %s\n" % (version, line)  # it goes over the start of the old one
                if os.write(file, record) < len(record):
                    raise OSError("the disk is full")
            finally:
                os.close(file)
        return Found(version, text, now)

    def names(self) -> list[str]:
        if not os.path.exists(self._folder):  # only to look makes nothing
            return []
        self._open()
        return [name for name in os.listdir(self._folder) if not name.startswith(".")]

    def _open(self) -> None:
        if self._is_checked:
            return
        os.makedirs(self.address, 0o700, exist_ok=True)
        os.makedirs(self._folder, 0o700, exist_ok=True)
        found = os.lstat(self._folder[:-1])
        if hasattr(os, "getuid"):
            if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
                raise PermissionError(f"{PREFIX} in it is not a folder of this user's")
            if found.st_mode & 0o077:
                os.chmod(self._folder, 0o700)
        self._is_checked = True
        self._sweep_now_and_then()

    def _read(self, name: str) -> Found | None:
        """None if the record is damaged."""
        try:
            file = os.open(self._folder + name, os.O_RDONLY | _FLAGS)
        except FileNotFoundError:
            return Found()
        try:
            version, _, line = os.read(file, _LARGEST_RECORD).partition(b"\n")[0].partition(b" ")
        finally:
            os.close(file)
        if version != checksum(line):
            return None if version else Found()
        steady, utc, text = line.split(b" ", 2)
        now = clock.now()
        age = _age(now - float(steady), time.time() - float(utc))
        return Found(version, text, now - age) if age < LIFETIME else Found()

    def _sweep_now_and_then(self) -> None:
        mark = self._folder + ".swept"
        with suppress(OSError):
            if not os.path.exists(mark) or abs(time.time() - os.path.getmtime(mark)) > _SWEEP_EVERY:
                with open(mark, "w"):
                    os.utime(mark)
                workers.get().run(self._sweep)

    def _sweep(self) -> None:
        with suppress(OSError):
            for name in self.names():
                path = self._folder + name
                if abs(time.time() - os.path.getmtime(path)) > LIFETIME and not self._is_live(name):
                    os.remove(path)

    def _is_live(self, name: str) -> bool:
        """A file's own date will not do, as the clock may have jumped."""
        found = self._read(name)
        return bool(found and found.version)


def _age(steady: float, utc: float) -> float:
    """A record's age by two clocks. The steady one restarts at boot, and the other can jump."""
    if abs(steady - utc) < 1:
        return steady
    return min((age for age in (steady, utc) if age >= 0), default=0)
