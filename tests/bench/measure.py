"""How the benchmarks count, and the conditions that they count under."""

import gc
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def isolate():
    """Drop the settings that would tilt a comparison, here and in every child."""
    for name in list(os.environ):
        # Some SDKs load a private certificate bundle at start-up, even for plain HTTP.
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE")) or name.startswith("SSL_CERT_"):
            del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # the warm-up compiles both sides


def cpu_time():
    """User and system seconds so far, of every thread and of the children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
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


def python(*arguments, stdin=""):
    """Run a new interpreter, and return what it prints."""
    command = [sys.executable, *arguments]
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "encoding": "utf-8", "check": True}
    return subprocess.run(command, input=stdin, **options).stdout


def check(got, expected):
    if got != expected:
        raise AssertionError(f"A wrong answer: {str(got)[:200]!r}, not {str(expected)[:200]!r}")
