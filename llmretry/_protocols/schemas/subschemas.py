"""Walking a JSON Schema whose references all point into its ``$defs``."""

from collections.abc import Callable, Iterator
from typing import Any

from ..._base.reply import Json

DEFS = "#/$defs/"
#: Keywords that describe a value, and rule nothing out.
ANNOTATIONS = frozenset(("title", "description", "default", "examples", "deprecated"))

# Keywords whose value maps names to schemas.
_NAMED = {"$defs", "properties", "patternProperties", "dependentSchemas", "dependencies"}
# Keywords whose value is a schema, or a list of them.
_UNNAMED = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}


def with_children(node: Json, change: Callable[[Json], Any]) -> Json:
    """A copy of `node`, with `change` applied to each subschema that is not a boolean."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(item) for item in value]
        return change(value) if isinstance(value, dict) else value

    copy = dict(node)
    for key, value in node.items():
        if key in _NAMED and isinstance(value, dict):
            copy[key] = {name: changed(child) for name, child in value.items()}
        elif key in _UNNAMED:
            copy[key] = changed(value)
    return copy


def within(schema: Json) -> Iterator[Json]:
    """`schema` and every subschema of it. References are not followed."""
    pending = [schema]
    while pending:
        node = pending.pop()
        yield node
        with_children(node, pending.append)


def references(schema: Json) -> set[str]:
    """The names of the definitions that `schema` itself refers to."""
    return {node["$ref"].removeprefix(DEFS) for node in within(schema) if "$ref" in node}


def combined(base: Json, extra: Json) -> Json | None:
    """One schema that means both, or None if both set the same constraint."""
    return None if (base.keys() & extra.keys()) - ANNOTATIONS else base | extra


def with_root_inlined(schema: Json) -> Json:
    """`schema`, with a reference at its root replaced by the definition."""
    target = schema.get("$defs", {}).get(schema.get("$ref", "").removeprefix(DEFS))
    if not isinstance(target, dict):
        return schema
    return combined(target, {key: schema[key] for key in schema if key != "$ref"}) or schema
