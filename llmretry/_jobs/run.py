"""One run of a batch: check the input, see what is stored already, and ask for the rest."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from .._base import clock
from .._base.errors import Cancelled, ConfigError, LLMError
from .._base.policy import is_finite
from .._base.reply import Reply
from .._call.model import Model
from .._call.runner import OnEvent
from .._map.bar import total_tokens
from .._map.pool import CallPool
from .._protocols.requests.body import Body
from .._protocols.values import has_surrogate
from .ctrl_c import delaying_ctrl_c
from .failures import Failures
from .files import Files, scratch_file
from .inputs.checked import Inputs, Job
from .inputs.lines import encode
from .inputs.sources import Rows, open_source
from .inputs.template import Template
from .output import Output
from .report import BatchReport, Stop, summary
from .review import Review
from .rows import answer_row, failure_row, is_useless_answer, parsed_as_json
from .settings import Settings, option_in
from .stopping import Stopped


@dataclass(frozen=True, slots=True, kw_only=True)
class RunOptions:
    """The arguments of `run_batch` that are not those of a request."""

    source: str | os.PathLike[str] | Rows
    output: str | os.PathLike[str]
    template: str | os.PathLike[str] | None
    concurrency: int
    limit: int | None
    token_budget: int | None
    max_time: float | None
    retry_failed: bool
    progress: bool

    def __post_init__(self) -> None:
        if self.max_time is not None and not (is_finite(self.max_time) and self.max_time > 0):
            raise ConfigError(
                f"max_time must be a number of seconds above 0, not {self.max_time!r}."
            )
        for name, value in ("limit", self.limit), ("token_budget", self.token_budget):
            if value is not None and not (type(value) is int and value >= 0):
                raise ConfigError(f"{name} must be a whole number, 0 or more, not {value!r}.")


class Batch:
    def __init__(
        self,
        models: Sequence[Model],
        on_event: OnEvent | None,
        options: RunOptions,
        request: Mapping[str, Any],
    ) -> None:
        stop_at = clock.now() + (options.max_time or float("inf"))
        self._options = options
        self._pool = CallPool(
            models,
            on_event,
            options.concurrency,
            request,
            stop_at=stop_at,
            check=lambda reply: parsed_as_json(reply, self._settings),
        )
        self._settings = Settings(models, request)
        self._template = None if options.template is None else Template(options.template)
        self._path = Path(options.output).resolve()
        self._may_tidy = True
        self._tidy_was_stopped = False
        self.report = BatchReport()
        #: Whether the input and the stored answers were read to the end.
        self.is_planned = False

    @property
    def last_error(self) -> LLMError | None:
        """How the latest of this run's failed calls failed."""
        return self._pool.breaker.last_error

    @property
    def warnings(self) -> list[str]:
        return self._pool.warnings

    def run(self) -> BatchReport:
        with self._reporting(), ExitStack() as stack:
            self._open(stack)
            stack.enter_context(self._files.locked())
            self._output = stack.enter_context(Output(self._files))
            if self._path.exists():
                self._output.open()
            if self._plan():
                with delaying_ctrl_c(self._pool.cancel):
                    self._answer()
        return self.report

    def preview(self) -> tuple[int, Body | None]:
        """How many lines a run would send, and the first request. It changes no file.

        The report then has what the run would set aside and bring back.
        """
        with ExitStack() as stack:
            self._open(stack)
            if not self._plan():
                return 0, None
            first = next(self._places_to_send(), None)
            body = None if first is None else self._settings.body(self._inputs[first])
            self._count_moves()
            return self._count_to_send(), body

    def _open(self, stack: ExitStack) -> None:
        self._source = stack.enter_context(closing(open_source(self._options.source)))
        self._files = Files(self._path, self._source.path)
        stack.enter_context(self._pool)
        spool = stack.enter_context(scratch_file(self._path.parent))
        self._inputs = Inputs(self._source, self._template, spool)

    def _checkpoint(self) -> None:
        if self._pool.must_stop():
            raise Stopped

    def _plan(self) -> bool:
        """Find the lines to send, and check them. Returns False if the run was stopped first."""
        report = self.report
        try:
            self._inputs.read(self._checkpoint)
            self._review = Review(self._files, self._inputs, self._settings, self._checkpoint)
            self._done = self._review.done
            self._failures = self._read_failures()
            for place in self._places_to_send(past_the_limit=True):
                self._checkpoint()
                self._check(self._inputs[place])
        except Stopped:
            report.total, report.stopped_by = max(len(self._inputs), 1), self._why_stopped()
            return False
        report.total, report.skipped = len(self._inputs), sum(self._done)
        report.cut_short = self._review.cut_short
        report.blank = [self._inputs[p].number for p in self._inputs.blank if not self._done[p]]
        if not self._options.retry_failed:
            report.failures.update(failure.reason for failure in self._failures.held.values())
            report.held = report.permanent_failures = report.failed
            report.cut_short += sum(failure.is_cut for failure in self._failures.held.values())
        self.is_planned = True
        return True

    def _read_failures(self) -> Failures:
        return Failures(self._files, self._inputs, self._settings, self._done, self._checkpoint)

    def _check(self, job: Job) -> None:
        if not self._template and (name := option_in(job)):
            raise self._inputs.refusal(
                job.number,
                f" has its own {name!r}, but every line is sent with the run's settings. "
                "Remove it and set it for the run, with one job for each value. "
                "If it is only data, rename it.",
            )
        try:
            # Building a request is slow, and little can be wrong with plain text.
            if not (
                _is_plain_text(job.prompt) and (job.system is None or _is_plain_text(job.system))
            ):
                self._settings.body(job)
        except ConfigError as error:
            raise self._inputs.refusal(job.number, f": {error}") from None

    def _places_to_send(self, *, past_the_limit: bool = False) -> Iterator[int]:
        """Lines that failed go last, oldest first, so that they cannot stop every run."""
        held, failed = self._failures.held, self._failures.to_resend
        places = chain(
            (p for p, done in enumerate(self._done) if not (done or p in held or p in failed)),
            (place for place, failure in failed.items() if failure.transient),
            (place for place, failure in failed.items() if not failure.transient),
            held if self._options.retry_failed else (),
        )
        return places if past_the_limit else islice(places, self._options.limit)

    def _count_to_send(self) -> int:
        limit = self._options.limit
        return self.report.remaining if limit is None else min(self.report.remaining, limit)

    def _answer(self) -> None:
        pool, output, report = self._pool, self._output, self.report
        if not self._path.exists():
            output.open()  # an output that cannot be written is found before anything is paid for
        # Nothing is moved until an answer, new or stored, shows that the settings are no slip.
        if self._review.restored:
            self._tidy_output()
        pool.breaker.has_answer = report.skipped > 0
        if self._options.progress and self._count_to_send():
            pool.show_progress(self._count_to_send())
        try:
            report.stopped_by = self._send()
            if report.skipped and not (report.remaining or pool.fatal):
                self._bring_up_to_date()
        finally:
            try:
                self._record_the_rest()
            finally:
                change = output.rescue()
        with suppress(Stopped):  # then the next run does it
            self._read_failures().tidy()
        if error := change or pool.fatal or next(iter(pool.crashes.values()), None):
            raise error
        if self._source.was_overwritten():
            raise ConfigError(
                f"{self._source.name} changed during the run. Run again.", transient=True
            )
        if report.remaining and self._cannot_count_tokens():
            raise ConfigError("The server reports no token counts, so use limit, not token_budget.")

    def _send(self) -> Stop:
        """A call starts only when every answer so far is written, which bounds a crash's cost."""
        pool, budget = self._pool, self._options.token_budget
        places = self._places_to_send()
        why: Stop = "limit"
        while not (pool.must_stop() or pool.crashes) and self._output.is_intact():
            if budget is not None and (
                total_tokens(pool.usage) >= budget or self._cannot_count_tokens()
            ):
                places, why = iter(()), "token_budget"
            if pool.has_room() and (place := next(places, None)) is not None:
                job = self._inputs[place]
                has_failed = place in self._failures.to_resend or place in self._failures.held
                pool.breaker.expects_bad_prompts = has_failed and pool.breaker.has_answer
                pool.start(place, job.prompt, system=self._settings.system_of(job))
            elif not pool.running:
                return why
            elif (place := pool.wait()) is not None:
                self._record(place)
        return self._why_stopped()

    def _why_stopped(self) -> Stop:
        return "cancel" if self._pool.cancelled else "max_time"

    def _cannot_count_tokens(self) -> bool:
        has_budget = self._options.token_budget is not None
        return has_budget and self.report.answered > 0 and not total_tokens(self._pool.usage)

    def _record_the_rest(self) -> None:
        """End the calls in flight and keep what has come. Answers go first, as writes can fail."""
        try:
            self._pool.stop()
        finally:
            results = self._pool.results.copy()
            for place in sorted(results, key=lambda place: isinstance(results[place], LLMError)):
                self._record(place)

    def _record(self, place: int) -> None:
        result, job, report = self._pool.results.pop(place), self._inputs[place], self.report
        if isinstance(result, Reply):
            try:
                self._tidy_output()
            finally:
                self._output.add(encode(answer_row(job, result, self._settings)))
            self._done[place] = True
            report.answered += 1
            report.cut_short += result.finish_reason == "length"
        elif not isinstance(result, Cancelled):
            # A validator that has crashed says nothing about the answer.
            hold = is_useless_answer(result) and place not in self._pool.crashes
            row = failure_row(job, result, self._settings, hold=hold)
            self._files.failed.add([encode(row)], sync=False)
            report.failures[result.reason] += 1
            report.cut_short += row["finish_reason"] == "length"
            report.permanent_failures += hold or not result.transient

    def _bring_up_to_date(self) -> None:
        """The input may have changed though no new answer came. An old format alone is left."""
        if self._review.is_worth_applying:
            self._tidy_output()
        elif not self._review.is_out_of_date():
            self._files.output.mend()
            self._output.open()

    def _tidy_output(self) -> None:
        """Move the stored answers to their files. Only once: even a failed try changes them."""
        if not self._may_tidy:
            return
        self._may_tidy = False
        try:
            self._output.tidy(self._review)
        except Stopped:
            self._tidy_was_stopped = True
            self.report.skipped -= self._review.restored
        if self._output.is_tidy:
            self._count_moves()

    def _count_moves(self) -> None:
        self.report.superseded = self._review.superseded
        self.report.restored = self._review.restored

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Complete the report, and attach it to any error so that the cost is still told."""
        report = self.report
        try:
            yield
        except BaseException as error:
            if self.is_planned:
                report.usage = self._pool.usage
                report.stopped_by = "cancel" if isinstance(error, KeyboardInterrupt) else "error"
                vars(error)["report"] = report
                if report.answered or report.failed or total_tokens(report.usage):
                    error.add_note(summary(report, self._path))
            raise
        report.usage = self._pool.usage
        if self._tidy_was_stopped:
            report.stopped_by = self._why_stopped()
        elif not report.remaining:
            report.stopped_by = None


def _is_plain_text(value: object) -> bool:
    return isinstance(value, str) and not has_surrogate(value)
