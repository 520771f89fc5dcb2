"""One request's 400 changes another request only if the model never takes the form."""

import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from llmretry._protocols.requests.forms import ONCE
from llmretry._protocols.requests.request import Request
from llmretry._providers.endpoint import resolve

BARE = "Request contains an invalid argument."
IMAGE = {"type": "image_url", "image_url": "data:image/png;base64,AAAA"}


class City(BaseModel):
    name: str


class Code(BaseModel):
    code: str = Field(pattern="^[A-Z]+$")


class Many(BaseModel):
    names: list[str] = Field(max_length=1000)


class Model:
    """Builds bodies and remembers refusals as a client does. Nothing is sent."""

    def __init__(self, protocol, name="m"):
        self.endpoint, self.remembered = resolve(name, protocol, "http://127.0.0.1"), frozenset()

    def body(self, prompt="Hi", **options):
        return self.endpoint.body(Request(prompt, options), True, self.remembered).decode()

    def refused(self, words, prompt="Hi", **options):
        """The body that is sent after a 400, and answered. None if the 400 is raised."""
        said = json.dumps({"error": {"message": words, "type": "invalid_request_error"}})
        request = Request(prompt, options)
        name = self.endpoint.refused_form(said, request, True, self.remembered)
        resent = name and self.endpoint.body(request, True, self.remembered | {name}).decode()
        if name and not name.startswith(ONCE):
            self.remembered |= {name}
        return resent


# What a request may use, and what a server may call it.
FEATURES = {
    "stop": {"stop": "."},
    "temperature": {"temperature": 0},
    "top_p": {"top_p": 0.5},
    "seed": {"seed": 1},
    "tools": {"tools": [{"name": "f"}]},
    "system messages": {"system": "Be brief."},
    "logit_bias": {"extra_body": {"logit_bias": {"1": 1}}},
    "images": {"prompt": [{"role": "user", "content": [IMAGE]}]},
}
# What we may choose, and the options that make us choose it.
CHOICES = {
    "reasoning_effort": {"reasoning": True},
    "thinking": {"reasoning": False},
    "response_format": {"output": City},
    "stream_options": {},
    "max_tokens": {"max_tokens": 2000},
}
CLASHES = [
    "'{other}' is not supported when {ours} is set",
    "Unsupported parameter: '{ours}' cannot be used with {other} on this model.",
    "{ours} and {other} are mutually exclusive",
    "Invalid parameter: remove either {other} or {ours}.",
    "{ours} is not supported with one of your other settings",
]
protocols = st.sampled_from(["chat", "responses", "anthropic", "gemini"])
choices, features = st.sampled_from(list(CHOICES)), st.sampled_from(list(FEATURES))


def options_for(protocol, ours, *others):
    assume(protocol != "responses" or "stop" not in others)
    return CHOICES[ours] | {k: v for other in others for k, v in FEATURES[other].items()}


@given(protocols, choices, features, st.sampled_from(CLASHES), st.sets(features))
def test_a_clash_changes_no_later_request(protocol, ours, other, words, later):
    # A schema that is refused beside tools goes in the prompt, for requests with tools.
    assume((ours, other) != ("response_format", "tools"))
    model = Model(protocol)
    resent = model.refused(
        words.format(ours=ours, other=other), **options_for(protocol, ours, other)
    )
    assert resent is None or ours in ("stream_options", "max_tokens")
    for options in options_for(protocol, ours, other), options_for(protocol, ours, *later):
        assert model.body(**options) == Model(protocol).body(**options)


@given(protocols, st.sampled_from(list(CHOICES)[:3]), features, st.sets(features))
def test_a_clash_that_is_not_named_changes_no_request_without_it(protocol, ours, other, later):
    model = Model(protocol)
    model.refused(f"{ours} is not supported", **options_for(protocol, ours, other))
    options = options_for(protocol, ours, *later - {other})
    assert model.body(**options) == Model(protocol).body(**options)


@pytest.mark.parametrize(
    "words",
    [
        "prompt (195000) + max_tokens (32000) exceeds the limit",
        "max_tokens is too large: this model has 5000 tokens left",
        "195000 input + 32000 max_tokens > 200000 for this model",
        "max_tokens must be at most 5000",
        "This model takes 200000 tokens, which 195000 and a max_tokens of 32000 exceed",
        "max_tokens exceeds the model's 8000 output tokens per minute",
    ],
)
def test_a_long_prompt_does_not_cut_the_cap_of_others(words):
    model = Model("anthropic", "claude-sonnet-5-5")
    model.refused(words)
    assert '"max_tokens":32000' in model.body()


