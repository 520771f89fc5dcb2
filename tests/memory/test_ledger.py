"""The ledger's rules one by one, as pure functions."""

import json

import pytest

from llmretry._memory.ledger import Demand, Ledger
from llmretry._memory.stated import Stated

DECLARED = {"declared tokens": 6000}


def ledger_with(remaining, name="tokens"):
    """A bucket of 6,000 that gains 100 a second."""
    return Ledger().told({name: Stated(6000, remaining)}, {}, 0, 0, 1)


def told(ledger, booking, remaining, name="tokens", size=6000, sent=0, now=0):
    return ledger.told({name: Stated(size, remaining)}, booking, sent, now, 2)


def wait(ledger, booking, now=0):
    return round(max(0, *ledger.waits(booking, now).values()))


def level(ledger):
    [bucket] = ledger.buckets.values()
    return round(bucket.level)


def test_a_small_prompt_waits_behind_a_large_one_that_came_first():
    ledger, large = ledger_with(1000).book(Demand(3000), 0, 1)
    ledger, small = ledger.book(Demand(100), 0, 2)
    assert (wait(ledger, large), wait(ledger, small), wait(ledger, small, now=21.1)) == (20, 21, 0)


def test_a_prompt_that_is_larger_than_the_bucket_waits_for_a_full_one():
    assert wait(*ledger_with(5000).book(Demand(9000), 0, 1)) == 10


def test_bad_news_moves_the_whole_line_back():
    ledger, sent = ledger_with(1000).book(Demand(1000), 0, 1)
    ledger, waiting = ledger.book(Demand(1000), 0, 2)
    assert wait(told(ledger, sent, 0, now=5, sent=5), waiting, now=5) == 10


@pytest.mark.parametrize("window", [60, 86_400])
def test_a_call_waits_only_seconds_for_what_is_kept_spare_against_a_stranger(window):
    def stated(remaining):
        return {"requests": Stated(86_400, remaining, window, window)}

    ledger, sent = Ledger().told(stated(50_000), {}, 0, 0, 1).book(Demand(0), 0, 1)
    assert wait(*ledger.told(stated(1), sent, 0, 0, 1).book(Demand(0), 0, 2)) == 9


def test_good_news_frees_only_what_its_own_request_had_booked():
    """Its count may not include a request that it overtook."""
    ledger, _ = ledger_with(6000).book(Demand(4000), 0, 1)
    ledger, quick = ledger.book(Demand(100), 0, 2)
    assert level(told(ledger, quick, 5900)) == 2000


def test_what_only_seemed_to_be_missing_comes_back_with_the_next_response():
    ledger, first = ledger_with(6000).book(Demand(100), 0, 1)
    ledger, _ = ledger.book(Demand(4000), 0, 2)
    ledger, last = told(ledger, first, 1900).book(Demand(100), 0, 3)  # the large one overtook it
    assert (level(ledger), level(told(ledger, last, 1800))) == (-2200, 1800)


def test_headers_that_come_late_do_not_undo_the_refill_since():
    ledger, booking = ledger_with(1000).book(Demand(1000), 0, 1)
    assert level(told(ledger, booking, 0, now=30)) == 3000


def test_a_raised_limit_is_used_at_once():
    ledger, booking = ledger_with(100).book(Demand(100), 0, 1)
    assert level(told(ledger, booking, 54_000, size=60_000)) == 54_000


def test_output_stays_booked_until_it_has_been_made():
    ledger = ledger_with(6000, "output-tokens")._replace(usual_output=1000)
    ledger, booking = ledger.book(Demand(10), 0, 1)
    ledger = told(ledger, booking, 6000, "output-tokens")
    assert level(ledger) == 5000
    assert level(ledger.settled(booking, Demand(10), 10, 2500, 0)) == 3500


def test_our_own_first_requests_are_not_taken_for_a_strangers():
    ledger = told(ledger_with(6000), {}, 0)
    assert wait(*ledger.book(Demand(100), 0, 1)) == 1


@pytest.mark.parametrize(("is_kept", "left"), [(False, 5400), (True, 1500)])
def test_a_reserved_max_tokens_is_counted_and_then_settled_as_its_provider_does(is_kept, left):
    demand = Demand(1000, 4000, is_kept, DECLARED)
    ledger, booking = Ledger().book(demand, 0, 1)
    assert level(ledger) == 1000
    assert level(ledger.settled(booking, demand, 500, 100, 0)) == left


def test_the_estimate_learns_from_long_prompts_and_hardly_from_short_ones():
    def cost_after(estimate):
        ledger = Ledger()
        for _ in range(8):
            ledger = ledger.settled({}, Demand(estimate), 2 * estimate, 0, 0)
        return ledger.cost("tokens", 6000, Demand(1000))

    assert cost_after(10) < 1050 and cost_after(10_000) > 1950


def test_a_call_that_leaves_gives_its_place_back_unless_others_stand_behind_it():
    ledger, first = ledger_with(0).book(Demand(1000), 0, 1)
    assert level(ledger.left(first, 1)) == 0
    ledger, second = ledger.book(Demand(500), 0, 2)
    assert wait(ledger.left(first, 1), second) == 15


def test_a_booking_that_the_record_never_had_is_lost():
    _, booking = ledger_with(0).book(Demand(1000), 0, 1)
    assert ledger_with(0).waits(booking, 0) == {}
    other = Ledger().told({"tokens": Stated(6000, 0)}, {}, 0, 0, 7).book(Demand(2000), 0, 7)[0]
    assert other.waits(booking, 0) == {}


def test_a_declared_limit_binds_only_those_who_declare_it_and_is_then_forgotten():
    ledger, _ = Ledger().book(Demand(6000, declared=DECLARED), 0, 1)
    assert ledger.book(Demand(100), 1, 2)[1] == {}
    assert [list(ledger.book(Demand(1), now, 2)[0].buckets) for now in (59, 61)] == [
        [*DECLARED],
        [],
    ]


def test_a_record_is_stored_as_json_and_its_times_move_to_the_readers_clock():
    ledger, booking = ledger_with(0).claimed(5, 0, 9, 0).book(Demand(1000), 0, 1)
    loaded = Ledger.loaded(json.loads(json.dumps(ledger.stored(2))), 1002)
    assert (wait(loaded, booking, now=1003), loaded.claim) == (7, (5, 1000, 1009))
