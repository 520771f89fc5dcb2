"""Jobs of every shape, at a usual size and at ten times that, beside the SDK doing the same."""

import json
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from . import PROTOCOLS
from .answers import Answer
from .callers import PROMPT, SIDES, caller
from .frames import MODEL
from .measure import check, cost_of, cpu_of, in_a_new_process, python
from .results import rounded

MB = 1_000_000
CONCURRENCY = 8
SHORT = Answer(5)
_CALLS = 20  # so that the small jobs can be timed
_ROUNDS, _SECONDS_OF_ROUNDS = 5, 1
_ASK_WITH_AN_SDK = """
import sys
from tests.bench.callers import caller
for text in caller("sdk", *sys.argv[1:3]).pieces(sys.argv[3]):
    print(end=text, flush=True)
"""


class Bench(ExitStack):
    """Lends a job its clients and folders, and clears them away afterwards."""

    def __init__(self, server, side, protocol):
        super().__init__()
        self.server, self.side, self.protocol = server, side, protocol

    def url(self, answer):
        assert answer.text  # made now, and not while the clock runs
        return self.server.url(self.protocol, answer)

    def client(self, answer):
        return self.enter_context(closing(caller(self.side, self.protocol, self.url(answer))))

    def folder(self):
        return Path(self.enter_context(TemporaryDirectory()))


# A job prepares its input, and returns the work to be timed.


def text(bench, size, kind="words"):
    client = bench.client(answer := Answer(size, kind))
    return lambda: check(client.complete(PROMPT), answer.text)


def calls(bench, size):
    client = bench.client(SHORT)
    return lambda: check({client.complete(PROMPT) for _ in range(size)}, {SHORT.text})


def arguments(bench, size):
    client = bench.client(answer := Answer(size, "call"))
    return lambda: check(client.arguments(PROMPT), answer.value)


def plain(bench, size):
    client = bench.client(answer := Answer(size, streamed=False))
    return lambda: check({client.plain(PROMPT) for _ in range(_CALLS)}, {answer.text})


def history(bench, size):
    client = bench.client(answer := Answer(5, least_upload=size * MB))
    prompt = client.history([f"{n:9} " + "The river. " * 90 for n in range(size * 1000 + 1)])
    return lambda: check(client.complete(prompt), answer.text)


