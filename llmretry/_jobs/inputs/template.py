"""A prompt with gaps, such as ``Label this: {body}``, which each row fills."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ..._base.errors import ConfigError
from ..._base.reply import Json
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

    def __init__(self, template: str | os.PathLike[str]) -> None:
        if not isinstance(template, str | os.PathLike):
            raise ConfigError(f"template must be text or a Path, not {type(template).__name__}.")
        text = template if isinstance(template, str) else read_text(template)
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
        if not self.fields:
            raise ConfigError(
                "The template has no field, such as {body}, so all prompts would be the same. "
                "To read a template from a file, use --template-file or pass a Path."
            )

    def render(self, row: Json) -> tuple[str, bool]:
        """The prompt, and whether the row left every gap blank.

        Raises a ValueError whose message completes "row 3 ...".
        """
        pieces = [self._texts[0]]
        for name, text in zip(self.fields, self._texts[1:], strict=True):
            value = row[name] if name in row else _found_loosely(name, row)
            pieces += value if type(value) is str else _as_text(value), text
        return "".join(pieces), not "".join(pieces[1::2]).strip()


def _found_loosely(name: str, row: Json) -> object:
    matches = [key for key in row if loosely(key) == loosely(name)]
    if not matches:
        raise ValueError(f"{missing(name, 'field', row)}. Correct the template")
    if matches[1:]:
        raise ValueError(f"has both {matches[0]!r} and {matches[1]!r}. Name one of them exactly")
    return row[matches[0]]


def _as_text(value: object) -> str:
    if value is None or value != value:  # NaN
        return ""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else str(value)
