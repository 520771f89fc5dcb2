"""What a Batch API has to supply, and the values that it deals in."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from ...._base.errors import ConfigError, LLMError, ProtocolError
from ...._base.reply import Json
from ...._providers.endpoint import Endpoint

_READ_SIZE = 1 << 18


@dataclass(frozen=True)
class BatchTerms:
    most_rows: int
    most_bytes: int
    #: The `endpoint` of every batch, where it is not the address of the rows.
    endpoint: str | None = None


@dataclass(frozen=True)
class FileBody:
    """A request's body that is a file between two pieces of text. Each attempt reads it anew."""

    file: IO[bytes]
    size: int
    before: bytes = b""
    after: bytes = b""
    # An attempt that was hung up on may still be reading when the next begins.
    lock: threading.Lock = field(default_factory=threading.Lock)

    def __len__(self) -> int:
        return len(self.before) + self.size + len(self.after)

    def __iter__(self) -> Iterator[bytes]:
        yield self.before
        for start in range(0, self.size, _READ_SIZE):
            with self.lock:
                self.file.seek(start)
                data = self.file.read(min(_READ_SIZE, self.size - start))
            yield data
        yield self.after


@dataclass(frozen=True)
class Exchange:
    """One request. It has a path and no host, so the key can go only to the model's own origin."""

    method: str
    path: str
    body: Json | FileBody | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    #: Whether it is paid for, and so must not be sent again once it may have arrived.
    buys: bool = False
    #: Where to write the response's body, if that is not one JSON object.
    into: IO[bytes] | None = None


class Answered(NamedTuple):
    json: Json
    headers: Mapping[str, str]
    #: How many requests it took.
    attempts: int = 1


Send = Callable[[Exchange], Answered]


class Uploaded(NamedTuple):
    id: str
    #: Whether a batch can be made of it at once.
    is_ready: bool
    #: Whether an attempt that seemed to fail may have left another copy.
    may_have_twin: bool


@dataclass(frozen=True)
class BatchState:
    """What the provider says of a batch."""

    id: str
    #: Whether its results, if it has any, can be fetched.
    has_ended: bool
    #: How many rows it has, and how many of them have succeeded or failed. 0 if not yet told.
    rows: int
    succeeded: int
    failed: int
    #: Whether it has run every row, as opposed to having expired, failed or been cancelled.
    is_completed: bool = False
    #: The name that it was given, and the file that it was made of.
    name: str | None = None
    input_file: str | None = None
    #: In seconds since 1970 on the provider's clock. It is read only where batches have no names.
    created: float = 0
    #: What to download for its results.
    results: tuple[str, ...] = ()
    #: Why it failed as a whole. Each error has the row that it blames, from 0, or else None.
    errors: tuple[tuple[int | None, LLMError], ...] = ()


class RowResult(NamedTuple):
    id: str
    #: The response that a live call would have had, or its error. None if the row did not run.
    outcome: Json | LLMError | None
    request_id: str | None = None


class BatchApi(ABC):
    #: Whether a batch can be given a name to find it by.
    has_names: ClassVar[bool] = True
    #: What goes between two rows.
    separator: ClassVar[bytes] = b"\n"
    #: The end of a live call's path. The Batch API's paths begin with what comes before it.
    _live_path: ClassVar[str]

    def __init__(self, endpoint: Endpoint, terms: BatchTerms, send: Send) -> None:
        self.terms, self._send = terms, send
        path = urlsplit(endpoint.urls[False]).path
        if not (match := re.search(f"{self._live_path}$", path)):
            raise ConfigError(
                f"The address of {endpoint.model} is not of the usual form, so that of its Batch "
                "API is not known. Leave batch_api out."
            )
        self._root, self._live = path[: match.start()], match

    @abstractmethod
    def around(self, row_id: str) -> tuple[bytes, bytes]:
        """What goes before and after a live call's body to make it a row."""

    def upload(self, name: str, rows: FileBody) -> Uploaded | None:
        """Store the rows at the provider, unless they are sent with `create`."""
        return None

    def is_ready(self, file_id: str) -> bool:
        return True

    def uploads_named(self, name: str) -> list[str]:
        return []

    @abstractmethod
    def create(self, name: str, file_id: str | None, rows: FileBody) -> BatchState: ...

    @abstractmethod
    def listed(self) -> Iterator[BatchState]:
        """Every batch that the key can see. A page is fetched when it is reached."""

    @abstractmethod
    def poll(self, batch_id: str) -> BatchState: ...

    @abstractmethod
    def cancel(self, batch_id: str) -> None: ...

    @abstractmethod
    def download(self, results: str, into: IO[bytes]) -> None: ...

    @abstractmethod
    def row(self, line: Json) -> RowResult:
        """What one line of the results says."""

    def leftovers(self, state: BatchState) -> tuple[str, ...]:
        """What holds the results of a batch that has ended."""
        return state.results

    @abstractmethod
    def delete(self, stored: str) -> None:
        """Delete an upload, or one of the `leftovers`."""

    def _get(self, path: str, **query: object) -> Json:
        given = urlencode({name: value for name, value in query.items() if value})
        return self._send(Exchange("GET", f"{self._root}{path}?{given}".rstrip("?"))).json

    def _pages(self, path: str, after: str, **query: object) -> Iterator[Json]:
        """The items of a list. `after` is the parameter that asks for the next page."""

        def page(cursor: str | None) -> tuple[list[Json], str | None]:
            nonlocal after
            found = self._get(path, **query, **{after: cursor})
            items = [*found["data"]]
            if cursor := (found.get("paging") or {}).get("next_cursor"):  # Groq's own form
                after = "cursor"
                return items, cursor
            return items, items[-1]["id"] if found.get("has_more") else None

        return paged(page)


def paged(page: Callable[[str | None], tuple[list[Json], str | None]]) -> Iterator[Json]:
    """The items of each page. `page` takes a cursor, and gives its items and the next cursor."""
    cursor, seen = None, set()
    while True:
        with reading("list"):
            items, cursor = page(cursor)
            if cursor in seen:
                raise ValueError("it goes round in a circle")
        yield from items
        if not cursor:
            return
        seen.add(cursor)


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn what a response of the wrong shape raises into one of our errors."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ProtocolError(
            f"The provider's {what} is not in the form of its Batch API. "
            "Check base_url and protocol."
        ) from error


def identifier(value: Any) -> str:
    if not (isinstance(value, str) and value.strip("./")):
        raise TypeError("an id is missing")
    return value


def segment(name: str) -> str:
    """A server's id as one segment of a path."""
    return quote(name, safe="")
