"""The exceptions of requests, urllib3, http.client and ssl, turned into ours."""

import re
import ssl
from http.client import BadStatusLine, HTTPException, IncompleteRead, LineTooLong
from urllib.parse import unquote, urlsplit

from requests.exceptions import InvalidSchema, InvalidURL, ProxyError, RequestException
from urllib3.exceptions import DecodeError, HTTPError, LocationValueError
from urllib3.util.ssl_match_hostname import CertificateError

from .._base.errors import ConfigError, ConnectionFailed, LLMError, ProtocolError, TruncatedStream
from .proxies import address_of

FAILURES = (OSError, HTTPException, HTTPError)  # those of requests are OSErrors


def translated(error: BaseException, proxy: str) -> LLMError:
    """Our error for one of theirs, which is dropped because it holds the request and its key."""
    chain = [error]
    while len(chain) < 10 and (cause := _cause_of(chain[-1])):
        chain.append(cause)

    def has(*kinds: type[BaseException]) -> bool:
        return any(isinstance(link, kinds) for link in chain)

    root = chain[-1]
    said = _without_secrets(str(root), proxy)
    tls_reason = f"{getattr(root, 'reason', '')}" if isinstance(root, ssl.SSLError) else ""
    direction = "to" if has(ProxyError) and not said.startswith("Tunnel") else "through"
    way = f" {direction} the proxy {address_of(proxy)}" if proxy else ""
    ours: LLMError
    if has(InvalidURL, InvalidSchema, LocationValueError):
        return ConfigError(f"The URL{way} cannot be used. Check its host and port.")
    if has(ssl.SSLCertVerificationError, CertificateError):
        ours = ConnectionFailed(
            f"A certificate was refused on the connection{way}: {said}. To trust a private "
            "authority, give its file as verify, or in REQUESTS_CA_BUNDLE.",
            transient=False,
        )
    elif re.search("ALERT_(.*CERTIFICATE|UNKNOWN_CA|ACCESS_DENIED|HANDSHAKE_FAILURE)", tls_reason):
        # Before TLS 1.3, a server that misses a client certificate says only "handshake failure".
        ours = ConnectionFailed(
            f"The server refused the TLS connection{way}: {said}. "
            "Check cert, as it may need a client certificate or another one.",
            transient=False,
        )
    elif re.search("VERSION|CERTIFICATE|PROTOCOL$", tls_reason):
        ours = ConnectionFailed(f"TLS{way} failed: {said}. Check base_url.", transient=False)
    elif has(IncompleteRead):
        ours = TruncatedStream(
            f"The connection{way} closed in the middle of the response. Try again."
        )
    elif has(DecodeError):
        ours = ProtocolError("The response does not decompress. Check the gateway or proxy.")
    elif has(BadStatusLine, LineTooLong) and not isinstance(root, ConnectionError):
        ours = ProtocolError(f"What came back{way} is not HTTP. Check base_url.")
    else:
        ours = ConnectionFailed(
            f"The connection{way} failed: {said}. "
            f"Check {'the proxy' if proxy else 'base_url'} and the network.",
            transient=not re.match(r"Tunnel connection failed: 40[0-7]", said),
        )
    if isinstance(root, OSError) and not isinstance(root, RequestException) and said == str(root):
        ours.__cause__ = root.with_traceback(None)
    return ours


def _cause_of(error: BaseException) -> BaseException | None:
    causes = (error.__cause__, getattr(error, "reason", None), *error.args)
    return next((cause for cause in causes if isinstance(cause, BaseException)), None)


def without_queries(text: str) -> str:
    return re.sub(r"\?\S+", "?...", text)


def _without_secrets(text: str, proxy: str) -> str:
    """`text` without any URL's query or credentials, or the proxy's password."""
    text = re.sub(r"//[^\s/]*@", "//", without_queries(text))
    if password := urlsplit(proxy).password:
        for form in password, unquote(password):
            text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", "[redacted]", text)
    return text
