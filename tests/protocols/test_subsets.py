"""Schemas as each vendor accepts them."""

import copy
import decimal
import json
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, HttpUrl
from typing_extensions import TypedDict

import llmretry
from llmretry._protocols.schemas.schema import shape_of
from llmretry._protocols.schemas.subschemas import within

from .test_output import Mood, Tree, parse, refusal


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Page(BaseModel):
    tags: set[str]
    url: HttpUrl
    path: Path
    price: decimal.Decimal
    mood: Mood = Field(description="How it reads")
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    rank: Literal[1, "top", None]
    stars: int = Field(gt=0)
    seen: list[str] = Field(default_factory=list)


class Link(BaseModel):
    name: str
    next: "Link | None"


class Partial(TypedDict):
    name: str
    note: NotRequired[str]


def thing(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required}


TEXT = {"type": "string"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
PAGE = {"tags": ["a"], "url": "https://example.com/", "path": "a", "price": "1.5", "mood": "sad"}
PAGE |= {"pet": {"kind": "dog"}, "rank": None, "stars": 1, "seen": []}

# An output, a proper answer to it, and whether OpenAI and Anthropic can enforce it.
CASES = {
    "a model": (Page, PAGE, True, True),
    "recursion": (Tree, {"title": "a", "children": []}, True, False),
    "required recursion": (Link, {"name": "a", "next": None}, True, False),
    "a tuple": (tuple[int, str], [1, "a"], False, False),
    "a dict": (dict[Mood, int], {"sad": 1}, False, False),
    "anything": (list[Any], [{"a": 1}], False, False),
    "a key that may be absent": (Partial, {"name": "a"}, False, True),
    "an optional property": (thing(["a"], a=TEXT, b=TEXT), {"a": ""}, False, True),
    "no type": ({"properties": {"a": {"enum": ["x"]}}, "required": ["a"]}, {"a": "x"}, True, True),
    "type lists": (
        thing(a={"type": ["string", "null"], "enum": ["x", None]}, b={"type": ["string", "null"]}),
        {"a": None, "b": None},
        True,
        True,
    ),
    "an object or null": (thing(a=TEXT) | {"type": ["object", "null"]}, None, True, True),
    "definitions": (
        DRAFT_7 | thing(a={"$ref": "#/definitions/a~1b"}) | {"definitions": {"a/b": thing(b=TEXT)}},
        {"a": {"b": ""}},
        True,
        True,
    ),
    "a pointer, under a wrapper": (
        {"type": "array", "items": thing(a=TEXT, b={"$ref": "#/items/properties/a"})},
        [{"a": "", "b": ""}],
        True,
        True,
    ),
    "an id and an anchor": (
        thing(a={"$ref": "urn:x#t"}) | {"$id": "urn:x", "$defs": {"b": TEXT | {"$anchor": "t"}}},
        {"a": ""},
        True,
        True,
    ),
    "a root reference": (
        {"$ref": "#/$defs/a", "$defs": {"a": thing(a=TEXT)}},
        {"a": ""},
        True,
        True,
    ),
    "root recursion": (thing(a={"type": "array", "items": {"$ref": "#"}}), {"a": []}, True, False),
    "a root union": (
        {"type": "object", "oneOf": [thing(a=TEXT), thing(b=TEXT)]},
        {"b": ""},
        True,
        True,
    ),
    "true": (thing(a=True, b={"type": "array", "items": True}), {"a": 1, "b": [1]}, False, False),
    "false": (thing([], a=False), {}, False, False),
    "any object": ({"type": "object"}, {"a": 1}, False, False),
    "no properties listed": (thing(), {"a": 1}, False, False),
    "more properties": (thing(a=TEXT) | {"additionalProperties": TEXT}, {"a": "", "b": ""}, 0, 0),
    "patterns": (thing(a=TEXT) | {"patternProperties": {"^x": TEXT}}, {"a": "", "x": ""}, 0, 0),
    "required but not listed": (thing(["a", "b"], a=TEXT), {"a": "", "b": 1}, False, False),
    "allOf": (thing(a={"allOf": [thing(b=TEXT), thing(c=TEXT)]}), {"a": {"b": "", "c": ""}}, 0, 0),
    "allOf with one part": (thing(a={"allOf": [TEXT], "title": "A"}), {"a": ""}, True, True),
    "one of two keys": (
        thing([], a=TEXT, b=TEXT) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"a": ""},
        False,
        False,
    ),
    "an old tuple": (DRAFT_7 | {"type": "array", "items": [TEXT, True]}, ["", 1], False, False),
    "a later draft's tuple": (
        DRAFT_7 | {"type": "array", "prefixItems": [{"type": "integer"}], "items": TEXT},
        ["a"],
        True,
        True,
    ),
    "a later draft's const": (DRAFT_4 | TEXT | {"const": "a"}, "b", True, True),
    "an old reference, which hides its siblings": (
        DRAFT_7 | {"$ref": "#/definitions/a", "maxLength": 1, "definitions": {"a": TEXT}},
        "abc",
        True,
        True,
    ),
    "additional items with no tuple": (
        DRAFT_7 | {"type": "array", "items": True, "additionalItems": False},
        [1],
        False,
        False,
    ),
    "an old bound": (DRAFT_4 | {"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1, 1, 1),
    "an enum of lists": (thing(a={"enum": [[1], [2]]}), {"a": [1]}, False, False),
    "properties named as keywords": (
        thing(id=TEXT, definitions=TEXT, default=TEXT, **{"$ref": TEXT}),
        {"id": "", "definitions": "", "default": "", "$ref": ""},
        True,
        True,
    ),
    "a long enum": ({"enum": list(range(1001))}, 5, False, True),
    "many unions": (
        thing(**{name: {"type": ["string", "null"]} for name in "abcdefghijklmnopq"}),
        dict.fromkeys("abcdefghijklmnopq"),
        True,
        False,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_proper_answer_stays_possible(case):
    output, answer, is_strict, suits_anthropic = CASES[case]
    before = copy.deepcopy(output)
    shape = shape_of(output)
    if shape.wrapper_key:
        answer = {shape.wrapper_key: answer}
    assert (bool(shape.strict), bool(shape.for_anthropic)) == (is_strict, suits_anthropic)
    for schema in filter(None, [shape.strict, shape.for_anthropic, shape.for_gemini]):
        Draft202012Validator.check_schema(schema)
        Draft202012Validator(schema).validate(answer)
        assert schema["type"] == "object"
    parse(output, json.dumps(answer))
    assert output == before


@pytest.mark.parametrize("case", CASES)
def test_nothing_is_sent_that_a_vendor_refuses(case):
    shape = shape_of(CASES[case][0])
    for node in within(shape.strict) if shape.strict else ():
        assert not node.keys() & {"uniqueItems", "oneOf", "allOf", "prefixItems", "$schema"}
        assert node.keys() & {"type", "anyOf"} or list(node) == ["$ref"]
        assert node.get("format") not in ("uri", "path") and "(?!" not in node.get("pattern", "")
        assert node.get("required", []) == list(node.get("properties", []))
    for node in within(shape.for_anthropic or {}):
        assert not node.keys() & {"minimum", "exclusiveMinimum", "minLength", "oneOf", "pattern"}
        assert not node.keys() >= {"anyOf", "type"}
        assert "properties" not in node or node["additionalProperties"] is False
    for node in within(shape.for_gemini):
        assert not node.keys() & {"const", "uniqueItems", "exclusiveMinimum", "allOf", "default"}
        assert "$ref" not in node or len(node) == 1


def test_a_dropped_constraint_is_described_and_still_checked():
    sent = shape_of(Page).strict["properties"]
    assert sent["tags"]["description"] == "{uniqueItems: True}"
    assert sent["url"]["description"] == "{format: uri}"
    assert "url Input should be a valid URL" in str(refusal(Page, json.dumps(PAGE | {"url": "a"})))
    days = {"type": "array", "items": TEXT | {"format": "date"}, "uniqueItems": True}
    assert "non-unique" in str(refusal(days, '["2020-01-02", "2020-01-02"]'))
    assert "0 is not a 'date'" in str(refusal(days, '["Monday"]'))


def test_gemini_gets_an_enum_for_a_const_and_recursion_only_where_it_is_optional():
    assert shape_of(Cat).for_gemini["properties"]["kind"]["enum"] == ["cat"]
    link = shape_of(Link).for_gemini["$defs"]["Link"]
    assert (link["required"], link["description"]) == (["name"], "{required: ['name', 'next']}")


@pytest.mark.parametrize(("least", "required"), [(0, ["children"]), (1, [])])
def test_for_gemini_a_list_that_may_be_empty_stays_required_in_a_loop(least, required):
    children = {"type": "array", "items": {"$ref": "#/$defs/Node"}, "minItems": least}
    schema = {"$ref": "#/$defs/Node", "$defs": {"Node": thing(children=children)}}
    assert shape_of(schema).for_gemini["$defs"]["Node"]["required"] == required


def test_a_schema_nested_past_the_limit_is_not_strict():
    schema = TEXT
    for _ in range(10):
        schema = thing(a=schema)
    assert shape_of(schema).strict and not shape_of(thing(a=schema)).strict
    for _ in range(200):
        schema = thing(a=schema)
    with pytest.raises(llmretry.ConfigError, match="nested too deeply"):
        shape_of(schema)
