"""The requests of a Batch API, each run as a call: with its deadlines, retries and redaction."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import IO, Any, cast
from urllib.parse import urlsplit, urlunsplit

from ..._attempt.attempt import Attempt
from ..._attempt.redaction import Redactor
from ..._base.errors import Cancelled, LLMError, ProtocolError, RateLimited, TruncatedStream
from ..._base.reply import Json, Reply
from ..._call.effects import Effects
from ..._call.model import Model
from ..._call.question import ModelRequest, Question
from ..._call.route import Terms
from ..._call.runner import Runner
from ..._http.request import HttpRequest
from ..._memory.memory import Memory
from ..._protocols.framing.joiner import too_large
from ..._protocols.replies.progress import ReplyProgress
from ..._protocols.replies.reader import MAX_RESPONSE
from ..._protocols.requests.body import Body
from ..._protocols.requests.request import Request
from ..._protocols.values import json_text, parse_json
from ..stopping import Stopped
from .vendors import batch_api
from .vendors.base import Answered, Exchange, FileBody

# An upload's deadline grows with its size, as if it went at this many bytes a second.
_SLOWEST_UPLOAD = 100_000
# A gateway gives these when it has lost touch with the provider, which may have acted all the same.
_NO_REFUSALS = (408, 409, 499)
# OpenAI has been seen to say this of a file that was uploaded a moment before.
_FILE_NOT_THERE_YET = re.compile("cannot find file", re.IGNORECASE)
_MOST_REDIRECTS = 3


class Channel:
    """The way to one model's Batch API. Raises a ConfigError if it has none."""

    def __init__(self, model: Model, must_stop: Callable[[], bool]) -> None:
        self.model, self._must_stop = model, must_stop
        self.api = batch_api(model.endpoint, self._send)
        #: Whether the provider may have acted on the latest request.
        self.may_have_arrived = False
        #: The status of the latest response, or 0 if none came.
        self.status = 0
        self._last_sent: HttpRequest | None = None

    def redactor(self) -> Redactor:
        """Takes our secrets out of an error that a row or a batch reports."""
        return Redactor(self._last_sent)

    def time_to_send(self, size: int) -> float:
        """The longest that one attempt at a request of this size can take."""
        return (self.model.policy.request_timeout or float("inf")) + size / _SLOWEST_UPLOAD

    def _send(self, exchange: Exchange) -> Answered:
        """Raises `Stopped` within a second of when the run must stop."""
        self.may_have_arrived = False
        if self._must_stop():
            raise Stopped
        asked = _Exchanging(self.model, exchange, self._must_stop)
        runner = Runner([self._model_for(exchange)], asked, None, deliver=False, keep_answer=True)
        try:
            for _ in runner.events():
                if self._must_stop():
                    runner.cancel()
            reply = runner.result()
        except Cancelled:
            raise Stopped from None
        finally:
            self.may_have_arrived, self.status = asked.may_have_arrived, asked.status
            self._last_sent = asked.sent
        return Answered(asked.json, reply.headers, len(reply.attempts))

    def _model_for(self, exchange: Exchange) -> Model:
        """A Batch API has limits and outages of its own, so it shares no memory with live calls.

        A download is timed like a stream, so it may last for as long as bytes keep coming.
        """
        model, settings = self.model, {**self.model.settings, "hedge": False}
        for name in "request_timeout", "total_timeout":
            if isinstance(exchange.body, FileBody) and (limit := getattr(model.policy, name)):
                settings[name] = limit + len(exchange.body) / _SLOWEST_UPLOAD
        return replace(
            model.with_settings(settings),
            streaming=exchange.into is not None,
            memory=Memory(),
            limits={},
            priority=None,
        )


