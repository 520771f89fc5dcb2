"""Taking into the journal what only an output has: an older one, or one that was copied alone.

A line is recorded under the fingerprint that it has. Formats 1 and 2 made those by other recipes,
so such an entry gets today's fingerprint when a row is found that it answers.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from .._base.reply import Json, Usage
from .files import Paths, read_line, stored_lines
from .inputs.checked import InputRow, Inputs
from .inputs.lines import encode
from .journal import Journal, Kind
from .records import ANSWER_FIELDS, FORMAT_VERSION, is_failure
from .settings import Settings, digest_of_terms, tokens_written
from .stopping import stoppable

# The fields that each older format lacks. In its lines, those names are the input's.
_ADDED_SINCE = {
    1: ("parsed", "served_model", "answered_at", "max_tokens", "provider_batch"),
    2: ("provider_batch",),
}
_NOT_IN_A_FAILURES_RECORD = ("format_version", "id", "line", "fingerprint")
# For how many answers of format 1 a run searches for the max_tokens that they were made with.
_SEARCHES = 3


class Converter:
    def __init__(
        self, journal: Journal, settings: Settings, checkpoint: Callable[[], None]
    ) -> None:
        self._journal, self._settings, self._checkpoint = journal, settings, checkpoint
        #: The answers that the journal had at the start, by whether they are for old formats.
        self._known: dict[bool, set[int]] = {}
        query = "SELECT coalesce(max(number), 0) FROM entries"
        self._last_known: int = journal.connection.execute(query).fetchone()[0]
        #: How many lines have been taken in.
        self.count = 0

    def take_in_side_files(self, paths: Paths) -> None:
        """Only a new journal needs them. But a stranger's file must never be overwritten."""
        is_new = self._journal.is_empty()
        for path, failure in [(paths.superseded, None)] * is_new + [(paths.failed, True)]:
            for line in stoppable(stored_lines(path), self._checkpoint):
                fields = read_line(path, line, failure=failure) if line.data else None
                if fields and is_new:
                    self.take_in(fields)

    def take_in(self, line: Json) -> None:
        """Record a line, unless the journal had its answer already."""
        version, owner = line["format_version"], _text(line["id"])
        fingerprint = line.get("fingerprint") and _text(line["fingerprint"])
        old_format = version if version < FORMAT_VERSION else None
        if is_failure(line):
            record = {"reason": line["error"], "transient": False, "finish_reason": None} | line
            record = {k: record[k] for k in (*line, *record) if k not in _NOT_IN_A_FAILURES_RECORD}
            is_held = fingerprint and self._would_recur(record)
            self._journal.add(
                "held" if is_held else "failure",
                fingerprint if is_held else None,
                *(owner, None, encode(record)),
                old_format=old_format,
            )
        else:
            absent = _ADDED_SINCE.get(version, ())
            record = {name: None if name in absent else line.get(name) for name in ANSWER_FIELDS}
            # A value corrected by hand is news, but a validator may make a new one in each run.
            parsed = None if self._settings.has_validator else record["parsed"]
            if (is_old := bool(old_format)) not in self._known:
                self._known[is_old] = set(stoppable(self._identities(is_old), self._checkpoint))
            if (
                _identity(owner, None if is_old else fingerprint, record, parsed)
                in self._known[is_old]
            ):
                return
            if version == 1 and isinstance(record["usage"], dict):
                record["usage"] = Usage().counts() | record["usage"]
            self._journal.add(
                "answer", fingerprint, owner, None, encode(record), old_format=old_format
            )
        self.count += 1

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
        for place in stoppable(places, self._checkpoint):
            row = inputs.rows[place]
            as_before, today = _as_rendered_before(row, inputs), settings.fingerprint(row)
            in_format_2 = settings.fingerprint(as_before, terms)
            for number in old.pop(in_format_2, ()):
                self._journal.change(number, fingerprint=today, old_format=None)
            for number in old.pop(settings.held_under(in_format_2), ()):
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

    def _identities(self, is_old: bool) -> Iterator[int]:
        kinds: list[Kind] = ["answer", "retired"]
        for kind in kinds:
            for entry in self._journal.entries(kind):
                if entry.number > self._last_known:
                    continue
                record = json.loads(entry.record)
                fingerprint = None if is_old else entry.fingerprint  # an old one has been replaced
                yield _identity(entry.owner, fingerprint, record, None)
                if record.get("parsed") is not None and not self._settings.has_validator:
                    yield _identity(entry.owner, fingerprint, record, record["parsed"])


def _identity(owner: str, fingerprint: str | None, record: Json, parsed: object) -> int:
    """An answer is known by its time, request and text, under any id. Format 1 had no time."""
    return hash(repr((record.get("answered_at") or owner, fingerprint, record.get("text"), parsed)))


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
