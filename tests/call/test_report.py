"""Seeing what happened: the last event, the attempts' records, log fields and spans."""

import json
import logging
import pickle

import pytest
from pydantic import BaseModel

import llmretry
from llmretry.testing import Cut, Finish, Stall, Status

from ..support import both_modes, chunk, failure_of, sse


class Label(BaseModel):
    name: str


def test_a_call_ends_with_one_summary_and_its_events_share_an_id(serve):
    events = []
    provider = serve(Finish(input_tokens=7, output_tokens=70), ["Hi", Finish("stop", 3, 4)])
    client = provider.client(on_event=events.append)
    stream = client.stream("Hi")
    assert "call_ended" not in [event.type for event in stream]
    ended = events[-1]
    assert (ended.type, ended.outcome, ended.model) == ("call_ended", "ok", "scripted")
    assert (ended.usage.input_tokens, ended.usage.output_tokens) == (10, 74)
    assert ended.attempts == stream.result().attempts
    assert ended.attempts[0].elapsed < ended.first_payload <= ended.elapsed
    assert {json.loads(event.to_json())["call_id"] for event in events} == {ended.call_id}
    client.complete("Hi")
    assert events[-1].call_id != ended.call_id


def fail(client):
    failure_of(client.complete, "bad")


def cancel_first(client):
    token = llmretry.CancelToken()
    token.cancel()
    failure_of(client.complete, "Hi", cancel=token)


def close(client):
    with client.stream("Hi") as stream:
        next(stream.text())
    return stream


def drop(client):
    next(client.stream("Hi").text())


def interrupt(client):
    def on_event(event, tell=client._on_event):
        tell(event)
        if event.type == "attempt_started":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.with_options(on_event=on_event).complete("Hi")


@pytest.mark.parametrize(
    ("way", "outcome", "attempts"),
    [
        (fail, "bad request", 1),
        (cancel_first, "cancelled", 0),
        (close, "cancelled", 1),
        (drop, "cancelled", 1),
        (interrupt, "cancelled", 1),
    ],
)
def test_every_way_of_ending_is_reported_once(serve, way, outcome, attempts):
    events = []
    provider = serve(lambda request: Status(400) if request.prompt == "bad" else ["Hi", Stall()])
    if stream := way(provider.client(on_event=events.append)):
        assert events[-1].type == "call_ended"
        assert failure_of(stream.result).partial.text == "Hi"
    [ended] = [event for event in events if event.type == "call_ended"]
    assert (ended, ended.outcome, ended.model) == (events[-1], outcome, None)
    assert [record.outcome for record in ended.attempts] == [outcome] * attempts


def test_records_logs_and_results_say_where_an_attempt_went(serve, caplog):
    caplog.set_level(logging.DEBUG, "llmretry")
    answer = Status(200, sse(chunk("Hi", "stop")), {"X-Request-Id": "r2", "X-Cost": "3"})
    provider = serve(
        Status(503, headers={"X-Request-Id": "r1"}), answer, Status(400, headers={"X-Why": "no"})
    )
    client, host = provider.client(), provider.url.removeprefix("http://")
    reply = client.complete("Hi")
    assert [(r.host, r.status, r.request_id) for r in reply.attempts] == [
        (host, 503, "r1"),
        (host, 200, "r2"),
    ]
    ours = [record for record in caplog.records if record.name == "llmretry"]
    assert [(r.host, r.status, r.request_id, r.attempt) for r in ours] == [
        *[(host, 503, "r1", 1)] * 2,
        (host, 200, "r2", 2),
    ]
    assert len({record.call_id for record in ours}) == 1
    assert reply.headers["X-Cost"] == pickle.loads(pickle.dumps(reply)).headers.get("x-cost") == "3"
    assert failure_of(client.complete, "Hi").headers["x-why"] == "no"


def test_usage_adds_up_and_what_was_not_reported_stays_unknown():
    usage = sum([llmretry.Usage(1, 2), llmretry.Usage(10, None, 5)])
    assert usage == llmretry.Usage(11, 2, 5, None, None)


@both_modes
def test_reask_sends_an_invalid_answer_back_and_counts_both(serve, streaming):
    provider = serve('{"name": 1}', '{"name": "x"}')
    client = provider.client(streaming=streaming, max_retries=0)
    reply = client.complete("Hi", output=Label, reask=1)
    assert reply.parsed == Label(name="x")
    assert [record.outcome for record in reply.attempts] == ["invalid output", "ok"]
    _, wrong, correction = provider.requests[1].json["messages"]
    assert (wrong["content"], "valid string" in correction["content"]) == ('{"name": 1}', True)


@pytest.mark.parametrize(("script", "requests"), [("prose", 3), (['{"na', Finish("length")], 1)])
def test_reask_is_bounded_and_does_not_mend_a_token_limit(serve, script, requests):
    error = failure_of(serve(script).client().complete, "Hi", output=Label, reask=2)
    assert (type(error), len(error.attempts)) == (llmretry.InvalidOutput, requests)


def test_a_stream_is_not_reasked_after_its_output(serve):
    stream = serve("prose").client().stream("Hi", output=Label, reask=2)
    assert len(failure_of(stream.result).attempts) == 1


def test_no_debug_record_of_any_library_holds_the_answer(serve, caplog):
    caplog.set_level("DEBUG")
    serve("a private answer").client().complete("Hi")
    assert caplog.records
    assert not [record for record in caplog.records if "private" in record.getMessage()]


@pytest.mark.parametrize("script", ["Hi", Status(400)], ids=repr)
def test_an_exception_from_on_event_at_the_end_is_logged(serve, caplog, script):
    client = serve(script).client(on_event=lambda event: event.type == "call_ended" and 1 / 0)
    if script == "Hi":
        assert client.complete("Hi").text == client.stream("Hi").result().text == "Hi"
    else:
        assert type(failure_of(client.complete, "Hi")) is llmretry.BadRequest
    assert "ZeroDivisionError" in caplog.text


PRICES = {"input": 1e6, "output": 2e6}


def test_the_cost_covers_all_attempts_and_says_which_are_estimates(serve):
    events = []
    provider = serve(Status(503), ["12345678", Cut()], ["Hi", Finish("stop", 3, 4)])
    reply = provider.client(prices=PRICES, on_event=events.append).complete("word " * 80)
    refused, cut, whole = reply.attempts
    assert (refused.cost, whole.cost, cut.estimate.output_tokens) == (0, 11, 2)
    assert 100 < cut.estimate.input_tokens < 150
    assert [record.estimated for record in reply.attempts] == [False, True, False]
    assert reply.cost == events[-1].cost == 11 + cut.estimate.input_tokens + 4
    assert pickle.loads(pickle.dumps(reply)).cost == reply.cost
    json.dumps(reply.to_dict())


def test_an_unknown_cost_is_none_and_prices_stay_with_their_model(serve):
    client = serve(Status(503), "Hi").client(prices=PRICES, fallbacks=["b"])
    assert client.complete("Hi").cost is None
    assert client.complete("Hi").cost == 12
    assert client.with_options(model="c").complete("Hi").cost is None
