"""Which stored answers fit the input and the settings, and so which file each belongs in."""

from array import array
from collections.abc import Callable, Iterator

from .._base.reply import Json
from .files import Files, RowFile
from .inputs.checked import AUTOMATIC, Inputs, Job
from .inputs.lines import Line, encode
from .rows import is_failure, refreshed
from .settings import FORMAT_VERSION, Settings
from .stopping import stoppable

# The fate of a stored line is one of these, or else the place in the input that it answers. Then
# it goes to the output, rewritten for that place.
_STAYS = -1
_MOVES = -2  # to the other file, as it is
_GOES = -3  # from the superseded file, because the output has it too


class _Spares:
    """The answers that no line has claimed by its id, each known by its position.

    A changed setting makes every answer a spare, so a spare has no object of its own.
    """

    def __init__(self) -> None:
        #: For each format, the latest spare with each fingerprint.
        self.latest: dict[int, dict[str, int]] = {}
        self._earlier: dict[int, int] = {}  # the one before it, for a repeated prompt

    def add(self, version: int, fingerprint: str, position: int) -> None:
        latest = self.latest.setdefault(version, {})
        if fingerprint in latest:
            self._earlier[position] = latest[fingerprint]
        latest[fingerprint] = position

    def take(self, job: Job, settings: Settings) -> int | None:
        for version in sorted(self.latest, reverse=True):
            latest = self.latest[version]
            for fingerprint in settings.fingerprints(job, version):
                if (position := latest.pop(fingerprint, None)) is not None:
                    if position in self._earlier:
                        latest[fingerprint] = self._earlier.pop(position)
                    return position
        return None


