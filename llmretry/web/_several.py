"""The events of a tool loop, made to look like those of one call."""

import logging
from collections.abc import Generator, Iterable

from .._base.errors import Cancelled, ConfigError, LLMError
from .._base.events import (
    AttemptStarted,
    Done,
    Event,
    Restarted,
    TextDelta,
)
from .._base.reply import Reply

log = logging.getLogger("llmretry")


class SeveralCalls:
    """Calls made in turn, with the methods of one `Stream`. It keeps each `Done` to itself."""

    def __init__(self, events: Iterable[Event]) -> None:
        if not isinstance(events, Iterable):
            raise _not_events(type(events).__name__)
        self._events = iter(events)
        self._is_cancelled = False
        self._error: LLMError | None = None
        self._reply: Reply | None = None  # the latest call's, once it is whole
        self._texts: list[str] = []  # the latest call's

    def __next__(self) -> Event:
        while not (self._is_cancelled or self._error):
            try:
                event = next(self._events)
            except LLMError as error:
                self._error = error
                break
            if not isinstance(event, Event):
                self._error = _not_events(f"an item of type {type(event).__name__}")
            elif isinstance(event, Done):
                self._reply = event.reply
            else:
                self._note(event)
                return event
        raise StopIteration

    def _note(self, event: Event) -> None:
        is_new_call = isinstance(event, AttemptStarted) and event.attempt == 1
        if is_new_call or isinstance(event, Restarted):
            self._reply, self._texts = None, []
        elif isinstance(event, TextDelta):
            self._texts.append(event.text)

    def cancel(self) -> None:
        """Stop at the next event. A generator cannot be closed while another thread runs it."""
        self._is_cancelled = True

    close = cancel

    def result(self) -> Reply:
        """Close the generator, which hangs up on its call. Return the last reply, or raise."""
        if isinstance(self._events, Generator):
            try:
                self._events.close()
            except Exception:  # on_done is still owed its call
                log.exception("The generator of an EventStream failed as it was closed.")
        if self._is_cancelled and not self._error:
            so_far = Reply("".join(self._texts), finish_reason="other") if self._texts else None
            self._error = Cancelled("The call was cancelled.", partial=self._reply or so_far)
        if self._error or not self._reply:
            raise self._error or _not_events("events that end before their call's Done")
        return self._reply


def _not_events(given: str) -> ConfigError:
    return ConfigError(
        f"EventStream was given {given}. Give it client.stream(...), or a generator that does "
        "'yield from client.stream(...)' for each call."
    )
