"""Outages and slow tails, through llmretry, the OpenAI SDK and LiteLLM's Router. Linux only."""

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import groupby, product
from statistics import median
from typing import NamedTuple

import requests

from llmretry.testing import Cut, Hang, Pause, Status

from ..memory.redis_server import RedisServer
from . import chart, results
from .models import Gate, Model, failures, for_seconds, in_parallel, percentile
from .processes import gunicorn, side_by_side
from .routers import ROUTERS, prepare_to_fork

#: In seconds: an answer, the start window, an outage, and the longest wait for a return.
ANSWER, WINDOW, OUTAGE, PATIENCE = 0.03, 1, 15, 35
#: For a site under gunicorn: its workers, a browser's rest, and how long the primary hangs.
WORKERS, REST, SITE_OUTAGE = 8, 0.5, 60
CALLS, CALLERS = 1000, 8


class Cell(str):
    """Its `waits` are when each call began in the outage, how long it took and who answered."""


def outage(name, fault, healthy_first=3):
    """With no `fault` for a script, the primary refuses connections."""
    is_out = threading.Event()
    primary = Model("primary", lambda: ANSWER, lambda: is_out.is_set() and fault)
    gate = None if fault else Gate(primary)
    fallback = Model("fallback", lambda: ANSWER)
    ask = ROUTERS[name]([(gate or primary).url, fallback.url], WINDOW)
    before = list(for_seconds(ask, healthy_first))
    begin, end = (gate.shut, gate.open) if gate else (is_out.set, is_out.clear)
    begin()
    threading.Timer(OUTAGE, end).start()
    over = time.monotonic() + OUTAGE
    calls = []
    for result in for_seconds(ask, OUTAGE + PATIENCE):
        calls.append(result)
        if result.by == "primary":
            break
    back = result.began + result.seconds - over
    after = list(for_seconds(ask, 2))  # or else a library that waits would have few quick calls
    usual = median(result.seconds for result in before + calls + after)
    lost = max(sum(result.seconds - usual for result in calls if result.began < over), 0)
    returned = f"back in {back:.1f} s" if calls[-1].by == "primary" else "not back"
    calls = before + calls + after
    cell = Cell(
        f"{lost:.2f} s lost, {returned}, {_extra(calls, primary, fallback)}{_failed(calls)}"
    )
    cell.waits = [(round(c.began - over + OUTAGE, 2), round(c.seconds, 3), c.by) for c in calls]
    return cell


def site(name, window=None, total=None, recycled=False):
    """With `recycled`, a worker is replaced after 20 requests, and all share a Redis."""
    primary, fallback = Model("primary", lambda: ANSWER, Hang), Model("fallback", lambda: ANSWER)
    settings = {"workers": WORKERS, "max_requests": 20 * recycled, "loglevel": "critical"}

    def ask():
        response = requests.get(f"{url}/ask", timeout=2 * SITE_OUTAGE)
        response.raise_for_status()
        return response.text

    with RedisServer() if recycled else nullcontext() as redis:
        make = partial(
            ROUTERS[name], [primary.url, fallback.url], window, total, redis and redis.url
        )
        with gunicorn(make, **settings) as url, ThreadPoolExecutor(WORKERS) as pool:
            requests.get(url, timeout=60).raise_for_status()
            browsers = pool.map(list, [for_seconds(ask, SITE_OUTAGE, REST) for _ in range(WORKERS)])
            calls = [result for browser in browsers for result in browser]
    lost, longest = sum(c.seconds - ANSWER for c in calls), max(c.seconds for c in calls)
    return (
        f"{lost:.0f} s lost, longest {longest:.1f} s, {_extra(calls, primary, fallback)}, "
        f"{failures(calls)} of {len(calls)} failed"
    )


def broken_streams(name, share):
    """The caller has been given a part of each answer that breaks."""
    rng, broken = random.Random(1), ["half", Pause(ANSWER), Cut()]
    primary = Model("primary", lambda: ANSWER, lambda: rng.random() < share and broken)
    fallback = Model("fallback", lambda: ANSWER)
    calls = list(for_seconds(ROUTERS[name]([primary.url, fallback.url], WINDOW), 2 * OUTAGE))
    whole = sum(result.by in ("primary", "fallback") for result in calls)
    return f"{len(calls) - whole} of {len(calls)} failed, {_by_primary(calls)}"


