"""Several minds on one real store: what they share, and that no change is lost or made twice."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from llmretry._base import clock
from llmretry._memory.health import NEVER
from llmretry._memory.ledger import Demand
from llmretry._memory.memory import Identity, Mind, store_at
from llmretry._memory.stated import Stated
from llmretry._memory.stores.store import LIFETIME
from llmretry._memory.ticket import Ticket

from ..support import PATIENCE, eventually

DEMAND = Demand(0, declared={"declared requests": 60})


def process(place):
    """What one process knows of a model. It is patient, so that a busy machine does not matter."""
    return Mind(store_at(place, PATIENCE)).known(Identity("m", "a", None, ("name", "m", "host")))


def book(known, demand=DEMAND):
    """Returns the wait."""
    ticket = Ticket(known.ledger, demand, clock.now(), NEVER)
    if wait := ticket.wait(clock.now()):
        ticket.stay(clock.now(), float("inf"), 120)
    known.records.write()
    return wait


def fresh(known):
    known.records.read(known.cells)
    return known


def booked(place):
    [bucket] = fresh(process(place)).ledger.value.buckets.values()
    return bucket.booked


def go_down(known, probe_in=30):
    due = clock.now() + probe_in
    known.health.change(lambda health: health._replace(down="HTTP 503", probe_due=due))
    known.records.write()


def probe_in(place):
    return fresh(process(place)).health.value.probe_due - clock.now()


def test_every_booking_of_racing_processes_and_threads_counts_once(place, eager_switching):
    processes = [process(place) for _ in range(4)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda known: book(fresh(known)), processes * 50))
    for known in processes:
        known.records.write()
    assert booked(place) == 200


def test_of_two_that_saw_the_last_request_left_only_one_goes(place):
    demand = Demand(0, declared={"declared requests": 1})
    first, second = fresh(process(place)), fresh(process(place))
    assert (book(first, demand), book(second, demand) > 50) == (0, True)


def test_one_process_of_many_gets_a_probe(place):
    go_down(process(place), probe_in=0)
    processes, now = [fresh(process(place)) for _ in range(5)], clock.now() + 0.1
    assert [known.claim_probe(now, now) for known in processes] == [True, *[False] * 4]


@pytest.mark.parametrize(("remaining", "is_written"), [(9000, False), (4000, True)])
def test_bookings_are_written_one_by_one_only_once_a_limit_is_near(place, remaining, is_written):
    known, now = process(place), clock.now()
    limits = {"requests": Stated(10_000, remaining)}
    known.ledger.change(lambda ledger: ledger.told(limits, {}, now, now, 1))
    known.records.write()
    known.ledger._written_at += 60  # however slow this test is, that write was only just now
    book(known, Demand(0))
    assert booked(place) == is_written


def test_a_process_that_rejoins_adds_its_recent_bookings_but_not_its_old_ones(place, skip_ahead):
    away, other = process(place), process(place)
    book(away)
    away.records.is_alone, away.records._look_again_at = True, float("inf")
    for _ in range(30):
        book(away)
    skip_ahead(10)
    book(fresh(other))
    book(away)
    away.records.is_alone = False
    away.records.write()
    assert booked(place) == 3


def test_a_process_whose_clock_differs_reads_the_same_times(redis_server, monkeypatch):
    go_down(process(redis_server.url))
    now, utc = clock.now, time.time
    monkeypatch.setattr(clock, "now", lambda: now() - 1e6)
    monkeypatch.setattr(time, "time", lambda: utc() + 1e5)
    assert probe_in(redis_server.url) == pytest.approx(30, abs=2)


@pytest.mark.parametrize("jump", [-1e6, -3600, 3600, 1e6])
@pytest.mark.parametrize(("module", "name"), [(time, "time"), (clock, "now")], ids=["utc", "boot"])
def test_either_clock_of_a_machine_may_jump(tmp_path, monkeypatch, module, name, jump):
    go_down(process(str(tmp_path)))
    real = getattr(module, name)
    monkeypatch.setattr(module, name, lambda: real() + jump)
    process(str(tmp_path)).records.store._sweep()
    assert probe_in(str(tmp_path)) == pytest.approx(30, abs=2)


def test_old_files_expire_and_are_removed(tmp_path, monkeypatch):
    go_down(process(str(tmp_path)))
    now, utc = clock.now, time.time
    monkeypatch.setattr(clock, "now", lambda: now() + LIFETIME + 1)
    monkeypatch.setattr(time, "time", lambda: utc() + LIFETIME + 1)
    assert not fresh(process(str(tmp_path))).is_down
    eventually(lambda: not list(tmp_path.rglob("health-*")))


def test_keys_in_redis_expire(redis_server):
    go_down(process(redis_server.url))
    assert [
        0 < redis_server.client.ttl(key) <= LIFETIME for key in redis_server.client.scan_iter()
    ] == [1]


def test_a_record_that_the_store_has_lost_is_put_back(place, request):
    known = process(place)
    book(known)
    if "://" in place:
        request.getfixturevalue("redis_server").client.flushall()
    else:
        for path in Path(place).rglob("limits-*"):
            path.unlink()
    book(fresh(known))
    assert booked(place) == 2
