"""The ``requests`` adapter for one origin.

Requests go straight to the adapter. A session would add what we must not have: redirects that
carry a key to another origin, a ``.netrc`` entry in place of the key, and a look at the
environment on every call. The overrides do once what the adapter would do for each request.
"""

from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter

from ..options import ConnectionOptions
from ..proxies import address_of
from ..request import split_url
from .pool import interruptible


class _NoTimeout(urllib3.Timeout):
    """Deadlines are the monitor's, so urllib3 need not copy this and time each request."""

    connect_timeout = read_timeout = None

    def clone(self) -> "_NoTimeout":
        return self

    def start_connect(self) -> float:
        return 0


class Adapter(HTTPAdapter):
    def __init__(self, origin: str, proxy: str, options: ConnectionOptions) -> None:
        super().__init__(pool_maxsize=0)
        self.origin, self.proxy = origin, proxy
        self.files_version = options.files_version()
        tls = options.server_context() if origin.startswith("https") else None
        #: The proxy's host and port, if it reads each request and may answer it, as for plain HTTP.
        self.forwarder = address_of(proxy) if proxy.startswith("http") and not tls else None
        proxy_tls = options.proxy_context() if proxy.startswith("https") else None
        manager: Any = self.poolmanager
        if proxy:
            extra: dict[str, Any] = {"proxy_ssl_context": proxy_tls} if proxy_tls else {}
            manager = self.proxy_manager_for(proxy, **extra)
        manager.pool_classes_by_scheme = {
            scheme: interruptible(kind) for scheme, kind in manager.pool_classes_by_scheme.items()
        }
        settings: dict[str, Any] = {}
        if context := tls or proxy_tls:
            # urllib3 writes cert_reqs into the context, which other clients may share.
            settings = {"ssl_context": context, "cert_reqs": context.verify_mode}
        #: The arguments for `send`. The pool has applied the last three. They are for mocks.
        self.arguments: dict[str, Any] = {
            "stream": True,
            "timeout": _NoTimeout(connect=None, read=None),
            "verify": options.verify,
            "cert": options.cert and options.cert.as_given,
            "proxies": options.proxies,
        }
        self.pool: Any = manager.connection_from_url(origin, settings)

    def get_connection_with_tls_context(
        self, request: Any, verify: Any, proxies: Any = None, cert: Any = None
    ) -> Any:
        return self.pool

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Do nothing. The TLS context has the certificates, so no connection need load them."""

    def request_url(self, request: Any, proxies: Any) -> str:
        path = split_url(request.url)[1]
        return self.origin + path if self.forwarder else path

    def build_response(self, req: Any, resp: Any) -> requests.Response:
        response = requests.Response()
        response.status_code, response.reason = resp.status, resp.reason
        response.headers = resp.headers
        response.raw, response.request, response.url = resp, req, req.url
        # The recorder of `responses` saves the text, and would take a stream's for Latin-1.
        response.encoding = "utf-8"
        return response
