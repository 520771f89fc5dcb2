"""OpenAI's Batch API, which Azure and Groq have too."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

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
    reading,
    segment,
)

_ENDS = ("completed", "failed", "expired", "cancelled")
_SERVER_FAULT = "server|internal|timeout|unavailable"
_DID_NOT_RUN = ("batch_expired", "batch_cancelled")


class OpenAIBatches(BatchApi):
    # On Azure, files and batches belong to the resource and not to a deployment.
    _live_path = r"(?:/deployments/[^/]+)?(/chat/completions|/responses)"

    def around(self, row_id: str) -> tuple[bytes, bytes]:
        start = f'{{"custom_id":"{row_id}","method":"POST","url":"/v1{self._live[1]}","body":'
        return start.encode(), b"}"

    def upload(self, name: str, rows: FileBody) -> Uploaded:
        # No row can hold the boundary, since JSON has no bare CR.
        part = f"--{name}\r\nContent-Disposition: form-data; name="
        before = (
            f'{part}"purpose"\r\n\r\nbatch\r\n{part}"file"; filename="{name}.jsonl"\r\n'
            "Content-Type: application/octet-stream\r\n\r\n"
        )
        form = replace(rows, before=before.encode(), after=f"\n\r\n--{name}--\r\n".encode())
        headers = {"content-type": f"multipart/form-data; boundary={name}"}
        file, _, attempts = self._send(Exchange("POST", f"{self._root}/files", form, headers))
        with reading("file"):
            return Uploaded(identifier(file["id"]), _is_ready(file), attempts > 1)

    def is_ready(self, file_id: str) -> bool:
        return _is_ready(self._get(f"/files/{segment(file_id)}"))

    def uploads_named(self, name: str) -> list[str]:
        files = self._pages("/files", "after", purpose="batch")
        with reading("list"):
            return [file["id"] for file in files if file.get("filename") == f"{name}.jsonl"]

    def create(self, name: str, file_id: str | None, rows: FileBody) -> BatchState:
        body = {
            "input_file_id": file_id,
            "endpoint": self.terms.endpoint or f"/v1{self._live[1]}",
            "completion_window": "24h",
            "metadata": {"llmretry": name},
        }
        return _state(self._send(Exchange("POST", f"{self._root}/batches", body, buys=True)).json)

    def listed(self) -> Iterator[BatchState]:
        return map(_state, self._pages("/batches", "after", limit=100))

    def poll(self, batch_id: str) -> BatchState:
        return _state(self._get(f"/batches/{segment(batch_id)}"))

    def cancel(self, batch_id: str) -> None:
        self._send(Exchange("POST", f"{self._root}/batches/{segment(batch_id)}/cancel"))

    def download(self, results: str, into: IO[bytes]) -> None:
        self._send(Exchange("GET", f"{self._root}/files/{segment(results)}/content", into=into))

    def row(self, line: Json) -> RowResult:
        row_id, error = identifier(line["custom_id"]), line.get("error")
        response = line.get("response") or {}
        status, body = int(response.get("status_code") or 0), response.get("body")
        request_id = str(response.get("request_id") or "") or None
        if 200 <= status < 300 and not error:
            return RowResult(row_id, dict(response["body"]), request_id)
        if isinstance(error, dict) and error.get("code") in _DID_NOT_RUN:
            return RowResult(row_id, None)
        report = body or {"error": line["error"]}
        return RowResult(row_id, from_report(report, status if status >= 400 else None), request_id)

    def delete(self, stored: str) -> None:
        self._send(Exchange("DELETE", f"{self._root}/files/{segment(stored)}"))


def _is_ready(file: Json) -> bool:
    """Azure imports a file before it can be used."""
    return str(file.get("status")).lower() not in ("pending", "running")


def _state(batch: Json) -> BatchState:
    """Azure's samples have a capital in the status, null counts, and "" for no file."""
    with reading("batch"):
        status, counts = batch["status"].lower(), batch.get("request_counts") or {}
        succeeded, output = int(counts.get("completed") or 0), batch.get("output_file_id")
        results = tuple(identifier(file) for file in (output, batch.get("error_file_id")) if file)
        # The status can say that it is over before the files are named.
        is_early = (succeeded and not output) or (status == "completed" and not results)
        return BatchState(
            id=identifier(batch["id"]),
            has_ended=status == "failed" or (status in _ENDS and not is_early),
            rows=int(counts.get("total") or 0),
            succeeded=succeeded,
            failed=int(counts.get("failed") or 0),
            is_completed=status == "completed",
            name=(batch.get("metadata") or {}).get("llmretry"),
            input_file=batch.get("input_file_id"),
            results=results,
            errors=tuple(_errors(batch)) if status == "failed" else (),
        )


def _errors(batch: Json) -> Iterator[tuple[int | None, LLMError]]:
    for error in (batch.get("errors") or {}).get("data") or [{"message": "The batch failed"}]:
        line = error.get("line")
        # A batch fails when its file is checked, so a code that we do not know means a bad request.
        is_bad_request = not re.search(_SERVER_FAULT, str(error.get("code") or "server"))
        report = from_report({"error": error}, 400 if is_bad_request else None)
        yield int(line) - 1 if line else None, report
