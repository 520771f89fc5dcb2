"""``Client.map``: many calls at once, with their results in the order of the prompts."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from .._base.errors import Cancelled, ConfigError
from .._base.reply import Reply
from .._call.model import Model
from .._call.runner import OnEvent
from .._protocols.requests.messages import Prompt
from .pool import CallPool, Result

# How many finished results, for each thread, may wait in order behind a slow one.
_LOOKAHEAD = 16
# How many more may wait behind a call that is being retried, which can take minutes.
_LOOKAHEAD_PAST_A_RETRY = 10_000


def map_prompts(
    models: Sequence[Model],
    on_event: OnEvent | None,
    prompts: Iterable[Prompt],
    concurrency: int,
    options: Mapping[str, Any],
    *,
    progress: bool,
) -> Generator[Result, None, None]:
    if hasattr(type(prompts), "columns"):  # iterating over a data frame gives its column names
        raise ConfigError(
            'map() takes prompts, not a data frame. Pass one column, as in frame["prompt"], or '
            'give frame.to_dict("records") and a template to run_batch().'
        )
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise ConfigError("map() takes an iterable of prompts. For one, use complete().")
    return _in_order(CallPool(models, on_event, concurrency, options), prompts, progress=progress)


def _in_order(
    pool: CallPool, prompts: Iterable[Prompt], *, progress: bool
) -> Generator[Result, None, None]:
    feed = _Feed(pool, prompts)
    place = 0
    with pool:
        if progress:
            pool.show_progress(len(prompts) if isinstance(prompts, Sized) else None)
        try:
            while feed.run_until(place):
                # Not `pop`: Python raises Ctrl-C after a call, which would drop this result.
                result = pool.results[place]
                del pool.results[place]
                place += 1
                yield result
        except (Exception, KeyboardInterrupt):
            pool.stop()
            yield from _answers_from(place, pool)
            raise
    if feed.error:
        raise feed.error


class _Feed:
    """Reads the prompts as the pool has room for them."""

    def __init__(self, pool: CallPool, prompts: Iterable[Prompt]) -> None:
        self._pool = pool
        self._prompts: Iterator[Prompt] | None = iter(prompts)
        self._started = 0
        #: What reading the input raised. The calls under way are paid for, so they finish first.
        self.error: Exception | None = None

    def run_until(self, place: int) -> bool:
        """Keep the pool busy until the call at `place` has ended. False if there is none."""
        pool = self._pool
        while self._prompts is not None or place < self._started:
            if pool.cancelled:
                raise pool.fatal or Cancelled("The run was cancelled.")
            if place < self._started and place not in pool.running:
                if place in pool.crashes:
                    raise pool.crashes[place]
                return True
            ahead = pool.concurrency * _LOOKAHEAD
            if place in pool.retrying:
                ahead += _LOOKAHEAD_PAST_A_RETRY
            if self._prompts is not None and pool.has_room() and self._started < place + ahead:
                self._start_next(self._prompts)
            else:
                pool.wait()
        return False

    def _start_next(self, prompts: Iterator[Prompt]) -> None:
        try:
            prompt = next(prompts)
        except StopIteration:
            self._prompts = None
        except Exception as error:
            self._prompts, self.error = None, error
        else:
            self._pool.start(self._started, prompt)
            self._started += 1


def _answers_from(first: int, pool: CallPool) -> Iterator[Result]:
    """The results of a stopped run, up to the last one that holds an answer, whole or invalid."""
    results = pool.results.copy()
    paid = {place for place, result in results.items() if _is_paid_for(result)}
    for place in range(first, max(paid.difference(pool.crashes), default=-1) + 1):
        yield results.get(place, Cancelled("The call was cancelled."))


def _is_paid_for(result: Result) -> bool:
    if isinstance(result, Reply):
        return True
    return result.partial is not None and not isinstance(result, Cancelled)
