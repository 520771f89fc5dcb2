"""Many calls at once, each on a thread of its own, managed from the caller's thread."""

import logging
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._base import clock
from .._base.cancel import CancelToken
from .._base.errors import Cancelled, ConfigError, LLMError
from .._base.events import LifecycleEvent, Retrying
from .._base.reply import Reply, Usage, usage_of
from .._base.scope import Scope
from .._base.threads import Mailbox, workers
from .._call.asking import Asking
from .._call.model import Model
from .._call.runner import TICK, OnEvent, Runner
from .._protocols.requests.messages import Prompt
from .._protocols.requests.request import Request
from .bar import RunBar
from .breaker import Breaker
from .seats import Seat, Seats

log = logging.getLogger("llmretry")

Result = Reply | LLMError
# How many calls may wait without a seat, or as many as there are seats if that is more.
_STANDING_ROOM = 8


def most_running(concurrency: int) -> int:
    return concurrency + max(concurrency, _STANDING_ROOM)


class _Ended(NamedTuple):
    place: int
    result: Result
    by_model: Sequence[LLMError | None]


class CallPool:
    """Runs calls, each known by its place in the input. Events reach the caller's thread alone."""

    def __init__(
        self,
        models: Sequence[Model],
        on_event: OnEvent | None,
        concurrency: int,
        options: Mapping[str, Any],
        *,
        stop_at: float = math.inf,
        check: Callable[[Reply], object] = lambda _: None,
    ) -> None:
        """`check` may fail a call whose reply is of no use, by raising an LLMError."""
        if type(concurrency) is not int or concurrency < 1:
            raise ConfigError(f"concurrency must be a whole number above 0, not {concurrency!r}.")
        request = Request("Any prompt", options)
        models[0].body(request)  # refuses now the options that no prompt could be sent with
        #: A sentence for each fallback that cannot take the options, and so is never asked.
        self.warnings: list[str] = []
        self.models = [models[0], *(each for each in models[1:] if self._fits(each, request))]
        self._check = check
        self._scope = Scope(request.cancel, self.cancel)
        self._token = CancelToken()
        priority = request.priority or models[0].priority or "low"
        self._options = {**options, "cancel": self._token, "priority": priority}
        self._on_event = on_event
        self._stop_at = stop_at
        self._inbox: Mailbox[_Ended | LifecycleEvent | None] = Mailbox()
        self._bar: RunBar | None = None
        self._seats = Seats(concurrency, partial(self._inbox.put, None))
        self.concurrency = concurrency
        self.breaker = Breaker(models[0].policy)
        self.running: set[int] = set()
        #: Those of the running calls that have failed at least once.
        self.retrying: set[int] = set()
        #: The results that the caller has not yet removed. Each call's own thread puts its result
        #: here, so a Ctrl-C on the caller's thread cannot drop one on the way.
        self.results: dict[int, Result] = {}
        #: What the calls that have ended used, in all their attempts.
        self.usage = Usage()
        #: What the user's own validator raised, by place. No call starts after one of these.
        self.crashes: dict[int, BaseException] = {}
        #: What stopped the run: a failure that would meet every call, or what `on_event` raised.
        self.fatal: Exception | None = None

    def __enter__(self) -> "CallPool":
        for warning in self.warnings:
            log.warning("%s", warning)
        self._scope.open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            self.stop()
        finally:
            if self._bar:
                self._bar.close()
            self._scope.close()

    def cancel(self) -> None:
        """Safe in any thread or a signal handler."""
        self._token.cancel()
        self._inbox.put(None)

    @property
    def cancelled(self) -> bool:
        return self._token.cancelled

    def must_stop(self) -> bool:
        return self._token.cancelled or clock.now() >= self._stop_at

    def show_progress(self, total: int | None) -> None:
        self._bar = RunBar(total)

    def has_room(self) -> bool:
        """Whether to start another call. What has already happened is dealt with first."""
        room = 1 if self.breaker.is_tripped else most_running(self.concurrency)
        has_room = len(self.running) < room
        return has_room and self._seats.has_free and not (self._inbox.items or self.crashes)

    def start(self, place: int, prompt: Prompt, *, is_trial: bool = False, **options: Any) -> None:
        """Start a call. If the breaker has tripped, pause first, or stop the run instead.

        A trial asks only the primary and its replicas, and does not retry.
        """
        if self.breaker.is_tripped and not self._pause():
            return
        relay = self._inbox.put if self._on_event or self._bar else None
        try:
            # Built here, so that the caller may reuse its message list for the next prompt.
            request = Request(prompt, self._options | options)
            seat = Seat(self._seats, place)
            call = Runner(
                [_once(m) for m in self.models if not m.rank] if is_trial else self.models,
                Asking(request, self.models[0]),
                relay,
                deliver=False,
                keep_answer=True,
                seat=seat,
                retries_shown=self._bar is not None,
            )
        except ConfigError as error:
            self._end(_Ended(place, error, [None]))
        else:
            seat.take(call.wake)
            workers.get().run(partial(self._complete, place, call))
        self.running.add(place)

    def wait(self) -> int | None:
        """The place of the next call to end, or None if something else or nothing came first."""
        self._scope.check_process()
        return self._handle(self._inbox.get(min(max(self._stop_at - clock.now(), 0), TICK)))

    def stop(self) -> None:
        """Cancel the calls in flight and wait for their ends. Some may have had their answer."""
        self._token.cancel()
        if self._scope.is_inherited or sys.is_finalizing():
            return  # the calls' threads do not run here
        try:
            # Ctrl-C can leave a call in `running` that has ended, so do not wait for it for ever.
            give_up_at = clock.now() + TICK
            while self._inbox.items or (self.running and clock.now() < give_up_at):
                if self._handle(self._inbox.get(TICK)) is not None:
                    give_up_at = clock.now() + TICK
        finally:
            self.running.clear()

    def _fits(self, fallback: Model, request: Request) -> bool:
        try:
            fallback.body(request)
        except ConfigError as error:
            self.warnings.append(f"Skipping the fallback {fallback.endpoint.model}: {error}")
            return False
        return True

    def _stop_for(self, error: Exception) -> None:
        self.fatal = self.fatal or error
        self.cancel()

    def _complete(self, place: int, call: Runner) -> None:
        try:
            for event in call.events():
                if type(event) is Retrying:
                    self.retrying.add(place)
        except LLMError:
            pass  # it is the call's result
        except BaseException as error:
            self.crashes[place] = error
        try:
            self._check(reply := call.result())
            result: Result = reply
        except LLMError as error:
            result = error.with_traceback(None)  # whose frames would keep the whole request alive
        self._end(_Ended(place, result, call.last_errors()))

    def _end(self, ended: _Ended) -> None:
        self.results[ended.place] = ended.result
        self._inbox.put(ended)

    def _handle(self, news: _Ended | LifecycleEvent | None) -> int | None:
        if isinstance(news, _Ended):
            self.running.discard(news.place)
            self._seats.give_up(news.place)
            self.retrying.discard(news.place)
            self._count(news.result, news.by_model)
            return news.place
        if news and self._bar:
            self._bar.note(news)
        if news and self._on_event:
            try:
                self._on_event(news)
            except Exception as error:  # raised later, once the answers that have come are safe
                self._stop_for(error)
        return None

    def _count(self, result: Result, by_model: Sequence[LLMError | None]) -> None:
        self.usage += usage_of(result.attempts)
        if isinstance(result, Cancelled):
            return
        if self._bar:
            self._bar.count(self.usage, failed=isinstance(result, LLMError))
        if isinstance(result, Reply):
            self.breaker.answered()
            return
        self.breaker.failed(result, by_model)
        if self.breaker.is_certain and not self.cancelled:
            self._stop_for(result)

    def _pause(self) -> bool:
        """Wait until it is time for a probe. Returns whether to send one."""
        error, failures = self.breaker.last_error, self.breaker.failures
        assert error is not None
        seconds = self.breaker.next_probe()
        if seconds is None:
            error.add_note(f"The run was stopped, because {failures} calls in a row failed.")
            self._stop_for(error)
            return False
        level = logging.INFO if self._bar else logging.WARNING
        log.log(
            level, "%d calls in a row failed (%s): pausing %.1fs", failures, error.reason, seconds
        )
        if self._bar:
            self._bar.pause(f"{error.reason}, paused for {seconds:.0f}s")
        resume_at = min(clock.now() + seconds, self._stop_at)
        while not self.cancelled and (left := resume_at - clock.now()) > 0:
            self._inbox.get(left)  # no call is running, so only a cancel can come
        return not self.must_stop()


def _once(model: Model) -> Model:
    return model.with_settings({**model.settings, "max_retries": 0})
