"""Typed answers."""

import dataclasses
import datetime
import enum
import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, RootModel, Strict

import llmretry
from llmretry._protocols.schemas.schema import correction, shape_of, tool_shape
from llmretry.testing import Call, Finish

from ..support import both_modes, every_protocol, failure_of


class River(BaseModel):
    name: str
    km: int = Field(ge=1)
    note: str | None = None


class Tree(BaseModel):
    title: str
    children: list["Tree"] = []


class Tally(BaseModel):
    counts: dict[str, int]


@every_protocol
@both_modes
def test_the_answer_is_validated(serve, protocol, streaming):
    provider = serve(['{"name": "Nile", ', '"km": 6650}'])
    reply = provider.client(protocol, streaming=streaming).complete("Hi", output=River)
    assert reply.parsed == River(name="Nile", km=6650)
    assert "'km'" in str(provider.requests[0].json)


@every_protocol
@pytest.mark.parametrize(
    ("text", "reason", "words"),
    [
        ('{"name": "Nile", "km": 0}', "stop", "km Input should be greater"),
        ('{"name": "Ni', "length", "raise max_tokens"),
        ('Here: ```json\n{"name": "Nile", "km": 1}\n```', "stop", "Invalid JSON"),
    ],
)
def test_an_invalid_answer_is_an_error_with_its_text(serve, protocol, text, reason, words):
    error = failure_of(serve([text, Finish(reason)]).client(protocol).complete, "Hi", output=River)
    assert (type(error), error.text, error.attempt) == (llmretry.InvalidOutput, text, 1)
    assert words in str(error)


def test_a_turn_of_tool_calls_has_nothing_to_parse(serve):
    assert serve(Call("River")).client().complete("Hi", output=River, tools=[River]).parsed is None


def test_a_dataclass_serves_too(serve):
    point = dataclasses.make_dataclass("Point", [("x", int)])
    assert serve('{"x": 1}').client().stream("Hi", output=point).result().parsed == point(1)


def test_schemas_are_tightened_for_each_provider():
    shape = shape_of(River)
    assert shape.strict["required"] == ["name", "km", "note"]
    assert shape.strict["additionalProperties"] is False
    assert shape.for_anthropic["properties"]["km"]["description"] == "{minimum: 1}"
    assert shape.schema == River.model_json_schema()


def test_a_recursive_model_has_an_object_at_its_root():
    schema = shape_of(Tree).strict
    assert (schema["type"], list(schema["properties"])) == ("object", ["title", "children"])


def test_a_free_form_field_is_never_forced_empty(serve):
    provider = serve('{"counts": {"a": 1}}')
    assert provider.client().complete("Hi", output=Tally).parsed.counts == {"a": 1}
    assert provider.requests[0].json["response_format"]["json_schema"]["strict"] is False
    assert shape_of(Tally).for_anthropic is None


class Mood(enum.Enum):
    GLAD = "glad"
    SAD = "sad"


class Reading(BaseModel):
    value: int = 0


NILE = {"name": "Nile", "km": 1, "note": None}
LABEL = {
    "type": "object",
    "properties": {"label": {"enum": ["bug", "idea"]}, "score": {"type": "number", "maximum": 1}},
    "required": ["label"],
}


def parse(output, text, reason="stop"):
    return shape_of(output).validate(llmretry.Reply(text, finish_reason=reason), text)


def refusal(output, text, reason="stop"):
    with pytest.raises(llmretry.InvalidOutput) as caught:
        parse(output, text, reason)
    return caught.value


@pytest.mark.parametrize(
    ("output", "value", "parsed"),
    [
        (list[River], [NILE], [River(**NILE)]),
        (Literal["yes", "no"], "no", "no"),
        (Mood, "sad", Mood.SAD),
        (River | Tree, NILE, River(**NILE)),
        (River | None, None, None),
        (int, 0, 0),
        (bool, False, False),
        (tuple[int, str], [1, "a"], (1, "a")),
        (RootModel[list[int]], [1], RootModel[list[int]]([1])),
        (Annotated[int, Field(ge=1), {"unhashable": []}], 7, 7),
        (Annotated[datetime.date, Strict()], "2020-01-02", datetime.date(2020, 1, 2)),
        ({"type": "array", "items": LABEL}, [{"label": "bug"}], [{"label": "bug"}]),
        ({"type": ["string", "null"]}, None, None),
        ({"type": "array", "items": {"$ref": "#"}}, [[], [[]]], [[], [[]]]),
    ],
)
def test_any_root_is_asked_for_as_an_object_and_read_wrapped_or_bare(serve, output, value, parsed):
    provider = serve(json.dumps({"value": value}))
    assert provider.client().complete("Hi", output=output).parsed == parsed
    sent = provider.requests[0].json["response_format"]["json_schema"]["schema"]
    assert (sent["type"], sent["required"]) == ("object", ["value"])
    assert parse(output, json.dumps(value)) == parsed
    assert shape_of(output).jsonable(parsed) == value


@every_protocol
def test_a_json_schema_serves(serve, protocol):
    client = serve('{"label": "bug"}').client(protocol)
    assert client.complete("Hi", output=LABEL).parsed == {"label": "bug"}


def test_a_wrapper_is_never_taken_for_the_value():
    assert parse(Reading | None, '{"value": 3}') == Reading(value=3)
    assert parse(Reading | None, '{"value_": {"value": 3}}') == Reading(value=3)
    # Read as a bare value, each of these would be a Reading with its default.
    refusal(Reading | None, '{"value_": "three"}')
    refusal(Reading | None, '{"why": "so", "value_": {"value": 3}}')


