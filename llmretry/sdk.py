"""Our deadlines, retries and failover underneath the official OpenAI, Anthropic and Google SDKs."""

import re
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from http.cookiejar import CookieJar
from typing import Any, Self, Unpack

import httpx2

from ._base.errors import LLMError
from ._base.policy import POLICY_FIELDS, PolicyOptions, check_names
from ._base.threads import PerProcess
from ._call.runner import OnEvent, checked_on_event
from ._client import Client, MemoryPlace, Priority, with_models
from ._http.auth import authorize
from ._http.options import Auth, Cert, ConnectionOptions, Proxies, Verify
from ._http.proxies import proxy_for
from ._http.request import HttpRequest, split_url, whole
from ._relay.failures import Break, ErrorResponse, Failure, break_of
from ._relay.models import Models
from ._relay.relay import BodyStream, Relay
from ._relay.request import SdkRequest, account_of, is_relayed, sdk_request

__all__ = ["http_client"]

# What the OpenAI and Anthropic SDKs pass on when their user has given no timeout.
_SDK_DEFAULT = httpx2.Timeout(600, connect=5)
_NOT_GIVEN = _SDK_DEFAULT.as_dict()
_MOST_COOKIE_JARS = 1024


def http_client(
    *,
    fallbacks: Sequence[Client | str] = (),
    replicas: Sequence[Client | str] = (),
    name: str | None = None,
    memory: MemoryPlace = None,
    requests_per_minute: float | None = None,
    tokens_per_minute: float | None = None,
    priority: Priority = None,
    prices: Mapping[str, float] | None = None,
    on_event: OnEvent | None = None,
    progress: bool = False,
    verify: Verify = True,
    cert: Cert | None = None,
    proxies: Proxies | None = None,
    auth: Auth | None = None,
    **policy: Unpack[PolicyOptions],
) -> httpx2.Client:
    """An HTTP client to give to an SDK. Its arguments mean what they do for a ``Client``. ::

        client = openai.OpenAI(http_client=http_client(fallbacks=["azure:my-deployment"]))

    The SDK's ``timeout`` holds, and so does its ``max_retries`` unless one is given here.
    Generations and embeddings go through llmretry. Any other request is sent as it is.
    """
    check_names(policy, POLICY_FIELDS, "option")
    options = {
        "fallbacks": fallbacks,
        "replicas": replicas,
        "name": name,
        "memory": memory,
        "requests_per_minute": requests_per_minute,
        "tokens_per_minute": tokens_per_minute,
        "priority": priority,
        "prices": prices,
        **policy,
    }
    connection = ConnectionOptions(verify, cert, proxies, auth)
    relay = Relay(Models(connection, with_models(options)), checked_on_event(on_event), progress)
    return _SharedClient(
        transport=_Transport(relay, connection),
        cookies=_GivenCookies(),
        timeout=_SDK_DEFAULT,
        follow_redirects=True,  # as the SDKs' own clients do
    )


class _SharedClient(httpx2.Client):
    """Stays usable after `close`, which drops only idle connections, as SDK objects share it."""

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class _GivenCookies(CookieJar):
    """Holds only what the user puts in. The transport keeps a server's cookies apart, by key."""

    def extract_cookies(self, response: Any, request: Any) -> None:
        pass

    def __deepcopy__(self, memo: object) -> "_GivenCookies":
        jar = _GivenCookies()
        for cookie in self:
            jar.set_cookie(cookie)
        return jar


