"""What a client remembers between calls: outages, slow starts and tenants' limits."""

import gc
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import pytest

import llmretry
from llmretry._call import runner
from llmretry._memory import memory
from llmretry.testing import Hang, Pause, ScriptedProvider, Stall, Status

from ..support import PATIENCE, SHORT, eventually, failure_of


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
    assert pair.calls(1)[0].startswith("a")
    eventually(lambda: pair.client.status()[0]["health"] == "up")
    assert pair.calls(2) == ["a", "a"]
    assert news_in(caplog) == ["down", "back"]


@pytest.mark.parametrize("silence", [Hang(), Stall(heartbeat=0.01)], ids=["mute", "heartbeats"])
def test_only_the_first_call_waits_out_a_silent_model(serve, silence):
    pair = Pair(serve, silence, start_timeout=0.6)
    replies = [pair.client.complete("Hi") for _ in range(3)]
    assert [[record.outcome for record in reply.attempts] for reply in replies] == [
        ["start timeout", "ok"],
        ["ok"],
        ["ok"],
    ]


def test_calls_already_waiting_hear_that_the_model_is_down(serve):
    pair = Pair(serve, Hang())
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(pair.client.complete, "Hi")
        pair.primary.wait_for_requests()
        pair.script = Status(503)
        pair.calls(3)
        assert [r.outcome for r in waiting.result(PATIENCE).attempts] == ["abandoned", "ok"]


def test_an_outage_is_found_once_for_all_tenants_and_a_bad_key_for_its_own(serve):
    provider = serve(lambda r: faults.get(r.json["model"] + r.headers["authorization"][7:], "Hi"))
    client = provider.client(model="a", api_key="1", fallbacks=["b"])
    faults = {"a2": Status(401)}
    revoked = client.with_options(api_key="2")
    assert [models(revoked.complete("Hi")) for _ in range(4)] == ["ab", "ab", "ab", "b"]
    assert models(client.complete("Hi")) == "a"
    faults = {"a1": Status(503)}
    tenants = [client.with_options(headers={"X-Tenant-Id": str(number)}) for number in range(5)]
    assert [models(each.complete("Hi")) for each in tenants] == ["ab", "ab", "ab", "b", "b"]


@pytest.mark.parametrize("fault", [Status(400), Status(403), []], ids=repr)
def test_a_failure_of_one_prompt_is_no_outage(serve, fault):
    assert Pair(serve, fault).calls(5) == ["ab"] * 5


def test_a_stray_failure_does_not_divert_the_next_call(serve):
    pair = Pair(serve, Status(503))
    pair.calls(1)
    pair.script = "Hi"
    assert pair.calls(2) == ["a", "a"]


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
    pair.calls(1)
    assert news_in(caplog) == ["down", "back"]


def test_a_stall_that_meets_the_total_deadline_is_an_outage(serve):
    pair = Pair(serve, ["Half", Stall()], total_timeout=0.4)
    for _ in range(3):
        assert type(failure_of(pair.client.complete, "Hi")) is llmretry.TotalTimeout
    assert models(pair.client.with_options(total_timeout=None).complete("Hi")) == "b"


def test_an_answer_that_is_only_too_long_for_the_total_deadline_is_no_outage(serve):
    pair = Pair(serve, ["word", Pause(0.01)] * 100, total_timeout=0.4)
    assert [models(failure_of(pair.client.complete, "Hi")) for _ in range(3)] == ["a"] * 3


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
    spent = {"x-ratelimit-limit-requests": "2", "x-ratelimit-remaining-requests": "0"}
    return Status(429, headers=spent, retry_after=40) if "noisy" in str(request.headers) else "Hi"


def is_held(client):
    with client.stream("Hi") as stream:
        return next(stream).type == "waiting"


