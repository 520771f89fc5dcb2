"""A provider file's keys that become arguments of the client, such as ``cert`` and ``headers``.

A file is often shared with an application, which may use one of these common words for something
of its own. So a value is ours only if it has the form that we read. If so, a fault in it is an
error. If not, it is ignored with a warning.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..._base.errors import ConfigError
from ..._base.policy import is_finite
from ..._http.options import ConnectionOptions
from ..._protocols.requests.body import merged
from ..keys import checked_headers

#: Each key, and the form of its value.
FORMS = {
    "verify": "true, false or the path of certificates",
    "cert": "the path of a PEM file, or a list of two",
    "proxies": "a mapping such as 'https: http://proxy:3128'",
    "headers": "a mapping of header names to lines of ASCII",
    "extra_body": "a mapping",
    "hedge": "true, false or a number of seconds above 0",
}
_CERTIFICATE_NAME = re.compile(r"\.(pem|crt|cer|cert|key|der|p12|pfx|ca-bundle)$", re.IGNORECASE)


def option_from(key: str, value: Any, folder: Path) -> Any:
    """The client's argument for one of `FORMS`, or None if `value` has another form."""
    match key, value:
        case "verify" | "hedge", bool():
            return value
        case "verify" | "hedge", str() if value.strip().lower() in ("true", "false"):
            return value.strip().lower() == "true"
        case "verify" | "cert", str():
            return _path(value, folder)
        case "cert", [str(), str()]:
            pair = tuple(_path(name, folder) for name in value)
            return pair if all(pair) else None
        case "hedge", str() if re.fullmatch(r"\s*\d+(\.\d+)?\s*", value):
            return float(value) or None
        case "hedge", _ if is_finite(value) and value > 0:
            return value
        case "proxies", dict() if _names_proxies(value):
            return value
        case "headers", dict():
            return _headers(value)
        case "extra_body", dict() if all(isinstance(name, str) for name in value):
            return value
    return None


def laid_over(options: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A file's `options` under the caller's. Headers and extra_body add, and the rest replace."""
    result = {**options, **overrides}
    if "headers" in options and overrides.get("headers"):
        result["headers"] = options["headers"] | checked_headers(overrides["headers"])
    if "extra_body" in options and isinstance(overrides.get("extra_body"), Mapping):
        result["extra_body"] = merged(
            options["extra_body"], overrides["extra_body"], keep_nulls=True
        )
    return result


def check_connection(options: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """Try the file's own settings. One that is overridden may name a file that is not here."""
    names = {"verify", "cert", "proxies"} & options.keys() - overrides.keys()
    ConnectionOptions(**{name: options[name] for name in names})


def _path(text: str, folder: Path) -> str | None:
    """The path, starting at `folder`, if its name or what it holds shows it to be certificates."""
    if not (text := text.strip()) or "://" in text or "\n" in text:
        return None
    path = folder / os.path.expanduser(text)
    if _CERTIFICATE_NAME.search(text):
        return str(path)
    try:
        if path.is_dir():
            is_ours = any(re.search(r"\.(pem|crt|\d)$", name) for name in os.listdir(path))
        else:
            is_ours = path.is_file() and b"-----BEGIN" in path.read_bytes()
    except (OSError, ValueError):
        is_ours = False
    return str(path) if is_ours else None


def _names_proxies(value: dict[Any, Any]) -> bool:
    keys = (re.fullmatch(r"(?i)(https?|all|no)(_proxy|://.*)?", str(key)) for key in value)
    return any(keys) and all(isinstance(url, str | None) for url in value.values())


def _headers(value: dict[Any, Any]) -> dict[str, str] | None:
    headers = {
        name: str(text) if type(text) is int else text
        for name, text in value.items()
        if text is not None
    }
    try:
        return checked_headers(headers)
    except ConfigError:
        return None
