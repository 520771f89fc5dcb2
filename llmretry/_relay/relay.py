"""Runs an SDK's request as one of our calls, and turns the outcome back into an HTTP response."""

import json
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import urljoin

from .._base.errors import (
    AuthError,
    BadRequest,
    ConfigError,
    ContextOverflow,
    LLMError,
    QuotaExceeded,
    RateLimited,
    Timeout,
)
from .._base.events import Done
from .._base.policy import Policy
from .._base.status_line import StatusLine
from .._call.model import Connections, Model, account_headers
from .._call.question import ModelRequest, Question
from .._call.route import Terms
from .._call.runner import OnEvent, Runner
from .._http.options import ConnectionOptions
from .._http.request import HttpRequest, split_url
from .._memory.ledger import Demand
from .._memory.memory import Memory
from .._protocols.base import ProtocolName
from .._protocols.replies.reader import ResponseReader
from .._providers.endpoint import resolve
from .readers import DocumentReader, LastPiece, PlainReader, StreamReader
from .request import RelayedRequest

#: The deadline of a plain request for which the SDK has no timeout. It is the other SDKs' default.
_NO_SDK_TIMEOUT = 600.0
# The parts of a query that choose only the form of the answer.
_MODES = ("alt=sse", "beta=true")
# They describe the body as it travelled, and we hand it over decoded.
_FRAMING_HEADERS = ("content-encoding", "content-length", "transfer-encoding")
# The status that stands for a failure to which the server gave none. Any other is a 502.
_STATUSES: dict[type[LLMError], int] = {
    Timeout: 504,
    RateLimited: 429,
    QuotaExceeded: 429,
    AuthError: 401,
    BadRequest: 400,
    ContextOverflow: 400,
    ConfigError: 400,
}


class _AsWritten(Question, ModelRequest):
    """A request that builds nothing, because the SDK has built it."""

    def __init__(self, request: RelayedRequest, model: Model) -> None:
        self._request, self._model = request, model
        self.terms = Terms(request.effects, model.endpoint.may_be_silent(request), request.flex)

    def request_for(self, model: Model) -> ModelRequest:
        return self

    def outgoing(self) -> HttpRequest:
        written = self._request.outgoing
        for name, value in written.headers.items():
            if "\n" in value or "\r" in value:  # http.client would quote it, and it may be a key
                raise ConfigError(f"The header {name} holds a line break. Remove it.")
        # A copy, because auth may change each attempt's.
        return HttpRequest(written.url, dict(written.headers), written.body)

    def reader(self, *, collect_events: bool) -> ResponseReader:
        request, endpoint = self._request, self._model.endpoint
        if not request.generates:
            return DocumentReader(endpoint.model)
        return (StreamReader if request.streaming else PlainReader)(endpoint, request)

    def demand(self) -> Demand:
        return self._model.demand(self._request.outgoing.body)


class RelayedResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    #: All of it, or a stream that raises an `LLMError` if it fails, and hangs up if it is closed.
    body: "bytes | BodyStream"


