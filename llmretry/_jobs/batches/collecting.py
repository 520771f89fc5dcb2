"""Settles the rows of a batch that has ended: each is answered, fails, or is sent again."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace

from ..._base.errors import ConfigError, LLMError, ProviderError, TruncatedStream
from ..._base.reply import Reply, Usage
from ..._call.model import Model
from ..._protocols.requests.request import Request
from ..stopping import Stopped
from ..stored.journal import Entry
from ..work import Work
from .channel import Channel
from .rows import MOST_MISSES, next_try, request_after, result_of
from .submissions import Submission, Submissions
from .vendors.base import BatchState, RowResult

_ROWS_IN_A_COMMIT = 1000
_BYTES_IN_A_COMMIT = 4 << 20


class Collector:
    def __init__(
        self,
        work: Work,
        submissions: Submissions,
        queue: deque[int],
        must_stop: Callable[[], bool],
    ) -> None:
        self._work, self._submissions = work, submissions
        self._queue, self._must_stop = queue, must_stop
        #: How the latest row that failed for good did so.
        self.last_error: LLMError | None = None

    def collect(
        self,
        batch: Submission,
        state: BatchState,
        channel: Channel,
        results: Iterable[RowResult | None],
    ) -> None:
        """Raises an LLMError if the results lack rows that may have been paid for.

        Those stay pending. What has been settled is kept, so this can be done again at any time.
        """
        model, redactor = _as_it_was(batch, channel.model), None
        pending = self._submissions.pending_in(batch)
        did_not_run, answered, is_garbled = set(), set(), False
        try:
            for count, row in enumerate(results, 1):
                number = row and _entry_number(batch, row)
                is_garbled |= row is None
                if row is None or number is None:
                    continue
                if isinstance(row.outcome, dict):
                    answered.add(number)
                if row.outcome is None:
                    did_not_run.add(number)
                elif number in pending:
                    redactor = redactor or channel.redactor()
                    self._settle(batch, self._entry(number), row, model, redactor.scrub)
                    pending.remove(number)
                if not pending:  # so Azure's needless file of errors is not fetched
                    break
                if count % _ROWS_IN_A_COMMIT == 0 or len(self._work.unshown) > _BYTES_IN_A_COMMIT:
                    self._keep(batch)
                    if self._must_stop():
                        raise Stopped
        finally:
            self._keep(batch)
        # Where the provider gives no counts, any row of a completed batch may have succeeded.
        is_uncounted = state.is_completed and not (state.succeeded or state.failed)
        is_short = is_garbled or is_uncounted or (state.results and len(answered) < state.succeeded)
        if is_short and (missing := len(pending - did_not_run)):
            raise TruncatedStream(f"Its results lack {missing} rows that may have been paid for.")
        self._blame(batch, state, pending, model, channel.redactor().scrub)
        self.release(batch, is_miss=not (answered or batch.is_cancelled))

    def release(self, batch: Submission, *, is_miss: bool) -> None:
        """Put back the rows that are still pending, and mark the batch as collected.

        `is_miss` counts against the rows, so that batches which never run do not go on for ever.
        """
        work, submissions, again = self._work, self._submissions, []
        for entry in map(self._entry, sorted(submissions.pending_in(batch))):
            place, key = work.place_of(entry), (entry.fingerprint or "", entry.owner)
            if is_miss and place is not None:
                past = submissions.past_of(key)
                if past.misses + 1 >= MOST_MISSES:
                    words = f"{MOST_MISSES} batches did not run it. Try later, or send it live."
                    self.last_error = ProviderError(words, transient=True, model=batch.model)
                    work.settle(entry, self.last_error)
                    continue
                submissions.keep_past(key, replace(past, misses=past.misses + 1))
            work.settle(entry, None)
            again += [] if place is None else [place]
        self._queue.extendleft(reversed(again))
        batch.step = "collected"
        self._keep(batch, sync=True)

    def _blame(
        self,
        batch: Submission,
        state: BatchState,
        pending: set[int],
        model: Model,
        scrub: Callable[[LLMError], None],
    ) -> None:
        """If the batch failed, give its errors to the rows that they name, or else to every row."""
        named = {batch.first_entry + row: error for row, error in state.errors if row is not None}
        errors = named or dict.fromkeys(pending if state.errors else ())
        for number in sorted(pending & errors.keys()):
            row = RowResult("", errors[number] or state.errors[0][1])
            self._settle(batch, self._entry(number), row, model, scrub)

    def _settle(
        self,
        batch: Submission,
        entry: Entry,
        row: RowResult,
        model: Model,
        scrub: Callable[[LLMError], None],
    ) -> None:
        work, key = self._work, (entry.fingerprint or "", entry.owner)
        place, past = work.place_of(entry), self._submissions.past_of(key)
        request = request_after(past, self._request_of(place), model)
        result = result_of(model, request, row, Usage(batch.input_tokens // batch.rows))
        again = None
        if isinstance(result, LLMError):
            scrub(result)
            again = None if place is None else next_try(past, result, request, model)
        used = result.attempts[0].estimate or result.attempts[0].usage
        batch.tokens += (used.input_tokens or 0) + (used.output_tokens or 0)
        batch.cost += result.attempts[0].cost or 0
        if again and place is not None:
            work.bill.count(None, result)
            work.settle(entry, None)
            self._submissions.keep_past(key, again)
            self._queue.append(place)
        else:
            work.settle(entry, result, batch.id, earlier=Usage(**past.usage))
            self.last_error = self.last_error if isinstance(result, Reply) else result

    def _request_of(self, place: int | None) -> Request:
        """An answer that no row waits for is checked for wholeness now, and for its type later."""
        if place is None:
            return Request("", {})
        work, row = self._work, self._work.rows[place]
        try:
            return work.settings.request_of(row)
        except ConfigError:  # its file has gone since the run began
            return work.settings.request_of(row._replace(attachment=None))

    def _entry(self, number: int) -> Entry:
        entry = self._work.journal.entry(number)
        assert entry is not None
        return entry

    def _keep(self, batch: Submission, *, sync: bool = False) -> None:
        self._submissions.save(batch)
        self._work.keep_settled(sync=sync)


def _entry_number(batch: Submission, row: RowResult) -> int | None:
    """None for a row that is not of this batch."""
    name, _, position = row.id.rpartition("-")
    is_ours = name == batch.name and position.isascii() and position.isdigit()
    if is_ours and (index := int(position[:9])) < batch.rows:
        return batch.first_entry + index
    return None


def _as_it_was(batch: Submission, model: Model) -> Model:
    """`model`, under the name and protocol that the batch was sent with."""
    if (model.endpoint.model, model.endpoint.protocol_name) == (batch.model, batch.protocol):
        return model
    endpoint = replace(model.endpoint, model=batch.model, protocol_name=batch.protocol)
    prices = model.given_prices if model.endpoint.model == batch.model else None
    return replace(model, endpoint=endpoint, given_prices=prices, given_name=None)
