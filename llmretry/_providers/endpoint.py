"""One model at one address, with its key, and the request that is sent there."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import TYPE_CHECKING, Any, get_args
from urllib.parse import SplitResult, urlunsplit

from .._base.errors import ConfigError, LLMError
from .._base.policy import check_names
from .._base.reply import Json
from .._base.version import VERSION
from .._http.request import HttpRequest
from .._protocols import protocol_named
from .._protocols.base import Protocol, ProtocolName, in_path
from .._protocols.replies.builder import ReplyBuilder
from .._protocols.replies.expected import Expected
from .._protocols.replies.reader import Reader, ResponseReader
from .._protocols.requests.body import Body, encode, merged
from .._protocols.requests.forms import Forms
from .._protocols.requests.request import Request
from .._protocols.requests.traits import Traits
from .addresses import checked_url, gemini_version
from .keys import (
    ApiKey,
    EnvironmentKey,
    account_in_environment,
    checked_key,
    current_key,
    key_in_environment,
    refuses_the_key,
)
from .rows import PROVIDERS, Provider, base_of, provider_at, provider_named_in, split_name
from .traits import traits_of

if TYPE_CHECKING:
    from .clouds.cloud import Cloud

_HEADERS = {
    "accept": "application/json",  # as the official SDKs send, for streams too
    "content-type": "application/json",
    "accept-encoding": "identity",  # a compressing proxy holds events back
    "user-agent": f"llmretry/{VERSION}",
}
KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_KEY_IN_QUERY = re.compile(r"(api[-_]?)?key=|access_token=", re.IGNORECASE)
# On Azure, this part of a URL decides which model answers, whatever the body says.
_DEPLOYMENT = re.compile(r"(?<=/openai/deployments/)[^/?]+")
_EMPTY_KEY = "api_key is empty. No other key is used in its place."


@dataclass(frozen=True, repr=False)
class Endpoint:
    """All that is needed to write a request for one model, and to read its response."""

    model: str
    #: The provider's name, or the protocol's if the client was made with ``protocol=``.
    name: str
    #: Whether the client was made by the provider's name, and not with ``protocol=``.
    is_named: bool
    protocol_name: ProtocolName
    provider: Provider
    base: SplitResult
    key: ApiKey | None
    key_headers: tuple[str, ...]
    #: Whether an empty key is an error. Otherwise the request goes without one.
    needs_key: bool = False
    cloud: "Cloud | None" = None
    api_version: str | None = None
    #: The headers that say which of the key's accounts to bill. They go with no other key.
    account: Mapping[str, str] = field(default_factory=dict)
    extra_headers: Mapping[str, str] = field(default_factory=dict)
    #: What follows the base URL, if not the protocol's usual path.
    path: str | None = None
    #: What a provider file calls the provider.
    label: str | None = None
    traits: Traits = field(init=False, compare=False)
    #: The URL to post to, by whether the answer is to stream.
    urls: Mapping[bool, str] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        # This goes into histories, which users store and show. So an internal address is hashed.
        address = sha256(f"{self.base.netloc}{self.base.path}".encode()).hexdigest()[:12]
        origin = f"{self.name}:{self.protocol_name}:{address}"
        traits = traits_of(self.provider.traits, self.model, origin, self.api_version)
        object.__setattr__(self, "traits", traits)
        object.__setattr__(self, "urls", {True: self._url(True), False: self._url(False)})

    @property
    def protocol(self) -> Protocol:
        return protocol_named(self.protocol_name)

    def _url(self, streaming: bool) -> str:
        base, path = self.base, self.path
        if path is None and self.cloud:
            path = self.cloud.path(base.path, self.protocol_name, self.traits, streaming)
        elif path is None:
            path = self.protocol.path(base.path, self.traits, streaming)
        path, _, query = path.partition("?")
        query = f"{base.query}&{query}".strip("&")
        return urlunsplit((base.scheme, base.netloc, base.path + path or "/", query, ""))

    # One request.

    def body(
        self, request: Request, streaming: bool, refused: frozenset[str] = frozenset()
    ) -> Body:
        """The request's body, in none of the forms that the server has `refused`."""
        has_parts = any(type(message.get("content")) is list for message in request.messages)
        forms = Forms(request, streaming, refused)
        try:
            return encode(self._document(request, streaming, forms), has_parts=has_parts)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"The request cannot be written as JSON: {error}.") from error

    def refused_form(
        self, said: str, request: Request, streaming: bool, refused: frozenset[str]
    ) -> str | None:
        """The name of a form that we chose for `request`, if a 400 that `said` this refuses it.

        A name that starts with `forms.ONCE` holds for this call alone, and is not to be remembered.
        """
        forms = Forms(request, streaming, refused)
        sent = self._document(request, streaming, forms)
        for name in forms.blamed(said, self.model):
            without = Forms(request, streaming, refused | {name})
            try:
                # The next form changes nothing if extra_body sets the same field.
                if self._document(request, streaming, without) != sent:
                    return name
            except ConfigError:  # the next form cannot carry this request
                continue
        return None

    def _document(self, request: Request, streaming: bool, forms: Forms) -> Json:
        try:
            body = self.protocol.build(request, self.traits, forms, streaming)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ConfigError(f"A message or a tool is malformed: {error!r}.") from error
        if self.cloud:
            self.cloud.adapt_body(body, self.protocol_name, self.extra_headers)
        if request.flex:
            if self.protocol_name not in self.provider.flex.protocols:
                raise ConfigError(
                    f"{self.model} on {self.label or self.name} has no flex tier that we know of. "
                    "Remove flex, or use openai, gemini, or Gemini on vertex."
                )
            body.update(self.provider.flex.body)
        return merged(body, request.extra_body) if request.extra_body else body

    def outgoing(self, request: Request, body: Body, streaming: bool) -> HttpRequest:
        """What one attempt sends. This runs on its worker, because getting a key may block."""
        return self.post(body, streaming, self.provider.flex.headers if request.flex else {})

    def post(self, body: Body, streaming: bool, headers: Mapping[str, str]) -> HttpRequest:
        """`body` with our credentials. `headers` go over our defaults, and under the user's own."""
        outgoing = HttpRequest(self.urls[streaming], self._headers(headers), body)
        if self.cloud and "authorization" not in outgoing.headers:
            self.cloud.authorize(outgoing)
        return outgoing

    def renew(self, error: LLMError) -> bool:
        """Whether `error` refuses a credential that the next `outgoing` will now get anew."""
        is_overridden = self.extra_headers.keys() >= set(self.key_headers)
        if is_overridden or not refuses_the_key(error):
            return False
        if self.cloud and self.key is None:
            self.cloud.credentials.renew()
            return True
        return callable(self.key) and not isinstance(self.key, EnvironmentKey)

    def _headers(self, added: Mapping[str, str]) -> dict[str, str]:
        """The headers for one attempt. A key that is a function is asked for anew."""
        # On a cloud, the protocol's version goes in the body.
        headers = {**_HEADERS, **({} if self.cloud else self.protocol.headers), **added}
        if key := current_key(self.key):
            for name in self.key_headers:
                headers[name] = f"Bearer {key}" if name == "authorization" else key
        elif self.needs_key:
            raise ConfigError(_EMPTY_KEY)
        return {**headers, **self.account, **self.extra_headers}

    def reader(self, request: Request, body: Body, *, collect_events: bool) -> ResponseReader:
        """What reads the response to one attempt."""
        outline = body if isinstance(body, bytes) else body.outline
        builder = ReplyBuilder(outline, collect_events=collect_events)
        framer = self.cloud.framer() if self.cloud else None
        return Reader(self.protocol, self.traits, request, builder, framer)

    def may_be_silent(self, request: Expected) -> bool:
        """Whether the model is expected to reason for this request without a sign of it."""
        asked = request.reasoning
        if not self.traits.heartbeats and asked is None:
            return self.traits.thinks_unasked
        is_hidden = self.protocol.hides_reasoning or not self.traits.heartbeats
        return is_hidden and asked not in (None, "none")

    # Other models and keys at this address.

    def sibling(self, model: str) -> "Endpoint | None":
        """The endpoint for a fallback's name, if that means this address and this key."""
        name = provider_named_in(model)
        is_here = self._is(name) if name else not self.is_named
        return self.with_model(model, None) if is_here else None

    def with_model(self, model: str | None, api_key: ApiKey | None) -> "Endpoint":
        """This address, with another model or another key. None keeps the present one."""
        changes = {} if model is None else self._model_changes(model)
        if api_key is not None:
            changes |= self._key_changes(api_key, changes.get("base", self.base))
        return replace(self, **changes) if changes else self

    def _is(self, name: str) -> bool:
        """Whether this is the provider called `name`, and not a gateway that speaks like it."""
        if self.is_named:
            return name == self.name
        return name == self.protocol_name and self.provider.base_url == PROVIDERS[name].base_url

    def _model_changes(self, model: str) -> dict[str, Any]:
        if name := provider_named_in(_checked_model(model)):
            if not self._is(name):
                raise ConfigError(
                    f"{model!r} is at another provider than this client, whose address and key "
                    "must not be used for it. Make another Client for it."
                )
            model = _checked_model(model.partition(":")[2])
        if model == self.model:
            return {}
        changes: dict[str, Any] = {"model": model}
        if self.cloud:
            protocol = changes["protocol_name"] = self.cloud.protocol_of(model)
            # On Vertex, Claude and Gemini may be in different regions.
            if (base := self.cloud.base_for(protocol)) != self.cloud.base_for(self.protocol_name):
                changes["base"] = base
        if _DEPLOYMENT.search(self.base.path + (self.path or "")):
            deployment = in_path(model)
            changes["base"] = self.base._replace(path=_DEPLOYMENT.sub(deployment, self.base.path))
            changes["path"] = self.path and _DEPLOYMENT.sub(deployment, self.path)
        return changes

    def _key_changes(self, key: ApiKey, base: SplitResult) -> dict[str, Any]:
        """The new key in place of every old one, wherever the caller had put that."""
        if not callable(key) and not (key := checked_key(key)):
            raise ConfigError(_EMPTY_KEY)
        old = tuple(name for name in self.extra_headers if name in KEY_HEADERS)
        if self.is_named:
            key_headers = _key_headers(self.provider, self.protocol_name, key)
        else:
            key_headers = old if len(old) == 1 and self.key is None else self.key_headers
        query = "&".join(part for part in base.query.split("&") if not _KEY_IN_QUERY.match(part))
        return {
            "key": key,
            "key_headers": key_headers,
            "needs_key": True,
            "account": {},
            "extra_headers": {k: v for k, v in self.extra_headers.items() if k not in old},
            "base": base._replace(query=query),
        }


