"""Which replicas and fallbacks may serve a request, when SDK objects share one HTTP client.

A `Client` has one model and one key, and its replicas and fallbacks were chosen for those. An HTTP
client is told neither. While it has met only one model and one key, those are the ones that were
meant. Once it has met a second, a request gets only what is known to be right for it:

* A replica serves only the model whose name it has.
* A replica or a fallback with a key of its own serves only a key that is in the environment. Any
  other key may be a tenant's, whose calls must not land on the owner's bill. If the environment
  has a key for the SDK's provider, that counts as a key that was met.
"""

import logging
import os
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from .._call.model import Model
from .._call.settings import Lineup, Other, on_key
from .._providers.endpoint import KEY_HEADERS
from .request import Account, SdkRequest

log = logging.getLogger("llmretry")

# How short-lived credentials begin. One owner has many in turn, so a new one is not a new tenant.
_TOKENS = ("eyJ", "ya29.", "AWS4", "bedrock-api-key-", "sk-ant-oat")
# What a cloud or a gateway adds to a model's name.
_AFFIXES = re.compile(r"^models/|^.*\banthropic[./]|(?<=\d)-v1(:0)?$")


class Sharing(NamedTuple):
    """Whether the HTTP client has also been used with another model, and with another key."""

    other_model: bool
    other_key: bool


class Uses:
    """What one HTTP client has been used with. Each vendor's protocols are counted apart."""

    def __init__(self) -> None:
        self._first: dict[Hashable, object] = {}
        self._varied: set[Hashable] = set()

    def add(self, request: SdkRequest) -> Sharing:
        family = "chat" if request.protocol == "responses" else request.protocol
        name, keys = _plain_name(request.model), _lasting_keys(request.account)
        other_model = self._has_varied((family, "any model"), name)
        # A chat model may return vectors, but an embedding model cannot answer a prompt.
        if request.target.generates:
            other_model = self._has_varied((family, "generating model"), name)
        return Sharing(other_model, bool(keys) and self._has_varied((family, "key"), keys))

    def _has_varied(self, what: Hashable, value: object) -> bool:
        if self._first.setdefault(what, value) != value:
            self._varied.add(what)
        return what in self._varied


def models_for(lineup: Lineup, account: Account, sharing: Sharing) -> Sequence[Model]:
    """The models of `lineup` that may serve a request from `account`."""
    primary, models = lineup.primary, lineup.models()
    has_owners_key = any(map(os.environ.get, primary.endpoint.provider.key_variables))
    is_owners = _lasting_keys(account) <= {value.strip() for value in os.environ.values()}
    if (sharing.other_key or has_owners_key) and not is_owners:
        replicas, fallbacks = _on_key(lineup.replicas, primary), _on_key(lineup.fallbacks, primary)
        everyone, models = models, replace(lineup, replicas=replicas, fallbacks=fallbacks).models()
        if len(models) < len(everyone):
            log.warning(
                "Skipping the fallbacks and replicas that have keys of their own. Several keys are "
                "in use, and the SDK's may be a tenant's. If it is yours, keep it in an "
                "environment variable, under any name."
            )
    if not sharing.other_model:
        return models
    name, kept = _plain_name(primary.endpoint.model), list[Model]()
    for model in models:
        if model.rank or _plain_name(model.endpoint.model) == name:
            kept.append(model)
        else:
            log.warning(
                "Skipping the replica %s for %s: this http_client is used with several models, and "
                "the names differ. If they are one model, give it an http_client of its own.",
                model.endpoint.model,
                primary.endpoint.model,
            )
    return kept


def _on_key(others: Sequence[Other], primary: Model) -> list[Other]:
    return [kept for other in others if (kept := on_key(other, primary))]


def _lasting_keys(account: Account) -> set[str]:
    keys = (value.removeprefix("Bearer ") for name, value in account if name in KEY_HEADERS)
    return {key for key in keys if key and not key.startswith(_TOKENS)}


def _plain_name(model: str) -> str:
    return _AFFIXES.sub("", model.lower()).replace("@", "-")