def tail(name, slowdown=1):
    """After a fifth as many calls that are not counted, every answer slows by `slowdown`."""
    rng = random.Random(1)

    def delay(scale):
        seconds = scale * rng.uniform(0.07, 0.09)
        return seconds * (rng.uniform(10, 20) if rng.random() < 0.04 else 1)

    model = Model("primary", partial(delay, 1))
    ask = ROUTERS[name]([model.url], 60, **({"hedge": True} if name == "llmretry" else {}))
    in_parallel(ask, CALLS // 5, CALLERS)
    model.delay, earlier = partial(delay, slowdown), len(model.requests)
    calls = in_parallel(ask, CALLS // slowdown, CALLERS)
    extra = (len(model.requests) - earlier) / len(calls) - 1
    return f"p99 {percentile(calls, 0.99):.2f} s, {extra:.1%} more requests{_failed(calls)}"


def stray_errors(name):
    rng = random.Random(1)
    primary = Model("primary", lambda: ANSWER, lambda: rng.random() < 0.02 and Status(503))
    fallback = Model("fallback", lambda: ANSWER)
    ask = ROUTERS[name]([primary.url, fallback.url], WINDOW)
    calls = in_parallel(ask, CALLS, CALLERS // 2)
    return f"{_by_primary(calls)}, {_extra(calls, primary, fallback)}{_failed(calls)}"


def _by_primary(calls):
    return f"{sum(result.by == 'primary' for result in calls) / len(calls):.1%} by the primary"


def _extra(calls, *models):
    """Requests beyond one for each call that was answered."""
    sent = sum(len(model.requests) for model in models)
    return f"{sent - len(calls) + failures(calls)} extra"


def _failed(calls):
    return f", {failures(calls)} of {len(calls)} failed" if failures(calls) else ""


class Scenario(NamedTuple):
    title: str
    #: Takes a library's name, and returns its cell of the table.
    run: Callable
    target: str
    #: Neighbours with the same batch run side by side, at most `at_once` cells at a time.
    batch: int
    at_once: int = 24


# A heartbeat resets the peers' timeouts, so these streams end when the outage would have.
_BEATS = [Pause(OUTAGE, heartbeat=0.2), "primary"]
_SOON = "under 1.5 s lost, back within 5 s, none failed"
SCENARIOS = {
    "hang": Scenario("A hang", partial(outage, fault=Hang()), _SOON, 1),
    "cold": Scenario(
        "A hang from the first call", partial(outage, fault=Hang(), healthy_first=0), _SOON, 1
    ),
    "heartbeats": Scenario("Only heartbeats", partial(outage, fault=_BEATS), _SOON, 1),
    "503": Scenario("503s", partial(outage, fault=Status(503)), _SOON, 2),
    "refused": Scenario("Refused connections", partial(outage, fault=None), _SOON, 2),
    "broken": Scenario(
        "30% of streams break", partial(broken_streams, share=0.3), "a tenth failed", 2
    ),
    "seldom": Scenario(
        "1% of streams break", partial(broken_streams, share=0.01), "the primary keeps them", 2
    ),
    "defaults": Scenario(
        "A hang under gunicorn, at the defaults", site, "none failed, longest about 15 s", 3
    ),
    "recycled": Scenario(
        "A hang under gunicorn, with recycled workers and Redis",
        partial(site, window=5, recycled=True),
        "a quarter of the Router's time, for about as few requests",
        3,
    ),
    "tail": Scenario("A slow tail", tail, "a quarter of the SDK's p99, for 10% more", 4, 2),
    "slower": Scenario(
        "The same, three times slower", partial(tail, slowdown=3), "none failed, 10% more", 5
    ),
    "strays": Scenario("2% of calls get a 503", stray_errors, "95% by the primary", 6, 3),
}


def main():
    parser = results.parser_for(__doc__, SCENARIOS, protocols=False)
    parser.add_argument("--only", choices=ROUTERS, help="run one library alone")
    arguments = results.parse(parser, SCENARIOS)
    if arguments.only and arguments.save:
        parser.error("--save needs every library")
    names = [arguments.only] if arguments.only else list(ROUTERS)
    prepare_to_fork(names)
    rows = [["Trouble", *names]]
    for _, batch in groupby(map(SCENARIOS.get, arguments.names), lambda each: each.batch):
        scenarios = list(batch)
        works = [partial(each.run, name) for each, name in product(scenarios, names)]
        cells = iter(side_by_side(works, scenarios[0].at_once))
        for scenario in scenarios:
            rows.append([scenario.title, *(next(cells) for _ in names)])
            print(f"{scenario.title} (target: {scenario.target})")
            for name, cell in zip(names, rows[-1][1:], strict=True):
                print(f"  {name:24}{cell}", flush=True)
    if arguments.save:
        waits = [
            (name, *wait)
            for name, cell in zip(names, rows[1][1:], strict=True)
            for wait in cell.waits
        ]
        results.save(outage=rows, waits=[("Library", "Began", "Seconds", "Answered by"), *waits])
        chart.draw()


if __name__ == "__main__":
    main()
