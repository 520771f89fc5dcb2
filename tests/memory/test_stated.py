"""What rate-limit headers state, in recorded traffic and when they are odd."""

import json
from math import inf, isfinite

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmretry._memory.ledger import Demand, Ledger
from llmretry._memory.stated import limits_in

from ..corpus import CORPUS

DAY = 86_400


def headers_of(limit, remaining, reset, name="requests"):
    fields = {"limit": limit, "remaining": remaining, "reset": reset}
    return {f"x-ratelimit-{word}-{name}": str(v) for word, v in fields.items() if v is not None}


def told(headers, ledger=Ledger()):  # noqa: B008
    return ledger.told(limits_in(headers, 0.1, 1.8e9), {}, 0, 0.1, 1)


@pytest.mark.parametrize(
    ("recording", "windows"),
    [
        ("anthropic", dict.fromkeys(["requests", "tokens", "input-tokens", "output-tokens"], 60)),
        ("azure", {"requests": 60, "tokens": 60}),
        ("groq", {"requests": DAY, "tokens": 60}),
        ("mistral", {"req-minute": 60, "tokens-minute": 60}),
        ("openai_daily_requests", {"requests": DAY, "tokens": 60}),
        ("openai_in_a_row", {"requests": 60, "tokens": 60}),
        ("openai_max_tokens", {"requests": 60, "tokens": 60}),
    ],
)
def test_each_recorded_response_gives_the_vendors_windows(recording, windows):
    path = CORPUS / "more" / "ratelimits" / f"{recording}.json"
    if not path.exists():
        pytest.skip("the recordings are not here")
    for call in json.loads(path.read_bytes())["calls"]:
        headers = call["headers"] | ({"date": call["date"]} if call["date"] else {})
        ledger = told(headers)
        found = {name: bucket.window for name, bucket in ledger.buckets.items()}
        if call["status"] != 429:
            expected = {name: windows[name] for name in found}
            assert len(found) > 1 and found == pytest.approx(expected, rel=0.06), call["source"]
        ledger, booking = ledger.book(Demand(100), 0.1, 2)
        assert max(ledger.waits(booking, 0.1).values(), default=0) <= 0


@pytest.mark.parametrize(
    ("limit", "remaining", "reset", "window"),
    [
        (500, 499, "120ms", 60),
        (1000, 952, "1h9m7.077s", DAY),
        (1000, 500, "12h0m0s", DAY),
        (20, 0, "2.01s", 2),
        (200, 100, "15.5", 31),
        (20, 0, "1m0s", 60),
        *((100, 50, odd, 60) for odd in [None, "", "0", "-5s", "soon", "T", 1_800_000_000, "nan"]),
        (100, 50, 1_800_000_000_000, 60),
    ],
)
def test_the_window_comes_from_the_reset_or_else_is_a_minute(limit, remaining, reset, window):
    [bucket] = told(headers_of(limit, remaining, reset)).buckets.values()
    assert bucket.window == pytest.approx(window, rel=0.11)


def test_a_time_of_day_is_read_against_the_servers_own_clock():
    headers = {
        "anthropic-ratelimit-requests-limit": "100",
        "anthropic-ratelimit-requests-remaining": "50",
        "anthropic-ratelimit-requests-reset": "2001-01-01T00:30:00Z",
        "date": "Mon, 01 Jan 2001 00:00:00 GMT",
    }
    assert told(headers).buckets["requests"].window == pytest.approx(3600, rel=0.01)
    del headers["date"]  # by our clock the reset is long past, which says nothing
    assert told(headers).buckets["requests"].window == 60


@pytest.mark.parametrize(
    ("limit", "remaining"),
    [
        (0, 0),
        (-1, -1),
        (10, 11),
        ("nan", 0),
        ("inf", 0),
        (2**63, 5),
        ("", ""),
        ("1, 1", 0),
        (9, None),
    ],
)
def test_a_limit_that_makes_no_sense_is_left_out(limit, remaining):
    assert limits_in(headers_of(limit, remaining, "1s"), 0, 0) == {}


odd = st.one_of(
    st.integers(-5, 2000),
    st.floats(),
    st.text("0123456789.:-+TZmshd", max_size=25),
    st.datetimes().map(lambda time: time.isoformat()),
)


@given(st.lists(st.tuples(st.integers(1, 2000) | odd, odd, odd, odd), max_size=3))
def test_no_header_makes_the_ledger_raise_or_wait_for_ever(responses):
    ledger = Ledger()
    for limit, remaining, reset, period in responses:
        headers = headers_of(limit, remaining, reset, "tokens")
        headers |= {"x-ratelimit-renewalperiod-tokens": str(period), "date": str(period)}
        ledger, booking = told(headers, ledger).book(Demand(100), 1, 2)
        assert all(map(isfinite, ledger.waits(booking, 1).values()))
        assert all(0 < bucket.rate < inf for bucket in ledger.buckets.values())
