"""urllib3's connections and pools, changed so that the current `SocketHandle` can shut them."""

import queue
import re
import socket
import ssl
from contextlib import suppress
from functools import cache
from math import inf
from typing import TYPE_CHECKING, Any

from urllib3 import HTTPConnectionPool
from urllib3.connection import HTTPConnection
from urllib3.exceptions import ConnectTimeoutError, NewConnectionError

from ..._base import clock
from ..socket_handle import current_handle
from .head import HeadReader

# A connect cannot be interrupted, so it is given up and begun again after this many seconds. That
# frees an abandoned worker, and lets a host's next address be tried when its first never answers.
_CONNECT_SLICE = 5.0
# Routers forget an idle connection without telling either end, and a request on it just stalls.
_LONGEST_IDLE = 30.0
_MOST_IDLE = 256
# A body up to this size is sent in one write with the headers, which saves a packet.
_SMALL_BODY = 1 << 16
_USUAL_HEADER = re.compile(r"[-\w]+: \w[ -~]*", re.ASCII)

if TYPE_CHECKING:
    _AnyConnection = HTTPConnection
    _AnyPool = HTTPConnectionPool
else:
    _AnyConnection = _AnyPool = object


class _Connection(_AnyConnection):
    response_class = HeadReader
    idle_since = 0.0
    #: The socket of the current request. `sock` is cleared early if the server will close it.
    request_sock: Any = None
    _small_body = b""

    @property
    def is_connected(self) -> bool:
        """The pool asks this before each reuse, and connects anew if the answer is no."""
        return clock.now() - self.idle_since <= _LONGEST_IDLE and super().is_connected

    def _new_conn(self) -> socket.socket:
        handle = current_handle.get()
        due = clock.now() + (handle.connect_timeout or inf)
        while True:
            self.timeout = max(min(_CONNECT_SLICE, due - clock.now()), 0.001)
            try:
                sock = super()._new_conn()
                break
            except ConnectTimeoutError as error:
                if handle.is_shut or clock.now() >= due or isinstance(error, NewConnectionError):
                    raise
        self.timeout = None
        sock.settimeout(None)
        try:
            # TLS takes the descriptor away from `sock`, so during the handshake the handle holds
            # a duplicate. The duplicate really closes only when the handle lets go of it.
            with sock.dup() as duplicate:
                handle.attach(duplicate)
        except OSError:
            sock.close()
            raise
        return sock

    def request(self, method: str, url: str, body: Any = None, *args: Any, **kwargs: Any) -> None:
        if self.sock is None:
            self.connect()
        self.request_sock = self.sock
        handle = current_handle.get()
        # Through an HTTPS proxy there are two layers of TLS, and the inner one is not a socket.
        handle.attach(getattr(self.request_sock, "socket", self.request_sock))
        handle.has_sent = True
        if type(body) is bytes and len(body) <= _SMALL_BODY:
            self._small_body, body = body, None  # the headers give its length already
        # A server that hangs up during an upload may first have said why, so go on and read that.
        # urllib3 does the same when there is no TLS.
        with suppress(ssl.SSLEOFError):
            super().request(method, url, body, *args, **kwargs)

    def putheader(self, header: Any, *values: Any) -> None:
        # One check of the whole line is quicker than the several that urllib3 and http.client make.
        line = f"{header}: {values[0]}" if len(values) == 1 and type(values[0]) is str else ""
        if _USUAL_HEADER.fullmatch(line):
            self._output(line.encode())  # type: ignore[attr-defined]
        else:
            super().putheader(header, *values)

    def send(self, data: Any) -> None:
        body, self._small_body = self._small_body, b""
        super().send(data + body if body else data)


class IdleConnections(queue.LifoQueue[Any]):
    """The standard queue without its lock, which a pool that never waits has no need of.

    A finalizer empties each pool at exit. In a forked child, a lock might be held for ever.
    """

    def put(self, item: Any, block: bool = False, timeout: float | None = None) -> None:
        self.queue.append(item)

    def get(self, block: bool = False, timeout: float | None = None) -> Any:
        try:
            return self.queue.pop()
        except IndexError:
            raise queue.Empty from None

    def qsize(self) -> int:
        return len(self.queue)


class Pool(_AnyPool):
    """Make it with ``maxsize=0``, for a queue that holds only real connections."""

    QueueCls: Any = IdleConnections
    _is_retired = False

    def _put_conn(self, conn: Any) -> None:
        handle = current_handle.get()
        handle.detach()  # a late shutdown must never reach a pooled connection
        if conn is None:
            return
        idle: Any = self.pool
        if handle.is_shut or conn.sock is None or idle.qsize() >= _MOST_IDLE:
            conn.close()
            return
        conn.idle_since = clock.now()
        super()._put_conn(conn)
        if self._is_retired:
            self.retire()

    def retire(self) -> None:
        """Close the idle connections, and each busy one as it comes back.

        Unlike `close`, it lets a request that is about to take a connection go on.
        """
        self._is_retired = True
        idle: Any = self.pool
        with suppress(queue.Empty):
            while True:
                idle.get_nowait().close()


@cache
def interruptible(pool: type[HTTPConnectionPool]) -> type[HTTPConnectionPool]:
    """Derive our kind of pool from any of urllib3's: plain, TLS or SOCKS."""
    # Inside a vcrpy cassette the pool names a subclass of vcrpy's, which must not be cached here.
    usual = next(cls for cls in pool.ConnectionCls.__mro__ if cls.__module__.startswith("urllib3"))
    connection = type(usual.__name__, (_Connection, usual), {})
    return type(pool.__name__, (Pool, pool), {"ConnectionCls": connection})
