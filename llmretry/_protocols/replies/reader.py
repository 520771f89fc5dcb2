"""One response body, from bytes to a `Reply` or an error.

Two questions are kept apart. `Reader.check_ended` asks whether the response ended properly, and
`acceptance` asks whether what it held can be returned as a `Reply`.
"""

import re
import typing
from collections.abc import Iterable, Sequence

from ..._base.errors import (
    Cancelled,
    ConnectionFailed,
    LLMError,
    ProtocolError,
    ProviderError,
    TruncatedStream,
)
from ..._base.reply import Json, Reply, ToolCall
from ..base import Protocol
from ..failures.reports import from_report
from ..framing.joiner import Frame, Mark, malformed, too_large
from ..framing.text import Framer, TextFramer
from ..requests.messages import assistant_message
from ..requests.traits import Traits
from ..values import excerpt, json_safe
from .acceptance import accepted_calls, finish_reason, whole_calls
from .builder import ReplyBuilder
from .calls import PendingCall
from .endings import Ending
from .expected import Expected
from .legs import Checkpoint
from .progress import ReplyProgress, Stop

MAX_RESPONSE = 256 << 20

# What indexing into a frame of the wrong shape raises.
_WRONG_SHAPE = (AttributeError, LookupError, TypeError, ValueError, RecursionError)
_ERROR_LINE = r"(?i)\W{0,3}(\w{0,40}(error|exception)|fatal|internal server error)\b"
_PIECE_OF_JSON = r'"\s?:\s?["{\[]|["\]}]\s?}'


class ResponseReader(typing.Protocol):
    """What an attempt is handed to read the body of a 2xx. It has no socket, clock or thread."""

    @property
    def progress(self) -> ReplyProgress:
        """How far the reply has come."""

    def feed(self, data: bytes) -> None:
        """Take the next read of the body. Raises the error that it shows."""

    def finish(self) -> None:
        """Take the end of the body, clean or broken. Raises the error that it shows."""

    def take(self) -> Sequence[typing.Any]:
        """Remove and return the output that has not been handed over."""

    def result(self, fault: LLMError | None) -> Reply:
        """The whole reply, or raise why there is none. `fault` ended the response, if one did."""

    def partial(self) -> Reply:
        """What has come so far. Its ``request_id`` is the id that the body gives the answer."""

    def answer(self) -> str:
        """The reply's text without any commentary before it, to be parsed as typed output."""


