"""A reply in OpenAI Chat Completions."""

from itertools import chain
from typing import Any

from ..._base.errors import LLMError
from ..._base.reply import Json, Usage
from .. import openai
from ..base import present
from ..failures.reports import from_report, is_report
from ..replies.builder import ReplyBuilder
from ..replies.calls import PendingCall
from ..replies.decoder import ENVELOPE, Decoder
from ..replies.endings import NORMAL, ending_of
from ..replies.expected import Expected
from ..replies.repeats import unseen
from ..values import json_text
from .calls import CallDeltas
from .content import MessageTexts, ThinkTags

_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")
# Lists of signed reasoning blocks (OpenRouter's and LiteLLM's), and where a block has its text.
_BLOCK_FIELDS = ("reasoning_details", "thinking_blocks")
_BLOCK_TEXTS = ("text", "summary", "thinking")
_SIGNATURE_FIELDS = ("extra_content", "reasoning_opaque")
_RARE_FIELDS = frozenset(
    {"function_call", "refusal", "executed_tools", "audio", "images", "error", *_SIGNATURE_FIELDS}
)


class ChatDecoder(Decoder):
    def __init__(self, builder: ReplyBuilder, request: Expected) -> None:
        super().__init__(builder, request)
        self._several = request.extra_body.get("n") not in (None, 1)
        self._content = ThinkTags(builder)
        self._messages: MessageTexts | None = None  # set if the answer comes under "message"
        self._calls = CallDeltas(builder)
        self._reasoning_from: str | None = None  # a field's name, or "thinking" for a content part
        self._thoughts: list[str] = []  # the reasoning that did not come in tags
        self._blocks: dict[str, list[tuple[Json, list[str]]]] = {}  # by field, with their pieces
        self._signatures: Json = {}

    def feed(self, frame: Json) -> None:
        choices, usage, outputs = frame.get("choices"), frame.get("usage"), self.progress.outputs
        if self.builder.served_model is None:  # Azure's first chunk has neither id nor model
            self.recognized |= "choices" in frame or "prompt_tokens" in (usage or ())
            self.builder.identify(frame.get("id"), frame.get("model"))
        elif not self.recognized:
            self.recognized = "choices" in frame
        if "x_groq" in frame and (groq := frame["x_groq"]):
            usage = usage or groq.get("usage")
            if groq.get("error"):
                raise self._failure(groq)
        if usage:
            self._report_usage(usage)
        if frame.get("error"):
            raise from_report(frame)
        if not choices:
            if choices is None:
                self._unknown(frame)
            elif not _is_only_usage(frame):  # the last chunk of nearly every stream
                self._check_for_trouble(frame)
        elif choice := self._first_answer(choices) if self._several else choices[0]:
            if choice.get("error"):
                raise self._failure(choice)
            if delta := choice.get("delta"):
                if len(delta) == 1 and type(content := delta.get("content")) is str:
                    self._content.add(content)  # nearly every chunk
                else:
                    self._delta(delta)
            elif not (choice.get("message") or choice.get("finish_reason")):
                self._check_for_trouble(frame)
            if choice.get("message"):
                self._message(choice, delta or {})
            if choice.get("finish_reason"):
                self._finish(choice, frame)
            if self._is_plain and self._messages and frame.get("object") != "chat.completion.chunk":
                self.flush()
                self.progress.end()
        if usage and self._count("completion_tokens"):
            self.progress.usage(with_output=self.progress.outputs > outputs)

    def flush(self) -> None:
        if self._messages:
            self._messages.flush()
        self._content.flush()
        super().flush()

    def call_fault(self) -> LLMError | None:
        return self._calls.fault()

    def _finish(self, choice: Json, frame: Json) -> None:
        raw, upstream = choice["finish_reason"], choice.get("native_finish_reason")
        if not (ending := ending_of(raw)):
            return
        self._report_usage(None if frame.get("usage") else choice.get("usage"))
        if "base_resp" in frame and is_report(frame):
            raise from_report(frame)
        # OpenRouter may say "stop" though the provider behind it reported a limit or a failure.
        if upstream and (meant := ending_of(upstream)) and meant not in NORMAL:
            ending = meant
        self.flush()
        self.builder.identify(None, frame.get("model"))
        self.builder.finish(raw, ending)

    def _message(self, choice: Json, delta: Json) -> None:
        """Read a plain answer, a copy of the deltas so far, or a piece in place of a delta."""
        message = choice["message"]
        content = message.get("content")
        if isinstance(content, dict | int | float):  # Cloudflare parses an answer that is JSON
            content = json_text(content)
        if delta.get("content"):
            self._messages = None  # the text comes in deltas, and a message only copies it
        elif not (self._messages or self.progress.has_payload or any(self._content.head)):
            if delta and not (content or message.get("tool_calls") or self._is_plain):
                return  # the first chunk has only the role, so either field may bring the answer
            self._messages = MessageTexts(self._content)
        if self._messages is None:
            # A copy may run ahead of the deltas, so it adds its rest only where they have stopped.
            if isinstance(content, str) and (
                choice.get("finish_reason") or not delta.get("content")
            ):
                so_far = chain(self._content.head, self.builder.texts)
                self._content.add(unseen(so_far, content) or "")
        else:
            if not self.builder.texts:
                self._delta(message | {"content": None, "tool_calls": None})
            if isinstance(content, list):
                self._parts(content)
            elif content:
                self._messages.add(content)
        self._calls.add_whole(message.get("tool_calls") or [])

    def _delta(self, delta: Json) -> None:
        get = delta.get
        for name in _REASONING_FIELDS:
            if (thought := get(name)) and isinstance(thought, str):
                self._reason(name, thought)
                break
        for name in _BLOCK_FIELDS:
            if name in delta and isinstance(fragments := delta[name], list):
                for fragment in fragments:
                    self._fragment(name, fragment)
        if type(content := get("content")) is str:
            self._content.add(content)
        elif content is not None:
            self._parts(content)
        for call in get("tool_calls") or ():
            self._calls.add(call)
        if not _RARE_FIELDS.isdisjoint(delta):
            self._rare_fields(delta)

    def _rare_fields(self, delta: Json) -> None:
        get = delta.get
        if get("error"):
            raise self._failure(delta)
        if legacy := get("function_call"):
            self._calls.add({"function": legacy})
        self.builder.refuse(get("refusal"))
        for name in _SIGNATURE_FIELDS:
            if signature := get(name):
                self._signatures[name] = signature
        if get("executed_tools"):  # Groq's own tools
            self.progress.provider_tool()
        if get("audio") or get("images"):
            self.builder.cannot_hold("audio or an image")

    def _parts(self, parts: list[Any]) -> None:
        if not isinstance(parts, list):
            raise TypeError("content must be a string or a list")
        for place, part in enumerate(parts):
            if place:
                self.builder.begin_block()
            if isinstance(part, str):
                self._content.add(part)
            elif part.get("type") in ("thinking", "reasoning"):
                pieces = part.get("thinking") or part.get("summary") or part.get("text") or ""
                for piece in [{"text": pieces}] if isinstance(pieces, str) else pieces:
                    self._reason(part["type"], piece.get("text"))
            elif part.get("type") in ("image_url", "audio"):
                self.builder.cannot_hold("audio or an image")
            else:
                self._content.add(part.get("text") or "")
                self.builder.refuse(part.get("refusal"))

    def _reason(self, source: str, piece: str | None) -> None:
        """Gateways send the same reasoning both as text and in blocks. It counts once."""
        if piece and self._reasoning_from is None:
            self._reasoning_from = source
        first = self._reasoning_from
        if source == first or not (source in _BLOCK_FIELDS or first in _BLOCK_FIELDS):
            self._thoughts.append(self.builder.reasoning(piece))

    def _fragment(self, field: str, fragment: Json) -> None:
        """Join a fragment of reasoning to its block. The server takes only whole blocks back."""
        piece = "".join(fragment.get(key) or "" for key in _BLOCK_TEXTS)
        self._reason(field, piece)
        blocks = self._blocks.setdefault(field, [])
        if blocks and "data" not in fragment:
            block, pieces = blocks[-1]
            is_same = all(block.get(key) == fragment.get(key) for key in ("type", "index"))
            is_sealed = block.get("signature") not in (None, "", fragment.get("signature"))
            if is_same and not (is_sealed and (piece or fragment.get("signature"))):
                block.update((key, value) for key, value in fragment.items() if value)
                pieces.append(piece)
                return
        blocks.append((dict(fragment), [piece]))

    def usage(self) -> Usage:
        count = self._count
        prompt = count("prompt_tokens")
        return Usage(
            prompt,
            openai.output_tokens(prompt, count("completion_tokens"), count("total_tokens")),
            count(
                "prompt_tokens_details.cached_tokens",
                "prompt_cache_hit_tokens",  # DeepSeek
                "num_cached_tokens",  # Mistral
                "cached_tokens",  # Together and Moonshot
                "cache_read_input_tokens",  # gateways to Claude
            ),
            count("completion_tokens_details.reasoning_tokens", "reasoning_tokens"),
            count(
                "prompt_tokens_details.cache_write_tokens",
                "prompt_tokens_details.cache_creation_tokens",  # LiteLLM
                "prompt_tokens_details.cache_creation_input_tokens",  # Alibaba
                "cache_creation_input_tokens",
            ),
            raw=self._safe_usage(),
        )

    def native(self, calls: dict[PendingCall, Json]) -> Json | None:
        fields, thoughts, tags = dict(self._signatures), "".join(self._thoughts), self._content
        if self._reasoning_from in _REASONING_FIELDS:
            fields[self._reasoning_from] = thoughts
        for name, blocks in self._blocks.items():
            fields[name] = [
                block | {key: "".join(pieces) for key in _BLOCK_TEXTS if block.get(key)}
                for block, pieces in blocks
            ]
        native = present(
            fields=fields or None,
            calls=self._calls.extras or None,
            thinking=thoughts if self._reasoning_from == "thinking" else None,
            content="".join(tags.head + self.builder.texts) if tags.found else None,
        )
        return native or None


def _is_only_usage(frame: Json) -> bool:
    is_a_chunk = frame.get("object") == "chat.completion.chunk" and type(frame.get("usage")) is dict
    return is_a_chunk and frame.keys() - ENVELOPE == {"choices", "usage"}
