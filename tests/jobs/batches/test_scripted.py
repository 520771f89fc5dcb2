"""The scripted provider's Batch APIs, as the official SDKs find them."""

from contextlib import closing

import pytest

from llmretry.testing import Reset, Status

from .sdks import ERRORS, SDKS, Gemini, OpenAI

PROMPTS = {"a": "one", "b": "bad", "c": "three"}


@pytest.fixture
def provider(serve):
    return serve(lambda request: Status(400) if request.prompt == "bad" else request.prompt.upper())


@pytest.fixture(params=SDKS)
def sdk(request, provider):
    sdk = SDKS[request.param](provider.url)
    with closing(sdk.client):
        yield sdk


def test_a_batch_is_answered_by_the_scripts_and_only_successes_are_billed(provider, sdk):
    name = sdk.create(PROMPTS)
    assert sdk.has_ended(name)
    assert sdk.answers(name) == {"a": "ONE", "c": "THREE"}
    assert [row.prompt for row in provider.batches.billed] == ["one", "three"]
    assert [request.batch for request in provider.requests] == [name] * 3
    sdk.clean_up(name)
    assert provider.batches.files == {}


def test_a_held_batch_keeps_what_ran_before_it_was_cancelled(provider, sdk):
    provider.batches.hold = True
    name = sdk.create(PROMPTS)
    provider.batches[0].run(1)
    assert not sdk.has_ended(name)
    sdk.cancel(name)
    assert sdk.has_ended(name)
    assert sdk.answers(name) == {"a": "ONE"}
    assert len(provider.batches.billed) == 1


@pytest.mark.parametrize("how", ["expired", "failed"])
def test_a_batch_that_ends_early_runs_nothing(provider, sdk, how):
    provider.batches.hold = True
    name = sdk.create(PROMPTS)
    provider.batches[0].end(how)
    assert sdk.has_ended(name)
    assert sdk.answers(name) == {} and provider.requests == []


def test_the_list_has_pages_and_is_newest_first(sdk):
    names = [sdk.create(PROMPTS) for _ in range(5)]
    assert sdk.listed() == names[::-1]


def test_the_cap_on_enqueued_tokens_is_met_as_at_each_vendor(provider, sdk):
    provider.batches.max_enqueued_tokens = 80
    first = sdk.create(PROMPTS)
    if isinstance(sdk, OpenAI):
        failed = sdk.client.batches.retrieve(sdk.create(PROMPTS))
        assert failed.errors.data[0].code == "token_limit_exceeded"
    else:
        with pytest.raises(ERRORS, match="429"):
            sdk.create(PROMPTS)
    assert sdk.has_ended(first)
    assert len(sdk.answers(sdk.create(PROMPTS))) == 2


@pytest.mark.parametrize(("when", "made"), [("before", 0), ("after", 1)])
def test_a_hook_loses_a_request_or_only_its_response(provider, sdk, when, made):
    setattr(provider.batches, when, lambda step, request: Reset() if step == "create" else None)
    with pytest.raises(Exception, match=r"(?i)connection|disconnected"):
        sdk.create(PROMPTS)
    assert len(sdk.listed()) == made


def test_gemini_takes_rows_inline_too(provider):
    sdk = Gemini(provider.url)
    with sdk.client as client:
        rows = [sdk.body("one") | {"metadata": {"key": "a"}}]
        name = client.batches.create(model="m", src=rows).name
        [row] = client.batches.get(name=name).dest.inlined_responses
    assert (row.metadata, row.response.text) == ({"key": "a"}, "ONE")
