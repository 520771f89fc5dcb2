"""What a cloud has to supply, and the credentials that its library finds."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any, Generic, Self, TypeVar
from urllib.parse import SplitResult

from ..._base.errors import ConfigError, LLMError
from ..._base.reply import Json
from ..._base.threads import PerProcess
from ..._http.request import HttpRequest
from ..._protocols.base import ProtocolName
from ..._protocols.framing.text import Framer
from ..._protocols.requests.traits import Traits

T = TypeVar("T")

# How long an attempt waits for another's search for credentials, before it begins its own.
_SHARED_SEARCH_TIME = 1.0


class Cloud(ABC):
    """One account at one cloud. It is immutable, and pickles without its credentials."""

    credentials: "Credentials[Any]"

    @classmethod
    @abstractmethod
    def from_environment(cls, base: SplitResult | None, *, has_key: bool) -> Self:
        """Read the settings, where `base` does not give them. Credentials are found later."""

    @abstractmethod
    def base_for(self, protocol: ProtocolName) -> SplitResult:
        """The base URL for the models that speak `protocol`."""

    @abstractmethod
    def protocol_of(self, model: str) -> ProtocolName:
        """Raises ConfigError for a model that we cannot call here."""

    @abstractmethod
    def path(self, base: str, protocol: ProtocolName, traits: Traits, streaming: bool) -> str:
        """What follows `base`, which is the base URL's own path."""

    @abstractmethod
    def adapt_body(self, body: Json, protocol: ProtocolName, headers: Mapping[str, str]) -> None:
        """Turn the vendor's request into the cloud's. `headers` are the caller's own."""

    @abstractmethod
    def authorize(self, outgoing: HttpRequest) -> None:
        """Add the cloud's default credentials. This may block, and raises only our errors."""

    def framer(self) -> Framer | None:
        """What splits a response into events, if the usual framer cannot."""
        return None


class Credentials(Generic[T]):
    """A cloud library's credentials, which each process finds for itself on first use."""

    def __init__(self, find: Callable[[], T], explain: Callable[[Exception], LLMError]) -> None:
        self._find = find
        self._explain = explain
        self._found = PerProcess(find)
        self._lock = PerProcess(threading.Lock)
        self._were_refused = False

    def renew(self) -> None:
        """Make the next use find them anew, since a server has refused them."""
        self._were_refused = True

    def use(self, action: Callable[[T], Any]) -> Any:
        """Run `action`, which may refresh them. Attempts that start together share one refresh."""
        lock = self._lock.get()
        is_locked = lock.acquire(timeout=_SHARED_SEARCH_TIME)
        if not is_locked:  # its holder may have hung, so later attempts get a new lock
            self._lock.take()
        renews = self._were_refused
        try:
            if renews:
                self._found.take()
            return action(self._found.get())
        except LLMError:
            raise
        except Exception as error:
            failure = self._explain(error)
        finally:
            if renews:  # last, since any refusal meanwhile was of the old credentials
                self._were_refused = False
            if is_locked:
                lock.release()
        raise failure  # with no cause, because a library's message and frames can hold secrets

    def __reduce__(self) -> tuple[Any, ...]:
        return Credentials, (self._find, self._explain)


def require(module: str, extra: str) -> None:
    """Report a missing extra when the client is made, and not in the outage that needs it."""
    try:
        is_installed = find_spec(module) is not None
    except ImportError:
        is_installed = False
    if not is_installed:
        raise ConfigError(f'This cloud needs {module}. Run: pip install "llmretry[{extra}]"')
