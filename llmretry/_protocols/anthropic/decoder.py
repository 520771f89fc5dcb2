"""A reply in Anthropic Messages."""

from ..._base.reply import Json, Usage, total
from ..replies.builder import ReplyBuilder
from ..replies.calls import PendingCall
from ..replies.decoder import Decoder
from ..replies.endings import ending_of
from ..replies.expected import Expected
from ..values import excerpt, parse_json

# We know a block if its type ends with one of these.
_KNOWN_BLOCKS = ("text", "thinking", "tool_use", "tool_result", "fallback", "compaction")


class _Block:
    def __init__(self, fields: Json) -> None:
        #: The block as it was opened, with its citations added as they come.
        self.fields = fields
        self.pieces: list[str] = []
        #: The pieces of its other fields, such as the signature.
        self.additions: dict[str, list[str]] = {}
        self.call: PendingCall | None = None


class AnthropicDecoder(Decoder):
    def __init__(self, builder: ReplyBuilder, request: Expected) -> None:
        super().__init__(builder, request)
        self._blocks: list[_Block] = []
        self._open: dict[object, _Block] = {}

    def feed(self, frame: Json) -> None:
        kind = frame.get("type")
        if kind == "content_block_delta":
            delta = frame["delta"]
            block = self._open.get(frame.get("index")) or self._implied(frame.get("index"), delta)
            if "text" in delta:
                block.pieces.append(self.builder.text(delta["text"]))
            else:
                self._delta(block, delta)
        elif kind == "content_block_start":
            self._open[frame.get("index")] = self._start(frame["content_block"])
        elif kind == "content_block_stop":
            if stopped := self._open.pop(frame.get("index"), None):
                self._stop(stopped)
        elif kind == "message_start":
            self._message(frame.get("message") or {})
        elif kind == "message_delta":
            self._report_usage(frame.get("usage"))
            self._finish(frame.get("delta") or {})
        elif kind == "message_stop":
            self._end()
        elif kind == "error" or frame.get("error"):
            raise self._failure(frame)
        elif kind == "message" or (kind is None and "content" in frame):
            self._message(frame)
            self._end()
        elif kind != "ping":
            self._unknown(frame)
            return
        self.recognized = True

    def is_midway(self) -> bool:
        return bool(self._open)

    def _end(self) -> None:
        self._stop_all()
        self.flush()
        self.progress.end()
        for block in () if self.progress.has_payload else self._blocks:
            if not (kind := block.fields["type"]).endswith(_KNOWN_BLOCKS):
                self.builder.cannot_hold(f"a block of type {excerpt(kind)}")

    def _message(self, message: Json) -> None:
        self.builder.identify(message.get("id"), message.get("model"))
        self._report_usage(message.get("usage"))
        content = message.get("content") or ()
        for fields in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            self._stop(self._start(fields))
        self._finish(message)

    def _start(self, fields: Json) -> _Block:
        builder, block, kind = self.builder, _Block(fields), fields["type"]
        self._blocks.append(block)
        if kind == "text":
            builder.begin_block()
            block.pieces.append(builder.text(fields.get("text")))
        elif kind == "tool_use":
            block.call = builder.call(fields.get("id"), fields["name"])
        else:
            self.progress.begin_work()
            if kind.endswith(("tool_use", "tool_result")):
                self.progress.provider_tool()
            elif kind == "fallback":  # another model goes on from the text, without the calls
                builder.drop_calls()
                builder.identify(None, (fields.get("to") or {}).get("model"))
            elif kind == "thinking":
                block.pieces.append(builder.reasoning(fields.get("thinking")))
        return block

    def _implied(self, index: object, delta: Json) -> _Block:
        """The block for a delta from a gateway that opened none, or closed it early."""
        if self._blocks and not delta.keys() & {"text", "thinking"}:
            return self._blocks[-1]
        self._open[index] = self._start({"type": "thinking" if "thinking" in delta else "text"})
        return self._open[index]

    def _delta(self, block: _Block, delta: Json) -> None:
        if "partial_json" in delta:
            if block.call:
                self.builder.arguments(block.call, delta["partial_json"])
            else:
                block.pieces.append("" + (delta["partial_json"] or ""))
        elif "thinking" in delta:
            block.pieces.append(self.builder.reasoning(delta["thinking"]))
        elif "citation" in delta:
            block.fields["citations"] = block.fields.get("citations") or []
            block.fields["citations"].append(delta["citation"])
        else:  # a signature, or a field of a kind of block that we only carry
            for name in delta.keys() - {"type"}:
                if isinstance(delta[name], str):
                    block.additions.setdefault(name, []).append(delta[name])

    def _stop(self, block: _Block) -> None:
        if block.call and not block.call.pieces:
            self.builder.arguments(block.call, block.fields.get("input"))
        self.progress.end_call()
        # The provider's tool runs after its block has closed, and until its result opens.
        if not block.fields["type"].endswith("_tool_use"):
            self.progress.end_work()

    def _stop_all(self) -> None:
        while self._open:
            self._stop(self._open.popitem()[1])

    def _finish(self, ending: Json) -> None:
        if raw := ending.get("stop_reason"):
            if ending_of(raw):
                self._stop_all()
            self.builder.finish(raw, details=(ending.get("stop_details") or {}).get("explanation"))

    def usage(self) -> Usage:
        count = self._count
        read, written = count("cache_read_input_tokens"), count("cache_creation_input_tokens")
        return Usage(
            total(count("input_tokens"), read, written),
            count("output_tokens"),
            read,
            count("output_tokens_details.thinking_tokens"),
            written,
            raw=self._safe_usage(),
        )

    def native(self, calls: dict[PendingCall, Json]) -> list[Json] | None:
        if all(block.fields["type"] in ("text", "tool_use") for block in self._blocks):
            return None
        blocks = []
        for block in self._blocks_to_return():
            fields, kind, joined = dict(block.fields), block.fields["type"], "".join(block.pieces)
            for name, pieces in block.additions.items():
                fields[name] = (fields.get(name) or "") + "".join(pieces)
            if block.call:
                if block.call not in calls:
                    continue
                fields |= {"id": block.call.id, "input": calls[block.call]}
            elif kind in ("text", "thinking"):
                fields[kind] = joined
            elif joined.strip():
                fields["input"] = parse_json(joined) or {}
            if kind != "text" or joined.strip():
                blocks.append(fields)
        return blocks

    def _blocks_to_return(self) -> list[_Block]:
        """The blocks for the history.

        A "fallback" block means that Anthropic changed models in mid-answer. Of the blocks before
        it, the server takes back only text and finished tool runs.
        """
        blocks = self._blocks
        last = max((n for n, b in enumerate(blocks) if b.fields["type"] == "fallback"), default=0)
        answered = {block.fields.get("tool_use_id") for block in blocks[:last]} - {None}
        kept = [
            block
            for block in blocks[:last]
            if block.fields["type"] in ("text", "fallback")
            or block.fields.get("tool_use_id", block.fields.get("id")) in answered
        ]
        return kept + blocks[last:]
