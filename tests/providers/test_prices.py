"""What tokens cost."""

import pickle
import sys

import pytest

from llmretry import ConfigError, Usage
from llmretry._providers import prices
from llmretry._providers.endpoint import resolve
from llmretry._providers.prices import checked_prices, known_prices


def test_each_kind_of_token_has_its_price():
    given = checked_prices({"input": 2, "output": 10, "cached": 0.5, "cache_write": 4})
    usage = Usage(1_000_000, 100_000, cached_tokens=400_000, cache_write_tokens=100_000)
    assert pickle.loads(pickle.dumps(given)).cost(usage) == pytest.approx(1 + 0.2 + 0.4 + 1)
    assert given.cost(usage, half_price=True) == pytest.approx(1.3)
    assert checked_prices({"input": 2, "output": 10}).cost(usage) == pytest.approx(3)


@pytest.mark.parametrize("usage", [Usage(), Usage(input_tokens=5), Usage(output_tokens=5)])
def test_a_missing_count_is_an_unknown_cost(usage):
    assert checked_prices({"input": 2, "output": 10}).cost(usage) is None


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (1.25, "must be a dict"),
        ({"input": 1}, "needs both"),
        ({"input": 1, "output": 1, "cache": 1}, "cache"),
        ({"input": "1", "output": 1}, "input price"),
        ({"input": 1, "output": -1}, "output price"),
        ({"input": 1, "output": float("nan")}, "output price"),
    ],
)
def test_wrong_prices_are_refused(given, words):
    with pytest.raises(ConfigError, match=words):
        checked_prices(given)


@pytest.mark.parametrize("tokens", [1000, 200_000, 200_001])
def test_list_prices_agree_with_their_source_in_each_tier(tokens):
    source = pytest.importorskip("genai_prices")
    theirs = source.Usage(input_tokens=tokens, cache_read_tokens=300, output_tokens=50)
    expected = source.calc_price(theirs, "claude-sonnet-4-5", provider_id="anthropic").total_price
    ours = known_prices(resolve("anthropic:claude-sonnet-4-5", api_key="k"))
    assert ours.cost(Usage(tokens, 50, 300)) == pytest.approx(float(expected))


def test_a_models_name_alone_gives_no_price():
    pytest.importorskip("genai_prices")
    assert known_prices(resolve("gpt-5", "chat", "https://api.openai.com/v1")).input > 0
    assert known_prices(resolve("gpt-5", "chat", "http://127.0.0.1:1/v1")) is None
    assert known_prices(resolve("ollama:gpt-5")) is None
    assert known_prices(resolve("openai:no-such-model", api_key="k")) is None


def test_without_the_package_no_price_is_known(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    assert prices._listed.__wrapped__("gpt-5", "openai", "") is None
