"""Several answers in one response, for decoders that follow only the first."""

from collections.abc import Iterable, Iterator

from .._base.reply import Json
from .._protocols.framing.joiner import Frame, Mark
from .._protocols.framing.text import TextFramer
from .._protocols.replies.endings import Ending, ending_of
from .request import SdkRequest


class AllChoices:
    """A framer that lets the decoder see a finish reason only once every choice has had one."""

    def __init__(self, request: SdkRequest) -> None:
        #: Whether the body is one JSON document, and not a stream.
        self.is_plain = False
        self._wanted = request.choices
        is_gemini = request.protocol == "gemini"
        self._keys = ("candidates", "finishReason") if is_gemini else ("choices", "finish_reason")
        self._finished: set[object] = set()
        self._framer = TextFramer()

    def feed(self, data: bytes) -> Iterable[Frame]:
        return self._checked(self._framer.feed(data))

    def finish(self) -> Iterable[Frame]:
        return self._checked(self._framer.finish())

    def _checked(self, frames: list[Frame]) -> Iterable[Frame]:
        if frames and frames[0] is Mark.PLAIN:
            self.is_plain = True
        return frames if self._wanted < 2 else self._merged(frames)

    def _merged(self, frames: list[Frame]) -> Iterator[Frame]:
        key, finish_reason = self._keys
        for frame in frames:
            reason = None
            if isinstance(frame, dict) and (choices := frame.get(key)):
                reason = None if self.is_plain else self._take_finish_reasons(choices)
                # The decoder counts any later choice as output, even one that only names its role.
                frame[key] = [
                    each for each in choices if not each.get("index") or _has_output(each)
                ]
            yield frame
            if reason:
                yield {key: [{"index": 0, finish_reason: reason}]}

    def _take_finish_reasons(self, choices: list[Json]) -> object:
        """Remove them, and return the one that ends the response: the last, or a failure."""
        finish_reason, reason = self._keys[1], None
        for choice in choices:
            if ending := ending_of(choice.get(finish_reason)):
                self._finished.add(choice.get("index") or 0)
                reason = choice.pop(finish_reason)
                if ending is Ending.FAILURE:
                    return reason
        return reason if len(self._finished) >= self._wanted else None


def _has_output(choice: Json) -> bool:
    content = choice.get("delta") or choice.get("message") or choice.get("content") or {}
    return any(value for name, value in content.items() if name != "role")
