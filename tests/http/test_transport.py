"""HTTP, TLS, proxies, and keeping the key where it belongs."""

import gzip
import io
import socket
import threading
import zlib
from http.client import HTTPResponse
from types import SimpleNamespace

import pytest
import responses
from hypothesis import given
from hypothesis import strategies as st
from urllib3 import HTTPHeaderDict

import llmretry
from llmretry._attempt import attempt as _attempt
from llmretry._http import proxies as _proxies
from llmretry._http.connections.chunks import Unchunker
from llmretry._http.connections.head import HeadReader
from llmretry._http.options import ConnectionOptions
from llmretry._http.request import HttpRequest
from llmretry._http.response import _merged
from llmretry._http.socket_handle import SocketHandle
from llmretry._http.transport import Transport
from llmretry.testing import Stall, Status

from ..support import (
    PATIENCE,
    chunk,
    every_protocol,
    failure_of,
    raw_server,
    read_request,
    sse,
    wait_for_hang_up,
)
from .servers import ANSWER, KEY, answering, everything_in, proxy


@given(st.lists(st.binary(min_size=1, max_size=40)), st.sampled_from([b"", b";x=1"]), st.data())
def test_unchunking_does_not_depend_on_the_split(chunks, extension, data):
    wire = b"".join(b"%X%b\r\n%b\r\n" % (len(c), extension, c) for c in chunks)
    wire += b"0\r\n" + data.draw(st.sampled_from([b"", b"Trailer: x\r\n"])) + b"\r\n"
    unchunker, body = Unchunker(), b""
    while wire:
        assert not unchunker.finished
        size = data.draw(st.integers(1, 60))
        body, wire = body + unchunker.feed(wire[:size]), wire[size:]
    assert (body, unchunker.finished, unchunker.broken) == (b"".join(chunks), True, False)


@pytest.mark.parametrize("garbage", [b"zz\r\n", b"-5\r\n", b"f" * 70_000])
def test_broken_chunking_is_an_error_and_keeps_the_text(garbage):
    text = sse(chunk("Hi"))
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (len(text), text)
    with answering(head, garbage, then=wait_for_hang_up) as client:
        error = failure_of(client.complete, "Hi")
    assert (type(error), error.partial.text) == (llmretry.TruncatedStream, "Hi")


def test_a_body_shorter_than_its_length_is_truncated():
    with answering(b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n", sse(chunk("Hi"))) as client:
        assert type(failure_of(client.complete, "Hi")) is llmretry.TruncatedStream


def test_a_chunked_body_on_a_connection_that_will_close():
    head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
    with answering(head, b"%x\r\n%b\r\n0\r\n\r\n" % (len(ANSWER), ANSWER)) as client:
        assert [client.complete("Hi").text for _ in range(2)] == ["Hi", "Hi"]


def test_a_compressed_stream_is_decoded_without_delay():
    compressor = zlib.compressobj(wbits=31)
    first = compressor.compress(sse(chunk("Hi"))) + compressor.flush(zlib.Z_SYNC_FLUSH)
    head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n"
    with answering(head, first, then=wait_for_hang_up) as client, client.stream("Hi") as stream:
        assert next(stream.text()) == "Hi"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda: gzip.compress(b"data: " + b"x" * (33 << 20), 1), "32 MiB"),
        (lambda: gzip.compress((b":" + b"x" * 4000 + b"\n") * 70_000, 1), "256 MiB"),
        (lambda: b"not gzip", "decompress"),
    ],
)
def test_limits_count_after_decompression(body, words):
    with answering(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n", body()) as client:
        error = failure_of(client.complete, "Hi")
    assert type(error) is llmretry.ProtocolError
    assert words in str(error)


@pytest.mark.parametrize("body", [b"slow", b"x" * (3 << 20)], ids=["slow", "huge"])
def test_an_error_body_is_read_only_so_far(monkeypatch, body):
    monkeypatch.setattr(_attempt, "ERROR_BODY_TIME", 0.3 if len(body) < 9 else 1000)
    with answering(b"HTTP/1.1 401 No\r\n\r\n", body, then=wait_for_hang_up) as client:
        error = failure_of(client.complete, "Hi")
    assert (type(error), len(str(error)) < 2100) == (llmretry.AuthError, True)


def test_an_interim_response_is_not_the_answer():
    interim = b"HTTP/1.1 102 Processing\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n"
    with answering(interim, b"HTTP/1.1 200 OK\r\n\r\n", ANSWER) as client:
        assert client.complete("Hi").text == "Hi"


def test_a_server_that_is_not_http():
    with answering(b"SSH-2.0-OpenSSH\r\n") as client:
        assert type(failure_of(client.complete, "Hi")) is llmretry.ProtocolError


def test_an_untrusted_certificate_is_not_retried(serve, authority):
    error = failure_of(serve("Hi", tls=authority[1]).client().complete, "Hi")
    assert (type(error), error.attempt) == (llmretry.ConnectionFailed, 1)
    assert "REQUESTS_CA_BUNDLE" in str(error)


def test_a_certificate_for_another_host_is_refused(serve, tls):
    provider = serve("Hi", tls=tls)
    client = provider.client(base_url=provider.url.replace("127.0.0.1", "localhost"))
    assert not failure_of(client.complete, "Hi").transient
    assert not provider.requests


def test_a_missing_certificate_bundle_is_named(serve, tls, monkeypatch, tmp_path):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "gone.pem"))
    with pytest.raises(llmretry.ConfigError, match=r"gone\.pem"):
        serve("Hi", tls=tls).client().complete("Hi")