class Review:
    """Reads the output and the superseded file. It changes neither until `apply`.

    A stored line's *position* counts through the output and then through the superseded file.
    """

    def __init__(
        self, files: Files, inputs: Inputs, settings: Settings, checkpoint: Callable[[], None]
    ) -> None:
        self._output, self._superseded = files.output, files.superseded
        self._inputs, self._settings, self._checkpoint = inputs, settings, checkpoint
        self._states = self._current_states()
        self._fates = array("i")  # by position
        self._is_cut = bytearray()  # by position
        self._output_lines = 0
        self._upgrades = 0  # rows of the output that change only their format
        #: For each place in the input, whether it has an answer.
        self.done = bytearray(len(inputs))
        #: How many of those answers the token limit cut.
        self.cut_short = 0
        self._hand_out(self._read())
        in_output, aside = self._fates_in(self._output), self._fates_in(self._superseded)
        #: How many answers `apply` moves out of the output, and how many it brings back.
        self.superseded = in_output.count(_MOVES)
        self.restored = len(aside) - aside.count(_STAYS) - aside.count(_GOES)
        self._changes = len(self._fates) - self._fates.count(_STAYS)
        self._copies = aside.count(_GOES)  # which a kill during a move leaves behind

    @property
    def is_worth_applying(self) -> bool:
        """Whether `apply` would do more than bring rows up to today's format."""
        return self._changes > self._upgrades

    def is_out_of_date(self) -> bool:
        return self._states != self._current_states()

    def apply(self) -> None:
        """Move each answer to its file. A kill between the steps leaves copies, and no gaps."""
        output, superseded = self._output, self._superseded
        if self.superseded:
            leaving = (line.data for line, fate in self._lines(output) if fate == _MOVES)
            superseded.add(leaving)
        if self._changes > self._copies:
            output.replace(self._new_output(), keep_empty=True)
        if self.restored or self._copies:
            lines = self._lines(superseded, may_stop=False)
            superseded.replace(line.data for line, fate in lines if fate == _STAYS)

    def _current_states(self) -> list[object]:
        """An empty file counts as none, since a run creates its output after the review."""
        states = self._output.state(), self._superseded.state()
        return [state if state and state.size else None for state in states]

    def _read(self) -> _Spares:
        spares = _Spares()
        in_output: set[int] = set()
        look_for_copies = self._superseded.path.exists()
        for file in self._output, self._superseded:
            for line in file.lines():
                self._checkpoint()
                row = file.row_in(line)
                self._is_cut.append(row.get("finish_reason") == "length")
                if file is self._output:
                    self._output_lines += 1
                    if look_for_copies:
                        in_output.add(hash(line.data.strip()))
                elif hash(line.data.strip()) in in_output:
                    self._fates.append(_GOES)
                    continue
                self._fates.append(_STAYS if is_failure(row) else self._judge(file, row, spares))
        return spares

    def _judge(self, file: RowFile, row: Json, spares: _Spares) -> int:
        """The fate of the answer at the next position, unless a line takes it as a spare."""
        position, is_in_output = len(self._fates), file is self._output
        key, version, is_cut = str(row["id"]), row["format_version"], self._is_cut[position]
        place = self._inputs.places.get(key)
        if place is not None and not self.done[place]:
            job = self._inputs[place]
            if self._settings.as_current(row, job):
                self.done[place] = True
                self.cut_short += is_cut
                if version != FORMAT_VERSION:
                    self._upgrades += is_in_output and not _has_new_fields(row, job)
                    return place
                if self._differs(row, job):
                    return place
                return _STAYS if is_in_output else _MOVES
        has_left = is_in_output and self._has_left_the_input(key)
        needs_redoing = is_cut and (version == 1 or self._settings.could_go_further(row))
        # When rows are dropped and the rest renumbered, it is the last ids that leave the input.
        if not needs_redoing and (not has_left or self._inputs.ids_are_row_numbers):
            spares.add(version, row["fingerprint"], position)
        return _MOVES if is_in_output and not has_left else _STAYS

    def _has_left_the_input(self, key: str) -> bool:
        """Such a line's answer stays in the output, and a line that takes it gets a copy."""
        # A line without an id may only have been edited. An empty input is likely a failed export.
        may_be_edited = key.startswith(AUTOMATIC) and len(self._inputs) > 0
        return key not in self._inputs.places and not may_be_edited

    def _differs(self, row: Json, job: Job) -> bool:
        fresh = refreshed(row, job, self._settings)
        return fresh != row and encode(fresh) != encode(row)

    def _hand_out(self, spares: _Spares) -> None:
        """Rows that were renumbered, or gained a column, have new ids but ask the same."""
        for place, is_done in enumerate(self.done if spares.latest else ()):
            if is_done:
                continue
            self._checkpoint()
            if (position := spares.take(self._inputs[place], self._settings)) is not None:
                self._fates[position] = place
                self.done[place] = True
                self.cut_short += self._is_cut[position]

    def _new_output(self) -> Iterator[bytes]:
        for file, wanted in (self._output, _STAYS), (self._superseded, _MOVES):
            for line, fate in self._lines(file) if self.restored or file is self._output else ():
                if fate == wanted:
                    yield line.data
                elif fate >= 0:
                    job, stored = self._inputs[fate], file.row_in(line)
                    if file is self._output and self._has_left_the_input(str(stored["id"])):
                        yield line.data
                    row = self._settings.as_current(stored, job)
                    assert row is not None
                    yield encode(refreshed(row, job, self._settings))

    def _fates_in(self, file: RowFile) -> "array[int]":
        border = self._output_lines
        return self._fates[:border] if file is self._output else self._fates[border:]

    def _lines(self, file: RowFile, *, may_stop: bool = True) -> Iterator[tuple[Line, int]]:
        """Each line with its fate. One that was added since the review stays."""
        fates = iter(self._fates_in(file))
        for line in stoppable(file.lines(), self._checkpoint) if may_stop else file.lines():
            yield line, next(fates, _STAYS)


def _has_new_fields(row: Json, job: Job) -> bool:
    """Whether the line's carried fields differ from those in a row of format 1."""
    stored = {name: row.get(f"input_{name}", row.get(name)) for name in job.carried}
    return stored != job.carried and encode(stored) != encode(job.carried)
