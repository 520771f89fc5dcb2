"""What the three Batch APIs share. An instance answers one request.

Results come in reverse order, so that a client which does not match them by id is found out.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, ClassVar, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from ..._base.reply import Json
from ..._protocols.base import ProtocolName
from .._received import ReceivedRequest, protocol_of
from .batches import ScriptedBatch, ScriptedBatches


@dataclass
class Refusal(Exception):
    status: int
    message: str


class Served(NamedTuple):
    """A response that is more than a JSON object."""

    body: bytes
    headers: dict[str, str]


class VendorApi(ABC):
    protocol: ClassVar[ProtocolName]
    batch_prefix: ClassVar[str]
    file_prefix: ClassVar[str]

    def __init__(self, batches: ScriptedBatches, url: str, request: ReceivedRequest) -> None:
        self.batches, self.url, self.request = batches, url, request
        self.query = dict(parse_qsl(urlsplit(request.path).query))

    @abstractmethod
    def describe(self, batch: ScriptedBatch) -> Json: ...

    def poll(self, name: str) -> Json:
        batch = self._batch(name)
        batch._is_enqueued = batch.state == "running"
        return self.describe(batch)

    def cancel(self, name: str) -> Json:
        batch = self._batch(name)
        if batch.state != "running":
            raise Refusal(400, f"The batch {name} has ended, and cannot be cancelled")
        before = self.describe(batch)
        batch.end("cancelled")
        return before

    def download(self, file_id: str) -> Served:
        return Served(self._file(file_id), {"Content-Type": "application/octet-stream"})

    def delete_file(self, file_id: str) -> Json:
        self._file(file_id)
        del self.batches.files[file_id]
        return {"id": file_id, "object": "file", "deleted": True}

    def delete_batch(self, name: str) -> Json:
        batch = self._batch(name)
        if batch.state == "running":
            raise Refusal(400, f"The batch {name} has not ended")
        batch._is_deleted, batch._is_enqueued = True, False
        return {"id": name, "type": "message_batch_deleted"}

    def _batch(self, name: str) -> ScriptedBatch:
        if batch := self._own_batches().get(name):
            return batch
        raise Refusal(404, f"No batch {name} was found")

    def _own_batches(self) -> dict[str, ScriptedBatch]:
        own = (batch for batch in reversed(self.batches) if batch.id.startswith(self.batch_prefix))
        return {batch.id: batch for batch in own if not batch._is_deleted}

    def _own_files(self) -> list[str]:
        return [name for name in self.batches.files if name.startswith(self.file_prefix)]

    def _file(self, file_id: str) -> bytes:
        if file_id not in self.batches.files:
            raise Refusal(404, f"No file {file_id} was found")
        return self.batches.files[file_id]

    def _lines_of(self, file_id: str) -> Iterator[Json]:
        return (json.loads(line) for line in self._file(file_id).splitlines() if line)

    def _page(self, ids: Iterable[str], size: str, after: str) -> tuple[list[str], bool]:
        """The ids that the query's parameters `size` and `after` ask for, and if more follow."""
        rest = list(ids)
        if after in self.query:
            rest = rest[rest.index(self.query[after]) + 1 :]
        count = min(int(self.query.get(size, 20)), 100)
        return rest[:count], len(rest) > count

    def _new(self, bodies: Iterable[tuple[str, Json]], given: Json) -> ScriptedBatch:
        rows, request = {}, self.request
        for row_id, body in bodies:
            if row_id in rows or body.get("stream"):
                raise Refusal(400, f"The row {row_id} repeats an id, or asks for a stream")
            protocol, data = protocol_of(body, request.headers), json.dumps(body).encode()
            rows[row_id] = replace(request, protocol=protocol, json=body, body=data)
        return self.batches._new(self.batch_prefix, rows, given)

    def _start(self, batch: ScriptedBatch) -> Json:
        if not self.batches._has_room_for(batch):
            raise Refusal(429, "The limit on enqueued tokens has been reached")
        self.batches.append(batch)
        created = self.describe(batch)
        if not self.batches.hold:
            batch.end()
        return created


def listing(items: list[Json], has_more: bool) -> Json:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {"data": items, "has_more": has_more, "first_id": first, "last_id": last}


def jsonl(values: Iterable[Any]) -> bytes:
    return "".join(f"{json.dumps(value)}\n" for value in values).encode()


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
