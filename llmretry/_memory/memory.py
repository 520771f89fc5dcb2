"""What a client and its copies know of their models, and where they keep it."""

import os
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from .._base.errors import ConfigError
from .._base.threads import PerProcess
from .health import NEVER, Health
from .ledger import Ledger
from .pacer import Pacer
from .records import Cell, Records
from .stores.store import PATIENCE, Store

VARIABLE = "LLMRETRY_MEMORY"
#: How many pairs of a model and a key a process remembers. The least recently used is forgotten.
MOST_REMEMBERED = 2048
_MOST_REFUSED_FORMS = 256


class Identity(NamedTuple):
    """Whom a request goes to, and as whom. It holds digests, and never a key."""

    model: str
    account: str
    #: A key function that other processes cannot tell from another. Its limits are not shared.
    function: Hashable = None
    #: The client's name, the model's name and the host.
    label: tuple[str, ...] = ()


class Drains(NamedTuple):
    """Until when each name is to be asked last."""

    until: Mapping[str, float] = {}

    def with_name(self, name: str, until: float, now: float) -> "Drains":
        return Drains({n: time for n, time in {**self.until, name: until}.items() if time > now})

    def stored(self, now: float) -> dict[str, float]:
        return {name: time - now for name, time in self.until.items()}

    @classmethod
    def loaded(cls, values: Any, now: float) -> "Drains":
        return cls({name: time + now for name, time in values.items()})


class AtModel:
    """What holds for one model at one address, whoever asks."""

    def __init__(self, records: Records, name: str) -> None:
        self.health = Cell(records, f"health-{name}", Health())
        # The rest is this process's own.
        self._lock = records.lock
        self.is_said_to_be_down = False
        #: How many hedges the calls have earned and not spent.
        self.hedges = 0.0
        #: The one attempt that has outlived its call: until when it keeps that place, and its end.
        self.leftover: tuple[float, Callable[[], None]] | None = None

    def keep_leftover(self, until: float, hang_up: Callable[[], None], now: float) -> bool:
        """Give an attempt the place of the leftover `until` then, unless that place is taken."""
        with self._lock:
            earlier = self.leftover
            if earlier and now < earlier[0]:
                return False
            self.leftover = until, hang_up
        if earlier:
            earlier[1]()
        return True

    def drop_leftover(self, hang_up: Callable[[], None]) -> None:
        with self._lock:
            if self.leftover and self.leftover[1] is hang_up:
                self.leftover = None


class Known:
    """What is known of one model at one address, with one key."""

    def __init__(self, mind: "Mind", identity: Identity) -> None:
        records, name = mind.records, f"{identity.model}-{identity.account}"
        own = Records(None) if identity.function else records
        self.records, self.drains = records, mind.drains
        self.model = mind.models.setdefault(identity.model, AtModel(records, identity.model))
        self.health = self.model.health
        #: Down if the key is bad, or its quota is spent.
        self.key_health = Cell(own, f"key-{name}", Health())
        self.ledger = Cell(own, f"limits-{name}", Ledger())
        #: Those that are shared.
        self.cells: list[Cell[Any]] = [self.health]
        self.cells += [] if identity.function else [self.key_health, self.ledger]
        self.label = identity.label
        for cell in self.cells:
            cell.label = identity.label
        # The rest is this process's own.
        self.is_said_to_be_down = False
        self.pacer = Pacer()
        self.answered_at = NEVER
        #: By protocol, the forms of request that the server refuses, and that we can do without.
        self.refused_forms: dict[str, frozenset[str]] = {}

    @property
    def is_down(self) -> bool:
        return bool(self.health.value.down or self.key_health.value.down)

    def drained_until(self, name: str) -> float:
        """A model is drained by its client's `name`, or by its own."""
        until = self.drains.value.until
        return max(until.get(name, NEVER), until.get(self.label[1], NEVER)) if until else NEVER

    def claim_probe(self, due_by: float, now: float) -> bool:
        """Whether a probe was due by then, and this call is the one of all processes to send it."""
        cells = [cell for cell in (self.health, self.key_health) if cell.value.down]
        if not cells or any(cell.value.probe_due > due_by for cell in cells):
            return False
        is_ours = True

        def claim(health: Health) -> Health:
            # It runs again on the stored record, where another process may have been first.
            nonlocal is_ours
            is_ours = health.probe_due <= due_by
            return health.probed(now) if is_ours else health

        for cell in cells:
            cell.change(claim)
        self.records.write()
        return is_ours

    def remember_refused(self, protocol: str, forms: frozenset[str]) -> None:
        known = self.refused_forms.get(protocol, frozenset())
        is_full = len(known) >= _MOST_REFUSED_FORMS
        self.refused_forms[protocol] = forms - known if is_full else forms | known


class Mind:
    """One process's part of a memory."""

    def __init__(self, store: Store | None) -> None:
        self.records = Records(store)
        self.drains = Cell(self.records, "drains", Drains())
        self.models: WeakValueDictionary[str, AtModel] = WeakValueDictionary()
        self._known: OrderedDict[Identity, Known] = OrderedDict()
        # Clients that differ only in name have the same limits.
        self._accounts: WeakValueDictionary[Hashable, Known] = WeakValueDictionary()

    def known(self, identity: Identity) -> Known:
        try:
            self._known.move_to_end(identity)
            return self._known[identity]
        except KeyError:
            with self.records.lock:
                if len(self._known) >= MOST_REMEMBERED:
                    with suppress(KeyError):
                        self._known.popitem(last=False)
                known = self._accounts.setdefault(identity[:3], Known(self, identity))
                return self._known.setdefault(identity, known)


class Memory:
    """Each process has its own `Mind`. With a `place`, those minds are kept in step through it."""

    def __init__(self, place: str | None = None) -> None:
        self.place = place
        self.mind = PerProcess(lambda: Mind(None if place is None else store_at(place)))

    def __reduce__(self) -> tuple[Any, ...]:
        return (Memory, ()) if self.place is None else (_shared_at, (self.place,))


def memory_at(given: object) -> Memory:
    """The memory that ``memory=`` or the environment names, or else one of its own."""
    if given is None:
        given = os.environ.get(VARIABLE, "").strip() or False
    if given is False:
        return Memory()
    place = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(place, str) or not place.strip() or "\0" in place:
        raise ConfigError("memory must be a directory, a redis:// URL, or False for neither.")
    return _shared_at(place if _is_url(place) else os.path.abspath(os.path.expanduser(place)))


@cache
def _shared_at(place: str) -> Memory:
    """One for each place, so that a client made for each request opens and warns only once."""
    memory = Memory(place)
    memory.mind.get()  # refuses a wrong URL now. Nothing is opened before the first call.
    return memory


def _is_url(place: str) -> bool:
    return re.match(r"\w\w+://", place) is not None


def store_at(place: str, patience: float = PATIENCE) -> Store:
    if not _is_url(place):
        from .stores.directory import Directory

        return Directory(place, patience)
    try:
        from .stores.redis import Redis

        return Redis(place, patience)
    except ImportError:
        raise ConfigError('A memory in Redis needs: pip install "llmretry[redis]"') from None
    except (ValueError, TypeError):
        pass  # its message can quote the URL, and so a password
    raise ConfigError("memory must be a directory, or a URL such as redis://localhost:6379/0.")
