"""What a protocol has to supply, and the few helpers that they share."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from .._base.errors import ConfigError
from .._base.reply import Json
from .replies.decoder import Decoder
from .requests.forms import Forms
from .requests.request import Request
from .requests.traits import Traits

ProtocolName = Literal["chat", "responses", "anthropic", "gemini"]

#: Thinking budgets in tokens, for the models that take a budget rather than an effort.
BUDGETS = {
    "none": 0,
    "minimal": 1024,
    "low": 2048,
    "medium": 8192,
    "high": 16384,
    "xhigh": 24576,
    "max": 24576,
}


class Protocol(NamedTuple):
    name: ProtocolName
    #: What follows the base URL's own path, given that path, the model and whether to stream.
    path: Callable[[str, Traits, bool], str]
    build: Callable[[Request, Traits, Forms, bool], Json]
    decoder: type[Decoder]
    key_header: str = "authorization"
    headers: Mapping[str, str] = {}
    #: Whether a model can reason for minutes on this protocol without a sign of it.
    hides_reasoning: bool = False


def present(**fields: Any) -> Json:
    """The fields that are set. Some models refuse a null or a default."""
    return {name: value for name, value in fields.items() if value is not None}


def in_path(model: str, safe: str = "") -> str:
    """A model's name, quoted for a URL's path, where it must not lead to another resource."""
    # Quoting is not enough, since some proxies decode a path before they resolve its dots.
    if any(not step.strip(". ") for step in re.split(r"[/\\]", model)):
        raise ConfigError(f"{model!r} is a path, and not the name of a model.")
    return quote(model, safe=safe, errors="replace")


def schema_in_words(schema: Json) -> str:
    """The instruction that stands in for a schema that the server will not enforce."""
    return (
        "Give your final answer as JSON, with no other text. It must match this JSON Schema:\n"
        + json.dumps(schema, ensure_ascii=False)
    )
