"""What a client remembers between calls: outages, slow starts and tenants' limits."""

import gc
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import pytest

import llmretry
from llmretry._call import model, runner
from llmretry._memory.health import Health
from llmretry._memory.latency import Latency
from llmretry.testing import Hang, Pause, ScriptedProvider, Stall, Status

from ..limits import pause
from ..support import PATIENCE, SHORT, failure_of


def models(result):
    return "".join(record.model for record in result.attempts)


def news_in(caplog):
    return re.findall(r" is (down|back)", caplog.text)


class Pair:
    """Model "a", which plays `script`, and a healthy fallback "b"."""

    def __init__(self, serve, script, **options):
        self.script = script
        self.primary = serve(lambda _: self.script)
        backup = serve("Hi").client(model="b", start_timeout=None)
        self.client = self.primary.client(model="a", fallbacks=[backup], **options)

    def calls(self, count):
        return [models(self.client.with_options().complete("Hi")) for _ in range(count)]


@pytest.mark.parametrize("fault", [Status(503), Status(401), b"<p>Maintenance</p>"], ids=repr)
def test_a_model_goes_down_is_probed_and_comes_back(serve, skip_ahead, caplog, fault):
    pair = Pair(serve, fault)
    assert pair.calls(5) == ["ab", "ab", "ab", "b", "b"]
    skip_ahead(5)
    assert pair.calls(2) == ["ab", "b"]
    pair.script = "Hi"
    skip_ahead(5)
    assert pair.calls(2) == ["a", "a"]
    assert news_in(caplog) == ["down", "back"]


@pytest.mark.parametrize("silence", [Hang(), Stall(heartbeat=0.01)], ids=["mute", "heartbeats"])
def test_only_the_first_call_waits_out_a_silent_model(serve, silence):
    pair = Pair(serve, silence, start_timeout=0.6)
    replies = [pair.client.complete("Hi") for _ in range(3)]
    assert [[record.outcome for record in reply.attempts] for reply in replies] == [
        ["start timeout", "ok"],
        ["abandoned", "ok"],
        ["ok"],
    ]


def test_calls_already_waiting_hear_of_the_doubt(serve, skip_ahead):
    pair = Pair(serve, Hang())
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(pair.client.complete, "Hi")
        pair.primary.wait_for_requests()
        skip_ahead(30)
        pair.script = Status(503)
        pair.client.complete("Hi")
        assert [r.outcome for r in waiting.result(PATIENCE).attempts] == ["abandoned", "ok"]


@pytest.mark.parametrize("fault", [Status(400), Status(403), []], ids=repr)
def test_a_failure_of_one_prompt_is_no_outage(serve, fault):
    assert Pair(serve, fault).calls(5) == ["ab"] * 5


def test_a_stray_failure_does_not_divert_the_next_call(serve):
    pair = Pair(serve, Status(503))
    pair.calls(1)
    pair.script = "Hi"
    assert pair.calls(2) == ["a", "a"]


def test_a_503s_hint_is_remembered(serve, skip_ahead):
    pair = Pair(serve, Status(503, retry_after=30))
    assert pair.calls(2) == ["ab", "b"]
    pair.script = "Hi"
    skip_ahead(31)
    assert pair.calls(1) == ["a"]


def test_with_no_fallback_a_call_keeps_its_retries(serve):
    client = serve(Status(503)).client()
    assert [failure_of(client.complete, "Hi").attempt for _ in range(3)] == [6, 6, 6]


def test_a_model_that_is_down_is_still_asked_when_the_fallback_fails(serve):
    scripts = {"a": Status(503), "b": "Hi"}
    client = serve(lambda r: scripts[r.json["model"]]).client(model="a", fallbacks=["b"])
    for _ in range(3):
        client.complete("Hi")
    scripts.update(a="Hi", b=Status(400))
    assert models(client.complete("Hi")) == "ba"


def test_going_down_is_logged_by_the_first_call_that_acts_on_it(serve, skip_ahead, caplog):
    pair = Pair(serve, Status(503))
    alone = pair.client.with_options(fallbacks=[])
    failure_of(alone.complete, "Hi")
    assert news_in(caplog) == []
    skip_ahead(5)
    pair.calls(2)
    pair.script = "Hi"
    alone.complete("Hi")
    assert news_in(caplog) == ["down", "back"]


def test_a_model_that_asked_for_a_rest_is_not_raced_against_a_slow_fallback(serve):
    primary, backup = serve(Status(503, retry_after=30)), serve("Hi", [Pause(0.4), "Hi"])
    client = primary.client(fallbacks=[backup.client()], start_timeout=1.2)
    for _ in range(2):
        client.complete("Hi")
    assert len(primary.requests) == 1


def test_a_stall_that_meets_the_total_deadline_is_an_outage(serve):
    pair = Pair(serve, ["Half", Stall()], total_timeout=0.4)
    for _ in range(2):
        assert type(failure_of(pair.client.complete, "Hi")) is llmretry.TotalTimeout
    assert models(pair.client.with_options(total_timeout=None).complete("Hi")) == "b"


