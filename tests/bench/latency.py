"""Time on the wall: how long a token takes to reach the caller, and how late a deadline fires.

The server stamps each token with the monotonic clock, which all processes share on Linux.
"""

import re
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from statistics import median, quantiles
from urllib.parse import urlsplit

from .answers import STAMP, Answer
from .callers import PROMPT, SIDES, caller
from .measure import check
from .results import rounded

STREAMS, DESCRIPTORS = 500, 1024
DEADLINES = ("start_timeout", "idle_timeout")
_LIMIT = 2
_STAMPS = Answer(300, "stamps", gap=0.002)
_ROUNDS = 2


def token_delay(server, protocol):
    """From the server's write to the caller's loop. A bare socket is the floor."""
    url = server.url(protocol, _STAMPS)
    with ExitStack() as stack:
        readers = {"socket": partial(_from_a_socket, url)}
        for side in SIDES:
            client = stack.enter_context(closing(caller(side, protocol, url)))
            readers[side] = partial(client.pieces, PROMPT)
        _warm_up, *rounds = (
            {name: _delays(read()) for name, read in readers.items()} for _ in range(_ROUNDS + 1)
        )
    delays = {name: [delay for each in rounds for delay in each[name]] for name in readers}
    return {"protocol": protocol} | {name: _spread(each) for name, each in delays.items()}


def _delays(pieces):
    delays = [_age(stamp) for piece in pieces for stamp in re.findall(r"\d{20}", piece)]
    check(len(delays), _STAMPS.size)
    return delays


def _from_a_socket(url):
    parts = urlsplit(url)
    with socket.create_connection((parts.hostname, parts.port)) as sock:
        sock.sendall(f"POST {parts.path} HTTP/1.1\r\n\r\n".encode())
        sock.shutdown(socket.SHUT_WR)  # so that the server closes after its answer
        while data := sock.recv(65536):
            yield data.decode()


def lateness(server, protocol, deadline):
    """How long after `deadline` the callers of many stalled streams get their error."""
    import llmretry

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, most))
    is_idle = deadline == "idle_timeout"
    expected = llmretry.IdleTimeout if is_idle else llmretry.StartTimeout
    url = server.url(protocol, Answer(int(is_idle), "stamps", gap=0.001, stalls=True))
    options = {deadline: _LIMIT, "max_retries": 0}
    client = caller("llmretry", protocol, url).client.with_options(**options)

    def stall(_):
        began = since = time.monotonic()
        try:
            for stamp in client.stream(PROMPT).text():
                check(len(stamp), len(STAMP))
                since = int(stamp) / 1e9
        except expected:
            return began, time.monotonic() - since - _LIMIT
        raise AssertionError("The stream did not time out")

    before = server.requests()
    with client, ThreadPoolExecutor(STREAMS) as pool:
        starts, late = zip(*pool.map(stall, range(STREAMS)), strict=True)
    check(server.requests() - before, STREAMS)
    assert max(starts) - min(starts) < _LIMIT, "the streams were never all open at once"
    assert min(late) >= 0, "a deadline fired early"
    return {
        "protocol": protocol,
        "deadline": deadline,
        **_spread(late),
        "worst": rounded(max(late)),
    }


def _age(stamp):
    return (time.monotonic_ns() - int(stamp)) / 1e9


def _spread(seconds):
    return {"median": rounded(median(seconds)), "p99": rounded(quantiles(seconds, n=100)[-1])}
