"""Sending a job's rows as ordinary calls, several at once."""

from collections.abc import Iterable
from contextlib import ExitStack
from itertools import chain

from .._base.errors import ConfigError, LLMError
from .._map.pool import CallPool
from .inputs.checked import InputRow
from .report import Stop
from .stored.join import Standing
from .work import Work


def send_live(work: Work, pool: CallPool, places: Iterable[int], *, new_model: bool) -> Stop | None:
    """Send rows until they, the time or a budget run out. Returns the budget's name if it did.

    The name of a `new_model` may be mistyped, and then a fallback would answer every row again. So
    that model is first tried alone, one row at a time, until it answers or proves to be down.
    """
    is_on_trial = new_model and not work.join.settings_work and any(m.rank for m in pool.models)
    try:
        return _send(work, pool, places, is_on_trial)
    finally:
        _record_the_rest(work, pool)


def _send(work: Work, pool: CallPool, places: Iterable[int], is_on_trial: bool) -> Stop | None:
    """A call starts only when every answer so far is written, which bounds a crash's cost."""
    queue, bill = iter(places), work.bill
    place, spent = next(queue, None), None
    while not (pool.must_stop() or pool.crashes):
        may_start = not pool.running or (bill.has_room and not (spent or is_on_trial))
        if place is not None and may_start and pool.has_room():
            row = work.rows[place]
            if not (spent := bill.book(place, row)):
                _start(work, pool, place, row, is_on_trial)
                place = next(queue, None)
            elif not pool.running:
                return spent
        elif place is None and not pool.running:
            break
        elif (ended := pool.wait()) is not None:
            result, spent = pool.results[ended], None  # it may have cost less than was set aside
            if is_on_trial and isinstance(result, LLMError) and result.transient:
                bill.count(ended, pool.results.pop(ended))
                queue = chain([] if place is None else [place], queue)
                place, is_on_trial = ended, False
            else:
                _record(work, pool, ended)
                is_on_trial &= not work.join.settings_work
    return None


def _start(work: Work, pool: CallPool, place: int, row: InputRow, is_trial: bool) -> None:
    breaker, has_failed_before = pool.breaker, work.join.standings[place] != Standing.OPEN
    breaker.expects_bad_prompts = breaker.has_answer and has_failed_before
    try:
        prompt = work.settings.prompt_of(row)
    except ConfigError as error:  # a missing file is no sign of trouble with other rows
        work.record(place, error)
    else:
        pool.start(place, prompt, is_trial=is_trial, system=work.settings.system_of(row))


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
