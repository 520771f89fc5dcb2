"""Lines of text and of JSON, as people save them: with or without a BOM, CRLF or blank lines."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from functools import partial
from json.encoder import encode_basestring_ascii as quoted
from typing import BinaryIO

from ..._base.reply import Json
from .values import portable

LINE_ENDS = (b"\n", b"\r")
NOT_UTF8 = "is not UTF-8 text. Save the file as UTF-8"
OR_GIVE_ENCODING = "or give its encoding, such as --encoding cp1252 for Excel's plain CSV"
HAS_NUL = "has a NUL character. Remove it or, if the file is UTF-16 and not UTF-8, save it as UTF-8"
_IS_ARRAY = (
    "is not a JSON object, but begins an array. JSON Lines has one object on each line: "
    "convert the file with jq -c '.[]', or with to_json(orient='records', lines=True) in pandas"
)

_strict_json = json.JSONEncoder(allow_nan=False).encode
_TEXT = frozenset({str})
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_SURROGATE = re.compile(rb"\\ud[89a-f]")


def lines_of(file: BinaryIO, longest: int = -1) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number. One past `longest` comes in pieces."""
    # Read as Latin-1 only to split at every kind of line end. Each byte stays as it is.
    with open(file.fileno(), encoding="latin-1", newline="", closefd=False) as text:
        text.seek(0)
        for number, line in enumerate(iter(partial(text.readline, longest), ""), 1):
            data = line.encode("latin-1")
            if line[0] == "{" or data.removeprefix(BOM_UTF8).strip():
                yield number, data


def is_unfinished(data: bytes) -> bool:
    """Whether a line stops inside its first object, as a write that was cut short leaves it."""
    try:
        json.JSONDecoder().raw_decode(data.decode("latin-1"))
    except (ValueError, RecursionError):
        return data.startswith((b"{", b"\0")) and not data.endswith(LINE_ENDS)
    return False


def decode(data: bytes) -> Json:
    """The object on one line. Raises a ValueError whose message completes "line 3 ..."."""
    try:
        text = data.removeprefix(BOM_UTF8).decode()
        if "\0" in text:
            raise UnicodeError
        value = json.loads(text)
    except UnicodeError:
        raise ValueError(NOT_UTF8) from None
    except json.JSONDecodeError as error:
        if text.lstrip().startswith("["):
            raise ValueError(_IS_ARRAY) from None
        raise ValueError(
            f"is not valid JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}. "
            "JSON Lines has one whole object on each line, and nothing else"
        ) from None
    except (ValueError, RecursionError):
        raise ValueError("is nested too deeply, or has a number too long, to be read") from None
    if isinstance(value, list):
        raise ValueError(_IS_ARRAY)
    if not isinstance(value, dict):
        raise ValueError("is not a JSON object. JSON Lines has one object on each line")
    return value


def encode(value: object) -> str:
    """JSON on one line that any reader accepts, pandas included."""
    # Escaped to ASCII, so that no reader splits a line at U+2028 and no terminal obeys one.
    # Most values are ids and rows of text. They are written without the encoder, which is slow.
    if type(value) is str and value.isascii():
        return quoted(value)
    if type(value) is int and abs(value) < 2**63:
        return str(value)
    if type(value) is dict and _TEXT.issuperset(map(type, value.values())):
        text = ", ".join([f"{quoted(name)}: {quoted(item)}" for name, item in value.items()])
        if "\\ud" not in text:  # it has no surrogate
            return f"{{{text}}}"
    try:
        data = (text := _strict_json(value)).encode()
        if b"0" * 19 not in data.translate(_DIGITS_AS_ZERO) and not _SURROGATE.search(data):
            return text
    except ValueError:  # a NaN or an infinity
        pass
    return _strict_json(portable(value))
