"""Which stored failures still apply, and so which file each belongs in.

The failures file has one row for each line that has no answer. Some failures are answers that were
paid for and are of no use, such as invalid ones. Those have a fingerprint, and while it matches,
their line is *held*: it is not sent again. When it stops matching, the failure moves to the
superseded file, from where it can come back.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._base.reply import Json
from .files import Files, RowFile
from .inputs.checked import Inputs
from .inputs.lines import Line, encode
from .rows import is_failure
from .settings import Settings
from .stopping import stoppable


class Failure(NamedTuple):
    file: RowFile
    line: Line
    #: The id, as text.
    key: str
    #: Only a failure that can hold its line has one.
    fingerprint: str | None
    reason: str
    transient: bool
    #: Whether the token limit cut the answer.
    is_cut: bool


class Failures:
    def __init__(
        self,
        files: Files,
        inputs: Inputs,
        settings: Settings,
        done: bytearray,
        checkpoint: Callable[[], None],
    ) -> None:
        self._files, self._inputs = files, inputs
        self._stored = list(stoppable(self._read(), checkpoint))
        #: The failure that holds each place. The oldest comes first.
        self.held: dict[int, Failure] = {}
        #: The latest failure of each other place that has no answer. The oldest comes first.
        self.to_resend: dict[int, Failure] = {}
        spares: dict[str, list[Failure]] = {}
        for failure in stoppable(self._stored, checkpoint):
            place, fingerprint = inputs.places.get(failure.key), failure.fingerprint
            if fingerprint and (
                place is None or fingerprint != settings.failure_fingerprint(inputs[place])
            ):
                spares.setdefault(fingerprint, []).append(failure)
            elif place is not None and not done[place]:
                latest = self.held if fingerprint else self.to_resend
                latest.pop(place, None)
                latest[place] = failure
        # A line's id may have changed.
        for place, is_done in enumerate(stoppable(done if spares else (), checkpoint)):
            is_open = not is_done and place not in self.held
            if is_open and (found := spares.get(settings.failure_fingerprint(inputs[place]))):
                self.held[place] = found.pop()
        for place in self.held:
            self.to_resend.pop(place, None)

    def tidy(self) -> None:
        """Move each failure to its file. A kill between the steps leaves copies, and no gaps."""
        failed, superseded = self._files.failed, self._files.superseded
        current = self.held | self.to_resend
        kept = {failure.line.data for failure in current.values()}
        aside = {failure.line.data for failure in self._stored if failure.file is superseded}
        leaving = [
            failure.line.data
            for failure in self._stored
            if failure.fingerprint
            and failure.line.data not in kept
            and failure.line.data not in aside
        ]
        superseded.add(leaving)
        rows = [encode(self._row_of(place, failure)) for place, failure in current.items()]
        if not rows:
            failed.path.unlink(missing_ok=True)
        elif rows != [line.data for line in failed.lines()]:
            failed.replace(rows)
        if back := kept & aside:
            superseded.replace(line.data for line in superseded.lines() if line.data not in back)

    def _row_of(self, place: int, failure: Failure) -> Json:
        job = self._inputs[place]
        return failure.file.row_in(failure.line) | {"id": job.id, "line": job.number}

    def _read(self) -> Iterator[Failure]:
        for file in self._files.superseded, self._files.failed:
            for line in file.lines():
                if file is self._files.superseded and b'"transient"' not in line.data:
                    continue  # an answer, which would be slow to decode for nothing
                if is_failure(row := file.row_in(line)):
                    reason, transient = str(row.get("reason", row["error"])), row.get("transient")
                    key, fingerprint = str(row["id"]), row.get("fingerprint") or None
                    is_cut = row.get("finish_reason") == "length"
                    yield Failure(file, line, key, fingerprint, reason, bool(transient), is_cut)
