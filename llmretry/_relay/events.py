"""A stream's bytes, cut where an SDK can read them. Nothing here judges what they say."""

import re
from codecs import BOM_UTF8

from .._protocols.framing.joiner import object_in

# A data line that may be a whole event, and that no blank line follows before the next data line
# or the end. It opens with a literal, and not with "^", because that is much quicker to find.
_UNENDED = re.compile(
    rb"data:(?<![^\n]data:) ?(?P<data>[{\[].*+)\n(?=(?:(?!data:)[^\r\n].*+\n)*+(?P<next>data:|\Z))"
)
_COMMENT = re.compile(rb"^:.*\n", re.MULTILINE)
_DONE = re.compile(rb"data:(?<![^\r\n]data:) ?\[DONE\]")
_UP_TO_LAST_OBJECT = re.compile(rb".*(?<![^\r\n])(?=data: ?\{)", re.DOTALL)


class EventCutter:
    """Passes on whole lines, and supplies the blank line that some servers leave out.

    It drops a byte order mark, which costs an SDK the first event or the whole stream.

    An event's other fields may follow its data. So a blank line is known to be missing only when
    the next data line comes, and the last event waits for that.
    """

    def __init__(self, *, drops_comments: bool) -> None:
        self._drops_comments = drops_comments
        self._has_begun = False
        self._unended = b""  # an event that may yet get its blank line
        self._line = bytearray()  # the unfinished last line

    def feed(self, data: bytes) -> bytes:
        end = (data.rfind(b"\n") + 1) or (data.rfind(b"\r") + 1)
        if not end:
            self._line += data
            return b""
        lines = data[:end]
        if self._unended or self._line:
            lines, self._unended = b"".join((self._unended, self._line, lines)), b""
        self._line[:] = data[end:]
        if not self._has_begun:
            lines, self._has_begun = lines.removeprefix(BOM_UTF8), True
        if self._drops_comments and (lines.startswith(b":") or b"\n:" in lines):
            lines = _COMMENT.sub(b"", lines)
        ending = b"}\r\n\r\n" if lines.endswith(b"\r\n") else b"}\n\n"
        if lines.count(b"data:") == lines.count(ending):  # as in nearly every read
            return lines
        return self._with_blank_lines(lines)

    def finish(self) -> bytes:
        """What was held back, except for a line that was cut off."""
        data = bytes(self._line).removeprefix(BOM_UTF8).removeprefix(b"data:").strip()
        if data == b"]" or _is_whole(data):  # the bracket closes Gemini's array
            return self.feed(b"\n\n")
        return self._unended and self._unended + b"\n"

    def _with_blank_lines(self, lines: bytes) -> bytes:
        pieces: list[bytes] = []
        start = 0
        for found in _UNENDED.finditer(lines):
            if not _is_whole(found["data"]):
                continue  # the object goes on in the next line
            if not found["next"]:
                lines, self._unended = lines[: found.start()], lines[found.start() :]
                break
            pieces += lines[start : found.end()], b"\n"
            start = found.end()
        return b"".join((*pieces, lines[start:]))


def end_mark_at(lines: bytes, *, in_last_object: bool) -> int | None:
    """Where an SDK or its user would take the stream to be over, and stop reading."""
    done = _DONE.search(lines) if b"[DONE]" in lines else None
    end = done.start() if done else None
    last = in_last_object and _UP_TO_LAST_OBJECT.match(lines[:end])
    return last.end() if last else end


def _is_whole(data: bytes) -> bool:
    return data.rstrip() == b"[DONE]" or object_in(data) is not None
