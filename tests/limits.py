"""Reasons for a 429. Each is asked about a request, and gives the wait if it refuses."""

import heapq
import math
import random
from collections import deque

from llmretry._base import clock
from llmretry._memory.pacer import Turn


class Bucket:
    """A prompt takes one token or, if `weighted`, between a tenth of one and nearly two."""

    def __init__(self, rate, size=None, *, weighted=False):
        self.rate, self.size, self.weighted = rate, size or rate, weighted
        self.tokens, self.at = self.size, 0.0

    def __call__(self, now, latency, prompt):
        self.tokens = min(self.size, self.tokens + (now - self.at) * self.rate)
        self.at = now
        cost = random.Random(prompt).uniform(0.1, 1.9) if self.weighted else 1
        if self.tokens < cost:
            return (cost - self.tokens) / self.rate
        self.tokens -= cost
        return None


class Window:
    def __init__(self, size, seconds):
        self.size, self.seconds, self.window, self.used = size, seconds, 0, 0

    def __call__(self, now, latency, prompt):
        if now // self.seconds != self.window:
            self.window, self.used = now // self.seconds, 0
        if self.used == self.size:
            return (self.window + 1) * self.seconds - now
        self.used += 1
        return None


class SlidingWindow:
    def __init__(self, size, seconds):
        self.seconds, self.times = seconds, deque([-math.inf], maxlen=size)

    def __call__(self, now, latency, prompt):
        if len(self.times) == self.times.maxlen and now < self.times[0] + self.seconds:
            return self.times[0] + self.seconds - now
        self.times.append(now)
        return None


class Concurrency:
    def __init__(self, most):
        self.most, self.ends = most, []

    def __call__(self, now, latency, prompt):
        while self.ends and self.ends[0] <= now:
            heapq.heappop(self.ends)
        if len(self.ends) == self.most:
            return self.ends[0] - now
        heapq.heappush(self.ends, now + latency)
        return None


class Strays:
    """Refuses the first request after each of these times, and no other."""

    def __init__(self, *times, wait):
        self.times, self.wait = deque(times), wait

    def __call__(self, now, latency, prompt):
        if self.times and now >= self.times[0]:
            self.times.popleft()
            return self.wait
        return None


def at_random(share, wait, seed=0):
    rng = random.Random(seed)
    return lambda now, latency, prompt: wait if rng.random() < share else None


def always_refusing(*prompts, wait):
    return lambda now, latency, prompt: wait if prompt in prompts else None


def closing(after, wait):
    return lambda now, latency, prompt: wait if now > after else None


def lifting(limit, after):
    return lambda now, latency, prompt: limit(now, latency, prompt) if now < after else None


def both(first, second):
    return lambda *request: first(*request) or second(*request)


def pause(client, seconds):
    """Put a client's model in a pause, such as follows many 429s."""
    pacer = client._models[0].known.pacer
    pacer._sent = pacer._refused = 1
    pacer._pace.next_slot = clock.now() + seconds


def pacers_that_hear(monkeypatch):
    """A list that gets, for each 429, the pacer that is told of it."""
    pacers = []
    monkeypatch.setattr(Turn, "refused", lambda turn, *_, **__: pacers.append(turn._pacer))
    return pacers


def unlimited(now, latency, prompt):
    return None