@pytest.mark.parametrize(
    ("words", "is_lasting"),
    [
        ("Unsupported parameter: 'reasoning_effort' is not supported with this model.", True),
        ("reasoning_effort is not enabled for this model", True),
        ("`reasoning_effort` must be one of `none` or `default`", True),
        ("Reasoning is temporarily unavailable", False),
        ("reasoning_effort is unsupported for inputs over 100000 tokens", False),
        ("Unsupported prompt: it asks for the model's reasoning", False),
        ("The reasoning parser failed", False),
    ],
)
def test_an_effort_is_given_up_only_if_the_model_never_takes_it(words, is_lasting):
    model = Model("chat")
    model.refused(words, reasoning=True)
    assert ('"medium"' not in model.body("Another prompt", reasoning=True)) == is_lasting


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic", "gemini"])
@pytest.mark.parametrize(
    "words",
    [
        "Unsupported JSON schema fields: pattern",
        "Unsupported JSON schema",
        "response_format: unsupported type 'tuple'",
        "JSON schema conversion failed",
        "ref loops are only supported if they include optional or nullable property values",
        "This model does not support the keyword minLength in a json_schema",
    ],
)
def test_a_fault_in_one_schema_leaves_others_enforced(protocol, words):
    model = Model(protocol)
    assert model.refused(words, output=Code)
    assert model.body(output=City) == Model(protocol).body(output=City)


@pytest.mark.parametrize(
    "words",
    [
        "'response_format' of type 'json_schema' is not supported with this model.",
        "This model does not support response format `json_schema`.",
        "'response_format.type' must be 'json_object' or 'text'",
    ],
)
def test_a_mode_that_is_never_taken_is_remembered_for_other_schemas(words):
    model = Model("chat")
    model.refused(words, output=Code)
    assert "json_object" in model.body("Another prompt", output=City)


@pytest.mark.parametrize(
    "words", ["Unsupported JSON schema fields: pattern", "Cannot compile a pattern in the schema"]
)
def test_a_keyword_that_is_refused_is_remembered_for_its_schema(words):
    model = Model("gemini")
    assert model.refused(words, output=Code) == model.body(output=Code)


@pytest.mark.parametrize(
    "words",
    [
        "Function calling with a response mime type: 'application/json' is unsupported",
        "JSON mode is not supported with tools",
    ],
)
def test_a_schema_that_is_refused_beside_tools_goes_in_the_prompt_only_there(words):
    model, tools = Model("gemini"), FEATURES["tools"]
    assert model.refused(words, output=City, **tools) == model.body(output=City, **tools)
    assert "responseJsonSchema" in model.body(output=City)


def test_a_choice_that_costs_nothing_gives_way_in_a_clash():
    resent = Model("chat").refused("stream_options is not allowed with tools", **FEATURES["tools"])
    assert "stream_options" not in resent


@pytest.mark.parametrize("words", [BARE, "A constraint has too many states for serving."])
def test_large_limits_on_lists_are_only_described_once_refused(words):
    lists = {"type": "object", "properties": {"maxItems": {"type": "array", "maxItems": 100}}}
    tools = [{"name": f"f{number}", "parameters": lists} for number in range(10)]
    for options in {"output": Many}, {"tools": [Many]}, {"tools": tools}:
        model = Model("gemini")
        assert '"maxItems":1' in model.body(**options)
        resent = model.refused(words, **options)
        assert '"maxItems":1' not in resent and "{maxItems: 100" in resent
        assert "JsonSchema" in resent and resent == model.body(**options)
    assert '"maxItems":100' in model.body(tools=tools[:9])


def test_what_else_a_bare_400_may_mean_is_tried_and_not_remembered():
    model = Model("gemini")
    assert "MINIMAL" in model.refused(BARE, reasoning=False)
    assert "match this JSON Schema" in model.refused(BARE, output=City)
    assert not model.remembered
    for options in {}, {"reasoning": True}, {"reasoning": "none"}, {"tools": [City]}:
        assert model.refused(BARE, **options) is None
