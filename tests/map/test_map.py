import signal
import threading
import time
from contextlib import suppress
from itertools import count

import pytest

import llmretry
from llmretry.testing import Pause, Stall, Status

from ..jobs.jobs import FailsOn13
from ..support import PATIENCE, assert_prompt, failure_of


def test_results_come_in_order_with_failures_in_their_places(serve):
    last_asked = threading.Event()

    def script(request):
        if request.prompt == "9":
            last_asked.set()
        special = {"0": [Pause(last_asked), "0"], "3": Status(400)}
        return special.get(request.prompt, request.prompt)

    prompts = [*"01234", None, [{"role": "user", "content": "6"}], *"789"]
    results = serve(script).client().map(iter(prompts), 2, max_tokens=9)
    assert [getattr(result, "text", type(result)) for result in results] == [
        *("0", "1", "2", llmretry.BadRequest, "4", llmretry.ConfigError, "6", "7", "8", "9")
    ]


def test_exactly_so_many_calls_run_at_once(serve):
    together, running, most = threading.Barrier(3), set(), []

    def script(request):
        running.add(request.prompt)
        most.append(len(running))
        together.wait(PATIENCE)
        running.remove(request.prompt)
        return "Hi"

    assert len(list(serve(script).client().map(map(str, range(12)), concurrency=3))) == 12
    assert max(most) == 3


def test_the_input_is_read_lazily_on_the_calling_thread(serve):
    readers = []

    def prompts():
        for number in count():
            readers.append(threading.current_thread())
            yield str(number)

    results = serve("Hi").client().map(prompts(), 2)
    assert not readers
    for _ in range(100):
        next(results)
    assert len(readers) <= 100 + 2 * 16
    assert set(readers) == {threading.current_thread()}


def test_what_was_paid_for_comes_before_an_error_in_the_input(serve):
    def prompts():
        yield from "abc"
        raise KeyError

    texts = []
    with pytest.raises(KeyError):
        texts.extend(r.text for r in serve(lambda r: r.prompt).client().map(prompts()))
    assert texts == ["a", "b", "c"]


@pytest.mark.parametrize(
    "fault", [Status(401), Status(429, {"error": {"code": "insufficient_quota"}})]
)
def test_a_bad_key_or_no_quota_stops_the_run_at_once(serve, fault):
    provider = serve(lambda request: fault if request.prompt == "3" else Stall())
    error = failure_of(list, provider.client().map(map(str, count()), 4))
    assert type(error) in (llmretry.AuthError, llmretry.QuotaExceeded)
    assert len(provider.requests) <= 4


def test_answers_that_had_come_are_yielded_before_the_run_stops(serve):
    scripts = {"0": Stall(), "3": Status(401)}
    results = serve(lambda r: scripts.get(r.prompt, r.prompt)).client().map(list("012345"), 2)
    seen = []
    with pytest.raises(llmretry.AuthError):
        seen.extend(getattr(result, "text", type(result)) for result in results)
    assert seen == [llmretry.Cancelled, "1", "2"]


@pytest.mark.parametrize("fault", [Status(403), Status(429, retry_after=300)], ids=["403", "429"])
def test_a_doubtful_refusal_stops_the_run_only_if_it_keeps_coming(serve, fault):
    provider = serve(fault, "Hi", fault)
    seen = []
    with pytest.raises(llmretry.ProviderError):
        seen.extend(provider.client().map(map(str, count()), 1))
    assert (seen[1].text, len(provider.requests)) == ("Hi", 6)


def test_a_fallback_is_asked_the_prompt_as_it_was_given(serve):
    def prompts():
        part = {"type": "text"}
        for part["text"] in "abc":
            yield [{"role": "user", "content": [part]}]

    together = threading.Barrier(3)

    def fail_together(request):
        together.wait(PATIENCE)
        return Status(500)

    client = serve(fail_together).client(fallbacks=[serve(lambda request: request.prompt).client()])
    assert [reply.text for reply in client.map(prompts())] == ["a", "b", "c"]


def test_a_fallbacks_bad_key_does_not_stop_a_healthy_primary(serve):
    overflow = Status(400, {"error": {"code": "context_length_exceeded"}})
    client = serve(overflow, "Hi").client(fallbacks=[serve(Status(401)).client()])
    assert [type(result) for result in client.map(["a", "b"], 1)] == [
        llmretry.AuthError,
        llmretry.Reply,
    ]


def test_a_ready_result_does_not_wait_for_the_input(serve):
    def prompts():
        yield "a"
        pytest.fail("read before the first result was taken")

    assert next(serve("Hi").client().map(prompts(), 1)).text == "Hi"


