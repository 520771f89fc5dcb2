"""The models for an SDK's request: the one that the SDK names, and then ours behind it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf
from typing import Any, NamedTuple
from urllib.parse import SplitResult

from .._base.errors import ConfigError
from .._base.policy import Policy
from .._call.model import Connections, Model, origin_of
from .._call.settings import Lineup, Other, configured
from .._http.options import ConnectionOptions
from .._memory.memory import Memory
from .._protocols.base import ProtocolName
from .._providers.endpoint import KEY_HEADERS, Endpoint, resolve
from .._providers.rows import PROVIDERS, base_of, provider_named_in, split_name
from .request import Account, SdkRequest
from .sharing import Sharing, Uses, models_for

log = logging.getLogger("llmretry")

# The deadline of a plain request that nobody has set one for. It is the SDKs' own default.
_PLAIN_TIMEOUT = 600.0
# A fallback at one of these providers needs no key in the environment, as it may use the SDK's.
_SDK_MAKERS = ("openai", "anthropic", "gemini")


@dataclass(frozen=True)
class _Named:
    """A model given as ``"provider:model"``. The SDK may turn out to be at that same provider."""

    model: str
    base: SplitResult | None
    #: Its address and key as the environment gives them, or why it does not.
    endpoint: Endpoint | ConfigError


class _Asked(NamedTuple):
    """All that decides which models a request has."""

    base_url: str
    protocol: ProtocolName
    generates: bool
    is_bedrock: bool
    model: str
    account: Account
    sharing: Sharing


class Models:
    def __init__(self, connection: ConnectionOptions, options: Mapping[str, Any]) -> None:
        """`options` are a `Client`'s, with each fallback client replaced by its models."""
        self._connection = connection
        self._connections: dict[str, Connections] = {}
        self._replicas = [_looked_up(other) for other in options["replicas"]]
        self._fallbacks = [_looked_up(other) for other in options["fallbacks"]]
        # Only a request tells the SDK's model and address, so a placeholder holds the settings.
        unknown = Model(resolve("?", "chat", "http://invalid"), Connections(connection), Memory())
        self._unknown = configured(unknown, options)
        self._uses = Uses()
        self._lineup = lru_cache(maxsize=256)(self._new_lineup)
        self._under = lru_cache(maxsize=256)(self._new_under)

    @property
    def settings(self) -> Mapping[str, Any]:
        """The policy fields that the user set."""
        return self._unknown.settings

    def of(self, request: SdkRequest, timeout: float | None, *, once: bool) -> tuple[Model, ...]:
        """`timeout` is what the user gave the SDK. With `once`, no model has retries."""
        target = request.target
        place = target.base_url, target.protocol, target.generates, target.is_bedrock
        asked = _Asked(*place, request.model, request.account, self._uses.add(request))
        return self._under(asked, request.streaming, timeout, once)

    def close(self) -> None:
        for connections in self._connections.copy().values():
            connections.close()
        for other in (*self._replicas, *self._fallbacks):
            for model in other if isinstance(other, tuple) else ():
                model.close()

    def _new_under(
        self, asked: _Asked, streaming: bool, timeout: float | None, once: bool
    ) -> tuple[Model, ...]:
        models = self._lineup(asked)
        return tuple(_under_the_sdks_limits(m, streaming, timeout, once=once) for m in models)

    def _new_lineup(self, asked: _Asked) -> list[Model]:
        base_url, protocol, generates, is_bedrock, name, account, sharing = asked
        endpoint = _as_a_clients(resolve(name, protocol, base_url), dict(account))
        if is_bedrock:
            endpoint = replace(endpoint, provider=PROVIDERS["bedrock"])
        origin = origin_of(endpoint)
        connections = self._connections.setdefault(origin, Connections(self._connection, origin))
        primary = replace(self._unknown, endpoint=endpoint, connections=connections)
        # Another model's vectors cannot be compared with this one's.
        fallbacks = _behind(endpoint, self._fallbacks) if generates else ()
        lineup = Lineup(primary, _behind(endpoint, self._replicas), fallbacks)
        models = models_for(lineup, account, sharing)
        return [_speaking(model, protocol, generates=generates) for model in models]


def _looked_up(other: tuple[Model, ...] | str) -> Other | _Named:
    if isinstance(other, tuple):
        return other
    if not other.strip():
        raise ConfigError("A fallback or a replica is an empty string. Name a model.")
    if not provider_named_in(other):
        return other
    name, model = split_name(other)
    base = None if PROVIDERS[name].cloud else base_of(PROVIDERS[name], None)
    try:
        return _Named(model, base, resolve(other))
    except ConfigError as error:
        if name not in _SDK_MAKERS:
            raise
        return _Named(model, base, error)


def _behind(primary: Endpoint, others: Sequence[Other | _Named]) -> list[Other]:
    """As on a `Client`, a model of the primary's own provider has the primary's key."""
    found: list[Other] = []
    for other in others:
        if not isinstance(other, _Named):
            found.append(other)
        elif other.base == primary.base:
            found.append(other.model)
        elif isinstance(other.endpoint, Endpoint):
            found.append(other.endpoint)
        else:
            log.warning("Skipping the fallback %s: %s", other.model, other.endpoint)
    return found


def _as_a_clients(endpoint: Endpoint, account: dict[str, str]) -> Endpoint:
    """`endpoint` with the SDK's key, stored as a `Client` stores it, so both share its limits."""
    keys = [account.pop(name) for name in KEY_HEADERS if name in account]
    key = keys[0].removeprefix("Bearer ") if keys else None
    if key and key.startswith("AWS4"):  # a `Client` that signs its requests has no key
        key, account = None, {}
    elif len(distinct := {each.removeprefix("Bearer ") for each in keys}) > 1:
        key = " ".join(sorted(distinct))  # such as a gateway's key, and a tenant's behind it
    return replace(endpoint, key=key, account={}, extra_headers=account)


def _speaking(model: Model, protocol: ProtocolName, *, generates: bool) -> Model:
    """Point `model` at Chat Completions or embeddings, if the SDK asks for one and it has them."""
    endpoint = model.endpoint
    if protocol != "chat" or endpoint.protocol_name not in ("chat", "responses"):
        return model
    if not generates:
        return replace(model, endpoint=replace(endpoint, protocol_name="chat", path="/embeddings"))
    if endpoint.is_named and endpoint.path is None:
        return replace(model, endpoint=replace(endpoint, protocol_name="chat"))
    return model


def _under_the_sdks_limits(
    model: Model, streaming: bool, timeout: float | None, *, once: bool
) -> Model:
    settings = {**model.settings, "max_retries": 0} if once else {**model.settings}
    if timeout:
        names = ["start_timeout", "idle_timeout", "request_timeout"]
        if not model.endpoint.traits.heartbeats:  # the SDK alone would time out on silent thinking
            names.append("thinking_timeout")
        settings |= {name: min(timeout, settings.get(name) or timeout) for name in names}
    policy = Policy(**{"request_timeout": _PLAIN_TIMEOUT, **settings})
    return replace(
        model, streaming=streaming, settings=settings, policy=policy, longest_queue=timeout or inf
    )
