"""Readers that hand over the server's own bytes, while our decoders judge what the bytes say."""

from collections.abc import Sequence

from .._base.errors import (
    BrokenToolCall,
    EmptyCompletion,
    LLMError,
    ProtocolError,
    TruncatedStream,
)
from .._base.reply import Json, Reply, Usage
from .._protocols.failures.reports import from_report
from .._protocols.framing.joiner import object_in, too_large
from .._protocols.replies.builder import ReplyBuilder
from .._protocols.replies.endings import Ending
from .._protocols.replies.progress import ReplyProgress
from .._protocols.replies.reader import MAX_RESPONSE, Reader
from .._providers.endpoint import Endpoint
from .choices import AllChoices
from .events import EventCutter, end_mark_at
from .request import RelayedRequest


class LastPiece(bytes):
    """The bytes from a stream's end mark on. Whoever is given them may stop reading."""


class _GenerationReader:
    """Judges a generation. It accepts all that an SDK can read, even if a `Reply` cannot."""

    def __init__(self, endpoint: Endpoint, request: RelayedRequest) -> None:
        self._request = request
        self._framer = AllChoices(request)
        self._builder = ReplyBuilder(b"", collect_events=False)
        self._reader = Reader(
            endpoint.protocol, endpoint.traits, request, self._builder, self._framer
        )
        self.progress = self._reader.progress
        self.partial, self.answer = self._reader.partial, self._reader.answer
        self._is_accepted = False

    def result(self, fault: LLMError | None) -> Reply:
        self._reader.check_ended(fault)
        try:
            reply = self._reader.result(fault)
        except LLMError as error:
            if self._is_failure(error):
                raise
            reply = self._reader.partial()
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
        return reply

    def _is_failure(self, error: LLMError) -> bool:
        """Whether what a `Reply` cannot be made from is no use to the SDK's user either."""
        builder, progress = self._builder, self.progress
        if builder.ending is Ending.FAILURE:
            return True
        if self._request.choices > 1 and progress.outputs:  # only the first was decoded
            return False
        if isinstance(error, EmptyCompletion):
            is_unexplained = error.transient and not progress.provider_tool_began
            return is_unexplained or self._may_have_lost_a_call()
        if isinstance(error, BrokenToolCall) and builder.ending is not Ending.BAD_CALL:
            return error.transient or (builder.ending is Ending.LENGTH and bool(builder.calls))
        return False

    def _may_have_lost_a_call(self) -> bool:
        """Gemini leaves out a call that the token limit has cut, so that nothing at all comes."""
        if self._request.protocol_name != "gemini" or self._builder.ending is not Ending.LENGTH:
            return False
        progress = self.progress
        return not (progress.outputs or progress.blanks or self.partial().usage.reasoning_tokens)


class StreamReader(_GenerationReader):
    """Passes events on from the first output. The end mark waits until the answer is accepted."""

    def __init__(self, endpoint: Endpoint, request: RelayedRequest) -> None:
        super().__init__(endpoint, request)
        # Google's SDK fails on a comment.
        self._events = EventCutter(drops_comments=request.protocol_name == "gemini")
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
        if self._framer.is_plain or not (
            self.progress.outputs or self.progress.provider_tool_began
        ):
            return ()
        ready, self._ready = self._ready, []
        return ready

    def _add(self, lines: bytes) -> None:
        is_over = self.progress.ended and self._builder.ending is not None
        ends_in_object = is_over and self._request.protocol_name != "chat"  # whose mark is [DONE]
        at = 0 if self._last else end_mark_at(lines, in_last_object=ends_in_object)
        if at is not None:
            self._last.append(lines[at:])
            lines = lines[:at]
        if lines:
            self._ready.append(lines)


class PlainReader(_GenerationReader):
    """Passes a plain answer on, once it is accepted."""

    def __init__(self, endpoint: Endpoint, request: RelayedRequest) -> None:
        super().__init__(endpoint, request)
        self._reads: list[bytes] = []
        self._size = 0
        self._decoded = 0  # how many of the reads

    def feed(self, data: bytes) -> None:
        self._reads.append(data)
        self._size += len(data)
        # A document is parsed fastest in one piece, so wait for a read that may end it.
        if data.rstrip().endswith(b"}") or self._size > MAX_RESPONSE:
            self._decode()

    def finish(self) -> None:
        self._decode()
        self._reader.finish()

    def take(self) -> Sequence[bytes]:
        return self._reads

    def _decode(self) -> None:
        reads, self._decoded = self._reads[self._decoded :], len(self._reads)
        self._reader.feed(b"".join(reads))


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
