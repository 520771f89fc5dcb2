"""One model of a client, and what the client and its copies share about it."""

import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Any

from .._base.policy import Policy
from .._base.threads import PerProcess
from .._http.options import ConnectionOptions
from .._http.request import HttpRequest
from .._http.socket_handle import SocketHandle
from .._http.transport import Response, Transport
from .._memory.health import Health
from .._memory.latency import Latency
from .._memory.pacer import Pacer
from .._protocols.requests.body import Body, merged
from .._protocols.requests.request import Request
from .._providers.endpoint import Endpoint

#: How many pairs of a model and a key a client remembers. The least recently used is forgotten.
MOST_MEMORIES = 2048
_MOST_REFUSED_FORMS = 256
# Headers that say who is asking. Others, such as a request's id, change nothing about its limits.
_ACCOUNT_HEADERS = re.compile(
    "auth|(?<!idempotency-)key|token|secret|cookie|tenant|org|project|account|customer|team"
    "|user(?!-agent)"
)


class Memory:
    """What calls have learned of one model, at one address, with one key."""

    def __init__(self) -> None:
        self.pacer = Pacer()
        self.health = Health()
        #: By whether the answers were streamed. A plain one starts only when it is whole.
        self.latency = {True: Latency(), False: Latency()}
        #: The forms of request that the server has refused, and that we have found a way round.
        self.refused_forms: frozenset[str] = frozenset()

    def remember_refused(self, forms: frozenset[str]) -> None:
        is_full = len(self.refused_forms) >= _MOST_REFUSED_FORMS
        self.refused_forms = forms - self.refused_forms if is_full else forms | self.refused_forms


class Shared:
    """The connections and memories of a client and its copies.

    Each process has its own of both, and a pickled client has neither.
    """

    def __init__(self, options: ConnectionOptions, origin: str | None = None) -> None:
        """If `options` are for one `origin`, other origins get none of its credentials."""
        self._options = options
        self._origin = origin
        self._transports: PerProcess[dict[str, Transport]] = PerProcess(dict)
        self._memories: PerProcess[OrderedDict[Hashable, Memory]] = PerProcess(OrderedDict)

    def transport(self, origin: str) -> Transport:
        transports = self._transports.get()
        if (known := transports.get(origin)) is not None:
            return known
        options = self._options if self._origin in (origin, None) else self._options.elsewhere()
        return transports.setdefault(origin, Transport(origin, options))

    def memory(self, identity: Hashable) -> Memory:
        memories = self._memories.get()
        try:
            memories.move_to_end(identity)
            return memories[identity]
        except KeyError:
            if len(memories) >= MOST_MEMORIES:
                memories.popitem(last=False)
            return memories.setdefault(identity, Memory())

    def close(self) -> None:
        for transport in list((self._transports.take() or {}).values()):
            transport.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, (self._options, self._origin)


def account_headers(headers: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    return tuple((name, headers[name]) for name in _account_names(tuple(headers)))


@lru_cache(maxsize=64)
def _account_names(names: tuple[str, ...]) -> list[str]:
    return sorted(filter(_ACCOUNT_HEADERS.search, names))


def _hashable(function: Callable[[], object]) -> Hashable:
    try:
        hash(function)
    except TypeError:
        # This keeps the object alive. Its id alone could pass to another tenant's function.
        return function.__call__  # type: ignore[operator, no-any-return]
    return function


def origin_of(endpoint: Endpoint) -> str:
    return f"{endpoint.base.scheme}://{endpoint.base.netloc}"


@dataclass(frozen=True, repr=False)
class Model:
    """An endpoint, with the client's settings for it."""

    endpoint: Endpoint
    shared: Shared
    streaming: bool = True
    #: The policy fields that the user set, and the policy that they make.
    settings: Mapping[str, Any] = field(default_factory=dict)
    policy: Policy = field(default_factory=Policy)
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    #: Whether it is at the primary's address, the only one that a call's extra_body is for.
    is_at_primary: bool = True

    def with_settings(self, settings: Mapping[str, Any]) -> "Model":
        if repr(settings) == repr(self.settings):  # not by ==, to which a hedge of 1 s is True
            return self
        return replace(self, settings=settings, policy=Policy(**settings))

    @property
    def memory(self) -> Memory:
        return self.shared.memory(self._identity)

    def own_request(self, request: Request) -> Request:
        """`request` with the extra body that is meant for this model, and no other."""
        if self.is_at_primary and not self.extra_body:
            return request
        calls_own = request.extra_body if self.is_at_primary else {}
        return request.with_extra_body(merged(self.extra_body, calls_own, keep_nulls=True))

    def body(self, request: Request, refused: frozenset[str] = frozenset()) -> Body:
        return self.endpoint.body(self.own_request(request), self.streaming, refused)

    def send(self, request: HttpRequest, handle: SocketHandle) -> Response:
        return self.shared.transport(origin_of(self.endpoint)).send(request, handle)

    @cached_property
    def _identity(self) -> Hashable:
        endpoint, key = self.endpoint, self.endpoint.key
        account = account_headers(endpoint.extra_headers)
        # Hashed, so that a tenant's key is not kept after its client has gone.
        words = (endpoint.base, endpoint.model, account, isinstance(key, str) and key)
        return sha256(repr(words).encode()).digest(), _hashable(key) if callable(key) else None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_identity"}
