"""Writing to the output during a run, and noticing if something else changes it meanwhile."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import BinaryIO
from zlib import crc32

from .._base import clock
from .._base.errors import ConfigError
from .files import Files, FileState, append, lock_contents, scratch_file
from .inputs.lines import decode
from .review import Review

_SYNC_INTERVAL = 1.0  # seconds of answers that a power cut can lose


class Output:
    def __init__(self, files: Files) -> None:
        self._files, self._path = files, files.output.path
        self._stack = ExitStack()
        self._file: BinaryIO | None = None
        self._expected = FileState(0, 0, 0)
        self._checksum: int | None = None  # of the whole output, once this run has added to it
        self._trusts_times = True
        self._synced_at = clock.now()
        self._was_changed = False  # by something else
        #: Whether the stored answers are in the right files, so that new ones can join them.
        self.is_tidy = False

    def __enter__(self) -> "Output":
        # A copy of this run's answers, since an editor that saves in place erases the originals.
        self._copies = self._stack.enter_context(scratch_file(self._path.parent))
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._stack:
            if self._file:
                os.fsync(self._file.fileno())

    def open(self) -> None:
        """Open and lock the file that now has the output's name. It is created if need be."""
        status = self._path.stat() if self._path.exists() else None
        if not (self._file and status and os.path.samestat(status, os.fstat(self._file.fileno()))):
            self._file = self._stack.enter_context(self._path.open("ab", buffering=0))
            lock_contents(self._file, self._stack)
        status = os.fstat(self._file.fileno())
        self._expected = FileState(status.st_ino, status.st_size, status.st_mtime_ns)

    def is_intact(self, *, read_it: bool = False) -> bool:
        """Whether the output is still as this run left it.

        An edit that keeps the size shows only in the contents. They are read if `read_it`, or if
        the file's time has changed.
        """
        state, expected = self._files.output.state(), self._expected
        read_it |= self._trusts_times and state != expected
        if not state or (state.inode, state.size) != (expected.inode, expected.size):
            self._was_changed = True
        elif read_it and self._checksum is not None:
            self._was_changed |= self._files.output.checksum() != self._checksum
            self._trusts_times = False  # some network drives keep changing it, and reading is slow
        return not self._was_changed

    def tidy(self, review: Review) -> None:
        """Move the stored answers to their files, unless those have changed since the review."""
        if review.is_out_of_date():
            self._was_changed = True
            return
        try:
            review.apply()
            self._files.output.mend()
        finally:
            self.open()
        self.is_tidy = True

    def add(self, data: bytes) -> None:
        """If the output cannot take an answer now, it is set aside for the next run to restore."""
        if not (self.is_tidy and self.is_intact()):
            self._files.superseded.add([data])
            return
        assert self._file is not None
        if self._checksum is None:
            self._checksum = self._files.output.checksum()
        append(self._file, data)
        self._checksum = crc32(data, self._checksum)
        self._expected = self._expected._replace(
            size=self._expected.size + len(data), modified=os.fstat(self._file.fileno()).st_mtime_ns
        )
        self._copies.write(data)
        if clock.now() - self._synced_at > _SYNC_INTERVAL:
            os.fsync(self._file.fileno())
            self._synced_at = clock.now()

    def rescue(self) -> ConfigError | None:
        """If the output was changed, set aside this run's answers that it lacks, and say so."""
        if self.is_intact(read_it=True):
            return None
        self._files.superseded.add(self._lost())
        return ConfigError(
            f"Something else changed {self._path} or {self._files.superseded.path.name} during the "
            "run, so it was stopped. Its answers are safe: run again to bring them back and go on.",
            transient=True,
        )

    def _lost(self) -> Iterator[bytes]:
        present = set()
        for line in self._files.output.lines():
            with suppress(ValueError):
                present.add(_identity_of(line.data))
        self._copies.seek(0)
        return (data for data in self._copies if _identity_of(data) not in present)


def _identity_of(data: bytes) -> str:
    row = decode(data)
    return repr((row.get("id"), row.get("fingerprint"), row.get("max_tokens")))
