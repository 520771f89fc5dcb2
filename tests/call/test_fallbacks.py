from contextlib import suppress

import pytest
from pydantic import BaseModel

import llmretry
from llmretry.testing import Cut, Finish, Stall, Status

from ..support import SHORT, failure_of

QUOTA = Status(429, {"error": {"code": "insufficient_quota"}})
OVERFLOW = Status(400, {"error": {"code": "context_length_exceeded"}})


@pytest.fixture
def pair(serve):
    """A client of model "a" that falls back to model "b", on another protocol."""

    def make(first, second, **options):
        backup = serve(*second).client("anthropic", model="b", start_timeout=None)
        return serve(*first).client(model="a", fallbacks=[backup], **options)

    return make


def models(outcome):
    return "".join(record.model for record in outcome.attempts)


def test_a_dead_primary_costs_one_start_window(pair):
    events = []
    client = pair(
        [Stall()], ["Hi"], start_timeout=SHORT, backoff_initial=30, on_event=events.append
    )
    reply = client.complete("Hi")
    assert (reply.model, models(reply)) == ("b", "ab")
    assert [event.delay for event in events if event.type == "retrying"] == [0]


@pytest.mark.parametrize("max_retries", [0, 1, 3])
def test_each_model_has_its_own_retries(pair, max_retries):
    events = []
    client = pair([Status(500)], [Status(503)], max_retries=max_retries, on_event=events.append)
    error = failure_of(client.complete, "Hi")
    assert sorted(models(error)) == sorted("ab" * (max_retries + 1))
    assert error.model == models(error)[-1]
    assert {getattr(event, "max_retries", None) for event in events} == {2 * max_retries + 1, None}


@pytest.mark.parametrize("fault", [Status(401), QUOTA, OVERFLOW, Status(429, retry_after=170)])
def test_some_failures_drop_a_model_for_the_call(pair, fault):
    assert models(pair([fault], [Status(500), Status(500), "Hi"]).complete("Hi")) == "abbb"


def broken_key():
    raise OSError


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        (Status(400), {}),
        (Status(404), {}),
        (Status(307, headers={"Location": "/elsewhere"}), {}),
        (b"<html>Down for maintenance</html>", {}),
        ("never asked", {"api_key": broken_key}),
    ],
    ids=["400", "404", "redirect", "page", "key function"],
)
def test_any_failure_moves_on_and_a_permanent_one_drops_the_model(pair, fault, options):
    assert models(pair([fault], [Status(500), "Hi"], **options).complete("Hi")) == "abb"


def test_a_bad_certificate_moves_on(serve, authority):
    client = serve("no", tls=authority[1]).client(fallbacks=[serve("Hi").client()])
    assert client.complete("Hi").text == "Hi"


def test_a_fallbacks_400_does_not_end_a_call_that_a_retry_answers(pair):
    assert models(pair([Status(503), Status(503), "Hi"], [Status(400)]).complete("Hi")) == "abaa"


class Label(BaseModel):
    name: str


@pytest.mark.parametrize(
    ("script", "options"),
    [(Finish("content_filter"), {}), (Finish("length"), {}), ("prose", {"output": Label})],
    ids=["filter", "token limit", "invalid output"],
)
def test_a_failure_that_is_an_answer_ends_the_call(pair, script, options):
    assert models(failure_of(pair([script], ["Hi"]).complete, "Hi", **options)) == "a"


def test_when_all_fail_the_error_shows_what_each_said(pair):
    first, second = Status(503, {"message": "Busy"}), Status(404, {"message": "No such model"})
    error = failure_of(pair([first], [second], max_retries=0).complete, "Hi")
    assert (error.model, error.attempt, error.transient) == ("a", 1, True)
    assert "HTTP 503: Busy" in str(error)
    assert "[b: HTTP 404: No such model" in str(error)


def test_a_fallbacks_own_total_timeout_is_not_the_calls(serve):
    backup = serve(Stall()).client(total_timeout=None)
    client = serve(Status(500)).client(fallbacks=[backup], total_timeout=0.5, max_retries=0)
    error = failure_of(client.complete, "Hi")
    assert (type(error), error.limit) == (llmretry.TotalTimeout, 0.5)


