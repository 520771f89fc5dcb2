"""Both web examples under each server, with one worker of one slot, and TLS to the provider."""

import time

import pytest

from llmretry.testing import Hang, ScriptedProvider, Stall, Status

from .processes import provider_file
from .sites import SERVERS, events_of, running, text_of

#: How soon a worker and its upstream socket must be free after the browser has left.
FREED_WITHIN = 3


@pytest.fixture(scope="module")
def scripts():
    """For a prompt, the scripts of its next requests. Any other request gets its prompt back."""
    return {}


@pytest.fixture(scope="module")
def provider(scripts, authority):
    def script(request):
        return next(scripts.get(request.prompt, iter([])), request.prompt)

    with ScriptedProvider(script, tls=authority[1]) as provider:
        yield provider


@pytest.fixture(
    scope="module",
    params=[(framework, server) for framework in ("flask", "django") for server in SERVERS],
    ids="-".join,
)
def site(request, provider, authority, tmp_path_factory):
    environment = provider_file(
        tmp_path_factory.mktemp("site"),
        base_url=provider.url,
        idle_timeout=0.3,
        backoff_initial=0.001,
        max_retries=2,
    )
    trust = {"REQUESTS_CA_BUNDLE": str(authority[0])}
    with running(*request.param, environment | trust) as site:
        yield site


def test_retries_are_shown_and_then_the_answer(site, scripts):
    scripts["Flaky"] = iter([Status(503), "", ["Two ", "tokens"]])
    events = site.ask("Flaky")
    reasons = [event["reason"] for event in events if event["type"] == "retrying"]
    assert reasons == ["provider error", "empty answer"]
    assert text_of(events) == events[-1]["reply"]["text"] == "Two tokens"


def test_a_deadline_ends_a_stall(site, scripts):
    scripts["Stall"] = iter([["Two ", "tokens", Stall()]])
    events = site.ask("Stall")
    assert text_of(events) == "Two tokens"
    assert events[-1] == {"type": "error", "reason": "idle timeout", "transient": True}


def test_a_view_that_waits_picks_its_status(site, scripts):
    scripts["Down"], scripts["Refused"] = iter([Status(500)] * 3), iter([Status(401)])
    down = site.post("/answer", "Down")
    assert (down.status_code, down.json()) == (503, {"error": "provider error"})
    refused = site.post("/answer", "Refused")
    assert (refused.status_code, refused.json()) == (502, {"error": "not authorized"})
    assert text_of(site.ask("Fine", "/answer")) == "Fine"


def test_a_browser_that_leaves_frees_the_worker_and_the_upstream(site, scripts, provider):
    scripts["Leave"], earlier = iter([Hang()]), len(provider.requests)
    with site.post("/stream", "Leave") as response:
        events = events_of(response)
        assert next(events)["type"] == "attempt_started"
        upstream = provider.wait_for_requests(earlier + 1)
        assert not upstream.hung_up.is_set()
    left = time.monotonic()
    assert upstream.hung_up.wait(FREED_WITHIN)
    assert text_of(site.ask("Next")) == "Next"
    assert time.monotonic() - left < FREED_WITHIN
