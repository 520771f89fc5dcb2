"""Taking into the journal what only an output has.

That is an output from an earlier release, one that was copied alone, or a correction by hand. A
line is recorded under the fingerprint that it has. Formats 1 and 2 made those by other recipes, so
such an entry gets today's fingerprint when a row is found that it answers.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from ..._base.reply import Json, Usage
from ..inputs.checked import InputRow, Inputs
from ..inputs.lines import encode
from ..settings import Settings, digest_of_terms, tokens_written
from ..stopping import stoppable
from .files import Paths, read_line, stored_lines
from .journal import Journal, Kind
from .records import ANSWER_FIELDS, FORMAT_VERSION, is_failure

# The fields that each older format lacks. In its lines, those names are the input's.
_ADDED_SINCE = {
    1: ("parsed", "served_model", "answered_at", "max_tokens", "provider_batch"),
    2: ("provider_batch",),
}
_NOT_IN_A_FAILURES_RECORD = ("format_version", "id", "line", "fingerprint")
# A search for the max_tokens of an answer of format 1 is slow, so a run makes only this many.
_SEARCHES = 3


class Converter:
    def __init__(
        self, journal: Journal, settings: Settings, checkpoint: Callable[[], None]
    ) -> None:
        self._journal, self._settings, self._checkpoint = journal, settings, checkpoint
        self._last_known = journal.last_number()
        # From a hash to the number of an answer that the journal had at the start.
        self._by_bytes: dict[int, int] = {}
        self._by_identity: dict[bool, dict[int, int]] = {}  # for today's format, and for old ones
        #: By an entry's number: whether a line of the output was found to show it.
        self.is_shown = bytearray(self._last_known + 1)
        #: Whether a line of format 1 or 2 has been added to the journal.
        self.has_added_old = False

    def read_output(self, read: Callable[["Converter"], None]) -> None:
        """`read` offers each line to `recognises`, and gives the unknown ones to `take_in`."""
        answers = stoppable(self._journal.answers_as_bytes(), self._checkpoint)
        self._by_bytes = {hash((record[1:-1], key)): number for number, key, record in answers}
        read(self)
        self._by_bytes, self._by_identity = {}, {}

    def take_in_side_files(self, paths: Paths) -> None:
        """Only a new journal needs them, but the failures file is always checked to be ours."""
        is_new = not self._last_known
        for path, failure in [(paths.superseded, None)] * is_new + [(paths.failed, True)]:
            for number, line in stoppable(stored_lines(path), self._checkpoint):
                fields = read_line(path, number, line, failure=failure) if line else None
                if fields and is_new:
                    self.take_in(fields, is_shown=False)

    def recognises(self, record: bytes, fingerprint: bytes) -> bool:
        """Whether the journal has this answer byte for byte, as it has nearly every line."""
        number = self._by_bytes.get(hash((record, fingerprint)), 0)
        self.is_shown[number] = True
        return number > 0

    def take_in(self, line: Json, *, is_shown: bool = True) -> None:
        """Add a line to the journal, or the correction that was made to it."""
        version, owner = line["format_version"], _text(line["id"])
        fingerprint = line.get("fingerprint") and _text(line["fingerprint"])
        old_format = version if version < FORMAT_VERSION else None
        kind: Kind = "answer"
        if is_failure(line):
            record = {"reason": line["error"], "transient": False, "finish_reason": None} | line
            record = {k: record[k] for k in (*line, *record) if k not in _NOT_IN_A_FAILURES_RECORD}
            is_held = fingerprint and self._would_recur(record)
            kind, fingerprint = ("held", fingerprint) if is_held else ("failure", None)
        else:
            absent = _ADDED_SINCE.get(version, ())
            record = {name: None if name in absent else line.get(name) for name in ANSWER_FIELDS}
            if version == 1 and isinstance(record["usage"], dict):
                record["usage"] = Usage().counts() | record["usage"]
            if self._last_known and self._matches(
                owner, None if old_format else fingerprint, record
            ):
                return
        number = self._journal.add(
            kind, fingerprint, owner, None, encode(record), old_format=old_format
        )
        self.is_shown += bytes(number - len(self.is_shown)) + bytes([is_shown])
        self.has_added_old |= bool(old_format)

    def _matches(self, owner: str, fingerprint: str | None, record: Json) -> bool:
        """Whether the journal had this answer. If the line corrects it, the correction is kept.

        An old line has no `fingerprint` to go by, as the journal may have replaced it.
        """
        if (is_old := fingerprint is None) not in self._by_identity:
            self._by_identity[is_old] = dict(stoppable(self._identities(is_old), self._checkpoint))
        known = self._by_identity[is_old]
        number = known.get(_content(owner, fingerprint, record))
        if not number and (number := known.get(_purchase(owner, fingerprint, record))):
            self._journal.change(number, record=encode(record))
        self.is_shown[number or 0] = True
        return bool(number)

    def update_fingerprints(self, inputs: Inputs, places: Iterable[int]) -> bool:
        """Give today's fingerprints to the old entries that fit these rows. Says if any did."""
        settings, connection = self._settings, self._journal.connection
        old: dict[str, list[int]] = {}
        query = "SELECT fingerprint, number FROM entries WHERE old_format AND fingerprint NOTNULL"
        for fingerprint, number in connection.execute(query):
            old.setdefault(fingerprint, []).append(number)
        if not old:
            return False
        caps, changes_before = self._old_caps(inputs), connection.total_changes
        terms = self._old_terms(None)
        has_held = any(self._journal.entries("held"))
        for place in stoppable(places, self._checkpoint):
            row = inputs.rows[place]
            as_before, today = _as_rendered_before(row, inputs), settings.fingerprint(row)
            in_format_2 = settings.fingerprint(as_before, terms)
            for number in old.pop(in_format_2, ()):
                self._journal.change(number, fingerprint=today, old_format=None)
            for number in old.pop(settings.held_under(in_format_2), ()) if has_held else ():
                self._journal.change(
                    number, fingerprint=settings.held_under(today), old_format=None
                )
            for cap, capped in caps.items():
                for number in old.pop(settings.fingerprint(as_before, capped), ()):
                    record = encode(self._journal.record(number) | {"max_tokens": cap})
                    self._journal.change(number, fingerprint=today, old_format=None, record=record)
        return connection.total_changes > changes_before

    def _old_caps(self, inputs: Inputs) -> dict[int, str]:
        """Each max_tokens that answers of format 1 were made with, and the terms that go with it.

        That format had it in the fingerprint and nowhere else, and a user who has raised it since
        must not pay for every row again.
        """
        query = "SELECT number, fingerprint, owner FROM entries WHERE old_format = 1 AND kind = ?"
        found: dict[int | None, str] = {}
        searches, today = _SEARCHES, self._settings.request.max_tokens
        for number, fingerprint, owner in self._journal.connection.execute(query, ["answer"]):
            self._checkpoint()
            found = found or {cap: self._old_terms(cap) for cap in (None, today)}
            if searches and owner in inputs.places:
                row = _as_rendered_before(inputs.rows[inputs.places[owner]], inputs)
                if any(self._settings.fingerprint(row, t) == fingerprint for t in found.values()):
                    continue
                searches -= 1
                rounds = chain(range(2000, 200_001, 500), range(2048, 200_001, 256))
                written = tokens_written(self._journal.record(number))
                for cap in chain([written], range(1, 2001), rounds):
                    if self._settings.fingerprint(row, self._old_terms(cap)) == fingerprint:
                        found[cap] = self._old_terms(cap)
                        break
        return {cap: terms for cap, terms in found.items() if cap}

    def _old_terms(self, max_tokens: int | None) -> str:
        """Formats 1 and 2 hashed the schema with the names of its classes."""
        shape = self._settings.request.output
        changes = {"output": shape and shape.schema, "max_tokens": max_tokens}
        return digest_of_terms(self._settings.terms | changes)

    def _would_recur(self, failure: Json) -> bool:
        """Format 2 also held a row whose stream had broken, or that a fallback had failed."""
        has_broken = failure["error"] in ("ProtocolError", "IdleTimeout", "ProviderError")
        is_primarys = failure.get("model") in (self._settings.terms["model"], None)
        return is_primarys and (not has_broken or failure["finish_reason"] == "content_filter")

    def _identities(self, is_old: bool) -> Iterator[tuple[int, int]]:
        for entry in chain(self._journal.entries("retired"), self._journal.entries("answer")):
            if entry.number <= self._last_known:
                record, fingerprint = (
                    json.loads(entry.record),
                    None if is_old else entry.fingerprint,
                )
                yield _content(entry.owner, fingerprint, record), entry.number
                if entry.kind == "answer" and record.get("answered_at"):
                    yield _purchase(entry.owner, fingerprint, record), entry.number


def _content(owner: str, fingerprint: str | None, record: Json) -> int:
    """It is the same for an answer under any id. Format 1 had no time, so there the id counts."""
    time, text = record.get("answered_at"), record.get("text")
    return hash(repr((time, fingerprint, text, record.get("parsed")) if time else (owner, text)))


def _purchase(owner: str, fingerprint: str | None, record: Json) -> int:
    """It is the same for an answer before and after a correction."""
    return hash(repr((owner, record.get("answered_at"), fingerprint)))


def _text(value: object) -> str:
    """SQLite takes only valid Unicode."""
    return str(value).encode(errors="replace").decode()


def _as_rendered_before(row: InputRow, inputs: Inputs) -> InputRow:
    """Formats 1 and 2 wrote the number 1.0 into a template as "1.0"."""
    floats = {name: str(v) for name, v in row.fields.items() if type(v) is float and v.is_integer()}
    if not (floats and inputs.template):
        return row
    try:
        return row._replace(prompt=inputs.template.render(row.fields | floats))
    except ValueError:  # the template names a field that is not kept, such as an attached file
        return row
