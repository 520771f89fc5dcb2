"""What ``output=`` asks for: the schema that goes out, and the check of what comes back."""

import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from pydantic_core import (
    PydanticSerializationError,
    SchemaError,
    ValidationError,
    from_json,
    to_json,
)

from ..._base.errors import ConfigError, InvalidOutput
from ..._base.reply import Json, Reply
from ..._base.text import one_line
from .subschemas import with_root_inlined, within
from .subsets import ANTHROPIC, GEMINI, OPENAI, Rewrite

_FENCE = re.compile(
    r"(`{3,20}+|~{3,20}+)[ \t]*+(?:[a-z]\w*+[ \t\r]*+\n|json)?+(?P<inside>.*)\1",
    re.DOTALL | re.IGNORECASE,
)
_MAX_PROBLEMS = 20
_CHECK_THE_MODEL = "Check that this model supports JSON schemas, or pass reask=1."
_RAISE_THE_LIMIT = "The token limit cut it off: raise max_tokens."
# What the model is told in place of each piece of advice to the programmer.
_CORRECTIONS = {
    _CHECK_THE_MODEL: "Answer again, with only the corrected JSON.",
    _RAISE_THE_LIMIT: "It was cut off for length. Answer again more briefly, with only the JSON.",
}


class Shape(ABC):
    """The form of an answer or of a tool's arguments, with its schema as each provider wants it."""

    #: Whether leaving a property out says something that no value of it could say.
    _omission_matters = True

    def __init__(self, name: str, schema: Json) -> None:
        self.name = re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64]
        schema = with_root_inlined(schema)
        #: Providers want an object at the root. Any other value is asked for under this key.
        self.wrapper_key = None if _is_object(schema) else _unused_key(schema)
        #: Always an object. Batch files store a hash of it, so it must not change for a type.
        self.schema = _wrapped(schema, self.wrapper_key) if self.wrapper_key else schema

    @cached_property
    def strict(self) -> Json | None:
        """The schema for OpenAI's strict mode, or None if that mode cannot express it."""
        return Rewrite(self.schema, OPENAI, self._omission_matters).enforceable

    @cached_property
    def for_anthropic(self) -> Json | None:
        """The schema for Anthropic, or None if Anthropic cannot express it."""
        return Rewrite(self.schema, ANTHROPIC, self._omission_matters).enforceable

    @cached_property
    def for_gemini(self) -> Json:
        """The schema for Gemini. A part that Gemini cannot express is only described."""
        return Rewrite(self.schema, GEMINI, self._omission_matters).schema

    def validate(self, reply: Reply, answer: str) -> Any:
        """The value in `answer`, which is the text of `reply` without any commentary."""
        answer = answer.strip()
        try:
            # Every other JSON value shows where it ends.
            if reply.output_limited and answer[-1:].isdigit():
                raise _Mismatch([((), "It stops at a digit, and more may have followed")])
            if fenced := _FENCE.fullmatch(answer):
                answer = fenced["inside"]
            return self._value_of(self._unwrapped(answer.encode(errors="surrogatepass")))
        except _Mismatch as mismatch:
            advice = _RAISE_THE_LIMIT if reply.output_limited else _CHECK_THE_MODEL
            raise InvalidOutput(
                f"The answer is not a valid {self.name}: {mismatch}. {advice}", text=reply.text
            ) from mismatch.__cause__

    @abstractmethod
    def jsonable(self, parsed: Any) -> Any:
        """What `validate` returned, as values that are safe to write as JSON."""

    @abstractmethod
    def _value_of(self, data: bytes) -> Any:
        """Parse and validate JSON, or raise `_Mismatch`."""

    def _unwrapped(self, data: bytes) -> bytes:
        """The value inside the wrapper. A model that ignores schemas may send the value alone."""
        key = self.wrapper_key
        if key is None or not data.lstrip().startswith(b"{"):
            return data
        found = _parse(data)
        if key not in found:
            return data
        if len(found) > 1:
            raise _Mismatch([((), f'"{key}" must be the only key of the outer object')])
        return to_json(found[key])