@pytest.mark.parametrize("secure_proxy", [False, True], ids=["http proxy", "https proxy"])
def test_calls_and_deadlines_work_through_a_proxy(serve, tls, monkeypatch, secure_proxy):
    provider = serve("Hi", ["Hi", Stall()], tls=tls)
    with proxy(tls if secure_proxy else None) as (url, heads):
        monkeypatch.setenv("HTTPS_PROXY", url.replace("//", "//me:pw@"))
        client = provider.client(idle_timeout=0.5, api_key=KEY)
        assert client.complete("Hi").text == "Hi"
        assert type(failure_of(client.stream("Hi").result)) is llmretry.IdleTimeout
        assert provider.requests[1].hung_up.wait(PATIENCE)
    assert len(heads) == 1
    assert b"Proxy-Authorization" in heads[0].title()
    assert KEY.encode() not in heads[0]


def test_a_proxy_that_never_answers_is_timed_out(serve, tls, monkeypatch):
    hung_up = threading.Event()
    with raw_server(lambda sock: (wait_for_hang_up(sock), hung_up.set())) as port:
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{port}")
        client = serve("Hi", tls=tls).client(start_timeout=0.5, max_retries=0)
        assert type(failure_of(client.complete, "Hi")) is llmretry.StartTimeout
        assert hung_up.wait(PATIENCE)


def test_plain_http_is_forwarded_and_no_proxy_is_obeyed(serve, monkeypatch):
    target, forwarder = serve("direct"), serve("proxied")
    monkeypatch.setenv("HTTP_PROXY", forwarder.url)
    assert target.client().complete("Hi").text == "proxied"
    assert forwarder.requests[0].path == f"{target.url}/chat/completions"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert target.client().complete("Hi").text == "direct"


def test_the_environment_is_looked_at_once(serve, monkeypatch):
    looks = []
    monkeypatch.setattr(_proxies, "get_environ_proxies", lambda *args: looks.append(args) or {})
    client = serve("Hi").client()
    for _ in range(3):
        client.with_options(max_retries=0).complete("Hi")
    assert len(looks) == 1


