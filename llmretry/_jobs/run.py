"""One run of a job: check the input, join it to the journal, and buy what is missing."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from .._base import clock
from .._base.errors import ConfigError, LLMError
from .._base.policy import is_finite
from .._call.model import Model
from .._call.runner import OnEvent
from .._map.pool import CallPool
from .._protocols.requests.body import Body
from .._protocols.values import has_surrogate
from .batches.job import check_settings, send_in_batches
from .batches.options import BatchOptions
from .batches.submissions import Submissions
from .bill import Bill, Forecast
from .inputs.checked import InputRow, Inputs, Spool
from .inputs.options import option_in
from .inputs.sources import Rows, open_source
from .inputs.template import Template, whole
from .inputs.values import plain
from .live import send_live
from .rebuy import Rebuy
from .report import BatchReport, Stop, summary
from .settings import Settings
from .sheet import Sheet
from .stopping import Stopped, delaying_ctrl_c
from .stored.files import Paths
from .stored.journal import open_journal
from .stored.records import parsed_as_json
from .work import Work


@dataclass(frozen=True, slots=True, kw_only=True)
class RunOptions:
    """The arguments of `run_batch` that are not those of a request."""

    source: str | os.PathLike[str] | Rows
    output: str | os.PathLike[str]
    template: str | os.PathLike[str] | None
    id_column: str | None
    encoding: str | None
    attach: str | None
    concurrency: int
    limit: int | None
    token_budget: int | None
    max_cost: float | None
    max_time: float | None
    retry_failed: bool
    #: Whether a large rebuy is wanted, and the ids of the rows to buy again in any case.
    redo: bool
    redo_ids: Collection[str]
    dry_run: bool
    progress: bool
    table: Path | None = None
    #: None sends the rows live.
    batches: BatchOptions | None = None

    def __post_init__(self) -> None:
        if self.max_time is not None and not (is_finite(self.max_time) and self.max_time > 0):
            raise ConfigError(
                f"max_time must be a number of seconds above 0, not {self.max_time!r}."
            )
        if self.max_cost is not None and not (is_finite(self.max_cost) and self.max_cost >= 0):
            raise ConfigError(f"max_cost must be a number, 0 or more, not {self.max_cost!r}.")
        for name, value in ("limit", self.limit), ("token_budget", self.token_budget):
            if value is not None and not (type(value) is int and value >= 0):
                raise ConfigError(f"{name} must be a whole number, 0 or more, not {value!r}.")
        for name, column in ("id_column", self.id_column), ("attach", self.attach):
            if column is not None and not (isinstance(column, str) and column.strip()):
                raise ConfigError(f"{name} must be the name of a column, not {column!r:.80}.")


def ids_in(redo: object) -> list[str]:
    """The ids that ``redo=`` names, as text."""
    if redo is None or isinstance(redo, bool):
        return []
    if isinstance(redo, str | bytes) or not isinstance(redo, Iterable):
        raise ConfigError(f"redo must be True or a list of ids, such as [{redo!r:.80}].")
    return [str(whole(plain(row_id))) for row_id in redo]


class Run:
    def __init__(
        self,
        models: Sequence[Model],
        on_event: OnEvent | None,
        options: RunOptions,
        request: Mapping[str, Any],
    ) -> None:
        self._options, self._models = options, models
        self._stop_at = clock.now() + (options.max_time or float("inf"))
        self._pool = CallPool(
            models,
            on_event,
            options.concurrency,
            request,
            stop_at=self._stop_at,
            check=lambda reply: parsed_as_json(reply, self._settings.request.output),
        )
        self._settings = Settings(models, request)
        if options.batches:
            check_settings(self._settings, options.batches)
        self.paths = Paths(options.output)
        self.report = report = BatchReport()
        budgets = options.token_budget, options.max_cost
        self._bill = Bill(self._pool.models, self._settings, report, *budgets)
        #: Whether the input and the stored answers were read to the end.
        self.is_planned = False
        #: What a dry run found: the first request, what all would cost, and why they need `redo`.
        self.first_request: Body | None = None
        self.forecast: Forecast | None = None
        self.refusal: str | None = None

    @property
    def last_error(self) -> LLMError | None:
        """How the latest of this run's failed calls failed."""
        return self._pool.breaker.last_error

    @property
    def warnings(self) -> list[str]:
        return self._pool.warnings

    def run(self) -> BatchReport:
        with self._reporting(), ExitStack() as stack:
            try:
                work = self._plan(stack)
            except Stopped:
                self.report.total = max(len(self._inputs.rows), 1)
                self.report.stopped_by = self._why_stopped()
                return self.report
            if self._options.dry_run:
                self._preview(work)
            else:
                with delaying_ctrl_c(self._pool.cancel):
                    self._answer(work)
        return self.report

    def _plan(self, stack: ExitStack) -> Work:
        """Find the rows to send, and check them. It changes nothing that a user can see."""
        options, paths, settings = self._options, self.paths, self._settings
        template = None
        if options.template is not None:
            template = Template(options.template, needs_field=not options.attach)
        self._source = source = open_source(options.source, options.encoding)
        stack.enter_context(closing(source))
        paths.check(source.path, options.table)
        stack.enter_context(self._pool)
        if not options.dry_run:
            stack.enter_context(paths.locked())
        rows = Spool(paths.output.parent)
        self._inputs = Inputs(source, rows, template, options.id_column, options.attach)
        self._inputs.read(self._checkpoint)

        if not options.dry_run:
            stack.callback(self._remove_unused_journal, existed=paths.journal.exists())
            paths.create(paths.journal)
        journal = stack.enter_context(open_journal(paths.journal, as_copy=options.dry_run))
        self._submissions = Submissions(journal.connection)
        described = settings.description(template.text if template else None, options.attach)
        work = Work(paths, self._inputs, settings, described, journal, self._bill, self._checkpoint)
        batches = options.batches
        work.plan(
            limit=0 if batches and batches.cancel else options.limit,
            retry_failed=options.retry_failed,
            redo=options.redo_ids,
            tried=self._submissions.entries_of_round() if batches else set(),
        )
        for place in work.join.unanswered():
            self._checkpoint()
            self._check(rows[place])
        self._rebuy = rebuy = Rebuy(
            work.to_send, self._inputs, work.join, journal, settings, described
        )
        self.report.superseded = len(rebuy.places)
        is_asked_for = options.redo or self._submissions.allow_redo(work.settings_number)
        if rebuy.is_large and not is_asked_for:
            self.refusal = (
                f"This run would buy {len(rebuy.places)} of the {rebuy.answered} answered rows "
                f"again, because {rebuy.causes()}. That would take "
                f"{self._forecast(work, rebuy.places)}. "
                "If you mean to, pass redo=True (--redo)."
            )
            if not options.dry_run:
                raise ConfigError(f"{self.refusal} Nothing was sent or changed.")
        self._sheet = Sheet(rows, source.frame, work.join, paths.journal, settings)
        self.report._sheet, self.is_planned = self._sheet, True
        return work

    def _remove_unused_journal(self, *, existed: bool) -> None:
        if not (existed or self.is_planned):
            self.paths.journal.unlink(missing_ok=True)

    def _checkpoint(self) -> None:
        if self._pool.must_stop():
            raise Stopped

    def _check(self, row: InputRow) -> None:
        if not self._inputs.template and (name := option_in(row)):
            raise self._inputs.refusal(
                row.number,
                f" has its own {name!r}, but every line is sent with the run's settings. "
                "Remove it and set it for the run, with one job for each value. "
                "If it is only data, rename it.",
            )
        # Building a request is slow, and plain text can always be sent.
        if _is_plain_text(row.prompt) and (row.system is None or _is_plain_text(row.system)):
            return
        try:
            self._settings.primary.body(self._settings.request_of(row._replace(attachment=None)))
        except ConfigError as error:
            raise self._inputs.refusal(row.number, f": {error}") from None

    def _forecast(self, work: Work, places: Sequence[int]) -> Forecast:
        is_batch = self._options.batches is not None
        return self._bill.forecast(work.rows, places, work.journal, half_price=is_batch)

    def _preview(self, work: Work) -> None:
        report, settings = self.report, self._settings
        self.forecast = forecast = self._forecast(work, work.to_send)
        report.usage, report.cost, report.estimated = forecast.usage, forecast.cost, True
        report.usage_by_model = {settings.terms["model"]: forecast.usage}
        model = (
            replace(settings.primary, streaming=False)
            if self._options.batches
            else settings.primary
        )
        for place in work.to_send:
            with suppress(ConfigError):  # its file cannot be attached
                self.first_request = model.body(settings.request_of(work.rows[place]))
                break

    def _answer(self, work: Work) -> None:
        pool, report, table = self._pool, self.report, self._options.table
        work.journal.commit()
        self.paths.output.open("ab").close()  # so that a failure to write comes before any payment
        work.show_answers()
        work.show_failures()
        pool.breaker.has_answer = report.skipped > 0
        why = self._send(work)
        work.show_answers()
        work.show_failures()
        work.journal.commit(sync=True)
        if report.remaining or work.is_output_behind or (report.pending and pool.must_stop()):
            report.stopped_by = self._why_stopped() if pool.must_stop() else why or "limit"
        if table and (work.join.settings_work or not table.exists()):
            self._sheet.write_csv(table, work.journal, like=self.paths.output)
        if error := pool.fatal or next(iter(pool.crashes.values()), None):
            raise error
        if self._source.was_overwritten():
            raise ConfigError(
                f"{self._source.name} changed during the run. Run again.", transient=True
            )

    def _send(self, work: Work) -> Stop | None:
        """Send the rows. Returns what kept some from being sent, unless it was `limit`."""
        options, submissions = self._options, self._submissions
        if options.batches is None:
            if not submissions.open():
                submissions.end_round()
            return self._send_live(work, work.to_send)
        batches = replace(
            options.batches,
            redo=options.redo,
            token_budget=options.token_budget,
            max_cost=options.max_cost,
            progress=options.progress,
        )
        folder, live = self.paths.output.parent, partial(self._send_live, work)
        return send_in_batches(work, submissions, self._models, self._pool, batches, folder, live)

    def _send_live(self, work: Work, places: Collection[int]) -> Stop | None:
        if self._options.progress and places:
            self._pool.show_progress(len(places))
        return send_live(work, self._pool, places, new_model=self._rebuy.changes_the_model)

    def _why_stopped(self) -> Stop:
        return "max_time" if clock.now() >= self._stop_at else "cancel"

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Attach the report to any error, so that the cost is still told."""
        report = self.report
        try:
            yield
        except BaseException as error:
            if self.is_planned:
                report.stopped_by = "cancel" if isinstance(error, KeyboardInterrupt) else "error"
                vars(error)["report"] = report
                if report.answered or report.failed or report.usage_by_model:
                    error.add_note(summary(report, self.paths.failed))
            raise


def _is_plain_text(value: object) -> bool:
    return isinstance(value, str) and not has_surrogate(value)
