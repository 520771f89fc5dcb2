"""A request in OpenAI Chat Completions."""

from ..._base.reply import Json
from .. import openai
from ..base import present
from ..requests.forms import Forms
from ..requests.messages import (
    NATIVE_KEY,
    USER_PARTS,
    cannot_carry,
    image_of,
    media_of,
    native_of,
    parts_of,
    portable_id,
)
from ..requests.request import TOOL_MODES, Request, Tool
from ..requests.traits import Traits

# The types of part that each role may have. Not every server takes an image in a tool's result.
_PARTS = {"user": USER_PARTS, "tool": {"text", "image_url"}}
_OTHER_PARTS = {"text", "refusal", "thinking"}


def build(request: Request, traits: Traits, forms: Forms, streaming: bool) -> Json:
    messages = _messages(request, traits, forms)
    if request.system:
        messages.insert(0, {"role": "system", "content": request.system})
    answer_format, instruction = openai.answer_format(request, traits, forms)
    if instruction:
        _instruct(messages, instruction)
    if answer_format and "schema" in answer_format:
        answer_format = {"type": answer_format.pop("type"), "json_schema": answer_format}
    choice = request.tool_choice
    if isinstance(choice, str) and choice not in TOOL_MODES:
        choice = {"type": "function", "function": {"name": choice}}
    body = present(
        model=traits.model,
        messages=messages,
        tools=_tools(request, traits, forms) if request.tools else None,
        tool_choice=choice,
        temperature=request.temperature,
        top_p=request.top_p,
        stop=request.stop or None,
        response_format=answer_format,
    )
    if request.max_tokens:
        body[forms.choose("cap_field", traits.cap_fields)] = request.max_tokens
    if request.seed is not None:
        body[traits.seed_field] = request.seed
    effort = forms.effort(traits)
    if effort == "none" and traits.reasoning_off:
        body |= traits.reasoning_off
    elif effort:
        body["reasoning_effort"] = effort
    if streaming:
        body["stream"] = True
        if traits.stream_options and forms.allows("stream_options"):
            body["stream_options"] = {"include_usage": True}
    return body


def _instruct(messages: list[Json], instruction: str) -> None:
    """Add to the opening system message, since many chat templates allow only one."""
    first = messages[0]
    if first["role"] != "system":
        messages.insert(0, {"role": "system", "content": instruction})
    elif isinstance(first["content"], str):
        messages[0] = first | {"content": f"{first['content']}\n\n{instruction}"}
    else:
        messages[0] = first | {
            "content": [*first["content"], {"type": "text", "text": instruction}]
        }


def _tools(request: Request, traits: Traits, forms: Forms) -> list[Json]:
    strict = openai.strict_tools(request, forms)
    return [
        present(
            type="function",
            function=openai.function(tool, strict),
            cache_control=tool.cache_control if traits.cache_control else None,
        )
        if isinstance(tool, Tool)
        else tool
        for tool in request.tools
    ]


def _messages(request: Request, traits: Traits, forms: Forms) -> list[Json]:
    signed_from = forms.signed_from(traits.origin)
    messages = []
    for position, given in enumerate(request.messages):
        message, role, content = given, given["role"], given.get("content")
        if content and not isinstance(content, str):
            message = message | {"content": [_part(part, message, traits) for part in content]}
        if role == "assistant":
            native = native_of(given, traits.origin) or {}
            if position < signed_from:
                native = {"content": native.get("content")}
            message = _assistant(message, native, request, traits, forms)
        elif role == "tool":
            call_id = portable_id(message["tool_call_id"], traits.call_ids)
            message = message | {"tool_call_id": call_id}
            message.pop("is_error", None)
        elif role == "developer" and not (traits.developer_role and forms.allows("developer_role")):
            message = message | {"role": "system"}
        messages.append(_cached(message, traits) if "cache_control" in message else message)
    return messages


def _cached(message: Json, traits: Traits) -> Json:
    """`message` with its ``cache_control`` on its last part, where gateways to Claude read it."""
    sent = dict(message)
    mark = sent.pop("cache_control")
    if not traits.cache_control or not mark:
        return sent
    if not message.get("content"):
        return message
    *parts, last = parts_of(message)
    return sent | {"content": [*parts, {"cache_control": mark} | last]}


def _part(part: Json, message: Json, traits: Traits) -> Json:
    kind = part["type"]
    is_claudes = kind == "thinking" and "signature" in part  # Mistral has a part of that name too
    if is_claudes or kind not in _PARTS.get(message["role"], _OTHER_PARTS):
        raise cannot_carry("chat", part, message)
    if "cache_control" in part and not traits.cache_control:
        part = {key: value for key, value in part.items() if key != "cache_control"}
    if kind == "image_url":
        if not traits.remote_images and (media := media_of(part)) and media.url:
            raise cannot_carry("chat", part, message, " with a remote URL, on this provider,")
        return part | {"image_url": image_of(part)}
    if kind == "file" and traits.document_urls and (media := media_of(part)):
        url = media.url or f"data:{media.media_type};base64,{media.data}"
        name = part["file"].get("filename")
        return present(type="document_url", document_url=url, document_name=name)
    return part


def _assistant(message: Json, native: Json, request: Request, traits: Traits, forms: Forms) -> Json:
    sent = {key: value for key, value in message.items() if key not in (NATIVE_KEY, "tool_calls")}
    if calls := message.get("tool_calls"):
        extras = native.get("calls", {})
        sent["tool_calls"] = [
            call
            | extras.get(call["id"], {})
            | {
                "id": portable_id(call["id"], traits.call_ids),
                "type": "function",
                "function": {"name": call["function"]["name"], "arguments": openai.arguments(call)},
            }
            for call in calls
        ]
    for name, value in native.get("fields", {}).items():
        is_taken = traits.reasoning_fields is None or name in traits.reasoning_fields
        if is_taken and forms.allows("reasoning_fields"):
            sent[name] = value
    if native.get("content"):  # the text as it came, with its <think> tags
        sent["content"] = native["content"]
    if thinking := native.get("thinking"):
        text = parts_of(sent) if sent.get("content") else []
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
        sent["content"] = [thought, *text]
    if traits.required_reasoning_field and (request.tools or calls):
        sent.setdefault(traits.required_reasoning_field, "")
    return sent
