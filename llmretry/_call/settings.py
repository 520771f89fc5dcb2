"""From a client's options to its models: what the primary has, and what the others get of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._base.errors import ConfigError
from .._base.policy import POLICY_FIELDS, check_names, is_finite
from .._memory.ledger import DECLARED
from .._memory.memory import memory_at
from .._protocols.requests.body import merged
from .._providers.endpoint import Endpoint, resolve
from .._providers.keys import checked_headers, current_key
from .._providers.prices import checked_prices
from .model import Model, account_headers

#: A client's models, a model of another provider, or the name of one at the primary's address.
Other = tuple[Model, ...] | Endpoint | str

# Another model may have deadlines for its own attempts. All else is the call's, and the primary's.
OWN_SETTINGS = {"start_timeout", "idle_timeout", "thinking_timeout", "request_timeout"}


@dataclass(frozen=True)
class Lineup:
    """A primary model, and its replicas and fallbacks as they were given."""

    primary: Model
    replicas: Sequence[Other] = ()
    fallbacks: Sequence[Other] = ()

    def configured(self, options: Mapping[str, Any]) -> "Lineup":
        """With `options` applied. In those, a client is given as the tuple of its models."""
        old, primary = self.primary.endpoint.model, configured(self.primary, options)
        lists = {"replicas": self.replicas, "fallbacks": self.fallbacks}
        if primary.endpoint.model != old:
            lists["replicas"] = _moved(self.replicas, old, primary.endpoint.model)
        for name, others in lists.items():
            if name in options:
                lists[name] = [_checked(each, primary) for each in options[name]]
            elif "api_key" in options:  # a tenant's calls must not land on the owner's bill
                lists[name] = [kept for each in others if (kept := on_key(each, primary))]
        return Lineup(primary, **lists)

    def models(self) -> tuple[Model, ...]:
        """Every model, in order."""
        primary, models = self.primary, [self.primary]
        for replica in self.replicas:
            models += (_as_replica(m, primary) for m in _behind(replica, primary) if not m.rank)
        for fallback in self.fallbacks:
            first = models[-1].rank + 1
            models += (replace(m, rank=first + m.rank) for m in _behind(fallback, primary))
        return tuple(models)


def configured(model: Model, options: Mapping[str, Any]) -> Model:
    """`model`, with those of a client's `options` that concern it."""
    endpoint, changes = model.endpoint, dict[str, Any]()
    for name in "model", "api_key":
        if name in options and _is_empty(options[name]):
            raise ConfigError(f"{name} is empty. To keep the client's own, leave {name} out.")
    if "model" in options or "api_key" in options:
        endpoint = endpoint.with_model(options.get("model"), options.get("api_key"))
        changes["has_tenants_key"] = model.has_tenants_key or "api_key" in options
    if endpoint.model != model.endpoint.model or "prices" in options:
        prices = options.get("prices")
        changes["given_prices"] = None if prices is None else checked_prices(prices)
    if headers := checked_headers(options.get("headers")):
        endpoint = replace(endpoint, extra_headers={**endpoint.extra_headers, **headers})
    if (added := options.get("extra_body")) is not None:
        if not isinstance(added, Mapping):
            raise ConfigError(f"extra_body must be a dict, not {type(added).__name__}.")
        changes["extra_body"] = merged(model.extra_body, added, keep_nulls=True)
    if "streaming" in options:
        changes["streaming"] = bool(options["streaming"])
    if "name" in options:
        changes["given_name"] = _checked_name(options["name"])
    if "memory" in options:
        changes["memory"] = memory_at(options["memory"])
    if "priority" in options:
        changes["priority"] = priority = options["priority"]
        check_names([priority or "normal"], ("normal", "low"), "priority")
    model = replace(model, endpoint=endpoint, limits=_limits(model.limits, options), **changes)
    settings = {name: options[name] for name in POLICY_FIELDS if name in options}
    return model.with_settings({**model.settings, **settings})


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _checked_name(name: object) -> str | None:
    if name is None or (isinstance(name, str) and name.strip() and name.isprintable()):
        return name
    raise ConfigError(f"name must be one line of text, not {name!r}.")


