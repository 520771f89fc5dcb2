"""The OpenAI SDK, and instructor and LangChain above it, with llmretry underneath."""

import pydantic
import pytest

from tests.relay.sdks import openai, underneath

from .servers import KEY
from .support import QUESTION

MESSAGES = [{"role": "user", "content": QUESTION}]


@pytest.fixture
def endings():
    """For each call, how each of its attempts ended."""
    return []


@pytest.fixture
def http(llama, endings):
    """A client of a server that is frozen until the first retry."""

    def on_event(event):
        if event.type == "retrying" and event.attempt == 1:
            llama.thaw()
        elif event.type == "call_ended":
            endings.append([attempt.outcome for attempt in event.attempts])

    llama.freeze()
    with underneath(max_retries=5, start_timeout=2, request_timeout=8, on_event=on_event) as http:
        yield http


def test_log_probabilities_come_through(llama, http, endings):
    client = openai.OpenAI(base_url=f"{llama.url}/v1", api_key=KEY, http_client=http)
    chunks = client.chat.completions.create(
        model="smol", messages=MESSAGES, temperature=0, logprobs=True, top_logprobs=2, stream=True
    )
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.delta.content]
    tokens = [token for choice in choices for token in choice.logprobs.content]
    assert "Paris" in "".join(token.token for token in tokens)
    assert all(token.logprob <= 0 and len(token.top_logprobs) == 2 for token in tokens)
    assert [(call[0], call[-1]) for call in endings] == [("start timeout", "ok")]


def test_instructor_recovers_from_a_stall(llama, http, endings):
    instructor = pytest.importorskip("instructor")

    class Capital(pydantic.BaseModel):
        city: pydantic.constr(max_length=12)

    sdk = openai.OpenAI(base_url=f"{llama.url}/v1", api_key=KEY, http_client=http)
    client = instructor.from_openai(sdk, mode=instructor.Mode.JSON_SCHEMA)
    capital = client.chat.completions.create(
        model="smol", messages=MESSAGES, response_model=Capital, temperature=0
    )
    assert "Paris" in capital.city
    assert [(call[0], call[-1]) for call in endings] == [("request timeout", "ok")]


def test_langchain_recovers_from_a_stall(llama, http, endings, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    langchain = pytest.importorskip("langchain_openai")
    model = langchain.ChatOpenAI(
        model="smol", base_url=f"{llama.url}/v1", api_key=KEY, temperature=0, http_client=http
    )
    assert "Paris" in "".join(chunk.content for chunk in model.stream(QUESTION))
    assert [(call[0], call[-1]) for call in endings] == [("start timeout", "ok")]
