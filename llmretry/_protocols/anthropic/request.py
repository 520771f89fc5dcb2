"""A request in Anthropic Messages."""

from base64 import b64decode

from ..._base.errors import ConfigError
from ..._base.reply import Json
from ..base import BUDGETS, present, schema_in_words
from ..requests.forms import Forms
from ..requests.messages import (
    SYSTEM_ROLES,
    calls_of,
    cannot_carry,
    media_of,
    native_of,
    parts_of,
    portable_id,
    text_of,
)
from ..requests.request import Request, Tool
from ..requests.traits import Traits

_CALL_IDS = r"[a-zA-Z0-9_-]+"
_MODES = {"auto": "auto", "none": "none", "required": "any"}
# What reasoning=False may be sent as. "between_tools" is thinking only after a tool's result. Only
# Sonnet 5.5 has it, but a deployment's name may not show that it is that model.
_REASONING_OFF = ("none", "between_tools", "low")
_THINKING_BLOCKS = ("thinking", "redacted_thinking")


def build(request: Request, traits: Traits, forms: Forms, streaming: bool) -> Json:
    system, turns = _conversation(request, traits, forms)
    if request.system:
        system.insert(0, {"role": "system", "content": request.system})
    answer_format = _format(request, traits, forms)
    if request.output and not answer_format:
        system.append({"role": "system", "content": schema_in_words(request.output.schema)})
    choice = request.tool_choice
    if isinstance(choice, str):
        choice = {"type": _MODES[choice]} if choice in _MODES else {"type": "tool", "name": choice}
    cap = request.max_tokens or forms.choose("default_cap", traits.default_caps)
    thinking, effort = _thinking(request, traits, forms, cap, turns)
    return present(
        model=traits.model,
        max_tokens=cap,
        system=_system(system) or None,
        messages=turns,
        tools=[_tool(tool) for tool in request.tools] or None,
        tool_choice=choice,
        temperature=request.temperature,
        top_p=request.top_p,
        stop_sequences=request.stop or None,
        thinking=thinking,
        output_config=present(effort=effort, format=answer_format) or None,
        stream=streaming or None,
    )