def image(bench, size):
    client = bench.client(answer := Answer(5, least_upload=size * MB * 4 // 3))
    png = b"\x89PNG" + os.urandom(size * MB)
    return lambda: check(client.complete(client.picture(png)), answer.text)


def event(bench, size):
    return text(bench, size * MB, "blob")


def output(bench, size):
    from pydantic import BaseModel

    class River(BaseModel):
        name: str
        km: int

    class Rivers(BaseModel):
        rivers: list[River]

    client = bench.client(answer := Answer(size, "json", streamed=False))
    expected = Rivers(**answer.value)

    def work():
        for _ in range(_CALLS):
            rivers = client.parsed(PROMPT, Rivers).rivers
            check((len(rivers), rivers[-1]), (size, expected.rivers[-1]))

    return work


def mapped(bench, size):
    client = bench.client(SHORT)
    return lambda: check(list(client.map([PROMPT] * size, CONCURRENCY)), [SHORT.text] * size)


def ask(bench, size):
    url = bench.url(answer := Answer(size))
    command = "-c", _ASK_WITH_AN_SDK, bench.protocol, url
    if bench.side == "llmretry":
        flags = "-m", MODEL, "--protocol", bench.protocol, "--base-url", url
        command = "-m", "llmretry", "ask", *flags
    return lambda: check(python(*command, PROMPT).strip(), answer.text.strip())


def batch(bench, size):
    client, (source, target) = bench.client(SHORT), _batch_files(bench, size)

    def work():
        for left in set(source.parent.iterdir()) - {source}:  # a journal would answer every row
            left.unlink()
        client.batch(source, target, CONCURRENCY)
        _check_batch(target, size)

    return work


def _batch_files(bench, size):
    source = bench.folder() / "prompts.jsonl"
    with source.open("w") as file:
        file.writelines(
            json.dumps({"id": n, "prompt": f"{PROMPT} {n}"}) + "\n" for n in range(size)
        )
    return source, source.with_name("answers.jsonl")


def _check_batch(target, size):
    answered = bytearray(size)
    with target.open() as file:
        for row in map(json.loads, file):
            check(row["text"], SHORT.text)
            answered[row["id"]] += 1
    check(set(answered), {1})


class Job(NamedTuple):
    title: str
    prepare: Callable
    unit: str
    sizes: tuple[int, ...]
    protocols: tuple[str, ...] = PROTOCOLS
    tls: bool = False


JOBS = {
    "tls-tokens": Job("A stream over TLS", text, "tokens", (1000, 10_000), tls=True),
    "tls-calls": Job("Short calls over TLS", calls, "calls", (50, 500), tls=True),
    # Gemini sends each call whole.
    "arguments": Job("Tool-argument deltas", arguments, "records", (250, 2500), PROTOCOLS[:3]),
    "plain": Job(f"{_CALLS} plain JSON replies", plain, "tokens", (1000, 10_000)),
    "history": Job("A long history", history, "MB", (1, 10)),
    "image": Job("An image", image, "MB", (20, 200)),
    # Ten times 10 MB is over the limit on an event: see `refusal`.
    "event": Job("One large event", event, "MB", (1, 10, 30)),
    "output": Job(f"{_CALLS} typed answers", output, "records", (50, 500)),
    "map": Job("map", mapped, "prompts", (100, 1000)),
    "ask": Job("ask", ask, "tokens", (500, 5000)),
    "batch": Job("batch", batch, "prompts", (100, 1000)),
}


def compare(server, name, protocol):
    """One row for each size. Growth is the cost over that of the size before."""
    job = JOBS[name]
    costs = {side: in_a_new_process(_costs, server, name, protocol, side) for side in SIDES}
    for place, size in enumerate(job.sizes):
        row = {
            "job": name,
            "title": job.title,
            "protocol": protocol,
            "size": size,
            "unit": job.unit,
        }
        for side in SIDES:
            cpu, peak = costs[side][place]
            growth = rounded(cpu / costs[side][place - 1][0]) if place else None
            row[side] = {"cpu": rounded(cpu), "peak_mb": round(peak, 1), "growth": growth}
        yield row | {"ratio": rounded(row["sdk"]["cpu"] / row["llmretry"]["cpu"])}


def _costs(server, name, protocol, side):
    if server.authority:
        os.environ["REQUESTS_CA_BUNDLE"] = os.environ["SSL_CERT_FILE"] = server.authority
    job, costs = JOBS[name], []
    with Bench(server, side, protocol) as bench:
        _warm_up(bench, job)
        for size in job.sizes:
            work = job.prepare(bench, size)
            first, peak = cost_of(work, in_a_child=job.prepare is ask)
            spent = [first]
            while len(spent) < _ROUNDS and sum(spent) < _SECONDS_OF_ROUNDS:
                spent.append(cpu_of(work))
            costs.append((median(spent), peak))
    return costs


def _warm_up(bench, job):
    """Load what is loaded on first use, with too little input to leave spare memory behind."""
    small = calls if job.unit == "MB" else job.prepare
    small(bench, 1)()


def refusal(server, protocol, size=100):
    """What it costs us to refuse an event that is over the limit."""
    import llmretry

    def work():
        try:
            client.complete(PROMPT)
        except llmretry.ProtocolError:
            return
        raise AssertionError("The event was not refused")

    with Bench(server, "llmretry", protocol) as bench:
        calls(bench, 1)()
        client = bench.client(Answer(size * MB, "blob"))
        cpu, peak = cost_of(work)
    return {"protocol": protocol, "size": size, "cpu": rounded(cpu), "peak_mb": round(peak, 1)}


def long_batch(server, protocol, size):
    """A long batch, and then the same command again, which must send nothing."""
    rows = []
    with Bench(server, "llmretry", protocol) as bench:
        source, target = _batch_files(bench, size)
        for run, expected in ("first run", size), ("rerun", 0):
            rows.append({"protocol": protocol, "size": size, "run": run})
            before = server.requests()
            rows[-1] |= in_a_new_process(_run_batch, server, protocol, source, target)
            rows[-1]["requests"] = server.requests() - before
            check(rows[-1]["requests"], expected)
            _check_batch(target, size)
    return rows


def _run_batch(server, protocol, source, target):
    with Bench(server, "llmretry", protocol) as bench:
        work = partial(bench.client(SHORT).batch, source, target, CONCURRENCY)
        start = time.monotonic()
        cpu, peak = cost_of(work)
        seconds = time.monotonic() - start
    return {"seconds": rounded(seconds), "cpu": rounded(cpu), "peak_mb": round(peak, 1)}
