"""JSON values from a server: how they are parsed, made safe to keep, and quoted."""

import json
from math import isfinite
from string import ascii_letters, digits
from typing import Any

from pydantic_core import from_json

_KEY_CHARACTERS = ascii_letters + digits + "-_.~+/=%"


def parse_json(data: bytes | bytearray | str) -> Any:
    """The value that `data` holds. Raises `ValueError` if it is not JSON."""
    try:
        return from_json(data)
    except (ValueError, TypeError) as error:
        if str(error).startswith("EOF"):  # it is cut off, which no parser accepts
            raise
    try:
        return json.loads(data)  # slower, but takes half a surrogate pair, which gateways do send
    except RecursionError:
        raise ValueError("JSON nested too deeply") from None


def json_text(value: object) -> str:
    """`value` as compact JSON."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def has_surrogate(text: str) -> bool:
    """Whether `text` holds half of a UTF-16 pair, which UTF-8 cannot carry."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def json_safe(value: Any, depth: int = 150) -> Any:
    """A copy of `value` that every JSON writer and reader can carry.

    Half a surrogate pair becomes U+FFFD. NaN, infinity and what lies below `depth` become None.
    """
    kind = type(value)
    if kind is str:
        if value.isascii() or not has_surrogate(value):
            return value
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if kind is dict and depth:
        # The two tests spare most of the calls for a report of usage, which every reply has.
        return {
            key if type(key) is str and key.isascii() else json_safe(key): (
                item if type(item) is int else json_safe(item, depth - 1)
            )
            for key, item in value.items()
        }
    if kind is list and depth:
        return [json_safe(item, depth - 1) for item in value]
    return None if kind in (dict, list) or (kind is float and not isfinite(value)) else value


def excerpt(said: object, limit: int = 200) -> str:
    """The start of what a server said, to quote in an error.

    It never ends inside a word. The word may be a key, and only a whole key can be redacted.
    """
    text = said if isinstance(said, str) else json_text(json_safe(said, 20))
    return text if len(text) <= limit else text[:limit].rstrip(_KEY_CHARACTERS) + "..."
