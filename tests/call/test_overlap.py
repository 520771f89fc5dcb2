"""A second attempt beside a silent one: when it begins, who wins, and what the caller sees."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import llmretry
from llmretry._providers.endpoint import Endpoint
from llmretry.testing import (
    Cut,
    Error,
    Finish,
    Hang,
    Pause,
    ScriptedProvider,
    Stall,
    Status,
    Thinking,
)

from ..support import PATIENCE, PROTOCOLS, SHORT, both_modes, eventually, every_protocol, failure_of


def outcomes(result):
    return [(record.model, record.outcome) for record in result.attempts]


@every_protocol
@both_modes
def test_the_first_to_start_wins_and_the_other_stays_until_the_client_is_closed(
    serve, protocol, streaming
):
    silent, quick = serve(Stall(heartbeat=0.01)), serve(["Hi", "!"])
    backup = quick.client(protocol, model="b", streaming=streaming)
    client = silent.client(
        protocol, model="a", streaming=streaming, fallbacks=[backup], hedge=SHORT
    )
    stream = client.stream("Hi")
    assert "".join(stream.text()) == "Hi!"
    assert outcomes(stream.result()) == [("a", "abandoned"), ("b", "ok")]
    assert not silent.wait_for_requests().hung_up.is_set()
    client.close()
    assert silent.requests[0].hung_up.wait(PATIENCE)


@pytest.mark.usefixtures("nothing_is_left_behind")
@pytest.mark.parametrize("way", ["begins", "fails", "window", "token", "cancel"])
def test_what_ends_an_attempt_that_has_outlived_its_call(way):
    go_on, token = threading.Event(), llmretry.CancelToken()
    slow = [Pause(go_on), *([Error()] if way == "fails" else ["Hi", Stall()])]
    with ScriptedProvider(slow) as primary, ScriptedProvider("Hi") as fallback:
        backup = fallback.client(model="b", start_timeout=None)
        window = 1 if way == "window" else 60
        client = primary.client(model="a", fallbacks=[backup], hedge=0.01, start_timeout=window)
        with client.stream("Hi", cancel=token) as stream:
            assert outcomes(stream.result()) == [("a", "abandoned"), ("b", "ok")]
        known = client._models[0].known
        primary.wait_for_requests()
        {"token": token.cancel, "cancel": stream.cancel, "window": int}.get(way, go_on.set)()
        eventually(lambda: known.model.leftover is None and not token._listeners)
        assert way == "fails" or primary.requests[0].hung_up.wait(PATIENCE)
        health = known.health.value
        assert (len(health.starts), health.failures) == (
            way == "begins",
            way in ("fails", "window"),
        )


def test_only_one_attempt_on_a_model_outlives_its_call(serve):
    primary = serve(Hang())
    client = primary.client(fallbacks=[serve("Hi").client()], hedge=0.2)
    for count in range(1, 4):
        client.complete("Hi")
        primary.wait_for_requests(count)
    assert all(request.hung_up.wait(PATIENCE) for request in primary.requests[1:])
    assert not primary.requests[0].hung_up.is_set()


def test_the_loser_is_hung_up_on_once_it_begins_too(serve):
    go_on = threading.Event()
    primary = serve([Pause(go_on), "no", Stall()])
    client = primary.client(fallbacks=[serve(["Hi", Stall()]).client()], hedge=0.01)
    with client.stream("Hi") as stream, ThreadPoolExecutor(1) as pool:
        texts = stream.text()
        assert next(texts) == "Hi"
        reading = pool.submit(next, texts)
        go_on.set()
        assert primary.wait_for_requests().hung_up.wait(PATIENCE)
        stream.cancel()
        assert type(reading.exception(PATIENCE)) is llmretry.Cancelled


@pytest.mark.parametrize("begins", ["before", "after"])
def test_the_loser_takes_over_from_a_winner_that_fails(serve, begins):
    slow, cut = threading.Event(), threading.Event()
    primary = serve([Pause(slow), "One", Pause(cut), Pause(SHORT), "Two"])
    backup = serve(["Half", Pause(cut), Cut()]).client(model="b")
    client = primary.client(model="a", fallbacks=[backup], hedge=0.01, max_retries=0)
    stream, shown = client.stream("Hi", restart=True), []
    for event in stream:
        shown += [getattr(event, "text", event.type)]
        if shown[-1] == "Half":
            attempts = list(stream._call._race.flights)
            (slow if begins == "before" else cut).set()
            eventually(lambda: attempts[0].started or attempts[1].ended)  # noqa: B023
            slow.set()
            cut.set()
    shown = [each for each in shown if each not in ("attempt_started", "waiting")]
    assert shown == ["Half", "restarted", "One", "Two", "done"]
    assert outcomes(stream.result()) == [("a", "ok"), ("b", "truncated answer")]


def test_a_fallback_that_answers_for_a_silent_model_says_how_to_keep_it(serve, skip_ahead, caplog):
    primary = serve(Hang())
    client = primary.client(model="a", fallbacks=[serve("Hi").client(model="b")])
    stream = client.stream("Hi")
    primary.wait_for_requests()
    skip_ahead(15)
    assert outcomes(stream.result()) == [("a", "abandoned"), ("b", "ok")]
    client.close()
    assert "a was silent for 15s, so b answered" in caplog.text
    assert "start_timeout or memory" in caplog.text


def test_hidden_work_is_a_start(serve):
    backup = serve("no")
    slow = serve([Thinking(), Pause(0.8), "Hi"])
    assert (
        slow.client("anthropic", fallbacks=[backup.client()], hedge=0.5).complete("Hi").text == "Hi"
    )
    assert not backup.requests


def test_with_no_fallback_a_hedge_goes_to_the_same_model_and_is_no_retry(serve):
    reply = serve(Hang(), "Hi").client(model="a", hedge=SHORT, max_retries=0).complete("Hi")
    assert outcomes(reply) == [("a", "abandoned"), ("a", "ok")]


@pytest.mark.parametrize(("fault", "requests"), [(Status(400), 2), (Status(503), 2)], ids=repr)
def test_hedges_that_fail_are_not_sent_without_end(serve, fault, requests):
    provider = serve(lambda request: fault if request.connection else [Pause(0.5), "Hi"])
    assert provider.client(hedge=0.05, max_retries=1).complete("Hi").text == "Hi"
    assert len(provider.requests) == requests


@pytest.mark.parametrize("fault", [Status(401), Status(503, retry_after=100)], ids=repr)
def test_what_a_hedge_was_told_holds_after_the_first_attempt_fails(serve, fault):
    provider = serve(Hang(), fault, "Hi")
    client = provider.client(hedge=SHORT, start_timeout=0.6, total_timeout=50)
    assert len(failure_of(client.complete, "Hi").attempts) == 2


def test_a_hedge_of_one_second_is_not_taken_for_true(serve):
    client = serve("Hi").client(hedge=True).with_options(hedge=1)
    assert client.policy.hedge is not True
    assert client.with_options(hedge=True).policy.hedge is True


def test_no_second_attempt_is_sent_if_the_first_starts_while_it_is_built(serve, monkeypatch):
    go_on, build = threading.Event(), Endpoint.body
    provider = serve([Pause(go_on), "Hi"])
    stream = provider.client(model="a", fallbacks=["b"], hedge=0.01).stream("Hi")

    def build_slowly(*args):
        go_on.set()
        eventually(lambda: next(iter(stream._call._race.flights)).started)
        return build(*args)

    monkeypatch.setattr(Endpoint, "body", build_slowly)
    assert outcomes(stream.result()) == [("a", "ok")]


def test_a_fallback_that_stores_its_requests_does_not_join_a_race(serve):
    backup = serve("no").client("responses", extra_body={"conversation": "c"})
    client = serve([Pause(SHORT), "Hi"]).client(model="a", fallbacks=[backup], hedge=0.01)
    assert {model for model, _ in outcomes(client.complete("Hi"))} == {"a"}


def test_losing_to_a_hedge_on_the_same_model_is_no_outage(serve, caplog):
    client = serve(*[Hang(), "Hi"] * 4).client(hedge=SHORT)
    assert [client.complete("Hi").text for _ in range(4)] == ["Hi"] * 4
    assert "is down" not in caplog.text


def test_there_are_never_more_than_two(serve):
    running, most = set(), []

    def on_event(event):
        if event.type == "attempt_started":
            running.add(event.attempt)
            most.append(len(running))
        elif event.type == "timed_out":
            running.remove(min(running))

    client = serve(Hang()).client(hedge=0.01, start_timeout=SHORT, max_retries=2, on_event=on_event)
    assert len(failure_of(client.complete, "Hi").attempts) == 4
    assert max(most) == 2


@pytest.mark.parametrize(
    "options", [{"tools": [{"type": "web_search"}]}, {"extra_body": {"web_search_options": {}}}]
)
def test_a_request_with_provider_run_tools_is_never_raced(serve, options):
    provider = serve(Hang())
    client = provider.client(fallbacks=["b"], hedge=0.01, total_timeout=0.4)
    assert outcomes(failure_of(client.complete, "Hi", **options)) == [("scripted", "total timeout")]


def test_a_total_deadline_leaves_room_for_the_fallback(serve):
    client = serve(Hang()).client(
        model="a", fallbacks=[serve("Hi").client(model="b")], total_timeout=1.5
    )
    assert outcomes(client.complete("Hi")) == [("a", "abandoned"), ("b", "ok")]


def test_the_primary_can_still_win(serve):
    asked = threading.Event()
    backup = serve(lambda _: asked.set() or Hang()).client(model="b")
    client = serve([Pause(asked), "Hi"]).client(model="a", fallbacks=[backup], total_timeout=1.5)
    assert outcomes(client.complete("Hi")) == [("a", "ok"), ("b", "abandoned")]


def test_a_total_deadline_leaves_room_for_a_third_model(serve):
    provider = serve(lambda request: "Hi" if request.json["model"] == "c" else Hang())
    reply = provider.client(model="a", fallbacks=["b", "c"], total_timeout=2).complete("Hi")
    assert outcomes(reply) == [("a", "abandoned"), ("b", "abandoned"), ("c", "ok")]


def test_a_start_window_that_fits_is_not_raced(serve):
    provider = serve([Pause(0.3), "Hi"])
    client = provider.client(fallbacks=["b"], start_timeout=5, total_timeout=20)
    assert len(client.complete("Hi").attempts) == 1


def test_a_silent_fallback_does_not_keep_the_primary_from_its_retry(serve):
    backup = serve(Hang()).client(model="b", start_timeout=0.3)
    reply = serve(Status(503), "Hi").client(model="a", fallbacks=[backup]).complete("Hi")
    assert outcomes(reply) == [("a", "provider error"), ("b", "start timeout"), ("a", "ok")]


def test_a_rival_that_fails_leaves_the_first_attempt_running(serve):
    refused = threading.Event()
    backup = serve(lambda _: refused.set() or Status(400)).client(model="b")
    primary = serve([Pause(refused), Pause(SHORT), "Hi"])
    reply = primary.client(model="a", fallbacks=[backup], hedge=0.01, max_retries=0).complete("Hi")
    assert (reply.text, outcomes(reply)) == ("Hi", [("a", "ok"), ("b", "bad request")])


def test_a_learned_hedge_waits_for_evidence_and_keeps_to_its_budget(serve):
    slow = set()

    def script(request):
        if request.prompt in slow:
            slow.remove(request.prompt)
            return [Pause(0.3), "Hi"]
        return "Hi"

    client = serve(script).client(hedge=True)
    slow.add("first")
    assert len(client.complete("first").attempts) == 1
    replies = [client.complete("Hi") for _ in range(60)]
    slow.update(prompts := [str(number) for number in range(12)])
    hedged = list(client.map(prompts, 12))
    assert any(len(reply.attempts) == 2 for reply in hedged)
    assert sum(len(reply.attempts) - 1 for reply in replies + hedged) <= 7


@pytest.mark.parametrize("value", [0, -1, "soon"])
def test_a_wrong_hedge_is_refused(serve, value):
    with pytest.raises(llmretry.ConfigError, match="hedge must be"):
        serve("Hi").client(hedge=value)


@pytest.mark.usefixtures("nothing_is_left_behind", "eager_switching")
@pytest.mark.parametrize("races", [200, pytest.param(5000, marks=pytest.mark.soak)])
def test_races_of_cancel_deadline_and_two_first_payloads(races, caplog):
    """Whoever wins, these must hold. Other tests force each outcome."""
    caplog.set_level("ERROR")
    window = 0.03

    def script(request):
        name = request.json.get("model") or request.path.partition(":")[0][-1]
        delay = random.Random(request.prompt + name).uniform(0, window * 1.2)
        return [Pause(delay), name, name, name, Finish(output_tokens=3)]

    def race(seed):
        rng, token, texts, told = random.Random(seed), llmretry.CancelToken(), [], []
        timer = threading.Timer(window * rng.uniform(0.3, 3), token.cancel)
        timer.start()
        total = rng.choice([None, window * rng.uniform(0.3, 3)])
        client = rng.choice(clients).with_options(on_event=told.append, total_timeout=total)
        stream = client.stream(str(seed), cancel=token)
        cancelled_in_time = False
        try:
            for event in stream:
                if event.type == "text_delta":
                    texts.append(event.text)
                if event.type != "done":  # the call has yet to end
                    cancelled_in_time = token.cancelled
            outcome = stream.result()
        except llmretry.LLMError as error:
            outcome = error
        timer.join()
        *before, ended = told
        assert len(set(texts)) <= 1
        assert [r.attempt for r in outcome.attempts] == list(range(1, len(outcome.attempts) + 1))
        assert (ended.type, ended.attempts) == ("call_ended", outcome.attempts)
        assert ended.usage == sum((r.usage for r in outcome.attempts), llmretry.Usage())
        assert "call_ended" not in [event.type for event in before]
        if type(outcome) is llmretry.Cancelled:
            assert token.cancelled
        elif type(outcome) is llmretry.StartTimeout:
            assert (texts, outcome.partial, cancelled_in_time) == ([], None, False)
        elif type(outcome) is llmretry.RequestTimeout:
            assert (texts, cancelled_in_time) == ([], False)
        elif type(outcome) is llmretry.TotalTimeout:
            assert not cancelled_in_time
            assert not texts or "".join(texts) == outcome.partial.text
        else:
            assert "".join(texts) == outcome.text == outcome.model * 3
            assert (outcome.usage.output_tokens, cancelled_in_time) == (3, False)
            assert [r.outcome for r in outcome.attempts].count("ok") == 1
        return len(outcome.attempts)

    with ScriptedProvider(script) as provider, ThreadPoolExecutor(8) as pool:
        limits = {"start_timeout": window, "request_timeout": window, "hedge": window / 10}
        options = {"model": "a", "fallbacks": ["b"], "max_retries": 0, **limits}
        clients = [
            provider.client(protocol, streaming=streaming, **options)
            for protocol in PROTOCOLS
            for streaming in (True, False)
        ]
        recorded = list(pool.map(race, range(races)))
        sent = Counter(request.prompt for request in provider.requests)
        assert all(sent[str(seed)] <= count for seed, count in enumerate(recorded))


FAULTS = [Hang(), Stall(heartbeat=0.005), Status(400), Status(503), ["Half", Cut()], []]


@pytest.mark.usefixtures("nothing_is_left_behind")
@pytest.mark.parametrize("clients", [16, pytest.param(400, marks=pytest.mark.soak)])
def test_any_mix_of_faults_takes_few_attempts_and_finds_a_healthy_model(clients, caplog):
    caplog.set_level("ERROR")

    def calls(seed):
        rng = random.Random(seed)
        names, max_retries = "abc"[: rng.randint(1, 3)], rng.randint(0, 3)
        healthy = rng.choice([None, *names])

        def script(request):
            return "Hi" if request.json["model"] == healthy else rng.choice(FAULTS)

        with ScriptedProvider(script) as provider:
            first, *others = [
                provider.client(model=name, start_timeout=PATIENCE if name == healthy else 0.05)
                for name in names
            ]
            client = first.with_options(
                fallbacks=others, max_retries=max_retries, hedge=rng.choice([False, 0.01])
            )
            for _ in range(5):
                told = []
                with suppress(llmretry.LLMError):
                    client.with_options(on_event=told.append).complete("Hi")
                ended = told[-1]
                assert ended.model == healthy
                most = max_retries + 1 + bool(client.policy.hedge)
                assert max(Counter(record.model for record in ended.attempts).values()) <= most

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(calls, range(clients)))
