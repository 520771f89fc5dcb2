"""A client's prompt as a question: its body for each model, and what is sent next."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from .._attempt.attempt import Attempt
from .._base.errors import BadRequest, ConfigError, InvalidOutput, LLMError, TotalTimeout
from .._base.reply import Reply
from .._http.request import HttpRequest
from .._memory.ledger import Demand
from .._protocols.failures.reports import is_filtered
from .._protocols.replies.endings import Ending
from .._protocols.replies.legs import Legs, with_leg
from .._protocols.replies.reader import Reader, ResponseReader
from .._protocols.requests.body import reasoning_level
from .._protocols.requests.forms import ONCE
from .._protocols.requests.request import Request
from .effects import STORED_FIELDS, effects_of, names_a_stored_file
from .model import Model
from .question import ModelRequest, Question
from .route import Terms


class Asking(Question):
    def __init__(self, request: Request, primary: Model) -> None:
        self.cancel, self.priority = request.cancel, request.priority
        self._request, self._primary = request, primary

    def request_for(self, model: Model) -> "Asked":
        refused = model.known.refused_forms.get(model.endpoint.protocol_name, frozenset())
        asked = Asked(model, model.own_request(self._request), refused)
        if model is not self._primary and (unseen := self._unseen_by(model, asked)):
            raise ConfigError(f"It cannot see the {unseen} that the request refers to.")
        return asked

    def _unseen_by(self, model: Model, asked: "Asked") -> str | None:
        """What the request refers to that is stored at the primary, and not at `model`."""
        primary, body = self._primary, asked.body
        is_elsewhere = model.endpoint.base.netloc != primary.endpoint.base.netloc
        ours, theirs = primary.own_request(self._request).extra_body, asked.request.extra_body
        for name in filter(ours.get, STORED_FIELDS):
            has_its_own = theirs.get(name) not in (None, ours[name])
            if not has_its_own and (is_elsewhere or name not in theirs):
                return name
        outline = body if isinstance(body, bytes) else body.outline
        return "file" if is_elsewhere and names_a_stored_file(outline) else None


class Asked(ModelRequest):
    def __init__(self, model: Model, request: Request, refused: frozenset[str]) -> None:
        """The body is in none of the `refused` forms."""
        self.model, self.request, self._refused = model, request, refused
        self.body = model.endpoint.body(request, model.streaming, refused)
        self.terms = Terms(is_silent=model.endpoint.may_be_silent(request), is_flex=request.flex)
        if request.tools or request.extra_body:
            self.terms = self.terms._replace(effects=effects_of(request.extra_body, request.tools))
        self._may_renew = True
        self._demand: Demand | None = None
        self._legs: Legs | None = None  # those before this request, if its answer takes several
        self._first_body = self.body  # made-up ids of tool calls come from it, in every leg
        self._streams_to_caller = False

    def outgoing(self) -> HttpRequest:
        return self.model.endpoint.outgoing(self.request, self.body, self.model.streaming)

    def reader(self, *, collect_events: bool) -> ResponseReader:
        self._streams_to_caller = collect_events and self.model.streaming
        reader = self._new_reader(collect_events)
        reader.take()  # the earlier legs' output is not this attempt's
        return reader

    def earlier_output(self) -> Sequence[object]:
        return self._new_reader(collect_events=True).take()

    def demand(self) -> Demand:
        self._demand = self._demand or self.model.demand(self.body)
        return self._demand

    def result(self, reply: Reply, attempt: Attempt) -> Reply:
        if self._refused:  # this answer is the proof that those forms were the trouble
            lasting = frozenset(name for name in self._refused if not name.startswith(ONCE))
            self.model.known.remember_refused(self.model.endpoint.protocol_name, lasting)
        if self._legs:  # a copy, since the attempt's record keeps its own usage
            reply = replace(reply, usage=self._legs.usage + reply.usage)
        if self.request.output and not reply.tool_calls:
            try:
                reply.parsed = self.request.output.validate(reply, attempt.reader.answer())
            except LLMError as error:
                error.partial, error.headers = reply, reply.headers
                raise
        return reply

    def next_leg(self, attempt: Attempt) -> "Asked | None":
        reader = attempt.reader
        has_more = isinstance(reader, Reader) and reader.builder.ending is Ending.CONTINUE
        return self._from_checkpoint(attempt) if has_more else None

    def replacement(self, error: LLMError, attempt: Attempt) -> "Asked | None":
        """With a correction, a checkpoint, a new credential, or another form that we may choose."""
        request, endpoint = self.request, self.model.endpoint
        was_cut = error.transient and not isinstance(error, TotalTimeout)
        if isinstance(error, InvalidOutput):
            if request.reask and error.partial and not error.partial.output_limited:
                return self._changed(request.reasked(error.partial, error), self._refused)
        elif was_cut and (leg := self._from_checkpoint(attempt)):
            return leg
        elif self._legs and attempt.started is not None:
            return None  # the same leg again would repeat its output
        elif self._may_renew and endpoint.renew(error):
            renewed = copy(self)
            renewed._may_renew = False
            return renewed
        elif isinstance(error, BadRequest) and not (self._legs or is_filtered(error)):
            said = attempt.error_body[:16384].decode(errors="replace") or str(error)
            form = endpoint.refused_form(said, request, self.model.streaming, self._refused)
            if form and form not in self._refused:
                return self._changed(request, self._refused | {form})
        return None

    def span_attributes(self) -> dict[str, object]:
        request = self.request
        return {
            "gen_ai.request.max_tokens": request.max_tokens,
            "gen_ai.request.temperature": request.temperature,
            "gen_ai.request.top_p": request.top_p,
            "gen_ai.request.seed": request.seed,
            "gen_ai.request.reasoning.level": reasoning_level(self.body),
            "gen_ai.output.type": "json" if request.output else None,
        }

    def _new_reader(self, collect_events: bool) -> ResponseReader:
        endpoint = self.model.endpoint
        reader = endpoint.reader(self.request, self._first_body, collect_events=collect_events)
        if self._legs and isinstance(reader, Reader):
            reader.go_on_from(self._legs.latest)
        return reader

    def _from_checkpoint(self, attempt: Attempt) -> "Asked | None":
        """The request that goes on from this attempt's checkpoint, if it has one of use."""
        reader, request, model = attempt.reader, self.request, self.model
        if not isinstance(reader, Reader):
            return None
        end = reader.checkpoint(may_drop_output=not self._streams_to_caller)
        if not (end and (legs := with_leg(self._legs, end, attempt.reply_so_far().usage))):
            return None
        leg = copy(self)
        leg.goes_on, leg._legs, leg._may_renew = True, legs, True
        request = request.with_extra_body({**request.extra_body, **end.fields})
        leg.body = model.endpoint.body(request, model.streaming, self._refused)
        return leg

    def _changed(self, request: Request, refused: frozenset[str]) -> "Asked":
        asked = Asked(self.model, request, refused)
        asked._may_renew = self._may_renew
        return asked
