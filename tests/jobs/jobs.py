"""A batch job in a folder of its own, with a scripted provider."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

import llmretry
from llmretry.testing import ScriptedProvider, Status

STORED = Path(__file__).parents[1] / "stored"


def _fail_on_13(number):
    if number == 13:
        raise KeyError(number)  # pydantic lets this through, as it does any bug in a validator
    return number


FailsOn13 = Annotated[int, AfterValidator(_fail_on_13)]


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


class Job:
    def __init__(self, folder):
        self.source, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.failed, self.superseded = folder / "out.failed.jsonl", folder / "out.superseded.jsonl"
        self.journal = folder / "out.jsonl.journal"
        self.scripts = {}
        #: What to do once a prompt's call has ended, before it is recorded. For concurrency=1.
        self.after = {}
        self.provider = ScriptedProvider(self._script)

    def _script(self, request):
        if request.json["model"] == "typo":
            return Status(404)
        script = self.scripts.get(request.prompt, self.scripts.get("*", f"to {request.prompt}"))
        return script(request) if callable(script) else script

    def _on_event(self, event):
        if event.type == "call_ended":
            self.after.pop(self.provider.requests[-1].prompt, lambda: None)()

    def write(self, *lines):
        lines = ({"id": line, "prompt": line} if isinstance(line, str) else line for line in lines)
        self.source.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def run(self, model="scripted", source=None, client=None, **options):
        """Run the batch, and return the prompts that it sent."""
        before = len(self.provider.requests)
        on_event = self._on_event if self.after else None
        client = self.provider.client(model=model, max_retries=0, on_event=on_event, **client or {})
        self.report = llmretry.run_batch(
            client, self.source if source is None else source, self.output, **options
        )
        return sorted(request.prompt for request in self.provider.requests[before:])

    def start(self, *flags, **options):
        model = ["-m", "scripted", "--protocol", "chat", "--base-url", self.provider.url]
        command = [sys.executable, "-m", "llmretry", "batch", self.source, self.output, *model]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*command, *flags], **pipes, **options)

    def command(self, *flags, **options):
        process = self.start(*flags, **options)
        return process.communicate()[0], process.returncode

    def paid_for(self):
        """The text of every entry in the journal."""
        with closing(sqlite3.connect(self.journal)) as journal:
            records = journal.execute("SELECT record FROM entries").fetchall()
        return sorted(filter(None, (json.loads(record).get("text") for (record,) in records)))

    def answers(self):
        found = {row["id"]: row["text"] for row in rows(self.output)}
        assert len(found) == len(rows(self.output))
        return found
