"""Running servers and examples in processes of their own. Pytest shows their output on failure."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@contextmanager
def serving(command, listener, environment):
    """Run a server, and hand `listener` over to it. Afterwards, kill it along with its workers."""
    with subprocess.Popen(
        command,
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        pass_fds=[listener.fileno()],
        process_group=0,
    ) as server:
        listener.close()  # or else a server that has died would seem only to be slow
        try:
            yield
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def run_python(*arguments, environment=None, stdin=""):
    """Returns what it printed."""
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | (environment or {}),
        input=stdin,
        stdout=subprocess.PIPE,
        text=True,
        timeout=60,
        check=True,
    ).stdout


def run_example(name, *arguments, **options):
    return run_python(EXAMPLES / name, *arguments, **options)


def provider_file(folder, **fields):
    """Write a provider file. Returns the environment that points the examples at it."""
    path = folder / "provider.json"
    path.write_text(json.dumps({"model": "smol", **fields}))
    return {"PROVIDER_FILE": str(path)}
