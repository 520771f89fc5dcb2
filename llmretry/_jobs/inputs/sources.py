"""Where a batch's rows come from: a JSON Lines file, a table, a data frame or some dicts."""

import codecs
import os
import stat
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO, cast
from zlib import crc32

from ..._base.errors import ConfigError
from ..._base.reply import Json
from ..stopping import stoppable
from . import limits
from .limits import RowError
from .lines import decode, lines_of
from .table import Table
from .values import plain

Rows = Iterable[Mapping[Any, Any]]

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_NOT_TEXT = {
    b"PK\x03\x04": "is a workbook or a zip archive. Save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV UTF-8",
    b"\x1f\x8b": "is compressed. Unpack it first",
    b"PAR1": "is a Parquet file. Save it as CSV, or pass its rows to run_batch()",
}
_CHUNK = 1 << 20


class FileSource:
    unit = "line"
    frame = None

    def __init__(self, path: str | os.PathLike[str], encoding: str | None) -> None:
        try:
            "".encode(encoding or "utf-8")
        except (LookupError, TypeError):
            raise ConfigError(f"There is no encoding {encoding!r}. Try cp1252 or utf-16.") from None
        self._encoding = encoding
        self.name = str(path)
        self.path = Path(path)
        try:
            status = self.path.stat()
            if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
                raise ConfigError(f"{path} is a pipe, and the input is read twice. Save it first.")
            if status.st_size > limits.LARGEST_FILE:
                raise ConfigError(f"{path} {limits.FILE_TOO_LARGE}.")
            self._file = self.path.open("rb", buffering=0)
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
        self._size, self._modified = status.st_size, status.st_mtime_ns
        self._checksum = 0
        self._utf8: BinaryIO = self._file

    def rows(
        self, needed: Sequence[str], known: Sequence[str], checkpoint: Callable[[], None]
    ) -> Iterator[tuple[int, Json]]:
        """Each row with its line's number. A table must have the `needed` columns."""
        start = self._file.read(_CHUNK)
        # A BOM says for certain that the file is UTF-8, as after someone has saved it again.
        encoding = None if start.startswith(BOM_UTF8) else self._encoding
        for signature, advice in _NOT_TEXT.items():
            if start.startswith(signature) and not start.startswith(b"PAR1,"):
                raise ConfigError(f"{self.name} {advice}.")
        line_ends = 0
        for chunk in self._chunks():
            checkpoint()
            self._checksum = crc32(chunk, self._checksum)
            line_ends += max(chunk.count(b"\n"), chunk.count(b"\r"))
        if encoding:
            self._convert(encoding, checkpoint)
        self._utf8.seek(0)
        start = self._utf8.read(_CHUNK).removeprefix(BOM_UTF8).lstrip()
        suffix = self.path.suffix.lower()
        is_json = suffix in _JSON_SUFFIXES or (
            suffix not in TABLE_SUFFIXES and start.startswith((b"{", b"["))
        )
        table = Table(self._utf8, needed, known) if start and not is_json else None
        if line_ends > limits.MOST_ROWS:  # counting is far quicker than checking
            records: Iterable[object] = (
                table.records() if table else lines_of(self._utf8, limits.LARGEST_ROW)
            )
            for count, _ in enumerate(stoppable(records, checkpoint)):
                if count == limits.MOST_ROWS:
                    raise ConfigError(f"{self.name} {limits.TOO_MANY_ROWS}.")
        return table.rows() if table else self._json_rows()

    def was_overwritten(self) -> bool:
        """Whether what was read has been changed in place. Lines added at the end do not count."""
        if os.fstat(self._file.fileno()).st_mtime_ns == self._modified:
            return False
        checksum = 0
        for chunk in self._chunks():
            checksum = crc32(chunk, checksum)
        return checksum != self._checksum

    def close(self) -> None:
        self._file.close()
        self._utf8.close()

    def _convert(self, encoding: str, checkpoint: Callable[[], None]) -> None:
        self._utf8 = cast(BinaryIO, TemporaryFile(buffering=0))  # noqa: SIM115
        try:
            for text in codecs.iterdecode(self._chunks(), encoding):
                checkpoint()
                self._utf8.write(text.encode())
        except UnicodeError:
            raise ConfigError(f"{self.name} is not {encoding} text. Check its encoding.") from None

    def _chunks(self) -> Iterator[bytes]:
        self._file.seek(0)
        for offset in range(0, self._size, _CHUNK):
            yield self._file.read(min(_CHUNK, self._size - offset))

    def _json_rows(self) -> Iterator[tuple[int, Json]]:
        for number, data in lines_of(self._utf8, limits.LARGEST_ROW + 1):
            if len(data) > limits.LARGEST_ROW:
                raise RowError(number, limits.ROW_TOO_LARGE)
            try:
                yield number, decode(data)
            except ValueError as error:
                raise RowError(number, error) from None


class IterableSource:
    name = "The input"
    unit = "row"
    path = None

    def __init__(self, rows: Rows) -> None:
        is_frame = hasattr(type(rows), "itertuples")
        is_other_table = hasattr(type(rows), "columns") and not is_frame
        if is_other_table or isinstance(rows, bytes | Mapping) or not isinstance(rows, Iterable):
            raise ConfigError(
                "The input must be a path, a pandas DataFrame or an iterable of dicts, "
                f"not {type(rows).__module__}.{type(rows).__name__}."
            )
        if isinstance(rows, Sized) and len(rows) > limits.MOST_ROWS:
            raise ConfigError(f"{self.name} {limits.TOO_MANY_ROWS}.")
        #: The data frame as it was given, if it is one.
        self.frame = cast(Any, rows).copy(deep=False) if is_frame else None
        self._rows = _records_of(rows) if is_frame else rows

    def rows(
        self, needed: Sequence[str], known: Sequence[str], checkpoint: Callable[[], None]
    ) -> Iterator[tuple[int, Json]]:
        """Each row with its number, from 1."""
        for number, row in enumerate(self._rows, 1):
            if not isinstance(row, Mapping):
                kind = type(row).__name__
                raise RowError(number, f'is of type {kind}. Give dicts, such as {{"prompt": ...}}')
            try:
                yield number, plain(row)
            except ValueError as error:
                raise RowError(number, error) from None
            except RecursionError:
                raise RowError(number, "is nested too deeply") from None

    def was_overwritten(self) -> bool:
        return False

    def close(self) -> None:
        pass


def _records_of(frame: Any) -> Iterator[Mapping[Any, Any]]:
    """A level of the index that has a name counts as a column, as after ``set_index("id")``."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(levels)
    if repeated := list(frame.columns[frame.columns.duplicated()]):
        raise ConfigError(f"The input has two columns called {repeated[0]!r}. Rename one of them.")
    names = list(frame.columns)
    return (dict(zip(names, row, strict=True)) for row in frame.itertuples(index=False, name=None))


Source = FileSource | IterableSource


def open_source(given: str | os.PathLike[str] | Rows, encoding: str | None) -> Source:
    if isinstance(given, str | os.PathLike):
        return FileSource(given, encoding)
    return IterableSource(given)