@pytest.mark.parametrize("way", ["break", "token", "ctrl-c"])
def test_leaving_ends_every_call_in_flight(serve, way):
    def lateness():
        together = threading.Barrier(4)

        def script(request):
            together.wait(PATIENCE)
            return "Hi" if request.prompt == "0" else Stall()

        provider = serve(script)
        token = llmretry.CancelToken()
        results = provider.client().map(map(str, count()), 4, cancel=token)
        next(results)
        began = time.monotonic()
        if way == "break":
            del results
        elif way == "token":
            token.cancel()
            assert type(failure_of(next, results)) is llmretry.Cancelled
        else:
            with pytest.raises(KeyboardInterrupt):
                results.throw(KeyboardInterrupt)
        assert all(r.hung_up.wait(PATIENCE) for r in provider.requests if r.prompt != "0")
        return time.monotonic() - began

    assert_prompt(lateness, within=0.1)


def test_events_reach_on_event_on_the_calling_thread(serve):
    threads = set()
    client = serve("Hi").client(on_event=lambda _: threads.add(threading.current_thread()))
    list(client.map(["a", "b"]))
    assert threads == {threading.current_thread()}


def test_the_bar_counts_retries_and_failures(serve, capsys, caplog):
    client = serve(Status(500), Status(400), "Hi").client()
    list(client.map(["a", "b", "c"], 1, progress=True))
    last = capsys.readouterr().err.splitlines()[-1]
    assert all(words in last for words in ("3/3", "call/s", "<00:00", "retries=1, failures=1"))
    assert "tokens=22" in last
    assert not caplog.records


@pytest.mark.parametrize("arguments", [{"prompts": "Hi"}, {"concurrency": 0}, {"temprature": 1}])
def test_bad_arguments_are_refused_at_once(serve, arguments):
    with pytest.raises(llmretry.ConfigError):
        serve("Hi").client().map(**{"prompts": [], **arguments})


@pytest.mark.parametrize("way", ["token", "ctrl-c"])
def test_finished_answers_are_yielded_before_a_cancel_or_ctrl_c(serve, way):
    token, answers = llmretry.CancelToken(), count(1)

    def on_event(event):
        if event.type == "call_ended" and next(answers) == 5:
            token.cancel() if way == "token" else signal.raise_signal(signal.SIGINT)

    provider = serve(lambda request: Stall() if request.prompt == "1" else request.prompt)
    results, seen = provider.client(on_event=on_event).map(list("012345"), 2, cancel=token), []
    with pytest.raises(llmretry.Cancelled if way == "token" else KeyboardInterrupt):
        seen.extend(getattr(result, "text", type(result)) for result in results)
    assert seen == ["0", llmretry.Cancelled, *"2345"]


def test_a_second_ctrl_c_leaves_at_once(serve):
    def on_event(event):
        if event.type == "call_ended":
            signal.raise_signal(signal.SIGINT)

    provider = serve(lambda request: Stall() if request.prompt == "0" else "Hi")
    with pytest.raises(KeyboardInterrupt):
        next(provider.client(on_event=on_event).map(["0", "1"]))


@pytest.mark.parametrize(
    ("script", "options", "most"),
    [
        (Status(404), {}, 11),
        (Status(503), {}, 14),
        (Status(400), {}, 27),
        ("not JSON", {"output": int}, 27),
        ([], {}, 27),
    ],
)
def test_any_failure_that_meets_every_prompt_stops_the_run(serve, script, options, most):
    provider = serve(script)
    error = failure_of(list, provider.client(max_retries=0).map(map(str, count()), **options))
    assert ("in a row" in error.__notes__[0], len(provider.requests) <= most) == (True, True)


def test_quick_failures_do_not_stop_a_run_whose_slow_calls_succeed(serve):
    failed, failures = threading.Event(), count(1)

    def on_event(event):
        if event.type == "call_ended" and next(failures) == 4:
            failed.set()

    scripts = {"0": [Pause(failed), "Hi"]} | dict.fromkeys("1234", Status(404))
    client = serve(lambda request: scripts.get(request.prompt, "Hi")).client(on_event=on_event)
    assert len(list(client.map(list("0123456"), 2))) == 7


