"""A request in Gemini generateContent."""

import re
from urllib.parse import urlsplit

from ..._base.errors import ConfigError
from ..._base.reply import Json
from ..base import BUDGETS, in_path, present, schema_in_words
from ..requests.forms import Forms
from ..requests.messages import (
    SYSTEM_ROLES,
    calls_of,
    cannot_carry,
    media_of,
    native_of,
    parts_of,
    text_of,
)
from ..requests.request import Request, Tool
from ..requests.traits import Traits

# Google's stand-in for the signature of a call that another model made.
_NO_SIGNATURE = "skip_thought_signature_validator"
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
# The least budget of a model that cannot stop thinking.
_LEAST_BUDGET = 128
# Gemini refuses schemas whose limits on lists add up to about 960, or to less if they are nested.
_MANY_ITEMS = 500
# A file at a URL needs a type. These are the types that Gemini reads, by the ends of their names.
_MEDIA_TYPES = {
    **{end: f"image/{end}" for end in ("png", "jpeg", "gif", "webp", "heic", "heif", "bmp")},
    **{end: f"audio/{end}" for end in ("wav", "aac", "ogg", "flac", "aiff", "opus")},
    **{end: f"video/{end}" for end in ("mp4", "mpeg", "webm")},
    **{end: f"text/{end}" for end in ("html", "csv", "css", "xml")},
    "jpg": "image/jpeg",
    "mp3": "audio/mpeg",
    "m4a": "audio/mp4",
    "mov": "video/quicktime",
    "mpg": "video/mpeg",
    "avi": "video/x-msvideo",
    "txt": "text/plain",
    "md": "text/markdown",
    "htm": "text/html",
    "pdf": "application/pdf",
    "json": "application/json",
}


def path(base: str, traits: Traits, streaming: bool) -> str:
    # v1beta has all that v1 has, and the "-latest" aliases besides.
    prefix = "" if has_version(base) else f"/{traits.api_version or 'v1beta'}"
    model = traits.model
    name = model if model.startswith(("models/", "tunedModels/")) else f"models/{model}"
    return f"{prefix}/{in_path(name, safe='/@')}:{method(streaming)}"


def has_version(path: str) -> bool:
    return re.search(r"/v\d\w*(/|$)", path) is not None


def method(streaming: bool) -> str:
    return "streamGenerateContent?alt=sse" if streaming else "generateContent"


def build(request: Request, traits: Traits, forms: Forms, streaming: bool) -> Json:
    system = [text_of(m, "gemini") for m in request.messages if m["role"] in SYSTEM_ROLES]
    answer_format = _format(request, traits, forms)
    if request.output and "responseJsonSchema" not in answer_format:
        system.append(schema_in_words(request.output.schema))
    system_parts = [{"text": text} for text in (request.system, *system) if text]
    functions = [_function(tool) for tool in request.tools if isinstance(tool, Tool)]
    _limit_lists_in_words_if_refused([answer_format, *functions], forms)
    tools = [tool for tool in request.tools if not isinstance(tool, Tool)]
    usual = traits.flags_built_in_tools
    is_flagged = bool(functions and tools) and forms.choose("built_in_tools", (usual, not usual))
    if functions:
        tools.insert(0, {"functionDeclarations": functions})
    config = present(
        maxOutputTokens=request.max_tokens,
        temperature=request.temperature,
        topP=request.top_p,
        stopSequences=request.stop or None,
        seed=request.seed,
        **answer_format,
        thinkingConfig=_thinking(request, traits, forms),
    )
    return present(
        contents=_contents(request, traits, forms),
        systemInstruction={"parts": system_parts} if system_parts else None,
        tools=tools or None,
        toolConfig=_tool_config(request.tool_choice, is_flagged) or None,
        generationConfig=config or None,
    )


def _format(request: Request, traits: Traits, forms: Forms) -> Json:
    shape = request.output
    if shape is None:
        return {}
    mode = forms.schema_mode(traits.schema_modes)
    is_enforced = mode == "json_schema" and forms.for_schema("schema", (True, False), shape.schema)
    return present(
        responseMimeType=None if mode == "prompt" else "application/json",
        responseJsonSchema=shape.for_gemini if is_enforced else None,
    )


def _limit_lists_in_words_if_refused(holders: list[Json], forms: Forms) -> None:
    """Rewrite the schemas of the answer and of the functions, whose limits count together."""
    places = [(each, key) for each in holders for key in each if key.endswith("JsonSchema")]
    schemas = [holder[key] for holder, key in places]
    if not schemas:
        return
    from ..schemas.subsets import item_limits, without_item_limits  # slow to import

    if sum(map(item_limits, schemas)) >= _MANY_ITEMS and not forms.allows("item_limits", schemas):
        for holder, key in places:
            holder[key] = without_item_limits(holder[key])


