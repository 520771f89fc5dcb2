"""How `map` fares against limits of several kinds, and how soon callers recover from strays."""

import argparse
import logging
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import llmretry
from llmretry.testing import Pause, ScriptedProvider, Status

from .. import limits
from ..limits import Bucket, Concurrency, Strays, Window
from . import results
from .measure import isolate
from .processes import side_by_side

THREADS, LATENCY = 16, 0.05
#: Each limit, how many prompts meet it, and the least seconds in which the last can be answered.
LIMITS = {
    "40 a second, in a bucket of 40": (lambda: Bucket(40), 500, 11.5),
    "2 a second": (lambda: Bucket(2), 30, 14),
    "4 at once": (lambda: Concurrency(4), 300, 3.75),
    "50 in each 3 s window": (lambda: Window(50, 3), 250, 12),
    "10 a second, lifted after 3 s": (lambda: limits.lifting(Bucket(10), 3), 1000, 6),
    "Two strays with a wait of 20 s": (lambda: Strays(1, 1, wait=20), 1000, 3.1),
    "One prompt always refused": (lambda: limits.always_refusing(40, wait=20), 1000, 3.1),
    "5% refused at random": (lambda: limits.at_random(0.05, wait=1), 1000, 3.1),
}
#: Where a refused prompt has a long wait of its own, the others are timed, and the run ends there.
LEFT_BEHIND = {"Two strays with a wait of 20 s": 2, "One prompt always refused": 1}

HINT, CALLS_A_SECOND, TOTAL_TIMEOUT = 20, 10, 10
#: How long an answer takes, and the seconds after which each of two strays comes.
STRAYS = {
    "50 ms answers, strays 21 s apart": (0.05, 1, 22),
    "1 s answers, strays in a row": (1, 3, 3),
}


def run(limit, prompts, left_behind, *, hints):
    """Map the prompts, and describe it as the server saw it."""
    lock, token, began = threading.Lock(), llmretry.CancelToken(), time.monotonic()
    answer_times = []

    def script(request):
        with lock:
            now = time.monotonic() - began
            wait = limit(now, LATENCY, int(request.prompt))
            if wait is not None:
                return Status(429, retry_after=math.ceil(wait) if hints else None)
            answer_times.append(now + LATENCY)
            if left_behind and len(answer_times) == prompts - left_behind:
                token.cancel()
        return [Pause(LATENCY), request.prompt]

    with ScriptedProvider(script) as provider, suppress(llmretry.Cancelled):
        client = llmretry.Client("m", protocol="chat", base_url=provider.url)
        began = time.monotonic()
        list(client.map(map(str, range(prompts)), THREADS, cancel=token))
    refusals = len(provider.requests) - len(answer_times)
    failures = prompts - left_behind - len(answer_times)
    described = f"{answer_times[-1]:.1f} s, {refusals} refused"
    return f"{described}, {failures} failed" if failures > 0 else described


def recover(latency, first, second):
    """Call at a steady rate through two strays, and for a hint and a half after the second."""
    limit, lock = Strays(first, second, wait=HINT), threading.Lock()
    stray_times = []

    def script(request):
        with lock:
            now = time.monotonic() - began
            if limit(now, latency, request.prompt):
                stray_times.append(now)
                return Status(429, retry_after=HINT)
        return [Pause(latency), "Hi"]

    def call(due):
        try:
            client.complete("Hi")
        except (llmretry.RateLimited, llmretry.TotalTimeout):
            return math.inf
        return time.monotonic() - began - due

    times = [n / CALLS_A_SECOND for n in range(round((second + 1.5 * HINT) * CALLS_A_SECOND))]
    threads = CALLS_A_SECOND * (TOTAL_TIMEOUT + 1)
    with ScriptedProvider(script) as provider, ThreadPoolExecutor(threads) as pool:
        client = llmretry.Client(
            "m", protocol="chat", base_url=provider.url, total_timeout=TOTAL_TIMEOUT
        )
        began, calls = time.monotonic(), {}
        for due in times:
            time.sleep(max(began + due - time.monotonic(), 0))
            calls[due] = pool.submit(call, due)
    durations = {due: future.result() for due, future in calls.items()}
    last_slow = max(due for due, seconds in durations.items() if seconds > latency + 0.25)
    failures = sum(seconds == math.inf for seconds in durations.values())
    if last_slow == times[-1]:
        return len(times), failures, "not before the end"
    return len(times), failures, f"{max(last_slow - stray_times[-1], 0):.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", action="store_true", help="write the tables in docs/benchmarks")
    arguments = parser.parse_args()
    isolate()
    logging.getLogger("llmretry").setLevel(logging.ERROR)
    # Those that mostly wait run side by side. The others need the processor, and take turns.
    works = {
        (title, hints): partial(run, limit(), prompts, LEFT_BEHIND.get(title, 0), hints=hints)
        for title, (limit, prompts, _) in LIMITS.items()
        for hints in (True, False)
    }
    slow = {key: work for key, work in works.items() if LIMITS[key[0]][2] > 10}
    slow |= {title: partial(recover, *case) for title, case in STRAYS.items()}
    cells = dict(zip(slow, side_by_side(slow.values(), len(slow)), strict=True))
    cells |= {key: work() for key, work in works.items() if key not in slow}

    rows = [("Limit", "Prompts", "Least time", "With Retry-After", "Without")]
    for title, (_, prompts, least) in LIMITS.items():
        rows.append((title, prompts, f"{least} s", cells[title, True], cells[title, False]))
    strays = [("Traffic", "Calls", "Failed", "Full speed after")]
    strays += [(title, *cells[title]) for title in STRAYS]
    print(*("{:32}{:>8}{:>12}  {:24}{}".format(*row) for row in rows), "", sep="\n")
    print(*("{:34}{:>6}{:>14}  {}".format(*row) for row in strays), sep="\n")
    if arguments.save:
        results.save(limits=rows, strays=strays)


if __name__ == "__main__":
    main()
