"""A job as one table: the input's rows in order, each with its answer and its status."""

import csv
import io
import json
import re
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from .._base.errors import ConfigError
from .._base.reply import Json
from .inputs.checked import Spool
from .settings import Settings
from .stored import files
from .stored.join import Join, Standing
from .stored.journal import Journal, open_journal
from .stored.records import renamed

_STATUS = {
    Standing.OPEN: "not sent",
    Standing.ANSWERED: "answered",
    Standing.PENDING: "pending",
    Standing.HELD: "failed",
    Standing.FAILED: "failed",
    Standing.BLANK: "blank",
}
_LAST_COLUMNS = ("status", "error")
# What a spreadsheet would run, which includes the full-width signs. A plain number is harmless.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


class Sheet:
    """It reads the journal when asked, so a report holds no answers."""

    def __init__(
        self, rows: Spool, frame: Any, join: Join, journal: Path, settings: Settings
    ) -> None:
        """`frame` is the input, if that was a data frame."""
        self._rows, self._frame, self._journal = rows, frame, journal
        self._settings, self._shape = settings, settings.request.output
        self._standings, self._entries = join.standings, join.entries

    def frame(self) -> Any:
        if not find_spec("pandas"):
            raise ConfigError("to_frame() needs pandas. Install it, or use --table for a CSV file.")
        import pandas

        with open_journal(self._journal, as_copy=True) as journal:
            results = list(self._results(journal))
        ours = pandas.DataFrame(results, columns=self._columns(iter(results)))
        theirs = self._frame
        if theirs is None:
            theirs = pandas.DataFrame(
                [self._rows[place].fields for place in range(len(self._rows))]
            )
        names = renamed(dict.fromkeys(theirs.columns), frozenset(ours.columns))
        ours.index = theirs.index
        return pandas.concat([theirs.set_axis(list(names), axis="columns"), ours], axis="columns")

    def write_csv(self, path: Path, journal: Journal, *, like: Path) -> None:
        places = range(len(self._rows))
        ours = self._columns(self._results(journal))
        theirs = dict.fromkeys(name for place in places for name in self._rows[place].fields)
        header = [*renamed(theirs, frozenset(ours)), *ours]
        rows = (
            [*map(self._rows[place].fields.get, theirs), *map(result.get, ours)]
            for place, result in enumerate(self._results(journal))
        )
        # Without a BOM, Excel reads the file in the machine's own code page.
        lines = chain(["\ufeff".encode()], map(_csv_line, chain([header], rows)))
        files.replace(path.resolve(), lines, like=like)

    def _columns(self, results: Iterator[Json]) -> list[str]:
        shape = self._shape
        expected: Json = {"parsed" if shape else "text": None}  # these are there with no answer too
        if shape and not shape.wrapper_key:
            expected = _apart(shape.schema.get("properties", {}))
        names = dict.fromkeys(chain(expected, chain.from_iterable(results)))
        return [*(name for name in names if name not in _LAST_COLUMNS), *_LAST_COLUMNS]

    def _results(self, journal: Journal) -> Iterator[Json]:
        for place, standing in enumerate(self._standings):
            status, entry = _STATUS[Standing(standing)], journal.entry(self._entries[place])
            fingerprint = entry and entry.fingerprint
            if status == "answered" and fingerprint != self._settings.fingerprint(
                self._rows[place]
            ):
                raise ConfigError(f"{self._journal} does not have this run's answers. Run again.")
            record = json.loads(entry.record) if entry and status in ("answered", "failed") else {}
            if record.get("finish_reason") == "length" and status == "answered":
                status = "cut short"
            answer = self._answer_in(record) if "tool_calls" in record else {}
            yield answer | {"status": status, "error": record.get("message")}

    def _answer_in(self, record: Json) -> Json:
        parsed = record["parsed"]
        if not self._shape or record["tool_calls"]:
            return {name: record[name] for name in ("text", "tool_calls") if record[name]}
        return _apart(parsed) if isinstance(parsed, dict) else {"parsed": parsed}


def _apart(parsed: Json) -> Json:
    return renamed(parsed, frozenset(_LAST_COLUMNS), "parsed_")


def _csv_line(values: Any) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(_cell, values))
    return line.getvalue().encode(errors="replace")


def _cell(value: object) -> str:
    if value is None or value != value:  # NaN
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
