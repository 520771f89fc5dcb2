"""Plays one script onto one socket."""

import json
import selectors
import socket
import struct
import threading
from collections.abc import Mapping
from itertools import chain
from math import inf

from .._base import clock
from ._dialects import Dialect
from ._steps import (
    Content,
    Cut,
    End,
    Error,
    Finish,
    Hang,
    Pause,
    Reset,
    Script,
    Stall,
    Status,
    steps_of,
)

_EVENT_POLL = 0.002  # a socket and an event cannot be waited for together


class Player:
    def __init__(self, sock: socket.socket, dialect: Dialect, *, streaming: bool) -> None:
        self._sock = sock
        self._dialect = dialect
        self._streaming = streaming
        self._began = False
        self._raw = False  # the script has written bytes of its own, so the framing is its job

    def play(self, script: Script) -> bool:
        """Returns whether the connection can be used again. Raises OSError if the client left."""
        dialect = self._dialect
        for step in chain(steps_of(script), [None]):
            if isinstance(step, Content):
                self._frames(b"")
                self._frames(dialect.content(step))
            elif isinstance(step, bytes):
                self._raw = True
                self._write(step)
            elif isinstance(step, Pause | Stall):
                self._frames(b"")
                self._wait(step.until if isinstance(step, Pause) else inf, step.heartbeat)
            elif isinstance(step, Hang):
                self._wait(inf, None)
            elif isinstance(step, Status):
                self._status(step)
                return True
            elif isinstance(step, Cut):
                self._frames(b"")
                return False
            elif isinstance(step, Reset):
                self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return False
            elif step is None or isinstance(step, Finish | Error | End):
                self._end(step or (End() if self._raw else Finish()))
                return True
            else:
                raise TypeError(f"{step!r} is not a step of a script")
        raise AssertionError("unreachable")

    def _end(self, step: Finish | Error | End) -> None:
        dialect = self._dialect
        self._frames(b"")
        if isinstance(step, End):
            data = b"" if self._streaming or self._raw else b'{"cut": "short'
        elif isinstance(step, Finish):
            data = dialect.finish(step) if self._streaming else _json(dialect.document(step))
        elif self._streaming:
            data = dialect.failure(step.message, step.status)
        else:
            data = _json(dialect.error(step.message, step.status))
        self._sock.sendall(_chunk(data) + b"0\r\n\r\n")

    def _status(self, step: Status) -> None:
        body, headers = step.body, {"Content-Type": "application/json"}
        if body is None:
            headers |= self._dialect.error_headers(step.status)
            body = self._dialect.error(f"Scripted status {step.status}", step.status)
        if isinstance(body, Mapping):
            body = _json(dict(body))
        elif isinstance(body, str):
            body = body.encode()
        headers["Content-Length"] = str(len(body))
        if step.retry_after is not None:
            headers["Retry-After"] = f"{step.retry_after:g}"
        self._sock.sendall(head(step.status, headers | dict(step.headers)) + body)

    def _frames(self, data: bytes) -> None:
        """Send a stream's frames, after its opening ones. A plain answer gets only headers."""
        if not self._began and self._streaming:
            data = self._dialect.begin() + data
        self._write(data if self._streaming else b"")

    def _write(self, data: bytes) -> None:
        data = _chunk(data)
        if not self._began:
            self._began = True
            kind = self._dialect.stream_type if self._streaming else "application/json"
            data = head(200, {"Content-Type": kind, "Transfer-Encoding": "chunked"}) + data
        if data:
            self._sock.sendall(data)

    def _wait(self, until: float | threading.Event, heartbeat: float | None) -> None:
        event = until if isinstance(until, threading.Event) else None
        now = clock.now()
        end, beat = (
            inf if isinstance(until, threading.Event) else now + until,
            now + (heartbeat or inf),
        )
        with selectors.DefaultSelector() as selector:
            selector.register(self._sock, selectors.EVENT_READ)
            while now < end and not (event and event.is_set()):
                if now >= beat:
                    self._write(self._dialect.heartbeat if self._streaming else b"\n")
                    beat = now + (heartbeat or inf)
                if selector.select(min(end - now, beat - now, _EVENT_POLL if event else 60)):
                    raise ConnectionAbortedError("the client hung up")
                now = clock.now()


def _json(value: object) -> bytes:
    return json.dumps(value).encode()


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def head(status: int, headers: Mapping[str, str]) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} Scripted\r\n{lines}\r\n".encode()
