"""Deadlines hold where threads are in trouble: in signal handlers, at exit and after a stop."""

import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest

import llmretry
from llmretry._attempt.monitor import monitor
from llmretry._http.socket_handle import SocketHandle
from llmretry.testing import Hang, Pause

from ..support import PATIENCE, SHORT, eventually, failure_of


def start(provider, code, **options):
    """Run `code` in a new process that has a `client` of `provider`."""
    options["base_url"] = provider.url
    opening = (
        "import llmretry, signal, threading, time, random\n"
        f"client = llmretry.Client('m', protocol='chat', **{options!r})\n"
    )
    command = [sys.executable, "-c", opening + textwrap.dedent(code)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_no_attempt_can_take_the_monitor_down(serve):
    class Broken:
        due = 0

        def expire(self, now):
            raise TypeError

    watcher = monitor.get()
    stream = serve(Hang()).client(start_timeout=SHORT, max_retries=0).stream("Hi")
    watcher.watch(Broken())
    eventually(lambda: next(iter(stream._call._race.flights)).ended)  # with no help from the caller
    assert type(failure_of(stream.result)) is llmretry.StartTimeout


def test_the_caller_backs_up_a_monitor_that_cannot_run(serve, monkeypatch):
    monkeypatch.setattr(type(monitor.get()), "watch", lambda *_: None)
    error = failure_of(serve(Hang()).client(total_timeout=SHORT).complete, "Hi")
    assert type(error) is llmretry.TotalTimeout


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_a_call_from_a_finalizer_at_exit_is_refused_at_once(serve, warm):
    code = f"""
        class Last:
            def __del__(self, client=client):
                try:
                    client.complete("Hi")
                except Exception as error:
                    print(type(error).__name__)
        last = Last()
        if {warm}:
            client.complete("Hi")
    """
    assert start(serve("Hi"), code).communicate(timeout=60) == ("ConfigError\n", "")


@pytest.mark.posix
def test_handlers_that_raise_leave_no_thread_behind(serve):
    code = """
        def handle(*_):
            raise TimeoutError
        client.complete("Hi")
        hasty = client.with_options(total_timeout=0.2)
        signal.signal(signal.SIGALRM, handle)
        for _ in range(600):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.00001, 0.0006))
                hasty.complete("stall")
            except Exception:
                pass
        print(client.complete("Hi").text)
        for thread in threading.enumerate():
            if thread is not threading.main_thread():
                thread.join(20)
        print(threading.active_count())
    """
    provider = serve(lambda request: Hang() if request.prompt == "stall" else "Hi")
    # An exception that is raised inside a finalizer is lost, and that call waits out its deadline.
    process = start(provider, code)
    assert process.communicate(timeout=100)[0] == "Hi\n1\n"


def test_a_handler_that_raises_while_a_loser_is_stopped_leaves_no_socket_open(serve, monkeypatch):
    shut = SocketHandle.shut

    def interrupted(handle):
        monkeypatch.setattr(SocketHandle, "shut", shut)
        raise TimeoutError

    provider = serve(Hang(), "Hi")
    client = provider.client(hedge=SHORT)
    monkeypatch.setattr(SocketHandle, "shut", interrupted)
    with pytest.raises(TimeoutError):
        client.complete("Hi")
    assert provider.requests[0].hung_up.wait(PATIENCE)


@pytest.mark.posix
@pytest.mark.parametrize("limit", ["start_timeout", "hedge"])
def test_answers_that_came_while_the_process_was_stopped_are_not_bought_again(serve, limit):
    stopped = threading.Event()
    provider = serve([Pause(stopped), "Hi"])
    code = "print({len(reply.attempts) for reply in client.map(['Hi'] * 32, 32)})"
    process = start(provider, code, **{limit: 2})
    provider.wait_for_requests(32, timeout=60)
    process.send_signal(signal.SIGSTOP)
    stopped.set()
    time.sleep(2.5)  # the stop has to outlast the limit
    process.send_signal(signal.SIGCONT)
    assert process.communicate(timeout=60)[0] == "{1}\n"
