"""Gemini's files and batches."""

import json

from ..._base.reply import Json
from .batches import ScriptedBatch
from .vendor import Served, VendorApi, iso_time, jsonl


class GeminiApi(VendorApi):
    protocol, batch_prefix, file_prefix = "gemini", "batches/b", "files/f"

    def upload(self) -> Served:
        command, batches = self.request.headers["x-goog-upload-command"], self.batches
        if command == "start":
            file = self.request.json.get("file", {})
            name = file.get("displayName") or file.get("display_name") or ""
            file_id = batches._add_file(self.file_prefix, name, None)
            url = f"{self.url}/upload/v1beta/files?upload_id={file_id}"
            return Served(b"", {"X-Goog-Upload-URL": url, "X-Goog-Upload-Status": "active"})
        file_id, offset = self.query["upload_id"], int(self.request.headers["x-goog-upload-offset"])
        batches.files[file_id] = batches.files.get(file_id, b"")[:offset] + self.request.body
        if "finalize" not in command:
            return Served(b"", {"X-Goog-Upload-Status": "active"})
        body = json.dumps({"file": self.describe_file(file_id)}).encode()
        return Served(body, {"X-Goog-Upload-Status": "final"})

    def create(self, model: str) -> Json:
        given = self.request.json["batch"]
        config = given["inputConfig"]
        if "fileName" in config:
            lines = self._lines_of(config["fileName"])
            bodies, inline = [(line["key"], line["request"]) for line in lines], None
        else:
            rows = config["requests"]["requests"]
            bodies = [(str(number), row["request"]) for number, row in enumerate(rows)]
            inline = [row.get("metadata") for row in rows]
        given = {"model": model, "displayName": given.get("displayName"), "inline": inline}
        return self._start(self._new(bodies, given))

    def cancel(self, name: str) -> Json:
        super().cancel(name)
        return {}

    def list_batches(self) -> Json:
        batches = self._own_batches()
        ids, has_more = self._page(batches, "pageSize", "pageToken")
        return _listing("operations", [self.describe(batches[i]) for i in ids], has_more)

    def list_files(self) -> Json:
        ids, has_more = self._page(self._own_files(), "pageSize", "pageToken")
        return _listing("files", [self.describe_file(i) for i in ids], has_more)

    def describe(self, batch: ScriptedBatch) -> Json:
        good = sum(status == 200 for status, _ in batch._results.values())
        counts = {
            "requestCount": len(batch.rows),
            "successfulRequestCount": good,
            "failedRequestCount": len(batch._results) - good,
            "pendingRequestCount": len(batch.rows) - len(batch._results),
        }
        metadata = {
            "name": batch.id,
            "model": batch._given["model"],
            "displayName": batch._given["displayName"],
            "createTime": iso_time(batch._created),
            "batchStats": {name: str(count) for name, count in counts.items() if count},
            "state": f"BATCH_STATE_{batch.state.replace('completed', 'succeeded').upper()}",
        }
        operation: Json = {"name": batch.id, "metadata": metadata}
        if batch.state == "failed":
            operation["error"] = {"code": 13, "message": batch._failure["message"]}
        elif batch.state in ("completed", "cancelled"):  # one that has expired has no results
            metadata["output"] = operation["response"] = self._output(batch)
        return operation if batch.state == "running" else operation | {"done": True}

    def _output(self, batch: ScriptedBatch) -> Json:
        results = {
            row_id: {"response": body} if status == 200 else {"error": body.get("error", body)}
            for row_id, (status, body) in batch._results.items()
        }
        if (inline := batch._given["inline"]) is not None:
            rows = [result | {"metadata": inline[int(i)]} for i, result in results.items()]
            return {"inlinedResponses": {"inlinedResponses": rows}}
        if batch._files is None:
            content = jsonl({"key": i, **results[i]} for i in reversed(results))
            batch._files = {"responsesFile": self.batches._add_file(self.file_prefix, "", content)}
        return batch._files

    def describe_file(self, file_id: str) -> Json:
        self._file(file_id)
        name = self.batches._file_names[file_id]
        return {"name": file_id, "displayName": name, "state": "ACTIVE"}


def _listing(kind: str, items: list[Json], has_more: bool) -> Json:
    page: Json = {kind: items} if items else {}
    return page | {"nextPageToken": items[-1]["name"]} if has_more else page
