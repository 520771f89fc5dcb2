import os
import shutil
from pathlib import Path

import pytest
import trustme

import llmretry

from .servers import KEY, llama_cpp, nginx


@pytest.fixture
def llama():
    """A server for this test alone, so that no test depends on what another left in its cache."""
    folder = os.environ.get("LLMRETRY_LLAMA")
    if not folder:
        pytest.skip("LLMRETRY_LLAMA is not set: see tests/real/install.sh")
    with llama_cpp(Path(folder)) as server:
        yield server


@pytest.fixture
def url(request, llama, tmp_path, monkeypatch):
    """The server's own address or, under `both_routes`, also that of a gateway to it."""
    if getattr(request, "param", "direct") == "direct":
        yield llama.url
        return
    if not shutil.which("nginx"):
        pytest.skip("nginx is not installed")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "authority.pem"))
    with nginx(llama.url, tmp_path, authority.issue_cert("127.0.0.1")) as gateway:
        yield gateway


@pytest.fixture(params=["chat", "responses", "anthropic"])
def protocol(request):
    """Each that llama.cpp speaks."""
    return request.param


@pytest.fixture
def connect(protocol, url):
    """Makes a client of the server."""

    def connect(api_key=KEY, **options):
        base_url = url if protocol == "anthropic" else f"{url}/v1"
        options = {"backoff_initial": 0.05, **options}
        client = llmretry.Client(
            "smol", protocol=protocol, base_url=base_url, api_key=api_key, **options
        )
        clients.append(client)
        return client

    clients = []
    yield connect
    for client in clients:
        client.close()
