"""The handle through which any thread can hang up on an attempt's socket.

Closing a response from another thread blocks and wakes nobody. Shutting the socket down wakes a
reader or a writer in any phase. So other threads only call `shut`, and the worker closes.

There is no lock, because a signal handler could interrupt the thread that holds it, and so hold
up the monitor. An order takes its place: `shut` sets `is_shut` and then looks for a socket, while
the worker attaches or detaches a socket and then reads `is_shut`. One always sees the other.
"""

import socket
import sys
from contextvars import ContextVar

from .._base.threads import this_process
from .connections.recorders import in_recorder

if sys.platform == "win32":
    from ctypes import WinDLL, c_void_p

    _cancel_io = WinDLL("kernel32").CancelIoEx


def shut_down(sock: socket.socket) -> None:
    """Hang up, and wake any thread that is reading or writing."""
    # A TLS socket's own method would also discard the state that such a thread is using.
    socket.socket.shutdown(sock, socket.SHUT_RDWR)
    if sys.platform == "win32":
        # There a shutdown fails only later reads. One that is waiting has to be cancelled.
        _cancel_io(c_void_p(sock.fileno()), None)


class SocketHandle:
    def __init__(self) -> None:
        self._process = this_process()
        # The socket, and an open file on it. While anyone holds the file, the descriptor stays
        # open, so a late shutdown cannot hit another connection that was given the same number.
        self._attached: tuple[socket.socket, object] | None = None
        self.is_shut = False
        #: Whether any of the request may have reached the server.
        self.has_sent = False
        #: The request's own, for the connection to find.
        self.connect_timeout: float | None = None
        #: Whether the caller was inside a cassette or a mock. The worker sends a moment later.
        self.is_recorded = in_recorder()

    def attach(self, sock: socket.socket) -> None:
        """Make `sock` the one to shut down. Raises if the handle has been shut already."""
        self._attached = sock, sock.makefile("rb", buffering=0)
        self.raise_if_shut()

    def detach(self) -> None:
        """Let go of the socket. It is fit for reuse only if `is_shut` is false after this."""
        self._attached = None

    def raise_if_shut(self) -> None:
        if self.is_shut:
            raise ConnectionAbortedError("the attempt was abandoned")

    def shut(self) -> None:
        """Hang up, and keep the worker from sending anything more. It never blocks or raises."""
        try:
            if self._process != this_process():
                return  # this is a forked child, and its parent is using the socket
            self.is_shut = True
            if attached := self._attached:
                shut_down(attached[0])
        except Exception:
            pass  # the server has hung up already, or Python is exiting


#: The handle of the attempt that this worker is running, for the connection and the pool to find.
current_handle: ContextVar[SocketHandle] = ContextVar("llmretry_socket")
