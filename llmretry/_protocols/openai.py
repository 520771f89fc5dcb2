"""What OpenAI's two protocols, Chat and Responses, spell alike."""

import json

from .._base.reply import Json
from .base import schema_in_words
from .requests.forms import Forms
from .requests.messages import arguments_of
from .requests.request import Request, Tool
from .requests.traits import Traits


def strict_tools(request: Request, forms: Forms) -> bool:
    """Whether to ask for strict mode on the tools that were given as models."""
    schemas = [
        tool.shape.schema
        for tool in request.tools
        if isinstance(tool, Tool) and tool.shape and tool.shape.strict
    ]
    return bool(schemas) and forms.for_schema("strict_tools", (True, False), schemas)


def function(tool: Tool, strict: bool) -> Json:
    if strict and tool.shape and tool.shape.strict:
        return tool.function | {"parameters": tool.shape.strict, "strict": True}
    return {key: value for key, value in tool.function.items() if key != "cache_control"}


def answer_format(request: Request, traits: Traits, forms: Forms) -> tuple[Json | None, str | None]:
    """The format of a typed answer, and an instruction for the prompt if that is not enough."""
    shape = request.output
    if shape is None:
        return None, None
    mode = forms.schema_mode(traits.schema_modes)
    if mode == "json_schema":
        fits = ("strict", "loose", "none") if shape.strict else ("loose", "none")
        fit = forms.for_schema("schema", fits, shape.schema)
        if fit != "none":
            schema = shape.strict if fit == "strict" else shape.schema
            spec = {"name": shape.name, "schema": schema, "strict": fit == "strict"}
            return {"type": "json_schema", **spec}, None
    return {"type": "json_object"} if mode == "json_object" else None, schema_in_words(shape.schema)


def arguments(call: Json) -> str:
    """The arguments of a call in the history, as JSON text."""
    given = arguments_of(call)
    return given if isinstance(given, str) else json.dumps(given)


def output_tokens(prompt: int | None, output: int | None, total: int | None) -> int | None:
    """xAI and Gemini leave reasoning out of the output count, but not out of the total."""
    if prompt is None or output is None or total is None:
        return output
    return max(output, total - prompt)
