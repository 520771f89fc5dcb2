"""Base URLs, and the settings in the environment that go into them."""

import os
import re
from collections.abc import Mapping
from urllib.parse import SplitResult, quote, urlsplit

from .._base.errors import ConfigError

_URL_SAFE = "/%:@!$&'()*+,;=?"


def setting(*variables: str, environment: Mapping[str, str] = os.environ) -> str | None:
    """The first of `variables` that is set. Its value goes into a host name or a path."""
    for variable in variables:
        if value := environment.get(variable, "").strip():
            if not re.fullmatch(r"\w[\w.:-]*", value, re.ASCII):
                raise ConfigError(f"{variable} must be a plain name, with no slash or space.")
            return value
    return None


def gemini_version() -> str | None:
    """The version that Google's SDK would be told to use. "beta" is its word for our default."""
    version = os.environ.get("GOOGLE_GENAI_API_VERSION")
    return None if version == "beta" else version


def checked_url(url: object) -> SplitResult:
    # The URL is never quoted back: it may hold a key.
    try:
        parts = urlsplit(str(url).strip())
        host = (parts.hostname or "").encode("idna").decode()
        port = f":{parts.port}" if parts.port is not None else ""
        path, query = quote(parts.path.rstrip("/"), _URL_SAFE), quote(parts.query, _URL_SAFE)
    except ValueError:
        host = ""
    if not host or " " in host or parts.scheme not in ("http", "https"):
        raise ConfigError("base_url must be an http:// or https:// URL with a valid host and port.")
    if "@" in parts.netloc:
        raise ConfigError("base_url must not hold credentials. Use api_key or headers.")
    return SplitResult(parts.scheme, (f"[{host}]" if ":" in host else host) + port, path, query, "")
