"""Answer each row of a CSV, TSV or JSON Lines file. Run it again to do only what is missing."""

import argparse
import json
import logging
import signal
import sys
from pathlib import Path

from .. import BatchReport, CancelToken
from .._jobs.report import blank_lines, summary
from .._jobs.run import Batch, RunOptions
from .._map.map import DEFAULT_CONCURRENCY
from .._protocols.requests.body import Body
from ._flags import add_model_flags, client_from, request_from
from ._terminal import FAILED, INTERRUPTED, OK, TRY_AGAIN, Answer, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="IN", help='rows with "prompt" or "messages", or the fields of a template')
    add("output", metavar="OUT.jsonl", help="the answers, and the only checkpoint")
    template = parser.add_mutually_exclusive_group().add_argument
    template("--template", metavar="TEXT", help="each row's prompt, such as 'Label this: {body}'")
    template(
        "--template-file", dest="template", type=Path, metavar="FILE", help="the same, from a file"
    )
    add("--dry-run", action="store_true", help="show the first request and how many would be sent")
    add("--limit", type=int, metavar="N", help="send at most this many rows in this run")
    add("--token-budget", type=int, metavar="N", help="stop after this run has used this many")
    add("--max-time", type=float, metavar="S", help="stop after this many seconds")
    add("--retry-failed", action="store_true", help="also resend invalid and filtered answers")
    add(
        "--concurrency",
        type=int,
        default=DEFAULT_CONCURRENCY,
        metavar="N",
        help="default: %(default)s",
    )
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    # Cron mails whatever is written, and a retry that succeeds is no news.
    logging.getLogger("llmretry").setLevel(logging.ERROR)
    options = RunOptions(
        source=arguments.input,
        output=arguments.output,
        template=arguments.template,
        concurrency=arguments.concurrency,
        limit=arguments.limit,
        token_budget=arguments.token_budget,
        max_time=arguments.max_time,
        retry_failed=arguments.retry_failed,
        progress=sys.stderr.isatty(),
    )
    request = request_from(arguments) | {"cancel": _cancel_on_signals()}
    with client_from(arguments) as client:
        batch = Batch(client._models, None, options, request)
        for warning in batch.warnings:
            say(warning)
        if arguments.dry_run:
            count, body = batch.preview()
            if batch.is_planned:
                _show_preview(batch.report, count, body)
                return OK
        else:
            batch.run()
    report = batch.report
    if not batch.is_planned:
        why = "The time ran out" if report.stopped_by == "max_time" else "Stopped"
        say(f"{why} while the files were being checked. Nothing was sent or changed.")
    elif options.progress or _is_news(report):
        # A small sample ends before its failures can stop it, and should still name their cause.
        cause = f"{batch.last_error} " if batch.last_error and not report.answered else ""
        say(cause + summary(report, Path(arguments.output).resolve()))
    if report.stopped_by == "cancel":
        return INTERRUPTED
    if report.permanent_failures:
        return FAILED
    return TRY_AGAIN if report.failed or report.stopped_by not in (None, "limit") else OK


def _cancel_on_signals() -> CancelToken:
    """The first SIGTERM or Ctrl-C stops the run in good order. A second Ctrl-C leaves at once."""
    token = CancelToken()

    def stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        token.cancel()

    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, stop)
    return token


def _is_news(report: BatchReport) -> bool:
    """Whether a run is worth a mail from cron."""
    moved = report.superseded or report.restored
    has_doubtful_answers = report.answered and (report.cut_short or report.blank)
    return bool(report.failed or report.stopped_by or moved or has_doubtful_answers)


def _show_preview(report: BatchReport, count: int, body: Body | None) -> None:
    if body is not None:
        request = json.loads(body if isinstance(body, bytes) else b"".join(body))
        with Answer() as out:
            out.write(json.dumps(request, indent=2, ensure_ascii=False))
    news = [f"Would send {count} of {report.total}. Already answered: {report.skipped}."]
    if report.held:
        news.append(f"Held after an invalid or filtered answer: {report.held}.")
    if report.superseded:
        news.append(f"Earlier answers that no longer match: {report.superseded}.")
    if report.blank:
        news.append(blank_lines(report))
    say(" ".join([*news, "Nothing was sent or changed."]))
