"""A job's files on disk, written so that a kill at any moment leaves them readable.

A line is added at the end, so a crash tears at most the last one. Any other change writes a new
file and renames it over the old one. No file stays open between steps, as Windows could not then
replace it.
"""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ..._base.errors import ConfigError
from ..._base.reply import Json
from ..inputs import limits
from ..inputs.lines import LINE_ENDS, decode, is_unfinished, lines_of
from ..inputs.sources import TABLE_SUFFIXES
from .records import FORMAT_VERSION, is_failure

_LINE_START = b'{"format_version": '
_CHUNK = 1 << 20
# On Windows a file that another program has open cannot be replaced or deleted. A virus scanner
# opens each new file for a moment, so that is tried again after each of these pauses.
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0) if sys.platform == "win32" else ()


class Paths:
    """The output, and the files beside it."""

    def __init__(self, output: str | os.PathLike[str]) -> None:
        self.output = path = Path(output).resolve()
        if not (path.name and path.parent.is_dir()):
            raise ConfigError(f"Cannot write {path}: its folder does not exist.")
        if path.suffix.lower() in (*TABLE_SUFFIXES, ".xlsx", ".parquet") and not path.exists():
            raise ConfigError(
                f"The output is JSON Lines, so call it {path.stem}.jsonl. For a spreadsheet as "
                f"well, give --table {path.stem}.csv."
            )
        self.journal = path.with_name(f"{path.name}.journal")
        self.failed = path.with_name(f"{path.stem}.failed{path.suffix}")
        #: Where formats 1 and 2 kept the answers that were out of use. It is only read.
        self.superseded = path.with_name(f"{path.stem}.superseded{path.suffix}")

    def check(self, source: Path | None, table: Path | None) -> None:
        written = [self.output, self.journal, self.failed]
        if table and (table.resolve() in written or not table.resolve().parent.is_dir()):
            raise ConfigError(f"{table} is in no folder, or is another file of this job.")
        for path in filter(Path.exists, [*written, table] if table else written):
            if not path.is_file():
                raise ConfigError(f"Cannot write {path}: it is not a regular file.")
            if source and path.samefile(source):
                raise ConfigError(
                    f"The run would write to {path}, which is the same file as its input."
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs from these files. A crash frees the lock."""
        from filelock import FileLock, Timeout  # slow to import, and only jobs need it

        lock = FileLock(self.output.with_name(f".{self.output.name}.lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise ConfigError(f"Another run is writing {self.output}.", transient=True) from None
        try:
            yield
        finally:
            lock.release()

    def create(self, path: Path) -> None:
        """Make sure that a file is there, and that it is as private as the output."""
        path.open("ab").close()
        with suppress(FileNotFoundError, PermissionError):  # only a file's owner may change it
            path.chmod(self.output.stat().st_mode & 0o777 | 0o600)


def stored_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line of a file of ours with its number, if the file exists. A torn line is empty."""
    if not path.exists():
        return
    with path.open("rb") as file:
        # Refuse a line that is too long before holding it. Escapes make a row up to 6 times longer.
        is_ours, unbroken = b'"format_version"' in file.read(_CHUNK), 0
        file.seek(0)
        for chunk in iter(partial(file.read, _CHUNK), b""):
            unbroken = 0 if b"\n" in chunk or b"\r" in chunk else unbroken + len(chunk)
            if unbroken > (7 * limits.LARGEST_ROW if is_ours else _CHUNK):
                raise _foreign(f"{path} has a line so long that it")
        is_first = True
        for number, line in lines_of(file):
            is_whole = line.endswith(LINE_ENDS) or not _is_torn(line, is_first=is_first)
            yield number, line if is_whole else b""
            is_first = False


def read_line(path: Path, number: int, line: bytes, *, failure: bool | None) -> Json:
    """Raises a ConfigError unless the line is ours, and is a `failure` or not as expected."""
    try:
        fields = decode(line)
    except ValueError:
        fields = {}
    version = fields.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise ConfigError(f"{path} was written by a later llmretry. Upgrade to resume it.")
    failed = is_failure(fields)
    has_fingerprint = isinstance(fields.get("fingerprint"), str | None if failed else str)
    is_ours = type(version) is int and version > 0 and "id" in fields and has_fingerprint
    if not is_ours or failure not in (None, failed):
        raise _foreign(f"{path}, line {number}")
    return fields


def append(path: Path, data: bytes, *, sync: bool = False) -> None:
    """Add all of `data`, or none of it if the disk is full."""
    with _naming(path), path.open("ab", buffering=0) as file:
        written = 0
        try:
            while written < len(data):
                written += file.write(data[written:])
        except OSError:
            file.truncate(file.seek(0, os.SEEK_END) - written)
            raise
        if sync:
            os.fsync(file.fileno())


def replace(path: Path, lines: Iterable[bytes], *, like: Path) -> None:
    """Make `lines` the whole file. A new one gets the permissions of `like`."""
    temporary = path.with_name(f".{path.name}.new")
    try:
        with _naming(path):
            with temporary.open("wb") as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(path if path.exists() else like, temporary)
                file.writelines(lines)
                file.flush()
                os.fsync(file.fileno())
            _patiently(partial(temporary.replace, path))
    finally:
        temporary.unlink(missing_ok=True)


def remove(path: Path) -> None:
    with _naming(path):
        _patiently(partial(path.unlink, missing_ok=True))


def _patiently(change: Callable[[], object]) -> None:
    for pause in _PAUSES:
        with suppress(PermissionError):
            change()
            return
        time.sleep(pause)
    change()


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        why = error.strerror
        if sys.platform == "win32" and isinstance(error, PermissionError):
            why = f"{why}. If another program has it open, close it there and run again"
        raise OSError(error.errno, why, str(path)) from None


def _is_torn(data: bytes, *, is_first: bool) -> bool:
    # A first line may be a stranger's, so it must start as ours do. A power cut can leave zeros.
    start = data[: len(_LINE_START)].rstrip(b"\0")
    return (not is_first or _LINE_START.startswith(start)) and is_unfinished(data)


def _foreign(what: str) -> ConfigError:
    return ConfigError(
        f"{what} is not llmretry's batch output, so the file was left untouched. "
        "Repair or remove that line, or choose another output."
    )
