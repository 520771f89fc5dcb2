"""JSON Lines as people save it: with or without a BOM, CRLF or blank lines."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from .._reply import Json


class Line(NamedTuple):
    number: int
    offset: int
    data: bytes


def lines_of(file: BinaryIO) -> Iterator[Line]:
    """Each line that is not blank, from the start of `file`."""
    file.seek(0)
    offset = 0
    for number, data in enumerate(file, 1):
        if data.removeprefix(BOM_UTF8).strip():
            yield Line(number, offset, data)
        offset += len(data)


def decode(data: bytes) -> Json:
    """The object on one line. Raises a ValueError whose message completes "line 3 ..."."""
    try:
        text = data.removeprefix(BOM_UTF8).decode()
        if "\0" in text:
            raise UnicodeError
        value = json.loads(text)
    except UnicodeError:
        raise ValueError("is not UTF-8 text. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"is not valid JSON: {error.msg}, at column {error.pos + 1}. "
            "JSON Lines has one whole object on each line, and nothing else"
        ) from None
    except (ValueError, RecursionError):
        raise ValueError("is nested too deeply, or has a number too long, to be read") from None
    if not isinstance(value, dict):
        raise ValueError("is not a JSON object. JSON Lines has one object on each line")
    return value


def encode(row: Json) -> bytes:
    # Escaped to ASCII, so that no reader splits a line at U+2028 and no terminal obeys one.
    return json.dumps(row).encode() + b"\n"