@pytest.mark.parametrize(
    "form", ["```json\n%s\n```", " \n```\r\n%s\r\n```\n", "```JSON %s```", "~~~~ js\n%s\n~~~~"]
)
def test_json_wholly_inside_a_fence_is_parsed(form):
    assert parse(River, form % '{"name": "```", "km": 1}').name == "```"
    assert parse(int, form % 12) == 12


@pytest.mark.parametrize(
    "text", ["```json\n[1]", "```\n[1]\n```\nDone.", "```\n[1]\n```\n```\n[2]\n```", "[1,]", ""]
)
def test_nothing_is_repaired_or_dug_out(text):
    assert refusal(list[int], text).text == text


@pytest.mark.parametrize("output", [int, float, Any, {"type": "number"}])
def test_a_number_at_the_token_limit_may_be_cut(output):
    assert "raise max_tokens" in str(refusal(output, "12", "length"))
    assert parse(output, '{"value": 12}', "length") == 12


@pytest.mark.parametrize(
    "text", ["[NaN]", "[-Infinity]", "[1e999]", '["\\ud83d"]', '["\ud83d"]', "[" * 600 + "]" * 600]
)
def test_only_what_json_can_carry_passes_a_json_schema(text):
    refusal({"type": "array"}, text)
    refusal({"type": "array"}, f'{{"value": {text}}}')


def test_a_recursive_schema_is_followed_only_so_deep():
    schema = {"anyOf": [{"type": "integer"}, {"type": "array", "items": {"$ref": "#"}}]}
    assert parse(schema, "[" * 64 + "1" + "]" * 64)
    assert "more than 64 deep" in str(refusal(schema, "[" * 65 + "1" + "]" * 65))


def test_a_correction_has_every_problem_and_no_advice_to_the_programmer():
    assert correction(refusal(River, '{"km": 0}')) == (
        "The answer is not a valid River: name Field required; km Input should be greater than or "
        "equal to 1. Answer again, with only the corrected JSON."
    )
    assert correction(refusal(LABEL, json.dumps({"label": "x" * 999, "score": 2}))) == (
        "The answer is not a valid response: label is not one of ['bug', 'idea']; score is greater "
        "than the maximum of 1. Answer again, with only the corrected JSON."
    )
    assert "max_tokens" not in correction(refusal(River, '{"na', "length"))
    many = correction(refusal(list[int], json.dumps(["a"] * 1000)))
    assert "and 980 more" in many and len(many) < 2000


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ({"type": "text"}, "not valid at \\$.type"),
        ({"type": "string", "pattern": "("}, "not valid at \\$.pattern"),
        ({"$schema": 7, "type": "string"}, "not valid at"),
        ({"$ref": "#/$defs/missing"}, "not part of it"),
        ({"$ref": "#/required", "required": ["a"]}, "not valid"),
        ({"$ref": "#"}, "defined only by itself"),
        ({"items": {"anyOf": [{"type": "null"}, {"$ref": "#/items"}]}}, "defined only by itself"),
        ({"name": "label", "schema": LABEL}, "Pass the schema itself"),
        ({"label": str}, "is not JSON"),
        ("River", "must be a type"),
        (print, "must be a type"),
        ([River], "has no JSON schema"),
        (River(**NILE), "must be a type"),
        (list["Unknown"], "has no JSON schema"),  # noqa: F821
        (True, "has no JSON schema"),
        (Annotated[str, Field(pattern="(")], "has no JSON schema"),
    ],
)
def test_a_bad_output_is_refused_before_sending(serve, output, words):
    provider = serve("{}")
    with pytest.raises(llmretry.ConfigError, match=words):
        provider.client().complete("Hi", output=output)
    assert not provider.requests


def test_a_remote_reference_is_never_fetched(serve):
    provider = serve("{}")
    schema = {"properties": {"a": {"$ref": f"{provider.url}/schema.json"}}}
    with pytest.raises(llmretry.ConfigError, match="Nothing is downloaded"):
        provider.client().complete("Hi", output=schema)
    assert not provider.requests


def test_a_tool_must_be_an_object():
    assert tool_shape(River) is shape_of(River)
    with pytest.raises(llmretry.ConfigError, match="not a JSON object"):
        tool_shape(Mood)


def test_a_shape_is_built_once_and_never_confused_with_another():
    for make in (lambda: list[River], lambda: Annotated[int, []], lambda: dict(LABEL)):
        assert shape_of(make()) is shape_of(make())
    assert shape_of(Literal["a", "b"]).schema != shape_of(Literal["b", "a"]).schema
    schema = {"type": "integer"}
    assert parse(schema, "1") == 1
    schema["type"] = "string"
    refusal(schema, "1")


def test_parsed_values_become_json():
    class Odd(BaseModel):
        model_config = ConfigDict(ser_json_inf_nan="constants")
        size: float
        kind: str = Field(alias="class")
        span: Annotated[int, AfterValidator(range)]

    parsed = parse(Odd, '{"size": 1e999, "class": "a", "span": 2}')
    assert shape_of(Odd).jsonable(parsed) == {"size": None, "class": "a", "span": "range(0, 2)"}
    assert shape_of(Odd).jsonable(None) is None


@pytest.mark.skipif(not importlib.util.find_spec("mypy"), reason="mypy is not installed")
def test_the_checker_knows_the_types():
    checked = Path(__file__).parents[1] / "typed_use.py"
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", checked], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
