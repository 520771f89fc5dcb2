"""Reading a response's status line and headers.

``http.client`` gives them to the parser of e-mail, which adds a fifth to the work of a short call.
So the usual head is read here, and anything unusual is left to ``http.client``.
"""

import re
from http import HTTPStatus
from http.client import HTTPMessage, HTTPResponse
from socket import socket

from ..._base.reply import Headers

_USUAL_HEAD = re.compile(rb"HTTP/1\.1 200 OK\r\n((?:[-\w]++: [!-~][ -~]*+(?<! )\r\n){1,99})\r\n")


class _Message(HTTPMessage):
    def __init__(self, pairs: list[tuple[str, str]]) -> None:
        super().__init__()
        self._headers = pairs

    def items(self) -> list[tuple[str, str]]:
        return self._headers.copy()  # they are ASCII, so there is nothing to decode


class HeadReader(HTTPResponse):
    """The response class of our connections."""

    #: The headers, if the head was read here. The values of a repeated one are joined by commas.
    fields: Headers | None = None

    def __init__(self, sock: socket, debuglevel: int = 0, method: str | None = None) -> None:
        super().__init__(sock, debuglevel, method)
        self._may_read_here = method != "HEAD" and not debuglevel

    def begin(self) -> None:
        if not (self._may_read_here and self._read_usual_head()):
            super().begin()

    def _read_usual_head(self) -> bool:
        """Read a 200 that has come whole and says where it ends. Otherwise read nothing."""
        if not (head := _USUAL_HEAD.match(self.fp.peek())):
            return False
        pairs = []
        fields: dict[str, str] = {}
        for line in head[1].decode().splitlines():
            name, _, value = line.partition(": ")
            pairs.append((name, value))
            name = name.lower()
            fields[name] = f"{fields[name]}, {value}" if name in fields else value
        length, encoding = fields.get("content-length", ""), fields.get("transfer-encoding")
        self.chunked = encoding == "chunked"
        has_length = encoding is None and length.isdigit() and len(length) < 19
        connection = fields.get("connection", "keep-alive").lower()
        if not ((self.chunked or has_length) and connection in ("keep-alive", "close")):
            return False
        self.fp.read(head.end())
        self.version, self.reason = 11, "OK"
        self.status = self.code = 200
        self.headers = self.msg = _Message(pairs)
        self.fields = Headers(fields)
        self.chunk_left, self.length = None, None if self.chunked else int(length)
        self.will_close = connection == "close"
        return True

    def _read_status(self) -> tuple[str, int, str]:
        # http.client skips only a 100. It takes a 102 or a 103 for the answer, and leaves the real
        # one on the connection for the next call to read.
        version, status, reason = super()._read_status()  # type: ignore[misc]
        return version, HTTPStatus.CONTINUE if status < 200 else status, reason