def test_a_calls_extra_body_stays_at_the_primarys_address(serve):
    home, away = serve(Status(500)), serve("Hi")
    other = away.client(extra_body={"theirs": 1})
    client = home.client(extra_body={"ours": {"a": 1, "b": 1}}, fallbacks=["small", other])
    client.complete("Hi", extra_body={"search_key": "k", "ours": {"b": 2}, "stream_options": None})
    for request in home.requests:
        assert (request.json["search_key"], request.json["ours"]) == ("k", {"a": 1, "b": 2})
        assert not request.json.keys() & {"theirs", "stream_options"}
    assert len(home.requests) == 2
    assert away.requests[0].json.keys() & {"search_key", "ours", "theirs"} == {"theirs"}


def test_a_copy_never_sends_a_new_key_to_an_old_host(serve, monkeypatch):
    old, new = serve("old"), serve("new")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", old.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "old-key")
    client = serve(Status(400)).client(fallbacks=["anthropic:m"])
    client.complete("Hi")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", new.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "new-key")
    assert client.with_options(max_retries=1).complete("Hi").text == "old"
    assert client.with_options(fallbacks=["anthropic:m"]).complete("Hi").text == "new"
    assert [r.headers["x-api-key"] for r in old.requests + new.requests] == ["old-key"] * 2 + [
        "new-key"
    ]


def test_a_stream_does_not_fall_back_after_its_first_payload(pair):
    client = pair([["One", Cut()]], ["Two"])
    assert models(failure_of(client.stream("Hi").result)) == "a"
    assert client.complete("Hi").text == "Two"


def test_a_fallback_that_cannot_carry_the_request_is_skipped(pair, caplog):
    audio = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    reply = pair([Status(500), "Hi"], ["no"]).complete([{"role": "user", "content": [audio]}])
    assert models(reply) == "aa"
    assert "cannot carry" in caplog.text


def test_a_model_string_for_the_same_server_shares_its_address_and_key(serve):
    provider = serve(Status(500), "Hi")
    assert provider.client(api_key="k", fallbacks=["llama3:8b"]).complete("Hi").model == "llama3:8b"
    assert provider.requests[1].headers["authorization"] == "Bearer k"


def test_a_model_string_for_another_provider_gets_only_its_own_key(serve, monkeypatch):
    other = serve("Hi")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", other.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "theirs")
    client = serve(Status(500)).client(
        api_key="ours", headers={"X-Team": "ours"}, fallbacks=["anthropic:claude"]
    )
    assert client.complete("Hi").model == "claude"
    assert "ours" not in str(other.requests[0].headers)
    assert other.requests[0].headers["x-api-key"] == "theirs"
    client.close()


def test_a_fallback_keeps_its_own_deadlines_and_inherits_the_rest(serve):
    events, provider = [], serve(Status(500))
    others = [provider.client(start_timeout=9), provider.client()]
    client = provider.client(fallbacks=others, max_retries=0, on_event=events.append)
    failure_of(client.with_options(start_timeout=7).complete, "Hi")
    assert [event.timeout for event in events if event.type == "attempt_started"] == [7, 9, 7]


def test_a_fallback_without_a_key_is_refused_before_it_is_needed(serve):
    with pytest.raises(llmretry.ConfigError, match="GROQ_API_KEY"):
        serve("Hi").client(fallbacks=["groq:llama"])


def test_a_hint_that_ends_before_a_fallbacks_backoff_is_waited_instead(pair):
    client = pair([Status(503, retry_after=1), "Hi"], [Status(503)], backoff_initial=5)
    assert models(client.complete("Hi")) == "aba"


def test_a_filters_400_is_not_taken_for_a_refused_form(pair):
    filtered = Status(400, {"error": {"code": "content_filter", "message": "stream_options"}})
    assert models(failure_of(pair([filtered, "Hi"], ["Hi"]).complete, "Hi")) == "a"