def test_an_answer_that_is_only_too_long_for_the_total_deadline_is_no_outage(serve):
    pair = Pair(serve, ["word", Pause(0.01)] * 100, total_timeout=0.4)
    assert [models(failure_of(pair.client.complete, "Hi")) for _ in range(3)] == ["a"] * 3


def test_a_model_in_doubt_is_replaced_where_it_may_not_be_raced(serve):
    pair = Pair(serve, Hang(), total_timeout=0.6, extra_body={"web_search_options": {}})
    assert models(failure_of(pair.client.complete, "Hi")) == "a"
    assert pair.calls(2) == ["ab", "b"]


def test_a_model_that_comes_back_slower_wins_a_later_probe_and_stays_back(serve, skip_ahead):
    pair = Pair(serve, Status(503))
    pair.calls(3)
    pair.script = Hang()
    hasty = pair.client.with_options(start_timeout=2)  # so 0.1 s is overdue, until more is known
    skip_ahead(5)
    assert models(hasty.complete("Hi")) == "ab"
    pair.script = [Pause(0.3), "Hi"]
    answered_by = []
    while "a" not in answered_by and len(answered_by) < 8:
        skip_ahead(5)
        answered_by.append(hasty.complete("Hi").model)
    assert [answered_by[-1], hasty.complete("Hi").model] == ["a", "a"]


def fail(health, sent, now, **facts):
    health.failed(
        sent, now, **{"weight": 3, "late": False, "silent": False, "probe": False} | facts
    )


def test_a_failure_from_before_the_latest_answer_is_old_news():
    health = Health()
    health.responded(sent=5, began=6, whole=True)
    fail(health, sent=4, now=64)
    assert not health.is_down


def test_an_answer_that_began_before_an_outage_does_not_end_it():
    health = Health()
    fail(health, sent=10, now=11)
    health.responded(sent=1, began=2, whole=True)
    assert health.is_down
    health.responded(sent=12, began=13, whole=False)
    assert not health.is_down


def test_a_model_that_fails_in_mid_answer_comes_back_only_with_a_whole_one():
    health = Health()
    fail(health, sent=10, now=11, late=True)
    health.responded(sent=12, began=13, whole=False)
    assert health.is_down
    health.responded(sent=12, began=13, whole=True)
    assert not health.is_down


def test_doubt_outlasts_the_answer_that_follows_a_long_silence():
    health = Health()
    fail(health, sent=0, now=60, weight=2, silent=True)
    health.responded(sent=61, began=62, whole=True)
    assert [health.is_in_doubt(now) for now in (659, 661)] == [True, False]


@pytest.mark.parametrize(
    ("took", "facts", "interval"),
    [
        (0.01, {}, 1),
        (60, {"silent": True}, 4),
        (3, {"silent": True, "probe": True}, 12),
        (0.01, {"late": True}, 4),
        (300, {"silent": True, "late": True}, 300),
    ],
    ids=["error", "start timeout", "silent probe", "cut answer", "idle timeout"],
)
def test_probes_that_cost_more_come_less_often_and_one_at_a_time(took, facts, interval):
    health = Health()
    fail(health, sent=1000 - took, now=1000, **facts)
    claims = [health.claim_probe(1000 + interval + step) for step in (-0.1, 0.1, 0.2)]
    assert claims == [0, 1, 0]


@pytest.mark.parametrize("ask", ["usual", "usual_or_latest", "slowest_lately", "hedge_delay"])
def test_an_answer_may_start_while_another_call_reads_the_times(ask):
    latency, profiler = Latency(), sys.getprofile()
    for _ in range(20):
        latency.started(1)
    sys.setprofile(lambda *_: latency.started(1))  # at each call, where threads can switch
    try:
        seconds = getattr(latency, ask)()
    finally:
        sys.setprofile(profiler)
    assert 1 <= seconds <= 1.5


def windows_of(client, provider, skip_ahead, takes, release=None):
    """The start window of each attempt, when the model starts only after `takes` seconds."""
    windows, seen = [], len(provider.requests)
    try:
        for event in client.stream("Hi"):
            if event.type == "attempt_started":
                windows.append(event.timeout)
                request = provider.wait_for_requests(seen + len(windows))
                skip_ahead(min(takes, event.timeout))
                if takes < event.timeout:
                    release[request.connection, len(provider.requests)].set()
    except llmretry.StartTimeout:
        pass
    return windows


class Gates(dict):
    def __missing__(self, key):
        return self.setdefault(key, threading.Event())


def test_a_slow_model_gets_its_answer_and_keeps_a_wider_window(serve, skip_ahead):
    gates = Gates()
    provider = serve(lambda r: [Pause(gates[r.connection, len(provider.requests)]), "Hi"])
    client = provider.client()
    assert windows_of(client, provider, skip_ahead, 70, gates) == [60, 60, 300]
    [window] = windows_of(client, provider, skip_ahead, 70, gates)
    assert 140 <= window < 300
    for _ in range(8):
        windows_of(client, provider, skip_ahead, 0, gates)
    assert windows_of(client, provider, skip_ahead, 0, gates) == [60]


