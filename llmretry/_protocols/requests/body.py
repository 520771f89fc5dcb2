"""A request as JSON bytes, without further copies of the images and files in it."""

from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

from pydantic_core import from_json, to_json

from ..._base.reply import Json

_LONG = 1 << 20
_SLICE = 1 << 18
# Where the protocols, and OpenRouter on Chat, write the level of reasoning.
_LEVEL_PATHS = (
    ("reasoning_effort",),
    ("reasoning", "effort"),
    ("output_config", "effort"),
    ("generationConfig", "thinkingConfig", "thinkingLevel"),
)

# The first use of `to_json` imports modules under a lock, so get it over with. If it came during a
# call, and a finalizer made another call at that moment, the two would deadlock.
to_json({"": [0]})


class LongBody:
    """JSON whose long strings are written a slice at a time, as they are sent."""

    def __init__(self, outline: bytes, marker: bytes, strings: list[str]) -> None:
        self._between = outline.split(marker)
        self.strings = strings
        #: The JSON with its long strings left empty.
        self.outline = b"".join(self._between)
        self._length = sum(map(len, self))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[bytes]:
        for before, string in zip(self._between, [*self.strings, ""], strict=True):
            yield before
            for start in range(0, len(string), _SLICE):
                yield to_json(string[start : start + _SLICE])[1:-1]


Body = bytes | LongBody


def encode(document: Json, *, has_parts: bool) -> Body:
    """`document` as JSON, or a ValueError. Only one that `has_parts` is searched for long files."""
    if not has_parts:
        return to_json(document)
    return _with_long_strings_apart(document, "llmretry: a long string goes here")


def _with_long_strings_apart(document: Json, marker: str) -> Body:
    strings: list[str] = []
    outline = to_json(_outlined(document, marker, strings))
    if not strings:
        return outline
    if outline.count(marker.encode()) > len(strings):
        # The prompt itself holds the marker. So use its hash as the marker, which it cannot hold.
        return _with_long_strings_apart(document, sha256(outline).hexdigest())
    return LongBody(outline, marker.encode(), strings)


def _outlined(value: object, marker: str, strings: list[str]) -> object:
    """A copy of `value` with `marker` in place of each long string, which is added to `strings`."""
    if type(value) is dict:
        return {key: _outlined(item, marker, strings) for key, item in value.items()}
    if type(value) is list:
        return [_outlined(item, marker, strings) for item in value]
    if type(value) is str and len(value) > _LONG:
        strings.append(value)
        return marker
    return value


def reasoning_level(body: Body) -> str | None:
    """The level of reasoning that `body` asks for, as it is spelled there. A budget is no level."""
    try:
        document = from_json(body if isinstance(body, bytes) else body.outline)
    except ValueError:  # an SDK's upload
        return None
    for path in _LEVEL_PATHS:
        value = document
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, str):
            return value
    return None


def merged(body: Mapping[str, Any], extra: Mapping[str, Any], *, keep_nulls: bool = False) -> Json:
    """`body` with `extra` laid over it, at every depth. A None removes a field, unless kept."""
    result = dict(body)
    for key, value in extra.items():
        if value is None and not keep_nulls:
            result.pop(key, None)
        elif isinstance(value, Mapping) and isinstance(result.get(key), Mapping):
            result[key] = merged(result[key], value, keep_nulls=keep_nulls)
        else:
            result[key] = value
    return result