def test_netrc_does_not_replace_the_key(serve, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password pw")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    provider = serve("Hi")
    provider.client(api_key=KEY).complete("Hi")
    assert provider.requests[0].headers["authorization"] == f"Bearer {KEY}"


@every_protocol
def test_a_redirect_is_not_followed(serve, protocol):
    stranger = serve("Hi")
    provider = serve(Status(307, headers={"Location": stranger.url}))
    error = failure_of(provider.client(protocol, api_key=KEY).complete, "Hi")
    assert (type(error), error.attempt, stranger.requests) == (llmretry.ProtocolError, 1, [])


def test_a_key_with_a_newline_after_it_works(serve):
    provider = serve("Hi")
    provider.client("anthropic", api_key=f"{KEY}\r\n").complete("Hi")
    assert provider.requests[0].headers["x-api-key"] == KEY


@pytest.mark.parametrize("bad", [f"{KEY}\nX: y", f"{KEY}\u200b"])
def test_a_mangled_key_is_refused_and_not_shown(serve, bad):
    provider = serve("Hi")
    errors = [
        failure_of(provider.client, api_key=bad),
        failure_of(provider.client, headers={"api-key": bad}),
        failure_of(provider.client(api_key=lambda: bad).complete, "Hi"),
    ]
    assert {type(error) for error in errors} == {llmretry.ConfigError}
    assert KEY not in "".join(map(everything_in, errors))


@every_protocol
@pytest.mark.parametrize(
    "script",
    [
        Status(401, {"error": {"message": f"Incorrect key: {KEY}", "code": KEY}}),
        sse({"error": {"message": f"Incorrect key: {KEY}"}}),
        f"<p>{KEY}</p>".encode(),
        llmretry.testing.Reset(),
    ],
    ids=["status", "event", "page", "reset"],
)
def test_errors_hold_no_key(serve, protocol, script):
    client = serve(script).client(protocol, api_key=KEY, max_retries=0)
    assert KEY not in everything_in(failure_of(client.complete, "Hi")) + repr(client)


def test_it_works_under_the_responses_library(serve):
    provider = serve("never asked")
    with responses.RequestsMock() as mock:
        mock.post(f"{provider.url}/chat/completions", status=503)
        mock.post(f"{provider.url}/chat/completions", body=ANSWER, headers={"X-Request-Id": "r1"})
        reply = provider.client().complete("Hi")
        assert b'"content":"Hi"' in mock.calls[1].request.body
    assert (reply.text, reply.request_id, len(reply.attempts)) == ("Hi", "r1", 2)


@pytest.mark.parametrize(
    ("method", "length"), [("GET", None), ("HEAD", None), ("DELETE", b"content-length: 0")]
)
def test_other_methods_with_no_body_share_a_connection(method, length):
    heads = []

    def handle(sock):
        for _ in range(2):
            heads.append(read_request(sock))
            sock.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            sock.sendall(b"" if method == "HEAD" else b"2\r\nok\r\n0\r\n\r\n")

    with raw_server(handle) as port:
        origin = f"http://127.0.0.1:{port}"
        transport = Transport(origin, ConnectionOptions())
        for path in "/a?b=1", "/c":
            response = transport.send(HttpRequest(origin + path, {}, b"", method), SocketHandle())
            assert b"".join(response) == (b"" if method == "HEAD" else b"ok")
        transport.close()
    assert [head.split()[:2] for head in heads] == [
        [method.encode(), p] for p in (b"/a?b=1", b"/c")
    ]
    assert (length in heads[0]) if length else (b"content-length" not in heads[0])


def test_the_handle_says_whether_the_server_may_have_the_request(serve, authority):
    def has_sent(url):
        handle = SocketHandle()
        failure_of(Transport(url, ConnectionOptions()).send, HttpRequest(url, {}, b"{}"), handle)
        handle.detach()
        return handle.has_sent

    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert not has_sent(f"http://127.0.0.1:{unheard.getsockname()[1]}")
    assert not has_sent(serve("Hi", tls=authority[1]).url)
    with raw_server(lambda sock: (read_request(sock), sock.shutdown(socket.SHUT_RDWR))) as port:
        assert has_sent(f"http://127.0.0.1:{port}")


HEADERS = [
    "Content-Length: 3",
    "content-length: 4",
    "Content-Length: -1",
    "Content-Length: 3 ",
    "Transfer-Encoding: chunked",
    "Transfer-Encoding: Chunked",
    "Transfer-Encoding: gzip, chunked",
    "Connection: keep-alive",
    "Connection: Close",
    "X-A: b: c",
    "X-Empty:",
    "X-Folded: a\r\n b",
    "X-Latin: \xe9",
]


@given(st.lists(st.sampled_from(HEADERS), max_size=5), st.sampled_from(["POST", "HEAD"]))
def test_a_head_is_read_just_as_http_client_reads_it(headers, method):
    wire = "\r\n".join(["HTTP/1.1 200 OK", *headers, "", "body"]).encode("latin-1")

    def read_by(kind):
        sock = SimpleNamespace(makefile=lambda mode: io.BufferedReader(io.BytesIO(wire)))
        response = kind(sock, method=method)
        unread = HTTPResponse(sock)
        response.begin()
        state = {name: getattr(response, name) for name in vars(unread)}
        if fields := getattr(response, "fields", None):
            assert fields == _merged(HTTPHeaderDict(response.headers.items()))
        return state | {"fp": response.fp.read(), "headers": response.headers.items(), "msg": 0}

    ours, theirs = read_by(HeadReader), read_by(HTTPResponse)
    if not theirs["chunked"]:
        del ours["chunk_left"], theirs["chunk_left"]
    assert ours == theirs
