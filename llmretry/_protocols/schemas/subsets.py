"""The part of JSON Schema that each vendor accepts, and the rewriting of a schema into it.

A constraint that a vendor does not accept moves into the description, where the model still reads
it. Answers are always validated against the original.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..._base.reply import Json
from .subschemas import DEFS, combined, references, with_children, within


@dataclass(frozen=True)
class Subset:
    """What one vendor accepts."""

    #: Its keywords, besides `_UNIVERSAL`.
    keywords: set[str]
    #: A test of the value, for the keywords that it accepts only with some values.
    only_if: Mapping[str, Callable[[Any], bool]]
    #: Whether every value needs a type, and every object a fixed set of keys.
    closed: bool
    #: Whether every property must be required.
    all_required: bool
    #: Whether a ``$ref`` may have a description beside it.
    describes_references: bool
    recursion: Literal["anywhere", "in optional properties", "never"]
    #: The most that a schema may have of each thing that `Rewrite` counts.
    limits: Mapping[str, int] = field(default_factory=dict)


_UNIVERSAL = {
    *("$defs", "$ref", "anyOf", "type", "enum", "title", "description"),
    *("properties", "required", "additionalProperties", "items"),
}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_LOOKAROUND_OR_BACKREFERENCE = re.compile(r"\(\?<?[=!]|\\[1-9]")

# "Supported schemas", in OpenAI's guide to structured outputs.
OPENAI = Subset(
    keywords={"const", "default", "minLength", "maxLength", "minItems", "maxItems"}
    | {"minimum", "maximum", "multipleOf"},
    only_if={
        "format": lambda name: name in _FORMATS,
        "pattern": lambda pattern: not _LOOKAROUND_OR_BACKREFERENCE.search(pattern),
        # Draft 4 spells these two as booleans.
        "exclusiveMinimum": lambda bound: not isinstance(bound, bool),
        "exclusiveMaximum": lambda bound: not isinstance(bound, bool),
    },
    closed=True,
    all_required=True,
    describes_references=False,
    recursion="anywhere",
    limits={
        "properties": 5000,
        "depth": 10,
        "enum values": 1000,
        "characters": 120_000,
        "characters in an enum of over 250": 15_000,
    },
)
# "Schema rules", in Anthropic's guide. Only simple patterns work, so like its SDK we send none.
ANTHROPIC = Subset(
    keywords={"const"},
    only_if={"format": lambda name: name in _FORMATS | {"uri"}, "minItems": lambda n: n <= 1},
    closed=True,
    all_required=False,
    describes_references=True,
    recursion="never",
    limits={"optional properties": 24, "unions": 16},
)
# The description of `response_json_schema` in google-genai.
GEMINI = Subset(
    keywords={"format", "prefixItems", "minItems", "maxItems", "minimum", "maximum"}
    | {"propertyOrdering"},
    only_if={"enum": lambda values: all(type(value) in (str, int, float) for value in values)},
    closed=False,
    all_required=False,
    describes_references=False,
    recursion="in optional properties",
)

# These say which keys or items a value has. If one were dropped, what is left of its schema might
# forbid every valid answer.
_STRUCTURE = {
    *("allOf", "oneOf", "if", "then", "else"),
    *("properties", "required", "additionalProperties", "patternProperties", "minProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "items", "prefixItems"),
}
# What may stand beside ``anyOf`` or ``$ref``.
_BESIDE_A_CHOICE = {"$defs", "$ref", "anyOf", "title", "description"}
_ITEM_LIMITS = ("minItems", "maxItems")
_NOT_WORTH_DESCRIBING = {"$schema", "$comment", "discriminator"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class Rewrite:
    """One schema, rewritten into one subset."""

    def __init__(self, schema: Json, subset: Subset, omission_matters: bool) -> None:
        self._subset = subset
        self._omission_matters = omission_matters
        self._counts: Counter[str] = Counter()
        self._fits = True
        #: The nearest schema that the vendor accepts.
        self.schema = self._visit(schema, depth=0)
        self._limit_recursion()

    @property
    def enforceable(self) -> Json | None:
        """The schema, or None if the vendor would refuse it or would rule out a proper answer."""
        is_small = all(self._counts[name] <= most for name, most in self._subset.limits.items())
        return self.schema if self._fits and is_small and "properties" in self.schema else None

    def _visit(self, original: Json | bool, depth: int) -> Json:
        node = _simplified(original, "const" in self._subset.keywords)
        if self._subset.all_required and node.get("default", True) is None:
            del node["default"]  # it says nothing once the property is required
        is_choice = bool(node.keys() & {"anyOf", "$ref"})
        kept = {key: node[key] for key in node if self._accepts(key, node[key], is_choice)}
        if (node.keys() - kept.keys()) & _STRUCTURE or node.keys() >= {"anyOf", "$ref"}:
            self._fits = False
            kept = {key: node[key] for key in node if key in _BESIDE_A_CHOICE - {"anyOf", "$ref"}}
            if node.get("type") == "object":
                kept |= {"type": "object", "additionalProperties": True}
        _describe(kept, {key: node[key] for key in node if key not in kept})

        if "object" in _types_of(kept):
            depth += 1
            if self._subset.closed:
                self._close(kept)
        if self._subset.closed and _is_free_form(kept):
            self._fits = False
        self._count(kept, depth)

        definitions = kept.pop("$defs", None)
        kept = with_children(_without_booleans(kept), lambda child: self._visit(child, depth))
        if "$ref" in kept and len(kept) > 1 and not self._subset.describes_references:
            kept = {"anyOf": [{"$ref": kept.pop("$ref")}], **kept}
        if definitions:
            kept["$defs"] = {name: self._visit(child, 0) for name, child in definitions.items()}
        return kept

    def _accepts(self, key: str, value: Any, is_choice: bool) -> bool:
        if is_choice:
            return key in _BESIDE_A_CHOICE
        if key in self._subset.only_if:
            return self._subset.only_if[key](value)
        return key in _UNIVERSAL or key in self._subset.keywords

    def _close(self, node: Json) -> None:
        """Allow an object only the properties that it lists."""
        # An object that lists its properties, and says nothing of others, is taken to want none.
        lists_them = node.get("properties") if self._omission_matters else "properties" in node
        if node.get("additionalProperties", not lists_them) is not False:
            self._fits = False
        node["additionalProperties"] = False
        names, required = node.setdefault("properties", {}).keys(), set(node.get("required", ()))
        if required - names:
            self._fits = False
        if self._subset.all_required:
            if names - required and self._omission_matters:
                self._fits = False
            node["required"] = list(names)

    def _count(self, node: Json, depth: int) -> None:
        properties = node.get("properties", {})
        values = [node["const"]] if "const" in node else node.get("enum", ())
        in_values = sum(len(str(value)) for value in values)
        self._counts += {
            "properties": len(properties),
            "optional properties": len(properties.keys() - node.get("required", ())),
            "unions": "anyOf" in node or len(_types_of(node)) > 1,
            "enum values": len(node.get("enum", ())),
            "characters": in_values + sum(map(len, [*properties, *node.get("$defs", ())])),
        }
        self._counts |= Counter(
            {"depth": depth, "characters in an enum of over 250": in_values * (len(values) > 250)}
        )

    def _limit_recursion(self) -> None:
        if self._subset.recursion == "anywhere":
            return
        definitions = self.schema.get("$defs", {})
        uses = {name: references(definition) for name, definition in definitions.items()}
        if any(_leads_to(name, uses[name], uses) for name in definitions):
            self._fits = False
            if self._subset.recursion == "in optional properties":
                _break_required_loops(definitions)


def item_limits(schema: Json) -> int:
    """The sum of the limits that `schema` sets on the lengths of lists."""
    limits = (node.get(key) for node in within(schema) for key in _ITEM_LIMITS)
    return sum(limit for limit in limits if isinstance(limit, int))


def without_item_limits(schema: Json) -> Json:
    """A copy of `schema` that only describes the lengths of its lists."""
    node = with_children(schema, without_item_limits)
    _describe(node, {key: node.pop(key) for key in _ITEM_LIMITS if key in node})
    return node


def _break_required_loops(definitions: Json) -> None:
    """Make a property optional if it leads back to its own definition, with no way to end."""
    needs = {name: _needed_references(definition) for name, definition in definitions.items()}
    for name, definition in definitions.items():
        required, properties = definition.get("required", []), definition.get("properties", {})
        kept = [
            key
            for key in required
            if not _leads_to(name, _needed_references(properties.get(key, {})), needs)
        ]
        if kept != required:
            definition["required"] = kept
            _describe(definition, {"required": required})


def _needed_references(node: Json) -> set[str]:
    """The definitions that `node` uses outside optional properties and lists that may be empty."""
    if "$ref" in node:
        return {node["$ref"].removeprefix(DEFS)}
    properties = node.get("properties", {})
    children = [properties[key] for key in node.get("required", ()) if key in properties]
    children += [*node.get("anyOf", ()), *node.get("prefixItems", ())]
    if node.get("minItems") and "items" in node:
        children.append(node["items"])
    return set().union(*map(_needed_references, children))


def _simplified(original: Json | bool, has_const: bool) -> Json:
    """A copy of the schema, in the spelling that the most vendors accept."""
    if isinstance(original, bool):
        return {} if original else {"not": {}}
    node = {key: value for key, value in original.items() if key not in _NOT_WORTH_DESCRIBING}
    if len(parts := node.get("allOf", ())) == 1 and isinstance(parts[0], dict):
        rest = {key: value for key, value in node.items() if key != "allOf"}
        if both := combined(parts[0], rest):
            return _simplified(both, has_const)
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if "const" in node and not has_const:
        node["enum"] = [node.pop("const")]
    if not node.keys() & {"anyOf", "$ref"} and not isinstance(node.get("type"), str):
        _type_the_literals(node)
    return node


def _type_the_literals(node: Json) -> None:
    """Give an ``enum`` or a ``const`` one type, or make it a union with a part for each type."""
    by_type: dict[str | None, list[Any]] = {}
    for value in [node["const"]] if "const" in node else node.get("enum", ()):
        by_type.setdefault(_TYPES.get(type(value)), []).append(value)
    if allowed := set(_types_of(node)):
        allowed |= {"integer"} if "number" in allowed else set()
        by_type = {name: values for name, values in by_type.items() if name in {None, *allowed}}
    if None in by_type or not by_type:
        return
    if len(by_type) == 1:
        [(node["type"], values)] = by_type.items()
        if "enum" in node:
            node["enum"] = values
        return
    node.pop("type", None)
    del node["enum"]
    node["anyOf"] = [
        {"type": name} if name == "null" else {"type": name, "enum": values}
        for name, values in by_type.items()
    ]


def _without_booleans(node: Json) -> Json:
    """`node`, with its subschemas `true` and `false` spelled as objects, which vendors want."""

    def spelled(child: Any) -> Any:
        return _simplified(child, has_const=True) if isinstance(child, bool) else child

    if "properties" in node:
        node["properties"] = {name: spelled(child) for name, child in node["properties"].items()}
    for key in node.keys() & {"anyOf", "prefixItems"}:
        node[key] = [spelled(child) for child in node[key]]
    if "items" in node:
        node["items"] = spelled(node["items"])
    return node


def _types_of(node: Json) -> list[str]:
    types = node.get("type", [])
    return [types] if isinstance(types, str) else types


def _is_free_form(node: Json) -> bool:
    values = [node.get("const"), *node.get("enum", ())]
    return (
        not node.keys() & {"type", "anyOf", "$ref"}
        or ("array" in _types_of(node) and "items" not in node)
        or any(isinstance(value, dict | list) for value in values)
    )


def _describe(node: Json, dropped: Json) -> None:
    """Add the `dropped` keywords to the description of `node`."""
    if facts := ", ".join(f"{key}: {value}" for key, value in dropped.items()):
        node["description"] = f"{node.get('description', '')}\n\n{{{facts}}}".lstrip()


def _leads_to(goal: str, start: set[str], uses: Mapping[str, set[str]]) -> bool:
    """Whether following references from the definitions in `start` comes to `goal`."""
    seen: set[str] = set()
    while start and goal not in start:
        seen |= start
        start = {used for name in start for used in uses.get(name, ())} - seen
    return goal in start
