"""Every recording gives its expected result, whole and split at random."""

import json
import random
from itertools import pairwise

import pydantic
import pytest

import llmretry
from llmretry.testing import ScriptedProvider, Status

from ..corpus import CORPUS, cases
from ..support import decode

pytestmark = pytest.mark.skipif(not CORPUS.is_dir(), reason="the recordings are not here")
every_case = pytest.mark.parametrize(
    ("case", "body"), [pytest.param(case, body, id=name) for name, case, body in cases()]
)


def split(body, seed):
    rng = random.Random(seed)
    cuts = sorted(rng.sample(range(1, len(body)), min(len(body) - 1, rng.choice([3, 40, 900]))))
    return [body[start:end] for start, end in pairwise([0, *cuts, len(body)])]


def check(reply, expect):
    assert reply.text == expect["text"]
    assert reply.reasoning == expect["reasoning"]
    calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
    assert calls == expect["tool_calls"]
    assert reply.raw_finish_reason == expect["finish"]
    assert reply.usage.input_tokens == expect["input_tokens"]
    assert reply.usage.output_tokens == expect["output_tokens"]


@every_case
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "split"])
def test_recording(case, body, whole):
    script = Status(case["status"], body) if whole or case["status"] != 200 else split(body, 0)
    expect = case["expect"]
    with ScriptedProvider(script, "Fine.") as provider:
        client = provider.client(case["protocol"], streaming=case["stream"], max_retries=0)
        if expect.get("error"):
            with pytest.raises((llmretry.ProviderError, llmretry.BrokenToolCall)) as caught:
                client.complete("Hi")
            assert " ".join(expect["message"].split()) in str(caught.value)
            return
        if not (expect["text"].strip() or expect["tool_calls"]):
            with pytest.raises(llmretry.EmptyCompletion) as caught:
                client.complete("Hi")
            check(caught.value.partial, expect)
            assert expect.get("refusal", "") in str(caught.value)
            return
        reply = client.complete("Hi")
        check(reply, expect)

        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in reply.tool_calls
        ]
        stored = json.loads(json.dumps(reply.message))
        client.complete([{"role": "user", "content": "Hi"}, stored, *results])
        sent = json.dumps(provider.requests[1].json)
        alternatives = case.get("must_echo_alt") or []
        for position, echo in enumerate(case.get("must_echo") or []):
            accepted = [echo, *filter(None, alternatives[position : position + 1])]
            assert any(json.dumps(text)[1:-1] in sent for text in accepted)


@pytest.mark.parametrize(
    ("case", "body"), [pytest.param(*rest, id=name) for name, *rest in cases("more/faults")]
)
def test_a_recording_that_is_easily_misread(serve, case, body):
    expect = case["expect"]
    client = serve(Status(case["status"], body)).client(
        case["protocol"], streaming=case["stream"], max_retries=0
    )
    if "raises" in expect:
        with pytest.raises(getattr(llmretry, expect["raises"])) as caught:
            client.complete("Hi")
        assert caught.value.transient is expect["transient"]
    elif "parsed" in expect:
        fields = {name: (type(value), ...) for name, value in expect["parsed"].items()}
        reply = client.complete("Hi", output=pydantic.create_model("Answer", **fields))
        assert reply.parsed.model_dump() == expect["parsed"]
    else:
        reply = client.complete("Hi")
        assert (reply.text, reply.reasoning.strip()) == (expect["text"], expect["reasoning"])


AFTER_A_TOOL = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f"}}]},
    {"role": "tool", "tool_call_id": "c", "content": "ok"},
]


@pytest.mark.parametrize(
    ("case", "body"), [pytest.param(*rest, id=name) for name, *rest in cases("more/misjudged")]
)
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "split"])
def test_a_recording_that_is_easily_misjudged(serve, case, body, whole):
    expect, provider = case["expect"], serve(Status(200, body) if whole else split(body, 0))
    stream = provider.client(case["protocol"], streaming=case["stream"]).stream(AFTER_A_TOOL)
    if "raises" in expect:
        with pytest.raises(getattr(llmretry, expect["raises"])) as caught:
            stream.result()
        assert expect.get("message", "") in str(caught.value)
        assert "proxy" not in str(caught.value) and "arguments" not in str(caught.value)
        if expect.get("transient") is False:
            assert (caught.value.transient, len(provider.requests)) == (False, 1)
    else:
        assert "".join(stream.text()) == stream.result().text == expect["text"]
        assert stream.result().reasoning.count("The user is asking") <= 1


@every_case
def test_events_do_not_depend_on_the_split(case, body):
    whole = decode(case["protocol"], [body])
    for seed in range(5):
        assert decode(case["protocol"], split(body, seed)) == whole


@every_case
def test_a_recording_cut_anywhere_is_whole_or_an_error(case, body):
    expect = case["expect"]
    # These give a finish reason before their end, so that a cut after it cannot be told.
    if expect.get("error") or {"content-after-finish", "finish-repeated"} & {*case["tags"]}:
        return
    line_ends = [at + 1 for at, byte in enumerate(body) if byte == 10]
    rng = random.Random(0)
    for length in rng.sample(line_ends, min(len(line_ends), 15)) + rng.sample(
        range(1, len(body)), 15
    ):
        _, outcome = decode(case["protocol"], [body[:length]], broken=True)
        if isinstance(outcome, llmretry.Reply):
            assert outcome.text == expect["text"]
            assert len(outcome.tool_calls) == len(expect["tool_calls"])
