"""Calls that meet a limit through a pacer, as the runner makes them, on a simulated clock."""

import heapq
import math
import random
from collections import deque
from itertools import count

from llmretry._base.policy import Policy, longest_backoff
from llmretry._memory.pacer import Pacer, Turn

POLICY = Policy()


class Simulation:
    """Each call is a generator that yields how long it sleeps.

    `spread` is the deviation of the logarithm of an answer's latency. `trip` is the longest that a
    request or its response is on the way. A call of `low` priority spends no retry on a 429 if
    another call has been answered since its last one.
    """

    def __init__(self, limit, latency=0.05, *, hints=True, low=False, spread=0, trip=0.002, seed=0):
        self.limit, self.latency, self.hints, self.low = limit, latency, hints, low
        self.spread, self.trip, self.rng = spread, trip, random.Random(seed)
        self.pacer, self.now, self.refusals, self.failures = Pacer(), 0, 0, 0
        #: When each call that was answered began and ended.
        self.answers = []
        self._alarms, self._alarm_of, self._numbers, self._call = [], {}, count(), None

    @property
    def seconds(self):
        """When the last answer came."""
        return self.answers[-1][1]

    def threads(self, prompts, threads=16):
        """A fixed number of threads, each of which takes a prompt when it has finished one."""
        prompts = iter(range(prompts))

        def work():
            for prompt in prompts:
                yield from self._complete(prompt, math.inf, lambda delay: [delay])

        for number in range(threads):
            self._schedule(work(), self.now + number * 0.0002)
        return self._run()

    def map(self, prompts, slots=16):
        """As `threads`, but a call that waits out its backoff gives its slot to another prompt."""
        returning, free = deque(), 0

        def pass_slot_on(time):
            nonlocal free
            if call := returning.popleft() if returning else next(fresh, None):
                self._schedule(call, time)
            else:
                free += 1

        def back_off(delay):
            nonlocal free
            pass_slot_on(self.now + 0.0005)
            yield delay
            if free:
                free -= 1
            else:
                returning.append(self._call)
                yield math.inf

        def work(prompt):
            yield from self._complete(prompt, math.inf, back_off)
            pass_slot_on(self.now)

        fresh = map(work, range(prompts))
        for number in range(slots):
            pass_slot_on(self.now + number * 0.0002)
        return self._run()

    def arrivals(self, rate, seconds, total_timeout):
        """Calls that begin at random times, however the earlier ones are faring."""
        time = self.now
        for prompt in range(round(rate * seconds)):
            time += self.rng.expovariate(rate)
            self._schedule(self._complete(prompt, time + total_timeout, lambda d: [d]), time)
        return self._run()

    def _schedule(self, call, time):
        self._alarm_of[call] = number = next(self._numbers)
        heapq.heappush(self._alarms, (time, number, call))

    def _run(self):
        while self._alarms:
            time, number, call = heapq.heappop(self._alarms)
            if self._alarm_of[call] == number:
                self.now, self._call = time, call
                if (seconds := next(call, None)) is not None:
                    self._schedule(call, time + seconds)
        return self

    def _complete(self, prompt, due, back_off):
        began, turn, spent, answers_seen = self.now, None, 0, len(self.answers)
        while turn := (yield from self._wait_for_turn(turn, due)):
            wait = yield from self._request(prompt)
            if wait is None:
                turn.answered(self.now)
                turn.leave()
                self.answers.append((began, self.now))
                yield self.rng.uniform(0, 0.001)
                return
            self.refusals += 1
            spent += not (self.low and len(self.answers) > answers_seen)
            answers_seen = len(self.answers)
            hint = math.ceil(wait) if self.hints else None
            delay = hint or longest_backoff(POLICY, max(spent, 1)) * self.rng.uniform(0.5, 1)
            retrying = spent <= POLICY.max_retries
            turn.refused(self.now, hint, POLICY, retrying=retrying)
            turn.leave()
            if not retrying or self.now + delay >= due:
                break
            yield from back_off(delay)
        self.failures += 1

    def _wait_for_turn(self, before, due):
        call, is_queued = self._call, False

        def wake():
            if is_queued:
                self._schedule(call, self.now + 0.0001)

        turn = Turn(self.pacer, self.now, wake, before, go_by=(self.now + due) / 2)
        while seconds := turn.wait(self.now):
            is_queued = True
            yield min(seconds, 1) + 0.0001
            is_queued = False
        return turn

    def _request(self, prompt):
        latency = self.latency * self.rng.lognormvariate(-(self.spread**2) / 2, self.spread)
        yield self.trip * self.rng.uniform(0.25, 1)
        wait = self.limit(self.now, latency, prompt)
        yield self.trip * self.rng.uniform(0.25, 1) + latency * (wait is None)
        return wait
