"""The response's body: how WSGI and ASGI servers read it, and how it ends exactly once."""

import json
import logging
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import copy_context
from inspect import iscoroutinefunction
from typing import Any, ClassVar, Self

from .._base.errors import Cancelled, ConfigError, LLMError
from .._base.events import (
    Done,
    Event,
    Payload,
    Waiting,
)
from .._base.reply import Json, Reply
from .._base.threads import this_process
from .._call.report import log_fields
from .._stream import Stream
from ._several import SeveralCalls
from ._view import BrowserView

log = logging.getLogger("llmretry")


class EventStream:
    """Sends each event of ``stream`` to a browser as one line of JSON. ::

        body = EventStream(client.stream(prompt), on_done=save_turn)
        return flask.Response(body, headers=body.headers)

    The last event is ``done`` or ``error``. If the browser leaves first, the call is cancelled.

    :param stream: A :class:`~llmretry.Stream`, or a generator that yields the events of several
        in turn, as a tool loop does.
    :param on_done: Called exactly once, with the last :class:`~llmretry.Reply` or the
        :class:`~llmretry.LLMError`. If the browser left, that is :class:`~llmretry.Cancelled`.
    :param reasoning: Whether the browser gets the model's reasoning.
    :param tool_arguments: Whether the browser gets the arguments of tool calls.
    """

    #: The response's headers. The last two keep nginx and gzip middleware from holding events back.
    headers: ClassVar[dict[str, str]] = {
        "Content-Type": "text/event-stream; charset=utf-8",
        "Cache-Control": "no-cache, no-transform",
        "X-Accel-Buffering": "no",
        "Content-Encoding": "identity",
    }

    _on_done: Callable[[Reply | LLMError], object] | None = None  # in case __init__ raises

    def __init__(
        self,
        stream: Stream | Iterable[Event],
        *,
        on_done: Callable[[Reply | LLMError], object] | None = None,
        reasoning: bool = False,
        tool_arguments: bool = False,
    ) -> None:
        self._stream = stream if isinstance(stream, Stream) else SeveralCalls(stream)
        if on_done is not None and (not callable(on_done) or iscoroutinefunction(on_done)):
            self._stream.close()
            raise ConfigError(f"on_done must be a function, and not async. It is {on_done!r}.")
        self._view = BrowserView(reasoning=reasoning, tool_arguments=tool_arguments)
        self._held: deque[Event] = deque()  # read by `wait`, and not yet sent
        self._has_output = False
        self._has_ended = False
        self._reading = threading.RLock()  # a server may close the body from another thread
        self._is_reading = False
        self._call_id = ""
        self._process = this_process()
        self._on_done = on_done

    def wait(self) -> Self:
        """Block until the first payload, or raise the :class:`~llmretry.LLMError` before it.

        A view can then pick its HTTP status. Nothing is written meanwhile, so a browser that
        leaves goes unnoticed until the model starts or a deadline passes.
        """
        while not self._has_output:
            event = self._read()
            self._has_output = isinstance(event, Payload | Done)
            if not isinstance(event, Waiting):
                self._held.append(event)
        return self

    def close(self) -> None:
        """Hang up on the provider, and call ``on_done`` if it is still due. Servers call this."""
        try:
            self._stream.close()
        finally:  # even if the application's on_event raises
            with self._reading:
                # A signal handler or on_event may call this inside `_read`, which then ends it.
                if not (self._has_ended or self._is_reading):
                    try:
                        outcome: Reply | LLMError = self._stream.result()
                    except LLMError as error:
                        outcome = error
                    self._end(outcome)

    def __iter__(self) -> Iterator[bytes]:
        # Django iterates asynchronously only if iter() fails. Under ASGI it reads a plain iterator
        # to its end before it sends any of it.
        caller = sys._getframe(1).f_globals.get("__name__")
        if caller == "django.http.response" and _in_django_asgi():
            raise TypeError("Under ASGI, an EventStream is iterated asynchronously.")
        return self._frames_then_close()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        import asyncio  # an ASGI server has loaded it, and other programs need not

        frames = self._frames()
        with _request_thread() as run:
            try:
                while frame := await run(lambda: next(frames, None)):
                    yield frame
            finally:
                if not self._has_ended:
                    self._stream.cancel()  # this wakes the thread, if it is waiting for the model
                    await asyncio.shield(run(self.close))

    def __del__(self) -> None:
        # An ASGI framework may drop a response without closing it, if the browser left early.
        if self._on_done is None or self._has_ended:
            return
        asyncio = sys.modules.get("asyncio")
        if loop := asyncio and asyncio._get_running_loop():
            loop.run_in_executor(None, self.close)
        else:
            self.close()

    def _frames_then_close(self) -> Iterator[bytes]:
        # `__aiter__` does not use this. Its iterator may be dropped on the event loop, and closing
        # there would block the loop.
        with closing(self):
            yield from self._frames()

    def _frames(self) -> Iterator[bytes]:
        try:
            event = None
            while not isinstance(event, Done):
                event = self._held.popleft() if self._held else self._read()
                if fields := self._view.of(event):
                    yield _frame(fields)
                    # A WSGI server learns that the browser has left only when a write fails, and
                    # the first write to a closed socket succeeds.
                    if fields["type"] == "waiting":
                        yield b":\n\n"
        except LLMError as error:
            if not isinstance(error, Cancelled):
                _log_failure(error, self._call_id)
            yield _frame({"type": "error", "reason": error.reason, "transient": error.transient})

    def _read(self) -> Event:
        """The next event.

        `on_done` runs before the last event is sent. So the turn is saved by the time that the
        browser makes its next request.
        """
        with self._reading:
            try:
                event = self._next_event()
            except LLMError as error:
                self._end(error)
                raise
            except BaseException:  # from the application's on_event or validator, or a signal
                self.close()
                raise
            if isinstance(event, Done):
                self._end(event.reply)
            self._call_id = getattr(event, "call_id", self._call_id)
            return event

    def _next_event(self) -> Event:
        try:
            self._is_reading = True
            return next(self._stream, None) or Done(self._stream.result())
        finally:
            self._is_reading = False

    def _end(self, outcome: Reply | LLMError) -> None:
        was_running, self._has_ended = not self._has_ended, True
        # A forked child has a copy of this body, and its parent saves the turn.
        if was_running and self._on_done and self._process == this_process():
            try:
                self._on_done(outcome)
            except Exception:  # the browser is still owed its last event
                log.exception("The on_done function of an EventStream failed.")


