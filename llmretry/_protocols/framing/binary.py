"""Bedrock's binary stream, in which each message holds one of Anthropic's events."""
# mypy: disable-error-code="import-untyped"

import json
import struct
from base64 import b64encode
from binascii import a2b_base64
from functools import lru_cache
from types import SimpleNamespace
from typing import Any
from zlib import crc32

from ..._base.errors import TruncatedStream
from ..._base.reply import Json
from .joiner import Frame, Mark, object_in
from .text import TextFramer

# A message begins with its length, whose first byte is 0 or 1. No text begins so.
_TEXT_STARTS = {*b"\t\r\n\xef", *range(0x20, 0x7F)}
_STRING = 7  # the type of a header's value


class BinaryFramer:
    """The `Framer` for Bedrock. A plain answer, or a proxy's page, goes to a `TextFramer`."""

    def __init__(self) -> None:
        from botocore import eventstream  # an extra, and slow to import

        self._messages = eventstream.EventStreamBuffer()
        # Nearly every message has the same headers, and parsing them is most of botocore's work.
        parse = lru_cache(maxsize=1)(eventstream.EventStreamHeaderParser().parse)
        self._messages._header_parser = SimpleNamespace(parse=parse)
        self._text: TextFramer | None = None
        self._has_begun = False
        self._unread = 0  # how many bytes of an unfinished message have come

    def feed(self, data: bytes) -> list[Frame]:
        if not self._has_begun and data[0] in _TEXT_STARTS:
            self._text = TextFramer()
        self._has_begun = True
        if self._text:
            return self._text.feed(data)
        self._messages.add_data(data)
        self._unread += len(data)
        frames: list[Frame] = []
        try:
            for message in self._messages:
                self._unread -= message.prelude.total_length
                if message.headers.get(":message-type") in ("exception", "error"):
                    frames.append(_error_in(message))
                elif message.headers.get(":event-type") == "chunk":
                    frames.append(_event_in(message))
        except Exception as error:  # botocore's parser raises several kinds
            frames.append(
                TruncatedStream(
                    f"A frame of the response is damaged ({type(error).__name__}). "
                    "If this repeats, look for a proxy that changes binary responses."
                )
            )
        return frames

    def finish(self) -> list[Frame]:
        if self._text:
            return self._text.finish()
        return [Mark.CUT] if self._unread else []


def _event_in(message: Any) -> Json:
    chunk = object_in(message.payload) or {}
    event = object_in(a2b_base64(chunk["bytes"], strict_mode=True))
    if event is None:
        raise ValueError("the event is not a JSON object")
    return event


def _error_in(message: Any) -> Json:
    """An exception as the error event that Anthropic itself would send."""
    headers = message.headers
    report = object_in(message.payload) or {"message": message.payload.decode(errors="replace")}
    said = report.get("message") or report.get("Message") or report.get("originalMessage")
    error = {
        "type": headers.get(":exception-type") or headers.get(":error-code"),
        "message": said or headers.get(":error-message"),
    }
    return {"type": "error", "error": error}


def binary_event(event: Json) -> bytes:
    """One of Anthropic's events, as Bedrock sends it."""
    headers = {":message-type": "event", ":event-type": "chunk"}
    return binary_frame(headers, {"bytes": b64encode(json.dumps(event).encode()).decode()})


def binary_frame(headers: dict[str, str], payload: Json) -> bytes:
    """Two lengths and their checksum, the headers, the payload, and a checksum of it all."""
    head = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), _STRING, len(value))
        + value.encode()
        for name, value in {":content-type": "application/json", **headers}.items()
    )
    body = json.dumps(payload).encode()
    lengths = struct.pack(">II", len(head) + len(body) + 16, len(head))
    frame = lengths + struct.pack(">I", crc32(lengths)) + head + body
    return frame + struct.pack(">I", crc32(frame))
