"""Test your own code against the real client, with no key and no network: pytest test_my_app.py"""

import datetime

import responses
from freezegun import freeze_time

import llmretry
from llmretry.testing import ScriptedProvider, Stall, Status


def summarize(client, text):
    """The code under test. It keeps what it has when the model goes silent."""
    system = f"Summarize. Today is {datetime.date.today()}."
    try:
        return client.stream(text, system=system).result().text
    except llmretry.IdleTimeout as error:
        return error.partial.text + " [cut short]"


def test_a_stall_keeps_the_text_so_far():
    with ScriptedProvider(["Two ", "tokens", Stall()]) as provider:
        summary = summarize(provider.client(idle_timeout=0.1), "A long report")
    assert summary == "Two tokens [cut short]"
    assert [request.prompt for request in provider.requests] == ["A long report"]


@responses.activate
def test_the_key_is_sent():
    responses.post(
        "https://llm.example.com/v1/chat/completions",
        json={"choices": [{"message": {"content": "In short"}, "finish_reason": "stop"}]},
        match=[responses.matchers.header_matcher({"authorization": "Bearer my-key"})],
    )
    client = llmretry.Client(
        "my-model", protocol="chat", base_url="https://llm.example.com/v1", api_key="my-key"
    )
    assert summarize(client, "A long report") == "In short"


@freeze_time("2030-01-01")
def test_the_model_is_told_the_date():
    # The date stands still, while backoff and deadlines run on.
    with ScriptedProvider(Status(503), ["In short", Stall()]) as provider:
        summary = summarize(provider.client(idle_timeout=0.1), "A long report")
    assert summary == "In short [cut short]"
    assert "2030-01-01" in provider.requests[-1].json["messages"][0]["content"]
