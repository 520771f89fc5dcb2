"""Anthropic's Message Batches. The rows go with the request that creates a batch."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import IO

from ...._base.reply import Json
from ...._protocols.failures.reports import from_report
from .base import BatchApi, BatchState, Exchange, FileBody, RowResult, identifier, reading, segment

_BATCHES = "/messages/batches"
_COUNTS = ("processing", "succeeded", "errored", "canceled", "expired")


class AnthropicBatches(BatchApi):
    has_names = False
    separator = b","
    _live_path = "/messages"

    def around(self, row_id: str) -> tuple[bytes, bytes]:
        return f'{{"custom_id":"{row_id}","params":'.encode(), b"}"

    def create(self, name: str, file_id: str | None, rows: FileBody) -> BatchState:
        body = replace(rows, before=b'{"requests":[', after=b"]}")
        return _state(self._send(Exchange("POST", self._root + _BATCHES, body, buys=True)).json)

    def listed(self) -> Iterator[BatchState]:
        return map(_state, self._pages(_BATCHES, "after_id", limit=1000))

    def poll(self, batch_id: str) -> BatchState:
        return _state(self._get(f"{_BATCHES}/{segment(batch_id)}"))

    def cancel(self, batch_id: str) -> None:
        self._send(Exchange("POST", f"{self._path_of(batch_id)}/cancel"))

    def download(self, results: str, into: IO[bytes]) -> None:
        # `results_url` is not used. It names Anthropic's host, even when our key is a gateway's.
        self._send(Exchange("GET", f"{self._path_of(results)}/results", into=into))

    def row(self, line: Json) -> RowResult:
        row_id, result = identifier(line["custom_id"]), line["result"]
        if result["type"] == "succeeded":
            return RowResult(row_id, dict(result["message"]))
        if result["type"] in ("canceled", "expired"):
            return RowResult(row_id, None)
        return RowResult(row_id, from_report(result["error"]))

    def delete(self, stored: str) -> None:
        """The batch itself holds its rows and its results."""
        self._send(Exchange("DELETE", self._path_of(stored)))

    def _path_of(self, batch_id: str) -> str:
        return f"{self._root}{_BATCHES}/{segment(batch_id)}"


def _state(batch: Json) -> BatchState:
    with reading("batch"):
        batch_id, counts = identifier(batch["id"]), batch["request_counts"]
        has_ended = batch["processing_status"] == "ended"
        return BatchState(
            id=batch_id,
            has_ended=has_ended,
            rows=sum(int(counts.get(name) or 0) for name in _COUNTS),
            succeeded=int(counts.get("succeeded") or 0),
            failed=int(counts.get("errored") or 0),
            is_completed=has_ended and not (counts.get("canceled") or counts.get("expired")),
            created=datetime.fromisoformat(batch["created_at"]).timestamp(),
            results=(batch_id,) if has_ended else (),
        )
