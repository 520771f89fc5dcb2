"""A call that is read as it arrives."""

from collections.abc import Iterator
from itertools import chain
from typing import Generic, Self

from ._base.errors import ConfigError, LLMError
from ._base.events import Done, Event, Payload, TextDelta
from ._base.reply import Parsed, Reply
from ._base.status_line import StatusLine
from ._call.runner import Runner


class Stream(Generic[Parsed]):
    """The events of one call. Made by :meth:`Client.stream`.

    Iteration, :meth:`text` and :meth:`result` share one position, so you can switch between
    them. Leaving the ``with`` block, or dropping the stream, hangs up.
    """

    def __init__(self, call: Runner, *, restart: bool, progress: bool) -> None:
        self._call = call
        self._restart = restart
        self._status = StatusLine(Payload | Done) if progress else None
        events = self._status.following(call.events()) if self._status else call.events()
        try:
            first = [next(events)]  # this sends the request
        except LLMError as error:
            if not call.failed_with(error):  # it came from on_event
                raise
            first = []  # like any other failure, it is raised by reading
        self._events = chain(first, events, _unless_whole(call))

    def __iter__(self) -> Iterator[Event]:
        return self._events

    def __next__(self) -> Event:
        return next(self._events)

    def text(self) -> Iterator[str]:
        """Yield the pieces of the answer, and nothing else."""
        if self._restart:
            raise ConfigError(
                "text() cannot take back what it has yielded. With restart=True, iterate the "
                "events and start again at each Restarted."
            )
        if self._status:
            self._status.output = TextDelta | Done
        return (event.text for event in self._events if type(event) is TextDelta)

    def result(self) -> Reply[Parsed]:
        """Read to the end, and return the reply or raise the error."""
        for _ in self._events:
            pass
        return self._call.result()

    def cancel(self) -> None:
        """Hang up, and make the reader raise :class:`Cancelled`. Safe in any thread."""
        self._call.cancel()

    def close(self) -> None:
        """Hang up and end the call, if it has not ended."""
        if self._status:
            self._status.clear()
        self._call.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _unless_whole(call: Runner) -> Iterator[Event]:
    """Keep a stream that has failed or was interrupted from seeming to end well."""
    call.result()
    yield from ()
