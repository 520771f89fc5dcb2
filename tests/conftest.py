import gc
import os
import re
import signal
import ssl
import sys
import threading
from contextlib import ExitStack

import pytest
import trustme
from hypothesis import settings

from llmretry._attempt.monitor import monitor
from llmretry._base import clock
from llmretry.testing import ScriptedProvider

from .leaks import descriptors, our_threads
from .support import eventually

OUTSIDE = r"_proxy$|_api_key$|^(openai|anthropic|azure|google|gemini|aws|cloud_ml|otel|ssl_cert)_"
OUTSIDE += "|^llmretry_memory$"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if sys.platform == "win32" and item.get_closest_marker("posix"):
            item.add_marker(pytest.mark.skip(reason="needs POSIX"))


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    """Keep the developer's keys, addresses and proxies out of every test."""
    for name in list(os.environ):
        if re.search(OUTSIDE, name.lower()):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def serve():
    """Starts scripted providers, and stops them after the test."""
    with ExitStack() as stack:
        yield lambda *scripts, **options: stack.enter_context(ScriptedProvider(*scripts, **options))


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    """A certificate authority's file, and a server context for 127.0.0.1 that it signed."""
    ca, path = trustme.CA(), tmp_path_factory.mktemp("tls") / "ca.pem"
    ca.cert_pem.write_to_path(path)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("127.0.0.1").configure_cert(context)
    return path, context


@pytest.fixture
def tls(authority, monkeypatch):
    """A server context that clients trust."""
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(authority[0]))
    return authority[1]


@pytest.fixture
def eager_switching():
    """Switch threads as often as possible, to bring races out."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves the library's clock forward by some seconds, until the test ends."""
    real, skipped = clock.now, [0]
    monkeypatch.setattr(clock, "now", lambda: real() + skipped[0])

    def skip(seconds):
        skipped[0] += seconds
        monitor.get().notice(0)

    yield skip
    # The monitor holds times from the future, so the next test gets a new one.
    if watcher := monitor.take():
        eventually(lambda: not watcher._running.locked())


@pytest.fixture
def nothing_is_left_behind():
    """With the collector off, so that nothing may depend on it."""
    gc.collect()
    eventually(lambda: not our_threads())
    threads, opened = threading.active_count(), descriptors()
    gc.disable()
    try:
        yield
        eventually(lambda: threading.active_count() <= threads and descriptors() <= opened)
    finally:
        gc.enable()
