"""Fuzzing of all that reads bytes from outside. Only our own errors may come out, and soon.

The suite runs a few thousand seeded cases. For minutes of them: python -m tests.fuzz SECONDS
"""

import json
import random
import sys
import time
from functools import cache, partial
from itertools import count, pairwise

from pydantic_core import from_json, to_json

import llmretry
from llmretry._http.connections.chunks import Unchunker
from llmretry._protocols.failures.reports import from_status
from llmretry._protocols.framing.text import TextFramer
from llmretry._protocols.requests.request import Request
from llmretry._providers.endpoint import resolve
from llmretry.testing import Call, Finish, Reasoning
from llmretry.testing._dialects import DIALECTS

from .corpus import cases
from .support import PROTOCOLS, chunk, decode, sse

ODD_VALUES = [None, True, 0, -1, 1.5, 10**400, float("inf"), "", " ", "x", "\ud83d", "{", "error"]
ODD_VALUES += [[], {}, [None], [[]], [{}], ["x"], {"": None}, {"type": []}, {"text": 1}]
ODD_BYTES = [b"\n", b"\r", b"\n\n", b"data: ", b"{", b"}", b"[", b'"', b"\\", b"\xff", b"\0"]
ODD_BYTES += [b"[DONE]", b"event: error\n", b"\xef\xbb\xbf", b"[" * 2000, b"9" * 5000, b"0\r\n"]

OPENINGS = [b"", b"\n", b"data: ", b"event: ", b"data: {", b"[", b"{\n", b":", b"error: ", b"ping"]
OPENINGS += [b'{"error": {"message": "', b'data: {"choices": [{"delta": {"content": "<think>']
UNITS = [b" ", b"\n", b"\r", b"\t", b",", b"[", b"]", b"{", b"}", b"{}", b'"', b"\\", b":", b"<"]
UNITS += [b"a", b"1", b"data:", b'"a":', b"\xef\xbb\xbf", b"try again in 1", b"Limit 1", b"error"]


@cache
def bodies(protocol):
    """Good bodies to start from: scripted ones, and the recordings if they are here."""
    dialect = DIALECTS[protocol]("m", 0)
    steps = [Reasoning("Hm"), "One", "two", Call("f", {"a": 1})]
    stream = dialect.begin() + b"".join(map(dialect.content, steps)) + dialect.finish(Finish())
    plain = [dialect.document(Finish()), dialect.error("No", 429)]
    recorded = [body for _, case, body in cases() if case["protocol"] == protocol]
    return [stream, *(json.dumps(document).encode() for document in plain), *recorded]


def mangled(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randint(0, len(data))
        data[at : at + rng.choice([0, 0, 1, 9, 400])] = rng.choice([b"", *ODD_BYTES])
    return bytes(data)


def reshaped(rng, frames):
    """Valid JSON of the wrong shape: values replaced, removed, repeated or moved."""
    slots, pending = [], [frames]
    while pending:
        node = pending.pop()
        for key in node if isinstance(node, dict) else range(len(node)):
            slots.append((node, key))
            if isinstance(node[key], dict | list):
                pending.append(node[key])
    for node, key in rng.sample(slots, min(len(slots), rng.randint(1, 5))):
        other, other_key = rng.choice(slots)
        value = other[other_key] if rng.random() < 0.3 else rng.choice(ODD_VALUES)
        node[key] = json.loads(json.dumps(value))
    for _ in range(rng.randint(0, 2) if frames else 0):
        frames[rng.randrange(len(frames))] = rng.choice(frames)
    return frames


def split(rng, data):
    cuts = {0, len(data), *(rng.randint(0, len(data)) for _ in range(rng.choice([0, 3, 50])))}
    return [data[start:end] for start, end in pairwise(sorted(cuts))]


def framing(rng):
    protocol = rng.choice(PROTOCOLS)
    body = mangled(rng, rng.choice(bodies(protocol))[:6000])
    decode(protocol, split(rng, body))
    assert isinstance(from_status(rng.choice([400, 429, 500]), {}, body), llmretry.LLMError)
    unchunker = Unchunker()
    for piece in split(rng, mangled(rng, b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body))):
        unchunker.feed(piece)


def frames_in(body):
    framer = TextFramer()
    return [frame for frame in framer.feed(body) + framer.finish() if type(frame) is dict]


def decoder(protocol, rng):
    frames = frames_in(rng.choice(bodies(protocol)))
    frames = reshaped(rng, frames[: rng.randint(1, 12)] + frames[12:][-8:])
    from_status(429, {}, json.dumps(frames[-1:]).encode())
    events, reply = decode(protocol, [sse(*map(json.dumps, frames))], broken=rng.random() < 0.1)
    for event in events:
        to_json(event.to_dict())
    if isinstance(reply, llmretry.Reply):
        json.dumps(reply.to_dict(), allow_nan=False)
        message = from_json(to_json(reply.to_dict()))["message"]
        try:
            resolve("m", protocol, "http://127.0.0.1").body(Request([message], {}), True)
        except llmretry.ConfigError:
            pass


def assert_linear(work):
    """`work(n)` does a job of size n. Four times the size may not take ten times the CPU."""

    def cost(size):
        began = time.thread_time()
        work(size)
        return time.thread_time() - began

    large = cost(4)
    if large > 0.03:  # below this, even quadratic time would do no harm
        assert min(large, cost(4), cost(4)) < 10 * cost(1)


def long_runs(rng):
    """A few bytes repeated many times, which is what makes a pattern or a rescan quadratic."""
    protocol = rng.choice(PROTOCOLS)
    start = rng.choice([b"", sse(chunk("Hi"))]) + rng.choice(OPENINGS)
    unit = b"".join(rng.choices(UNITS, k=rng.randint(1, 3)))
    end, read_size = rng.choice([b"", b"x", b"\n\n", b'"}}\n\n']), rng.choice([50, 1 << 16])

    def work(size):
        body = start + unit * (size * 15_000 // len(unit)) + end
        decode(protocol, [body[at : at + read_size] for at in range(0, len(body), read_size)])
        from_status(429, {}, body)

    assert_linear(work)


def many_frames(rng):
    """One or two frames of a good stream, repeated many times."""
    protocol = rng.choice(PROTOCOLS)
    frames = frames_in(rng.choice(bodies(protocol)))
    frames = [frame for frame in frames if len(str(frame)) < 1500] or [{}]
    at = rng.randrange(len(frames))
    start, unit, end = sse(*frames[:at]), sse(*frames[at : at + rng.randint(1, 2)]), sse(frames[-1])
    assert_linear(lambda size: decode(protocol, [start, *[unit] * size * 500, end]))


TARGETS = {"framing": framing} | {p: partial(decoder, p) for p in PROTOCOLS}
TIMED_TARGETS = {"long runs": long_runs, "many frames": many_frames}


def run(name, seed):
    try:
        (TARGETS | TIMED_TARGETS)[name](random.Random(seed))
    except Exception as error:
        error.add_note(f"To repeat it: tests.fuzz.run({name!r}, {seed})")
        raise


if __name__ == "__main__":
    for name in sys.argv[2:] or TARGETS | TIMED_TARGETS:
        stop_at = time.monotonic() + float(sys.argv[1])
        for seed in count():
            run(name, seed)
            if time.monotonic() > stop_at:
                print(f"{name}: {seed + 1:,} cases", flush=True)
                break
