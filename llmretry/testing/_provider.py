"""The scripted provider's server, and its record of what it was sent."""

import re
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, Self
from urllib.parse import unquote

from .._client import Client
from .._http.socket_handle import shut_down
from .._protocols.base import ProtocolName
from ._batch_apis.batches import ScriptedBatches
from ._batch_apis.routes import serve_batch_api
from ._bedrock import BedrockDialect
from ._dialects import DIALECTS
from ._player import Player
from ._received import ReceivedRequest, receive
from ._steps import Script

# For each cloud: a model that it has, and a path for the base URL that needs no setting.
_CLOUDS = {
    "bedrock": ("anthropic.claude-scripted", ""),
    "vertex": ("claude-scripted", "/v1/projects/scripted/locations/global"),
    "foundry": ("claude-scripted", ""),
}
_BEDROCK_PATH = re.compile(r"/model/([^/]+)/invoke(-with-response-stream)?(\?|$)")


class ScriptedProvider:
    """A provider on a loopback port, which speaks whichever protocol it is asked in.

    :param scripts: One for each request in turn, and the last for all later ones. A function
        stands for the script that it returns for a :class:`ReceivedRequest`.
    :param tls: A server context, to serve HTTPS.
    """

    def __init__(
        self,
        *scripts: Script | Callable[[ReceivedRequest], Script],
        tls: ssl.SSLContext | None = None,
    ) -> None:
        if not scripts:
            raise TypeError("ScriptedProvider needs at least one script")
        #: The requests received so far, in order.
        self.requests: list[ReceivedRequest] = []
        #: The batches made here, and the means to steer them. The scripts answer their rows too.
        self.batches = ScriptedBatches(self._script_for)
        self._scripts = scripts
        self._tls = tls
        self._changed = threading.Condition()
        self._closed = False
        self._served: dict[threading.Thread, socket.socket] = {}
        self._clients: list[Client] = []
        self._script_error: Exception | None = None
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._address = self._listener.getsockname()
        #: Serves as ``base_url`` for every protocol and cloud.
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._address[1]}"
        self._acceptor = threading.Thread(target=self._accept, name="scripted", daemon=True)
        self._acceptor.start()

    def client(
        self,
        protocol: ProtocolName | Literal["bedrock", "vertex", "foundry"] = "chat",
        **options: Any,
    ) -> Client:
        """A real client for this provider. Its backoff is a millisecond, unless you set it.

        A cloud's client has a made-up key and calls Claude, unless you set ``model``.
        """
        options = {"backoff_initial": 0.001, **options}
        if protocol in _CLOUDS:
            model, path = _CLOUDS[protocol]
            options = {"base_url": self.url + path, "api_key": "scripted-key", **options}
            model = options.get("model", model).removeprefix(f"{protocol}:")
            options["model"] = f"{protocol}:{model}"
        else:
            options = {"model": "scripted", "base_url": self.url, "protocol": protocol, **options}
        client = Client(**options)
        self._clients.append(client)
        return client

    def wait_for_requests(self, count: int = 1, timeout: float = 5) -> ReceivedRequest:
        """Block until ``count`` requests have come, and return the last of those."""
        with self._changed:
            if not self._changed.wait_for(lambda: len(self.requests) >= count, timeout):
                raise TimeoutError(f"{len(self.requests)} of {count} requests came")
            return self.requests[count - 1]

    def close(self) -> None:
        """Stop serving, and close the clients made here. Raises what a script function raised."""
        if self._closed:
            return
        self._closed = True
        for client in self._clients:
            client.close()
        socket.create_connection(self._address).close()  # wakes the acceptor
        self._acceptor.join()
        self._listener.close()
        with self._changed:
            served = dict(self._served)
            for sock in served.values():
                with suppress(OSError):
                    shut_down(sock)
        for thread in served:
            thread.join(1)
        if self._script_error:
            raise self._script_error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _accept(self) -> None:
        number = 0
        while True:
            sock, _ = self._listener.accept()
            if self._closed:
                sock.close()
                return
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                try:
                    sock = self._tls.wrap_socket(sock, True, do_handshake_on_connect=False)
                except OSError:
                    continue
            thread = threading.Thread(
                target=self._serve, args=(sock, number), name="scripted", daemon=True
            )
            with self._changed:
                self._served[thread] = sock
            thread.start()
            number += 1

    def _serve(self, sock: socket.socket, connection: int) -> None:
        try:
            with sock.makefile("rb") as file:
                while (request := receive(file, connection)) and self._answer(sock, request):
                    pass
        except OSError:
            pass
        except Exception as error:
            self._script_error = self._script_error or error
        finally:
            with self._changed:
                del self._served[threading.current_thread()]
                sock.close()

    def _script_for(self, request: ReceivedRequest) -> tuple[int, Script]:
        """Record a request. Returns its number and its script."""
        with self._changed:
            number = len(self.requests)
            self.requests.append(request)
            self._changed.notify_all()
        given = self._scripts[min(number, len(self._scripts) - 1)]
        return number, given(request) if callable(given) else given

    def _answer(self, sock: socket.socket, request: ReceivedRequest) -> bool:
        if (is_reusable := serve_batch_api(self.batches, self.url, sock, request)) is not None:
            return is_reusable
        if not request.body:
            return False
        number, script = self._script_for(request)
        dialect = DIALECTS[request.protocol](request.json.get("model", "scripted"), number)
        streaming = bool(request.json.get("stream")) or ":streamGenerateContent" in request.path
        if invoked := _BEDROCK_PATH.search(request.path):
            dialect, streaming = BedrockDialect(unquote(invoked[1]), number), bool(invoked[2])
        try:
            return Player(sock, dialect, streaming=streaming).play(script)
        except OSError:
            if not self._closed:
                request.hung_up.set()
            return False