class Relay:
    def __init__(
        self,
        options: ConnectionOptions,
        settings: Mapping[str, Any],
        on_event: OnEvent | None,
        progress: bool,
    ) -> None:
        Policy(**settings)  # a wrong setting is refused now
        self._connections, self._memory = Connections(options), Memory()
        self._settings = settings
        self._on_event = on_event
        self._progress = progress
        self._model = lru_cache(maxsize=64)(self._new_model)

    def answer(self, request: RelayedRequest, sdk_timeout: float | None) -> RelayedResponse:
        """Wait for the first payload or the whole plain answer, through any retries."""
        model = self._model(
            _address(request.outgoing.url),
            request.protocol_name,
            request.model,
            _account(request.outgoing.headers),
            request.streaming,
            sdk_timeout or _NO_SDK_TIMEOUT,
        )
        call = Runner(
            [model],
            _AsWritten(request, model),
            self._on_event,
            deliver=True,
            retries_shown=self._progress,
        )
        events: Generator[Any, None, None] = call.events()
        if self._progress:
            events = StatusLine(bytes | Done).following(events)
        body = BodyStream(call, events)
        try:
            whole = body.wait() if request.streaming else b"".join(body)
        except LLMError as error:
            if not call.failed_with(error):  # it came from on_event
                raise
            return _failure(request, call, error)
        attempt = call.deciding.attempt if call.deciding else None
        assert attempt is not None and attempt.status is not None
        return RelayedResponse(attempt.status, _decoded(attempt.headers), whole)

    def close(self) -> None:
        self._connections.close()

    def _new_model(
        self,
        address: str,
        protocol: ProtocolName,
        name: str,
        account: tuple[tuple[str, str], ...],
        streaming: bool,
        timeout: float,
    ) -> Model:
        endpoint = replace(resolve(name, protocol, address), extra_headers=dict(account))
        settings = {"request_timeout": timeout, **self._settings}
        return Model(
            endpoint, self._connections, self._memory, streaming, settings, Policy(**settings)
        )


class BodyStream:
    """The bytes of a call's answer."""

    def __init__(self, call: Runner, events: Generator[Any, None, None]) -> None:
        self._call = call
        self._events = events
        self._first = b""

    def wait(self) -> "BodyStream":
        """Block until there is something to hand over, or raise the error before it."""
        self._first = next((event for event in self._events if isinstance(event, bytes)), b"")
        return self

    def __iter__(self) -> Iterator[bytes]:
        last = b""
        for event in chain([self._first], self._events):
            if type(event) is bytes:
                yield event
            elif type(event) is LastPiece:  # an SDK closes at the end mark, so end the call first
                last = event
        self._call.result()  # which raises if another thread has closed this stream
        yield last

    def close(self) -> None:
        self._call.close()


def _address(url: str) -> str:
    """The origin and any part of the query that may say who is asking."""
    query = url.partition("?")[2].split("&")
    return f"{split_url(url)[0]}?{'&'.join(part for part in query if part not in _MODES)}"


def _account(headers: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """Who is asking, without what changes with each request: cookies, and a signature's digest."""
    named = account_headers(headers)
    return tuple((name, value.partition(", Sign")[0]) for name, value in named if name != "cookie")


def _failure(request: RelayedRequest, call: Runner, error: LLMError) -> RelayedResponse:
    """The server's own error response if it gave one, and otherwise one that says what happened.

    Raising would make an SDK send the request again. A response can tell it not to.
    """
    attempt = call.deciding.attempt if call.deciding else None
    headers = {**_decoded(attempt.headers if attempt else {}), "x-should-retry": "false"}
    sent = (attempt and attempt.status) or 0
    if attempt and (sent >= 400 or (sent in (307, 308) and _stays_at_origin(request, headers))):
        return RelayedResponse(sent, headers, attempt.error_body)
    usual = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 502)
    status = getattr(error, "status", None) or usual
    code = getattr(error, "code", None)
    kind = code or type(error).__name__  # each SDK looks for it under a name of its own
    report = {"message": str(error), "type": kind, "status": kind, "code": code or status}
    headers["content-type"] = "application/json"
    if retry_after := getattr(error, "retry_after", None):
        headers["retry-after"] = f"{retry_after:.3f}"
    return RelayedResponse(status, headers, json.dumps({"type": "error", "error": report}).encode())


def _stays_at_origin(request: RelayedRequest, headers: Mapping[str, str]) -> bool:
    """Whether a redirect is safe for the SDK to follow. Another origin would be sent the key."""
    url = request.outgoing.url
    try:
        return split_url(urljoin(url, headers["location"]))[0] == split_url(url)[0]
    except (KeyError, ValueError):
        return False


def _decoded(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name not in _FRAMING_HEADERS}