@pytest.mark.parametrize(
    "tenant",
    [lambda name: {"api_key": name}, lambda name: {"headers": {"Authorization": f"Bearer {name}"}}],
    ids=["api_key", "headers"],
)
def test_one_tenants_limit_holds_no_other_and_connections_are_shared(serve, tenant):
    provider = serve(tenant_script)
    client = provider.client(api_key="house", max_retries=0)
    failure_of(client.with_options(**tenant("noisy")).complete, "Hi")
    assert is_held(client.with_options(**tenant("noisy")))
    assert client.with_options(**tenant("quiet")).complete("Hi").text == "Hi"
    assert client.complete("Hi").text == "Hi"
    sent = [(r.headers["authorization"].split()[1], r.connection) for r in provider.requests]
    assert sent == [("noisy", 0), ("quiet", 0), ("house", 0)]


@pytest.mark.parametrize("frozen", [False, True])
def test_key_functions_that_cannot_be_hashed_are_kept_apart(serve, frozen):
    @dataclass(frozen=frozen)
    class Key:
        names: list

        def __call__(self):
            return self.names[0]

    client = serve(tenant_script).client(total_timeout=20)
    for _ in range(5):  # a new object may be given the address of one that has gone
        with suppress(llmretry.RateLimited):
            client.with_options(api_key=Key(["noisy"])).complete("Hi")
        gc.collect()
        assert client.with_options(api_key=Key(["quiet"])).complete("Hi").text == "Hi"


def test_a_header_that_names_no_account_shares_what_was_learned(serve):
    client = serve(tenant_script).client(api_key="noisy", max_retries=0)
    failure_of(client.with_options(headers={"X-Request-Id": "1"}).complete, "Hi")
    assert is_held(client.with_options(headers={"X-Request-Id": "2"}))


def test_a_tenant_is_served_on_no_other_key_unless_it_is_given_the_fallbacks(serve, monkeypatch):
    home, away, local = serve(Status(401)), serve("Hi"), serve(Status(400))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", away.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "theirs")
    others = [
        *("small", "anthropic:claude", away.client(api_key="theirs"), local.client(model="local")),
        *(away.client(headers={"Authorization": "Bearer theirs"}), away.client(auth=("me", "x"))),
    ]
    client = home.client(api_key="house", fallbacks=others, replicas=[away.client(api_key="two")])
    tenant = client.with_options(model="big", api_key="tenant").with_options(max_retries=0)
    error = failure_of(tenant.complete, "Hi")
    assert [record.model for record in error.attempts] == ["big", "small", "local"]
    assert {request.headers["authorization"] for request in home.requests} == {"Bearer tenant"}
    assert away.requests == []
    assert client.with_options(api_key="tenant", fallbacks=others).complete("Hi").text == "Hi"


@pytest.mark.parametrize("key", [None, "", " \n"])
def test_an_empty_key_is_never_the_house_key(serve, key):
    with pytest.raises(llmretry.ConfigError, match="api_key is empty"):
        serve("Hi").client(api_key="house").with_options(api_key=key)


def test_what_is_learned_is_bounded(serve, monkeypatch):
    monkeypatch.setattr(memory, "MOST_REMEMBERED", 5)
    client = serve("Hi").client()
    for number in range(20):
        client.with_options(api_key=f"key-{number}").complete("Hi")
    assert len(client._models[0].memory.mind.get()._known) == 5


@pytest.mark.usefixtures("nothing_is_left_behind")
@pytest.mark.parametrize("first", ["Hi", Status(503), Hang()], ids=repr)
def test_a_call_is_freed_without_the_collector(first):
    with ScriptedProvider(first, "Hi") as provider:
        stream = provider.client(hedge=SHORT).stream("Hi", cancel=llmretry.CancelToken())
        call, reply = weakref.ref(stream._call), stream.result()
        del stream
        assert (call(), reply.text) == (None, "Hi")


def test_a_key_function_may_be_a_built_in_method(serve):
    assert serve("Hi").client(api_key=iter(["key"]).__next__).complete("Hi").text == "Hi"
