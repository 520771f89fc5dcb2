"""From a client's options to its models: what the primary has, and what a fallback gets of it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._base.errors import ConfigError
from .._base.policy import POLICY_FIELDS
from .._protocols.requests.body import merged
from .._providers.endpoint import Endpoint, resolve
from .._providers.keys import checked_headers
from .model import Model

#: A client's model, a model of another provider, or the name of one at the primary's address.
Fallback = Model | Endpoint | str

# A fallback may have deadlines for its own attempts. All else is the call's, and so the primary's.
_OWN_SETTINGS = {"start_timeout", "idle_timeout", "thinking_timeout", "request_timeout"}


def configured(model: Model, options: Mapping[str, Any]) -> Model:
    """`model`, with those of a client's `options` that concern it."""
    endpoint, extra_body = model.endpoint, model.extra_body
    for name in "model", "api_key":
        if name in options and _is_empty(options[name]):
            raise ConfigError(f"{name} is empty. To keep the client's own, leave {name} out.")
    if "model" in options or "api_key" in options:
        endpoint = endpoint.with_model(options.get("model"), options.get("api_key"))
    if headers := checked_headers(options.get("headers")):
        endpoint = replace(endpoint, extra_headers={**endpoint.extra_headers, **headers})
    if (added := options.get("extra_body")) is not None:
        if not isinstance(added, Mapping):
            raise ConfigError(f"extra_body must be a dict, not {type(added).__name__}.")
        extra_body = merged(extra_body, added, keep_nulls=True)
    streaming = bool(options.get("streaming", model.streaming))
    model = replace(model, endpoint=endpoint, extra_body=extra_body, streaming=streaming)
    changed = {name: options[name] for name in POLICY_FIELDS if name in options}
    return model.with_settings({**model.settings, **changed})


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def checked_fallback(given: Model | str, primary: Model) -> Fallback:
    """Another provider's address and key are looked up once, here, and so stay together."""
    if isinstance(given, Model) or primary.endpoint.sibling(given):
        return given
    return resolve(given)


def fallback_model(fallback: Fallback, primary: Model) -> Model:
    """The model that `fallback` stands for behind `primary`."""
    if isinstance(fallback, str):  # it shares the primary's key and headers
        endpoint = primary.endpoint.with_model(fallback, None)
        if endpoint.protocol_name == primary.endpoint.protocol_name:  # on Vertex it may differ
            return replace(primary, endpoint=endpoint)
        fallback = endpoint
    if isinstance(fallback, Endpoint):
        model = replace(primary, endpoint=fallback, extra_body={})
    else:
        own = {name: value for name, value in fallback.settings.items() if name in _OWN_SETTINGS}
        model = fallback.with_settings({**primary.settings, **own})
    ours, theirs = primary.endpoint, model.endpoint
    is_alike = (theirs.base, theirs.protocol_name) == (ours.base, ours.protocol_name)
    return replace(model, is_at_primary=is_alike)