@pytest.mark.parametrize(
    ("script", "options"),
    [(Finish("content_filter"), {}), (Finish("length"), {}), ("prose", {"output": Label})],
    ids=["filter", "token limit", "invalid output"],
)
def test_a_fallbacks_refusal_does_not_end_a_call_that_the_primary_answers(pair, script, options):
    reply = pair([Status(500), '{"name": "x"}'], [script]).complete("Hi", **options)
    assert models(reply) == "aba"


@pytest.mark.parametrize("field", ["previous_response_id", "conversation", "cachedContent"])
@pytest.mark.parametrize("given_to", ["call", "client"])
def test_a_fallback_that_cannot_see_a_stored_conversation_is_skipped(
    serve, caplog, field, given_to
):
    home, away, stored = serve(Status(429), Status(429), "Hi"), serve("no"), {field: "x"}
    client = home.client("responses", model="a", fallbacks=[away.client("responses"), "b"])
    if given_to == "client":
        reply = client.with_options(extra_body=stored).complete("Hi")
    else:
        reply = client.complete("Hi", extra_body=stored)
    assert (reply.text, away.requests) == ("Hi", [])
    assert {request.json[field] for request in home.requests} == {"x"}
    assert f"cannot see the {field}" in caplog.text


def test_a_fallback_that_cannot_see_an_uploaded_file_is_skipped(serve):
    away, part = serve("no"), {"type": "file", "file": {"file_id": "file-1"}}
    client = serve(Status(500), "Hi").client(fallbacks=[away.client()])
    assert client.complete([{"role": "user", "content": [part]}]).text == "Hi"
    assert client.complete('What does "file_id": "x" mean?').text == "Hi"
    assert away.requests == []


def test_a_fallback_with_a_cache_of_its_own_is_asked(serve):
    backup = serve("Hi").client("gemini", extra_body={"cachedContent": "theirs"})
    client = serve(Status(500)).client("gemini", extra_body={"cachedContent": "ours"})
    assert client.with_options(fallbacks=[backup]).complete("Hi").text == "Hi"


MCP = {"type": "mcp", "server_label": "crm", "server_url": "https://crm.example"}


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"tools": [MCP]},
        {"tools": [{"type": "a_tool_of_next_year"}]},
        {"extra_body": {"tools": [{"codeExecution": {}}]}},
        {"extra_body": {"mcp_servers": [MCP]}},
    ],
)
@pytest.mark.parametrize(
    ("fault", "order"),
    [
        *[(fault, "a") for fault in (Status(504), Status(500), Status(503), Cut())],
        *[(fault, "ab") for fault in (Status(429), Status(529), Status(503, retry_after=1))],
    ],
    ids=repr,
)
def test_tools_that_may_have_effects_are_resent_only_after_a_refusal(
    serve, streaming, options, fault, order
):
    events = []
    client = serve(fault, "Hi").client("responses", model="a", fallbacks=["b"], streaming=streaming)
    with suppress(llmretry.LLMError):
        client.with_options(on_event=events.append).complete("Hi", **options)
    assert models(events[-1]) == order


@pytest.mark.parametrize("kind", ["web_search", "file_search", "bash_20250124", "custom"])
def test_a_tool_that_changes_nothing_at_the_server_is_resent(serve, kind):
    client = serve(Status(504), "Hi").client("responses")
    assert client.complete("Hi", tools=[{"type": kind, "name": "x"}]).text == "Hi"


def test_a_replica_gets_the_calls_extra_body_and_is_named_in_the_attempts(serve):
    west = serve("Hi")
    replica = west.client(name="west")
    client = serve(Status(503)).client(name="east", replicas=[replica], fallbacks=["b"])
    reply = client.complete("Hi", extra_body={"service": "x"})
    assert [record.name for record in reply.attempts] == ["east", "west"]
    assert west.requests[0].json["service"] == "x"


def test_a_copy_for_another_model_takes_its_replicas_along_or_drops_them(serve):
    same, renamed = serve("Hi"), serve("no")
    replicas = [renamed.client(model="deployment-2"), same.client(model="a")]
    client = serve(Status(503)).client(model="a", replicas=replicas)
    assert models(client.with_options(model="c").complete("Hi")) == "cc"
    assert (len(same.requests), renamed.requests) == (1, [])
