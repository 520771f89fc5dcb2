"""A provider file's keys that become arguments of the client, such as ``cert`` and ``headers``.

A file is often shared with an application, which may use one of these common words for something
of its own. So a value is ours only if it has the form that we read. If so, a fault in it is an
error. If not, it is ignored with a warning.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from ..._base.errors import ConfigError
from ..._base.policy import is_finite
from ..._http.options import ConnectionOptions
from ..._protocols.requests.body import merged
from ..._protocols.requests.request import Priority
from ..keys import checked_headers
from ..prices import checked_prices
from ..rows import provider_named_in

_OTHER_MODELS = "a list of model names, provider files, or mappings with a model and a base_url"
#: Each key, and the form of its value.
FORMS = {
    "verify": "true, false or the path of certificates",
    "cert": "the path of a PEM file, or a list of two",
    "proxies": "a mapping such as 'https: http://proxy:3128'",
    "headers": "a mapping of header names to lines of ASCII",
    "extra_body": "a mapping",
    "hedge": "true, false or a number of seconds above 0",
    "fallbacks": _OTHER_MODELS,
    "replicas": _OTHER_MODELS,
    "memory": "the path of a directory, or a redis:// URL",
    "requests_per_minute": "a plain number above 0",
    "tokens_per_minute": "a plain number above 0",
    "priority": "normal or low",
    "prices": "a mapping such as '{input: 3, output: 15}'",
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
        case "hedge" | "requests_per_minute" | "tokens_per_minute", _:
            number = number_from(value)
            return number if number is not None and number > 0 else None
        case "proxies", dict() if _names_proxies(value):
            return value
        case "headers", dict():
            return _headers(value)
        case "extra_body", dict() if all(isinstance(name, str) for name in value):
            return value
        case "fallbacks" | "replicas", _:
            entries = value if isinstance(value, list) else [value]
            entries = [entry for entry in entries if entry is not None]
            return entries if all(map(_is_a_model, entries)) else None
        case "memory", str():
            return _memory(value.strip(), folder)
        case "priority", str() if value.strip().lower() in get_args(Priority):
            return value.strip().lower()
        case "prices", dict():
            return _prices(value)
    return None


def number_from(value: Any) -> float | None:
    """The number in `value`, if it is one beyond doubt. "60,000" and "1.000,5" are not."""
    # It may be quoted, or be 1e3, which YAML reads as text.
    if isinstance(value, str) and re.fullmatch(r"\s*-?\d+(\.\d+)?([eE]-?\d)?\s*", value):
        value = float(value)
    if not is_finite(value):
        return None
    return int(value) if value == int(value) else float(value)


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


def _is_a_model(entry: object) -> bool:
    if isinstance(entry, dict):
        has_address = bool(entry.keys() & {"base_url", "driver"})
        return has_address or provider_named_in(str(entry.get("model"))) is not None
    return isinstance(entry, str) and bool(entry.strip())


def _memory(text: str, folder: Path) -> str | None:
    if "://" in text:
        return text if text.startswith(("redis://", "rediss://")) else None
    is_a_size = re.fullmatch(r"[\d.]+ ?[kmgt]i?b?", text, re.IGNORECASE)  # such as 512Mi
    return None if is_a_size or not text else str(folder / os.path.expanduser(text))


def _prices(value: dict[Any, Any]) -> dict[str, Any] | None:
    prices: dict[str, Any] = {
        str(name): number_from(price) for name, price in value.items() if price is not None
    }
    try:
        checked_prices(prices)
    except ConfigError:
        return None
    return prices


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
