"""Running the command line, as a shell or a terminal would."""

import os
import subprocess
import sys
from contextlib import suppress

LLMRETRY = [sys.executable, "-m", "llmretry"]


def model(provider):
    return [
        "-m",
        "m",
        "--protocol",
        "chat",
        "--base-url",
        provider.url,
        "--backoff-initial",
        "0.01",
    ]


def run(*arguments, stdin=b"", **options):
    done = subprocess.run([*LLMRETRY, *arguments], input=stdin, capture_output=True, **options)
    return done.returncode, done.stdout.decode(), done.stderr.decode().replace(os.linesep, "\n")


def start(*arguments, **streams):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*LLMRETRY, *arguments], **pipes | streams)


def on_a_terminal(*arguments):
    ours, theirs = os.openpty()
    process, shown = start(*arguments, stdout=theirs, stderr=theirs), b""
    os.close(theirs)
    with suppress(OSError), open(ours, "rb", buffering=0) as screen:
        while data := screen.read(4096):
            shown += data
    process.wait()
    return shown.decode()
