"""CSV and TSV as people save them. Every value stays text."""

import csv
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import BinaryIO, NamedTuple

from ..._base.reply import Json
from . import limits
from .limits import RowError
from .lines import HAS_NUL, NOT_UTF8, OR_GIVE_ENCODING
from .template import loosely, missing

_DELIMITERS = ",;\t|"
# A file with one column has no delimiter, and its commas may be unquoted.
_NO_DELIMITER = "\0"
# How many rows from the top the header may be.
_HEADER_WITHIN = 30
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class _Header(NamedTuple):
    number: int
    cells: list[str]
    delimiter: str
    #: Whether a space follows each delimiter.
    is_spaced: bool

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Table:
    """The header is the row that names every `needed` column, so a title above it is skipped.

    Columns that are `needed` or `known` get those spellings, whatever their case or spacing.
    """

    def __init__(self, file: BinaryIO, needed: Sequence[str], known: Sequence[str]) -> None:
        self._file = file
        # The default of 128 KB is too little. The setting is process-wide, so never lower it.
        csv.field_size_limit(max(csv.field_size_limit(), limits.LARGEST_ROW))
        self._header = self._find_header(needed, known)
        self._names = _names_of(self._header, needed, known)
        wanted = {*map(loosely, needed)}
        self._fewest_cells = max(
            place for place, name in enumerate(self._names, 1) if loosely(name) in wanted
        )

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """The cells of each row below the header that is not empty, with its line's number."""
        header = self._header
        delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
        for number, cells in self._read(delimiter, is_spaced=header.is_spaced):
            # Files that were joined end to end repeat the header.
            if number > header.number and (cells != header.cells or len(cells) == 1):
                yield number, cells

    def rows(self) -> Iterator[tuple[int, Json]]:
        names, width = self._names, len(self._names)
        unnamed = [n for n, cell in zip(names, self._header.cells, strict=True) if not cell.strip()]
        for number, cells in self.records():
            if len(cells) != width:
                if len(cells) < self._fewest_cells or "".join(cells[width:]).strip():
                    raise RowError(
                        number,
                        f"has {len(cells)} cell(s) where the header has {width}. "
                        "Remove it if it is not a row, or quote each cell that holds "
                        f"{self._header.delimiter!r} or a line break",
                    )
                cells += [""] * (width - len(cells))
            row = dict(zip(names, cells, strict=False))
            for name in unnamed:
                if not row[name]:
                    del row[name]
            yield number, row

    def _find_header(self, needed: Sequence[str], known: Sequence[str]) -> _Header:
        tops: list[_Header] = []
        for delimiter in _DELIMITERS:
            # A wrong delimiter can make quotes look wrong. A real fault is reported by `rows`.
            with closing(self._read(delimiter, is_spaced=True, strict=False)) as records:
                for number, cells in islice(records, _HEADER_WITHIN):
                    tops.append(_Header(number, cells, delimiter, False))
        tops.sort(key=lambda top: (top.number, -top.width, -len(top.cells)))
        wanted = {*map(loosely, needed)}
        matches = [top for top in tops if wanted <= {*map(loosely, top.cells)}]
        if not matches:
            likeliest = max(tops, key=lambda top: top.width, default=_Header(1, [], ",", False))
            present = {*map(loosely, likeliest.cells)}
            absent = next(name for name in needed if loosely(name) not in present)
            raise RowError(
                likeliest.number,
                f"{missing(absent, 'column', map(str.strip, likeliest.cells))}. "
                "Give a template that names columns of the header, such as 'Label this: {body}'",
            )
        # A title may hold a column's name too, but seldom as many of them as the header does.
        ours = {*wanted, *known}
        header = max(matches, key=lambda top: len(ours & {*map(loosely, top.cells)}))
        if header.width == 1:  # it may be a title that happens to be the name of the one column
            below = next((top.number for top in tops if top.number > header.number), None)
            header = next((m for m in matches if m.number == below and m.width > 1), header)
        if len(ours & {*map(loosely, header.cells)}) == 1:
            _refuse_if_in_a_table(header, tops, needed[0])
        with closing(self._read(header.delimiter, is_spaced=False, strict=False)) as records:
            cells = next((cells for number, cells in records if number == header.number), [])
        is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
        return header._replace(cells=header.cells if is_spaced else cells, is_spaced=is_spaced)

    def _read(
        self, delimiter: str, *, is_spaced: bool, strict: bool = True
    ) -> Generator[tuple[int, list[str]], None, None]:
        first_line, size = 1, 0

        def checked(lines: Iterator[str]) -> Iterator[str]:
            nonlocal size
            for number, line in enumerate(lines, 1):
                size += len(line)
                if size > limits.LARGEST_ROW:
                    raise RowError(first_line, f"{limits.ROW_TOO_LARGE}. Is a quote left open?")
                if not line.isascii() and _UNDECODED_BYTE.search(line):
                    raise RowError(number, f'{NOT_UTF8} ("CSV UTF-8" in Excel), {OR_GIVE_ENCODING}')
                if "\0" in line:
                    raise RowError(number, HAS_NUL)
                yield line.removeprefix("\ufeff")

        # Line ends inside cells become "\n" too, so that saving with CRLF changes no prompt.
        descriptor = self._file.fileno()
        with open(descriptor, encoding="utf-8", errors="surrogateescape", closefd=False) as text:
            text.seek(0)
            lines = checked(iter(partial(text.readline, limits.LARGEST_ROW + 1), ""))
            reader = csv.reader(
                lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=strict
            )
            try:
                for cells in reader:
                    if "".join(cells).strip():
                        yield first_line, cells
                    first_line, size = reader.line_num + 1, 0
            except csv.Error:
                raise RowError(
                    first_line,
                    "has a cell that opens a quote and does not close it at the cell's end. "
                    'Put the whole cell in quotes, and write each quote inside it as ""',
                ) from None


def _refuse_if_in_a_table(header: _Header, tops: list[_Header], name: str) -> None:
    """A cell of data may happen to be the column's name. Then the rows above are no title."""
    above = [
        top for top in tops if top.delimiter == header.delimiter and top.number < header.number
    ]
    if above and above[-1].number == header.number - 1 and above[-1].width >= header.width > 1:
        first = next(top for top in above if top.width >= header.width)
        raise RowError(
            first.number,
            f"{missing(name, 'column', map(str.strip, first.cells))}. Correct the template or, "
            f"if the header is line {header.number}, remove the lines above it",
        )


def _names_of(header: _Header, needed: Sequence[str], known: Sequence[str]) -> list[str]:
    written = [cell.strip() for cell in header.cells]
    names = [name or f"column_{place}" for place, name in enumerate(written, 1)]
    for name in (*needed, *known):
        places = [place for place, other in enumerate(written) if other == name] or [
            place for place, other in enumerate(written) if loosely(other) == loosely(name)
        ]
        if places[1:]:
            raise RowError(header.number, f"has two columns called {name!r}. Rename one of them")
        if places:
            names[places[0]] = name
    taken: dict[str, None] = {}
    for name in names:
        unique, copies = name, 0
        while unique in taken:  # numbered as pandas numbers them
            copies += 1
            unique = f"{name}.{copies}"
        taken[unique] = None
    return list(taken)
