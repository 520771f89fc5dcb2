"""The output and the failures file, which show today's input joined to the journal."""

import re
from array import array
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator

from .._base import clock
from . import files
from .convert import Converter
from .files import Paths
from .inputs.checked import AUTOMATIC, Inputs
from .join import Join, Standing
from .journal import Journal
from .records import LINE_START, answer_line, failure_line
from .stopping import stoppable

# Finds the id in a line of ours without decoding the line, unless the id has an escape in it.
_ID = re.compile(re.escape(LINE_START.encode()) + rb'"?([^"\\,]*)')
_SYNC_INTERVAL = 1.0  # seconds of answers that a power cut can lose


class Views:
    def __init__(
        self, paths: Paths, inputs: Inputs, journal: Journal, checkpoint: Callable[[], None]
    ) -> None:
        self._paths, self._inputs, self._journal = paths, inputs, journal
        self._checkpoint = checkpoint
        self._synced_at = clock.now()
        self._kept = array("q")  # the numbers of the lines whose id has left the input
        self._state = self._current_state()
        #: Whether the output shows each answer of the join, and nothing that does not fit.
        self.is_current = False

    def read(self, join: Join, converter: Converter) -> None:
        """Compare the output with the join, and give `converter` each line that is not as expected.

        Raises a ConfigError if the file is a stranger's.
        """
        path, places = self._paths.output, self._inputs.places
        state, kept = self._current_state(), array("q")
        shown, self.is_current = bytearray(len(places)), False
        expected = wrong = 0
        for line in stoppable(files.stored_lines(path), self._checkpoint):
            if not line.data:
                wrong += 1
                continue
            found = _ID.match(line.data)
            place = places.get(found[1].decode("latin-1")) if found else None
            if place is None or join.lines[place] != hash(line.data):
                fields = files.read_line(path, line, failure=False)
                place = places.get(key := str(fields["id"]))
                if place is None or join.lines[place] != hash(line.data):
                    converter.take_in(fields)
            if place is not None:
                is_right = join.lines[place] == hash(line.data) and not shown[place]
                expected, wrong = expected + is_right, wrong + (not is_right)
                shown[place] = True
            # A row with no id may only have been edited. An empty input is likely a failed export.
            elif key.startswith(AUTOMATIC) and places:
                wrong += 1
            else:
                kept.append(line.number)
                wrong += not line.data.endswith(b"\n")
        self._state, self._kept = state, kept
        self.is_current = not wrong and expected == join.standings.count(Standing.ANSWERED)

    def was_changed(self) -> bool:
        """Whether something else has written to the output since it was read."""
        return self._state != self._current_state()

    def write_output(self, join: Join) -> None:
        files.replace(self._paths.output, self._output_lines(join), like=self._paths.output)
        self._kept = array("q", range(1, len(self._kept) + 1))
        self._state, self.is_current = self._current_state(), True

    def add_answer(self, line: bytes) -> None:
        must_sync = clock.now() - self._synced_at > _SYNC_INTERVAL
        files.append(self._paths.output, line, sync=must_sync)
        self._state = self._current_state()
        if must_sync:
            self._synced_at = clock.now()

    def write_failures(self, join: Join) -> None:
        if places := join.oldest_first(Standing.HELD, Standing.FAILED):
            lines = (
                self._failure_line(join, place) for place in stoppable(places, self._checkpoint)
            )
            files.replace(self._paths.failed, lines, like=self._paths.output)
        else:
            files.remove(self._paths.failed)

    def add_failure(self, join: Join, place: int) -> None:
        self._paths.create(self._paths.failed)
        files.append(self._paths.failed, self._failure_line(join, place))

    def _output_lines(self, join: Join) -> Iterator[bytes]:
        """The lines whose id has left the input, and then the answers in order of arrival."""
        kept = iter(self._kept)
        wanted = next(kept, None)
        lines = files.stored_lines(self._paths.output) if wanted else ()
        for line in stoppable(lines, self._checkpoint):
            if line.number == wanted:
                yield line.data.removeprefix(BOM_UTF8).strip() + b"\n"
                wanted = next(kept, None)
        places, rows = self._inputs.places, self._inputs.rows
        for entry in stoppable(
            self._journal.entries("answer", newest_first=False), self._checkpoint
        ):
            place = places.get(entry.owner)
            if place is not None and join.entries[place] == entry.number:
                yield answer_line(rows[place], entry.fingerprint or "", entry.record)

    def _failure_line(self, join: Join, place: int) -> bytes:
        entry = self._journal.entry(join.entries[place])
        assert entry is not None
        held_under = entry.fingerprint if entry.kind == "held" else None
        return failure_line(self._inputs.rows[place], held_under, entry.record)

    def _current_state(self) -> tuple[int, int] | None:
        """An empty file counts as none, since a run creates its output after reading it.

        The file's time is left out, because some network drives keep changing it.
        """
        try:
            status = self._paths.output.stat()
        except FileNotFoundError:
            return None
        return (status.st_ino, status.st_size) if status.st_size else None
