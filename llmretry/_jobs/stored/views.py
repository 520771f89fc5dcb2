"""The output and the failures file, which show today's input joined to the journal."""

from array import array
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator

from ..._base import clock
from ..inputs.checked import AUTOMATIC, Inputs
from ..stopping import stoppable
from . import files
from .convert import Converter
from .files import Paths
from .join import Join, Standing
from .journal import Journal
from .records import answer_line, failure_line, split_answer_line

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
        #: By place: a hash of the row's line as it was read. None if a line has to be removed.
        self._lines: array[int] | None = None
        #: Whether the output shows each answer of the join, and nothing that does not fit.
        self.is_current = False

    def read(self, converter: Converter) -> None:
        """Give `converter` each line of the output. Raises a ConfigError if it is a stranger's."""
        path, places = self._paths.output, self._inputs.places
        state, kept, lines = self._current_state(), array("q"), array("q", bytes(8 * len(places)))
        self.is_current, is_tidy = False, True
        for number, line in stoppable(files.stored_lines(path), self._checkpoint):
            if not line:
                is_tidy = False
                continue
            key, record, fingerprint = split_answer_line(line) or ("", b"", b"")
            is_known = converter.recognises(record, fingerprint)
            if not is_known or (place := places.get(key)) is None:
                fields = files.read_line(path, number, line, failure=False)
                place = places.get(key := str(fields["id"]))
                if not is_known:
                    converter.take_in(fields)
            if place is not None:
                is_tidy &= not lines[place]
                lines[place] = hash(line)
            # An id that we made leaves the input whenever its row is edited, so its line goes too.
            # An empty input is likely a failed export, and removes nothing.
            elif key.startswith(AUTOMATIC) and places:
                is_tidy = False
            else:
                kept.append(number)
                is_tidy &= line.endswith(b"\n")
        self._state, self._kept, self._lines = state, kept, lines if is_tidy else None

    def compare(self, join: Join) -> None:
        """Set `is_current` by whether the output, as it was read, has the lines of `join`."""
        self.is_current = self._lines == join.lines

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
        was = self._state
        self._state = (was[0], was[1] + len(line)) if was else self._current_state()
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
        for number, line in stoppable(lines, self._checkpoint):
            if number == wanted:
                yield line.removeprefix(BOM_UTF8).strip() + b"\n"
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
