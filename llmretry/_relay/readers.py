"""Readers that hand over the server's own bytes, while our decoders judge what the bytes say."""

from collections.abc import Sequence

from .._base.errors import (
    BrokenToolCall,
    ConnectionFailed,
    EmptyCompletion,
    LLMError,
    ProtocolError,
    Timeout,
    TruncatedStream,
)
from .._base.reply import Json, Reply, Usage
from .._protocols.failures.reports import from_report
from .._protocols.framing.joiner import object_in, too_large
from .._protocols.replies.builder import ReplyBuilder
from .._protocols.replies.endings import Ending
from .._protocols.replies.progress import ReplyProgress
from .._protocols.replies.reader import MAX_RESPONSE, Reader, ResponseReader
from .._providers.endpoint import Endpoint
from .._providers.rows import PROVIDERS
from .bedrock import Rewriter
from .choices import AllChoices
from .events import EventCutter, end_mark_at
from .request import SdkRequest

_LONG_ANSWER = 1 << 16


class LastPiece(bytes):
    """The bytes from a stream's end mark on. Whoever is given them may stop reading."""


class _Unshown(ReplyBuilder):
    """Its text is only judged, since the SDK is given the server's own bytes."""

    @property
    def has_text(self) -> bool:
        return any(piece and not piece.isspace() for piece in self.texts)

    def _paired(self, piece: str) -> str:
        return piece  # looking for half a character would copy a long answer


def reader_for(request: SdkRequest, endpoint: Endpoint) -> ResponseReader:
    """What reads `endpoint`'s response to one attempt."""
    if not request.has_answer:
        return DocumentReader(endpoint.model)
    if not request.streaming:
        return PlainReader(endpoint, request)
    if request.target.is_bedrock or (endpoint.cloud and endpoint.provider is PROVIDERS["bedrock"]):
        return RewritingReader(endpoint, request)
    return StreamReader(endpoint, request)


class _GenerationReader:
    """Judges a generation. It accepts what ended as the server meant it to, if an SDK can read it.

    That includes some responses for which a `Client` raises, such as a tool call that was cut.
    """

    def __init__(
        self, endpoint: Endpoint, request: SdkRequest, framer: AllChoices | Rewriter | None = None
    ) -> None:
        self._request = request
        self._framer = framer or AllChoices(request)
        self._builder = _Unshown(b"", collect_events=False)
        self._reader = Reader(
            endpoint.protocol, endpoint.traits, request.expected, self._builder, self._framer
        )
        self.progress = self._reader.progress
        self.partial, self.answer = self._reader.partial, self._reader.answer
        self._is_accepted = False

    def result(self, fault: LLMError | None) -> Reply:
        self._reader.check_ended(fault)
        builder = self._builder
        if builder.ending is not Ending.STOP or builder.calls or not builder.has_text:
            try:
                self._reader.result(fault)
            except LLMError as error:
                if self._is_failure(error):
                    raise
        if self._request.streaming and self._framer.is_plain:
            raise ProtocolError(
                "The server answered a streamed request with one JSON document, which the SDK "
                "would read as an empty stream. Call it without streaming."
            )
        if not (self._request.streaming or self._framer.is_plain):
            raise ProtocolError(
                "The server answered a plain request with a stream, which the SDK cannot read. "
                "Call it with streaming."
            )
        self._is_accepted = True
        return self._reader.partial()

    def _is_failure(self, error: LLMError) -> bool:
        """Whether the SDK should get an error for this response too."""
        request, builder, progress = self._request, self._builder, self.progress
        if builder.ending is Ending.FAILURE:
            return True
        if request.choices > 1 and progress.outputs:  # only the first was decoded
            return False
        if isinstance(error, EmptyCompletion):
            is_done = builder.raw_finish_reason == "end_turn" and request.ends_with_a_tools_result
            is_meant = is_done or builder.ending is Ending.PAUSE or progress.provider_tool_began
            return error.transient and not is_meant
        if isinstance(error, BrokenToolCall) and builder.ending is not Ending.BAD_CALL:
            # An SDK hands on arguments that come as text, and its user may handle bad ones.
            come_as_text = request.protocol in ("chat", "responses") or (
                request.protocol == "anthropic" and request.streaming
            )
            return error.transient and not (builder.ending and come_as_text)
        return False

    @property
    def _may_pass_on(self) -> bool:
        """Whether the stream has output. Until then it is held back, so that it can be retried."""
        progress = self.progress
        return not self._framer.is_plain and bool(progress.outputs or progress.provider_tool_began)


