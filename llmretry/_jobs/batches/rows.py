"""One row of a batch: its request, and what becomes of its result. Nothing here has state.

A result is read and judged by the code that does so for a live call. Where that would send another
request, the row goes in a later batch.
"""

from dataclasses import replace

from ..._base.errors import BadRequest, InvalidOutput, LLMError
from ..._base.reply import AttemptRecord, Reply, Usage
from ..._call.flight import placed
from ..._call.model import Model
from ..._protocols.failures.reports import is_filtered
from ..._protocols.requests.body import Body
from ..._protocols.requests.request import Request
from ..._protocols.values import json_safe, json_text
from ..._providers.endpoint import Endpoint
from ..stored.records import parsed_as_json
from .submissions import Past
from .vendors.base import RowResult

#: A row fails once it has been in this many batches that gave no answers at all.
MOST_MISSES = 5


def request_after(past: Past, request: Request, model: Model) -> Request:
    """Add the corrections of earlier reasks. This changes `request`, so it must not be shared."""
    request.messages = [*request.messages, *past.corrections]
    request.reask = max(request.reask - len(past.corrections) // 2, 0)
    return model.own_request(request)


def body_of(request: Request, past: Past, model: Model) -> Body:
    return model.endpoint.body(request, False, frozenset(past.refused))


def read_reply(endpoint: Endpoint, request: Request, row: RowResult) -> Reply:
    """The whole and valid reply in a row's response, or raise why there is none."""
    if isinstance(row.outcome, LLMError):
        raise row.outcome
    # The reader derives the ids of tool calls from the request's body. The row's id serves instead.
    reader, fault = endpoint.reader(request, row.id.encode(), collect_events=False), None
    try:
        reader.feed(json_text(json_safe(row.outcome)).encode())
        reader.finish()
    except LLMError as error:
        fault = error
    try:
        reply = reader.result(fault)
    except LLMError as error:
        error.partial = reader.partial()
        raise
    reply.request_id = row.request_id or reply.request_id
    if request.output and not reply.tool_calls:
        try:
            reply.parsed = request.output.validate(reply, reader.answer())
            parsed_as_json(reply, request.output)
        except LLMError as error:
            error.partial = reply
            raise
    return reply


def result_of(model: Model, request: Request, row: RowResult, guess: Usage) -> Reply | LLMError:
    """A row's reply or error, at the batch price. `guess` is for an answer that has no usage."""
    result: Reply | LLMError
    try:
        result = reply = read_reply(model.endpoint, request, row)
    except LLMError as error:
        result, reply = placed(error, model), error.partial or Reply()
    usage, endpoint = reply.usage, model.endpoint
    is_unreported = isinstance(row.outcome, dict) and None in (
        usage.input_tokens,
        usage.output_tokens,
    )
    record = AttemptRecord(
        attempt=1,
        model=endpoint.model,
        outcome="ok" if isinstance(result, Reply) else result.reason,
        elapsed=0,
        first_payload=None,
        usage=usage,
        host=endpoint.base.netloc,
        name=model.name,
        estimate=replace(guess, output_tokens=len(reply.text) // 4 + 1) if is_unreported else None,
    )
    result.attempts = (record.priced_by(model.price(half=True)),)
    return result


def next_try(past: Past, error: LLMError, request: Request, model: Model) -> Past | None:
    """The row's past with this failure in it, or None if the failure is final."""
    past = replace(past, usage=sum((a.usage for a in error.attempts), Usage(**past.usage)).counts())
    if isinstance(error, InvalidOutput):
        if request.reask and error.partial and not error.partial.output_limited:
            added = request.reasked(error.partial, error).messages[len(request.messages) :]
            return replace(past, corrections=[*past.corrections, *added])
    elif isinstance(error, BadRequest) and not is_filtered(error):
        said = f"{error.args[0]} {error.code}"
        form = model.endpoint.refused_form(said, request, False, frozenset(past.refused))
        if form and form not in past.refused:
            return replace(past, refused=[*past.refused, form])
    if error.transient and past.failures < model.policy.max_retries:
        return replace(past, failures=past.failures + 1)
    return None
