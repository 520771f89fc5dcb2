"""The arguments of one call, checked, and in the form that every protocol builds from."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, get_args

from ..._base.cancel import CancelToken
from ..._base.errors import ConfigError, InvalidOutput
from ..._base.policy import check_names, is_finite
from ..._base.reply import Json, Reply
from ..replies.expected import Expected
from .messages import SYSTEM_ROLES, Prompt, check_messages

if TYPE_CHECKING:  # the schemas are slow to import, and many programs use none
    from ..schemas.schema import Shape

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Priority = Literal["normal", "low"]
Tools = Sequence[Mapping[str, Any] | type]
#: A type that pydantic can validate, or a JSON Schema as a dict. Forms such as ``Literal[...]``
#: have no static type in common, so this is as narrow as a type checker allows.
Output: TypeAlias = type[Any] | Mapping[str, Any] | object
TOOL_MODES = ("auto", "none", "required")


class RequestOptions(TypedDict, total=False):
    system: str | None
    tool_choice: str | Mapping[str, Any] | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    stop: str | Sequence[str] | None
    seed: int | None
    reasoning: Effort | bool | None
    extra_body: Mapping[str, Any] | None
    flex: bool | None
    priority: Priority | None
    reask: int | None
    cancel: CancelToken | None


_OPTIONS = ("tools", "output", *RequestOptions.__annotations__)
_TYPES = {"system": str, "extra_body": Mapping, "cancel": CancelToken, "flex": bool}
# The options that a server may refuse beside another.
_FEATURES = (
    *("tools", "tool_choice", "output", "reasoning", "system"),
    *("max_tokens", "temperature", "top_p", "stop", "seed"),
)


@dataclass(slots=True)
class Tool:
    """One of the caller's functions."""

    #: Its ``name``, and any of ``description``, ``parameters`` and ``strict``.
    function: Json
    #: Set if it was given as a model, whose schema we may tighten.
    shape: "Shape | None" = None
    cache_control: Json | None = None


class Request(Expected):
    messages: list[Json]
    tools: list[Tool | Json]

    def __init__(self, prompt: Prompt, options: Mapping[str, Any]) -> None:
        _check(options)
        get = options.get
        self.messages = check_messages(prompt)
        self.system: str | None = get("system")
        #: A plain dict is one of the provider's own tools, and is sent as it is.
        self.tools = [_tool(tool) for tool in get("tools") or ()]
        #: One of `TOOL_MODES`, a function's name, or a dict in the provider's own terms.
        self.tool_choice = _tool_choice(get("tool_choice"), self.tools)
        self.output = _shape(get("output"))
        self.max_tokens: int | None = get("max_tokens")
        self.temperature: float | None = get("temperature")
        self.top_p: float | None = get("top_p")
        #: The sequences at which the model is to stop. Empty if there are none.
        self.stop: tuple[str, ...] = _stop(get("stop"))
        self.seed: int | None = get("seed")
        self.reasoning: Effort | None = _effort(get("reasoning"))
        #: Whether `reasoning` was True or False, which mean "as near as this model allows".
        self.reasoning_is_loose = isinstance(get("reasoning"), bool)
        self.extra_body: Mapping[str, Any] = get("extra_body") or {}
        #: Whether to ask for the provider's half-price tier.
        self.flex = bool(get("flex"))
        #: None leaves it to the client. It decides when the request is sent, and is not in it.
        self.priority: Priority | None = get("priority")
        #: How many times an invalid typed answer may be sent back to be corrected.
        self.reask: int = get("reask") or 0
        self.cancel: CancelToken | None = get("cancel")

    def with_extra_body(self, extra_body: Mapping[str, Any]) -> "Request":
        request = copy(self)
        request.extra_body = extra_body
        return request

    def reasked(self, reply: Reply, error: InvalidOutput) -> "Request":
        """The request that shows the model its invalid answer, and what is wrong with it."""
        from ..schemas.schema import correction

        request = copy(self)
        request.messages = [
            *self.messages,
            reply.message,
            {"role": "user", "content": correction(error)},
        ]
        request.reask -= 1
        return request

    def features(self) -> set[str]:
        """The names of the options, extra fields and kinds of content that the request uses."""
        used = {name for name in _FEATURES if getattr(self, name) not in (None, (), [])}
        for message in self.messages:
            if message["role"] in SYSTEM_ROLES:
                used.add("system")
            if type(content := message.get("content")) is list:
                used.update(part["type"] for part in content if part["type"] != "text")
        return used.union(_field_names(self.extra_body), ["flex"] if self.flex else [])

    def required_arguments(self, name: str) -> Sequence[str]:
        function = _functions(self.tools).get(name, {})
        return (function.get("parameters") or {}).get("required") or ()


