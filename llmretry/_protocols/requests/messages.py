"""The one message format: OpenAI-style dicts, checked here and translated by each protocol.

An assistant turn may also hold what only its own provider understands (signatures, encrypted
reasoning, the record of a provider-run tool) under one extra key::

    "llmretry": {"version": 1, "origin": "chat:chat:5d41402abc4b", "digest": 123, "native": ...}

Users store these turns, so that shape can only change together with its version.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple
from zlib import crc32

from ..._base.errors import ConfigError
from ..._base.reply import Json, ToolCall

Prompt = str | Sequence[Mapping[str, Any]]

NATIVE_KEY = "llmretry"
_NATIVE_VERSION = 1
SYSTEM_ROLES = ("system", "developer")
_ROLES = ("user", "assistant", "tool", *SYSTEM_ROLES)
_DATA_URL = re.compile(r"data:([^;,]*)[^,]*;base64,", re.IGNORECASE)
#: The types of part that a user's turn can have.
USER_PARTS = {"text", "image_url", "file", "document_url", "input_audio", "audio_url", "video_url"}
_CHAT_PARTS = {*USER_PARTS, "refusal"}
# Parts in the vendors' own formats, and what to write for each.
_WRITE_TEXT = '{"type": "text", "text": ...}'
_WRITE_IMAGE = 'llmretry.attach(path), or {"type": "image_url", "image_url": {"url": ...}}'
_WRITE_FILE = 'llmretry.attach(path), or {"type": "file", "file": {"file_data": "data:..."}}'
_WRITE_CONTENT = f"{_WRITE_TEXT}, or llmretry.attach(path) for an image or a file"
_WRITE_TURN = "reply.message in place of the whole turn"
_WRITE_INSTEAD = {
    "input_text": _WRITE_TEXT,
    "output_text": _WRITE_TEXT,
    "image": _WRITE_IMAGE,
    "input_image": _WRITE_IMAGE,
    "document": _WRITE_FILE,
    "input_file": _WRITE_FILE,
    "thinking": _WRITE_TURN,
    "redacted_thinking": _WRITE_TURN,
    "tool_use": (
        f'{_WRITE_TURN}, or "tool_calls": [{{"id": ..., "type": "function", '
        '"function": {"name": ..., "arguments": ...}}] beside "content"'
    ),
    "tool_result": 'a message {"role": "tool", "tool_call_id": ..., "content": ...}',
}


def check_messages(prompt: object) -> list[Json]:
    """Return `prompt` as a list of message dicts, or say which one is wrong and how."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not prompt:
        raise ConfigError("The prompt must be a string or a non-empty list of message dicts.")
    for position, message in enumerate(prompt):
        if fault := _fault_in(message):
            raise ConfigError(f"messages[{position}] {fault}.")
    # Most are a role and a string, with nothing inside to copy.
    return [
        dict(m) if len(m) == 2 and type(m.get("content")) is str else _copied(m) for m in prompt
    ]


def _copied(value: Any) -> Any:
    """A deep copy. A fallback's request is built later, when the caller may have changed these."""
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    if isinstance(value, dict | Mapping):
        return {key: item if type(item) is str else _copied(item) for key, item in value.items()}
    return value


def _fault_in(message: object) -> str | None:
    if not isinstance(message, dict | Mapping):
        return f"must be a dict, such as reply.message, not {type(message).__name__}"
    role, content = message.get("role"), message.get("content")
    if role not in _ROLES:
        return f"has the role {role!r}, which is not one of {', '.join(_ROLES)}"
    if isinstance(content, list | tuple):
        for part in content:
            if not isinstance(part, dict) or not isinstance(part.get("type"), str):
                return 'has a content part that is not a dict with a "type"'
            if part["type"] == "text" and not isinstance(part.get("text"), str):
                return 'has a text part without a string under "text"'
    elif not isinstance(content, str) and not (content is None and role == "assistant"):
        return f'needs a string or a list of parts as "content", not {type(content).__name__}'
    if role == "tool" and not isinstance(message.get("tool_call_id"), str):
        return 'is a tool result without a "tool_call_id"'
    if calls := message.get("tool_calls"):
        try:
            if all(isinstance(c["id"], str) and c["function"]["name"] for c in calls):
                return None
        except (KeyError, TypeError):
            pass
        return (
            'has a tool call that is not {"id": ..., "function": {"name": ..., "arguments": ...}}'
        )
    return None


