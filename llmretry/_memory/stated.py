"""The limits that a response's headers state. Whatever is odd or incomplete is left out."""

import re
from collections.abc import Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from math import inf
from typing import NamedTuple

# "x-ratelimit-limit-tokens", "x-ratelimit-limit-req-minute", "anthropic-ratelimit-requests-limit".
_SIZE_HEADER = re.compile(r"x-ratelimit-limit-([a-z-]+)|anthropic-ratelimit-([a-z-]+)-limit")
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_WINDOWS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "month": 30 * 86400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|d|$)")
_LARGEST = 1e15  # some routers say "no limit" with a number near 2**63
_MOST_LIMITS = 8


class Stated(NamedTuple):
    size: float
    remaining: float
    #: The bounds, in seconds, of the time in which an empty bucket refills. Headers are rounded.
    shortest_window: float = 0.0
    longest_window: float = inf


def limits_in(headers: Mapping[str, str], elapsed: float, utc: float) -> dict[str, Stated]:
    """Each limit by its name. The request took `elapsed` seconds, and `utc` is the time now."""
    limits, headers = {}, dict(headers)  # the names are in lower case, and a plain dict is quicker
    for name, size, remaining, reset, period in _header_names(tuple(headers)):
        try:
            limit = Stated(float(headers[size]), float(headers[remaining]))
        except (KeyError, ValueError):
            continue
        if not (0 <= limit.remaining <= limit.size and 1 <= limit.size < _LARGEST):
            continue
        try:
            if window := _WINDOWS.get(name.rpartition("-")[2]) or float(headers.get(period, 0)):
                bounds = window, window
            else:
                bounds = _window(limit, *_until_full(headers, reset, elapsed, utc))
        except (KeyError, ValueError, TypeError, OverflowError):
            bounds = 0, inf
        is_sane = 0 <= bounds[0] <= bounds[1] and bounds[0] < _LARGEST and bounds[1] > 0
        limits[name] = Stated(*limit[:2], *bounds) if is_sane else limit
    return limits


@lru_cache(maxsize=64)
def _header_names(names: tuple[str, ...]) -> list[tuple[str, ...]]:
    """For each limit: its name, and the headers of its size, remainder, reset and period."""
    found = []
    for match in filter(None, map(_SIZE_HEADER.fullmatch, names)):
        name = match[1] or match[2]
        if re.search("req|tokens", name):
            before, _, after = match[0].rpartition("-limit")
            words = "limit", "remaining", "reset", "renewalperiod"
            found.append((name, *(f"{before}-{word}{after}" for word in words)))
    return found[:_MOST_LIMITS]


def _until_full(
    headers: Mapping[str, str], name: str, elapsed: float, utc: float
) -> tuple[float, float]:
    """The least and the most seconds that a reset header can mean."""
    reset = headers[name].strip()
    if "T" in reset:
        # Against the server's own clock. Both are in whole seconds, and the reset may be the older.
        now = _time_of(headers["date"]) if "date" in headers else utc
        seconds = datetime.fromisoformat(reset).timestamp() - now
        if seconds < 0 and "date" not in headers:  # our clock is ahead
            raise ValueError(reset)
        return seconds - 2, max(seconds, 0) + 2 + elapsed
    if not (parts := _DURATION.findall(reset)) or reset.startswith("-"):
        raise ValueError(reset)
    seconds = sum(float(number) * _SECONDS_IN[unit or "s"] for number, unit in parts)
    if not 0 < seconds < 1e9:  # Azure always says 0, and some gateways give a time since 1970
        raise ValueError(reset)
    number, unit = parts[-1]
    rounding = _SECONDS_IN[unit or "s"] / 10 ** len(number.partition(".")[2])
    return seconds - rounding, seconds + rounding


@lru_cache(maxsize=4)  # each limit of each response in one second has the same date
def _time_of(date: str) -> float:
    return parsedate_to_datetime(date).timestamp()


def _window(limit: Stated, least: float, most: float) -> tuple[float, float]:
    """What was used refills by the reset, which gives the rate. One name may mean any window."""
    used = limit.size - limit.remaining
    rounding = 1000 if limit.remaining % 1000 == 0 and limit.size > 10_000 else 0  # as Anthropic's
    shortest = limit.size * max(least, 0) / (used + rounding) if used else 0
    return shortest, limit.size * most / (used - rounding - 1) if used > rounding + 1 else inf
