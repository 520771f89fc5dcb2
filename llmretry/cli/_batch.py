"""Answer each row of a CSV, TSV or JSON Lines file. Run it again to do only what is missing."""

import argparse
import json
import logging
import signal
import sys
from pathlib import Path

from .. import BatchReport, CancelToken
from .._jobs.batches.options import batch_options
from .._jobs.report import BUDGETS, blank_rows, summary
from .._jobs.run import Run, RunOptions
from .._map import DEFAULT_CONCURRENCY
from ._flags import add_model_flags, client_from, request_from
from ._terminal import FAILED, INTERRUPTED, OK, TRY_AGAIN, Answer, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="IN", help='rows with "prompt" or "messages", or the fields of a template')
    add("output", metavar="OUT.jsonl", help="the answers; the journal is kept beside them")
    template = parser.add_mutually_exclusive_group().add_argument
    template("--template", metavar="TEXT", help="each row's prompt, such as 'Label this: {body}'")
    template(
        "--template-file", dest="template", type=Path, metavar="FILE", help="the same, from a file"
    )
    add("--id-column", metavar="NAME", help="the column that names each row; default: id")
    add("--encoding", metavar="NAME", help="the input's, such as cp1252; default: UTF-8")
    add("--attach", metavar="COLUMN", help="send the image or PDF that this column names")
    add("--table", type=Path, metavar="FILE.csv", help="also write the rows with their answers")
    add("--dry-run", action="store_true", help="show the first request, and estimate the cost")
    add("--limit", type=int, metavar="N", help="send at most this many rows in this run")
    add("--token-budget", type=int, metavar="N", help="the most tokens that this run may use")
    add("--max-cost", type=float, metavar="USD", help="the most that this run may spend")
    add("--max-time", type=float, metavar="S", help="stop after this many seconds")
    add("--retry-failed", action="store_true", help="also resend invalid and filtered answers")
    add("--redo", action="store_true", help="allow many answered rows to be bought again")
    add("--redo-id", action="append", metavar="ID", help="buy this row again; may be repeated")
    add("--batch-api", action="store_true", help="use the provider's Batch API, at half the price")
    add(
        "--no-wait",
        action="store_true",
        help="collect and submit once; exit 75 while pending",
    )
    add("--finish-by", metavar="TIME", help="at this time, such as 06:30, send the rest live")
    add("--cancel", action="store_true", help="cancel the job's batches, and collect what was done")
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
        id_column=arguments.id_column,
        encoding=arguments.encoding,
        attach=arguments.attach,
        table=arguments.table,
        concurrency=arguments.concurrency,
        limit=arguments.limit,
        token_budget=arguments.token_budget,
        max_time=arguments.max_time,
        max_cost=arguments.max_cost,
        retry_failed=arguments.retry_failed,
        redo=arguments.redo,
        redo_ids=arguments.redo_id or (),
        dry_run=arguments.dry_run,
        progress=sys.stderr.isatty(),
        batches=batch_options(
            batch_api=arguments.batch_api,
            wait=not arguments.no_wait,
            cancel=arguments.cancel,
            finish_by=arguments.finish_by,
            tell=say,
        ),
    )
    token = _cancel_on_signals()
    request = request_from(arguments) | {"cancel": token}
    with client_from(arguments) as client:
        batch = Run(client._models, None, options, request)
        for warning in batch.warnings:
            say(warning)
        report = batch.run()
    if arguments.dry_run and batch.is_planned:
        _show_preview(batch)
        return OK
    if not batch.is_planned:
        why = "The time ran out" if report.stopped_by == "max_time" else "Stopped"
        say(f"{why} while the files were being checked. Nothing was sent or changed.")
    elif options.progress or _is_news(report):
        # A small sample ends before its failures can stop it, and should still name their cause.
        cause = f"{batch.last_error} " if batch.last_error and not report.answered else ""
        say(cause + summary(report, batch.paths.failed))
    if report.stopped_by == "cancel" and token.cancelled:
        return INTERRUPTED
    if options.batches and report.pending:  # one budget holds for all the runs that this asks for
        return TRY_AGAIN
    if arguments.cancel:
        return OK
    # A wrapper that retries on 75 would get a new budget each time.
    if report.permanent_failures or report.stopped_by in BUDGETS:
        return FAILED
    is_unfinished = report.failed or report.pending or report.stopped_by not in (None, "limit")
    return TRY_AGAIN if is_unfinished else OK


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
    is_unfinished = report.failed or report.pending or report.stopped_by
    is_all_old = report.skipped and not report.answered
    has_doubtful_answers = not is_all_old and (report.cut_short or report.blank)
    return bool(is_unfinished or report.superseded or report.restored or has_doubtful_answers)


def _show_preview(batch: Run) -> None:
    report, body = batch.report, batch.first_request
    if body is not None:
        request = json.loads(body if isinstance(body, bytes) else b"".join(body))
        with Answer() as out:
            out.write(json.dumps(request, indent=2, ensure_ascii=False))
    news = [f"Would send {report.to_send} of {report.total}. Already answered: {report.skipped}."]
    if report.to_send:
        news.append(f"That would take {batch.forecast}.")
    if report.pending:
        news.append(f"Pending in a provider's batch: {report.pending}.")
    if report.held:
        news.append(f"Held after an invalid or filtered answer: {report.held}.")
    if report.superseded:
        news.append(batch.refusal or f"Earlier answers that no longer match: {report.superseded}.")
    if report.blank:
        news.append(blank_rows(report))
    say(" ".join([*news, "Nothing was sent or changed."]))
