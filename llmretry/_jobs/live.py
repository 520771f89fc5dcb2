"""Sending a job's rows as ordinary calls, several at once."""

from collections.abc import Iterable
from contextlib import ExitStack

from .._base.errors import ConfigError, LLMError
from .._map.pool import CallPool
from .join import Standing
from .report import Stop
from .work import Work


def send_live(work: Work, pool: CallPool, places: Iterable[int], *, new_model: bool) -> Stop | None:
    """Send rows until they, the budget or the time run out. Returns the budget that did, if one.

    A `new_model` has to answer once before its fallbacks may. Otherwise a mistyped name would buy
    every answer again from a fallback.
    """
    try:
        return _send(work, pool, places, new_model)
    finally:
        _record_the_rest(work, pool)


def _send(work: Work, pool: CallPool, places: Iterable[int], new_model: bool) -> Stop | None:
    """A call starts only when every answer so far is written, which bounds a crash's cost."""
    queue, bill, breaker = iter(places), work.bill, pool.breaker
    place, spent = next(queue, None), None
    while not (pool.must_stop() or pool.crashes):
        may_start = (bill.has_room and not spent) or not pool.running
        if place is not None and may_start and pool.has_room():
            row = work.rows[place]
            if spent := bill.book(place, row):
                if not pool.running:
                    return spent
                continue
            breaker.expects_bad_prompts = (
                breaker.has_answer and work.join.standings[place] != Standing.OPEN
            )
            try:
                prompt = work.settings.prompt_of(row)
            except ConfigError as error:  # a missing file is no sign of trouble with other rows
                work.record(place, error)
            else:
                system, is_proven = work.settings.system_of(row), work.join.settings_work
                pool.start(place, prompt, fallbacks=is_proven or not new_model, system=system)
            place = next(queue, None)
        elif place is None and not pool.running:
            break
        elif (ended := pool.wait()) is not None:
            _record(work, pool, ended)
            spent = None  # it may have cost less than was set aside
    return None


def _record_the_rest(work: Work, pool: CallPool) -> None:
    """End the calls in flight and keep what has come, even if one of the writes fails."""
    with ExitStack() as records:
        try:
            if pool.running:  # stopping is final, and would cut short the run's last steps
                pool.stop()
        finally:
            results = pool.results.copy()
            # The last to be added runs first, and that should be the answers.
            for place in sorted(
                results, key=lambda place: not isinstance(results[place], LLMError)
            ):
                records.callback(_record, work, pool, place)


def _record(work: Work, pool: CallPool, place: int) -> None:
    # A validator that has crashed says nothing about the answer.
    work.record(place, pool.results.pop(place), may_hold=place not in pool.crashes)
