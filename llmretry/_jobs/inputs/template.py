"""A prompt with gaps, such as ``Label this: {body}``, which each row fills."""

import json
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..._base.errors import ConfigError
from ..._base.reply import Json
from ..._protocols.requests.messages import USER_PARTS, Prompt
from .lines import HAS_NUL, NOT_UTF8

_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")
_LITERAL_BRACE = "For a brace that is not a field, write {{ or }}"


def read_text(path: str | os.PathLike[str]) -> str:
    """A small text file, with plain line ends, no BOM, and no blank space at its end."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path} {NOT_UTF8}.") from None
    if "\0" in text:
        raise ConfigError(f"{path} {HAS_NUL}.")
    return text.rstrip()


@lru_cache(maxsize=1024)
def loosely(name: str) -> str:
    """A column's name without what people vary: case, spaces, hyphens and underscores."""
    return "_".join(re.split(r"[\s_-]+", name.strip("\ufeff").strip().casefold()))


def missing(name: str, kind: str, present: Iterable[str]) -> str:
    """Words that complete "row 3 ...", for a field or a column that is not there."""
    names = [repr(other[:40]) for other in present if other]
    return f"has no {kind} {name!r}, only {', '.join(names[:20]) or 'empty ones'}" + (
        " and more" if names[20:] else ""
    )


class Template:
    """It is split into text and fields once, so a row's own braces are never read as fields."""

    def __init__(self, template: str | os.PathLike[str], *, needs_field: bool = True) -> None:
        if not isinstance(template, str | os.PathLike):
            raise ConfigError(f"template must be text or a Path, not {type(template).__name__}.")
        text = template if isinstance(template, str) else read_text(template)
        self.text = text
        self._texts = [""]
        #: The name in each gap, in order.
        self.fields: list[str] = []
        for position, piece in enumerate(_BRACES.split(text)):
            if position % 2 == 0:
                self._texts[-1] += piece
            elif piece in ("{{", "}}"):
                self._texts[-1] += piece[0]
            elif (name := piece[1:-1].strip()) and name[0] not in "\"'":
                self.fields.append(name)
                self._texts.append("")
            else:
                raise ConfigError(
                    f"The template has {piece[:40]!r}, which names no field. {_LITERAL_BRACE}."
                )
        if needs_field and not self.fields:
            raise ConfigError(
                "The template has no field, such as {body}, so all prompts would be the same. "
                "To read a template from a file, use --template-file or pass a Path."
            )
        #: Each field such as ``parsed.label`` that no row has had, with what a row had instead.
        #: It is a mistake only if every row lacks it, since a schema's field may be optional.
        self.unseen: dict[str, str] = {}
        self._seen: set[str] = set()

    def render(self, row: Json) -> Prompt | None:
        """The prompt, or None if the row leaves every gap blank.

        Raises a ValueError whose message completes "row 3 ...".
        """
        values = [row[name] if name in row else self._find(name, row) for name in self.fields]
        parts: list[Json] = []
        text, is_blank = self._texts[0], True
        for value, after in zip(values, self._texts[1:], strict=True):
            if type(value) is not str and (attached := parts_in(value)):
                parts += [*text_part(text), *attached]
                text, is_blank = after, False
            else:
                gap = value if type(value) is str else _as_text(value)
                text += gap + after
                is_blank = is_blank and not gap.strip()
        if parts:
            return [{"role": "user", "content": [*parts, *text_part(text)]}]
        return None if is_blank else text

    def words(self) -> str:
        """The template with nothing in its gaps."""
        return "".join(self._texts)

    def _find(self, name: str, row: Json) -> object:
        """A field that is spelled a little differently, or a field inside another."""
        outer, *inner = name.split(".")
        if (key := column_in(row, name)) is not None:
            return row[key]
        if not inner or (key := column_in(row, outer)) is None:
            raise ValueError(f"{missing(name, 'field', row)}. Correct the template")
        value = row[key]
        for step in inner:
            fields = value if isinstance(value, dict) else {}
            if (key := column_in(fields, step)) is None:
                if name not in self._seen:
                    self.unseen[name] = ", ".join(map(repr, list(fields)[:20])) or "no fields"
                return None
            value = fields[key]
        self._seen.add(name)
        self.unseen.pop(name, None)
        return value


def column_in(row: Json, name: str) -> str | None:
    """The row's own spelling of `name`. Raises a ValueError if it has two."""
    if name in row:
        return name
    matches = [key for key in row if loosely(key) == loosely(name)]
    if matches[1:]:
        raise ValueError(f"has both {matches[0]!r} and {matches[1]!r}. Name one of them exactly")
    return matches[0] if matches else None


def parts_in(value: object) -> list[Json]:
    """The message parts, if `value` is what ``attach()`` returns or a list of those."""
    parts: list[Any] = value if isinstance(value, list) else [value]
    return parts if all(map(_is_attachment, parts)) else []


def text_part(text: str) -> list[Json]:
    """Providers refuse a part that is blank."""
    return [{"type": "text", "text": text}] if text.strip() else []


def _is_attachment(value: object) -> bool:
    kind = value.get("type") if isinstance(value, dict) and len(value) == 2 else None
    if not (isinstance(value, dict) and isinstance(kind, str) and kind in USER_PARTS):
        return False
    inside = value.get(kind)
    return isinstance(inside, dict) and bool(inside.keys() & {"url", "file_data", "data"})


def _as_text(value: object) -> str:
    if value is None or value != value:  # NaN
        return ""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return str(whole(value))


def whole(value: object) -> object:
    """One blank cell makes pandas turn a column's 1 into 1.0, and this turns it back."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return int(value)
    return value
