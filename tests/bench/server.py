"""The benchmarks' server. It runs in a process of its own, and renders each answer only once."""

import multiprocessing
import re
import socket
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple

from .answers import STAMP, Answer
from .frames import FRAMES, encode, event

_STAMP = STAMP.encode()
_REMAINDERS = "X-Ratelimit-Remaining-Requests: 9999", "X-Ratelimit-Remaining-Tokens: 1999988"
_OPENAI_LIMITS = (
    *("x-ratelimit-limit-requests: 10000", "x-ratelimit-limit-tokens: 2000000"),
    *("x-ratelimit-reset-requests: 6ms", "x-ratelimit-reset-tokens: 0s", *_REMAINDERS),
)
_ANTHROPIC_LIMITS = [
    f"anthropic-ratelimit-{name}-{word}: {value}"
    for name, size, remaining in [
        ("requests", 4000, 3999),
        ("input-tokens", 2_000_000, 2_000_000),
        ("output-tokens", 400_000, 400_000),
        ("tokens", 2_400_000, 2_400_000),
    ]
    for word, value in [
        ("limit", size),
        ("remaining", remaining),
        ("reset", "2026-01-01T00:00:00Z"),
    ]
]
_LIMITS = {
    "chat": _OPENAI_LIMITS,
    "responses": _OPENAI_LIMITS,
    "anthropic": _ANTHROPIC_LIMITS,
    "gemini": (),  # it states none
}


class Server(NamedTuple):
    origin: str
    #: The certificate authority to trust, if it serves TLS.
    authority: str | None = None

    def url(self, protocol, answer):
        """The base URL at which every request gets `answer`."""
        return f"{self.origin}/{protocol}/{answer.to_path()}"

    def requests(self):
        """How many requests for an answer have come."""
        port = int(self.origin.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as sock:
            sock.sendall(b"COUNT\r\n")
            return int(sock.recv(32))


@contextmanager
def serving(certificates=None):
    """Start a server. Given a folder to keep its certificates in, it serves TLS."""
    authority = identity = None
    if certificates:
        import trustme

        authority, identity = f"{certificates}/authority.pem", f"{certificates}/server.pem"
        issuer = trustme.CA()
        issuer.cert_pem.write_to_path(authority)
        issuer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(identity)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        port = listener.getsockname()[1]
        spawn = multiprocessing.get_context("spawn")
        process = spawn.Process(target=_accept, args=(listener, identity), daemon=True)
        process.start()
    try:
        yield Server(f"{'https' if identity else 'http'}://127.0.0.1:{port}", authority)
    finally:
        process.kill()
        process.join()


def _accept(listener, identity):
    tls, served = None, []
    if identity:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(identity)
    while True:
        sock, _ = listener.accept()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            sock = tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=_serve, args=(sock, served), daemon=True).start()


def _serve(sock, served):
    with suppress(OSError), sock, sock.makefile("rb") as file:
        while line := file.readline():
            if line == b"COUNT\r\n":
                sock.sendall(b"%d" % len(served))
                return
            headers = b"".join(iter(lambda: file.readline().rstrip(b"\r\n"), b""))
            length = re.search(rb"content-length: *(\d+)", headers.lower())
            upload = len(file.read(int(length[1]))) if length else 0
            served.append(None)
            _, protocol, order, *_ = line.split()[1].decode().split("/")
            answer, writes = _rendered(protocol, order)
            if upload < answer.least_upload:
                sock.sendall(b"HTTP/1.1 400 Part of the upload is missing\r\n\r\n")
                return
            _play(sock, answer, writes)


def _play(sock, answer, writes):
    sock.sendall(writes[0])
    for number, data in enumerate(writes[1:]):
        time.sleep(answer.gap)  # not to a timetable: catching up would send two tokens at once
        if answer.kind == "stamps" and number < answer.size:  # an ending may repeat the tokens
            data = data.replace(_STAMP, b"%020d" % time.monotonic_ns())
        sock.sendall(data)
    if answer.stalls:
        sock.recv(1)


@lru_cache(maxsize=4)
def _rendered(protocol, order):
    """The answer that `order` names, and its response as a list of writes."""
    answer = Answer.from_path(order)
    frames = FRAMES[protocol](answer)
    limits = _LIMITS[protocol] if answer.states_limits else _REMAINDERS
    if not answer.streamed:
        body = encode(frames.document)
        return answer, [_head("application/json", f"Content-Length: {len(body)}", limits) + body]

    def chunks(section):
        events = (event(protocol, frame) for frame in section)
        return [b"%x\r\n%b\r\n" % (len(data), data) for data in events]

    head = _head("text/event-stream; charset=utf-8", "Transfer-Encoding: chunked", limits)
    writes = [head + b"".join(chunks(frames.opening)), *chunks(frames.tokens)]
    if not answer.stalls:
        writes.append(b"".join(chunks(frames.closing)) + b"0\r\n\r\n")
    return answer, writes if answer.gap else [b"".join(writes)]


def _head(content_type, framing, limits):
    lines = (
        "HTTP/1.1 200 OK",
        "Date: Thu, 01 Jan 2026 00:00:00 GMT",
        f"Content-Type: {content_type}",
        framing,
        "Connection: keep-alive",
        "Cache-Control: no-cache",
        "X-Request-Id: req_0a1b2c3d4e5f6a7b8c9d0e1f",
        *limits,
        "Strict-Transport-Security: max-age=31536000",
    )
    return "".join(f"{line}\r\n" for line in (*lines, "")).encode()
