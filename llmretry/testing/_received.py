"""A request as the scripted provider reads it from a socket."""

import json
import threading
from dataclasses import dataclass, field
from http.client import parse_headers
from io import BufferedIOBase
from typing import Any

from .._protocols.base import ProtocolName


@dataclass(frozen=True)
class ReceivedRequest:
    """A request as the provider saw it."""

    protocol: ProtocolName
    #: With its query.
    path: str
    #: With their names in lower case.
    headers: dict[str, str]
    json: dict[str, Any]
    #: Which connection it came on, counted from 0.
    connection: int
    #: The bytes that ``json`` was read from.
    body: bytes = field(default=b"", repr=False, compare=False, kw_only=True)
    method: str = field(default="POST", kw_only=True)
    #: The id of the batch that it is a row of, if it did not come as a live call.
    batch: str | None = field(default=None, kw_only=True)
    #: Set if the client hangs up before the script has ended.
    hung_up: threading.Event = field(default_factory=threading.Event, repr=False, compare=False)

    @property
    def prompt(self) -> str:
        """The text of the last message, in any protocol."""
        last = (self.json.get("messages") or self.json.get("input") or self.json["contents"])[-1]
        if isinstance(last, str):
            return str(self.json["input"])
        content = last.get("content") or last.get("parts") or last.get("output") or ""
        return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def receive(file: BufferedIOBase, connection: int) -> ReceivedRequest | None:
    """The next request, or None if the client hung up before its end."""
    words = file.readline().decode("latin-1").split()
    headers = {name.lower(): value for name, value in parse_headers(file).items()}
    size = int(headers.get("content-length", 0))
    body = file.read(size)
    if len(words) != 3 or len(body) < size:
        return None
    method, path, _ = words
    is_upload = "multipart/" in headers.get("content-type", "") or "x-goog-upload-offset" in headers
    fields = json.loads(body) if body and not is_upload else {}
    protocol = protocol_of(fields, headers)
    return ReceivedRequest(protocol, path, headers, fields, connection, body=body, method=method)


def protocol_of(fields: dict[str, Any], headers: dict[str, str]) -> ProtocolName:
    if "contents" in fields:
        return "gemini"
    if "input" in fields:
        return "responses"
    if "anthropic-version" in headers or "anthropic_version" in fields:
        return "anthropic"
    return "chat"
