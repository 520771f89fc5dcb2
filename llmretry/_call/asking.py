"""A client's prompt as a question: its body for each model, and how a failed one is mended."""

from copy import copy

from .._attempt.attempt import Attempt
from .._base.errors import BadRequest, ConfigError, InvalidOutput, LLMError
from .._base.reply import Reply
from .._http.request import HttpRequest
from .._memory.ledger import Demand
from .._protocols.failures.reports import is_filtered
from .._protocols.replies.reader import ResponseReader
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

    def outgoing(self) -> HttpRequest:
        return self.model.endpoint.outgoing(self.request, self.body, self.model.streaming)

    def reader(self, *, collect_events: bool) -> ResponseReader:
        return self.model.endpoint.reader(self.request, self.body, collect_events=collect_events)

    def demand(self) -> Demand:
        self._demand = self._demand or self.model.demand(self.body)
        return self._demand

    def result(self, reply: Reply, attempt: Attempt) -> Reply:
        if self._refused:  # this answer is the proof that those forms were the trouble
            lasting = frozenset(name for name in self._refused if not name.startswith(ONCE))
            self.model.known.remember_refused(self.model.endpoint.protocol_name, lasting)
        if self.request.output and not reply.tool_calls:
            try:
                reply.parsed = self.request.output.validate(reply, attempt.reader.answer())
            except LLMError as error:
                error.partial, error.headers = reply, reply.headers
                raise
        return reply

    def replacement(self, error: LLMError, attempt: Attempt) -> "Asked | None":
        """With a correction, a new credential, or another form of something that we chose."""
        request, endpoint = self.request, self.model.endpoint
        if isinstance(error, InvalidOutput):
            if request.reask and error.partial and not error.partial.output_limited:
                return self._changed(request.reasked(error.partial, error), self._refused)
        elif self._may_renew and endpoint.renew(error):
            renewed = copy(self)
            renewed._may_renew = False
            return renewed
        elif isinstance(error, BadRequest) and not is_filtered(error):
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

    def _changed(self, request: Request, refused: frozenset[str]) -> "Asked":
        asked = Asked(self.model, request, refused)
        asked._may_renew = self._may_renew
        return asked
