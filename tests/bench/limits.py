"""How `map` fares at default settings against rate limits of several kinds."""

import logging
import math
import threading
import time

import llmretry
from llmretry.testing import Pause, ScriptedProvider, Status

from ..limits import Bucket, Concurrency, Window
from .measure import isolate

THREADS, LATENCY = 16, 0.05
#: Each limit, how many prompts meet it, and the least time that it allows them.
LIMITS = {
    "40 a second, in a bucket of 40": (lambda: Bucket(40), 500, 11.5),
    "2 a second": (lambda: Bucket(2), 30, 14),
    "4 at once": (lambda: Concurrency(4), 300, 3.75),
    "50 in each 3 s window": (lambda: Window(50, 3), 250, 12),
    "10 a second, lifted after 3 s": (lambda: Bucket(10, lifts_after=3), 1000, 6),
}


def run(limit, prompts, *, hints):
    lock, began = threading.Lock(), time.monotonic()

    def script(request):
        with lock:
            wait = limit(time.monotonic() - began, LATENCY)
        if wait is None:
            return [Pause(LATENCY), request.prompt]
        return Status(429, retry_after=math.ceil(wait) if hints else None)

    with ScriptedProvider(script) as provider:
        client = llmretry.Client("m", protocol="chat", base_url=provider.url)
        results = client.map(map(str, range(prompts)), THREADS)
        answered = sum(str(result) == str(number) for number, result in enumerate(results))
    seconds, refusals = time.monotonic() - began, len(provider.requests) - answered
    return f"{seconds:.1f} s, {refusals} refusals, {prompts - answered} failures"


def main():
    isolate()
    logging.getLogger("llmretry").setLevel(logging.ERROR)
    for title, (limit, prompts, least) in LIMITS.items():
        print(f"{title}: {prompts} prompts, for which it allows {least} s")
        for hints, words in (True, "with Retry-After"), (False, "without"):
            print(f"  {words:18}{run(limit(), prompts, hints=hints)}", flush=True)


if __name__ == "__main__":
    main()
