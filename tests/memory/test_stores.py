"""Real calls on a shared memory, and on one that has gone wrong."""

import logging
import os
import pickle
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import llmretry
from llmretry._memory import memory, records
from llmretry._memory.status import status_of_all
from llmretry._memory.stores.store import PATIENCE as STORES_PATIENCE
from llmretry._memory.stores.store import PREFIX
from llmretry.testing import Hang, Status

from ..forking import forks, in_child
from ..hosts.processes import run_python
from ..support import PATIENCE, eventually, raw_server, wait_for_hang_up


@pytest.fixture(autouse=True)
def _new_minds(monkeypatch):
    monkeypatch.setattr(records, "_INTERVAL", 0.02)
    memory._shared_at.cache_clear()


@pytest.fixture
def patient(monkeypatch):
    """For tests in which the store is well, however busy the machine is."""
    monkeypatch.setattr(memory.store_at, "__defaults__", (PATIENCE,))


def as_a_new_process(provider, place, **options):
    memory._shared_at.cache_clear()
    return provider.client(memory=place, **options)


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


def records_of(client):
    return client._models[0].known.records


def contents(place, request):
    if "://" in place:
        client = request.getfixturevalue("redis_server").client
        return {key: client.get(key) for key in client.scan_iter()}
    return {path: path.read_bytes() for path in Path(place).rglob("*") if path.is_file()}


def test_a_new_process_does_not_wait_for_a_hang_that_another_has_found(serve, place, patient):
    provider = serve(lambda request: Hang() if request.json["model"] == "a" else "From b")
    options = {"model": "a", "fallbacks": ["b"], "start_timeout": 0.5}
    assert as_a_new_process(provider, place, **options).complete("Hi").text == "From b"
    with as_a_new_process(provider, place, **options).with_options(start_timeout=60) as client:
        assert [row["health"] for row in client.status()] == ["down", "up"]
        began = time.monotonic()
        assert (client.complete("Hi").text, time.monotonic() - began < PATIENCE) == ("From b", True)


def test_stated_limits_are_shared_by_key(serve, place, patient):
    headers = {"x-ratelimit-limit-tokens": "600", "x-ratelimit-remaining-tokens": "0"}
    provider = serve(Status(400, headers=headers))
    with pytest.raises(llmretry.BadRequest):
        as_a_new_process(provider, place, api_key="one").complete("Hi")
    [same], [other] = (
        as_a_new_process(provider, place, api_key=k).status() for k in ("one", "two")
    )
    assert (same["limits"]["tokens"]["size"], other["limits"]) == (600, {})


def test_status_lists_each_replica_at_one_address(serve, place, patient):
    provider = serve(lambda request: Status(503) if "one" in str(request.headers) else "Hi")
    west = provider.client(api_key="two", name="west")
    provider.client(memory=place, api_key="one", name="east", replicas=[west]).complete("Hi")
    assert [row["name"] for row in status_of_all(memory.memory_at(place))] == ["east", "west"]


def test_no_key_or_prompt_reaches_the_store_or_the_logs(serve, place, patient, request, caplog):
    caplog.set_level(logging.DEBUG, "llmretry")
    provider = serve(*[Status(500, "sk-secret said: secret prompt")] * 3, "secret answer")
    client = provider.client(
        memory=place,
        api_key="sk-secret",
        base_url=provider.url + "?key=secret",
        headers={"X-Token": "secret"},
        tokens_per_minute=1000,
    )
    client.complete("secret prompt")
    stored = contents(place, request)
    assert len(stored) >= 3 and "secret" not in str(stored) + str(client.status())
    assert "hunter2" not in caplog.text + str(stored) + repr(client)


@pytest.mark.posix
def test_the_directory_is_private_even_inside_an_open_one(serve, tmp_path, patient):
    (tmp_path / PREFIX).mkdir()
    (tmp_path / PREFIX).chmod(0o777)
    for place in tmp_path, tmp_path / "new":
        serve("Hi").client(memory=place).complete("Hi")
    folders = tmp_path / PREFIX, tmp_path / "new", tmp_path / "new" / PREFIX
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in folders] == [0o700] * 3