@pytest.mark.parametrize(
    ("options", "windows"), [({}, [60, 60, 300, 60]), ({"start_timeout": 60}, [60] * 4)]
)
def test_one_attempt_gets_the_long_window_unless_the_user_set_one(
    serve, skip_ahead, options, windows
):
    provider = serve(Hang())
    assert (
        windows_of(provider.client(max_retries=3, **options), provider, skip_ahead, 999) == windows
    )


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("fault", [Status(400), Status(503), Hang()], ids=repr)
def test_another_models_failures_do_not_cost_a_slow_one_its_long_window(
    serve, skip_ahead, monkeypatch, fault, order
):
    monkeypatch.setattr(runner, "TICK", 0.01)
    provider = serve(lambda request: Hang() if request.json["model"] == "a" else fault)
    client = provider.client(model=order[0], fallbacks=[order[1]], max_retries=2)
    windows = []
    with suppress(llmretry.LLMError):
        for event in client.stream("Hi"):
            if event.type == "attempt_started":
                assert event.attempt <= event.max_retries + 1
                windows += [event.timeout] if event.model == "a" else []
            elif event.type == "waiting":
                skip_ahead(20)
    assert windows == [60, 60, 300]


def tenant_script(request):
    return Status(429, retry_after=100) if "noisy" in str(request.headers) else "Hi"


@pytest.mark.parametrize(
    "tenant",
    [lambda name: {"api_key": name}, lambda name: {"headers": {"Authorization": f"Bearer {name}"}}],
    ids=["api_key", "headers"],
)
def test_one_tenants_limit_holds_no_other_and_connections_are_shared(serve, tenant):
    provider = serve(tenant_script)
    client = provider.client(api_key="house", total_timeout=50)
    for _ in range(3):
        error = failure_of(client.with_options(**tenant("noisy")).complete, "Hi")
        assert type(error) is llmretry.RateLimited
    assert client.with_options(**tenant("noisy"))._models[0].memory.pacer.opens_at > 0
    for other in client.with_options(**tenant("quiet")), client:
        assert other._models[0].memory.pacer.opens_at < 0
        assert other.complete("Hi").text == "Hi"
    sent = [(r.headers["authorization"].split()[1], r.connection) for r in provider.requests]
    assert sent == [("noisy", 0)] * 3 + [("quiet", 0), ("house", 0)]


@pytest.mark.parametrize("frozen", [False, True])
def test_key_functions_that_cannot_be_hashed_are_kept_apart(serve, frozen):
    @dataclass(frozen=frozen)
    class Key:
        names: list

        def __call__(self):
            return self.names[0]

    client = serve(tenant_script).client(total_timeout=50)
    for _ in range(5):  # a new object may be given the address of one that has gone
        pause(client.with_options(api_key=Key(["noisy"])), 100)
        gc.collect()
        assert client.with_options(api_key=Key(["quiet"])).complete("Hi").text == "Hi"


def test_a_header_that_names_no_account_shares_what_was_learned(serve):
    provider = serve(Status(429, retry_after=100))
    client = provider.client(total_timeout=50)
    for number in "123":
        failure_of(client.with_options(headers={"X-Request-Id": number}).complete, "Hi")
    assert client._models[0].memory.pacer.opens_at > 0


def test_a_tenants_key_goes_to_its_own_provider_only(serve):
    home, away = serve(Status(500)), serve("Hi")
    client = home.client(api_key="house", fallbacks=["small", away.client(api_key="theirs")])
    client.with_options(model="big", api_key="tenant").complete("Hi")
    sent = [(r.json["model"], r.headers["authorization"]) for r in home.requests + away.requests]
    assert sent == [
        ("big", "Bearer tenant"),
        ("small", "Bearer tenant"),
        ("scripted", "Bearer theirs"),
    ]


@pytest.mark.parametrize("key", [None, "", " \n"])
def test_an_empty_key_is_never_the_house_key(serve, key):
    with pytest.raises(llmretry.ConfigError, match="api_key is empty"):
        serve("Hi").client(api_key="house").with_options(api_key=key)


def test_what_is_learned_is_bounded(serve, monkeypatch):
    monkeypatch.setattr(model, "MOST_MEMORIES", 5)
    client = serve("Hi").client()
    for number in range(20):
        client.with_options(api_key=f"key-{number}").complete("Hi")
    assert len(client._models[0].shared._memories.get()) == 5


@pytest.mark.usefixtures("nothing_is_left_behind")
@pytest.mark.parametrize("first", ["Hi", Status(503), Hang()], ids=repr)
def test_a_call_is_freed_without_the_collector(first):
    with ScriptedProvider(first, "Hi") as provider:
        stream = provider.client(hedge=SHORT).stream("Hi", cancel=llmretry.CancelToken())
        call, reply = weakref.ref(stream._call), stream.result()
        del stream
        assert (call(), reply.text) == (None, "Hi")
