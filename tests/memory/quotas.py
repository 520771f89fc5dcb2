"""A provider with limits on requests and tokens, for the simulator and for the benchmarks."""

import math
from collections import Counter
from datetime import UTC, datetime
from email.utils import format_datetime


class Refilling:
    """A bucket that refills steadily."""

    def __init__(self, size, window=60, level=None):
        self.size, self.window, self.at = size, window, 0
        self.level = self.first_level = size if level is None else level

    def left(self, now):
        gained, self.at = (now - self.at) * self.size / self.window, now
        self.level = min(self.level + gained, self.size)
        return self.level

    def until(self, amount, now):
        """The seconds until it holds so much."""
        return max(amount - self.left(now), 0) * self.window / self.size


class Fixed(Refilling):
    """One that is filled at the start of each window."""

    def left(self, now):
        if now // self.window > self.at // self.window:
            self.level = self.size
        self.at = now
        return self.level

    def until(self, amount, now):
        return self.window - now % self.window if self.left(now) < amount else 0


class Quota:
    """One key's buckets. `tells` is the style of its headers: "openai", "anthropic" or None."""

    def __init__(self, tells="openai", *, hints=True, **buckets):
        self.buckets = {name.replace("_", "-"): bucket for name, bucket in buckets.items()}
        self.tells, self.hints = tells, hints
        #: By who asked: the requests, those that were refused, and the tokens that were accepted.
        self.requests, self.refused, self.tokens = Counter(), Counter(), Counter()

    def admit(self, now, tokens, who=""):
        """Returns whether the request is accepted, the Retry-After if any, and the headers."""
        costs = {name: _cost(name, tokens) for name in self.buckets}
        wait = max(bucket.until(costs[name], now) for name, bucket in self.buckets.items())
        self.requests[who] += 1
        if wait > 1e-9:
            self.refused[who] += 1
            return False, math.ceil(wait) if self.hints else None, self.headers(now)
        self.tokens[who] += tokens
        for name, bucket in self.buckets.items():
            bucket.level -= 0 if name == "output-tokens" else costs[name]
        return True, None, self.headers(now)

    def charge_output(self, now, tokens):
        if bucket := self.buckets.get("output-tokens"):
            bucket.level = bucket.left(now) - tokens

    def headers(self, now):
        headers = {}
        for name, bucket in self.buckets.items():
            left, reset = max(int(bucket.left(now)), 0), bucket.until(bucket.size, now)
            if self.tells == "openai":
                fields = {"limit": bucket.size, "remaining": left, "reset": _duration(reset)}
                headers |= {f"x-ratelimit-{word}-{name}": str(v) for word, v in fields.items()}
            elif self.tells == "anthropic":
                left = round(left, -3) if "tokens" in name else left
                fields = {"limit": bucket.size, "remaining": left}
                fields["reset"] = _date(now + reset).isoformat().replace("+00:00", "Z")
                headers |= {f"anthropic-ratelimit-{name}-{w}": str(v) for w, v in fields.items()}
                headers["date"] = format_datetime(_date(now), usegmt=True)
        return headers

    def refused_share(self):
        return self.refused.total() / self.requests.total()


def _cost(name, tokens):
    return tokens if name in ("tokens", "input-tokens") else 1


def _duration(seconds):
    minutes, rest = divmod(round(seconds, 3), 60)
    return f"{minutes:.0f}m{rest:.3f}s" if minutes else f"{rest:.3f}s"


def _date(seconds):
    return datetime.fromtimestamp(int(seconds), UTC)


def prompt_size(rng):
    """From 200 to 20,000 tokens, with as many in each tenfold range."""
    return round(200 * 100 ** rng.random())