@pytest.mark.posix
def test_a_link_in_place_of_our_folder_is_not_followed(serve, tmp_path, caplog):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / PREFIX).symlink_to(tmp_path / "elsewhere")
    serve("Hi").client(memory=tmp_path).complete("Hi")
    assert (os.listdir(tmp_path / "elsewhere"), len(warnings_in(caplog))) == ([], 1)


def test_without_a_memory_no_file_is_written_and_no_store_is_imported(serve):
    code = f"""
import os, sys, llmretry
client = llmretry.Client("m", protocol="chat", base_url="{serve("Hi").url}", requests_per_minute=9)
def note(event, arguments):
    if event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        print(arguments)
sys.addaudithook(note)
client.complete("Hi"), client.status()
print(sys.modules.keys() & {{"redis", "filelock", "sqlite3"}})
"""
    assert run_python("-B", "-c", code) == "set()\n"


def test_the_environment_names_the_memory_unless_the_client_declines(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMRETRY_MEMORY", str(tmp_path))
    provider = serve("Hi")
    provider.client(memory=False).complete("Hi")
    assert not os.listdir(tmp_path)
    pickle.loads(pickle.dumps(provider.client())).complete("Hi")
    assert os.listdir(tmp_path)


@pytest.mark.parametrize("given", ["http://:hunter2@host", "redis://:hunter2@host:port", "", 5])
def test_a_wrong_memory_is_refused_without_its_password(given):
    pytest.importorskip("redis")
    with pytest.raises(llmretry.ConfigError, match="memory must be") as caught:
        llmretry.Client("m", protocol="chat", base_url="http://127.0.0.1:9", memory=given)
    assert "hunter2" not in str(caught.value) and caught.value.__context__ is None


@forks
def test_forked_workers_share_one_ledger(serve, place, patient):
    client = serve("Hi").client(memory=place, requests_per_minute=1000)
    client.complete("Hi")
    children = [in_child(lambda: all(client.complete("Hi") for _ in range(5))) for _ in range(4)]
    assert [child() for child in children] == [True] * 4
    client.complete("Hi")
    assert [each.booked for each in client._models[0].known.ledger.value.buckets.values()] == [22]


def test_a_call_far_from_its_limits_makes_one_trip_to_redis(serve, redis_server, patient):
    def trips():
        return redis_server.client.info("commandstats")["cmdstat_eval"]["calls"]

    records._INTERVAL, counts = 60, []
    provider = serve("Hi", lambda _: counts.append(trips()) or "Hi")
    client = provider.client(memory=redis_server.url, fallbacks=["b", "c"])
    client.complete("Hi")
    before = trips()
    client.complete("Hi")
    assert (counts, trips()) == ([before + 1], before + 1)


# A store that has gone wrong. Each fault is a context, after which the store is well again.


@contextmanager
def a_file_in_its_place(folder):
    shutil.rmtree(folder)
    folder.touch()
    yield
    folder.unlink()


@contextmanager
def a_full_disk(folder):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def a_stopped_lock_holder(folder):
    """It is then killed, still holding the lock."""
    lock = str(folder / PREFIX / ".lock")
    code = f"import filelock; lock = filelock.FileLock({lock!r}); lock.acquire(); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code], **pipes) as holder:
        try:
            holder.stdout.readline()
            if sys.platform != "win32":  # where it just waits for its input
                holder.send_signal(signal.SIGSTOP)
            yield
        finally:
            holder.kill()


@contextmanager
def mute(server):
    server.freeze()
    yield
    server.thaw()


@contextmanager
def refusing(server):
    server.stop()
    yield
    server.start()


@contextmanager
def full(server):
    server.client.config_set("maxmemory", 1)
    yield
    server.client.config_set("maxmemory", 0)


@contextmanager
def read_only(server):
    server.client.config_set("min-replicas-to-write", 1)
    yield
    server.client.config_set("min-replicas-to-write", 0)


def goes_on_alone_and_rejoins(client, fault, caplog, monkeypatch):
    client.complete("Hi")
    eventually(lambda: client.status() and not records_of(client).is_alone)
    caplog.clear()
    records_of(client)._troubled_at = float("-inf")
    failed_uses, use = [], records.Records._use

    def watched(self, action):
        was_alone = self.is_alone
        use(self, action)
        failed_uses.extend([action] if self.is_alone and not was_alone else [])

    monkeypatch.setattr(records.Records, "_use", watched)
    with fault:
        for _ in range(5):
            assert client.complete("Hi").text == "Hi"
            time.sleep(2 * records._INTERVAL)  # so that it looks for the store meanwhile
        assert len(failed_uses) == 1, "only one call waits for the store"
    eventually(lambda: client.complete("Hi") and not records_of(client).is_alone)
    [warning] = warnings_in(caplog)
    assert "goes on alone" in warning and "hunter2" not in caplog.text
    [row] = status_of_all(client._models[0].memory)
    assert row["limits"]


@pytest.mark.parametrize(
    "fault",
    [
        a_file_in_its_place,
        pytest.param(a_full_disk, marks=pytest.mark.posix),
        a_stopped_lock_holder,
    ],
)
def test_a_directory_that_fails(serve, tmp_path, fault, caplog, monkeypatch):
    client = serve("Hi").client(memory=tmp_path, requests_per_minute=10_000)
    goes_on_alone_and_rejoins(client, fault(tmp_path), caplog, monkeypatch)


@pytest.mark.posix
@pytest.mark.parametrize("fault", [mute, refusing, full, read_only])
def test_a_redis_that_fails(serve, redis_server, fault, caplog, monkeypatch):
    client = serve("Hi").client(memory=redis_server.url, requests_per_minute=10_000)
    goes_on_alone_and_rejoins(client, fault(redis_server), caplog, monkeypatch)


@pytest.mark.parametrize("query", ["", "?socket_timeout=30&retry_on_timeout=true"])
def test_a_server_that_never_greets_costs_a_tenth_of_a_second(serve, query):
    pytest.importorskip("redis")
    provider, lost = serve("Hi"), []
    with raw_server(wait_for_hang_up) as port:
        for _ in range(6):  # a busy machine can delay any one run
            client = as_a_new_process(provider, f"redis://127.0.0.1:{port}{query}")
            began = time.monotonic()
            client.status()
            lost.append(time.monotonic() - began)
    assert STORES_PATIENCE <= min(lost) < 0.1


@pytest.mark.parametrize("damage", [b"\x80\x04junk" * 99, b'x 1 2 [["a"], "another version"]\n', 0])
def test_damaged_records_are_replaced(serve, place, patient, request, damage, caplog):
    provider = serve("Hi")
    provider.client(memory=place, requests_per_minute=1000).complete("Hi")
    for name, text in contents(place, request).items():
        text = damage or text.replace(b"[", b'["a', 1)
        if "://" in place:
            request.getfixturevalue("redis_server").client.set(name, text)
        else:
            name.write_bytes(text)
    for _ in range(2):
        client = as_a_new_process(provider, place, requests_per_minute=1000)
        assert client.complete("Hi").text == client.complete("Hi").text == "Hi"
    assert ["damaged" in warning for warning in warnings_in(caplog)] == [True]


def test_a_directory_that_is_deleted_comes_back(serve, tmp_path, patient, caplog):
    client = serve("Hi").client(memory=tmp_path / "memory", requests_per_minute=1000)
    client.complete("Hi")
    shutil.rmtree(tmp_path / "memory")
    client.complete("Hi")
    assert (len(status_of_all(client._models[0].memory)), warnings_in(caplog)) == (1, [])
