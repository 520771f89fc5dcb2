"""verify, cert and proxies."""

import os
import pickle
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import closing

import pytest
from cryptography.hazmat.primitives import serialization
from urllib3.exceptions import InsecureRequestWarning

import llmretry
from llmretry import Client, ConfigError
from llmretry._http.options import ConnectionOptions
from llmretry._http.proxies import checked_proxies, proxy_for
from llmretry._http.request import HttpRequest
from llmretry._http.socket_handle import SocketHandle
from llmretry._http.transport import Transport
from llmretry.testing import Stall, Status

from ..support import PATIENCE, chunk, failure_of, raw_server, read_request, sse
from .pki import Pki
from .servers import LONG_PROMPT, everything_in, proxy


@pytest.fixture
def who(pki):
    """Makes clients of a server that answers with the name in their certificate."""
    context = pki.server()

    def handle(sock):
        with context.wrap_socket(sock.dup(), server_side=True) as secure:
            names = dict(part[0] for part in (secure.getpeercert() or {}).get("subject", ()))
            body = sse(chunk(names.get("commonName", "nobody")), "[DONE]")
            while secure.recv(1 << 16):
                secure.sendall(
                    b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
                )

    with raw_server(handle) as port:
        url = f"https://127.0.0.1:{port}"
        yield lambda verify=pki.authority, **options: Client(
            "m", protocol="chat", base_url=url, verify=verify, max_retries=0, **options
        )


@pytest.fixture
def dead_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


@pytest.mark.parametrize("form", [str, lambda path: path, os.path.relpath])
def test_verify_takes_a_file(pki, who, form, monkeypatch):
    monkeypatch.chdir(pki.folder.parent)
    client = who(verify=form(pki.authority))
    monkeypatch.chdir(pki.folder)
    assert client.complete("Hi").text == "nobody"


