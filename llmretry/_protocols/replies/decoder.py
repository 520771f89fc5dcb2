"""What the four decoders share."""

import re
from abc import ABC, abstractmethod

from ..._base.errors import BrokenToolCall, LLMError
from ..._base.reply import Json, Usage
from ..failures.reports import from_report, is_report, looks_like_a_report
from ..framing.joiner import HEARTBEAT
from ..values import excerpt, json_safe
from .builder import ReplyBuilder
from .calls import PendingCall
from .endings import reads_as_failure
from .expected import Expected
from .legs import Checkpoint

# A frame with no content is harmless if its type or one of its keys names a heartbeat or a bill.
_HARMLESS = rf"(?i)(?<![a-z])({HEARTBEAT})|usage|cost|credits|billing|metrics|timings"
#: The keys that any frame may have, and that say nothing of the answer.
ENVELOPE = {
    *("id", "object", "created", "model", "provider", "system_fingerprint", "service_tier"),
    *("obfuscation", "time", "timestamp", "responseId", "modelVersion", "createTime", "citations"),
}


class Decoder(ABC):
    """Writes the frames of one response to a builder.

    A decoder indexes into frames freely. Its reader reports a frame of the wrong shape.
    """

    def __init__(self, builder: ReplyBuilder, request: Expected) -> None:
        self.builder = builder
        self.progress = builder.progress
        self.request = request
        #: Whether any frame so far was in this protocol.
        self.recognized = False
        #: The provider's own report of usage.
        self.raw_usage: Json = {}
        self._is_plain = False
        self._suspect: tuple[Json, int] | None = None  # a frame, and the count of outputs then

    @abstractmethod
    def feed(self, frame: Json) -> None:
        """Decode a stream's event or a whole plain answer. Raises the error that it reports."""

    @abstractmethod
    def usage(self) -> Usage:
        """The counts reported so far."""

    @abstractmethod
    def native(self, calls: dict[PendingCall, Json]) -> object:
        """What must go back in the next request, or None if the text and the calls say it all.

        `calls` are the reply's tool calls, with their arguments.
        """

    def expect_document(self) -> None:
        """Note that the body is plain JSON, so that its first frame may be the whole answer."""
        self._is_plain = True

    def flush(self) -> None:
        """Write to the builder what was held back in case more came."""
        self.builder.release_calls()

    def is_midway(self) -> bool:
        """Whether the protocol shows that more must come, whatever a gateway's [DONE] says."""
        return False

    def call_fault(self) -> LLMError | None:
        """The error for a tool call that came, and that is not among the builder's calls."""
        return None

    def checkpoint(self, *, may_drop_output: bool) -> Checkpoint | None:
        """The last place from which the server can go on, on a protocol that has such places.

        Output that followed that place would come again, so it must be safe to drop.
        """
        return None

    def replay(self, checkpoint: Checkpoint) -> None:
        """Write the answer up to `checkpoint` to the builder."""
        raise NotImplementedError

    def suspected_failure(self) -> LLMError | None:
        """The error in a frame that looked like a report, unless the answer went on after it.

        Such a frame may be about something else, such as one search that failed.
        """
        if self._suspect and self._suspect[1] == self.progress.outputs:
            return from_report(self._suspect[0])
        return None

    def answer(self) -> str:
        """The part of the text that answers the request."""
        return "".join(self.builder.texts)

    def _failure(self, frame: Json) -> LLMError:
        self._report_usage(frame.get("usage"))
        return from_report(frame)

    def _unknown(self, frame: Json) -> None:
        """Take a frame that has none of the protocol's content."""
        self._check_for_trouble(frame)
        keys = {key for key, value in frame.items() if value} - ENVELOPE
        names = [*keys, *(str(frame.get(key)) for key in ("type", "event", "object"))]
        if keys and not re.search(_HARMLESS, " ".join(names)):
            self.progress.cannot_read(excerpt(frame))

    def _check_for_trouble(self, frame: Json) -> None:
        """Look for a report of a failure in a frame that has no output."""
        if is_report(frame):
            raise self._failure(frame)
        if looks_like_a_report(frame):
            self._report_usage(frame.get("usage"))
            self._suspect = frame, self.progress.outputs
            self.progress.cannot_read(excerpt(frame))
        said = [frame[key] for key in frame if key not in ENVELOPE and type(frame[key]) is str]
        message = frame.get("message")
        if (
            any(map(reads_as_failure, said))
            or (message and not re.fullmatch(HEARTBEAT, str(message), re.IGNORECASE))
            or frame.get("error") == {}
        ):
            self.progress.cannot_read(excerpt(frame))

    def _report_usage(self, usage: object) -> None:
        """Every report is a running total, so it overwrites the one before."""
        if isinstance(usage, dict):
            self.raw_usage.update({key: value for key, value in usage.items() if value is not None})

    def _safe_usage(self) -> Json:
        """A copy of the provider's report that any JSON writer can carry."""
        copy: Json = json_safe(self.raw_usage, 20)
        return copy

    def _count(self, *places: str) -> int | None:
        """The first count that was reported at one of these places, such as "details.cached"."""
        for place in places:
            group, _, name = place.rpartition(".")
            counts = self.raw_usage.get(group) if group else self.raw_usage
            value = counts.get(name) if type(counts) is dict else None
            if type(value) is int or (type(value) is float and value.is_integer()):
                return int(value)
        return None

    def _first_answer(self, answers: list[Json]) -> Json | None:
        """``extra_body`` has asked for several answers. Pick this frame's part of the first one."""
        if any(answer.get("index") for answer in answers):
            self.progress.other_output()
        return next((answer for answer in answers if not answer.get("index")), None)


def nameless_call() -> BrokenToolCall:
    return BrokenToolCall("A tool call has no name. Try again.")


def cannot_return(item: str) -> BrokenToolCall:
    return BrokenToolCall(
        f"The answer has a {excerpt(item)} for you to act on, and a Reply holds only function "
        "calls. Offer the tool as a function.",
        transient=False,
    )
