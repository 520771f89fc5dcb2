"""A run through a Batch API. Each pass collects what has ended, and submits what is missing."""

import os
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from copy import copy
from pathlib import Path
from tempfile import TemporaryFile

from ..._base import clock
from ..._base.errors import BadRequest, LLMError, ProviderError, RateLimited
from ..._call.model import Model
from ..report import Stop
from ..stopping import Stopped
from ..work import Work
from . import room
from .allowance import Allowance
from .collecting import Collector
from .courier import Courier, NeverArrived, listed_by
from .options import BatchOptions, due_at
from .packing import Packer
from .submissions import Submission, Submissions
from .vendors.base import BatchState, FileBody

_LONGEST_PAUSE = 60.0  # Azure asks for no more than a poll a minute
# A run that waits outlasts a short outage: it gives up after so many passes in a row have failed.
_MOST_SETBACKS = 5
# No provider keeps results for this many seconds.
_LONGEST_KEPT = 45 * 24 * 3600
# Failed passes are counted for each batch by its name, and for these two kinds of failure.
_SUBMITTING, _ROOM = "submitting", "room"


class BatchSender:
    def __init__(
        self,
        work: Work,
        submissions: Submissions,
        models: Sequence[Model],
        options: BatchOptions,
        folder: Path,
        must_stop: Callable[[], bool],
    ) -> None:
        self._work, self._submissions, self._options = work, submissions, options
        self._folder, self._must_stop = folder, must_stop
        self._policy = models[0].policy
        #: The places of the rows that are still to be sent.
        self.queue = deque(work.to_send)
        self._courier = Courier(models, work.journal, submissions, folder, must_stop)
        self._packer = Packer(work, submissions, self.queue, must_stop)
        self.collector = Collector(work, submissions, self.queue, must_stop)
        self._began = min((batch.began for batch in submissions.of_round()), default=time.time())
        self._setbacks: Counter[str] = Counter()
        self._states: dict[str, BatchState] = {}
        self._told: set[str] = set()
        self._shown = ""
        #: The batches that this run has stopped asking about, and why.
        self._stuck: dict[str, LLMError] = {}
        #: The budget that keeps the queue from being sent, if one does.
        self.spent: Stop | None = None
        #: The error that the run will raise, after it has stored what it could collect.
        self.fatal: LLMError | None = None

    @property
    def is_due(self) -> bool:
        """Whether it is time to cancel, and to send the rest live."""
        finish_by, now = self._options.finish_by, time.time()
        return finish_by is not None and now >= due_at(finish_by, self._began, now)

    def run(self) -> None:
        """Returns when nothing is left to wait for, or when the run must stop."""
        since = clock.now()
        try:
            while True:
                is_ending = self._options.cancel or self.is_due
                before = self._submissions.open()
                for batch in self._submissions.open():
                    self._follow(batch, cancel=is_ending)
                self._clean_up()
                if not is_ending:
                    self._submit_what_fits()
                self._show_progress()
                if not (self._options.wait and self._has_more_to_do(is_ending=is_ending)):
                    break
                if self._submissions.open() != before:
                    since = clock.now()
                self._pause(clock.now() - since, until_due=not is_ending)
            self._clean_up()
        except Stopped:
            pass
        self._tell_of_stuck_batches()

    def end_round_if_over(self) -> None:
        """A new round has a new budget, so an error that holds rows up does not end this one."""
        batches = self._submissions.open()
        is_pending = any(b.name not in self._stuck or self._is_awaited(b) for b in batches)
        if not (is_pending or (self.queue and self.fatal and self.fatal.transient)):
            self._submissions.end_round()

    def _is_awaited(self, batch: Submission) -> bool:
        """Whether a row of today's input waits for an answer from this batch."""
        entries = map(self._work.journal.entry, self._submissions.pending_in(batch))
        return any(entry and self._work.place_of(entry) is not None for entry in entries)

    def _has_more_to_do(self, *, is_ending: bool) -> bool:
        batches = [batch for batch in self._submissions.open() if batch.name not in self._stuck]
        if is_ending:
            # Where only results can settle a doubt, we do not wait: the batch may be someone
            # else's, so we cannot cancel it, and it can run for a day.
            return any(batch.id or batch.not_after is None for batch in batches)
        return bool(batches or (self.queue and not (self.spent or self.fatal)))

    def _pause(self, waited: float, *, until_due: bool = False) -> None:
        """Sleep for half the time `waited` so far, so that polls grow rarer."""
        seconds = max(min(waited / 2, _LONGEST_PAUSE), self._policy.backoff_initial, 0.001)
        end = clock.now() + seconds
        while (left := end - clock.now()) > 0 and not (until_due and self.is_due):
            if self._must_stop():
                raise Stopped
            time.sleep(min(left, 0.05))

    # Batches that are at the provider.

    def _follow(self, batch: Submission, *, cancel: bool) -> None:
        if batch.name in self._stuck:
            return
        try:
            self._look_at(batch, cancel=cancel)
        except NeverArrived:
            self.collector.release(batch, is_miss=True)
        except LLMError as error:
            if time.time() > batch.began + _LONGEST_KEPT:
                self._give_up(batch, "no provider keeps results so long")
            elif not self._may_try_again(batch.name, error):
                if self._options.cancel and self._options.redo:
                    self._give_up(batch, "it could not be collected")
                else:
                    self._stuck[batch.name] = error
        else:
            del self._setbacks[batch.name]

    def _look_at(self, batch: Submission, *, cancel: bool) -> None:
        courier, submissions = self._courier, self._submissions
        channel, state = courier.look(batch)
        if state and cancel and not (state.has_ended or batch.is_cancelled):
            courier.cancel(batch, channel)
            channel, state = courier.look(batch)
        if state is None:
            if batch.id is None and self._options.cancel and self._options.redo:
                self._give_up(batch, "it was not found")
            elif batch.id is None:
                self._tell_of_doubt(batch)
            return
        self._states[batch.name] = state
        if not state.has_ended:
            return
        courier.note_leftovers(batch, channel, state)
        if not state.succeeded and any(room.is_lack_of_room(error) for _, error in state.errors):
            self._refused(batch, state.errors[0][1])
            return
        self.collector.collect(batch, state, channel, courier.results(channel, state))
        if state.succeeded:
            submissions.room = room.after_success(submissions.room, batch.size)
            del self._setbacks[_ROOM]
        self._work.show_failures()

    def _give_up(self, batch: Submission, why: str) -> None:
        self._tell(f"Gave up the batch {batch.label}, as {why}. Its rows may be bought again.")
        batch.file, batch.leftovers, batch.may_have_twin = None, [], False
        self.collector.release(batch, is_miss=False)

    def _clean_up(self) -> None:
        for batch in self._submissions.all:
            if batch.step in ("uploading", "collected") and batch.name not in self._stuck:
                try:
                    self._courier.clean_up(batch)
                except LLMError as error:  # the next run tries again
                    self._stuck[batch.name] = error

    # Rows that are still to be sent.

    def _submit_what_fits(self) -> None:
        try:
            while self.queue and not self.fatal and not self.is_due and self._submit_one():
                del self._setbacks[_SUBMITTING]
        except LLMError as error:
            if not self._may_try_again(_SUBMITTING, error):
                self.fatal = error
            if isinstance(error, ProviderError) and error.status in (404, 405, 501):
                error.args = (f"{error.args[0]} The server may have no Batch API.",)

    def _submit_one(self) -> bool:
        """Returns whether another batch may follow in this pass."""
        work, submissions, options = self._work, self._submissions, self._options
        api, model = self._courier.channel.api, work.settings.terms["model"]
        ours = (b for b in submissions.open() if b.model == model and b.name not in self._stuck)
        ahead = sum(batch.size for batch in ours)
        if (size := room.next_size(submissions.room, ahead, api.terms.most_bytes)) is None:
            return False
        name = f"llmretry-{os.urandom(10).hex()}"
        allowance = Allowance(work, submissions.of_round(), options.token_budget, options.max_cost)
        with TemporaryFile(dir=self._folder) as file:
            places, rows, self.spent = self._packer.pack(
                api, name, file, allowance, size, is_alone=not ahead
            )
            if not places:
                return False
            batch = self._courier.new(name, len(places), rows.size, ahead)
            batch.redo_with = work.settings_number if options.redo else None
            batch.input_tokens = allowance.input_tokens
            batch.expected_tokens, batch.expected_cost = allowance.tokens, allowance.cost
            try:
                self._courier.prepare(batch, rows, self._pause)
            except BaseException as error:
                self.queue.extendleft(reversed(places))
                if isinstance(error, ProviderError) and error.status == 413:
                    return self._refused(batch, error)
                raise
            numbers = [work.submit(place, name) for place in places]
            batch.first_entry = numbers[0]
            assert numbers[-1] == numbers[0] + len(places) - 1
            return self._create(batch, rows)

    def _create(self, batch: Submission, rows: FileBody) -> bool:
        try:
            self._courier.create(batch, rows)
        except (LLMError, Stopped) as error:
            if batch.is_open and isinstance(error, LLMError):
                self._follow(batch, cancel=False)
                if batch.id is None:
                    self._tell(f"The request that creates a batch failed: {error}")
                return batch.id is not None
            if not batch.is_open:
                if isinstance(error, LLMError) and room.is_lack_of_room(error):
                    return self._refused(batch, error)
                self.collector.release(batch, is_miss=False)
            raise
        return True

    def _refused(self, batch: Submission, error: LLMError) -> bool:
        """Go on in smaller batches. Returns whether there is any point in trying one at once."""
        submissions = self._submissions
        submissions.room = room.after_refusal(submissions.room, batch.ahead, batch.size)
        self.collector.release(batch, is_miss=False)
        if batch.ahead or batch.rows > 1:
            return True
        if isinstance(error, ProviderError) and error.status == 413 and self.queue:
            self._work.record(self.queue.popleft(), BadRequest(error.args[0], status=413))
            submissions.room = None  # it was the row that was too large
            return True
        words = f"The provider's queue has no room even for one row. {error.args[0]}"
        if not self._may_try_again(_ROOM, full := RateLimited(words, model=batch.model)):
            self.fatal, submissions.room = full, None  # the next run measures the room afresh
        return False

    def _may_try_again(self, what: str, error: LLMError) -> bool:
        self._setbacks[what] += 1
        return self._options.wait and error.transient and self._setbacks[what] < _MOST_SETBACKS

    # What the user is told.

    def _tell(self, news: str) -> None:
        if news not in self._told:
            self._told.add(news)
            self._options.tell(news)

    def _tell_of_doubt(self, batch: Submission) -> None:
        if batch.not_after is None:
            when = time.strftime("%H:%M:%S", time.localtime(listed_by(batch)))
            until = f"and are sent again only if its list of batches still lacks it at {when}"
        else:
            until = "until a batch of that size has ended, and its results show whose it is"
        self._tell(
            f"It is in doubt whether the provider got a batch of {batch.rows} rows. "
            f"They stay pending, {until}."
        )

    def _tell_of_stuck_batches(self) -> None:
        for batch in self._submissions.all:
            if (error := self._stuck.get(batch.name)) is None:
                continue
            if not batch.is_open:
                self._tell(f"The files of the batch {batch.label} are not deleted yet. {error}")
                continue
            error = copy(error)
            error.args = (
                f"The batch {batch.label} could not be collected, so its rows stay pending. "
                f"{error.args[0]} If it is lost for good, --cancel --redo (cancel_batches=True, "
                "redo=True) gives it up.",
            )
            if self.fatal is None and (self._is_awaited(batch) or self._options.cancel):
                self.fatal = error
            else:
                self._tell(str(error))

    def _show_progress(self) -> None:
        batches, report = self._submissions.open(), self._work.report
        states = [self._states[b.name] for b in batches if b.name in self._states]
        ran = sum(state.succeeded + state.failed for state in states)
        line = (
            f"Answered {report.skipped + report.answered} of {report.total}. {report.pending} are "
            f"pending in {len(batches)} batch{'' if len(batches) == 1 else 'es'}"
            f"{f', where {ran} have run' if ran else ''}"
            f"{f', and {len(self.queue)} wait to be sent' if self.queue else ''}."
        )
        if self._options.progress and self._options.wait and batches and line != self._shown:
            self._shown = line
            print(time.strftime("%H:%M"), line, file=sys.stderr, flush=True)
