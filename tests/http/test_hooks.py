"""What we override or reach for in other libraries is still there, and still used."""

import inspect
from http.client import HTTPResponse

import pytest
import urllib3
from requests.adapters import HTTPAdapter
from urllib3.connection import HTTPConnection

from llmretry._http import response as _response
from llmretry._http.connections.adapter import Adapter, _NoTimeout
from llmretry._http.connections.chunks import Unchunker
from llmretry._http.connections.head import HeadReader
from llmretry._http.connections.pool import IdleConnections, Pool, _Connection
from llmretry._http.options import ConnectionOptions
from llmretry.testing import Status

OVERRIDES = [
    (Adapter, HTTPAdapter, "get_connection_with_tls_context"),
    (Adapter, HTTPAdapter, "cert_verify"),
    (Adapter, HTTPAdapter, "request_url"),
    (Adapter, HTTPAdapter, "build_response"),
    (_NoTimeout, urllib3.Timeout, "clone"),
    (_NoTimeout, urllib3.Timeout, "start_connect"),
    (Pool, urllib3.HTTPConnectionPool, "_put_conn"),
    (_Connection, HTTPConnection, "_new_conn"),
    (_Connection, HTTPConnection, "is_connected"),
    (_Connection, HTTPConnection, "request"),
    (_Connection, HTTPConnection, "putheader"),
    (_Connection, HTTPConnection, "send"),
    (HeadReader, HTTPResponse, "begin"),
    (HeadReader, HTTPResponse, "_read_status"),
]


@pytest.mark.parametrize(("ours", "theirs", "name"), OVERRIDES, ids=[row[2] for row in OVERRIDES])
def test_an_override_is_still_called(serve, monkeypatch, ours, theirs, name):
    assert hasattr(theirs, name), f"{theirs.__name__}.{name} is gone"
    calls, original = [], inspect.getattr_static(ours, name)
    is_property = isinstance(original, property)

    def spy(*args, **kwargs):
        calls.append(name)
        return (original.fget if is_property else original)(*args, **kwargs)

    monkeypatch.setattr(ours, name, property(spy) if is_property else spy)
    assert serve(Status(500), "Hi").client().complete("Hi").text == "Hi"
    assert calls, f"{theirs.__name__} no longer calls {name}"


def test_the_pool_uses_our_queue_and_starts_empty():
    pool = Adapter("http://127.0.0.1:1", "", ConnectionOptions()).pool
    assert isinstance(pool, Pool)
    assert (type(pool.pool), pool.pool.empty()) == (IdleConnections, True)
    assert hasattr(pool, "_get_conn"), "in_cassette() looks for vcrpy's patch of it"


@pytest.fixture
def unchunked(monkeypatch):
    """The reads that our own chunk reader has been given."""
    reads, feed = [], Unchunker.feed
    monkeypatch.setattr(
        Unchunker, "feed", lambda self, data: reads.append(data) or feed(self, data)
    )
    return reads


def test_the_chunk_reader_finds_what_it_reaches_for(serve, unchunked):
    assert serve("Hi").client().complete("Hi").text == "Hi"
    assert unchunked, "urllib3 or http.client has changed inside, and streams are read slowly"


def test_without_it_the_body_is_still_read(serve, unchunked, monkeypatch):
    direct_reads = _response.Response._direct_reads
    monkeypatch.setattr(
        _response.Response, "_direct_reads", lambda self, raw: direct_reads(self, object())
    )
    provider = serve(["a", "b"])
    client = provider.client()
    assert [client.complete("Hi").text for _ in range(2)] == ["ab", "ab"]
    assert (unchunked, provider.requests[1].connection) == ([], 0)
