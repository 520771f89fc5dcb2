"""One model of a client: its endpoint, its settings, its connections and what is known of it."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from hashlib import sha256
from math import inf
from typing import Any

from .._base.policy import Policy
from .._base.reply import Usage
from .._base.threads import PerProcess
from .._http.options import ConnectionOptions
from .._http.request import HttpRequest
from .._http.socket_handle import SocketHandle
from .._http.transport import Response, Transport
from .._memory.ledger import Demand
from .._memory.memory import Identity, Known, Memory
from .._protocols.requests.body import Body, merged
from .._protocols.requests.estimate import estimate_tokens, output_cap
from .._protocols.requests.request import Request
from .._providers.endpoint import Endpoint
from .._providers.keys import EnvironmentKey
from .._providers.prices import Prices, known_prices, listing_of

# Headers that say who pays, and those that name a tenant, to whom a gateway may give its own limit.
_PAYER = "auth|(?<!idempotency-)key|token|secret|cookie|org|project|account"
_TENANT = "tenant|customer|team|user(?!-agent)"


class Connections:
    """The connections of a client and its copies. Each process has its own."""

    def __init__(self, options: ConnectionOptions, origin: str | None = None) -> None:
        """If `options` are for one `origin`, other origins get none of its credentials."""
        self.options = options
        self._origin = origin
        self._transports: PerProcess[dict[str, Transport]] = PerProcess(dict)

    def transport(self, origin: str) -> Transport:
        transports = self._transports.get()
        if (known := transports.get(origin)) is not None:
            return known
        options = self.options if self._origin in (origin, None) else self.options.elsewhere()
        return transports.setdefault(origin, Transport(origin, options))

    def close(self) -> None:
        for transport in list((self._transports.take() or {}).values()):
            transport.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Connections, (self.options, self._origin)


@dataclass(frozen=True, repr=False)
class Model:
    """An endpoint, with the client's settings for it."""

    endpoint: Endpoint
    connections: Connections
    memory: Memory
    streaming: bool = True
    #: The policy fields that the user set, and the policy that they make.
    settings: Mapping[str, Any] = field(default_factory=dict)
    policy: Policy = field(default_factory=Policy)
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    #: Its place in the client's list. The primary's is 0, and replicas share theirs.
    rank: int = 0
    #: Whether a call's extra_body is meant for it: it is at the primary's address, or a replica.
    takes_extra_body: bool = True
    #: Whether its key was given to a copy of the client, as a tenant's is.
    has_tenants_key: bool = False
    given_name: str | None = None
    given_prices: Prices | None = None
    #: The limits that the user declared, as the size of each bucket by name.
    limits: Mapping[str, float] = field(default_factory=dict)
    priority: str | None = None
    #: The longest that a call of normal priority waits for a limit that the user did not declare.
    longest_queue: float = inf

    def with_settings(self, settings: Mapping[str, Any]) -> "Model":
        if repr(settings) == repr(self.settings):  # not by ==, to which a hedge of 1 s is True
            return self
        return replace(self, settings=settings, policy=Policy(**settings))

    @property
    def name(self) -> str:
        return self.given_name or self.endpoint.model

    @property
    def known(self) -> Known:
        return self.memory.mind.get().known(self._identity)

    @property
    def prices(self) -> Prices | None:
        return self.given_prices or known_prices(self.endpoint)

    def price(self, *, half: bool) -> Callable[[Usage], float | None]:
        """What works out a request's cost. Nothing is loaded until it is called."""
        cost = (self.given_prices or self._listing).cost
        return partial(cost, half_price=True) if half else cost

    def own_request(self, request: Request) -> Request:
        """`request` with the extra body that is meant for this model, and no other."""
        if self.takes_extra_body and not self.extra_body:
            return request
        calls_own = request.extra_body if self.takes_extra_body else {}
        return request.with_extra_body(merged(self.extra_body, calls_own, keep_nulls=True))

    def body(self, request: Request, refused: frozenset[str] = frozenset()) -> Body:
        return self.endpoint.body(self.own_request(request), self.streaming, refused)

    def demand(self, body: Body) -> Demand:
        """What `body` is expected to take of this model's limits."""
        reserves = self.endpoint.provider.reserves_output
        reserved = output_cap(body) if reserves else 0
        return Demand(estimate_tokens(body), reserved, reserves == "kept", self.limits)

    def send(self, request: HttpRequest, handle: SocketHandle) -> Response:
        return self.connections.transport(origin_of(self.endpoint)).send(request, handle)

    def close(self) -> None:
        """Close its idle connections, and hang up on an attempt that has outlived its call."""
        self.connections.close()
        if leftover := self.known.model.leftover:
            leftover[1]()

    @cached_property
    def _listing(self) -> Any:
        return listing_of(self.endpoint)

    @cached_property
    def _identity(self) -> Identity:
        endpoint, base, key = self.endpoint, self.endpoint.base, self.endpoint.key
        function = None
        if isinstance(key, EnvironmentKey):
            key = key.value
        elif callable(key):
            # Its tokens come and go, so it is known by its name. Tenants' functions share theirs.
            function = _hashable(key) if self.has_tenants_key else None
            named = key if hasattr(key, "__qualname__") else type(key)
            key = f"{getattr(named, '__module__', '')}.{named.__qualname__} {self.given_name}"
        # A limit that the user declares is for the key, however many tenants use it.
        headers = account_headers(endpoint.extra_headers, tenants=not self.limits)
        return Identity(
            _digest(base.scheme, base.netloc, base.path, endpoint.model),
            _digest(key, base.query, sorted({**endpoint.account, **dict(headers)}.items())),
            function,
            (self.name, endpoint.model, base.netloc),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_identity"}


def origin_of(endpoint: Endpoint) -> str:
    return f"{endpoint.base.scheme}://{endpoint.base.netloc}"


def account_headers(
    headers: Mapping[str, str], *, tenants: bool = True
) -> tuple[tuple[str, str], ...]:
    """The headers that say who is asking. Others, such as a request's id, change no limit."""
    return tuple((name, headers[name]) for name in _account_names(tuple(headers), tenants))


@lru_cache(maxsize=64)
def _account_names(names: tuple[str, ...], tenants: bool) -> list[str]:
    pattern = f"{_PAYER}|{_TENANT}" if tenants else _PAYER
    return sorted(name for name in names if re.search(pattern, name))


def _digest(*words: object) -> str:
    return sha256(repr(words).encode()).hexdigest()[:20]


def _hashable(function: Callable[[], object]) -> Hashable:
    try:
        hash(function)
    except TypeError:
        # This keeps the object alive. Its id alone could pass to another tenant's function.
        return function.__call__  # type: ignore[operator, no-any-return]
    return function
