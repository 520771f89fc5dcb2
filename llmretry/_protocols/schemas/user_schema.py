"""A JSON Schema that the user wrote: checked, made portable, and used to validate answers."""

import math
import re
from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from jsonschema import (
    Draft3Validator,
    Draft4Validator,
    Draft6Validator,
    Draft7Validator,
    Draft202012Validator,
    SchemaError,
)
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from ..._base.errors import ConfigError
from ..._base.reply import Json
from ..._base.text import one_line
from .subschemas import ANNOTATIONS, DEFS, with_children

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DRAFTS_WHERE_REF_STANDS_ALONE = (Draft4Validator, Draft6Validator, Draft7Validator)
# These only say where a reference leads.
_ADDRESSES = {"$defs", "definitions", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor"}
# These apply their subschemas to the value itself, and not to a part of it.
_IN_PLACE = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
_IN_PLACE |= {"dependentSchemas", "dependencies"}
# jsonschema recurses, and does not always survive running out of stack. So it is never given
# a value that is nested deeper than this, or references that lead in a circle.
_MAX_DEPTH = 64


class UserSchema:
    def __init__(self, schema: Json) -> None:
        draft: Any = Draft202012Validator
        if isinstance(schema.get("$schema"), str):
            draft = validator_for(schema, default=draft)
        if draft is Draft3Validator:
            raise ConfigError("The JSON Schema in output is of draft 3. Use draft 4 or later.")
        self._draft = draft
        self._specification = specification_with(draft.META_SCHEMA["$schema"])
        known = draft.VALIDATORS.keys() | draft.META_SCHEMA["properties"].keys()
        self._later_keywords: set[str] = Draft202012Validator.VALIDATORS.keys() - known
        self._definitions: Json = {}
        self._names: dict[int, str] = {}  # of each definition, by the id of its original
        # jsonschema's default registry would download a remote reference. An empty one does not.
        registry: Registry[Any] = Registry()
        try:
            self._check(schema)
            resolver = registry.resolver_with_root(self._specification.create_resource(schema))
            #: The schema to send. Its references all point into ``$defs``, as pydantic's do.
            self.portable = self._rewritten(schema, resolver)
            uses = {name: set(_uses_in_place(node)) for name, node in self._definitions.items()}
            TopologicalSorter(uses).prepare()
        except (RecursionError, CycleError):
            raise ConfigError(
                "The JSON Schema in output is nested too deeply, or is defined only by itself."
            ) from None
        self._validator = draft(schema, registry=registry, format_checker=draft.FORMAT_CHECKER)
        if self._definitions:
            self.portable["$defs"] = self._definitions
        if schema.keys() - ANNOTATIONS and not schema.keys() & draft.VALIDATORS.keys():
            raise ConfigError(
                "The dict in output has no JSON Schema keyword that checks anything. Pass the "
                'schema itself, such as {"type": "object", "properties": {...}}.'
            )

    def problems(self, value: Any) -> list[tuple[Iterable[str | int], str]]:
        """The path and the message of everything that is wrong with `value`."""
        if problem := _beyond_limits(value):
            return [((), problem)]
        try:
            errors = [best_match([error]) for error in self._validator.iter_errors(value)]
        except (RecursionError, OverflowError):
            return [((), "It is nested too deeply, or has a number too large, to be checked")]
        # Most messages begin with the whole value, which can be long and private.
        return [
            (error.absolute_path, error.message.removeprefix(f"{error.instance!r} "))
            for error in errors
        ]

    def _check(self, schema: Any) -> None:
        try:
            self._draft.check_schema(schema)
        except SchemaError as error:
            raise ConfigError(
                f"The JSON Schema in output is not valid at {one_line(error.json_path, 200)}: "
                f"{one_line(error.message, 200)}. It was read as {self._specification.name}."
            ) from error

    def _rewritten(self, original: Json, resolver: Any) -> Json:
        def child(node: Json) -> Json:
            resource = self._specification.create_resource(node)
            return self._rewritten(node, resolver.in_subresource(resource))

        if isinstance(original.get("items"), bool):
            original.pop("additionalItems", None)  # it has no effect, but jsonschema fails on it
        left_out = _ADDRESSES | self._ignored(original)
        node = with_children({k: v for k, v in original.items() if k not in left_out}, child)
        for key in node.keys() & _REFERENCES:
            node["$ref"] = DEFS + self._define(str(node.pop(key)), resolver)
        if "properties" in node:
            node.setdefault("type", "object")
        if isinstance(node.get("items"), list):  # a tuple, as drafts before 2020 spell it
            node["prefixItems"] = node.pop("items")
            if "additionalItems" in node:
                node["items"] = node.pop("additionalItems")
        return node

    def _ignored(self, node: Json) -> set[str]:
        """The keywords that this draft ignores in `node`, but a vendor would enforce."""
        if "$ref" in node and self._draft in _DRAFTS_WHERE_REF_STANDS_ALONE:
            return node.keys() - ANNOTATIONS - {"$ref", "$schema"}
        return self._later_keywords

    def _define(self, reference: str, resolver: Any) -> str:
        """Copy what `reference` leads to into the definitions, and return its name there."""
        try:
            target = resolver.lookup(reference)
        except (Unresolvable, ValueError, TypeError) as error:
            raise ConfigError(
                f"The JSON Schema in output refers to {one_line(reference, 200)!r}, which is not "
                "part of it. Nothing is downloaded, so copy that schema into $defs."
            ) from error
        original = target.contents
        if id(original) not in self._names:
            self._check(original)  # it may be under a keyword that JSON Schema does not know
            name = re.sub(r"[^\w-]", "", reference.rpartition("/")[2], flags=re.ASCII) or "root"
            while name in self._definitions:
                name += "_"
            self._names[id(original)] = name
            self._definitions[name] = original  # takes the name before any definition inside it
            if isinstance(original, dict):
                self._definitions[name] = self._rewritten(original, target.resolver)
        return self._names[id(original)]


def _uses_in_place(node: Json | bool) -> Iterator[str]:
    """The definitions that `node` applies to the same value as itself."""
    pending = [node] if isinstance(node, dict) else []
    while pending:
        node = pending.pop()
        if "$ref" in node:
            yield node["$ref"].removeprefix(DEFS)
        with_children({key: node[key] for key in node.keys() & _IN_PLACE}, pending.append)


def _beyond_limits(value: Any) -> str | None:
    """What makes `value` unacceptable under any schema, if anything does."""
    level = [value]
    for _ in range(_MAX_DEPTH + 1):
        deeper: list[Any] = []
        for item in level:
            if isinstance(item, dict | list):
                deeper += item.values() if isinstance(item, dict) else item
            elif isinstance(item, float) and not math.isfinite(item):  # as 1e999 is parsed
                return "Every number must be finite"
        if not deeper:
            return None
        level = deeper
    return f"It is nested more than {_MAX_DEPTH} deep"
