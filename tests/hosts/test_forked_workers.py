"""Workers that were forked after a call share nothing with it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from .processes import provider_file
from .sites import running, text_of


@pytest.mark.parametrize(
    ("framework", "server"),
    [("flask", "sync-preload"), ("django", "gevent-preload"), ("flask", "uwsgi")],
)
def test_nobody_gets_the_answer_of_another(framework, server, serve, tmp_path):
    # With no TLS to notice a shared connection, and no retry to make up for one.
    provider = serve(lambda request: ["For ", request.prompt])
    environment = provider_file(tmp_path, base_url=provider.url, max_retries=0)
    users = [f"user {number}" for number in range(2000)]
    with (
        running(framework, server, environment, workers=4, slots=16) as site,
        ThreadPoolExecutor(32) as browsers,
    ):
        answers = [text_of(events) for events in browsers.map(site.ask, users)]
    assert answers == [f"For {user}" for user in users]
    warm_up, *calls = provider.requests
    assert len(calls) == len(users)
    assert warm_up.connection not in {call.connection for call in calls}


def test_uwsgi_is_left_no_thread_to_fork_with(serve, tmp_path, capfd):
    """It forks behind Python's back, so a thread that wants the GIL just then hangs the worker."""
    environment = provider_file(tmp_path, base_url=serve("Hello").url)
    with running("flask", "uwsgi", environment) as site:
        assert "Threads after the warm-up: 1." in "".join(capfd.readouterr())
        assert text_of(site.ask("Hi")) == "Hello"
