"""HTTP chunked framing, undone a whole read at a time.

``http.client`` returns one chunk for each call, and a server sends one chunk for each token. The
layers of that call cost more than parsing the token does.
"""

_LONGEST_HEADER = 65536


class Unchunker:
    def __init__(self) -> None:
        #: The last chunk and its trailers have come, and nothing after them.
        self.finished = False
        #: The framing is broken. The data before the break has been returned.
        self.broken = False
        self._left = 0  # bytes of the current chunk still to come
        self._held = b"\r\n"  # the end of the chunk before, and as much of a size line as has come

    def feed(self, data: bytes) -> bytes:
        if self._held == b"\r\n":  # between chunks, where most reads bring exactly one
            header, _, rest = data.partition(b"\r\n")
            if header == b"%x" % (len(rest) - 2) and len(rest) > 2:
                return rest[:-2]
        data = self._held + data
        pieces, at, left, size = [], 0, self._left, len(data)
        while True:
            if left:
                piece = data[at : at + left]
                pieces.append(piece)
                at += left
                if at > size:
                    self._left, self._held = at - size, b""
                    break
            line_end = data.find(b"\n", at + 2)
            if line_end < 0:
                self._left, self._held = 0, data[at:]
                break
            try:
                left = int(data[at:line_end], 16)  # which skips the line ends on both sides
            except ValueError:
                left = _size_before_extension(data[at:line_end])
            if left <= 0:
                self._left, self._held = 0, data[at:]
                self.finished = left == 0 and data.endswith(b"\r\n\r\n", line_end - 1)
                self.broken = left < 0
                break
            at = line_end + 1
        if len(self._held) > _LONGEST_HEADER:
            self.broken = True
        return b"".join(pieces)


def _size_before_extension(line: bytes) -> int:
    try:
        return int(line.partition(b";")[0], 16)
    except ValueError:
        return -1
