"""Each vendor's Batch API: requests out, states and rows in. Nothing here has a socket or clock."""

from dataclasses import replace

from ...._base.errors import ConfigError
from ...._providers.endpoint import Endpoint
from ...._providers.rows import PROVIDERS
from .anthropic import AnthropicBatches
from .base import BatchApi, BatchTerms, Send
from .gemini import GeminiBatches
from .openai import OpenAIBatches

_MB = 1_000_000
_OPENAI = BatchTerms(most_rows=50_000, most_bytes=200 * _MB)
_APIS: dict[str, tuple[type[BatchApi], BatchTerms]] = {
    "openai": (OpenAIBatches, _OPENAI),
    "azure": (OpenAIBatches, replace(_OPENAI, most_rows=100_000, endpoint="/chat/completions")),
    "groq": (OpenAIBatches, replace(_OPENAI, most_bytes=100 * _MB)),
    "anthropic": (AnthropicBatches, BatchTerms(most_rows=100_000, most_bytes=256 * _MB)),
    # A file may have 2 GB and any number of rows. But a batch that expires gives no results at all.
    "gemini": (GeminiBatches, BatchTerms(most_rows=100_000, most_bytes=500 * _MB)),
}
#: Whose form of Batch API goes with each protocol.
VENDOR_OF = {"chat": "openai", "responses": "openai", "anthropic": "anthropic", "gemini": "gemini"}


def batch_api(endpoint: Endpoint, send: Send) -> BatchApi:
    """The Batch API at `endpoint`. A server that we do not know is taken to have its protocol's."""
    usual = VENDOR_OF[endpoint.protocol_name]
    name = next((name for name, row in PROVIDERS.items() if row == endpoint.provider), usual)
    if name not in _APIS or _APIS[name][0] is not _APIS[usual][0]:
        raise ConfigError(
            f"There is no Batch API that we can use for {endpoint.label or name}. Leave "
            f"batch_api out, or use {', '.join(_APIS)}, or a server like one of them by protocol."
        )
    kind, terms = _APIS[name]
    return kind(endpoint, terms, send)