@pytest.mark.parametrize("way", ["break", "token", "bad key"])
def test_every_call_that_began_tells_on_event_of_its_end(serve, way):
    together, token, events = threading.Barrier(4), llmretry.CancelToken(), []

    def script(request):
        together.wait(PATIENCE)
        return Stall() if request.prompt != "0" else Status(401) if way == "bad key" else "Hi"

    client = serve(script).client(on_event=lambda e: events.append((e.type, threading.get_ident())))
    with suppress(llmretry.LLMError):
        for _ in client.map(list("0123"), 4, cancel=token):
            if way == "break":
                break
            token.cancel()
    assert events.count(("call_ended", threading.get_ident())) == 4


def test_a_call_that_is_being_retried_does_not_hold_up_the_others(serve):
    last_asked, turns = threading.Event(), count()

    def script(request):
        if request.prompt == "99":
            last_asked.set()
        if request.prompt == "0":
            return [Pause(last_asked), "Hi"] if next(turns) else Status(500)
        return "Hi"

    client = serve(script).client(total_timeout=PATIENCE)
    assert [reply.text for reply in client.map(map(str, range(100)), 2)] == ["Hi"] * 100


def test_an_on_event_that_keeps_raising_costs_no_answer(serve):
    ends = count(1)

    def on_event(event):
        if event.type == "call_ended" and next(ends) >= 2:
            raise KeyError

    provider = serve(lambda request: Stall() if request.prompt == "0" else request.prompt)
    seen = []
    with pytest.raises(KeyError):
        results = provider.client(on_event=on_event).map(list("012"), 2)
        seen.extend(getattr(result, "text", type(result)) for result in results)
    assert seen == [llmretry.Cancelled, "1", "2"]


@pytest.mark.parametrize(("broken", "expected"), [("1", [0, None, 2]), ("2", [0, 1])])
def test_a_validator_that_raises_costs_no_other_answer(serve, broken, expected):
    others_ended, ends = threading.Event(), count(1)

    def on_event(event):
        if event.type == "call_ended" and next(ends) == 2:
            others_ended.set()

    provider = serve(lambda r: [Pause(others_ended), "13"] if r.prompt == broken else r.prompt)
    results, seen = provider.client(on_event=on_event).map(list("012"), output=FailsOn13), []
    with pytest.raises(KeyError):
        seen.extend(getattr(result, "parsed", None) for result in results)
    assert seen == expected


def test_a_fallback_that_cannot_take_the_options_is_named_once(serve, caplog):
    spare = serve("Hi")
    options = {"base_url": serve(Status(400)).url, "api_key": "key", "fallbacks": [spare.client()]}
    with llmretry.Client("openai:m", **options) as client:
        assert len(list(client.map(list("abc"), flex=True))) == 3
    assert (caplog.text.count("no flex tier"), spare.requests) == (1, [])


@pytest.mark.parametrize("concurrency", [1, 4])
def test_prompts_that_are_always_refused_give_up_their_seats(serve, concurrency):
    token, lock, in_flight, most = llmretry.CancelToken(), threading.Lock(), [0], []

    def script(request):
        with lock:
            in_flight[0] += 1
            most.append(in_flight[0])
        time.sleep(0.002)
        with lock:
            in_flight[0] -= 1
        if request.prompt == "59":
            token.cancel()
        return Status(429, retry_after=100) if request.prompt in ("3", "4") else "Hi"

    provider = serve(script)
    failure_of(list, provider.client().map(map(str, range(60)), concurrency, cancel=token))
    assert len(provider.requests) > 60 - concurrency
    assert max(most) <= concurrency


def test_retries_after_a_rate_limit_keep_to_the_concurrency(serve):
    lock, seen, in_flight, most = threading.Lock(), set(), [0], []

    def script(request):
        with lock:
            is_new = request.prompt not in seen
            seen.add(request.prompt)
            in_flight[0] += 1
            most.append(in_flight[0])
        time.sleep(0.005)
        with lock:
            in_flight[0] -= 1
        return Status(429) if is_new and int(request.prompt) % 5 == 0 else "Hi"

    assert {reply.text for reply in serve(script).client().map(map(str, range(60)), 2)} == {"Hi"}
    assert max(most) <= 2


@pytest.mark.parametrize(("priority", "model"), [(None, "a"), ("normal", "b")])
def test_a_run_waits_for_a_rate_limit_rather_than_use_a_fallback(serve, priority, model):
    client = serve(Status(429), "Hi").client(model="a", fallbacks=["b"])
    assert [reply.model for reply in client.map(["Hi"], priority=priority)] == [model]


def test_a_call_with_a_deadline_keeps_its_seat(serve):
    provider = serve(Status(429, retry_after=0.05), "Hi")
    list(provider.client(total_timeout=60).map(["a", "b"], 1))
    assert [request.prompt for request in provider.requests] == ["a", "a", "b"]
