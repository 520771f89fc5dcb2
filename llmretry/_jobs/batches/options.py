"""What a run through a Batch API is asked to do, and the moment that ``finish_by`` names."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time, timedelta

from ..._base.errors import ConfigError

FinishBy = datetime | time | str

_LATELY = 12 * 3600


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    wait: bool
    cancel: bool
    finish_by: datetime | time | None
    #: Takes a sentence that the user should see while the run goes on.
    tell: Callable[[str], None]
    # These are the run's own options.
    redo: bool = False
    token_budget: int | None = None
    max_cost: float | None = None
    progress: bool = False


def batch_options(
    *,
    batch_api: bool,
    wait: bool,
    cancel: bool,
    finish_by: FinishBy | None,
    tell: Callable[[str], None],
) -> BatchOptions | None:
    """None for a run that sends its rows live."""
    if not (batch_api or cancel):
        if finish_by is not None or not wait:
            raise ConfigError(
                "wait=False (--no-wait) and finish_by (--finish-by) need batch_api (--batch-api)."
            )
        return None
    due = None if finish_by is None else _checked_finish_by(finish_by)
    return BatchOptions(wait=wait, cancel=cancel, finish_by=due, tell=tell)


def _checked_finish_by(given: FinishBy) -> datetime | time:
    if isinstance(given, datetime | time):
        return given
    # A colon is required, so that "6" or a date alone is not taken for some hour.
    if isinstance(given, str) and ":" in given:
        text = re.sub(r"^(?=\d:)", "0", given.strip())
        for kind in datetime, time:
            with suppress(ValueError):
                return kind.fromisoformat(text)
    raise ConfigError(
        f'finish_by must be a time such as "06:30" or "2027-03-01 06:30", not {given!r}.'
    )


def due_at(finish_by: datetime | time, began: float, now: float) -> float:
    """In seconds since 1970. A time with no zone is local.

    A time of day means its first occurrence after the first batch `began`, so a cron line that
    runs a minute late still finds it due. Half a day later, it moves on to the next day.
    """
    if isinstance(finish_by, datetime):
        return finish_by.timestamp()
    after = max(began, now - _LATELY)
    due = datetime.combine(datetime.fromtimestamp(after, finish_by.tzinfo).date(), finish_by)
    return (due if due.timestamp() > after else due + timedelta(days=1)).timestamp()
