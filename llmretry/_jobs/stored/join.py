"""Today's input joined to the journal: which entry, if any, belongs to each row.

One rule decides it. A row takes an entry that has its request's fingerprint: the one that it had
before if there is one, and otherwise any that no other row has. An entry goes to one row only, so
equal rows are separate samples. Answers are handed out first, then pending rows, then failures.
"""

import json
from array import array
from collections.abc import Callable, Iterator
from enum import IntEnum
from itertools import chain

from ..._base.reply import Json
from ..inputs.checked import InputRow, Inputs
from ..inputs.lines import encode
from ..settings import Settings
from ..stopping import stoppable
from .journal import Entry, Journal, Kind
from .records import ANSWER_FIELDS, answer_line, validated

_CUT = '"finish_reason": "length"'


class Standing(IntEnum):
    """Where a row stands."""

    OPEN = 0
    ANSWERED = 1
    PENDING = 2
    HELD = 3
    FAILED = 4
    BLANK = 5


STANDINGS: dict[Kind, Standing] = {
    "answer": Standing.ANSWERED,
    "pending": Standing.PENDING,
    "held": Standing.HELD,
    "failure": Standing.FAILED,
}


class Join:
    def __init__(
        self,
        inputs: Inputs,
        settings: Settings,
        settings_number: int,
        journal: Journal,
        checkpoint: Callable[[], None],
    ) -> None:
        self._inputs, self._settings, self._journal = inputs, settings, journal
        self._settings_number, self._checkpoint = settings_number, checkpoint
        size = len(inputs.rows)
        #: By place: each row's standing, and the number of its entry or 0.
        self.standings, self.entries = bytearray(size), array("q", bytes(8 * size))
        #: By place: a hash of the line that shows the row's answer.
        self.lines = array("q", bytes(8 * size))
        #: By place: the number of an answer, even a pending one, that the row had before a change.
        self.outdated = array("q", bytes(8 * size))
        #: The places of the rows whose answer the token limit cut.
        self.cut_short: set[int] = set()
        #: Whether today's settings have ever produced an answer. Until then they may be a mistake.
        self.settings_work = False
        for place in inputs.blank:
            self.standings[place] = Standing.BLANK
        for kind in STANDINGS:
            self._hand_out(kind)

    def places(self, standing: Standing) -> Iterator[int]:
        place = -1
        while (place := self.standings.find(standing, place + 1)) >= 0:
            yield place

    def unanswered(self) -> Iterator[int]:
        """The rows that this run or a later one will send."""
        return chain(self.places(Standing.OPEN), self.places(Standing.FAILED))

    def oldest_first(self, *standings: Standing) -> list[int]:
        places = [place for standing in standings for place in self.places(standing)]
        return sorted(places, key=self.entries.__getitem__)

    def _hand_out(self, kind: Kind) -> None:
        """First each entry is offered to its owner, and then the rest to any row that they fit."""
        places, rows = self._inputs.places, self._inputs.rows
        fingerprint_of = self._held_under if kind == "held" else self._settings.fingerprint
        spares: set[int] = set()  # a hash of the fingerprint of each entry that its owner left
        taken = bytearray()  # by the entry's number
        for entry in stoppable(self._journal.entries(kind), self._checkpoint):
            if not taken:
                taken = bytearray(entry.number + 1)
            self.settings_work |= kind == "answer" and entry.settings == self._settings_number
            place = places.get(entry.owner)
            if place is not None and not self.standings[place]:
                row = rows[place]
                # A failure from an older output has no fingerprint.
                fits = entry.fingerprint in (fingerprint_of(row), None)
                if fits and self._take(place, row, entry):
                    taken[entry.number] = True
                    continue
                if kind in ("answer", "pending") and not self.outdated[place]:
                    self.outdated[place] = entry.number
            spares.add(hash(entry.fingerprint))

        wanted: dict[str | None, list[int]] = {}
        for place in stoppable(self.places(Standing.OPEN) if spares else (), self._checkpoint):
            if hash(fingerprint := fingerprint_of(rows[place])) in spares:
                wanted.setdefault(fingerprint, []).append(place)
        for entry in stoppable(self._journal.entries(kind) if wanted else (), self._checkpoint):
            waiting = wanted.get(entry.fingerprint)
            if waiting and not taken[entry.number]:
                if not self._take(waiting[-1], rows[waiting[-1]], entry):
                    continue
                waiting.pop()
                # The answer is still in use, so its old owner is a new row and not a rebuy.
                before = places.get(entry.owner)
                if before is not None and self.outdated[before] == entry.number:
                    self.outdated[before] = 0

    def _held_under(self, row: InputRow) -> str:
        return self._settings.held_under(self._settings.fingerprint(row))

    def _take(self, place: int, row: InputRow, entry: Entry) -> bool:
        """Give a row an entry that fits it. Returns False for an answer that is unusable today."""
        if entry.kind == "held" and (answer := self._answer_in(entry, row)):
            entry = answer
            self._journal.change(
                entry.number, kind=entry.kind, fingerprint=entry.fingerprint, record=entry.record
            )
        number, kind, fingerprint, owner, settings, stored = entry
        record = self._usable(stored) if kind == "answer" else stored
        if record is None:
            return False
        if kind == "answer":
            self.lines[place] = hash(answer_line(row, fingerprint or "", record))
            self.settings_work = True
            if settings is None:
                self._journal.change(number, settings=self._settings_number)
        if record is not stored or owner != str(row.id):
            self._journal.change(number, owner=str(row.id), record=record)
        if _CUT in record and json.loads(record)["finish_reason"] == "length":
            self.cut_short.add(place)
        self.standings[place], self.entries[place] = STANDINGS[kind], number
        return True

    def _usable(self, record: str) -> str | None:
        """The answer as it is to be shown, unless it is invalid now or could be longer."""
        settings, shape = self._settings, self._settings.request.output
        if _CUT in record and settings.could_go_further(json.loads(record)):
            return None
        if shape and (settings.has_validator or '"parsed": null' in record):
            stored = json.loads(record)
            if (answer := validated(stored, shape)) is None:
                return None
            if answer["parsed"] != stored["parsed"]:
                return encode(answer)
        return record

    def _answer_in(self, held: Entry, row: InputRow) -> Entry | None:
        """An answer that was paid for and rejected, if the validator has come to accept it."""
        failure, shape = json.loads(held.record), self._settings.request.output
        was_whole = (failure["error"], failure["finish_reason"]) == ("InvalidOutput", "stop")
        if not (shape and self._settings.has_validator and was_whole):
            return None
        known: Json = {"tool_calls": [], "max_tokens": self._settings.request.max_tokens}
        known["answered_at"] = failure.get("failed_at")
        answer = validated(
            {name: known.get(name, failure.get(name)) for name in ANSWER_FIELDS}, shape
        )
        if answer is None:
            return None
        fingerprint = self._settings.fingerprint(row)
        return held._replace(kind="answer", fingerprint=fingerprint, record=encode(answer))