def _check(options: Mapping[str, Any]) -> None:
    check_names(options, _OPTIONS, "request option")
    for name, value in options.items():
        if value is None:
            continue
        if not isinstance(value, _TYPES.get(name, object)):
            raise ConfigError(
                f"{name} must be a {_TYPES[name].__name__}, not {type(value).__name__}."
            )
        if name == "max_tokens" and not (type(value) is int and value > 0):
            raise ConfigError(f"max_tokens must be a whole number above 0, not {value!r}.")
        if name == "reask" and not (type(value) is int and value >= 0):
            raise ConfigError(f"reask must be a whole number, 0 or more, not {value!r}.")
        if name in ("temperature", "top_p") and not is_finite(value):
            raise ConfigError(f"{name} must be a number, not {value!r}.")
        if name == "seed" and type(value) is not int:
            raise ConfigError(f"seed must be a whole number, not {value!r}.")
        if name == "priority" and value not in get_args(Priority):
            raise ConfigError(f'priority must be "normal" or "low", not {value!r}.')
        if name == "tools" and not isinstance(value, list | tuple):
            raise ConfigError(f"tools must be a list, not {type(value).__name__}.")


def _field_names(fields: Mapping[str, Any]) -> Iterator[str]:
    """The fields that are set. Gemini keeps most of its own inside one."""
    for name, value in fields.items():
        if name == "generationConfig" and isinstance(value, Mapping):
            yield from _field_names(value)
        elif value is not None:
            yield str(name)


def _stop(stop: Any) -> tuple[str, ...]:
    if stop is None:
        return ()
    sequences = stop if isinstance(stop, list | tuple) else [stop]
    if not all(isinstance(sequence, str) and sequence for sequence in sequences):
        raise ConfigError(f"stop must be a non-empty string or a list of them, not {stop!r}.")
    return tuple(sequences)


def _shape(output: Output) -> "Shape | None":
    if output is None:
        return None
    from ..schemas.schema import shape_of

    return shape_of(output)


def _tool(tool: object) -> Tool | Json:
    if isinstance(tool, type):
        from ..schemas.schema import tool_shape

        shape = tool_shape(tool)
        function = {"name": shape.name, "parameters": shape.schema}
        if "description" in shape.schema:
            function["description"] = shape.schema["description"]
        return Tool(function, shape)
    if not isinstance(tool, Mapping):
        raise ConfigError(f"A tool must be a dict or a pydantic model, not {tool!r}.")
    is_function = tool.get("type") == "function" or (
        "type" not in tool and "input_schema" not in tool and tool.keys() & {"name", "function"}
    )
    if not is_function:
        return dict(tool)
    given = tool.get("function", tool)
    if not isinstance(given, Mapping) or not isinstance(given.get("name"), str):
        raise ConfigError('A function tool needs {"type": "function", "function": {"name": ...}}.')
    if not isinstance(given.get("parameters") or {}, Mapping):
        raise ConfigError(f"The parameters of the tool {given['name']!r} must be a JSON schema.")
    function = {key: value for key, value in given.items() if key != "type"}
    return Tool(function, cache_control=tool.get("cache_control") or given.get("cache_control"))


def _functions(tools: list[Tool | Json]) -> dict[str, Json]:
    return {tool.function["name"]: tool.function for tool in tools if isinstance(tool, Tool)}


def _tool_choice(choice: Any, tools: list[Tool | Json]) -> str | Json | None:
    if choice is None:
        return None
    if isinstance(choice, Mapping):
        if choice.get("type") != "function":
            return dict(choice)
        function = choice.get("function", choice)
        choice = function.get("name") if isinstance(function, Mapping) else function
    check_names([choice], [*TOOL_MODES, *_functions(tools)], "tool_choice")
    return str(choice)


def _effort(reasoning: Any) -> Effort | None:
    if isinstance(reasoning, bool):
        return "medium" if reasoning else "none"
    if reasoning is not None:
        check_names([reasoning], get_args(Effort), "reasoning effort")
    effort: Effort | None = reasoning
    return effort
