"""The server is frozen, killed and restarted under a call."""

import llmretry
from tests.support import SHORT, failure_of

from .support import QUESTION, STORY, both_routes, outcomes

pytestmark = both_routes


def at_first_retry(action):
    """An `on_event` that runs `action` as the first backoff begins."""

    def on_event(event):
        if event.type == "retrying" and event.attempt == 1:
            action()

    return on_event


def read_through(stream, fault):
    """Run `fault` after the first token. Returns all the text that came, and the error."""
    pieces = [next(stream.text())]
    fault()
    error = failure_of(pieces.extend, stream.text())
    return "".join(pieces), error


def test_frozen_before_the_first_token_it_is_retried_and_times_out(connect, llama):
    llama.freeze()
    error = failure_of(connect(start_timeout=SHORT, max_retries=1).stream(QUESTION).result)
    assert (type(error), error.limit, error.partial) == (llmretry.StartTimeout, SHORT, None)
    assert outcomes(error) == ["start timeout"] * 2


def test_thawed_during_backoff_it_answers(connect, llama):
    llama.freeze()
    client = connect(start_timeout=1, on_event=at_first_retry(llama.thaw))
    reply = client.stream(QUESTION, temperature=0).result()
    assert "Paris" in reply.text
    assert (outcomes(reply)[0], outcomes(reply)[-1]) == ("start timeout", "ok")


def test_frozen_after_the_first_token_it_times_out_and_is_not_resent(connect, llama):
    stream = connect(idle_timeout=0.4).stream(STORY, temperature=0)
    text, error = read_through(stream, llama.freeze)
    assert (type(error), error.partial.text, error.attempt) == (llmretry.IdleTimeout, text, 1)


def test_killed_in_mid_answer_it_is_truncated_and_not_resent(connect, llama):
    text, error = read_through(connect().stream(STORY, temperature=0), llama.kill)
    assert (type(error), error.partial.text, error.attempt) == (llmretry.TruncatedStream, text, 1)


def test_restarted_during_backoff_it_answers(connect, llama, url):
    llama.kill()
    client = connect(max_retries=50, backoff_max=0.2, on_event=at_first_retry(llama.start))
    reply = client.stream(QUESTION, temperature=0).result()
    assert "Paris" in reply.text
    refused_or_502 = "connection failed" if url == llama.url else "provider error"
    assert (outcomes(reply)[0], outcomes(reply)[-1]) == (refused_or_502, "ok")


def test_a_caller_that_can_retract_gets_a_whole_answer_across_a_crash(connect, llama):
    client = connect(max_retries=50, backoff_max=0.2, on_event=at_first_retry(llama.start))
    stream = client.stream(STORY, temperature=0, max_tokens=30, restart=True)
    next(event for event in stream if event.type == "text_delta")
    llama.kill()
    next(event for event in stream if event.type == "restarted")
    text = "".join(event.text for event in stream if event.type == "text_delta")
    reply = stream.result()
    assert (reply.text, reply.usage.output_tokens) == (text, 30)
    assert outcomes(reply)[0] == "truncated answer"
