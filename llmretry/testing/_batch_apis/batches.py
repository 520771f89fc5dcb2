"""The scripted provider's batches, apart from how any vendor spells them."""

import json
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from secrets import token_hex
from typing import Any, Literal, get_args

from ..._base.reply import Json
from .._dialects import DIALECTS, Dialect
from .._received import ReceivedRequest
from .._steps import Content, Error, Finish, Pause, Script, Status, steps_of

Ending = Literal["completed", "expired", "failed", "cancelled"]
BatchStep = Literal["upload", "create", "list", "poll", "cancel", "download", "delete"]
Hook = Callable[[BatchStep, ReceivedRequest], Script | None]

_BYTES_IN_A_TOKEN = 4


class ScriptedBatch:
    """One batch. While it is held, its rows run only when the test says so."""

    def __init__(
        self, owner: "ScriptedBatches", name: str, rows: Mapping[str, ReceivedRequest], given: Json
    ) -> None:
        self.id = name
        #: Its rows, by the ids that the client gave them.
        self.rows = {row_id: replace(row, batch=name) for row_id, row in rows.items()}
        self.state: Ending | Literal["running"] = "running"
        self._owner = owner
        self._given = given  # what the client said of the batch, which the vendor repeats
        self._created = time.time()
        self._tokens = sum(len(row.body) for row in rows.values()) // _BYTES_IN_A_TOKEN
        self._results: dict[str, tuple[int, Any]] = {}  # a status and a body for each row that ran
        self._failure = {"code": "server_error", "message": "The batch was scripted to fail."}
        self._is_enqueued = True  # until a client has been told of its end
        self._is_deleted = False
        self._files: dict[str, str] | None = None  # the ids of its result files, once written

    def run(self, rows: int | None = None) -> None:
        """Answer so many more rows, or all that are left. The batch does not end."""
        with self._owner._lock:
            if self.state != "running":
                return
            for row_id in [each for each in self.rows if each not in self._results][:rows]:
                row = self.rows[row_id]
                number, script = self._owner._script_for(row)
                dialect = DIALECTS[row.protocol](row.json.get("model", "scripted"), number)
                status, _ = self._results[row_id] = _outcome(script, dialect)
                if status == 200:
                    self._owner.billed.append(row)

    def end(self, how: Ending = "completed") -> None:
        """End the batch, unless it has ended. Only ``"completed"`` runs the rows that are left."""
        if how not in get_args(Ending):
            raise ValueError(f"A batch ends as one of {get_args(Ending)}, not as {how!r}")
        with self._owner._lock:
            if how == "completed":
                self.run()
            if self.state == "running":
                self.state = how

    def __repr__(self) -> str:
        return f"<ScriptedBatch {self.id} {self.state}, {len(self.rows)} rows>"


class ScriptedBatches(list[ScriptedBatch]):
    """Each batch that was created, in order, with settings that a test may change at any time."""

    def __init__(self, script_for: Callable[[ReceivedRequest], tuple[int, Script]]) -> None:
        #: Whether a new batch waits for :meth:`ScriptedBatch.end`. If not, it runs at once.
        self.hold = False
        #: The cap on input tokens in batches that have not been seen to end, at 4 bytes a token.
        self.max_enqueued_tokens: int | None = None
        #: Called with the name of each step and its request, before the provider acts. If it
        #: returns a script, such as ``Status(500)`` or ``Reset()``, the provider only plays that.
        self.before: Hook | None = None
        #: The same, after the provider has acted. ``Reset()`` here is a response that was lost.
        self.after: Hook | None = None
        #: Each row that was answered with a success, and so would be paid for.
        self.billed: list[ReceivedRequest] = []
        #: The content of each file that has not been deleted, by its id.
        self.files: dict[str, bytes] = {}
        self._file_names: dict[str, str] = {}  # of every file that there has been
        self._script_for = script_for
        self._lock = threading.RLock()

    def _add_file(self, prefix: str, name: str, content: bytes | None) -> str:
        """Without `content`, this only sets the id aside."""
        file_id = f"{prefix}{token_hex(8)}"
        self._file_names[file_id] = name
        if content is not None:
            self.files[file_id] = content
        return file_id

    def _new(self, prefix: str, rows: Mapping[str, ReceivedRequest], given: Json) -> ScriptedBatch:
        return ScriptedBatch(self, f"{prefix}{token_hex(8)}", rows, given)

    def _has_room_for(self, batch: ScriptedBatch) -> bool:
        tokens = batch._tokens + sum(other._tokens for other in self if other._is_enqueued)
        return self.max_enqueued_tokens is None or tokens <= self.max_enqueued_tokens


def _outcome(script: Script, dialect: Dialect) -> tuple[int, Any]:
    """A row has no connection to wait on or to break, so a step that would do so is a 500."""
    for step in steps_of(script):
        if isinstance(step, Content):
            dialect.content(step)
        elif isinstance(step, Finish):
            return 200, dialect.document(step)
        elif isinstance(step, bytes):
            return 200, json.loads(step)
        elif isinstance(step, Status) and isinstance(step.body, Mapping):
            return step.status, dict(step.body)
        elif isinstance(step, Status):
            return step.status, dialect.error(f"Scripted status {step.status}", step.status)
        elif isinstance(step, Error):
            return step.status, dialect.error(step.message, step.status)
        elif not isinstance(step, Pause):
            return 500, dialect.error(f"Scripted {step!r}", 500)
    return 200, dialect.document(Finish())
