"""The public face of a batch job."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from ._client import Client
from ._jobs.report import BatchReport
from ._map.map import DEFAULT_CONCURRENCY
from ._protocols.requests.request import RequestOptions, Tools
from ._protocols.schemas.schema import Output

__all__ = ["BatchReport", "run_batch"]


def run_batch(
    client: Client,
    input_path: str | os.PathLike[str] | Iterable[Mapping[Any, Any]],
    output_path: str | os.PathLike[str],
    *,
    template: str | os.PathLike[str] | None = None,
    concurrency: int = DEFAULT_CONCURRENCY,
    limit: int | None = None,
    token_budget: int | None = None,
    max_time: float | None = None,
    retry_failed: bool = False,
    progress: bool | None = None,
    output: Output | None = None,
    tools: Tools | None = None,
    **options: Unpack[RequestOptions],
) -> BatchReport:
    """Answer each line of the input that the output file has no current answer for.

    Failures are counted in the report and written beside the output. An error or a Ctrl-C that ends
    a run once it has begun to send has the report so far as its ``report`` attribute.

    :param input_path: A CSV, TSV or JSON Lines file, or an iterable of dicts.
    :param output_path: A JSON Lines file, which is also the checkpoint.
    :param template: Makes each prompt from a line's fields, as in ``"Label this: {body}"``.
        A :class:`~pathlib.Path` names a file that holds it.
    :param limit: Sends at most this many lines in this run.
    :param token_budget: Starts no more calls once this run has used this many tokens.
    :param max_time: Cancels the run after this many seconds.
    :param retry_failed: Also sends the lines whose answer was invalid or filtered.
    :raises ConfigError: A file is wrong, and nothing was sent. It is ``transient`` if another
        run holds the output, or a file was changed during the run.
    :raises LLMError: A failure that met every line stopped the run, such as a bad key or an outage.
    :raises OSError: The output could not be written.
    """
    from ._jobs.run import Batch, RunOptions  # slow to import, and most programs run no batch

    run_options = RunOptions(
        source=input_path,
        output=output_path,
        template=template,
        concurrency=concurrency,
        limit=limit,
        token_budget=token_budget,
        max_time=max_time,
        retry_failed=retry_failed,
        progress=client._progress if progress is None else progress,
    )
    request = {**options, "output": output, "tools": tools}
    return Batch(client._models, client._on_event, run_options, request).run()
