"""What a model's tokens cost: as the user gave it, or as the ``genai-prices`` package has it."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from .._base.errors import ConfigError
from .._base.policy import check_names, is_finite
from .._base.reply import Usage
from .endpoint import Endpoint

# Each of our prices, with its name in genai-prices.
_NAMES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
}
# Each provider that has list prices, with its name in genai-prices.
_SELLERS = {
    **{name: name for name in ("openai", "anthropic", "azure", "deepseek", "openrouter")},
    **{name: name for name in ("groq", "mistral", "together")},
    "gemini": "google",
    "vertex": "google",
    "bedrock": "aws",
    "foundry": "azure",
    "xai": "x-ai",
}
_EXAMPLE = '{"input": 1.25, "output": 10, "cached": 0.125}'


class Prices(NamedTuple):
    """The price of a million tokens of each kind. Without a price, cached tokens cost as input."""

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None
    #: The prices of a request whose input has more tokens than each number, in rising order.
    tiers: tuple[tuple[int, "Prices"], ...] = ()

    def cost(self, usage: Usage, *, half_price: bool = False) -> float | None:
        """What one request cost, or None if it lacks a count. Flex and batches are `half_price`."""
        if usage.input_tokens is None or usage.output_tokens is None:
            return None
        tier = next((p for start, p in reversed(self.tiers) if usage.input_tokens > start), self)
        read, written = usage.cached_tokens or 0, usage.cache_write_tokens or 0
        millionths = (
            max(usage.input_tokens - read - written, 0) * tier.input
            + read * (tier.input if tier.cached is None else tier.cached)
            + written * (tier.input if tier.cache_write is None else tier.cache_write)
            + usage.output_tokens * tier.output
        )
        return millionths / (2e6 if half_price else 1e6)


def checked_prices(given: Mapping[str, float]) -> Prices:
    if not isinstance(given, Mapping):
        raise ConfigError(f"prices must be a dict such as {_EXAMPLE}, not {type(given).__name__}.")
    check_names(given, _NAMES, "price")
    if not given.keys() >= {"input", "output"}:
        raise ConfigError(f'prices needs both "input" and "output", as in {_EXAMPLE}.')
    for name, price in given.items():
        if not (is_finite(price) and price >= 0):
            raise ConfigError(
                f"The {name} price must be a number for a million tokens, 0 or more, not {price!r}."
            )
    return Prices(given["input"], given["output"], given.get("cached"), given.get("cache_write"))


class Listing(NamedTuple):
    """Where a model stands in genai-prices. It holds no key, so a reply can keep it."""

    model: str
    seller: str | None
    origin: str

    def cost(self, usage: Usage, *, half_price: bool = False) -> float | None:
        prices = _listed(*self)
        return prices.cost(usage, half_price=half_price) if prices else None


def listing_of(endpoint: Endpoint) -> Listing:
    """The seller is the provider that the user named, or else the owner of the address.

    A model's name alone proves nothing, since a local server or a gateway can use any name.
    """
    seller = _SELLERS.get(endpoint.name) if endpoint.is_named else None
    return Listing(endpoint.model, seller, f"{endpoint.base.scheme}://{endpoint.base.netloc}/")


def known_prices(endpoint: Endpoint) -> Prices | None:
    """The list prices in dollars, if genai-prices is installed and has the model at its seller."""
    return _listed(*listing_of(endpoint))


@lru_cache(maxsize=256)
def _listed(model: str, seller: str | None, origin: str) -> Prices | None:
    if not (seller or origin.startswith("https")):  # spares a local server the slow import
        return None
    try:
        import genai_prices  # slow to import. Its table is bundled, and nothing here updates it.

        usage = genai_prices.Usage(input_tokens=0, output_tokens=0)
        if seller:
            found = genai_prices.calc_price(usage, model, provider_id=seller)
        else:
            found = genai_prices.calc_price(usage, model, provider_api_url=origin)
    except (ImportError, LookupError):
        return None
    listed = found.model.get_prices(datetime.now(UTC))
    prices = {ours: getattr(listed, theirs) for ours, theirs in _NAMES.items()}
    if prices["input"] is None or prices["output"] is None:
        return None
    starts = sorted({tier.start for p in prices.values() for tier in getattr(p, "tiers", ())})
    tiers = tuple((start, Prices(**_above(start, prices))) for start in starts)
    return Prices(**_above(-1, prices), tiers=tiers)


def _above(tokens: int, prices: Mapping[str, Any]) -> dict[str, Any]:
    """The prices for an input of more than `tokens`. Each is listed as one number or as tiers."""
    found = {}
    for name, price in prices.items():
        if hasattr(price, "tiers"):
            price = [price.base, *(tier.price for tier in price.tiers if tier.start <= tokens)][-1]
        found[name] = None if price is None else float(price)
    return found