class StreamReader(_GenerationReader):
    """Passes events on from the first output. The end mark waits until the answer is accepted."""

    def __init__(self, endpoint: Endpoint, request: SdkRequest) -> None:
        super().__init__(endpoint, request)
        # Google's SDK fails on a comment.
        self._events = EventCutter(drops_comments=request.protocol == "gemini")
        self._ready: list[bytes] = []
        self._last: list[bytes] = []  # from the end mark on

    def feed(self, data: bytes) -> None:
        lines = self._events.feed(data)
        try:
            self._reader.feed(data)
        except LLMError:  # an error event goes to the SDK too, which raises its own error for it
            self._add(lines + self._events.finish())
            raise
        self._add(lines + self._events.finish() if self.progress.ended else lines)

    def finish(self) -> None:
        try:
            self._reader.finish()
        finally:
            self._add(self._events.finish())

    def take(self) -> Sequence[bytes]:
        if self._is_accepted:
            return [b"".join(self._ready), LastPiece(b"".join(self._last))]
        if not self._may_pass_on:
            return ()
        ready, self._ready = self._ready, []
        return ready

    def _add(self, lines: bytes) -> None:
        is_over = self.progress.ended and self._builder.ending is not None
        ends_in_object = is_over and self._request.protocol != "chat"  # whose mark is [DONE]
        at = 0 if self._last else end_mark_at(lines, in_last_object=ends_in_object)
        if at is not None:
            self._last.append(lines[at:])
            lines = lines[:at]
        if lines:
            self._ready.append(lines)


class RewritingReader(_GenerationReader):
    """A `StreamReader` for when the server or the SDK is Bedrock's, whose streams are binary."""

    def __init__(self, endpoint: Endpoint, request: SdkRequest) -> None:
        self._rewriter = Rewriter(to_binary=request.target.is_bedrock)
        super().__init__(endpoint, request, self._rewriter)

    def feed(self, data: bytes) -> None:
        self._reader.feed(data)

    def finish(self) -> None:
        self._reader.finish()

    def take(self) -> Sequence[bytes]:
        if not (self._is_accepted or self._may_pass_on):
            return ()
        ready = self._rewriter.take()
        return [*ready, LastPiece(self._rewriter.end_mark)] if self._is_accepted else ready


class PlainReader(_GenerationReader):
    """Passes a plain answer on, once it is accepted.

    A short one is decoded as soon as it may be whole, in case the server leaves the body open.
    A long one is decoded on the caller's thread, which can reuse memory that the SDK has freed.
    """

    def __init__(self, endpoint: Endpoint, request: SdkRequest) -> None:
        super().__init__(endpoint, request)
        self._reads: list[bytes] = []
        self._decoded: list[bytes] = []
        self._size = 0
        self._is_over = False

    def feed(self, data: bytes) -> None:
        self._reads.append(data)
        self._size += len(data)
        if self._size > MAX_RESPONSE:
            raise too_large("The response", MAX_RESPONSE)
        if self._size < _LONG_ANSWER and data.rstrip().endswith(b"}"):
            self._decode()

    def finish(self) -> None:
        self._is_over = True

    def result(self, fault: LLMError | None) -> Reply:
        if isinstance(fault, Timeout | ConnectionFailed | TruncatedStream | None):
            self._decode()
            if self._is_over:
                self._reader.finish()
            fault = None if self.progress.ended else fault
        return super().result(fault)

    def take(self) -> Sequence[bytes]:
        return self._decoded

    def _decode(self) -> None:
        if self._reads:
            self._decoded.append(b"".join(self._reads))
            self._reads.clear()
            self._reader.feed(self._decoded[-1])


class DocumentReader:
    """Passes on any one JSON object that is not an error, such as a list of embeddings."""

    def __init__(self, model: str) -> None:
        self.progress = ReplyProgress()
        self._model = model
        self._body = bytearray()

    def feed(self, data: bytes) -> None:
        self._body += data
        if len(self._body) > MAX_RESPONSE:
            raise too_large("The response", MAX_RESPONSE)

    def finish(self) -> None:
        pass

    def take(self) -> Sequence[bytes]:
        return [bytes(self._body)]

    def result(self, fault: LLMError | None) -> Reply:
        if fault:
            raise fault
        if (document := object_in(self._body)) is None:
            if bytes(self._body.lstrip()[:1]) not in (b"", b"{"):
                raise ProtocolError("The response is not JSON. Check the SDK's base URL.")
            raise TruncatedStream("The response ended before its JSON did. Try again.")
        if document.get("error"):
            raise from_report(document)
        return Reply(model=self._model, usage=_usage_in(document))

    def partial(self) -> Reply:
        return Reply(model=self._model)

    def answer(self) -> str:
        return ""


def _usage_in(document: Json) -> Usage:
    usage = document.get("usage")
    tokens = usage.get("prompt_tokens") if isinstance(usage, dict) else None
    return Usage(tokens) if isinstance(tokens, int) else Usage()
