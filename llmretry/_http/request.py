"""A request as it is about to be sent."""

import re
from dataclasses import dataclass
from typing import Any

from requests import PreparedRequest
from requests.structures import CaseInsensitiveDict

from .._base.reply import Headers
from .._protocols.requests.body import Body

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_URL = re.compile(r"(https?://)(?:[^/?#]*@)?([^/?#\s]+)/?([^#]*)", re.IGNORECASE)


@dataclass(slots=True, repr=False)  # no repr, because the URL and the headers hold keys
class HttpRequest:
    url: str
    #: With their names in lower case.
    headers: dict[str, str]
    body: Body
    method: str = "POST"
    #: The URL of the proxy that the transport sent it through, with any password.
    proxy: str = ""
    #: Seconds after which a new connection is given up. Without it, only a deadline ends the try.
    connect_timeout: float | None = None


def prepared(outgoing: HttpRequest, *, for_users: bool) -> Any:
    """`outgoing` as ``requests`` holds it. Unless users' code sees it, a quicker dict will do."""
    request: Any = PreparedRequest()
    request.method, request.url = outgoing.method, outgoing.url
    request.headers = (CaseInsensitiveDict if for_users else Headers)(outgoing.headers)
    size = len(outgoing.body)
    if size or outgoing.method not in ("GET", "HEAD"):
        request.body, request.headers["content-length"] = outgoing.body, str(size)
    return request


def whole(body: Body) -> bytes:
    return body if isinstance(body, bytes) else b"".join(body)


def split_url(url: str) -> tuple[str, str]:
    """The origin, and the path with its query. Both are empty if it is no HTTP URL."""
    match = _URL.match(url)
    return (match[1].lower() + match[2], f"/{match[3]}") if match else ("", "")