class _Transport(httpx2.BaseTransport):
    def __init__(self, relay: Relay, options: ConnectionOptions) -> None:
        self._relay = relay
        self._options = options
        self._direct: PerProcess[dict[object, _Direct]] = PerProcess(dict)
        self._cookies_of = lru_cache(_MOST_COOKIE_JARS)(lambda account: httpx2.Cookies())
        self._has_cookies = False

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of the client shares the connections, and what was learned."""
        return self

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if self._has_cookies:
            self._jar_for(request).set_cookie_header(request)
        response = self._send(request)
        if "set-cookie" in response.headers:
            self._has_cookies, response.request = True, request
            self._jar_for(request).extract_cookies(response)
        return response

    def close(self) -> None:
        self._relay.models.close()
        self._direct.take()

    def _jar_for(self, request: httpx2.Request) -> httpx2.Cookies:
        query = {name.lower(): value for name, value in request.url.params.items()}
        return self._cookies_of((account_of(_headers_of(request)), account_of(query)))

    def _send(self, request: httpx2.Request) -> httpx2.Response:
        url = str(request.url)
        origin = split_url(url)[0]
        # A redirect keeps the request's extensions, so this spots one that goes to another origin.
        if request.extensions.setdefault("llmretry_origin", origin) != origin:
            return self._send_once(request, self._options.elsewhere())
        if is_relayed(request.method, url) and (ours := sdk_request(_outgoing(request, url))):
            return self._send_relayed(request, ours)
        return self._send_once(request, self._options)

    def _send_relayed(self, request: httpx2.Request, ours: SdkRequest) -> httpx2.Response:
        if not ours.is_signed:  # a compressing proxy would hold a stream's events back
            ours.written.headers["accept-encoding"] = "identity" if ours.streaming else "gzip"
        timeouts = request.extensions.get("timeout", _NOT_GIVEN)
        ours.written.connect_timeout = timeouts.get("connect")
        outcome = self._relay.answer(ours, None if timeouts == _NOT_GIVEN else timeouts.get("read"))
        if isinstance(outcome, Failure):
            return _failed(request, ours, outcome)
        status, headers, body = outcome
        stream = httpx2.ByteStream(body) if isinstance(body, bytes) else _Body(body)
        return httpx2.Response(status, headers=_raw_response(headers), stream=stream)

    def _send_once(self, request: httpx2.Request, options: ConnectionOptions) -> httpx2.Response:
        """Send it as the SDK's own client would, but with our certificates, proxies and auth."""
        if options.auth:
            outgoing = _outgoing(request, str(request.url))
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
        known, key = self._direct.get(), (proxy, options is self._options)
        direct = known.get(key) or known.setdefault(key, _Direct(proxy, options))
        response = direct.transport.handle_request(request)
        response.extensions["llmretry_connections"] = direct
        return response


class _Direct:
    """The connections for requests that are not relayed. They close when nothing holds this.

    Each response holds it, so that closing the client does not cut another thread's download.
    """

    def __init__(self, proxy: str, options: ConnectionOptions) -> None:
        proxy_tls = options.proxy_context() if proxy.startswith("https") else None
        self.transport = httpx2.HTTPTransport(
            verify=options.server_context(),
            proxy=httpx2.Proxy(proxy, ssl_context=proxy_tls) if proxy else None,
            limits=httpx2.Limits(max_connections=1000, max_keepalive_connections=100),  # the SDKs'
        )
        weakref.finalize(self, self.transport.close).atexit = False


def _failed(request: httpx2.Request, ours: SdkRequest, failure: Failure) -> httpx2.Response:
    """Have the SDK raise its own error for `failure`, and try again only if it may."""
    error, form, may_retry = failure
    advice = {"x-should-retry": "true" if may_retry else "false"}
    if isinstance(form, ErrorResponse):
        headers = _raw_response({**form.headers, **advice})
        return httpx2.Response(form.status, headers=headers, stream=httpx2.ByteStream(form.body))
    raised = _as_httpxs(form, error) if form else error
    if may_retry or "x-stainless-lang" not in request.headers:
        raise raised
    # The OpenAI and Anthropic SDKs would retry what a transport raises. OpenAI's lets its own
    # exceptions through. Anthropic's does not retry a failure while it reads the body.
    if ours.protocol != "anthropic":
        raise _as_the_sdks("openai", raised, request)
    if not ours.streaming:
        return httpx2.Response(200, headers=advice, stream=_Failing(raised))
    # A streamed 200 would raise only in the user's loop. An error's body is read at once.
    own = _as_the_sdks("anthropic", raised, request)
    return httpx2.Response(502, headers=advice, stream=_Failing(own))


def _as_the_sdks(package: str, error: Exception, request: httpx2.Request) -> Exception:
    sdk = sys.modules.get(package)
    if sdk is None or not isinstance(error, httpx2.TransportError):
        return error
    is_timeout = isinstance(error, httpx2.TimeoutException)
    own: Exception = (sdk.APITimeoutError if is_timeout else sdk.APIConnectionError)(
        request=request
    )
    own.__cause__ = error
    return own


def _as_httpxs(form: Break, error: Exception) -> Exception:
    theirs: Exception = getattr(httpx2, form.value)(str(error))
    theirs.__cause__ = error
    return theirs


def _outgoing(request: httpx2.Request, url: str) -> HttpRequest:
    return HttpRequest(url, _headers_of(request), request.read(), request.method)


def _headers_of(request: httpx2.Request) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in request.headers.raw:
        # Latin-1 turns back into the same bytes, whatever encoding the SDK wrote them in.
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    headers.pop("transfer-encoding", None)
    return headers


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
            raise _as_httpxs(break_of(error), error) from error

    def close(self) -> None:
        self._body.close()


class _Failing(httpx2.SyncByteStream):
    def __init__(self, error: Exception) -> None:
        self._error = error

    def __iter__(self) -> Iterator[bytes]:
        raise self._error
