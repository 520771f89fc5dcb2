"""What a model's name tells us. Every pattern for a model's name is here.

These rows go stale. A wrong one costs a refused request, after which the next form is sent.
"""

import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from .._protocols.base import ProtocolName
from .._protocols.requests.traits import Traits

_CLAUDE = r"claude-[a-z]+-"
_LATER = r"([5-9]|\d\d)(?!\d)"  # a version from 5 up, and not the start of a date

# Each row whose pattern is found in the name changes the provider's traits, from the top down.
_Rows = list[tuple[str, dict[str, Any]]]
_CLAUDE_ROWS: _Rows = [
    (r"claude", {"late_system": ("joined",), "refused_efforts": ("between_tools",)}),
    (r"claude-3-(haiku|opus|sonnet)", {"default_caps": (4096,)}),
    (rf"{_CLAUDE}\d", {"default_caps": (32000, 8192, 4096)}),
    (rf"claude-3|{_CLAUDE}4(?![-.]([6-9]|[1-9]\d)(?!\d))", {"thinking_budget": True}),
    (rf"claude-opus-4[-.]8(?!\d)|{_CLAUDE}{_LATER}", {"late_system": ("system", "user")}),
    (rf"{_CLAUDE}{_LATER}", {"thinks_unasked": True}),
    (
        rf"claude-(fable|mythos)|claude-(opus|sonnet)-5[-.]{_LATER}",
        {"refused_efforts": ("none", "between_tools")},
    ),
    (r"claude-sonnet-5[-.]5(?!\d)", {"refused_efforts": ("none",)}),
]
_GEMINI_ROWS: _Rows = [
    (
        r"gemini-[12]\b",
        {"thinking_budget": True, "signed_calls": False, "flags_built_in_tools": False},
    ),
    (
        r"gemini-(?!.*(image|tts|audio|live))(2\.5-(pro|flash(?!-lite))|[3-9]|(pro|flash)-latest)",
        {"thinks_unasked": True},
    ),
    (r"gemini-(2\.5-pro|3.*flash-lite|flash-lite-latest)", {"refused_efforts": ("none",)}),
    (r"gemini-(3.*pro|3\.[7-9]|[4-9]|pro-latest)", {"refused_efforts": ("none", "minimal")}),
    (r"gemini-3-pro", {"refused_efforts": ("none", "minimal", "medium")}),
]
_OPENAI_ROWS: _Rows = [
    (r"gpt-5(?![.\d])", {"refused_efforts": ("none",)}),
    (r"gpt-oss|^o[134]\b|gpt-6.*astra|gpt-6\.\d+-sol", {"refused_efforts": ("none", "minimal")}),
    (r"gpt-5\.\d+-pro", {"refused_efforts": ("none", "minimal", "low")}),
]
_MISTRAL_ROWS: _Rows = [
    (r"mistral-large-(4|latest)", {"refused_efforts": ("none", "minimal")}),
]
# Patterns are slow to compile, so those of a maker are tried only on a name that may be its own.
_MAKERS = {
    "claude": _CLAUDE_ROWS,
    "gemini": _GEMINI_ROWS,
    "gpt|^o": _OPENAI_ROWS,
    "mistral": _MISTRAL_ROWS,
}

#: The families of model that we can call on each cloud, and the protocol of each.
BEDROCK_FAMILIES: dict[str, ProtocolName] = {
    # These ARNs do not show which model they stand for.
    r"claude|:(application-inference-profile|provisioned-model|custom-model-deployment)/": (
        "anthropic"
    ),
}
VERTEX_FAMILIES: dict[str, ProtocolName] = {r"claude": "anthropic", r"gemini": "gemini"}


@lru_cache(maxsize=256)
def traits_of(provider: Traits, model: str, origin: str, api_version: str | None) -> Traits:
    """The traits of `model`, given those that its `provider` has for all models."""
    changes: dict[str, Any] = {}
    name = model.lower()
    for maker, rows in _MAKERS.items():
        for pattern, row in rows if re.search(maker, name) else ():
            if re.search(pattern, name):
                changes |= row
    return replace(provider, model=model, origin=origin, api_version=api_version, **changes)


def family_protocol(families: dict[str, ProtocolName], model: str) -> ProtocolName | None:
    found = (name for pattern, name in families.items() if re.search(pattern, model, re.IGNORECASE))
    return next(found, None)