def _thinking(request: Request, traits: Traits, forms: Forms) -> Json | None:
    effort = forms.effort(traits)
    if effort is None:
        # A model that thinks is silent meanwhile, unless it is asked for its thoughts.
        asks = traits.thinks_unasked and forms.allows("thoughts")
        return {"includeThoughts": True} if asks else None
    if effort == "none":
        return {"thinkingBudget": 0}
    kinds = ("budget", "level") if traits.thinking_budget else ("level", "budget")
    if forms.choose("thinking_type", kinds) == "level":
        return {"includeThoughts": True, "thinkingLevel": effort.replace("max", "xhigh").upper()}
    is_least = effort == "minimal" and request.reasoning_is_loose
    return {
        "includeThoughts": True,
        "thinkingBudget": _LEAST_BUDGET if is_least else BUDGETS[effort],
    }


def _function(tool: Tool) -> Json:
    get = tool.function.get
    schema = tool.shape.for_gemini if tool.shape else get("parameters")
    return present(name=get("name"), description=get("description"), parametersJsonSchema=schema)


def _tool_config(choice: str | Json | None, is_flagged: bool) -> Json:
    config: Json = {"includeServerSideToolInvocations": True} if is_flagged else {}
    if not isinstance(choice, str):
        return config | (choice or {})
    if choice == "auto" and is_flagged:  # AUTO is the default, and is refused beside the flag
        return config
    if choice in _MODES:
        return config | {"functionCallingConfig": {"mode": _MODES[choice]}}
    return config | {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": [choice]}}


def _contents(request: Request, traits: Traits, forms: Forms) -> list[Json]:
    signed_from = forms.signed_from(traits.origin)
    contents: list[Json] = []
    calls: dict[str, tuple[int, Json]] = {}  # by our id: the call's place, and the call as sent
    results: list[tuple[int, Json]] = []

    def end_results() -> None:
        # The results of parallel calls share one turn. Without ids, only their order pairs them.
        results.sort(key=lambda result: result[0])
        contents.append({"role": "user", "parts": [part for _, part in results]})
        results.clear()

    for position, message in enumerate(request.messages):
        role = message["role"]
        if role == "tool":
            results.append(_result(message, calls))
            continue
        if role in SYSTEM_ROLES:
            continue
        if results:
            end_results()
        if role == "user":
            contents.append({"role": role, "parts": [_part(p, message) for p in parts_of(message)]})
            continue
        native = native_of(message, traits.origin) if position >= signed_from else None
        if parts := native or _assistant(message, traits, forms):
            contents.append({"role": "model", "parts": parts})
            sent = (part["functionCall"] for part in parts if "functionCall" in part)
            ids = (call["id"] for call in message.get("tool_calls") or ())
            calls.update(zip(ids, enumerate(sent), strict=True))
    if results:
        end_results()
    return contents


def _result(message: Json, calls: dict[str, tuple[int, Json]]) -> tuple[int, Json]:
    if message["tool_call_id"] not in calls:
        raise ConfigError(
            f"The tool result {message['tool_call_id']!r} answers no call in the history. "
            "Append reply.message before it."
        )
    place, call = calls[message["tool_call_id"]]
    response = {"error" if message.get("is_error") else "output": text_of(message, "gemini")}
    result = present(id=call.get("id"), name=call["name"], response=response)
    return place, {"functionResponse": result}


def _assistant(message: Json, traits: Traits, forms: Forms) -> list[Json]:
    parts = [_part(part, message) for part in parts_of(message) if part.get("text") != ""]
    calls: list[Json] = []
    for call in calls_of(message):
        call_id = call.id if traits.takes_call_ids and forms.allows("call_ids") else None
        calls.append({"functionCall": present(id=call_id, name=call.name, args=call.arguments)})
    if calls and traits.signed_calls:
        calls[0]["thoughtSignature"] = _NO_SIGNATURE
    return parts + calls


def _part(part: Json, message: Json) -> Json:
    if part["type"] == "text":
        return {"text": part["text"]}
    if part["type"] == "input_audio":
        audio = part["input_audio"]
        return {"inlineData": {"mimeType": f"audio/{audio['format']}", "data": audio["data"]}}
    media = media_of(part)
    if media is None:
        raise cannot_carry("gemini", part, message)
    if media.url:
        media_type = _MEDIA_TYPES.get(urlsplit(media.url).path.rpartition(".")[2].lower())
        return {"fileData": present(mimeType=media_type, fileUri=media.url)}
    return {"inlineData": {"mimeType": media.media_type, "data": media.data}}
