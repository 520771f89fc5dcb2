"""One request, from DNS to its verdict.

Three threads meet here. The **worker** sends the request and reads the response. The **monitor**
calls `expire` when a deadline passes. The **caller** reads the inbox, and may `stop` the attempt.

The first to reach a verdict settles it, under the lock that also guards the reader. So a verdict
is final, nothing that comes later changes the reply, and all output is in the inbox before `OVER`.
A shut socket can read as a clean end, so the cause of a shutdown is always recorded before it.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from enum import Enum
from math import inf
from typing import Any, Protocol

from .._base import clock
from .._base.errors import Cancelled, LLMError, ProviderError
from .._base.events import Phase, Waiting
from .._base.reply import Reply
from .._base.threads import Mailbox, workers
from .._http.request import HttpRequest
from .._http.socket_handle import SocketHandle
from .._http.transport import Response
from .._protocols.failures.reports import from_status, request_id_in
from .._protocols.replies.reader import ResponseReader
from .deadlines import ERROR_BODY_TIME, Deadlines
from .monitor import monitor
from .redaction import Redactor, clear_variables

_ERROR_BODY_SIZE = 1 << 20


class Signal(Enum):
    STARTED = "the response has left the start phase"
    OVER = "the attempt has its verdict"


#: What an attempt tells its call: a signal, or the output of one read.
News = tuple["Attempt", Signal | Sequence[Any]]


class Witness(Protocol):
    """What is told at once, on the worker, because other calls are waiting for it."""

    def headers_came(self, status: int, headers: Mapping[str, str]) -> None: ...

    def answer_came(self) -> None:
        """A 2xx has been read to its end."""


class Attempt:
    def __init__(
        self,
        reader: ResponseReader,
        deadlines: Deadlines,
        inbox: Mailbox[News | None],
        *,
        signals_start: bool,
    ) -> None:
        """Without `signals_start`, the caller is not woken for `STARTED`."""
        self.reader = reader
        self.began = deadlines.since
        #: The first deadline's length.
        self.window = deadlines.limit
        #: When a stream left the start phase.
        self.started: float | None = None
        #: When the verdict came.
        self.ended: float | None = None
        #: The deadline that ended the attempt, if one did.
        self.timed_out: Phase | None = None
        self._deadlines = deadlines
        self._streaming = deadlines.phase != "request"
        self._inbox = inbox
        self._signals_start = signals_start
        self._monitor = monitor.get()
        self._handle = SocketHandle()
        # Re-entrant, because the collector may finalize a dropped stream on its own worker.
        self._lock = threading.RLock()
        self._sent: HttpRequest | None = None
        self._response: Response | None = None
        self._error_body = bytearray()
        self._has_body = False
        self._was_overdue = False
        self._fault: BaseException | None = None
        self._so_far: Reply | None = None

    # The caller's side.

    def start(
        self,
        prepare: Callable[[], HttpRequest],
        send: Callable[[HttpRequest, SocketHandle], Response],
        witness: Witness,
    ) -> None:
        """Hand over to a worker."""
        workers.get().run(lambda: self._work(prepare, send, witness))

    def hang_up(self) -> None:
        """Shut the socket of a call that is marked as cancelled. Safe in a signal handler."""
        if self.ended is None:
            self._handle.shut()

    def stop(self) -> None:
        """Give the attempt a verdict if it has none, and hang up. Safe to repeat."""
        try:
            # After a fork or at exit, the thread that holds the lock may no longer exist.
            self._lock.acquire(timeout=1)
            self._settle(Cancelled())
        finally:
            try:
                self._lock.release()
            except RuntimeError:
                pass  # it was not acquired
            # Even after an earlier verdict: a signal handler may have raised before its shutdown.
            self._handle.shut()

    @property
    def status(self) -> int | None:
        return self._response.status if self._response else None

    @property
    def headers(self) -> Mapping[str, str]:
        return self._response.headers if self._response else {}

    @property
    def may_have_been_accepted(self) -> bool:
        """Whether the server may have acted on the request: it was sent, and was not refused."""
        status = self.status or 0
        # Any other 5xx may be a gateway's, in front of a server that is still at work.
        is_overloaded = status == 529 or (status == 503 and "retry-after" in self.headers)
        return self._handle.has_sent and not (400 <= status < 500 or is_overloaded)

    @property
    def first_payload(self) -> float | None:
        return self._deadlines.first_payload

    @property
    def was_flowing(self) -> bool:
        """Whether its verdict cut short an answer that was still coming, and not a stall."""
        assert self.ended is not None
        wait, half = self._deadlines.waiting(self.ended), (self.ended - self.began) / 2
        return self.started is not None and not (wait.phase == "idle" and wait.elapsed > half)

    @property
    def ran_provider_tool(self) -> bool:
        return self.reader.progress.provider_tool_began

    def waiting(self, now: float, quiet_for: float) -> Waiting | None:
        """The present wait, unless a payload has come in the last `quiet_for` seconds.

        This also backs up the monitor: an attempt that is found overdue twice is expired here.
        """
        if self._was_overdue:
            self.expire(now)
        self._was_overdue = self.due <= now
        is_quiet = now - self._deadlines.last_payload >= quiet_for
        return self._deadlines.waiting(now) if is_quiet else None

    # The caller's side, after the verdict.

    def outcome(self) -> Reply | LLMError:
        """The whole reply, or the error with what came before it."""
        response, fault = self._response, self._fault
        if fault is not None and not isinstance(fault, LLMError):
            clear_variables(fault)
            raise fault
        try:
            if response and response.status >= 300:
                body = self.error_body
                raise from_status(
                    response.status, response.headers, body, time.time(), response.forwarder
                )
            return _with_headers(self.reader.result(fault), self.headers)
        except LLMError as caught:
            error = caught
        error.partial = self.partial()
        if response:
            error.headers = response.headers
            if isinstance(error, ProviderError):
                error.request_id = request_id_in(response.headers) or error.request_id
        Redactor(self._sent).scrub(error)
        return error

    def partial(self) -> Reply | None:
        """The reply so far, or None if none had begun."""
        reply, progress = self.reply_so_far(), self.reader.progress
        has_begun = progress.has_payload or progress.ended or reply.raw_finish_reason
        return reply if has_begun else None

    @property
    def error_body(self) -> bytes:
        """The body of an error status, as the server sent it."""
        return bytes(self._error_body)

    def reply_so_far(self) -> Reply:
        """It goes into errors and logs, so its headers are redacted as an error's are."""
        if self._so_far is None:  # nothing changes it after the verdict
            headers = Redactor(self._sent).headers(self.headers)
            self._so_far = _with_headers(self.reader.partial(), headers)
        return self._so_far

    # The monitor's side.

    @property
    def due(self) -> float:
        return self._deadlines.due if self.ended is None else inf

    def expire(self, now: float) -> None:
        if not self._lock.acquire(timeout=0.005):
            return  # the worker is reading. If that does not move the deadline, we come back.
        try:
            if self.due > now:
                return
            deadlines, fault = self._deadlines, None
            if not deadlines.satisfied:
                progress = self.reader.progress
                self.timed_out, fault = deadlines.expiry(progress, heard=self._has_body)
            self._settle(fault)
        finally:
            self._lock.release()
        self._handle.shut()

    # The worker's side.

    def _work(
        self,
        prepare: Callable[[], HttpRequest],
        send: Callable[[HttpRequest, SocketHandle], Response],
        witness: Witness,
    ) -> None:
        fault = None
        try:
            self._monitor.watch(self)
            self._sent = prepare()
            if self._handle.is_shut:
                raise Cancelled
            with closing(send(self._sent, self._handle)) as response:
                witness.headers_came(response.status, response.headers)
                self._accept(response)
                if response.status >= 300:
                    self._read_error(response)
                elif self._read(response):
                    witness.answer_came()
        except BaseException as error:  # the caller raises it, whatever it is
            fault = error
        self._handle.detach()
        with self._lock:
            self._settle(fault)
        self._monitor.forget(self)  # in case the verdict came before the watch began

    def _accept(self, response: Response) -> None:
        with self._lock:
            if self.ended is not None:
                raise Cancelled
            self._response = response
            if response.status >= 300:
                self._deadlines.wind_down(clock.now(), ERROR_BODY_TIME)
                self._monitor.notice(self._deadlines.due)

    def _read_error(self, response: Response) -> None:
        for data in response:
            with self._lock:
                if self.ended is not None:
                    return
                self._error_body += data[: _ERROR_BODY_SIZE - len(self._error_body)]
                if len(self._error_body) == _ERROR_BODY_SIZE:
                    return

    def _read(self, response: Response) -> bool:
        """Returns whether the body was read to its end with no fault."""
        progress, feed = self.reader.progress, self._feed
        try:
            for data in response:
                # After the end mark we read on only so that the connection can be used again.
                if not progress.ended and not feed(data):
                    return False
        except LLMError:
            if not progress.ended and feed(None) and not progress.ended:
                raise
        return progress.ended or feed(None)

    def _feed(self, data: bytes | None) -> bool:
        """Give the reader one read, or the body's end, and pass its output on. False means stop."""
        reader, deadlines, fault = self.reader, self._deadlines, None
        with self._lock:
            if self.ended is not None:
                return False
            try:
                if data is None:
                    reader.finish()
                else:
                    self._has_body = True
                    reader.feed(data)
            except LLMError as error:
                fault = error
            now = clock.now()
            if deadlines.observe(reader.progress, now):
                self._monitor.notice(deadlines.due)
            if self.started is None and deadlines.has_started:
                self.started = now
                if self._signals_start:
                    self._inbox.put((self, Signal.STARTED))
            if self._streaming and self.started is not None and (output := reader.take()):
                self._inbox.put((self, output))
            if fault:
                self._settle(fault)
            return fault is None

    def _settle(self, fault: BaseException | None) -> None:
        """Record the verdict, unless there is one. The lock must be held."""
        if self.ended is None:
            self._fault, self.ended = fault, clock.now()
            self._inbox.put((self, Signal.OVER))
            self._monitor.forget(self)


def _with_headers(reply: Reply, headers: Mapping[str, str]) -> Reply:
    if headers:
        reply.headers = headers
        reply.request_id = request_id_in(headers) or reply.request_id
    return reply