def _thinking(
    request: Request, traits: Traits, forms: Forms, cap: int, turns: list[Json]
) -> tuple[Json | None, str | None]:
    """The ``thinking`` field, and the effort that goes beside it."""
    effort = forms.effort(traits, _REASONING_OFF)
    if effort is None:
        return None, None
    if effort in ("none", "between_tools"):
        return {"type": effort.replace("none", "disabled")}, None
    # Some models cannot start to think in the middle of a tool loop, as they must after a fallback.
    may_do_without = request.reasoning_is_loose and _follows_unsigned_call(turns)
    if may_do_without and not forms.allows("thinking_after_unsigned_call"):
        return None, None
    kinds = ("budget", "adaptive") if traits.thinking_budget else ("adaptive", "budget")
    if forms.choose("thinking_type", kinds) == "adaptive":
        display = "summarized" if forms.allows("thinking_display") else None
        return present(type="adaptive", display=display), effort.replace("minimal", "low")
    least = BUDGETS["minimal"]
    if cap <= least:
        raise ConfigError(f"Reasoning on {traits.model} needs max_tokens above {least}.")
    budget = max(min(BUDGETS[effort], cap * 4 // 5), least)  # the answer needs room too
    return {"type": "enabled", "budget_tokens": budget}, None


def _follows_unsigned_call(turns: list[Json]) -> bool:
    """Whether the last answer called a tool, and has no thinking of this provider's before it."""
    last = next((turn for turn in reversed(turns) if turn["role"] == "assistant"), {})
    kinds = {block["type"] for block in parts_of(last)}
    return "tool_use" in kinds and kinds.isdisjoint(_THINKING_BLOCKS)


def _format(request: Request, traits: Traits, forms: Forms) -> Json | None:
    """The format of a typed answer, if the server can enforce it."""
    shape = request.output
    if shape is None or shape.for_anthropic is None:
        return None
    modes = [mode for mode in traits.schema_modes if mode != "json_object"]
    if forms.schema_mode(modes) == "prompt":
        return None
    if not forms.for_schema("schema", (True, False), shape.schema):
        return None
    return {"type": "json_schema", "schema": shape.for_anthropic}


def _system(messages: list[Json]) -> str | list[Json]:
    texts = [text_of(message, "anthropic") for message in messages]
    if all(isinstance(m["content"], str) and not m.get("cache_control") for m in messages):
        return "\n\n".join(texts)
    return [part for m in messages for part in _cached(_text_blocks(m), m.get("cache_control"))]


def _tool(tool: Tool | Json) -> Json:
    if not isinstance(tool, Tool):
        return tool
    function = dict(tool.function)
    schema = function.pop("parameters", None) or {"type": "object", "properties": {}}
    return function | present(input_schema=schema, cache_control=tool.cache_control)


def _conversation(request: Request, traits: Traits, forms: Forms) -> tuple[list[Json], list[Json]]:
    """The messages that make up the system prompt, and the turns."""
    signed_from = forms.signed_from(traits.origin)
    system: list[Json] = []
    turns: list[Json] = []
    # Claude refuses its own thinking if anything before it has changed. So a system message that
    # follows an answer stays out of the system prompt, and waits here for the next answer.
    late: list[Json] = []
    previous, has_answered = None, False

    def place_late() -> None:
        form = forms.choose("late_system", traits.late_system)
        if form == "joined":
            system.extend(late)
        elif content := _system(late):
            if form == "system" and turns and turns[-1]["role"] == "user":  # its only valid place
                turns.append({"role": "system", "content": content})
            else:
                turns.append({"role": "user", "content": content})
        late.clear()

    for position, message in enumerate(request.messages):
        role, mark = message["role"], message.get("cache_control")
        if role in SYSTEM_ROLES:
            (late if has_answered else system).append(message)
            continue
        if role == "tool":
            if previous != "tool":  # the results of parallel calls share one turn
                turns.append({"role": "user", "content": []})
            turns[-1]["content"].append(_result(message, traits))
        elif role == "user":
            content = _content(message, traits)
            turns.append({"role": role, "content": _cached(content, mark) if mark else content})
        else:
            if late:
                place_late()
            has_answered = True
            if content := _assistant(message, traits, signed=position >= signed_from):
                turns.append({"role": role, "content": _cached(content, mark) if mark else content})
        previous = role
    if late:
        place_late()
    return system, turns


def _cached(content: str | list[Json], mark: Json | None) -> list[Json]:
    """`content` with the ``cache_control`` of its message on the last block that can take one."""
    blocks = list(parts_of({"content": content}))
    places = [place for place, block in enumerate(blocks) if block["type"] not in _THINKING_BLOCKS]
    if mark and places:
        blocks[places[-1]] = {"cache_control": mark} | blocks[places[-1]]
    return blocks


def _result(message: Json, traits: Traits) -> Json:
    content, mark = _content(message, traits), message.get("cache_control")
    if not isinstance(content, str):  # cache_control goes on the result, and not on its parts
        mark = mark or _mark_in_parts(message)
        content = [{k: v for k, v in block.items() if k != "cache_control"} for block in content]
    return present(
        type="tool_result",
        tool_use_id=portable_id(message["tool_call_id"], _CALL_IDS),
        content=content,
        is_error=message.get("is_error"),
        cache_control=mark,
    )


def _mark_in_parts(message: Json) -> Json | None:
    return next(filter(None, (part.get("cache_control") for part in parts_of(message))), None)


def _text_blocks(message: Json) -> list[Json]:
    return [part for part in parts_of(message) if part["text"].strip()]  # blank ones are refused


def _content(message: Json, traits: Traits) -> str | list[Json]:
    content = message["content"]
    if isinstance(content, str):
        return content
    return [_block(part, message, traits) for part in content]


def _assistant(message: Json, traits: Traits, *, signed: bool) -> str | list[Json]:
    text = text_of(message, "anthropic")
    if native := native_of(message, traits.origin):
        blocks = [block for block in native if signed or block["type"] not in _THINKING_BLOCKS]
        return _cached(blocks, _mark_in_parts(message))
    if isinstance(message.get("content"), str) and not message.get("tool_calls"):
        return text if text.strip() else []
    blocks = _text_blocks(message)
    for call in calls_of(message):
        call_id = portable_id(call.id, _CALL_IDS)
        blocks.append(
            {"type": "tool_use", "id": call_id, "name": call.name, "input": call.arguments}
        )
    return blocks


def _block(part: Json, message: Json, traits: Traits) -> Json:
    if part["type"] == "text":
        return part
    media = media_of(part)
    if media is None:
        raise cannot_carry("anthropic", part, message)
    is_image = part["type"] == "image_url" or media.media_type.startswith("image/")
    if media.url and not traits.url_sources:
        raise ConfigError(
            "Claude on Bedrock and Vertex takes no image or PDF by its URL. "
            "Download the file, and give it with llmretry.attach()."
        )
    if media.url:
        source = {"type": "url", "url": media.url}
    elif media.media_type.startswith("image/") or media.media_type == "application/pdf":
        source = {"type": "base64", "media_type": media.media_type, "data": media.data}
        is_image = media.media_type != "application/pdf"
    elif media.media_type == "text/plain" and not is_image:
        source = {
            "type": "text",
            "media_type": "text/plain",
            "data": b64decode(media.data).decode(),
        }
    else:
        raise cannot_carry("anthropic", part, message, f" holding {media.media_type}")
    kind = "image" if is_image else "document"
    return present(type=kind, source=source, cache_control=part.get("cache_control"))
