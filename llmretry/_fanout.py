"""Many calls at once, each on a thread of its own, managed from the caller's thread.

The input is read, and events and results are delivered, on the caller's thread alone.
"""

import logging
import queue
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import Any, Generic, TypeVar

from ._cancel import CancelToken
from ._errors import AuthError, Cancelled, ConfigError, LLMError, QuotaExceeded
from ._events import LifecycleEvent
from ._messages import Prompt
from ._progress import RunBar
from ._reply import Reply
from ._request import Request
from ._route import Route
from ._runner import TICK, Call, OnEvent
from ._threads import workers

Tag = TypeVar("Tag")
Result = Reply | LLMError

DEFAULT_CONCURRENCY = 8
# How many finished results, for each thread, may wait in order behind a slow one.
_LOOKAHEAD = 16


def _stops_the_run(result: LLMError) -> bool:
    """Whether every other call would fail in the same way."""
    if isinstance(result, ConfigError):
        return result.attempt > 0  # not the prompt's fault, but the key's or the host's
    return isinstance(result, AuthError | QuotaExceeded)


class Fanout(Generic[Tag]):
    def __init__(
        self,
        routes: Sequence[Route],
        on_event: OnEvent | None,
        concurrency: int,
        options: Mapping[str, Any],
    ) -> None:
        if type(concurrency) is not int or concurrency < 1:
            raise ConfigError(f"concurrency must be a whole number above 0, not {concurrency!r}.")
        self._outer = Request("", options).cancel  # and a wrong option is refused once, now
        self._token = CancelToken()
        self._options = {**options, "cancel": self._token}
        self._routes = routes
        self._on_event = on_event
        self._inbox: queue.SimpleQueue[tuple[Tag, Result | BaseException] | LifecycleEvent]
        self._inbox = queue.SimpleQueue()
        self.concurrency = concurrency
        self.running = 0
        #: The error that stopped the run, if one did.
        self.fatal: LLMError | None = None
        self.bar: RunBar | None = None
        self.retry_log_level = logging.WARNING

    def __enter__(self) -> "Fanout[Tag]":
        if self._outer:
            self._outer._subscribe(self._token.cancel)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()
        if self._outer:
            self._outer._unsubscribe(self._token.cancel)
        if self.bar:
            self.bar.close()

    @property
    def cancelled(self) -> bool:
        return self._token.cancelled

    def show_progress(self, total: int | None) -> None:
        self.bar, self.retry_log_level = RunBar(total), logging.INFO

    def cancel(self) -> None:
        self._token.cancel()

    def start(self, tag: Tag, prompt: Prompt, **options: Any) -> None:
        relay = self._inbox.put if self._on_event or self.bar else None
        try:
            # Built here, so that the caller may reuse its message list for the next prompt.
            request = Request(prompt, self._options | options)
            call = Call(
                self._routes, request, relay, deliver=False, retry_log_level=self.retry_log_level
            )
        except ConfigError as error:
            self._inbox.put((tag, error))
        else:
            workers.get().run(partial(self._complete, tag, call))
        self.running += 1

    def _complete(self, tag: Tag, call: Call) -> None:
        result: Result | BaseException
        try:
            deque(call.events(), maxlen=0)
            result = call.result()
        except BaseException as error:
            result = error
        if isinstance(result, LLMError) and _stops_the_run(result):
            self.fatal = self.fatal or result
            self.cancel()
        self._inbox.put((tag, result))

    def has_room(self) -> bool:
        return self.running < self.concurrency and not self.cancelled

    def has_news(self) -> bool:
        return not self._inbox.empty()

    def wait(self, timeout: float = TICK) -> tuple[Tag, Result] | None:
        """The next call to end, or None if something else or nothing happened first."""
        try:
            news = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None
        if not isinstance(news, tuple):
            if self.bar:
                self.bar.note(news)
            if self._on_event:
                self._on_event(news)
            return None
        self.running -= 1
        tag, result = news
        if not isinstance(result, Reply | LLMError):
            raise result
        if self.bar and not isinstance(result, Cancelled):
            self.bar.count(failed=isinstance(result, LLMError))
        return tag, result


def in_order(
    fanout: Fanout[int], prompts: Iterable[Prompt], *, progress: bool
) -> Generator[Result, None, None]:
    """Run `prompts`, and yield their results in the same order."""
    source: Iterator[Prompt] | None = iter(prompts)
    source_error: Exception | None = None
    finished: dict[int, Result] = {}
    started = yielded = 0
    with fanout:
        if progress:
            fanout.show_progress(len(prompts) if isinstance(prompts, Sized) else None)
        while source is not None or yielded < started:
            is_ready = yielded in finished
            # Run far ahead of a slow call, but not of a slow reader, who may be about to leave.
            window = fanout.concurrency * (2 if is_ready else _LOOKAHEAD)
            if fanout.cancelled and not (fanout.fatal and isinstance(finished.get(yielded), Reply)):
                if not (fanout.fatal and fanout.has_news()):
                    raise fanout.fatal or Cancelled("The run was cancelled.")
            elif source is not None and fanout.has_room() and started - yielded < window:
                try:
                    prompt = next(source)
                except StopIteration:
                    source = None
                except Exception as error:  # what is under way is paid for, so it comes first
                    source, source_error = None, error
                else:
                    fanout.start(started, prompt)
                    started += 1
                continue
            elif is_ready and not fanout.has_news():
                yielded += 1
                yield finished.pop(yielded - 1)
                continue
            if ended := fanout.wait():
                finished[ended[0]] = ended[1]
    if source_error:
        raise source_error
