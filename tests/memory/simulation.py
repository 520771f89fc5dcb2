"""Calls that meet a limit through a pacer, as the runner makes them, on a simulated clock."""

import heapq
import math
import random
from itertools import count

from llmretry._base.policy import Policy, longest_backoff
from llmretry._memory.pacer import Pacer, Turn

POLICY = Policy()


class Simulation:
    """Each thread is a generator that yields how long it sleeps.

    `spread` is the deviation of the logarithm of an answer's latency. `trip` is the longest that a
    request or its response is on the way.
    """

    def __init__(self, limit, latency=0.05, *, hints=True, spread=0, trip=0.002, seed=0):
        self.limit, self.latency, self.hints = limit, latency, hints
        self.spread, self.trip, self.rng = spread, trip, random.Random(seed)
        self.pacer, self.now, self.refusals, self.failures = Pacer(), 0, 0, 0
        #: When each call that was answered began and ended.
        self.answers = []
        self._alarms, self._alarm_of, self._numbers, self._thread = [], {}, count(), None

    @property
    def seconds(self):
        """When the last answer came."""
        return self.answers[-1][1]

    def map(self, prompts, threads=16):
        """A fixed number of threads, each of which takes a prompt when it has finished one."""
        prompts = iter(range(prompts))

        def work():
            for prompt in prompts:
                yield from self._call(prompt, math.inf)

        for number in range(threads):
            self._schedule(work(), self.now + number * 0.0002)
        return self._run()

    def arrivals(self, rate, seconds, total_timeout):
        """Calls that begin at random times, however the earlier ones are faring."""
        time = 0
        for prompt in range(round(rate * seconds)):
            time += self.rng.expovariate(rate)
            self._schedule(self._call(prompt, time + total_timeout), time)
        return self._run()

    def _schedule(self, thread, time):
        self._alarm_of[thread] = number = next(self._numbers)
        heapq.heappush(self._alarms, (time, number, thread))

    def _run(self):
        while self._alarms:
            time, number, thread = heapq.heappop(self._alarms)
            if self._alarm_of[thread] == number:
                self.now, self._thread = time, thread
                if (seconds := next(thread, None)) is not None:
                    self._schedule(thread, time + seconds)
        return self

    def _call(self, prompt, due):
        began, thread, turn, is_queued = self.now, self._thread, None, False

        def wake():
            if is_queued:
                self._schedule(thread, self.now + 0.0001)

        for failures in count(1):
            turn = Turn(self.pacer, self.now, wake, turn)
            while (is_late := max(self.now, self.pacer.opens_at) >= due) or (
                seconds := turn.wait(self.now)
            ):
                if is_late:
                    turn.leave()
                    self.failures += 1
                    return
                is_queued = True
                yield min(seconds, 1) + 0.0001
                is_queued = False
            wait = yield from self._request(prompt)
            if wait is None:
                turn.answered(self.now)
                turn.leave()
                self.answers.append((began, self.now))
                yield self.rng.uniform(0, 0.001)
                return
            self.refusals += 1
            hint = math.ceil(wait) if self.hints else None
            delay = hint or longest_backoff(POLICY, failures) * self.rng.uniform(0.5, 1)
            retrying = failures <= POLICY.max_retries
            turn.refused(self.now, hint, POLICY, retrying=retrying)
            turn.leave()
            if not retrying or self.now + delay >= due:
                self.failures += 1
                return
            yield delay

    def _request(self, prompt):
        latency = self.latency * self.rng.lognormvariate(-(self.spread**2) / 2, self.spread)
        yield self.trip * self.rng.uniform(0.25, 1)
        wait = self.limit(self.now, latency, prompt)
        yield self.trip * self.rng.uniform(0.25, 1) + latency * (wait is None)
        return wait
