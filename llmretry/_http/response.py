"""A response's headers, and its body as it comes."""

from collections.abc import Callable, Iterator, Mapping
from http.client import IncompleteRead
from typing import Any

import requests
from urllib3 import BaseHTTPResponse, HTTPHeaderDict

from .._base.reply import Headers
from .connections.chunks import Unchunker
from .errors import FAILURES, translated

_READ_SIZE = 65536


def _merged(headers: Mapping[str, str]) -> Headers:
    """The headers, with the values of one that is repeated joined by commas."""
    pairs = headers.itermerged() if type(headers) is HTTPHeaderDict else headers.items()
    return Headers({name.lower(): value for name, value in pairs})


class Response:
    """A response whose headers have come. Iterate it for the body, and then close it."""

    def __init__(self, response: requests.Response, proxy: str, forwarder: str | None) -> None:
        #: The response as ``requests`` holds it, which is what the hooks of `auth` see.
        self.inner = response
        self._proxy = proxy
        self.status: int = response.status_code
        head = getattr(response.raw, "_original_response", None)
        self.headers: Headers = getattr(head, "fields", None) or _merged(response.headers)
        #: The host and port of a proxy that forwarded the request, and so may have answered it.
        self.forwarder = forwarder

    def __iter__(self) -> Iterator[bytes]:
        """Yield the decompressed body as it comes, and then pool the connection."""
        raw = self.inner.raw
        try:
            if not isinstance(raw, BaseHTTPResponse) or raw.closed:
                # A recorder or a hook of `auth` has made up the body, or has read it already.
                if data := self.inner.content:
                    yield data
            elif (direct := self._direct_reads(raw)) is None:
                while data := raw.read1(_READ_SIZE, decode_content=True):
                    yield data
            else:
                read_buffered, receive, finish = direct
                chunks, data = Unchunker(), read_buffered()
                while data:
                    if body := chunks.feed(data):
                        yield body
                    if chunks.finished:
                        finish()
                        raw.release_conn()
                        return
                    data = b"" if chunks.broken else receive(_READ_SIZE)
                raise IncompleteRead(b"")
            return
        except FAILURES as error:
            failure = translated(error, self._proxy)
        raise failure  # out here, so that their exception is not kept as its context

    def _direct_reads(
        self, raw: Any
    ) -> tuple[Callable[[], bytes], Callable[[int], bytes], Callable[[], None]] | None:
        """The means to read a chunked body past http.client, or None if that cannot be done.

        They read what came with the headers, read the socket, and mark the response as read.
        """
        try:
            http = raw._original_response
            if http.chunked and http.length is None and "content-encoding" not in self.headers:
                return http.fp.read1, raw.connection.request_sock.recv, http.close
        except AttributeError:
            pass  # a mock, or a urllib3 that has changed inside
        return None

    def replaced_by(self, response: requests.Response) -> "Response":
        """What the hooks of `auth` returned. They may have changed its headers."""
        replacement = Response(response, self._proxy, self.forwarder)
        replacement.headers = _merged(response.headers)
        return replacement

    def close(self) -> None:
        """Close the connection, unless it is back in the pool."""
        raw = self.inner.raw
        if getattr(raw, "connection", None) is not None:
            raw.close()