def _frame(fields: Json) -> bytes:
    # JSON escapes every line end, so no text can begin an event of its own.
    return f"data: {json.dumps(fields)}\n\n".encode()


def _log_failure(error: LLMError, call_id: str) -> None:
    """Log the facts, but not the message: a provider's message can quote the prompt."""
    facts: Json = {"call_id": call_id, "provider": error.provider, "model": error.model}
    for record in error.attempts:
        if record.attempt == error.attempt:
            facts |= log_fields(call_id, record)
    log.error("The stream failed: %s %s", error.reason, facts, extra=facts)


def _in_django_asgi() -> bool:
    """Whether Django's ASGI handler is serving this request. It gives each a thread of its own."""
    asgiref = sys.modules.get("asgiref.sync")
    return bool(asgiref and asgiref.SyncToAsync.thread_sensitive_context.get(None))


@contextmanager
def _request_thread() -> Iterator[Callable[[Callable[[], Any]], Awaitable[Any]]]:
    """Yields a way to run blocking functions in turn, on a thread that serves only this request."""
    if _in_django_asgi():  # Django closes the database connections that are opened on its thread
        sync_to_async = sys.modules["asgiref.sync"].sync_to_async
        yield lambda function: sync_to_async(function)()
        return

    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    # The loop's own pool has a few threads, and silent streams would soon take them all.
    loop, context = asyncio.get_running_loop(), copy_context()
    thread = ThreadPoolExecutor(1, "llmretry-web")
    try:
        yield lambda function: loop.run_in_executor(thread, context.run, function)
    finally:
        thread.shutdown(wait=False)
