"""Anthropic's Message Batches."""

import re

from ..._base.reply import Json
from .batches import ScriptedBatch
from .vendor import Refusal, Served, VendorApi, iso_time, jsonl, listing

_DAY = 86400


class AnthropicApi(VendorApi):
    protocol, batch_prefix = "anthropic", "msgbatch_"

    def create(self) -> Json:
        rows = self.request.json["requests"]
        if not all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", row["custom_id"]) for row in rows):
            raise Refusal(400, "A custom_id does not match ^[a-zA-Z0-9_-]{1,64}$")
        return self._start(self._new(((row["custom_id"], row["params"]) for row in rows), {}))

    def cancel(self, name: str) -> Json:
        return super().cancel(name) | {"processing_status": "canceling"}

    def list_batches(self) -> Json:
        batches = self._own_batches()
        ids, has_more = self._page(batches, "limit", "after_id")
        return listing([self.describe(batches[name]) for name in ids], has_more)

    def results(self, name: str) -> Served:
        batch = self._batch(name)
        if batch.state == "running":
            raise Refusal(404, f"Message Batch {name} has no available results")
        lines = ({"custom_id": i, "result": self._result(batch, i)} for i in reversed(batch.rows))
        return Served(jsonl(lines), {"Content-Type": "application/x-jsonl"})

    def describe(self, batch: ScriptedBatch) -> Json:
        has_ended = batch.state != "running"
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        for row_id in batch.rows:  # the counts do not move until the end
            counts[self._result(batch, row_id)["type"] if has_ended else "processing"] += 1
        results = f"{self.url}/v1/messages/batches/{batch.id}/results"
        return {
            "id": batch.id,
            "type": "message_batch",
            "processing_status": "ended" if has_ended else "in_progress",
            "request_counts": counts,
            "created_at": iso_time(batch._created),
            "expires_at": iso_time(batch._created + _DAY),
            "results_url": results if has_ended else None,
        }

    def _result(self, batch: ScriptedBatch, row_id: str) -> Json:
        status, body = batch._results.get(row_id, (None, None))
        if status == 200:
            return {"type": "succeeded", "message": body}
        if status or batch.state == "failed":  # here only rows can fail, and not a batch
            error = {"type": "api_error", "message": batch._failure["message"]}
            return {"type": "errored", "error": body or {"type": "error", "error": error}}
        return {"type": "canceled" if batch.state == "cancelled" else "expired"}