class _Exchanging(Question, ModelRequest):
    def __init__(self, model: Model, exchange: Exchange, must_stop: Callable[[], bool]) -> None:
        self.terms = Terms(Effects.WRITES if exchange.buys else Effects.NONE)
        self.json: Json = {}
        self.sent: HttpRequest | None = None
        self.may_have_arrived, self.status = False, 0
        self._endpoint, self._exchange, self._must_stop = model.endpoint, exchange, must_stop
        self._path = exchange.path
        self._redirects = 0
        self._may_renew = True

    def request_for(self, model: Model) -> ModelRequest:
        return self

    def outgoing(self) -> HttpRequest:
        exchange, base = self._exchange, self._endpoint.base
        body = json_text(exchange.body).encode() if type(exchange.body) is dict else exchange.body
        sent = self._endpoint.outgoing(Request("", {}), cast("Body", body or b""), False)
        path, _, query = self._path.partition("?")
        query = f"{base.query}&{query}".strip("&")
        sent.method = exchange.method
        sent.url = urlunsplit((base.scheme, base.netloc, path, query, ""))
        sent.headers.update(exchange.headers)
        self.sent, self.may_have_arrived, self.status = sent, True, 0
        return sent

    def span_attributes(self) -> dict[str, object]:
        return {"gen_ai.operation.name": "batch", "gen_ai.request.stream": None}

    def reader(self, *, collect_events: bool) -> "_Receiver":
        return _Receiver(self._exchange.into, self._must_stop)

    def result(self, reply: Reply, attempt: Attempt) -> Reply:
        self.status = attempt.status or 0
        data = cast("_Receiver", attempt.reader).data.strip()
        if self._exchange.into is None and (data or self._exchange.method == "GET"):
            if data[:1] not in b"{":
                raise ProtocolError(
                    "The response is not JSON, so this is no Batch API. Check base_url."
                )
            try:
                self.json = parse_json(data)
            except ValueError:
                raise TruncatedStream("The Batch API's response was cut off.") from None
        return reply

    def replacement(self, error: LLMError, attempt: Attempt) -> ModelRequest | None:
        self.status = status = attempt.status or 0
        is_refused = (300 <= status < 500 and status not in _NO_REFUSALS) or status == 501
        self.may_have_arrived = not is_refused and (attempt.may_have_been_accepted or status > 0)
        if self._exchange.buys:
            if self.may_have_arrived:
                error.transient = False
                return None
            if isinstance(error, RateLimited) and not error.retry_after:
                error.transient = False  # the queue is full, and a short wait will not empty it
            error.transient |= bool(_FILE_NOT_THERE_YET.search(error.args[0]))
        elif self._exchange.into and status == 404:
            error.transient = True  # results can be named a moment before they are there
        if self._may_renew and self._endpoint.renew(error):
            self._may_renew = False
            return self
        return self if 300 <= status < 400 and self._follow(attempt) else None

    def _follow(self, attempt: Attempt) -> bool:
        """Gemini redirects a download. Only a redirect within the origin is followed."""
        target, base = urlsplit(attempt.headers.get("location", "")), self._endpoint.base
        self._redirects += 1
        if (
            self._exchange.into is None
            or self._redirects > _MOST_REDIRECTS
            or (target.scheme, target.netloc) not in (("", ""), (base.scheme, base.netloc))
            or not target.path.startswith("/")
        ):
            return False
        self._path = f"{target.path}?{target.query}"
        return True


class _Receiver:
    """A `ResponseReader` that keeps the body as it is, in memory or in a file."""

    def __init__(self, file: IO[bytes] | None, must_stop: Callable[[], bool]) -> None:
        self.progress = ReplyProgress()
        self.data = bytearray()
        self._file, self._must_stop = file, must_stop
        if file:
            file.seek(0)
            file.truncate()

    def feed(self, data: bytes) -> None:
        if not self._file:
            self.data += data
            if len(self.data) > MAX_RESPONSE:
                raise too_large("The response", MAX_RESPONSE)
        elif self._must_stop():  # `_send` gets no chance to check this while bytes arrive
            raise Cancelled
        else:
            self._file.write(data)
            self.progress.payload()

    def finish(self) -> None:
        pass

    def take(self) -> Sequence[Any]:
        return ()

    def result(self, fault: LLMError | None) -> Reply:
        if fault:
            raise fault
        return Reply()

    def partial(self) -> Reply:
        return Reply()

    def answer(self) -> str:
        return ""
