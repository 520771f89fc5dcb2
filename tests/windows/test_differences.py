"""Where Windows differs from POSIX. Where Wine is kinder than Windows, a test undoes that."""

import _thread
import os
import socket
import subprocess
import sys
import textwrap
import threading
import time

import pytest

import llmretry
from llmretry._base import clock
from llmretry._base.threads import Mailbox
from llmretry._jobs.stored import files
from llmretry.testing import Status

from ..commands import model, run
from ..leaks import descriptors, our_threads
from ..phases import stalled_in
from ..support import PATIENCE, eventually, failure_of

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


@pytest.mark.parametrize("phase", ["tls", "upload", "headers"])
def test_a_worker_is_freed_though_a_shutdown_wakes_nobody(phase, monkeypatch):
    def fail_later_calls(sock, how):
        sock.setblocking(False)

    monkeypatch.setattr(socket.socket, "shutdown", fail_later_calls)
    with stalled_in(phase) as stall:
        stream = stall.client().stream(stall.prompt)
        assert stall.wait()
        time.sleep(0.5)  # nothing tells when the worker has begun to wait
        began = time.monotonic()
        stream.cancel()
        assert type(failure_of(stream.result)) is llmretry.Cancelled
        eventually(lambda: not our_threads())
        assert time.monotonic() - began < PATIENCE / 2  # so the server had not given up


def test_ctrl_c_ends_a_long_wait():
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, _thread.interrupt_main).start()
        Mailbox().get(PATIENCE)
    assert time.monotonic() - began < PATIENCE / 2


def test_the_clock_is_fine_and_is_the_same_in_every_process():
    readings = [clock.now() for _ in range(1000)]
    assert len(set(readings)) > 100
    code = "from llmretry._base import clock; print(clock.now())"
    assert readings[-1] < float(subprocess.check_output([sys.executable, "-c", code])) < clock.now()


def test_a_file_that_a_virus_scanner_holds_for_a_moment_is_waited_for(job, monkeypatch):
    job.write("a", "b")
    job.scripts["b"] = Status(400)
    job.run()
    del job.scripts["b"]
    with job.output.open("rb") as output, job.failed.open("rb") as failed:
        held = [output, failed]

        def pause(seconds):
            held.pop(0).close()

        monkeypatch.setattr(files, "time", type("Time", (), {"sleep": pause}))
        assert job.run(system="new", redo=True) == ["a", "b"]
    assert (len(job.answers()), job.failed.exists(), held) == (2, False, [])


def test_a_table_that_is_open_in_a_spreadsheet_is_named_and_costs_no_answer(job, tmp_path):
    table = tmp_path / "answers.csv"
    table.write_text("old")
    job.write("a")
    with table.open("rb"):
        said, code = job.command("--table", table)
    assert (code, table.read_text()) == (1, "old")
    assert f"Cannot write {table}" in said
    assert "close it there and run again" in said
    assert job.command("--table", table)[1] == 0
    assert ("to a" in table.read_text("utf-8-sig"), len(job.provider.requests)) == (True, 1)


def test_processes_that_write_to_one_directory_at_once_lose_no_call(serve, tmp_path):
    provider = serve("Hi")
    code = f"""
        import sys, llmretry
        from llmretry._memory import memory
        memory.store_at.__defaults__ = (60,)  # a busy machine is not a store that fails
        client = llmretry.Client(
            "vllm:m", base_url={provider.url!r}, memory=sys.argv[1], requests_per_minute=1000
        )
        print(flush=True)
        input()
        for _ in range(10):
            client.complete("Hi")
        print(*(each.booked for each in client._models[0].known.ledger.value.buckets.values()))
    """
    command = [sys.executable, "-c", textwrap.dedent(code), tmp_path]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    workers = [subprocess.Popen(command, bufsize=0, **pipes) for _ in range(3)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.write(b"\n")
    counts, warnings = zip(*(worker.communicate() for worker in workers), strict=True)
    assert (max(map(float, counts)), set(warnings)) == (30, {b""})


def test_text_outside_the_code_page_passes_through_the_command(serve, tmp_path):
    text = "日本語 ✓"
    provider = serve(text, Status(400, {"error": {"message": text}}))
    flags = *model(provider), "--memory", tmp_path / text
    environment = os.environ | {"PYTHONUTF8": "0"}
    done = run("ask", text, *flags, stdin=text.encode(), env=environment)
    assert (done, provider.requests[0].prompt) == ((0, f"{text}\n", ""), f"{text}\n\n{text}")
    code, _, said = run("ask", text, *flags, env=environment)
    assert (code, len(said.splitlines())) == (1, 1)


def test_the_check_for_leaks_sees_sockets_and_files():
    eventually(lambda: not our_threads())
    before = descriptors()
    with socket.socket(), open(__file__, "rb"):
        assert descriptors() >= before + 2