def parts_of(message: Json) -> Sequence[Json]:
    content = message.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or ()


def text_of(message: Json, protocol: str) -> str:
    """The content of a message in which `protocol` can carry nothing but text."""
    texts = []
    for part in parts_of(message):
        if part["type"] != "text":
            raise cannot_carry(protocol, part, message)
        texts.append(part["text"])
    return "".join(texts)


def cannot_carry(protocol: str, part: Json, message: Json, detail: str = "") -> ConfigError:
    if instead := _WRITE_INSTEAD.get(part["type"]):
        return ConfigError(
            f"Messages are OpenAI Chat dicts on every protocol, and have no part of type "
            f"{part['type']!r}. Write {instead}."
        )
    if part["type"] not in _CHAT_PARTS:
        return ConfigError(
            f"Messages are OpenAI Chat dicts, which cannot carry a part of type {part['type']!r}. "
            f"Write {_WRITE_TURN if message['role'] == 'assistant' else _WRITE_CONTENT}."
        )
    return ConfigError(
        f"The {protocol} protocol cannot carry a part of type {part['type']!r}{detail} in a "
        f"message with the role {message['role']!r}. Remove or move it, or use another protocol."
    )


class Media(NamedTuple):
    """An image or a file: either `data` in base64 with its `media_type`, or a `url`."""

    media_type: str = ""
    data: str = ""
    url: str = ""


def image_of(part: Json) -> Json:
    """The ``url`` and ``detail`` of an image part, which people write in two ways."""
    image = part["image_url"]
    return {"url": image} if isinstance(image, str) else dict(image)


def media_of(part: Json) -> Media | None:
    """What an image or file part holds, or None for any other part and for an uploaded file."""
    if part["type"] == "image_url":
        source = image_of(part)["url"]
    elif part["type"] == "file":
        source = part["file"].get("file_data") or part["file"].get("file_url")
    else:
        return None
    if not source:
        return None
    if inline := _DATA_URL.match(source):
        return Media(inline[1], source[inline.end() :])
    if "://" in source[:16]:
        return Media(url=source)
    if part["type"] == "file" and source.startswith("JVBER"):  # "%PDF" in bare base64
        return Media("application/pdf", source)
    raise ConfigError(
        f"A part of type {part['type']!r} needs a URL or a base64 data: URL. "
        "Use llmretry.attach() for a local file."
    )


def arguments_of(call: Json) -> Any:
    """The arguments of a call in a history, as JSON text or a dict. Servers write none as null."""
    given = call["function"].get("arguments") or {}
    return {} if isinstance(given, str) and given.strip() in ("", "null") else given


def calls_of(message: Json) -> Iterator[ToolCall]:
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], arguments_of(call)
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            raise ConfigError(f"The history has a call of {name!r} without a JSON object in it.")
        yield ToolCall(call["id"], name, arguments)


def made_up_id(seed: str) -> str:
    """Nine letters and digits, which is the one form of call id that every provider accepts."""
    return sha256(seed.encode(errors="replace")).hexdigest()[:9]


def portable_id(call_id: str, accepted: str | None) -> str:
    """`call_id` if it matches the pattern that this provider accepts, or else a stand-in."""
    return call_id if accepted is None or re.fullmatch(accepted, call_id) else made_up_id(call_id)


def assistant_message(text: str, calls: Sequence[ToolCall], native: object, origin: str) -> Json:
    message: Json = {"role": "assistant", "content": text if text or not calls else None}
    if calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": json.dumps(call.arguments, ensure_ascii=False),
                },
            }
            for call in calls
        ]
    if native:
        message[NATIVE_KEY] = {
            "version": _NATIVE_VERSION,
            "origin": origin,
            "digest": _digest(message),
            "native": native,
        }
    return message


def native_of(message: Json, origin: str) -> Any:
    """The provider's own form of this turn, if `origin` made it and nobody has edited it."""
    stored = message.get(NATIVE_KEY)
    if not stored:
        return None
    if stored["version"] != _NATIVE_VERSION:
        raise ConfigError("This history was written by a later llmretry. Upgrade to read it.")
    if stored["origin"] == origin and stored["digest"] == _digest(message):
        return stored["native"]
    return None


def _digest(message: Json) -> int:
    visible = [part.get("text", "") for part in parts_of(message)]
    for call in message.get("tool_calls") or ():
        visible += call["id"], call["function"]["name"], str(call["function"].get("arguments"))
    return crc32("".join(visible).encode(errors="replace"))
