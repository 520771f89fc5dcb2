"""Each vendor's form, against recordings and against what its documents warn of."""

import io
import json

import pytest

from llmretry import BadRequest, ConfigError, ContextOverflow, ProtocolError, RateLimited
from llmretry._jobs.batches.rows import read_reply
from llmretry._jobs.batches.vendors import batch_api
from llmretry._jobs.batches.vendors.base import Answered, FileBody
from llmretry._protocols.requests.request import Request
from llmretry._providers.endpoint import resolve

from ...corpus import CORPUS

RECORDINGS = sorted((CORPUS / "more" / "batches").glob("*.json"))
ROWS = FileBody(io.BytesIO(b"{}"), 2)


def api_of(model, *answers, base_url=None, protocol=None):
    """An API whose server gives `answers` in turn, and the list of what it is sent."""
    sent, rest = [], iter(answers)

    def send(exchange):
        sent.append(exchange)
        return Answered(next(rest), {"x-goog-upload-url": "https://elsewhere.test/up?upload_id=1"})

    return batch_api(resolve(model, protocol, base_url, "not-a-key"), send), sent


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_a_recording_is_replayed(path):
    recording = json.loads(path.read_bytes())
    protocol, exchanges = recording["protocol"], recording["exchanges"]
    model = exchanges[0]["request_path"].rpartition("/")[2].partition(":")[0]
    base = "http://127.0.0.1:1" + ("/v1" if recording["gateway"] == "openai" else "")
    endpoint, states, lines = resolve(model, protocol, base), [], []

    def send(exchange):
        assert (exchange.method, exchange.path) == (recorded["method"], recorded["request_path"])
        if exchange.into:
            exchange.into.write(recorded["body"].encode())
        return Answered({} if exchange.into else json.loads(recorded["body"]), {})

    api, file_id = batch_api(endpoint, send), None
    for recorded in (each for each in exchanges if each["status"] == 200):
        method, target = recorded["method"], recorded["request_path"]
        if target.endswith("/files"):
            file_id, is_ready, _ = api.upload("job", ROWS)
            assert is_ready
        elif target.endswith("/cancel"):
            api.cancel(states[-1].id)
        elif method == "POST":
            states.append(api.create("job", file_id, ROWS))
            assert (states[-1].has_ended, states[-1].input_file) == (False, file_id)
        elif method == "DELETE":
            api.delete(target.rpartition("/")[2])
        elif "limit=" in target:
            newer, ours, *_ = api.listed()
            assert ours == states[-1] and 0 < newer.created - ours.created < 0.04
        elif target.endswith(("/content", "/results")):
            # One recording fetches its results without a poll.
            api.download((states[-1].results or [states[-1].id])[0], file := io.BytesIO())
            lines += map(json.loads, file.getvalue().splitlines())
        else:
            states.append(api.poll(states[-1].id))
            inline = json.loads(recorded["body"]).get("response", {}).get("inlinedResponses", {})
            # We never ask for results inline, but each is a line of a file, but for its key.
            for row in inline.get("inlinedResponses", []):
                lines.append({"key": row["metadata"]["custom_id"], "response": row["response"]})
            assert states[-1].has_ended == bool(states[-1].results)
    rows = [api.row(line) for line in lines]
    texts = {row.id: read_reply(endpoint, Request("?", {}), row).text for row in rows}
    assert texts == (recording["expect"]["rows"] or {})


@pytest.mark.parametrize(
    ("model", "base_url", "upload", "endpoint"),
    [
        ("openai:m", None, "/v1/files", "/v1/responses"),
        ("groq:m", None, "/openai/v1/files", "/v1/chat/completions"),
        ("azure:m", "https://r.openai.azure.com", "/openai/v1/files", "/chat/completions"),
        (
            "azure:m",
            "https://r.openai.azure.com/openai/deployments/m?api-version=1",
            "/openai/files",
            "/chat/completions",
        ),
    ],
)
def test_the_addresses_of_openais_form(model, base_url, upload, endpoint):
    api, sent = api_of(model, {"id": "f"}, {"id": "b", "status": "validating"}, base_url=base_url)
    api.create("job", api.upload("job", ROWS).id, ROWS)
    assert (sent[0].path, sent[1].body["endpoint"]) == (upload, endpoint)
    assert [exchange.buys for exchange in sent] == [False, True]


@pytest.mark.parametrize("model", ["mistral:m", "together:m", "xai:m", "ollama:m", "deepseek:m"])
def test_another_provider_is_refused(model):
    with pytest.raises(ConfigError, match="no Batch API"):
        api_of(model)


