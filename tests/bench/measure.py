"""How the benchmarks count, and the conditions that they count under."""

import gc
import multiprocessing
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]


def isolate():
    """Drop the settings that would tilt a comparison, here and in every child."""
    for name in list(os.environ):
        # Some SDKs load a private certificate bundle at start-up, even for plain HTTP.
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE")) or name.startswith("SSL_CERT_"):
            del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # the warm-up compiles both sides


def _usage_of_children():
    import resource  # only here, so that the fault cases can run on Windows

    return resource.getrusage(resource.RUSAGE_CHILDREN)


def cpu_time():
    """User and system seconds so far, of every thread and of the children that have ended."""
    children = _usage_of_children()
    return time.process_time() + children.ru_utime + children.ru_stime


def cpu_of(work):
    # Frozen, so that neither side pays for the collector's walk through the other's modules.
    gc.collect()
    gc.freeze()
    start = cpu_time()
    work()
    spent = cpu_time() - start
    gc.unfreeze()
    return spent


def cost_of(work, *, in_a_child=False):
    """Its CPU seconds, and the megabytes that it adds to the peak of resident memory, on Linux.

    For work that is done in a child, the megabytes are that whole process's.
    """
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _peak_kilobytes()
    spent = cpu_of(work)
    children = _usage_of_children()
    peak = children.ru_maxrss if in_a_child else max(_peak_kilobytes() - before, 0)
    return spent, peak * 1024 / 1e6


def _peak_kilobytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_a_new_process(function, *arguments):
    """Call it where no earlier measurement has left memory, threads or sockets behind."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def python(*arguments, stdin=""):
    """Run a new interpreter, and return what it prints."""
    command = [sys.executable, *arguments]
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "encoding": "utf-8", "check": True}
    return subprocess.run(command, input=stdin, **options).stdout


def check(got, expected):
    if got != expected:
        raise AssertionError(f"A wrong answer: {str(got)[:200]!r}, not {str(expected)[:200]!r}")
