"""Bytes in, frames out. A frame is given out as soon as it is whole.

::

    an SSE body ──> normaliser ──> sseclient ──> joiner ──> frames
    a JSON body ───────────────────────────────> joiner ──> frames

The body itself says which it is, because servers send either under any content type.
"""

import re
import typing
from codecs import BOM_UTF8
from collections.abc import Iterable
from functools import lru_cache

from sseclient import SSEClient

from ..._base.errors import ProtocolError
from ..replies.endings import reads_as_failure
from .joiner import HEARTBEAT, Frame, JsonJoiner, Mark, object_in

# What servers send while a request waits, before they show the form of the body.
_PREAMBLE = re.compile(rb"\A(?:\s++|\xef\xbb\xbf|:[^\r\n]*+[\r\n])*+")
_PING = re.compile(HEARTBEAT.encode())
_OTHER_FIELDS = (b":", b"id:", b"retry:")
_LONG_LINE = 4096


class Framer(typing.Protocol):
    """Cuts one response body into frames.

    To report a fault, give the error as the last frame, or raise it from a generator. Either way
    the frames before it are read first.
    """

    def feed(self, data: bytes) -> Iterable[Frame]:
        """Take the next read, which is not empty, and return the frames that it completes."""

    def finish(self) -> Iterable[Frame]:
        """Take the end of the body. Returns any last frames, and `Mark.CUT` if one is cut off."""


class Normaliser:
    """Rewrites SSE as servers send it into SSE that a strict parser reads at once.

    Blank lines cannot be trusted: some servers send none, and some split one object over several
    events. So the lines of each read become one event, and the joiner finds the objects in it.
    A line that names no field becomes data, where a strict parser would drop it unseen.

    Only three event names come out. ``error`` and ``ping`` describe the next object or text, and
    ``part`` holds data whose line has not ended.
    """

    def __init__(self) -> None:
        self._held = b""  # the unfinished last line, or only its prefix if it was passed on
        #: Whether the input so far stops inside a ``data`` line whose start was passed on.
        self.has_open_data = False

    @property
    def is_inside_a_field(self) -> bool:
        """Whether the input so far stops inside a ``data`` or ``event`` line that is held back."""
        held, fields = self._held, (b"data:", b"event:")
        is_field = held.startswith(fields) or any(field.startswith(held) for field in fields)
        return is_field and bool(held) and not self.has_open_data

    def feed(self, data: bytes) -> bytes:
        lines = (self._held + data).splitlines()
        held = b"" if data[-1] in b"\r\n" else lines.pop()
        strict = []
        for line in filter(None, lines):
            if line[:5] == b"data:":
                strict.append(line)
            elif line[:6] == b"event:":
                if line := _strict_event(line[6:200]):
                    strict.append(line)
            elif line := _strict_line(line):
                strict.append(line)
        self.has_open_data = False
        if held and (len(held) > _LONG_LINE or held.rstrip().endswith((b"}", b"]"))):
            # It may be a whole frame already. If it is long, the joiner holds it more cheaply.
            line = _strict_line(held)
            self.has_open_data = line.startswith(b"data:")
            held = b"data: " if self.has_open_data else b":"
            strict.append(b"\nevent: part\n" + line)
        self._held = held
        strict.append(b"\n")
        return b"\n".join(strict)


def _strict_line(line: bytes) -> bytes:
    line = line.removeprefix(BOM_UTF8).lstrip()
    if line[:6] == b"event:":
        return _strict_event(line[6:200])
    if not line or line.startswith((b"data:", *_OTHER_FIELDS)) or line == b"data":
        return line
    return b"data: " + line


@lru_cache(maxsize=64)
def _strict_event(given: bytes) -> bytes:
    """What to pass on for an ``event:`` line. Usually nothing, since its JSON repeats the name."""
    name = given.strip().lower()
    if name.endswith((b"error", b"exception")):
        return b"\nevent: error\ndata:"
    if _PING.fullmatch(name):
        return b"\nevent: ping\ndata:"
    # The dotted names are those of Responses, where a part can fail and the answer go on.
    is_bad_news = b"." not in name and reads_as_failure(name.decode("latin-1"))
    return b"data: " + name if is_bad_news else b""


class _Source(list[bytes]):
    """The one read that sseclient has yet to parse."""

    def __repr__(self) -> str:
        return "<llmretry response>"  # sseclient logs its source, and this one holds the answer


class TextFramer:
    """The `Framer` for SSE and JSON."""

    def __init__(self) -> None:
        self._opening: bytes | None = b""  # what has come, until it shows the form of the body
        self._is_json = False
        self._normaliser = Normaliser()
        self._source = _Source()
        # Latin-1 maps bytes to characters and back unchanged. UTF-8 is left to the JSON parser,
        # which refuses bad bytes where sseclient would replace them.
        self._events = SSEClient(self._source, char_enc="latin-1").events
        self._joiner = JsonJoiner()

    def feed(self, data: bytes) -> list[Frame]:
        frames: list[Frame] = []
        try:
            if self._opening is not None and not (data := self._open(self._opening + data, frames)):
                return frames
            if self._is_json:
                self._joiner.feed(data.replace(b"\r", b"\n"), frames, False)
                return frames
            if self._normaliser.has_open_data and b"\n" not in data and b"\r" not in data:
                self._joiner.feed(data, frames, False)  # more of one line, with nothing to frame
                return frames
            self._source[:] = [self._normaliser.feed(data)]
            for event in self._events():
                if (name := event.event) in ("error", "ping"):
                    self._joiner.label(name)
                self._joiner.feed(event.data.encode("latin-1"), frames, name != "part")
        except ProtocolError as fault:
            frames.append(fault)
        return frames

    def finish(self) -> list[Frame]:
        is_cut = self._normaliser.is_inside_a_field
        frames = [] if self._is_json or self._opening is not None else self.feed(b"\n")
        if frames and isinstance(frames[-1], ProtocolError):
            return [*frames[:-1], Mark.CUT]
        self._joiner.finish(frames)
        if is_cut and all(isinstance(frame, str) for frame in frames):
            frames.append(Mark.CUT)
        return frames

    def _open(self, data: bytes, frames: list[Frame]) -> bytes:
        """See whether the body is JSON or SSE. Returns what is left to read as one of them."""
        if not data.startswith(b"{"):  # a substitution would copy a long answer
            data = _PREAMBLE.sub(b"", data, 1)
        if data.startswith(b":") or BOM_UTF8.startswith(data):
            self._opening = data[:2]
            return b""
        self._opening, self._is_json = None, data.startswith((b"{", b"["))
        if data.startswith(b"{"):
            frames.append(Mark.PLAIN)
            if data.rstrip().endswith(b"}") and (document := object_in(data)) is not None:
                frames.append(document)  # the usual case, which needs no joining
                return b""
        return data
