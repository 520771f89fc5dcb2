"""Rate limits of several kinds. Each is asked at a time, and gives the wait if it refuses."""

import heapq
import math


class Bucket:
    def __init__(self, rate, size=None, lifts_after=math.inf):
        self.rate, self.size, self.lifts_after = rate, size or rate, lifts_after
        self.tokens, self.at = self.size, 0.0

    def __call__(self, now, latency):
        self.tokens = min(self.size, self.tokens + (now - self.at) * self.rate)
        self.at = now
        if self.tokens < 1 and now < self.lifts_after:
            return (1 - self.tokens) / self.rate
        self.tokens = max(self.tokens - 1, 0)
        return None


class Window:
    def __init__(self, size, seconds):
        self.size, self.seconds, self.window, self.used = size, seconds, 0, 0

    def __call__(self, now, latency):
        if now // self.seconds != self.window:
            self.window, self.used = now // self.seconds, 0
        if self.used == self.size:
            return (self.window + 1) * self.seconds - now
        self.used += 1
        return None


class Concurrency:
    def __init__(self, most):
        self.most, self.ends = most, []

    def __call__(self, now, latency):
        while self.ends and self.ends[0] <= now:
            heapq.heappop(self.ends)
        if len(self.ends) == self.most:
            return self.ends[0] - now
        heapq.heappush(self.ends, now + latency)
        return None
