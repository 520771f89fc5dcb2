"""What the journal holds of each batch, and of the rows that wait for another.

A *round* lasts from a job's first batch until no row is pending or left to send. It may take many
runs. The budget and the retries hold for the whole round, so what they have used is kept here.

Users keep their journals. A field may be added with a default, and any other change needs a
migration.
"""

import json
import sqlite3
from dataclasses import asdict, dataclass, field
from typing import Literal

from ..._base.reply import Json
from ..._protocols.base import ProtocolName

#: uploading: nothing is bought yet, but a file may be at the provider.
#: creating: the request that buys it may have arrived. Its rows are pending from here on.
#: running: the provider has it, under a known id.
#: collected: its rows are settled, and its files are still to be deleted.
#: closed: it is kept only so that its cost counts against the round's budget.
Step = Literal["uploading", "creating", "running", "collected", "closed"]

#: A row's fingerprint and its id.
RowKey = tuple[str, str]

_TABLES = (
    "provider_batches (name TEXT PRIMARY KEY, facts TEXT NOT NULL)",
    "batch_round (only INTEGER PRIMARY KEY, room INTEGER)",
    "batch_retries (fingerprint TEXT, owner TEXT, past TEXT, PRIMARY KEY (fingerprint, owner))",
)


@dataclass(kw_only=True, eq=False)
class Submission:
    """One batch of ours. Times are in seconds since 1970."""

    #: Random. The id of each of its rows begins with it.
    name: str
    step: Step = "uploading"
    began: float
    #: False if it is left over from a round that has ended.
    is_in_round: bool = True
    #: Where it went. `provider` is None for a client made with ``protocol=``.
    provider: str | None
    protocol: ProtocolName
    model: str
    origin: str
    #: A hash that tells whether a client has the same address and key.
    account: str
    rows: int
    #: The number of its first row's entry. The others follow in order.
    first_entry: int = 0
    #: The number of its settings, if the run that sent it had ``redo=True``.
    redo_with: int | None = None
    #: Its size in bytes, and that of our batches that were in the provider's queue before it.
    size: int
    ahead: int = 0
    #: What it is expected to use at most, and what the rows that have been collected did use.
    input_tokens: int = 0
    expected_tokens: int = 0
    expected_cost: float = 0
    tokens: int = 0
    cost: float = 0
    file: str | None = None
    #: Whether the provider may have an upload of it whose id we were never told.
    may_have_twin: bool = True
    id: str | None = None
    #: When the request that creates it ended. Until it has, this is the latest that it can end.
    sent_by: float = 0
    #: For how many seconds after that the provider may still act on the request.
    grace: float = 0
    #: For a provider whose batches have no names: the earliest and latest that it can have been
    #: made, on the provider's clock, and the ids from that time that proved to be someone else's.
    not_before: float = 0
    not_after: float | None = None
    strangers: list[str] = field(default_factory=list)
    #: Whether the provider has agreed to cancel it.
    is_cancelled: bool = False
    #: What is still to be deleted at the provider.
    leftovers: list[str] = field(default_factory=list)

    @property
    def is_open(self) -> bool:
        return self.step in ("creating", "running")

    @property
    def label(self) -> str:
        return self.id or self.name


@dataclass(frozen=True)
class Past:
    """What a row has been through in earlier batches."""

    failures: int = 0
    misses: int = 0
    #: Each invalid answer and its correction, as messages.
    corrections: list[Json] = field(default_factory=list)
    #: The forms of request that the server has refused.
    refused: list[str] = field(default_factory=list)
    #: The tokens that those batches used for it.
    usage: Json = field(default_factory=dict)


class Submissions:
    """Changes are part of the journal's transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute
        for table in _TABLES:
            self._execute(f"CREATE TABLE IF NOT EXISTS {table}")
        found = self._execute("SELECT facts FROM provider_batches ORDER BY rowid")
        #: Oldest first.
        self.all = [Submission(**json.loads(facts)) for (facts,) in found]
        self._room: int | None = self._execute("SELECT max(room) FROM batch_round").fetchone()[0]

    def open(self) -> list[Submission]:
        return [submission for submission in self.all if submission.is_open]

    def of_round(self) -> list[Submission]:
        return [submission for submission in self.all if submission.is_in_round]

    def add(self, submission: Submission) -> None:
        self.all.append(submission)
        self._execute("INSERT INTO provider_batches VALUES (?, '')", [submission.name])
        self.save(submission)

    def save(self, submission: Submission) -> None:
        facts = json.dumps(asdict(submission))
        self._execute("UPDATE provider_batches SET facts=? WHERE name=?", [facts, submission.name])

    @property
    def room(self) -> int | None:
        """How many bytes we may have in the provider's queue. None until it has refused some."""
        return self._room

    @room.setter
    def room(self, room: int | None) -> None:
        self._room = room
        self._execute("INSERT OR REPLACE INTO batch_round VALUES (1, ?)", [room])

    def pending_in(self, batch: Submission) -> set[int]:
        """The numbers of its entries that are still pending."""
        query = "SELECT number FROM entries WHERE batch = ? AND kind = 'pending'"
        return {number for (number,) in self._execute(query, [batch.name])}

    def allow_redo(self, settings: int) -> bool:
        """Whether an earlier run of this round was asked for a large rebuy with these settings."""
        return any(batch.redo_with == settings for batch in self.of_round())

    def entries_of_round(self) -> set[int]:
        """The numbers of the entries of the rows that this round has bought, or failed to."""
        query = "SELECT number FROM entries WHERE batch = ? AND kind != 'retired'"
        return {n for batch in self.of_round() for (n,) in self._execute(query, [batch.name])}

    def past_of(self, key: RowKey) -> Past:
        query = "SELECT past FROM batch_retries WHERE fingerprint = ? AND owner = ?"
        found = self._execute(query, key).fetchone()
        return Past(**json.loads(found[0])) if found else Past()

    def keep_past(self, key: RowKey, past: Past) -> None:
        query = "INSERT OR REPLACE INTO batch_retries VALUES (?, ?, ?)"
        self._execute(query, [*key, json.dumps(vars(past))])

    def end_round(self) -> None:
        for each in self.all:
            each.is_in_round = False
            self.save(each)
            if each.step == "closed":
                self._execute("DELETE FROM provider_batches WHERE name = ?", [each.name])
        self.all = [each for each in self.all if each.step != "closed"]
        self._execute("DELETE FROM batch_retries")
        self.room = None
