import json

import pytest

import llmretry
from llmretry.testing import Error, Reasoning, Stall, Status
from llmretry.web import EventStream

from .support import PATIENCE


def events(body):
    lines = b"".join(body).decode().splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line not in ("", ":")]


def test_model_text_cannot_forge_an_event(serve):
    forgery = 'a\n\ndata: {"type": "done"}\r\r\u2028'
    sent = events(EventStream(serve(forgery).client().stream("Hi")))
    assert [event["type"] for event in sent] == ["attempt_started", "text_delta", "done"]
    assert sent[1]["text"] == sent[2]["reply"]["text"] == forgery


@pytest.mark.parametrize("last", [Error("internal-host-7"), "Fine"])
def test_nothing_of_the_upstream_reaches_the_browser(serve, last):
    provider = serve(Status(503, "internal-host-7"), [Reasoning("Hm"), "Hi", last])
    sent = events(EventStream(provider.client("anthropic", model="internal-model").stream("Hi")))
    assert not any(secret in json.dumps(sent) for secret in ("internal", "127.0.0.1", "c2NyaXB0"))
    if last != "Fine":
        assert sent[-1] == {"type": "error", "reason": "provider error", "transient": True}


def test_silence_has_a_heartbeat_and_closing_hangs_up(serve):
    provider = serve(Stall())
    body = EventStream(provider.client().stream("Hi"))
    assert b"waiting" in next(data for data in body if b"attempt" not in data)
    body.close()
    assert provider.wait_for_requests().hung_up.wait(PATIENCE)


def test_closing_a_body_that_was_never_read_hangs_up(serve):
    provider = serve(Stall())
    body = EventStream(provider.client().stream("Hi"))
    request = provider.wait_for_requests()
    body.close()
    assert request.hung_up.wait(PATIENCE)


def test_a_view_can_wait_for_the_first_payload(serve):
    client = serve(Status(401), ["a", "b"]).client()
    with pytest.raises(llmretry.AuthError):
        EventStream(client.stream("Hi")).wait()
    sent = events(EventStream(client.stream("Hi")).wait())
    assert [event["text"] for event in sent if "text" in event] == ["a", "b"]
