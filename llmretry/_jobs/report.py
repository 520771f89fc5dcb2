"""What a run of a job did, as numbers and in words."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .._base.errors import ConfigError
from .._base.reply import Usage

if TYPE_CHECKING:
    from .sheet import Sheet

Stop = Literal["cancel", "max_time", "limit", "token_budget", "max_cost", "no_wait", "error"]


@dataclass
class BatchReport:
    """What one run of a job did. After a dry run, ``usage`` and ``cost`` are what it would use."""

    #: How many rows the input has. If the run was stopped while reading it, how many it had met.
    total: int = 0
    #: How many of them earlier runs had answered.
    skipped: int = 0
    #: How many of those answers the output lacked, and got back from the journal.
    restored: int = 0
    #: How many the run set out to send.
    to_send: int = 0
    #: How many of those were answered before, but with another prompt or other settings.
    superseded: int = 0
    #: How many this run answered.
    answered: int = 0
    #: How many are waiting in a provider's batch.
    pending: int = 0
    #: How many failed, by the error's ``reason``. It includes the rows that were ``held``.
    failures: Counter[str] = field(default_factory=Counter)
    #: How many of the failures would happen again.
    permanent_failures: int = 0
    #: How many rows were not sent, because an earlier run paid for an invalid or filtered answer.
    held: int = 0
    #: How many rows have an answer that the token limit cut short, or that failed because it did.
    cut_short: int = 0
    #: The line numbers of the rows that leave every field of the template blank. They are not sent.
    blank: list[int] = field(default_factory=list)
    #: The tokens reported for all this run's attempts, including those that failed or lost a race.
    usage: Usage = field(default_factory=Usage)
    usage_by_model: dict[str, Usage] = field(default_factory=dict)
    #: What those attempts cost, or ``None`` if a price is unknown.
    cost: float | None = 0.0
    #: Whether some of the cost is an estimate, because an attempt reported no usage.
    estimated: bool = False
    #: What ended the run before its work was done: ``"cancel"``, ``"max_time"``, ``"limit"``,
    #: ``"token_budget"``, ``"max_cost"``, ``"no_wait"`` or ``"error"``. Otherwise ``None``.
    stopped_by: Stop | None = None

    def __post_init__(self) -> None:
        self._sheet: Sheet | None = None

    @property
    def failed(self) -> int:
        """How many rows failed. The next run tries them again, unless it holds them."""
        return self.failures.total()

    @property
    def remaining(self) -> int:
        """How many were not reached, because the run was stopped."""
        dealt_with = self.skipped + self.answered + self.failed + self.pending + len(self.blank)
        return self.total - dealt_with

    def to_frame(self) -> Any:
        """A pandas DataFrame of the input's rows in order, with their answers and a ``status``."""
        if self._sheet is None:
            raise ConfigError(
                "This report has no rows: it is a copy, or its run stopped too early."
            )
        return self._sheet.frame()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sheet": None}


_STOPPED = {
    "max_time": "The time ran out",
    "limit": "Reached the limit",
    "token_budget": "The token budget was spent",
    "max_cost": "The cost budget was spent",
    "no_wait": "Stopped without waiting",
}
BUDGETS = ("token_budget", "max_cost")


def summary(report: BatchReport, failures_file: Path) -> str:
    news = [f"Answered {report.answered} of {report.total}"]
    news[0] += f", and {report.skipped} had an answer already." if report.skipped else "."
    if report.superseded:
        news.append(f"{report.superseded} earlier answers no longer fit their prompt or settings.")
    if report.restored:
        news.append(f"{report.restored} answers came back from the journal.")
    if report.pending:
        news.append(
            f"{report.pending} are pending in a provider's batch, for --batch-api to collect."
        )
    if report.cut_short:
        news.append(
            f"The token limit cut {report.cut_short} short: raise --max-tokens to redo only those."
        )
    if report.blank:
        news.append(blank_rows(report))
    if report.failed:
        reasons = ", ".join(f"{count} {reason}" for reason, count in report.failures.most_common())
        news.append(f"{report.failed} of {report.total} failed ({reasons}): see {failures_file}.")
    if report.held:
        news.append(
            f"{report.held} of those were paid for before: --retry-failed sends them again."
        )
    if report.remaining:
        why = _STOPPED.get(report.stopped_by or "", "Stopped")
        news.append(f"{why} with {report.remaining} of {report.total} not done.")
    if report.stopped_by == "error" and report.permanent_failures > report.held:
        news.append("Fix the cause, and run again to do what is missing.")
    elif report.stopped_by in BUDGETS and not report.pending:
        is_unused = not report.usage_by_model
        news.append(
            "It is too small for one call." if is_unused else "Each run has a budget of its own."
        )
    elif report.stopped_by or report.failed > report.permanent_failures:
        news.append("Run again to do what is missing.")
    return " ".join([*news, *_spending(report)])


def blank_rows(report: BatchReport) -> str:
    return (
        f"Every field of the template is blank in {len(report.blank)} of the rows, first on line "
        f"{report.blank[0]}, so those are not sent."
    )


def tokens(usage: Usage) -> str:
    return f"{usage.input_tokens or 0} input and {usage.output_tokens or 0} output tokens"


def money(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 0.1 or not cost else f"${cost:.6f}".rstrip("0")


def _spending(report: BatchReport) -> list[str]:
    used = [
        f"{tokens(usage)} on {model}"
        for model, usage in report.usage_by_model.items()
        if usage != Usage()
    ]
    news = [f"Used {', and '.join(used)}." if used else "No tokens were reported."]
    if report.cost and report.estimated:
        news.append(f"Cost: about {money(report.cost)}, estimated where no usage was reported.")
    elif report.cost:
        news.append(f"Cost: {money(report.cost)}.")
    return news
