"""A batch's three files, written so that a kill at any moment loses no row.

Rows are added at the end, so a crash tears at most the last line, which is then dropped. Any
other change writes a new file and renames it over the old one. A row that moves between files is
on the disk in its new file before the old one loses it.
"""

import os
import shutil
import sys
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, BinaryIO, NamedTuple
from zlib import crc32

from .._base.errors import ConfigError
from .._base.reply import Json
from .inputs.lines import LINE_ENDS, Line, decode, is_unfinished, lines_of
from .inputs.sources import TABLE_SUFFIXES
from .report import beside
from .rows import is_failure
from .settings import FORMAT_VERSION

_LINE_START = b'{"format_version": '
_CHUNK = 1 << 18


class FileState(NamedTuple):
    inode: int
    size: int
    modified: int


class RowFile:
    """A JSON Lines file of ours, which need not exist yet."""

    def __init__(self, path: Path, output: Path, *, answers: bool, failures: bool) -> None:
        """When it is created, it gets the permissions of `output`."""
        self.path, self._output = path, output
        self._answers, self._failures = answers, failures

    def lines(self) -> Iterator[Line]:
        """Each line but a torn last one."""
        for position, line in enumerate(self._all_lines()):
            if not _is_torn(line, is_first=position == 0):
                yield line

    def row_in(self, line: Line) -> Json:
        """Raises a ConfigError unless the line is one that this file holds."""
        try:
            row = decode(line.data)
        except ValueError:
            row = {}
        version = row.get("format_version")
        if type(version) is int and version > FORMAT_VERSION:
            raise ConfigError(f"{self.path} was written by a later llmretry. Upgrade to resume it.")
        if is_failure(row):
            belongs = self._failures and isinstance(row.get("fingerprint"), str | None)
        else:
            belongs = self._answers and isinstance(row.get("fingerprint"), str)
        if not (belongs and version in (1, FORMAT_VERSION) and "id" in row):
            raise ConfigError(
                f"{self.path}, line {line.number} is not llmretry's batch output, so the file was "
                "left untouched. Repair or remove that line, or choose another output."
            )
        return row

    def state(self) -> FileState | None:
        """A value that changes when the file is written or replaced."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return FileState(status.st_ino, status.st_size, status.st_mtime_ns)

    def checksum(self) -> int:
        checksum = 0
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                checksum = crc32(chunk, checksum)
        return checksum

    def mend(self) -> None:
        """Make the file end with a whole line, so that another can follow."""
        if not (self.path.exists() and self.path.stat().st_size):
            return
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            if file.read() in LINE_ENDS:
                return
        for position, line in enumerate(self._all_lines()):
            if _is_torn(line, is_first=position == 0):
                os.truncate(self.path, line.offset)
                return
        with self.path.open("ab", buffering=0) as file:
            append(file, b"\n")

    def add(self, lines: Iterable[bytes], *, sync: bool = True) -> None:
        lines = iter(lines)
        if (first := next(lines, None)) is None:
            return
        self.mend()
        is_new = not self.path.exists()
        with self.path.open("ab", buffering=0) as file:
            if is_new and self._output.exists():
                shutil.copymode(self._output, self.path)
            pending = bytearray(_whole(first))
            for data in lines:
                if len(pending) > _CHUNK:
                    append(file, bytes(pending))
                    pending.clear()
                pending += _whole(data)
            append(file, bytes(pending))
            if sync:
                os.fsync(file.fileno())

    def replace(self, lines: Iterable[bytes], *, keep_empty: bool = False) -> None:
        """Make `lines` the whole file. If there are none, it is removed unless `keep_empty`."""
        temporary = self.path.with_name(f".{self.path.name}.new")
        try:
            with temporary.open("wb") as file:
                if (like := self.path if self.path.exists() else self._output).exists():
                    shutil.copymode(like, temporary)
                file.writelines(map(_whole, lines))
                file.flush()
                os.fsync(file.fileno())
            if keep_empty or temporary.stat().st_size:
                temporary.replace(self.path)
                _sync_folder(self.path.parent)
            else:
                self.path.unlink(missing_ok=True)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        finally:
            temporary.unlink(missing_ok=True)

    def _all_lines(self) -> Iterator[Line]:
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from lines_of(file)


def scratch_file(folder: Path) -> IO[bytes]:
    """A file with no name. A large one goes in `folder`, as /tmp is often held in memory."""
    return SpooledTemporaryFile(max_size=4 << 20, dir=str(folder))


def append(file: BinaryIO, data: bytes) -> None:
    """Write all of `data` to an unbuffered file, or none of it if the disk is full."""
    written = 0
    try:
        while written < len(data):
            written += file.write(data[written:])
    except OSError as error:
        file.truncate(file.seek(0, os.SEEK_END) - written)
        raise OSError(error.errno, error.strerror, file.name) from None


def _whole(data: bytes) -> bytes:
    # A BOM that an editor put at the start of one file must not end up in the middle of another.
    data = data.removeprefix(BOM_UTF8)
    return data if data.endswith(LINE_ENDS) else data + b"\n"


def _is_torn(line: Line, *, is_first: bool) -> bool:
    if line.data.endswith(LINE_ENDS):
        return False
    # A file's only line is ours to drop only if it starts as ours do. A power cut can leave zeros.
    start = line.data[: len(_LINE_START)].rstrip(b"\0")
    return (not is_first or _LINE_START.startswith(start)) and is_unfinished(line.data)


def _sync_folder(folder: Path) -> None:
    """Put a rename on the disk before whatever follows it."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        pass  # not every file system can


class Files:
    """The output, and the two files beside it."""

    def __init__(self, output: Path, source: Path | None) -> None:
        self.output = RowFile(output, output, answers=True, failures=False)
        self.failed = RowFile(beside(output, "failed"), output, answers=False, failures=True)
        self.superseded = RowFile(beside(output, "superseded"), output, answers=True, failures=True)
        for path in output, self.failed.path, self.superseded.path:
            if path.exists() and not path.is_file():
                raise ConfigError(f"Cannot write {path}: a run resumes only from a regular file.")
            if source and path.exists() and path.samefile(source):
                raise ConfigError(
                    f"The run would write to {path}, which is the same file as its input."
                )
        if not output.parent.is_dir():
            raise ConfigError(f"Cannot write {output}: its folder does not exist.")
        if output.suffix.lower() in (*TABLE_SUFFIXES, ".xlsx", ".parquet") and not output.exists():
            raise ConfigError(f"The output is JSON Lines, so call it {output.stem}.jsonl.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs from the output's name, whichever file has that name."""
        from filelock import FileLock, Timeout  # slow to import, and only batches need it

        path = self.output.path
        lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise _in_use(path) from None
        try:
            yield
        finally:
            lock.release()


def lock_contents(file: BinaryIO, until: ExitStack) -> None:
    """Keep other runs from an open file under any of its names, such as a hard link."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(file.name) from None
        except OSError:
            return  # this file system has no such locks
        # Closing the file would not free the lock while a forked child has it open.
        until.callback(fcntl.flock, file, fcntl.LOCK_UN)


def _in_use(path: object) -> ConfigError:
    return ConfigError(f"Another run is writing {path}.", transient=True)
