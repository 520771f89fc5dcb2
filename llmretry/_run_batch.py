"""The public face of a batch job."""

import logging
import os
from collections.abc import Iterable
from datetime import datetime, time
from typing import Any, Unpack

from ._client import Client
from ._jobs.report import BatchReport
from ._map import DEFAULT_CONCURRENCY
from ._protocols.requests.request import Output, RequestOptions, Tools

__all__ = ["BatchReport", "run_batch"]


def run_batch(
    client: Client,
    input_path: str | os.PathLike[str] | Iterable[Any],
    output_path: str | os.PathLike[str],
    *,
    template: str | os.PathLike[str] | None = None,
    id_column: str | None = None,
    encoding: str | None = None,
    attach: str | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
    limit: int | None = None,
    token_budget: int | None = None,
    max_cost: float | None = None,
    max_time: float | None = None,
    retry_failed: bool = False,
    redo: bool | Iterable[str | int] = False,
    dry_run: bool = False,
    batch_api: bool = False,
    wait: bool = True,
    finish_by: datetime | time | str | None = None,
    cancel_batches: bool = False,
    progress: bool | None = None,
    output: Output | None = None,
    tools: Tools | None = None,
    **options: Unpack[RequestOptions],
) -> BatchReport:
    """Answer each row of the input that the job's journal has no answer for.

    Failures are counted in the report and written beside the output. An error or a Ctrl-C that ends
    a run once it has begun to send has the report so far as its ``report`` attribute.

    :param input_path: A CSV, TSV or JSON Lines file, a pandas DataFrame, or an iterable of dicts.
    :param output_path: A JSON Lines file. The journal is kept beside it.
    :param template: Makes each prompt from a row's fields, as in ``"Label this: {body}"``.
        A :class:`~pathlib.Path` names a file that holds it.
    :param id_column: The column that names each row, if not ``id``.
    :param encoding: The input file's, if not UTF-8. Excel's plain CSV is ``"cp1252"``.
    :param attach: A column that names an image or a PDF, relative to the input's folder.
    :param limit: Sends at most this many rows in this run.
    :param token_budget: Starts no call that would take this run past this many tokens.
    :param max_cost: Starts no call that would take this run past this cost.
    :param max_time: Cancels the run after this many seconds.
    :param retry_failed: Also sends the rows whose answer was invalid or filtered.
    :param redo: ``True`` allows a large rebuy. A list of ids buys those rows again.
    :param dry_run: Sends and changes nothing. The report estimates the ``usage`` and ``cost``.
    :param batch_api: Sends the rows through the provider's Batch API, at half the price.
    :param wait: ``False`` collects and submits once, and leaves rows ``pending`` for a later run.
    :param finish_by: At this time, such as ``"06:30"``, cancels and sends the rest live.
    :param cancel_batches: Cancels the job's batches, collects what was done, and sends nothing.
    :raises ConfigError: A file is wrong or a large rebuy was not asked for, and nothing was sent.
        It is ``transient`` if another run holds the output, or the input changed during the run.
    :raises LLMError: A failure that met every row stopped the run, such as a bad key or an outage.
    :raises OSError: The output could not be written.
    """
    # These are slow to import, and most programs run no job.
    from ._jobs.batches.options import batch_options
    from ._jobs.run import Run, RunOptions, ids_in

    run_options = RunOptions(
        source=input_path,
        output=output_path,
        template=template,
        id_column=id_column,
        encoding=encoding,
        attach=attach,
        concurrency=concurrency,
        limit=limit,
        token_budget=token_budget,
        max_time=max_time,
        max_cost=max_cost,
        retry_failed=retry_failed,
        redo=redo is True,
        redo_ids=ids_in(redo),
        dry_run=dry_run,
        progress=client._progress if progress is None else progress,
        batches=batch_options(
            batch_api=batch_api,
            wait=wait,
            cancel=cancel_batches,
            finish_by=finish_by,
            tell=logging.getLogger("llmretry").warning,
        ),
    )
    request = {**options, "output": output, "tools": tools}
    return Run(client._models, client._on_event, run_options, request).run()
