"""OpenAI's files and batches."""

import re

from ..._base.reply import Json
from .batches import ScriptedBatch
from .vendor import Refusal, VendorApi, jsonl, listing


class OpenAIApi(VendorApi):
    protocol, batch_prefix, file_prefix = "chat", "batch_", "file-"

    def upload(self) -> Json:
        boundary = self.request.headers["content-type"].partition("boundary=")[2].encode()
        for part in self.request.body.split(b"--" + boundary):
            heading, _, content = part.partition(b"\r\n\r\n")
            if name := re.search(rb'name="file"; filename="(.*?)"', heading):
                file_id = self.batches._add_file(self.file_prefix, name[1].decode(), content[:-2])
                return self.describe_file(file_id)
        raise Refusal(400, "The form has no file")

    def create(self) -> Json:
        given = self.request.json
        lines = self._lines_of(given["input_file_id"])
        batch = self._new(((line["custom_id"], line["body"]) for line in lines), given)
        if self.batches._has_room_for(batch):
            return self._start(batch)
        self.batches.append(batch)  # OpenAI accepts it, and fails it later
        created = self.describe(batch)
        batch._failure = {"code": "token_limit_exceeded", "message": "Enqueued token limit reached"}
        batch._is_enqueued = False
        batch.end("failed")
        return created

    def cancel(self, name: str) -> Json:
        return super().cancel(name) | {"status": "cancelling"}

    def list_batches(self) -> Json:
        batches = self._own_batches()
        ids, has_more = self._page(batches, "limit", "after")
        return listing([self.describe(batches[name]) for name in ids], has_more)

    def list_files(self) -> Json:
        ids, has_more = self._page(self._own_files(), "limit", "after")
        return listing([self.describe_file(file_id) for file_id in ids], has_more)

    def describe(self, batch: ScriptedBatch) -> Json:
        good = sum(status == 200 for status, _ in batch._results.values())
        counts = {"total": len(batch.rows), "completed": good, "failed": len(batch._results) - good}
        errors = {"object": "list", "data": [{"line": None, "param": None} | batch._failure]}
        if batch.state not in ("running", "failed") and batch._files is None:
            batch._files = self._write_results(batch)
        return batch._given | {
            "id": batch.id,
            "object": "batch",
            "status": "in_progress" if batch.state == "running" else batch.state,
            "created_at": int(batch._created),
            "request_counts": counts,
            "errors": errors if batch.state == "failed" else None,
            "output_file_id": None,
            "error_file_id": None,
            **(batch._files or {}),
        }

    def _write_results(self, batch: ScriptedBatch) -> dict[str, str]:
        lines: dict[str, list[Json]] = {}
        for row_id in reversed(batch.rows):
            status, body = batch._results.get(row_id, (None, None))
            line: Json = {"id": "batch_req", "custom_id": row_id, "response": None, "error": None}
            if status:
                line["response"] = {"status_code": status, "request_id": "scripted", "body": body}
            else:
                line["error"] = {"code": f"batch_{batch.state}", "message": "The row did not run."}
            kind = "output_file_id" if status == 200 else "error_file_id"
            lines.setdefault(kind, []).append(line)
        return {
            kind: self.batches._add_file(self.file_prefix, f"{batch.id}.jsonl", jsonl(some))
            for kind, some in lines.items()
        }

    def describe_file(self, file_id: str) -> Json:
        size = len(self._file(file_id))
        return {
            "id": file_id,
            "object": "file",
            "purpose": "batch",
            "filename": self.batches._file_names[file_id],
            "bytes": size,
            "created_at": 0,
            "status": "processed",
        }