def resolve(
    model: str,
    protocol: ProtocolName | None = None,
    base_url: str | None = None,
    api_key: ApiKey | None = None,
) -> Endpoint:
    """The endpoint that a client's arguments and the environment describe."""
    _checked_model(model)
    if isinstance(api_key, EnvironmentKey):
        api_key()  # a missing key is reported now, and not at the first call
    elif api_key is not None and not callable(api_key):
        api_key = checked_key(api_key)
    if protocol is None:
        return _by_name(*split_name(model), base_url, api_key)
    check_names([protocol], get_args(ProtocolName), "protocol")
    if base_url is None:
        raise ConfigError(
            f"protocol={protocol!r} needs a base_url. For a known provider, leave protocol "
            'out and name the model as "provider:model".'
        )
    base = checked_url(base_url)
    provider = provider_at(base.netloc)
    return Endpoint(
        model=model,
        name=protocol,
        is_named=False,
        protocol_name=protocol,
        provider=provider,
        base=base,
        key=api_key,
        key_headers=(protocol_named(protocol).key_header,),
        account=account_in_environment(provider.account_variables),
        api_version=gemini_version(),
    )


def _by_name(name: str, model: str, base_url: str | None, key: ApiKey | None) -> Endpoint:
    provider, cloud = PROVIDERS[name], None
    base = base_of(provider, base_url)
    if key is None:
        key = key_in_environment(provider.key_variables)
    if provider.cloud:
        if key == "":
            raise ConfigError(_EMPTY_KEY)
        cloud = provider.cloud().from_environment(base, has_key=key is not None)
        protocol = cloud.protocol_of(model)
        base = cloud.base_for(protocol)
    elif base is None:
        variables = provider.url_variable, provider.resource_url and provider.resource_url[0]
        choices = " or ".join(filter(None, variables))
        raise ConfigError(f"No address for {name}. Set {choices}, or pass base_url.")
    elif key is None and not provider.key_is_optional:
        choices = " or ".join(provider.key_variables)
        raise ConfigError(f"No API key for {name}. Set {choices}, or pass api_key.")
    else:
        others = (p for end, p in provider.protocol_by_path.items() if base.path.endswith(end))
        protocol = next(others, provider.protocol)
    return Endpoint(
        model=model,
        name=name,
        is_named=True,
        protocol_name=protocol,
        provider=provider,
        base=base,
        key=key,
        key_headers=_key_headers(provider, protocol, key),
        needs_key=cloud is not None and key is not None,
        cloud=cloud,
        account=account_in_environment(provider.account_variables),
        api_version=gemini_version(),
    )


def _checked_model(model: object) -> str:
    if not isinstance(model, str) or not model.strip():
        raise ConfigError('The model must be a string, such as "anthropic:claude-sonnet-5-5".')
    return model


def _key_headers(provider: Provider, protocol: ProtocolName, key: ApiKey | None) -> tuple[str, ...]:
    headers = next(iter(provider.key_variables.values()), ())
    if isinstance(key, EnvironmentKey):
        headers = provider.key_variables.get(key.variable, headers)
    elif callable(key):
        headers = ()
    return headers or (provider.key_header or protocol_named(protocol).key_header,)
