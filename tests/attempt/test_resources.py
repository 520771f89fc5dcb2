"""Threads, descriptors, connections and forks."""

import gc
import os
import pickle
import queue
import random
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import llmretry
from llmretry._attempt import deadlines
from llmretry._http.connections import pool as _pool
from llmretry._http.socket_handle import SocketHandle
from llmretry.testing import Cut, Error, Pause, Reset, ScriptedProvider, Stall, Status

from ..forking import forks, in_child
from ..leaks import our_threads
from ..support import PATIENCE, PROTOCOLS, SHORT, both_modes, eventually, every_protocol, failure_of


def test_importing_starts_no_thread_and_loads_nothing_heavy():
    code = (
        "import sys, threading, llmretry, llmretry.cli\n"
        "assert threading.active_count() == 1\n"
        "assert not {'yaml', 'tqdm', 'filelock', 'pydantic', 'asyncio'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@every_protocol
def test_a_call_loads_only_what_it_uses(serve, protocol):
    code = (
        "import sys, llmretry\n"
        f"client = llmretry.Client('m', protocol={protocol!r}, base_url={serve('Hi').url!r})\n"
        "client.complete('Hi'), list(client.stream('Hi')), client.status()\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    unused = {"redis", "sqlite3", "filelock", "pandas", "genai_prices", "pydantic", "yaml"}
    ours = ["_jobs", "_map.pool", "_providers.clouds", "_protocols.schemas"]
    ours += (f"_protocols.{other}" for other in PROTOCOLS if other != protocol)
    assert unused.union(f"llmretry.{name}" for name in ours).intersection(loaded) == set()


def test_a_job_on_a_file_loads_neither_pandas_nor_redis(serve, tmp_path):
    (tmp_path / "in.csv").write_text("prompt\nHi\n")
    code = (
        "import os, sys, llmretry\n"
        f"os.chdir({str(tmp_path)!r})\n"
        f"client = llmretry.Client('vllm:m', base_url={serve('Hi').url!r}, memory='memory')\n"
        "assert llmretry.run_batch(client, 'in.csv', 'out.jsonl').answered == 1\n"
        "assert {'sqlite3', 'filelock'} <= {*sys.modules}\n"
        "assert not {'redis', 'pandas', 'genai_prices'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_open_stream_does_not_keep_the_process_alive(serve):
    provider = serve(["Hi", Stall()])
    code = (
        f"import llmretry\nclient = llmretry.Client('vllm:m', base_url={provider.url!r})"
        "\nstream = client.stream('Hi'); print(next(stream.text()))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "Hi\n", "")


@pytest.mark.soak
@pytest.mark.usefixtures("nothing_is_left_behind", "eager_switching")
def test_two_thousand_mixed_calls_leave_nothing_behind(caplog):
    caplog.set_level("ERROR")
    faults = [Status(500), Reset(), Stall(), Error(), [], ["x", Cut()], ["x", Stall()]]

    def script(request):
        rng = random.Random(f"{request.prompt} {len(provider.requests)}")
        return rng.choice(faults) if rng.random() < 0.3 else ["to ", request.prompt]

    def call(number):
        client, token = clients[number % 4], llmretry.CancelToken()
        try:
            if number % 3:
                assert client.complete(str(number)).text == f"to {number}"
                return 1
            stream = client.stream(str(number), cancel=token)
            next(stream.text())
            if number % 2:
                token.cancel()
                stream.result()
        except llmretry.LLMError as error:
            assert error.transient or token.cancelled
        return 0

    with ScriptedProvider(script) as provider, ThreadPoolExecutor(32) as pool:
        clients = [provider.client(p, start_timeout=0.3, idle_timeout=0.3) for p in PROTOCOLS]
        assert sum(pool.map(call, range(2000))) > 1200


@pytest.mark.usefixtures("nothing_is_left_behind")
@pytest.mark.parametrize("read", [False, True], ids=["unread", "read"])
def test_a_dropped_stream_hangs_up(read):
    with ScriptedProvider(["Hi", Stall()]) as provider:
        stream = provider.client().stream("Hi")
        request = provider.wait_for_requests()
        if read:
            next(stream.text())
        del stream
        assert request.hung_up.wait(PATIENCE)


def test_a_dropped_client_closes_its_connections(serve):
    provider = serve("Hi")
    llmretry.Client("m", protocol="chat", base_url=provider.url).complete("Hi")
    eventually(lambda: gc.collect() >= 0 and not provider._served)


@every_protocol
@both_modes
@pytest.mark.parametrize("secure", [False, True], ids=["http", "https"])
def test_calls_in_a_row_reuse_one_connection(serve, tls, protocol, streaming, secure):
    provider = serve("Hi", Status(500), [], "Hi", tls=tls if secure else None)
    client = provider.client(protocol, streaming=streaming)
    for _ in range(5):
        client.complete("Hi")
        client.with_options(idle_timeout=9).stream("Hi").result()
    assert {request.connection for request in provider.requests} == {0}


def test_a_connection_that_sat_idle_is_not_trusted(serve, monkeypatch):
    monkeypatch.setattr(_pool, "_LONGEST_IDLE", 0)
    provider = serve("Hi")
    client = provider.client()
    assert [len(client.complete("Hi").attempts) for _ in range(2)] == [1, 1]
    assert [request.connection for request in provider.requests] == [0, 1]


def test_more_refusals_than_the_pool_has_connections(serve):
    provider = serve(*[Status(429)] * 300, "Hi")
    client = provider.client(max_retries=0, backoff_initial=1)
    for _ in range(300):
        assert type(failure_of(client.complete, "Hi")) is llmretry.RateLimited
    assert client.complete("Hi").text == "Hi"


def test_one_monitor_serves_all_calls(serve):
    provider = serve(Stall())
    streams = [provider.client().stream("Hi") for _ in range(20)]
    provider.wait_for_requests(len(streams))
    eventually(lambda: our_threads().count("llmretry-monitor") == 1)


def test_closing_a_client_lets_calls_under_way_finish(serve):
    go_on = threading.Event()
    provider = serve(["a", Pause(go_on), "b"])
    client = provider.client()
    stream = client.stream("Hi")
    provider.wait_for_requests()
    client.close()
    go_on.set()
    assert stream.result().text == "ab"
    eventually(lambda: not provider._served)
    assert client.complete("Hi").text == "ab"


def test_a_late_shutdown_never_reaches_a_pooled_connection(serve, monkeypatch):
    handles, attach = [], SocketHandle.attach
    monkeypatch.setattr(
        SocketHandle, "attach", lambda handle, sock: (handles.append(handle), attach(handle, sock))
    )
    go_on = threading.Event()
    provider = serve("first", [Pause(go_on), "second"])
    client = provider.client(max_retries=0)
    client.complete("Hi")
    stream = client.stream("Hi")
    assert provider.wait_for_requests(2).connection == 0
    handles[0].shut()
    go_on.set()
    assert stream.result().text == "second"


@forks
def test_forked_children_get_their_own_answers_and_deadlines(serve):
    provider = serve(lambda request: Stall() if request.prompt == "stall" else request.prompt)
    client = provider.client(max_retries=0)
    client.complete("warm")

    def work():
        prompts = [f"{os.getpid()} {number}" for number in range(50)]
        error = failure_of(client.with_options(start_timeout=SHORT).complete, "stall")
        answers = [client.complete(prompt).text for prompt in prompts]
        return answers == prompts and type(error) is llmretry.StartTimeout

    assert all([wait() for wait in [in_child(work) for _ in range(4)]])  # noqa: C419
    client.complete("after")
    assert [r.prompt for r in provider.requests if r.connection == 0] == ["warm", "after"]


@forks
def test_a_child_can_neither_break_nor_hang_on_its_parents_stream(serve):
    go_on = threading.Event()
    provider = serve([Pause(go_on), "Hi"])
    streams = [provider.client(max_retries=0).stream("Hi") for _ in range(3)]
    provider.wait_for_requests(3)

    def work():
        streams[0].close()
        streams[1].cancel()
        causes = [type(failure_of(stream.result)) for stream in streams]
        return causes == [llmretry.Cancelled, llmretry.Cancelled, llmretry.ConfigError]

    assert in_child(work)()
    go_on.set()
    assert [stream.result().text for stream in streams] == ["Hi"] * 3


@forks
def test_a_child_can_exit_whatever_a_worker_was_doing_with_the_pool(serve, monkeypatch):
    """The fork comes at each line that the worker runs in the pool's queue."""
    monkeypatch.setattr(deadlines, "DRAINING_TIME", 60)  # so that the call waits for its worker
    client = serve("Hi").client()
    paused, results = queue.SimpleQueue(), []

    def pause(frame, event, arg):
        is_worker = threading.current_thread().name == "llmretry-worker"
        if is_worker and hasattr(frame.f_locals.get("self"), "qsize"):
            paused.put(go_on := threading.Event())
            go_on.wait(PATIENCE)
        return pause

    def exit_normally():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE)
        weakref.finalize._exitfunc()  # which closes each pool's connections
        return True

    eventually(lambda: not our_threads())
    threading.settrace(pause)
    try:
        with ThreadPoolExecutor(1) as caller:
            call = caller.submit(client.complete, "Hi")
            call.add_done_callback(lambda call: paused.put(None))
            while go_on := paused.get():
                results.append(all(results) and in_child(exit_normally)())
                go_on.set()
    finally:
        threading.settrace(None)
    assert call.result().text == "Hi"
    assert results and all(results)


def test_a_host_without_threads_gets_a_clear_error(serve, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    client = serve("Hi").client()
    eventually(lambda: not our_threads())
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(llmretry.ConfigError, match="needs threads"):
            client.complete("Hi")
        with pytest.raises(llmretry.ConfigError, match="needs threads"):
            list(client.map(["Hi"]))
    assert client.complete("Hi").text == "Hi"


def test_a_client_pickles_and_an_environment_key_travels_by_name(serve, monkeypatch):
    provider = serve("Hi")
    monkeypatch.setenv("GROQ_API_KEY", "the-first-key")
    with llmretry.Client("groq:m", base_url=provider.url, fallbacks=["groq:n"], max_retries=2) as a:
        a.complete("Hi")
        pickled = pickle.dumps(a)
    assert b"the-first-key" not in pickled
    monkeypatch.setenv("GROQ_API_KEY", "the-second-key")
    with pickle.loads(pickled) as copy:
        assert (copy.complete("Hi").text, copy.policy.max_retries) == ("Hi", 2)
    assert provider.requests[1].headers["authorization"] == "Bearer the-second-key"
    monkeypatch.delenv("GROQ_API_KEY")
    with pytest.raises(llmretry.ConfigError, match="GROQ_API_KEY"):
        pickle.loads(pickled).complete("Hi")
