"""Finds the JSON objects in a text that arrives in pieces.

The text is a plain answer, Gemini's array, or the data of SSE events. An object may share a line
with others or span many. A JSON string cannot span lines, so the end of an object is found by
counting the braces of each line, once.
"""

import re
from enum import Enum

from pydantic_core import from_json

from ..._base.errors import LLMError, ProtocolError
from ..._base.reply import Json
from ..values import excerpt, parse_json

MAX_EVENT = 32 << 20


class Mark(Enum):
    PLAIN = "the body opens as one JSON document, and not as a stream"
    DONE = "[DONE]"
    CUT = "the body ended inside a frame"


#: A JSON object, a mark, a line of text that is neither, or the fault that stops the reading.
Frame = Json | Mark | str | LLMError

HEARTBEAT = r"ping|pong|keep[-_ ]?alive|heart[-_ ]?beat"
# A heartbeat may have a time after it.
_HARMLESS = re.compile(
    rf"\W?({HEARTBEAT})\b[\W\dTZ]*|null|(id|retry)?:.*|event:(?! ?error).*", re.IGNORECASE
)
# A gateway that wraps a stream in a stream repeats "data:".
_PADDING = re.compile(rb"(?:\s++|data:|\xef\xbb\xbf)*+")
_DONE = re.compile(rb"\[DONE\]\s*+\Z")
_OPENING = re.compile(rb"(?P<error>error:)?[\s,\[\]]*+(?=\{|\Z)")
_UP_TO_A_BRACE = re.compile(rb'(?:[^{}"]++|"(?:[^"\\]++|\\.)*+")*+')


class JsonJoiner:
    """Appends each frame to the list that it is given, as soon as the frame is whole."""

    def __init__(self) -> None:
        self._line = bytearray()  # the unfinished last line
        self._tried = 0  # how many bytes `_read_early` has parsed of that line
        self._object = bytearray()  # the lines of the unfinished object
        self._depth = 0
        self._label: str | None = None

    def label(self, name: str) -> None:
        """Say that what comes next is an ``error`` or a ``ping``."""
        if self._label != "error":
            self._label = name

    def feed(self, data: bytes, frames: list[Frame], ends_line: bool) -> None:
        """Take more text. Raises `ProtocolError` if an object is malformed or too large."""
        # Searching is many times quicker than splitting, which counts for a very long line.
        lines: list[bytes | bytearray] = [*data.split(b"\n")] if b"\n" in data else [data]
        rest = b"" if ends_line else lines.pop()
        if self._line and lines:
            self._hold(self._line, lines[0])
            lines[0], self._line, self._tried = self._line, bytearray(), 0
        for line in filter(None, lines):
            if not self._depth and self._label != "error":
                try:  # nearly every line is one object
                    frame = from_json(line, cache_strings="keys")
                except ValueError:
                    frame = None
                if type(frame) is dict:
                    frames.append(frame)
                    self._label = None
                    continue
            self._read_line(line, frames)
        if rest:
            self._hold(self._line, rest)
            if rest.rstrip().endswith((b"}", b"]")):
                self._read_early(frames)

    def finish(self, frames: list[Frame]) -> None:
        """Take the end of the text."""
        is_open_array = self._line.strip() == b"["
        try:
            self.feed(b"", frames, ends_line=True)
        except ProtocolError:
            frames.append(Mark.CUT)
            return
        if self._label == "error":
            self._emit({"message": "no reason given"}, frames)
        elif self._depth or is_open_array:
            frames.append(Mark.CUT)

    def _read_early(self, frames: list[Frame]) -> None:
        """Read the unfinished line now if it ends a frame, since its line end may never come."""
        line = self._line
        if self._tried > len(line) + (4 << 20):  # keeps the time linear
            return
        self._tried += len(line)
        if self._depth:
            if line.strip(b" \t]") != b"}":
                return
            self._read_line(line, frames)
        elif _DONE.match(line, _end_of(_PADDING, line, 0)):
            self._read_line(line, frames)
        elif (frame := object_in(line)) is not None:
            self._emit(frame, frames)
        else:
            return
        self._line, self._tried = bytearray(), 0

    def _read_line(self, line: bytes | bytearray, frames: list[Frame]) -> None:
        at = _end_of(_PADDING, line, 0)
        if self._depth:
            # Inside JSON, "{" follows only ":", "[" or ",". Elsewhere it begins the next frame.
            is_next = line.startswith(b"{", at) and self._object[-1] not in b":[,"
            if is_next or _DONE.match(line, at):
                raise malformed()
            at = self._scan(line, at, frames)
        while (at := _end_of(_PADDING, line, at)) < len(line):
            if not (opening := _OPENING.match(line, at)):
                self._read_text(line[at : at + 8192], frames)
                return
            if opening["error"]:
                self.label("error")
            at = self._scan(line, opening.end(), frames)

    def _scan(self, line: bytes | bytearray, start: int, frames: list[Frame]) -> int:
        """Read on to the end of the object or of the line. Returns where that is."""
        at = start
        while (at := _end_of(_UP_TO_A_BRACE, line, at)) < len(line):
            if line[at] == ord('"'):  # a string that never ends
                raise malformed()
            self._depth += 1 if line[at] == ord("{") else -1
            at += 1
            if not self._depth:
                self._hold(self._object, b" " + line[start:at])
                if (frame := object_in(self._object)) is None:
                    raise malformed()
                self._object.clear()
                self._emit(frame, frames)
                return at
        if start < at:
            self._hold(self._object, b" " + line[start:].rstrip())
        return at

    def _read_text(self, line: bytes | bytearray, frames: list[Frame]) -> None:
        text = excerpt(line.decode(errors="replace").strip(), 2000)
        if self._label == "error":
            self._emit({"message": "no reason given" if text == "[DONE]" else text}, frames)
        elif text == "[DONE]":
            frames.append(Mark.DONE)
        elif self._label != "ping" and not _HARMLESS.fullmatch(text):
            frames.append(text)
        self._label = None

    def _emit(self, frame: Json, frames: list[Frame]) -> None:
        is_unmarked_error = self._label == "error" and not frame.get("error")
        frames.append({"error": frame or "no reason given"} if is_unmarked_error else frame)
        self._label = None

    def _hold(self, buffer: bytearray, data: bytes | bytearray) -> None:
        buffer += data
        if len(self._line) + len(self._object) > MAX_EVENT:
            raise too_large("One event", MAX_EVENT)


def object_in(data: bytes | bytearray) -> Json | None:
    """The JSON object that `data` is, if it is one."""
    try:
        value = parse_json(data)
    except ValueError:
        return None
    return value if type(value) is dict else None


def malformed() -> ProtocolError:
    return ProtocolError(
        "An event holds JSON that does not parse, so part of the answer is lost. "
        "Check the gateway or proxy in between."
    )


def too_large(what: str, limit: int) -> ProtocolError:
    return ProtocolError(f"{what} is over the limit of {limit >> 20} MiB. Ask for less at a time.")


def _end_of(pattern: re.Pattern[bytes], line: bytes | bytearray, at: int) -> int:
    found = pattern.match(line, at)
    return found.end() if found else at
