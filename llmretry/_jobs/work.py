"""The rows that a run has to send, and where their results go.

This is all that a way of sending needs. It takes rows from `to_send`, books each on the `bill`, and
either gives its result to `record`, or marks it with `submit` and later gives it to `settle`.
"""

import json
from array import array
from collections.abc import Callable, Collection, Set
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice

from .._base.errors import Cancelled, ConfigError, LLMError
from .._base.reply import Json, Reply, Usage
from .bill import Bill
from .inputs.checked import Inputs
from .inputs.lines import encode
from .settings import Settings
from .stopping import Stopped
from .stored.convert import Converter
from .stored.files import Paths
from .stored.join import STANDINGS, Join, Standing
from .stored.journal import Entry, Journal, Kind
from .stored.records import answer_line, answer_record, failure_record, parsed_as_json, would_recur
from .stored.views import Views

Result = Reply | LLMError


class Work:
    def __init__(
        self,
        paths: Paths,
        inputs: Inputs,
        settings: Settings,
        description: Json,
        journal: Journal,
        bill: Bill,
        checkpoint: Callable[[], None],
    ) -> None:
        """Joins the input to the journal, after taking in whatever only the output has."""
        self.rows, self.settings, self.journal = inputs.rows, settings, journal
        self.bill, self.report = bill, bill.report
        self._paths, self._inputs, self._checkpoint = paths, inputs, checkpoint
        self.settings_number = journal.number_of(description)
        self._views = Views(paths, inputs, journal, checkpoint)
        self.join = self._read_and_join()
        #: The places of the rows to send, in order. `plan` fills it.
        self.to_send = array("i")
        #: Whether a stop came before the output could be brought up to date.
        self.is_output_behind = False
        #: The lines of the answers that `settle` has been given since `keep_settled`.
        self.unshown = bytearray()

    def plan(
        self, *, limit: int | None, retry_failed: bool, redo: Collection[str], tried: Set[int]
    ) -> None:
        """Fill `to_send`. Rows that failed go last, so that they cannot stop every run.

        Sending through a Batch API can take several runs. `tried` has the entries that the earlier
        ones made, whose rows count toward `limit` and are not sent again.
        """
        join, report = self.join, self.report
        for key in redo:
            self._retire(key, tried)
        failed = join.oldest_first(Standing.FAILED)
        failed.sort(key=lambda place: not self.journal.record(join.entries[place])["transient"])
        held = join.oldest_first(Standing.HELD)
        untried = join.places(Standing.OPEN)
        again = [*failed, *(held if retry_failed else ())]
        for place in (place for place in again if join.entries[place] in tried):
            failure = self.journal.record(join.entries[place])
            report.failures[failure["reason"]] += 1
            is_held = join.standings[place] == Standing.HELD
            report.permanent_failures += is_held or not failure["transient"]
        again = [place for place in again if join.entries[place] not in tried]
        self.to_send.extend(islice(chain(untried, again), limit and max(limit - len(tried), 0)))
        if retry_failed:
            join.cut_short.difference_update(held)
        else:
            report.failures.update(
                str(self.journal.record(join.entries[p])["reason"]) for p in held
            )
            report.held = len(held)
            report.permanent_failures += len(held)
        report.total, report.to_send = len(self.rows), len(self.to_send)
        report.skipped = join.standings.count(Standing.ANSWERED)
        report.pending = join.standings.count(Standing.PENDING)
        report.cut_short = len(join.cut_short.difference(failed))
        report.blank = [self.rows[place].number for place in self._inputs.blank]

    def record(self, place: int, result: Result, *, may_hold: bool = True) -> None:
        """Keep the result of a live call, and show it."""
        self.bill.count(place, result)
        if isinstance(result, Cancelled):
            return
        row = self.rows[place]
        kind, fingerprint, record = self._entry_for(result, self._terms_of(place), None, may_hold)
        number = self.journal.add(kind, fingerprint, str(row.id), self.settings_number, record)
        self._give(place, kind, number)
        self.journal.commit()
        self._count(result, kind)
        if kind != "answer":
            self._views.add_failure(self.join, place)
        else:
            self._show(answer_line(row, fingerprint, record))

    def submit(self, place: int, batch: str) -> int:
        """Mark a row as pending in a batch, and return its entry's number. The caller commits.

        No run sends the row until `settle` is called with that number.
        """
        terms, owner = self._terms_of(place), str(self.rows[place].id)
        number = self.journal.add(
            "pending",
            terms["fingerprint"],
            owner,
            self.settings_number,
            encode(terms),
            batch=batch,
        )
        self._give(place, "pending", number)
        self.report.pending += 1
        return number

    def place_of(self, pending: Entry) -> int | None:
        """The row that waits for this entry. None does if it or a setting has changed."""
        place = self._inputs.places.get(pending.owner)
        return place if place is not None and self.join.entries[place] == pending.number else None

    def settle(
        self,
        pending: Entry,
        result: Result | None,
        batch_id: str | None = None,
        earlier: Usage | None = None,
    ) -> None:
        """Keep a pending row's result, or with None, free the row to be sent again.

        A reply needs no ``parsed`` if no row waits for it, as it is validated when one takes it.
        `earlier` is what other batches used for the row, which the bill has counted already.
        """
        place, kind = self.place_of(pending), None
        if result is None:
            self.journal.remove(pending.number)
        else:
            self.bill.count(None, result)
            if earlier and earlier != Usage():
                result.attempts += (replace(result.attempts[0], usage=earlier),)
            terms = json.loads(pending.record)
            kind, fingerprint, record = self._entry_for(result, terms, batch_id, may_hold=True)
            self.journal.change(pending.number, kind=kind, fingerprint=fingerprint, record=record)
        if place is None:
            return
        self.report.pending -= 1
        if result is None or kind is None:
            self.join.standings[place], self.join.entries[place] = Standing.OPEN, 0
            return
        self._give(place, kind, pending.number)
        self._count(result, kind)
        if kind == "answer":
            self.unshown += answer_line(self.rows[place], fingerprint, record)

    def keep_settled(self, *, sync: bool) -> None:
        """Commit what `settle` has been given, and show the answers."""
        lines, self.unshown = bytes(self.unshown), bytearray()
        self.journal.commit(sync=sync)
        if lines:
            self._show(lines)

    def show_answers(self) -> None:
        """Bring the output up to date, unless these settings have never produced an answer."""
        views = self._views
        try:
            if views.was_changed():  # keep what it has gained or had corrected
                Converter(self.journal, self.settings, self._checkpoint).read_output(views.read)
            if self.join.settings_work and not views.is_current:
                self.journal.commit(sync=True)  # a line that is dropped now exists only there
                views.write_output(self.join)
        except Stopped:
            self.is_output_behind = True

    def show_failures(self) -> None:
        with suppress(Stopped):  # then the next run does it
            self._views.write_failures(self.join)

    def _show(self, lines: bytes) -> None:
        if self._views.is_current and not self._views.was_changed():
            self._views.add_answer(lines)
        elif not self.is_output_behind:
            self.show_answers()

    def _read_and_join(self) -> Join:
        inputs, settings, checkpoint = self._inputs, self.settings, self._checkpoint
        converter = Converter(self.journal, settings, checkpoint)
        converter.take_in_side_files(self._paths)
        converter.read_output(self._views.read)
        if converter.has_added_old:
            converter.update_fingerprints(inputs, range(len(self.rows)))
        joined = partial(Join, inputs, settings, self.settings_number, self.journal, checkpoint)
        join = joined()
        # An old output may have been taken in by a run with other settings than its own.
        if not converter.has_added_old and converter.update_fingerprints(inputs, join.unanswered()):
            join = joined()
        self._views.compare(join)
        if not self._views.is_current:
            answers = map(join.entries.__getitem__, join.places(Standing.ANSWERED))
            self.report.restored = sum(not converter.is_shown[number] for number in answers)
        return join

    def _retire(self, key: str, tried: Set[int]) -> None:
        join, place = self.join, self._inputs.places.get(key)
        if place is None:
            raise ConfigError(f"redo names the id {key!r}, which the input does not have.")
        is_paid_for = join.standings[place] in (Standing.ANSWERED, Standing.HELD)
        if is_paid_for and join.entries[place] not in tried:
            self.journal.change(join.entries[place], kind="retired")
            join.standings[place], join.entries[place], join.lines[place] = Standing.OPEN, 0, 0
            join.cut_short.discard(place)
            self._views.is_current = False
        join.outdated[place] = 0

    def _terms_of(self, place: int) -> Json:
        """What is needed to record a row's result, even in a run with other settings."""
        settings = self.settings
        fingerprint = settings.fingerprint(self.rows[place])
        return {
            "fingerprint": fingerprint,
            "held_under": settings.held_under(fingerprint),
            "models": settings.primary_names,
            "max_tokens": settings.request.max_tokens,
        }

    def _entry_for(
        self, result: Result, terms: Json, batch_id: str | None, may_hold: bool
    ) -> tuple[Kind, str, str]:
        if isinstance(result, Reply):
            parsed = parsed_as_json(result, self.settings.request.output)
            record = answer_record(result, parsed, terms["max_tokens"], batch_id)
            return "answer", terms["fingerprint"], encode(record)
        # What a fallback could not do says nothing about the primary.
        if may_hold and would_recur(result) and result.model in terms["models"]:
            return "held", terms["held_under"], encode(failure_record(result))
        return "failure", terms["fingerprint"], encode(failure_record(result))

    def _give(self, place: int, kind: Kind, number: int) -> None:
        """Give a row a new entry, in place of the failure that it may have had."""
        join = self.join
        if join.standings[place] == Standing.FAILED:
            self.journal.remove(join.entries[place])
        elif join.standings[place] == Standing.HELD:
            self.journal.change(join.entries[place], kind="retired")
        join.standings[place], join.entries[place] = STANDINGS[kind], number
        join.settings_work |= kind == "answer"

    def _count(self, result: Result, kind: Kind) -> None:
        report = self.report
        reply = result if isinstance(result, Reply) else result.partial
        report.cut_short += reply is not None and reply.finish_reason == "length"
        if isinstance(result, Reply):
            report.answered += 1
        else:
            report.failures[result.reason] += 1
            report.permanent_failures += kind == "held" or not result.transient
