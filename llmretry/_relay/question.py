"""An SDK's request as a question: as it was written for its own model, and moved for any other."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .._attempt.attempt import Attempt
from .._base.errors import ConfigError, LLMError
from .._call.model import Model
from .._call.question import ModelRequest, Question
from .._call.route import Terms
from .._http.request import HttpRequest
from .._memory.ledger import Demand
from .._protocols.replies.reader import ResponseReader
from .._protocols.requests.body import Body, reasoning_level
from .moving import moved, post_to, renamed
from .readers import reader_for
from .request import SdkRequest


class Failed(NamedTuple):
    error: LLMError
    attempt: Attempt


class Relayed(Question):
    def __init__(self, request: SdkRequest, primary: Model, *, may_be_slow: bool) -> None:
        """With `may_be_slow`, the SDK's own model gets the wider start window."""
        self._request, self._primary, self._may_be_slow = request, primary, may_be_slow
        #: Each failure of the SDK's own model.
        self.failures: list[Failed] = []

    def request_for(self, model: Model) -> ModelRequest:
        request, primary = self._request, self._primary
        # A model that was given by a bare name is at the SDK's address, with the SDK's key.
        if model.connections is primary.connections and not model.endpoint.is_named:
            written = request.written if model is primary else renamed(request, model.endpoint)
            asked = _Passed(request, model, written.body, partial(_copy_of, written))
        else:
            body, headers = moved(request, primary.endpoint, model)
            post = partial(post_to, model.endpoint, request, body, headers)
            asked = _Passed(request, model, body, post)
            asked.may_renew = True
        if model is primary:
            asked.failures = self.failures
            if self._may_be_slow:
                asked.terms = asked.terms._replace(is_silent=True)
        return asked


class _Passed(ModelRequest):
    """The SDK's request to one model."""

    def __init__(
        self, request: SdkRequest, model: Model, body: Body, post: Callable[[], HttpRequest]
    ) -> None:
        self._request, self._model, self._body, self._post = request, model, body, post
        is_silent = model.endpoint.may_be_silent(request.expected)
        self.terms = Terms(request.effects, is_silent, request.is_flex)
        self.failures: list[Failed] = []
        self.may_renew = False
        self._demand: Demand | None = None

    def outgoing(self) -> HttpRequest:
        outgoing = self._post()
        outgoing.connect_timeout = self._request.written.connect_timeout
        return outgoing

    def reader(self, *, collect_events: bool) -> ResponseReader:
        return reader_for(self._request, self._model.endpoint)

    def demand(self) -> Demand:
        self._demand = self._demand or self._model.demand(self._body)
        return self._demand

    def replacement(self, error: LLMError, attempt: Attempt) -> ModelRequest | None:
        """Note the failure. If a credential of ours has expired, ask to be sent once more."""
        self.failures.append(Failed(error, attempt))
        if self.may_renew and self._model.endpoint.renew(error):
            self.may_renew = False
            return self
        return None

    def span_attributes(self) -> dict[str, object]:
        return {"gen_ai.request.reasoning.level": reasoning_level(self._body)}


def _copy_of(written: HttpRequest) -> HttpRequest:
    """Each attempt needs its own, because auth may change it."""
    for name, value in written.headers.items():
        if "\n" in value or "\r" in value:  # http.client's error would show the value, maybe a key
            raise ConfigError(f"The header {name} holds a line break. Remove it.")
    return HttpRequest(written.url, dict(written.headers), written.body)
