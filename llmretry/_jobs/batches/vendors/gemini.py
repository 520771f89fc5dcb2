"""Gemini's Batch API. Rows always go as a file: large inline results can be billed and lost."""

from collections.abc import Iterator
from typing import IO
from urllib.parse import urlsplit

from ...._base.errors import LLMError
from ...._base.reply import Json
from ...._protocols.failures.reports import from_report
from .base import (
    BatchApi,
    BatchState,
    Exchange,
    FileBody,
    RowResult,
    Uploaded,
    identifier,
    paged,
    reading,
    segment,
)

_ENDS = ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED")
# Inside a batch, an error has a gRPC code where a live call's has an HTTP status.
_CANCELLED = 1
_STATUS_OF_CODE = {3: 400, 5: 404, 7: 403, 8: 429, 9: 400, 11: 400, 12: 501, 16: 401}
_ROWS_TYPE = "application/jsonl"


class GeminiBatches(BatchApi):
    _live_path = r"(/(?:models|tunedModels)/.+):generateContent"

    def around(self, row_id: str) -> tuple[bytes, bytes]:
        return f'{{"key":"{row_id}","request":'.encode(), b"}"

    def upload(self, name: str, rows: FileBody) -> Uploaded:
        prefix, _, version = self._root.rpartition("/")
        headers = {
            "x-goog-upload-protocol": "resumable",
            "x-goog-upload-command": "start",
            "x-goog-upload-header-content-length": str(len(rows)),
            "x-goog-upload-header-content-type": _ROWS_TYPE,
        }
        file = {"display_name": name, "mime_type": _ROWS_TYPE, "size_bytes": len(rows)}
        start = Exchange("POST", f"{prefix}/upload/{version}/files", {"file": file}, headers)
        with reading("upload"):
            # Only its path and query are used, as Google's SDK does behind a gateway.
            session = urlsplit(self._send(start).headers["x-goog-upload-url"])
            headers = {"x-goog-upload-command": "upload, finalize", "x-goog-upload-offset": "0"}
            path = f"/{session.path.lstrip('/')}?{session.query}"
            done = self._send(Exchange("POST", path, rows, headers))
            file = done.json["file"]
            return Uploaded(identifier(file["name"]), _is_ready(file), done.attempts > 1)

    def is_ready(self, file_id: str) -> bool:
        return _is_ready(self._get(_path("files", file_id)))

    def uploads_named(self, name: str) -> list[str]:
        files = self._items("/files", "files")
        with reading("list"):
            return [file["name"] for file in files if file.get("displayName") == name]

    def create(self, name: str, file_id: str | None, rows: FileBody) -> BatchState:
        body = {"batch": {"displayName": name, "inputConfig": {"fileName": file_id}}}
        path = f"{self._root}{self._live[1]}:batchGenerateContent"
        return _state(self._send(Exchange("POST", path, body, buys=True)).json)

    def listed(self) -> Iterator[BatchState]:
        return map(_state, self._items("/batches", "operations"))

    def poll(self, batch_id: str) -> BatchState:
        return _state(self._get(_path("batches", batch_id)))

    def cancel(self, batch_id: str) -> None:
        self._send(Exchange("POST", f"{self._root}{_path('batches', batch_id)}:cancel"))

    def download(self, results: str, into: IO[bytes]) -> None:
        path = f"{self._root}{_path('files', results)}:download?alt=media"
        self._send(Exchange("GET", path, into=into))

    def row(self, line: Json) -> RowResult:
        row_id = identifier(line["key"])
        if line.get("response") is not None:
            return RowResult(row_id, dict(line["response"]))
        error = line.get("error") or line["status"]
        return RowResult(row_id, None if error.get("code") == _CANCELLED else _error(error))

    def leftovers(self, state: BatchState) -> tuple[str, ...]:
        """The batch too, since Google has refused to delete a file of results by its long name."""
        return (*state.results, state.id)

    def delete(self, stored: str) -> None:
        kind = "batches" if stored.startswith("batches/") else "files"
        self._send(Exchange("DELETE", self._root + _path(kind, stored)))

    def _items(self, path: str, kind: str) -> Iterator[Json]:
        def page(token: str | None) -> tuple[list[Json], str | None]:
            found = self._get(path, pageSize=100, pageToken=token)
            if found.keys() - {kind, "nextPageToken", "unreachable"} and kind not in found:
                raise ValueError("an empty list has no fields")
            return [*found.get(kind, ())], found.get("nextPageToken")

        return paged(page)


def _path(kind: str, name: str) -> str:
    return f"/{kind}/{segment(name.removeprefix(f'{kind}/'))}"


def _is_ready(file: Json) -> bool:
    return file.get("state") != "PROCESSING"


def _state(operation: Json) -> BatchState:
    """Counts are strings, and are left out when they are 0."""
    with reading("batch"):
        batch = operation["metadata"]
        state, counts = batch.get("state", "").rpartition("_")[2], batch.get("batchStats") or {}
        file = (batch.get("output") or operation.get("response") or {}).get("responsesFile")
        error = operation.get("error") or {"message": "The batch failed"}
        return BatchState(
            id=identifier(operation["name"]),
            has_ended=state in _ENDS and bool(file or state != "SUCCEEDED"),
            rows=int(counts.get("requestCount", 0)),
            succeeded=int(counts.get("successfulRequestCount", 0)),
            failed=int(counts.get("failedRequestCount", 0)),
            is_completed=state == "SUCCEEDED",
            name=batch.get("displayName"),
            results=(identifier(file),) if file else (),
            errors=((None, _error(error)),) if state == "FAILED" else (),
        )


def _error(error: Json) -> LLMError:
    return from_report({"error": error}, _STATUS_OF_CODE.get(error.get("code", 0)))