class Reader:
    """The `ResponseReader` for a `Reply`. Asking for its result changes nothing."""

    def __init__(
        self,
        protocol: Protocol,
        traits: Traits,
        request: Expected,
        builder: ReplyBuilder,
        framer: Framer | None = None,
    ) -> None:
        self.builder = builder
        self.progress = builder.progress
        self.take = builder.take
        self._protocol = protocol
        self._traits = traits
        self._framer = framer or TextFramer()
        self._decoder = protocol.decoder(builder, request)
        self._size = 0
        self._is_cut = False
        if not traits.heartbeats:
            self.progress.expect_no_heartbeats()

    def go_on_from(self, checkpoint: Checkpoint) -> None:
        """Begin with the answer that earlier responses gave. `take` then returns its events."""
        self._decoder.replay(checkpoint)
        self._decoder.flush()
        self.progress.begin_leg()

    def checkpoint(self, *, may_drop_output: bool) -> Checkpoint | None:
        """Where another request can go on from, unless a finish reason has ended the answer."""
        if self.builder.ending not in (None, Ending.CONTINUE):
            return None
        return self._decoder.checkpoint(may_drop_output=may_drop_output)

    def feed(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > MAX_RESPONSE:
            raise too_large("The response", MAX_RESPONSE)
        if data and not self.progress.ended:
            self._decode(self._framer.feed(data))

    def finish(self) -> None:
        if not self.progress.ended:
            self._decode(self._framer.finish())
        if not self.progress.ended:
            self._decoder.flush()
            self.progress.stop(Stop.CLOSE)

    def answer(self) -> str:
        return self._decoder.answer()

    def check_ended(self, fault: LLMError | None) -> None:
        """Raise unless the response ended properly, whatever it held and whatever its reason.

        An empty body passes. It is reported as an empty answer, and not as one that was cut.
        """
        progress, recognized = self.progress, self._decoder.recognized
        is_explained = isinstance(fault, Cancelled | ProviderError)
        if not is_explained and (failure := self._decoder.suspected_failure()):
            raise failure
        is_break = isinstance(fault, ConnectionFailed | TruncatedStream) and fault.transient
        if fault and not (is_break and progress.is_whole(broken=True)):
            raise fault
        if not recognized and progress.unread and not self._is_cut:
            raise self._foreign(f"begins {progress.unread!r}")
        if not progress.is_whole(broken=is_break) and (recognized or self._is_cut):
            said = f", after {progress.unread!r}" if progress.unread else ""
            raise TruncatedStream(
                f"The response ended before the answer did{said}. "
                "If this repeats, look for a gateway or proxy that cuts long responses."
            )

    def result(self, fault: LLMError | None) -> Reply:
        self.check_ended(fault)
        calls = accepted_calls(self._decoder)
        try:
            return self._reply(calls, json_safe(self._decoder.native(calls)))
        except _WRONG_SHAPE as error:
            if self.builder.ending is Ending.LENGTH:
                return self._reply(calls, None)  # a block that the limit cut off cannot go back
            raise self._foreign("has a block of the wrong shape") from error

    def partial(self) -> Reply:
        """What came before a failure, with only the tool calls that are whole."""
        calls = whole_calls(self._decoder, ended_normally=False)
        return self._reply({call: found for call, found in calls if found is not None}, None)

    def _decode(self, frames: Iterable[Frame]) -> None:
        progress, feed = self.progress, self._decoder.feed
        try:
            for frame in frames:
                if type(frame) is dict:
                    feed(frame)
                else:
                    self._decode_other(frame)
                if progress.ended:
                    return
        except _WRONG_SHAPE as error:
            raise self._foreign("has an event of the wrong shape") from error

    def _decode_other(self, frame: Frame) -> None:
        decoder, progress = self._decoder, self.progress
        if frame is Mark.DONE:
            decoder.flush()
            if decoder.is_midway():
                progress.cannot_read("[DONE]")
            progress.end()
        elif frame is Mark.PLAIN:
            decoder.expect_document()
        elif frame is Mark.CUT:
            self._is_cut = True
            progress.stop(Stop.CUT)
        elif isinstance(frame, LLMError):
            raise frame
        elif isinstance(frame, str):
            if re.match(_ERROR_LINE, frame):
                raise from_report(frame)
            if frame.startswith("<") and not decoder.recognized:  # a web page
                raise self._foreign(f"begins {excerpt(frame)!r}")
            if re.search(_PIECE_OF_JSON, frame):  # a frame that has lost its start
                raise malformed()
            progress.cannot_read(excerpt(frame))

    def _foreign(self, symptom: str) -> ProtocolError:
        return ProtocolError(
            f"The response {symptom}, so it is not the {self._protocol.name} protocol. "
            "Check base_url and protocol."
        )

    def _reply(self, calls: dict[PendingCall, Json], native: object) -> Reply:
        builder, decoder = self.builder, self._decoder
        text = "".join(builder.texts)
        tool_calls = [ToolCall(call.id, call.name, arguments) for call, arguments in calls.items()]
        return Reply(
            text=text,
            reasoning="".join(builder.thoughts),
            tool_calls=tool_calls,
            finish_reason=finish_reason(builder, has_calls=bool(calls)),
            raw_finish_reason=builder.raw_finish_reason,
            usage=decoder.usage(),
            model=self._traits.model,
            served_model=builder.served_model,
            request_id=builder.request_id,
            message=assistant_message(text, tool_calls, native, self._traits.origin),
        )
