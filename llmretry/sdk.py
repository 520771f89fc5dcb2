"""Our deadlines and retries underneath the official OpenAI, Anthropic and Google SDKs."""

import re
from collections.abc import Iterator, Mapping
from typing import Unpack

import httpx2

from ._base.errors import LLMError, Timeout
from ._base.policy import POLICY_FIELDS, PolicyOptions, check_names
from ._base.threads import PerProcess
from ._call.runner import OnEvent, checked_on_event
from ._http.auth import authorize
from ._http.options import Auth, Cert, ConnectionOptions, Proxies, Verify
from ._http.proxies import proxy_for
from ._http.request import HttpRequest, whole
from ._protocols.framing.joiner import object_in
from ._relay.relay import BodyStream, Relay
from ._relay.request import RelayedRequest, route_of

__all__ = ["http_client"]


def http_client(
    *,
    on_event: OnEvent | None = None,
    progress: bool = False,
    verify: Verify = True,
    cert: Cert | None = None,
    proxies: Proxies | None = None,
    auth: Auth | None = None,
    **policy: Unpack[PolicyOptions],
) -> httpx2.Client:
    """An HTTP client to give to an SDK. Its arguments mean what they do for a ``Client``. ::

        client = openai.OpenAI(http_client=http_client(start_timeout=20))

    Generations and embeddings go through llmretry's retry loop. Any other request is sent once.
    """
    check_names(policy, POLICY_FIELDS, "option")
    on_event = checked_on_event(on_event)
    options = ConnectionOptions(verify, cert, proxies, auth)
    transport = _Transport(Relay(options, policy, on_event, progress), options)
    return httpx2.Client(transport=transport, follow_redirects=True)  # as the SDKs' own clients do


class _Transport(httpx2.BaseTransport):
    def __init__(self, relay: Relay, options: ConnectionOptions) -> None:
        self._relay = relay
        self._options = options
        self._direct: PerProcess[dict[object, httpx2.HTTPTransport]] = PerProcess(dict)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        origin = request.url.scheme, request.url.netloc
        # A redirect inherits the extensions, so this tells one that has left the first origin.
        if request.extensions.setdefault("llmretry_origin", origin) != origin:
            return self._send_once(request, self._options.elsewhere())
        if ours := _relayed(request):
            return self._send_relayed(ours, request.extensions.get("timeout", {}).get("read"))
        return self._send_once(request, self._options)

    def close(self) -> None:
        self._relay.close()
        for transport in list((self._direct.take() or {}).values()):
            transport.close()

    def _send_relayed(self, ours: RelayedRequest, timeout: float | None) -> httpx2.Response:
        headers = ours.outgoing.headers
        if not headers.get("authorization", "").startswith("AWS4"):  # which signs the headers
            # A compressing proxy would hold a stream's events back.
            headers["accept-encoding"] = "identity" if ours.streaming else "gzip"
        status, received, body = self._relay.answer(ours, timeout)
        stream = httpx2.ByteStream(body) if isinstance(body, bytes) else _Body(body)
        return httpx2.Response(status, headers=_raw_response(received), stream=stream)

    def _send_once(self, request: httpx2.Request, options: ConnectionOptions) -> httpx2.Response:
        """Send it as the SDK's own client would, but with our certificates, proxies and auth."""
        if options.auth:
            outgoing = _outgoing(request)
            authorize(outgoing, options.auth)
            outgoing.headers.pop("content-length", None)
            request = httpx2.Request(
                outgoing.method,
                outgoing.url,
                headers=_raw(outgoing.headers),
                content=whole(outgoing.body),
                extensions=request.extensions,
            )
        proxy = proxy_for(f"{request.url.scheme}://{request.url.netloc.decode()}", options.proxies)
        direct, key = self._direct.get(), (proxy, options is self._options)
        transport = direct.get(key) or direct.setdefault(key, _direct_transport(proxy, options))
        return transport.handle_request(request)


def _direct_transport(proxy: str, options: ConnectionOptions) -> httpx2.HTTPTransport:
    proxy_tls = options.proxy_context() if proxy.startswith("https") else None
    return httpx2.HTTPTransport(
        verify=options.server_context(),
        proxy=httpx2.Proxy(proxy, ssl_context=proxy_tls) if proxy else None,
        limits=httpx2.Limits(max_connections=1000, max_keepalive_connections=100),  # the SDKs' own
    )


def _relayed(request: httpx2.Request) -> RelayedRequest | None:
    """The request for the runner, if it is a generation or an embedding."""
    route = route_of(request.method, request.url.path)
    if route is None or (document := object_in(request.read())) is None:
        return None
    return RelayedRequest(_outgoing(request), document, route)


def _outgoing(request: httpx2.Request) -> HttpRequest:
    headers: dict[str, str] = {}
    for raw_name, raw_value in request.headers.raw:
        # Latin-1 turns back into the same bytes, whatever encoding the SDK wrote them in.
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    headers.pop("transfer-encoding", None)
    return HttpRequest(str(request.url), headers, request.read(), request.method)


def _raw_response(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    """The transport joins repeated headers, but a cookie jar needs each cookie by itself."""
    if "set-cookie" not in headers:
        return _raw(headers)
    cookies = re.split(r", (?=[^\s;,=]+=)", headers["set-cookie"])
    others = [pair for pair in _raw(headers) if pair[0] != b"set-cookie"]
    return others + [(b"set-cookie", cookie.encode("latin-1")) for cookie in cookies]


def _raw(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers.items()]


class _Body(httpx2.SyncByteStream):
    def __init__(self, body: BodyStream) -> None:
        self._body = body

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._body
        except LLMError as error:
            # The SDKs turn these two into their own errors, and keep ours as the cause's cause.
            kind = httpx2.ReadTimeout if isinstance(error, Timeout) else httpx2.ReadError
            raise kind(str(error)) from error

    def close(self) -> None:
        self._body.close()
