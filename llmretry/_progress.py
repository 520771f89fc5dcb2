"""Showing on stderr what a call or a run is waiting for. Built on the lifecycle events."""

import shutil
import sys
from collections.abc import Generator
from functools import cache
from typing import Any

from ._events import Done, Event, Payload, Retrying, Waiting

_WAITING_FOR = {
    "thinking": "model is thinking",
    "backoff": "waiting to retry",
    "rate_limit": "waiting for the rate limit",
}
_PLAIN_INTERVAL = 10  # seconds between lines, where a line cannot be redrawn


def is_live() -> bool:
    """Whether stderr can redraw a line: a terminal can, and so can a notebook."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


@cache
def _bar_class() -> Any:
    from tqdm import tqdm

    # Its text form needs no widgets in a notebook, and without its monitor it starts no thread.
    return type("Bar", (tqdm,), {"monitor_interval": 0})


def _new_bar(**options: Any) -> Any:
    # Left to itself, it draws nothing on a terminal that reports no size.
    columns, rows = shutil.get_terminal_size()
    return _bar_class()(ncols=columns - 1, nrows=rows, **options)


def describe(event: Waiting | Retrying) -> str:
    if isinstance(event, Retrying):
        return f"{event.reason}, retry {event.attempt}/{event.max_retries} in {_short(event.delay)}"
    limit = "" if event.limit is None else f" / {_short(event.limit)}"
    return f"{_WAITING_FOR.get(event.phase, 'waiting for model')} {event.elapsed:.0f}s{limit}"


def _short(seconds: float) -> str:
    return f"{round(seconds, 1 if seconds < 3 else None):g}s"


class StatusLine:
    """One line that is redrawn in place or, where that cannot be done, plain lines now and then."""

    def __init__(self) -> None:
        self.live = is_live()
        self._bar: Any = None
        self._retry: Retrying | None = None
        self._waits = 0

    def show(self, event: Waiting | Retrying) -> None:
        if isinstance(event, Retrying):
            self._retry, self._waits = event, 0
        elif event.phase == "rate_limit" and event.elapsed < 1:
            return
        else:
            self._waits += 1
        if self.live:
            self._draw(self._in_context(event))
        elif isinstance(event, Retrying) or (
            event.phase != "backoff" and self._waits % _PLAIN_INTERVAL == 1
        ):
            print(describe(event), file=sys.stderr, flush=True)
        if isinstance(event, Waiting) and event.phase == "backoff":
            self._waits = 0

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _in_context(self, event: Waiting | Retrying) -> str:
        retry = self._retry
        if retry is None or isinstance(event, Retrying):
            return describe(event)
        if event.phase == "backoff":  # count down
            left = retry.delay - event.elapsed
            return describe(Retrying(retry.attempt, retry.max_retries, retry.reason, left))
        return f"{describe(event)} (retry {retry.attempt}/{retry.max_retries})"

    def _draw(self, text: str) -> None:
        if self._bar is None:
            self._bar = _new_bar(desc=text, bar_format="{desc}", leave=False, file=sys.stderr)
        else:
            self._bar.set_description_str(text)


def with_status_line(
    events: Generator[Event, None, None], *, caller_prints: bool
) -> Generator[Event, None, None]:
    """Pass `events` on, showing the waits and retries among them."""
    line, muted = StatusLine(), False
    try:
        for event in events:
            if isinstance(event, Payload | Done):
                line.clear()
                # Redrawing would now overwrite the start of the line that the caller is printing.
                muted = muted or (caller_prints and event.type == "text_delta" and line.live)
            elif isinstance(event, Retrying) and muted:
                print("\n" + describe(event), file=sys.stderr, flush=True)
                muted = False
            elif isinstance(event, Waiting | Retrying) and not muted:
                line.show(event)
            yield event
    finally:
        events.close()
        line.clear()


class RunBar:
    """A bar for many calls: their rate, the time left, the retries and the failures."""

    def __init__(self, total: int | None) -> None:
        live = is_live()
        self._retries = self._failures = 0
        self._bar = _new_bar(
            total=total,
            unit="call",
            file=sys.stderr if live else _Lines(),
            mininterval=0.1 if live else _PLAIN_INTERVAL,
            miniters=0,
            postfix=self._counts(),
            ascii=None if live else True,
        )

    def note(self, event: Event) -> None:
        self._retries += isinstance(event, Retrying)
        self._advance(0)

    def count(self, *, failed: bool) -> None:
        self._failures += failed
        self._advance(1)

    def close(self) -> None:
        self._bar.close()

    def _advance(self, steps: int) -> None:
        self._bar.set_postfix_str(self._counts(), refresh=False)
        self._bar.update(steps)

    def _counts(self) -> str:
        return f"retries={self._retries}, failures={self._failures}"


class _Lines:
    """Writes each state of a bar to stderr as a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass
