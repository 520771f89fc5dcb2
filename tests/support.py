"""What several test files share."""

import json
import socket
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest

import llmretry
from llmretry import _protocols
from llmretry._http.socket_handle import shut_down
from llmretry._protocols.replies.builder import ReplyBuilder
from llmretry._protocols.replies.reader import Reader
from llmretry._protocols.requests.request import Request

PROTOCOLS = ["chat", "responses", "anthropic", "gemini"]
every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
both_modes = pytest.mark.parametrize("streaming", [True, False], ids=["streamed", "plain"])

#: A deadline that a test means to reach.
SHORT = 0.15
#: How long a test waits for what must happen. Only a failure takes this long.
PATIENCE = 10


def sse(*frames):
    """Frames as SSE. A string is sent as it is."""
    texts = (frame if isinstance(frame, str) else json.dumps(frame) for frame in frames)
    return "".join(f"data: {text}\n\n" for text in texts).encode()


def chunk(content=None, finish=None, **delta):
    """One chunk of a Chat stream."""
    delta = delta if content is None else {"content": content, **delta}
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def reader_for(protocol, collect_events=True, heartbeats=True, **options):
    traits = SimpleNamespace(model="m", origin="test", heartbeats=heartbeats)
    builder = ReplyBuilder(b"", collect_events=collect_events)
    return Reader(_protocols.protocol_named(protocol), traits, Request("Hi", options), builder)


def read(protocol, pieces, *, broken=False, **options):
    """Read a body without a socket. Returns its events, and its reply or its error."""
    reader = reader_for(protocol, **options)
    fault = llmretry.TruncatedStream() if broken else None
    try:
        for piece in pieces:
            reader.feed(piece)
        reader.finish()
    except llmretry.LLMError as error:
        fault = error
    events = list(reader.take())
    try:
        return events, reader.result(fault)
    except llmretry.LLMError as error:
        error.partial = reader.partial()
        return events, error


def decode(protocol, pieces, **options):
    """As `read`, but an error is given as its class, so that outcomes can be compared."""
    events, outcome = read(protocol, pieces, **options)
    return events, type(outcome) if isinstance(outcome, Exception) else outcome


def eventually(condition):
    """Wait for something that gives no signal, such as a thread's end."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def failure_of(call, *args, **kwargs):
    with pytest.raises(llmretry.LLMError) as caught:
        call(*args, **kwargs)
    return caught.value


@contextmanager
def raw_server(handle):
    """Run `handle(sock)` for each connection. Yields the port."""
    listener = socket.create_server(("127.0.0.1", 0))
    accepted, threads, is_over = [], [], threading.Event()

    def serve(sock):
        with suppress(OSError):
            handle(sock)

    def accept():
        while (sock := listener.accept()[0]) and not is_over.is_set():
            accepted.append(sock)
            threads.append(threading.Thread(target=serve, args=[sock], daemon=True))
            threads[-1].start()
        sock.close()

    acceptor = threading.Thread(target=accept, daemon=True)
    acceptor.start()
    try:
        yield listener.getsockname()[1]
    finally:
        is_over.set()
        with socket.socket() as waker:
            waker.connect_ex(listener.getsockname())  # tests patch `connect` and the resolver
        acceptor.join()
        listener.close()
        for sock, thread in zip(accepted, threads, strict=True):
            with suppress(OSError):
                shut_down(sock)
            thread.join(PATIENCE)
            sock.close()


def read_request(sock):
    """Read one HTTP request whole, and return its head."""
    with sock.makefile("rb") as file:
        head = b"".join(iter(lambda: file.readline().strip(b"\r\n") + b"\n", b"\n"))
        for line in head.lower().splitlines():
            if line.startswith(b"content-length:"):
                file.read(int(line.partition(b":")[2]))
    return head


def wait_for_hang_up(sock):
    with suppress(ConnectionError):
        while sock.recv(1 << 20):
            pass


def assert_prompt(lateness, within=0.05):
    """`lateness()` runs a scenario and says how late its end was.

    A busy machine can delay any one run, so the best of a few counts. Being early never does.
    """
    seen = []
    for _ in range(6):
        seen.append(lateness())
        assert seen[-1] >= 0
        if seen[-1] < within:
            return
    pytest.fail(f"late by {seen}")