def file_by_hash(pki):
    """As ``openssl rehash`` does, which Windows lacks."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    name = subprocess.check_output(["openssl", "x509", "-noout", "-hash", "-in", pki.authority])
    shutil.copy(pki.authority, pki.folder / f"{name.decode().strip()}.0")


def test_verify_takes_a_directory(pki, who):
    file_by_hash(pki)
    assert who(verify=pki.folder).complete("Hi").text == "nobody"


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_the_variables_of_the_sdks_are_trusted_too(serve, tls, pki, who, monkeypatch, variable):
    value = str(pki.authority)
    if variable == "SSL_CERT_DIR":
        file_by_hash(pki)
        value = f"missing{os.pathsep}{pki.folder}"
    monkeypatch.setenv(variable, value)
    assert who(verify=True).complete("Hi").text == "nobody"
    assert serve("Hi", tls=tls).client().complete("Hi").text == "Hi"


def test_verify_replaces_the_usual_authorities(serve, tls, pki):
    error = failure_of(serve("Hi", tls=tls).client(verify=pki.authority).complete, "Hi")
    assert (type(error), error.transient) == (llmretry.ConnectionFailed, False)


def test_an_unchecked_client_does_not_weaken_another(who):
    with pytest.warns(InsecureRequestWarning):
        assert who(verify=False).complete("Hi").text == "nobody"
    assert "certificate" in str(failure_of(who(verify=True).complete, "Hi"))


def test_each_client_shows_its_own_certificate(pki, who):
    clients = [who(), who(cert=pki.pair("alice")), who(cert=str(pki.single("bob"))), who()]
    for _ in range(2):
        names = [client.complete("Hi").text for client in clients]
        assert names == ["nobody", "alice", "bob", "nobody"]


def test_a_renewed_certificate_is_used_once_it_is_whole(pki, who):
    old, new = pki.pair("old"), pki.pair("new")
    client = who(cert=old)
    names = [client.complete("Hi").text]
    for source, target in zip(new, old, strict=True):
        source.replace(target)
        names.append(client.complete("Hi").text)
    assert names == ["old", "old", "new"]


def test_the_options_pickle_and_show_no_secret(pki, who):
    options = {"proxies": {"http": "http://me:hunter2@127.0.0.1:1"}, "auth": ("me", "hunter2")}
    client = who(cert=pki.pair("alice"), **options)
    client.complete("Hi")
    assert pickle.loads(pickle.dumps(client)).complete("Hi").text == "alice"
    assert "hunter2" not in repr(client) + repr(ConnectionOptions(**options))


@pytest.mark.parametrize("is_foreign", [False, True], ids=["none", "another authority's"])
@pytest.mark.parametrize("version", ["TLSv1_2", "TLSv1_3"])
def test_a_server_that_wants_a_certificate_says_so(pki, tmp_path, is_foreign, version):
    context = pki.server(requires_cert=True)
    context.maximum_version = ssl.TLSVersion[version]

    def handle(sock):
        with context.wrap_socket(sock.dup(), True, do_handshake_on_connect=False) as secure:
            secure.do_handshake()  # `sock` stays open, so no reset overtakes the alert

    cert = Pki(tmp_path / "other").pair("eve") if is_foreign else None
    with raw_server(handle) as port:
        url = f"https://127.0.0.1:{port}"
        client = Client("m", protocol="chat", base_url=url, verify=pki.authority, cert=cert)
        error = failure_of(client.complete, "Hi")
    assert (type(error), error.attempt) == (llmretry.ConnectionFailed, 1)
    assert "Check cert" in str(error)


def test_a_refusal_is_read_even_if_it_cuts_an_upload_short(pki, serve):
    client = serve("Hi", tls=pki.server(requires_cert=True)).client(verify=pki.authority)
    assert "Check cert" in str(failure_of(client.complete, LONG_PROMPT))


def test_an_encrypted_key_is_refused_without_a_prompt(pki, who):
    cert, key = pki.pair("alice")
    key.write_bytes(
        serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"password"),
        )
    )
    with pytest.raises(ConfigError, match=r"alice\.key is encrypted"):
        who(cert=(cert, key))


def test_a_key_of_another_certificate_is_refused(pki, who):
    with pytest.raises(ConfigError, match="the key that belongs to it"):
        who(cert=(pki.pair("alice")[0], pki.pair("bob")[1]))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"verify": ""}, "verify must be"),
        ({"verify": 0}, "verify must be"),
        ({"verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, "verify must be"),
        ({"verify": "gone.pem"}, r"gone\.pem: No such file.*verify"),
        ({"verify": __file__}, "not a PEM file"),
        ({"cert": "gone.pem"}, r"gone\.pem: No such file"),
        ({"cert": ("a", "b", "hunter2")}, "pair of paths"),
        ({"cert": "-----BEGIN PRIVATE KEY-----hunter2"}, "path of a PEM file"),
        ({"proxies": "http://me:hunter2@proxy"}, "must be a dict"),
        ({"proxies": {"https://": "http://proxy"}}, "Each key"),
        ({"proxies": {"https_proxy": "http://proxy"}}, "Each key"),
        ({"proxies": {"https": 3128}}, "Each value"),
        ({"proxies": {"https": "ftp://me:hunter2@proxy"}}, "proxy's URL"),
        ({"proxies": {"https": "http://me:hunter2@proxy:port"}}, "proxy's URL"),
        ({"proxies": {"https": "http://me:1/hunter2@proxy"}}, "percent-encoded"),
        ({"auth": "hunter2"}, "auth must be"),
        ({"auth": ("me", None)}, "auth must be"),
        ({"auth": ("me", "hunter2\u20ac")}, "Latin-1"),
    ],
)
def test_a_bad_value_is_refused_when_the_client_is_made(options, words):
    with pytest.raises(ConfigError, match=words) as caught:
        Client("m", protocol="chat", base_url="https://127.0.0.1:1", **options)
    assert "hunter2" not in str(caught.value)


def test_a_fallback_elsewhere_gets_no_credentials_and_is_always_checked(pki, who, tls, authority):
    proxies = {"all": "http://127.0.0.1:1"}
    other = ConnectionOptions(pki.authority, pki.pair("a"), proxies, ("me", "pw")).elsewhere()
    assert (other.cert, other.auth, other.proxies) == (None, None, proxies)
    assert len(other.server_context().get_ca_certs()) == 2  # the usual one, and the private one
    assert ConnectionOptions(False).elsewhere().server_context().verify_mode == ssl.CERT_REQUIRED


@pytest.mark.parametrize(
    ("proxies", "chosen"),
    [
        ({}, "http://environment"),
        ({"http": "http://a"}, "http://environment"),
        ({"HTTPS": "a:3128"}, "http://a:3128"),
        ({"all": "http://a"}, "http://a"),
        ({"all": "http://a", "https": "http://b"}, "http://b"),
        ({"https": "http://a", "https://llm.example": "http://b"}, "http://b"),
        ({"https://other.example": "http://a"}, "http://environment"),
        ({"https": None}, ""),
        ({"all": "http://a", "https": ""}, ""),
        ({"no_proxy": "example"}, ""),
        ({"https": "http://a", "no_proxy": "other, llm.example"}, ""),
    ],
)
def test_which_proxy_is_chosen(monkeypatch, proxies, chosen):
    monkeypatch.setenv("HTTPS_PROXY", "environment")
    monkeypatch.setenv("ALL_PROXY", "http://last")
    assert proxy_for("https://llm.example:8443", checked_proxies(proxies)) == chosen


@pytest.mark.parametrize("secure_proxy", [False, True], ids=["http proxy", "https proxy"])
def test_deadlines_and_cancel_hold_through_all_four(pki, serve, secure_proxy):
    provider = serve(["Hi", Stall()], tls=pki.server(requires_cert=True))
    with proxy(pki.server() if secure_proxy else None) as (url, heads):
        client = provider.client(
            verify=pki.authority, cert=pki.pair("a"), proxies={"https": url}, auth=("me", "pw")
        )
        stalled = client.with_options(idle_timeout=0.2).stream("Hi")
        assert type(failure_of(stalled.result)) is llmretry.IdleTimeout
        cancelled = client.stream("Hi")
        next(cancelled.text())
        cancelled.cancel()
        assert all(request.hung_up.wait(PATIENCE) for request in provider.requests)
    assert len(heads) == len(provider.requests) == 2


def test_an_https_proxy_is_not_shown_the_certificate(pki, who):
    context, shown, seen = pki.server(), [], threading.Event()

    def handle(sock):
        with context.wrap_socket(sock.dup(), server_side=True) as secure:
            shown.append(secure.getpeercert())
            seen.set()
            read_request(secure)
            secure.sendall(b"HTTP/1.1 407 Not hunter2\r\n\r\n")

    with raw_server(handle) as port:
        client = who(cert=pki.pair("a"), proxies={"all": f"https://me:hunter2@127.0.0.1:{port}"})
        error = failure_of(client.complete, "Hi")
    assert (seen.wait(PATIENCE), shown, error.transient) == (True, [None], False)
    assert f"through the proxy 127.0.0.1:{port}" in str(error)
    assert "hunter2" not in everything_in(error)


def test_plain_http_goes_through_an_https_proxy(pki, serve, dead_port):
    forwarder = serve("proxied", tls=pki.server())
    url, proxies = f"http://127.0.0.1:{dead_port}", {"http": forwarder.url}
    client = forwarder.client(base_url=url, verify=pki.authority, proxies=proxies)
    assert client.complete("Hi").text == "proxied"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_dead_proxy_is_named_and_no_secret_is(dead_port, scheme):
    address = f"127.0.0.1:{dead_port}"
    url, proxies = f"{scheme}://127.0.0.1:1?key=hunter2", {"all": f"http://me:hunter2@{address}"}
    client = Client("m", protocol="chat", base_url=url, proxies=proxies, max_retries=0)
    error = failure_of(client.complete, "Hi")
    assert f"the proxy {address} failed" in str(error)
    assert "hunter2" not in everything_in(error)


def test_a_response_names_the_proxy_that_forwarded_it(serve, dead_port):
    forwarder, url = serve(Status(502)), f"http://127.0.0.1:{dead_port}"
    options = ConnectionOptions(proxies={"http": forwarder.url.replace("//", "//me:hunter2@")})
    outgoing = HttpRequest(f"{url}/chat/completions", {}, b'{"messages": []}')
    with closing(Transport(url, options).send(outgoing, SocketHandle())) as response:
        assert (response.status, f"http://{response.forwarder}") == (502, forwarder.url)
    assert "proxy-authorization" in forwarder.requests[0].headers