def test_a_vendors_host_is_refused_on_another_vendors_protocol():
    url = "https://generativelanguage.googleapis.com/v1beta/openai"
    with pytest.raises(ConfigError, match="no Batch API"):
        api_of("m", protocol="chat", base_url=url)


@pytest.mark.parametrize(
    ("fields", "has_ended", "results"),
    [
        ({"status": "Validating", "request_counts": {"total": None}}, False, ()),
        ({"status": "completed", "output_file_id": ""}, False, ()),
        ({"status": "expired", "request_counts": {"completed": 1}, "error_file_id": "e"}, False, 0),
        ({"status": "Completed", "output_file_id": "o", "error_file_id": "e"}, True, ("o", "e")),
        ({"status": "completed", "output_file_id": "", "error_file_id": "e"}, True, ("e",)),
        ({"status": "cancelled"}, True, ()),
        ({"status": "something new"}, False, ()),
    ],
)
def test_an_openai_batch_has_ended_once_its_files_are_named(fields, has_ended, results):
    state = api_of("openai:m", {"id": "b", **fields})[0].poll("b")
    assert state.has_ended == has_ended
    assert not has_ended or state.results == results


def test_a_failed_batch_blames_a_line_or_itself():
    errors = [{"code": "duplicate_custom_id", "line": 2}, {"code": "server_error", "line": None}]
    api, _ = api_of("openai:m", {"id": "b", "status": "failed", "errors": {"data": errors}})
    assert [(row, error.transient) for row, error in api.poll("b").errors] == [
        (1, False),
        (None, True),
    ]


def anthropic_error(kind, message="No"):
    error = {"type": "error", "error": {"type": kind, "message": message}}
    return {"custom_id": "a", "result": {"type": "errored", "error": error}}


@pytest.mark.parametrize(
    ("model", "line", "kind"),
    [
        ("anthropic:m", anthropic_error("invalid_request_error"), BadRequest),
        ("anthropic:m", anthropic_error("rate_limit_error"), RateLimited),
        ("anthropic:m", anthropic_error("invalid_request", "prompt is too long"), ContextOverflow),
        ("anthropic:m", {"custom_id": "a", "result": {"type": "expired"}}, type(None)),
        ("openai:m", {"custom_id": "a", "error": {"code": "batch_expired"}}, type(None)),
        ("openai:m", {"custom_id": "a", "error": {"code": "invalid_url"}}, BadRequest),
        (
            "openai:m",
            {"custom_id": "a", "response": {"status_code": 429, "body": {"error": {}}}},
            RateLimited,
        ),
        ("gemini:m", {"key": "a", "error": {"code": 3, "message": "No"}}, BadRequest),
        ("gemini:m", {"key": "a", "error": {"code": 8, "message": "No"}}, RateLimited),
        ("gemini:m", {"key": "a", "error": {"code": 1, "message": "Cancelled"}}, type(None)),
    ],
)
def test_a_rows_error_is_the_one_that_a_live_call_would_raise(model, line, kind):
    assert type(api_of(model)[0].row(line).outcome) is kind


@pytest.mark.parametrize("model", ["openai:m", "anthropic:m", "gemini:m"])
def test_what_is_no_list_is_not_taken_for_an_empty_one(model):
    with pytest.raises(ProtocolError):
        list(api_of(model, {"message": "Welcome"})[0].listed())


def test_groqs_list_is_read_to_its_end():
    first = {"data": [{"id": "a", "status": "failed"}], "paging": {"next_cursor": "next"}}
    api, sent = api_of("groq:m", first, {"data": [{"id": "b", "status": "failed"}]})
    assert [state.id for state in api.listed()] == ["a", "b"]
    assert sent[1].path.endswith("&cursor=next")


def test_a_list_that_never_ends_is_refused():
    page = {"data": [{"id": "b", "status": "failed"}], "has_more": True}
    with pytest.raises(ProtocolError):
        list(api_of("openai:m", page, page, page)[0].listed())


def test_an_address_or_an_id_from_the_server_cannot_lead_elsewhere():
    api, sent = api_of("gemini:m", {}, {"file": {"name": "files/f"}}, {})
    api.upload("job", ROWS)
    api.delete("files/../../x?y")
    assert [exchange.path for exchange in sent[1:]] == [
        "/up?upload_id=1",
        "/v1beta/files/..%2F..%2Fx%3Fy",
    ]
