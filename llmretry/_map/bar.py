"""The progress bar of ``map`` and of a batch."""

import sys

from .._base.events import Event, Retrying
from .._base.reply import Usage
from .._base.status_line import PLAIN_INTERVAL, is_live, new_bar


def total_tokens(usage: Usage) -> int:
    return (usage.input_tokens or 0) + (usage.output_tokens or 0)


class RunBar:
    """Shows the rate of calls, the time left, the retries, the failures and the tokens."""

    def __init__(self, total: int | None) -> None:
        live = is_live()
        self._retries = self._failures = self._tokens = 0
        self._bar = new_bar(
            total=total,
            unit="call",
            file=sys.stderr if live else _PlainLines(),
            mininterval=0.1 if live else PLAIN_INTERVAL,
            miniters=0,
            postfix=self._counts(),
            ascii=None if live else True,
        )

    def note(self, event: Event) -> None:
        self._retries += isinstance(event, Retrying)
        self._advance(0)

    def count(self, usage_so_far: Usage, *, failed: bool) -> None:
        self._failures += failed
        self._tokens = total_tokens(usage_so_far)
        self._advance(1)

    def pause(self, why: str) -> None:
        self._bar.set_postfix_str(why)

    def close(self) -> None:
        self._bar.close()

    def _advance(self, steps: int) -> None:
        self._bar.set_postfix_str(self._counts(), refresh=False)
        self._bar.update(steps)

    def _counts(self) -> str:
        return f"tokens={self._tokens}, retries={self._retries}, failures={self._failures}"


class _PlainLines:
    """Writes each state of a bar to stderr as a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass
