"""The example page in headless Chromium, served by Django under uvicorn."""

import re
import shutil
import threading

import pytest

from llmretry.testing import Call, Error, Pause, Reasoning, ScriptedProvider, Stall, Status
from llmretry.web import EventStream
from tests.support import PATIENCE, eventually

from .processes import provider_file
from .sites import running, text_of

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=PATIENCE * 1000)
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")

MARKUP = "<img src=x onerror=\"document.title='run'\"> &amp;"
THOUGHT_ENOUGH = threading.Event()
SCRIPTS = {
    "Think": [*[Reasoning("a secret"), Pause(0.05)] * 25, Pause(THOUGHT_ENOUGH), "So"],
    "Stall": ["So far", Stall()],
    "Break": ["Half", Error()],
    "Down": Status(503),
    "Refuse": Status(401),
    "Long": ["a", Pause(1)] * 35,
}


@pytest.fixture(scope="module")
def provider():
    with ScriptedProvider(lambda request: SCRIPTS.get(request.prompt, request.prompt)) as provider:
        yield provider


@pytest.fixture(scope="module")
def environment(provider, tmp_path_factory):
    def script(request):
        return "From the fallback" if request.prompt == "Down" else Status(401)

    with ScriptedProvider(script) as fallback:
        yield provider_file(tmp_path_factory.mktemp("site"), base_url=provider.url) | {
            "FALLBACK_MODEL": "anthropic:claude-sonnet-5-5",
            "ANTHROPIC_BASE_URL": fallback.url,
            "ANTHROPIC_API_KEY": "key",
        }


@pytest.fixture(scope="module")
def site(environment):
    with running("django", "uvicorn", environment) as site:
        yield site


@pytest.fixture
def page(site):
    # Playwright keeps an event loop running in this thread, so it must not outlive the test.
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu", "--disable-quic"]
        )
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(site.url)
        yield page
        assert errors == []


def send(page, prompt, state=None):
    page.get_by_label("Message").fill(prompt)
    page.get_by_role("button", name="Send").click()
    if state:
        expect(page.get_by_role("status")).to_have_text(state)


def assert_shown(page, *texts):
    expect(page.locator("#turns p")).to_have_text(texts)


def test_a_conversation(page, provider):
    send(page, MARKUP, "Done.")
    send(page, "Think", re.compile("thinking [1-9]"))
    THOUGHT_ENOUGH.set()
    expect(page.get_by_role("status")).to_have_text("Done.")
    assert "a secret" not in page.content()
    assert len(provider.requests[-1].json["messages"]) == 3

    send(page, "Stall")
    expect(page.locator(".answer").last).to_have_text("So far")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    assert provider.requests[-1].hung_up.wait(PATIENCE)

    eventually(lambda: "So far" in page.request.get(page.url + "history").text())
    page.reload()
    assert_shown(page, MARKUP, MARKUP, "Think", "So", "Stall", "So far")
    assert page.title() == "Chat"
    page.get_by_role("button", name="Clear").click()
    assert_shown(page)


def test_failures(page):
    send(page, "Break", "Failed: provider error.")
    send(page, "Down", "Done.")
    send(page, "Refuse", "Failed: not authorized.")
    assert_shown(page, "Break", "Half", "Down", "From the fallback")
    expect(page.get_by_label("Message")).to_have_value("Refuse")


def test_a_restart_takes_back_the_text_of_its_own_call(page, serve):
    looking = ["Looking. ", Call("f")]
    client = serve(["Loo", Error()], looking, ["It is", Error()], "It is sunny.").client()

    def turns():
        for _ in range(2):
            yield from client.stream("Hi", restart=True)

    body = b"".join(EventStream(turns()))
    page.route("**/stream", lambda route: route.fulfill(body=body))
    send(page, "Weather", "Done.")
    assert_shown(page, "Weather", "Looking. It is sunny.")


@pytest.mark.soak
def test_a_healthy_answer_may_outlast_gunicorns_timeout(environment):
    with running("flask", "gthread", environment, slots=2) as site:
        assert text_of(site.ask("Long")) == "a" * 35
