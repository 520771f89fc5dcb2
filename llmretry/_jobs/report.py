"""What a run of a batch did, as numbers and in words."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from .._base.reply import Usage

Stop = Literal["cancel", "max_time", "limit", "token_budget", "error"]


def beside(output: Path, word: str) -> Path:
    """The path of one of the files that go with an output."""
    return output.with_name(f"{output.stem}.{word}{output.suffix}")


@dataclass(slots=True)
class BatchReport:
    """What one run of a batch did."""

    #: How many lines the input has. If the run was stopped while reading it, how many it had met.
    total: int = 0
    #: How many of them earlier runs had answered.
    skipped: int = 0
    #: How many this run answered.
    answered: int = 0
    #: How many failed, by the error's ``reason``. It includes the lines that were ``held``.
    failures: Counter[str] = field(default_factory=Counter)
    #: How many of the failures would happen again.
    permanent_failures: int = 0
    #: How many answers were moved out of the output, because their prompt or settings changed.
    superseded: int = 0
    #: How many of the skipped lines got back an answer that had been moved out.
    restored: int = 0
    #: How many lines were not sent, because an earlier run paid for an invalid or filtered answer.
    held: int = 0
    #: How many lines have an answer that the token limit cut short, or that failed because it did.
    cut_short: int = 0
    #: The numbers of the lines that had no answer yet, and no value for any field of the template.
    #: They are sent like the others.
    blank: list[int] = field(default_factory=list)
    #: The tokens of all this run's attempts, including those that failed or were abandoned.
    usage: Usage = field(default_factory=Usage)
    #: What ended the run before its work was done: ``"cancel"``, ``"max_time"``, ``"limit"``,
    #: ``"token_budget"`` or ``"error"``. Otherwise ``None``.
    stopped_by: Stop | None = None

    @property
    def failed(self) -> int:
        """How many lines failed. The next run tries them again, unless it holds them."""
        return self.failures.total()

    @property
    def remaining(self) -> int:
        """How many were not reached, because the run was stopped."""
        return self.total - self.skipped - self.answered - self.failed


_STOPPED = {
    "max_time": "The time ran out",
    "limit": "Reached the limit",
    "token_budget": "The token budget was spent",
}


def summary(report: BatchReport, output: Path) -> str:
    news = [f"Answered {report.answered} of {report.total}"]
    news[0] += f", and {report.skipped} had an answer already." if report.skipped else "."
    if report.restored:
        news.append(f"{report.restored} came back from {beside(output, 'superseded').name}.")
    if report.superseded:
        news.append(
            f"{report.superseded} earlier answers no longer match their prompt or settings, and "
            f"were moved to {beside(output, 'superseded')}."
        )
    if report.cut_short:
        news.append(
            f"The token limit cut {report.cut_short} short: raise --max-tokens to redo only those."
        )
    if report.blank:
        news.append(blank_lines(report))
    if report.failed:
        reasons = ", ".join(f"{count} {reason}" for reason, count in report.failures.most_common())
        news.append(
            f"{report.failed} of {report.total} failed ({reasons}): see {beside(output, 'failed')}."
        )
    if report.held:
        news.append(
            f"{report.held} of those were paid for before: --retry-failed sends them again."
        )
    if report.remaining:
        why = _STOPPED.get(report.stopped_by or "", "Stopped")
        news.append(f"{why} with {report.remaining} of {report.total} not done.")
    if report.stopped_by == "error" and report.permanent_failures > report.held:
        news.append("Fix the cause, and run again to do what is missing.")
    elif report.stopped_by or report.failed > report.permanent_failures:
        news.append("Run again to do what is missing.")
    return " ".join([*news, _cost(report)])


def blank_lines(report: BatchReport) -> str:
    """Such a line may be a total under a table, and its answer says nothing about it."""
    return (
        f"Every field of the template is blank in {len(report.blank)} of the rows, first on line "
        f"{report.blank[0]}. Remove them if they are not data."
    )


def _cost(report: BatchReport) -> str:
    tokens_in, tokens_out = report.usage.input_tokens, report.usage.output_tokens
    if tokens_in is None and tokens_out is None:
        return (
            "The server reported no token counts."
            if report.answered
            else "No tokens were reported."
        )
    return f"Used {tokens_in or 0} input and {tokens_out or 0} output tokens."
