"""llama.cpp, and nginx in front of it."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from string import Template

import requests

from tests.support import PATIENCE, eventually

HERE = Path(__file__).parent
KEY = "test-key"
CONTEXT_SIZE = 1024


class Llama:
    """A llama.cpp server that can be frozen, killed and started again at the same address."""

    def __init__(self, folder, port):
        self._folder, self._port = folder, port
        self.url = f"http://127.0.0.1:{port}"

    def start(self):
        """Returns at once. The server first refuses connections, and then answers 503 a while."""
        command = [
            self._folder / "env/bin/llama-server",
            *("--model", self._folder / "smol.gguf", "--alias", "smol"),
            *("--chat-template-file", HERE / "chat.jinja", "--ctx-size", str(CONTEXT_SIZE)),
            *("--host", "127.0.0.1", "--port", str(self._port), "--api-key", KEY),
            *("--threads", "1", "--parallel", "1", "--cache-ram", "0", "--offline", "--no-ui"),
        ]
        one_thread = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
        self._process = subprocess.Popen(command, env=os.environ | one_thread)

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def is_ready(self):
        assert self._process.poll() is None, "llama-server has ended"
        try:
            return self._get("/health").ok
        except requests.ConnectionError:
            return False

    def is_generating(self):
        return self._slot()["is_processing"]

    def tokens_made(self):
        """For the latest request."""
        return self._slot()["next_token"][0]["n_decoded"]

    def _slot(self):
        return self._get("/slots").json()[0]

    def _get(self, path):
        return requests.get(self.url + path, headers={"x-api-key": KEY}, timeout=PATIENCE)


@contextmanager
def llama_cpp(folder):
    """Yields a `Llama` that has loaded its model."""
    with reserved_port() as port:
        server = Llama(folder, port)
        server.start()
        try:
            eventually(server.is_ready)
            yield server
        finally:
            server.kill()


@contextmanager
def nginx(upstream, folder, certificate):
    """Serve `upstream` over TLS. Yields the URL."""
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    template = Template((HERE / "nginx.conf").read_text())
    with reserved_port() as port:
        (folder / "nginx.conf").write_text(template.substitute(port=port, upstream=upstream))
        with subprocess.Popen(
            ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        ) as server:
            try:
                eventually((folder / "nginx.pid").exists)  # which it writes once it listens
                yield f"https://127.0.0.1:{port}"
            finally:
                server.kill()


@contextmanager
def reserved_port():
    """Hold a port, without listening, for a server that takes no socket from us.

    The system gives it to nobody else, and refuses connections to it while that server is down.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