class _TypeShape(Shape):
    """A Python type, validated by pydantic."""

    def __init__(self, kind: Any) -> None:
        from pydantic import BaseModel, PydanticUserError, TypeAdapter  # slow, and often unused

        # Pydantic would evaluate a string, and call a function with the model's answer.
        if isinstance(kind, str | BaseModel) or inspect.isroutine(kind):
            raise ConfigError(
                f"output must be a type or a JSON Schema dict, not {one_line(repr(kind), 80)}."
            )
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            schema = self._adapter.json_schema()
        except (PydanticUserError, SchemaError, NameError, TypeError) as error:
            raise ConfigError(f"{kind!r} has no JSON schema: {one_line(str(error))}") from error
        self._omission_matters = _has_optional_key(self._adapter.core_schema)
        super().__init__(kind.__name__ if isinstance(kind, type) else "response", schema)

    def _value_of(self, data: bytes) -> Any:
        try:
            return self._adapter.validate_json(data)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)
            raise _Mismatch((problem["loc"], problem["msg"]) for problem in problems) from error

    def jsonable(self, parsed: Any) -> Any:
        try:
            data = self._adapter.dump_json(parsed, by_alias=True, warnings=False)
        except PydanticSerializationError:  # a validator may return any object
            data = to_json(parsed, serialize_unknown=True)
        return json.loads(data, parse_constant=lambda _: None)


class _SchemaShape(Shape):
    """A JSON Schema that the user wrote, validated by jsonschema."""

    def __init__(self, schema: Json) -> None:
        from .user_schema import UserSchema  # it imports jsonschema, which is slow to load

        self._schema = UserSchema(schema)
        super().__init__(schema.get("title") or "response", self._schema.portable)

    def _value_of(self, data: bytes) -> Any:
        value = _parse(data)
        if problems := self._schema.problems(value):
            raise _Mismatch(problems)
        return value

    def jsonable(self, parsed: Any) -> Any:
        return parsed


class _Mismatch(Exception):
    """What is wrong with an answer. It is made from the path and the message of each problem."""

    def __init__(self, problems: Iterable[tuple[Iterable[str | int], str]]) -> None:
        lines = [f"{'.'.join(map(str, path))} {message}" for path, message in problems]
        shown = [one_line(line, 200) for line in lines[:_MAX_PROBLEMS]]
        if len(lines) > len(shown):
            shown.append(f"and {len(lines) - len(shown)} more")
        super().__init__("; ".join(shown))


def correction(error: InvalidOutput) -> str:
    """What to tell a model whose answer did not validate."""
    message: str = error.args[0]
    for advice, instruction in _CORRECTIONS.items():
        if advice in message:
            return message.rpartition(advice)[0] + instruction
    return f"{message} {_CORRECTIONS[_CHECK_THE_MODEL]}"


def shape_of(output: object) -> Shape:
    """The shape for ``output=``. It is asked for on every call, so it is built only once."""
    if isinstance(output, type):
        return _shape_of_class(output)
    if not isinstance(output, Mapping):
        return _shape_of_annotation(_Annotation(repr(output), output))
    try:
        text = json.dumps(dict(output), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"The JSON Schema in output is not JSON: {error}.") from error
    return _shape_of_schema(text)


def tool_shape(kind: type) -> Shape:
    """The shape of a tool's arguments."""
    shape = shape_of(kind)
    if shape.wrapper_key:
        raise ConfigError(f"The tool {kind!r} is not a JSON object. Make it a field of a model.")
    return shape


@dataclass(frozen=True)
class _Annotation:
    """A cache key for a form such as ``list[int]``, which need not be hashable."""

    #: It also tells ``Literal["a", "b"]`` from ``Literal["b", "a"]``, which compare equal.
    spelling: str
    kind: object = field(hash=False)


_shape_of_class = lru_cache(maxsize=256)(_TypeShape)


@lru_cache(maxsize=256)
def _shape_of_annotation(annotation: _Annotation) -> Shape:
    return _TypeShape(annotation.kind)


@lru_cache(maxsize=256)
def _shape_of_schema(text: str) -> Shape:
    return _SchemaShape(json.loads(text))


def _parse(data: bytes) -> Any:
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise _Mismatch([((), f"Invalid JSON: {error}")]) from error


def _is_object(schema: Json) -> bool:
    is_union = "properties" not in schema and schema.keys() & {"anyOf", "oneOf"}
    return schema.get("type") == "object" and not is_union


def _unused_key(schema: Json) -> str:
    """A key that is no property of the value, so that a wrapper is never taken for the value."""
    taken = {name for node in within(schema) for name in node.get("properties", ())}
    key = "value"
    while key in taken:
        key += "_"
    return key


def _wrapped(schema: Json, key: str) -> Json:
    inner = dict(schema)
    at_root: Json = {name: inner.pop(name) for name in ("$schema", "$defs") if name in inner}
    return {
        "type": "object",
        "properties": {key: inner},
        "required": [key],
        "additionalProperties": False,
        **at_root,
    }


def _has_optional_key(core_schema: object) -> bool:
    """Whether pydantic's schema has a TypedDict key that may be absent and has no default."""
    return any(
        node.get("type") == "typed-dict-field"
        and node.get("required") is False
        and node.get("schema", {}).get("type") != "default"
        for node in _dicts_in(core_schema)
    )


def _dicts_in(value: object) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _dicts_in(item)