def _limits(limits: Mapping[str, float], options: Mapping[str, Any]) -> Mapping[str, float]:
    """A bucket's name has its size, so that clients which declare different ones keep to each."""
    for kind in "requests", "tokens":
        if (option := f"{kind}_per_minute") in options:
            size, prefix = options[option], f"{DECLARED}{kind}"
            if not (size is None or (is_finite(size) and size >= 1)):
                raise ConfigError(f"{option} must be a number, 1 or more, or None, not {size!r}.")
            limits = {name: each for name, each in limits.items() if not name.startswith(prefix)}
            limits = {**limits, f"{prefix} {size:.0f}": size} if size else limits
    return limits


def _checked(given: tuple[Model, ...] | str, primary: Model) -> Other:
    """Another provider's address and key are looked up once, here, and so stay together."""
    if isinstance(given, tuple) or primary.endpoint.sibling(given):
        return given
    return resolve(given)


def _moved(replicas: Sequence[Other], old: str, new: str) -> list[Other]:
    """The replicas for another model. One that has its own name for the old model cannot follow."""
    return [
        tuple(configured(m, {"model": new}) for m in each if m.endpoint.model == old)
        for each in replicas
        if isinstance(each, tuple)
    ]


def on_key(other: Other, primary: Model) -> Other | None:
    """What is left of `other` without the models that have another key than the primary's."""

    def is_free(endpoint: Endpoint) -> bool:
        headers = account_headers(endpoint.extra_headers, tenants=False)
        if headers or endpoint.base.query or callable(primary.endpoint.key):
            return not (headers or endpoint.base.query or endpoint.key or endpoint.cloud)
        if not endpoint.key:
            return not endpoint.cloud
        return isinstance(endpoint.key, str) and endpoint.key == current_key(primary.endpoint.key)

    if isinstance(other, str):
        return other
    if isinstance(other, Endpoint):
        return other if is_free(other) else None
    has_login = [bool(m.connections.options.auth or m.connections.options.cert) for m in other]
    return tuple(
        m for m, login in zip(other, has_login, strict=True) if is_free(m.endpoint) and not login
    )


def _behind(other: Other, primary: Model) -> Iterator[Model]:
    """The models that `other` stands for behind `primary`."""
    ours = primary.endpoint
    if isinstance(other, tuple):
        models = other
    else:  # a string shares the primary's key and headers
        endpoint = ours.with_model(other, None) if isinstance(other, str) else other
        is_sibling = isinstance(other, str) and endpoint.protocol_name == ours.protocol_name
        own: dict[str, Any] = {"given_name": None, "given_prices": None, "limits": {}}
        extra_body = primary.extra_body if is_sibling else {}
        models = (replace(primary, endpoint=endpoint, extra_body=extra_body, **own),)
    for model in models:
        theirs = model.endpoint
        deadlines = {name: value for name, value in model.settings.items() if name in OWN_SETTINGS}
        is_alike = (theirs.base, theirs.protocol_name) == (ours.base, ours.protocol_name)
        yield replace(
            model.with_settings({**primary.settings, **deadlines}),
            takes_extra_body=is_alike or (isinstance(other, str) and is_sibling),
            memory=primary.memory if primary.memory.place else model.memory,
        )


def _as_replica(model: Model, primary: Model) -> Model:
    """It is the same model, so what it does not say for itself is as the primary's."""
    is_alike = model.endpoint.protocol_name == primary.endpoint.protocol_name
    return replace(
        model,
        takes_extra_body=is_alike,
        extra_body=model.extra_body or (primary.extra_body if is_alike else {}),
        limits=model.limits or primary.limits,
        given_prices=model.given_prices or primary.given_prices,
    )
