"""A request in OpenAI Responses."""

from collections.abc import Iterable

from ..._base.errors import ConfigError
from ..._base.reply import Json
from .. import openai
from ..base import present
from ..requests.forms import Forms
from ..requests.messages import (
    cannot_carry,
    image_of,
    media_of,
    native_of,
    parts_of,
    portable_id,
    text_of,
)
from ..requests.request import TOOL_MODES, Request, Tool
from ..requests.traits import Traits

_CALL_IDS = r".{1,64}"


def build(request: Request, traits: Traits, forms: Forms, streaming: bool) -> Json:
    if request.stop:
        raise ConfigError(
            'The responses protocol has no stop sequences. Remove stop, or use protocol="chat".'
        )
    signed_from = forms.signed_from(traits.origin)
    items = [
        item
        for position, message in enumerate(request.messages)
        for item in _items(message, traits, signed=position >= signed_from)
    ]
    answer_format, instruction = openai.answer_format(request, traits, forms)
    if instruction:  # JSON mode looks for the word "JSON" here, and not in the instructions
        items.insert(0, {"role": "system", "content": instruction})
    choice = request.tool_choice
    if isinstance(choice, str) and choice not in TOOL_MODES:
        choice = {"type": "function", "name": choice}
    effort = forms.effort(traits)
    includes = traits.withholds_reasoning and forms.allows("include")
    return present(
        model=traits.model,
        instructions=request.system or None,
        input=items,
        tools=_tools(request, forms) if request.tools else None,
        tool_choice=choice,
        max_output_tokens=request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        text=answer_format and {"format": answer_format},
        # No summary: unverified organisations are refused one, and the open item shows life.
        reasoning=effort and {"effort": effort},
        store=False if traits.stores_by_default else None,
        include=["reasoning.encrypted_content"] if includes else None,
        stream=streaming or None,
    )


def _tools(request: Request, forms: Forms) -> list[Json]:
    strict = openai.strict_tools(request, forms)
    # Strict mode is on by default in this protocol, and off in the caller's format.
    return [
        {"type": "function", "strict": False, **openai.function(tool, strict)}
        if isinstance(tool, Tool)
        else tool
        for tool in request.tools
    ]


def _items(message: Json, traits: Traits, *, signed: bool) -> Iterable[Json]:
    role, content = message["role"], message.get("content")
    if role == "assistant":
        native: list[Json] | None = native_of(message, traits.origin) if signed else None
        if native and not (traits.stores_by_default and _needs_storage(native)):
            return native
        return _assistant(message)
    if not isinstance(content, str):
        content = [_part(part, message) for part in parts_of(message)]
    if role == "tool":
        call_id = portable_id(message["tool_call_id"], _CALL_IDS)
        return [{"type": "function_call_output", "call_id": call_id, "output": content}]
    return [{"role": role, "content": content}]


def _assistant(message: Json) -> list[Json]:
    items: list[Json] = []
    if text := text_of(message, "responses"):
        items.append({"type": "message", "role": "assistant", "content": text})
    for call in message.get("tool_calls") or ():
        call_id = portable_id(call["id"], _CALL_IDS)
        items.append(call_item(call_id, call["function"]["name"], openai.arguments(call)))
    return items


def call_item(call_id: str, name: str, arguments: str) -> Json:
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}


def _needs_storage(items: list[Json]) -> bool:
    """Whether a reasoning item is only an id, which the server could not look up."""
    return any(
        item.get("type") == "reasoning"
        and not item.get("encrypted_content")
        and not item.get("content")
        for item in items
    )


def _part(part: Json, message: Json) -> Json:
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    if part["type"] == "image_url":
        image = image_of(part)
        detail = image.get("detail", "auto")
        return {"type": "input_image", "image_url": image["url"], "detail": detail}
    if part["type"] != "file":
        raise cannot_carry("responses", part, message)
    if (media := media_of(part)) and media.url:
        return {"type": "input_file", "file_url": media.url}
    return {"type": "input_file", **part["file"]}
