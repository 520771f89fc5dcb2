"""The journal: each answer, failure and pending row of a job, under its request's fingerprint.

It is an SQLite file beside the output. Users keep it, so a change to its tables or to the records
in them needs a new version and a migration.
"""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..._base.errors import ConfigError
from ..._base.reply import Json

#: A *held* failure is one that was paid for and would only happen again. A *pending* row is in a
#: provider's batch. A *retired* entry is one that the user chose to buy again.
Kind = Literal["answer", "pending", "held", "failure", "retired"]

_VERSION = 1
_APPLICATION = 0x6C6C6D72  # "llmr"
_TABLES = f"""
BEGIN;
CREATE TABLE entries (
    number INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    fingerprint TEXT,
    owner TEXT NOT NULL,
    settings INTEGER,
    record TEXT NOT NULL,
    old_format INTEGER,
    batch TEXT
);
CREATE INDEX other_kinds ON entries (kind) WHERE kind != 'answer';
CREATE INDEX in_batches ON entries (batch) WHERE batch IS NOT NULL;
CREATE TABLE settings (number INTEGER PRIMARY KEY, description TEXT NOT NULL UNIQUE);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {_VERSION};
COMMIT;
"""
_SELECT = "SELECT number, kind, fingerprint, owner, settings, record FROM entries"


class Entry(NamedTuple):
    #: It rises with time.
    number: int
    kind: Kind
    fingerprint: str | None
    #: The id of the row that had this entry last. It keeps equal rows with their own samples.
    owner: str
    #: The number of the settings that it was bought with, if those are known.
    settings: int | None
    #: The JSON of one of the records in `records.py`.
    record: str


# `Entry._make`, without a call in Python for each of a million entries.
_as_entry: Callable[[Any], Entry] = partial(tuple.__new__, Entry)


class Journal:
    """Nothing is kept until `commit`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection

    def last_number(self) -> int:
        """The newest entry's number, or 0."""
        return self.connection.execute("SELECT max(number) FROM entries").fetchone()[0] or 0

    def answers_as_bytes(self) -> Iterator[tuple[int, bytes, bytes]]:
        """The number, fingerprint and record of each answer, even a retired one."""
        return self.connection.execute(
            "SELECT number, CAST(fingerprint AS BLOB), CAST(record AS BLOB) FROM entries "
            "WHERE kind IN ('retired', 'answer')"
        )

    def entries(self, kind: Kind, *, newest_first: bool = True) -> Iterator[Entry]:
        indexed = "" if kind == "answer" else "AND kind != 'answer'"
        query = (
            f"{_SELECT} WHERE kind = ? {indexed} ORDER BY number {'DESC' if newest_first else ''}"
        )
        return map(_as_entry, self.connection.execute(query, [kind]))

    def pending_in(self, batch: str) -> list[Entry]:
        query = f"{_SELECT} WHERE batch = ? AND kind = 'pending' ORDER BY number"
        return [*map(Entry._make, self.connection.execute(query, [batch]))]

    def entry(self, number: int) -> Entry | None:
        found = self.connection.execute(f"{_SELECT} WHERE number = ?", [number]).fetchone()
        return Entry._make(found) if found else None

    def record(self, number: int) -> Json:
        entry = self.entry(number)
        record: Json = json.loads(entry.record) if entry else {}
        return record

    def add(
        self,
        kind: Kind,
        fingerprint: str | None,
        owner: str,
        settings: int | None,
        record: str,
        *,
        old_format: int | None = None,
        batch: str | None = None,
    ) -> int:
        """`old_format` says that the fingerprint was made by the recipe of that output format."""
        values = kind, fingerprint, owner, settings, record, old_format, batch
        added = self.connection.execute("INSERT INTO entries VALUES (NULL,?,?,?,?,?,?,?)", values)
        return added.lastrowid or 0

    def change(self, number: int, **columns: str | int | None) -> None:
        names = ", ".join(f"{name} = ?" for name in columns)
        query = f"UPDATE entries SET {names} WHERE number = ?"
        self.connection.execute(query, [*columns.values(), number])

    def remove(self, number: int) -> None:
        self.connection.execute("DELETE FROM entries WHERE number = ?", [number])

    def number_of(self, settings: Json) -> int:
        text, execute = json.dumps(settings, sort_keys=True), self.connection.execute
        execute("INSERT OR IGNORE INTO settings VALUES (NULL, ?)", [text])
        return int(execute("SELECT number FROM settings WHERE description=?", [text]).fetchone()[0])

    def settings(self, number: int | None) -> Json | None:
        query = "SELECT description FROM settings WHERE number = ?"
        found = self.connection.execute(query, [number]).fetchone()
        settings: Json | None = json.loads(found[0]) if found else None
        return settings

    def commit(self, *, sync: bool = False) -> None:
        """What is committed survives a kill. With `sync`, it survives a power cut too."""
        self.connection.commit()
        if sync:
            self.connection.execute("PRAGMA wal_checkpoint(FULL)")


@contextmanager
def open_journal(path: Path, *, as_copy: bool = False) -> Iterator[Journal]:
    """`as_copy` opens a temporary copy, and leaves the file as it is."""
    try:
        with closing(sqlite3.connect("" if as_copy else path)) as connection:
            if as_copy and path.exists():
                with closing(sqlite3.connect(path)) as original:
                    original.backup(connection)
            _prepare(connection, path)
            yield Journal(connection)
    except sqlite3.OperationalError as error:  # such as a full disk
        raise OSError(None, str(error).capitalize(), str(path)) from error
    except sqlite3.DatabaseError as error:
        if type(error) is not sqlite3.DatabaseError:  # a subclass is a bug, and not damage
            raise
        raise _unreadable(path) from error


def _prepare(connection: sqlite3.Connection, path: Path) -> None:
    application, version, changes = (
        connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("application_id", "user_version", "schema_version")
    )
    if changes and application != _APPLICATION:
        raise _unreadable(path)
    if version > _VERSION:
        raise ConfigError(f"{path} was written by a later llmretry. Upgrade to resume it.")
    # A commit then costs one write, and waits for no disk.
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = NORMAL")
    if not changes:
        connection.executescript(_TABLES)


def _unreadable(path: Path) -> ConfigError:
    return ConfigError(
        f"{path} is damaged or is not a job's journal, so it was left untouched. "
        "Move it away, and the job goes on from the answers in its output."
    )
