"""Claude's events, in the framing that the SDK reads: Bedrock's binary one, or else SSE."""

import json
from collections.abc import Iterator

from .._base.reply import Json
from .._protocols.framing.binary import BinaryFramer, binary_event
from .._protocols.framing.joiner import Frame, Mark


class Rewriter:
    """A framer of either kind of stream, which writes each event anew as the decoder takes it."""

    def __init__(self, *, to_binary: bool) -> None:
        #: Whether the body is one JSON document, and not a stream.
        self.is_plain = False
        #: The last event, which `take` leaves out.
        self.end_mark = b""
        self._write = binary_event if to_binary else _text_event
        self._framer = BinaryFramer()
        self._written: list[bytes] = []

    def feed(self, data: bytes) -> Iterator[Frame]:
        return self._rewritten(self._framer.feed(data))

    def finish(self) -> Iterator[Frame]:
        return self._rewritten(self._framer.finish())

    def take(self) -> list[bytes]:
        written, self._written = self._written, []
        return [b"".join(written)] if written else []

    def _rewritten(self, frames: list[Frame]) -> Iterator[Frame]:
        for frame in frames:
            self.is_plain |= frame is Mark.PLAIN
            if isinstance(frame, dict) and frame.get("type") == "message_stop":
                self.end_mark = self._write(frame)
            elif isinstance(frame, dict):
                self._written.append(self._write(frame))
            yield frame


def _text_event(event: Json) -> bytes:
    name = json.dumps(str(event.get("type")))[1:-1]  # escaped, so that it stays on its line
    return f"event: {name}\ndata: {json.dumps(event)}\n\n".encode()
