"""A reply in OpenAI Responses."""

from collections import deque
from itertools import groupby

from ..._base.errors import LLMError, ProviderError
from ..._base.reply import Json, Usage
from .. import openai
from ..failures.reports import from_report
from ..replies.builder import ReplyBuilder
from ..replies.calls import PendingCall
from ..replies.decoder import Decoder, cannot_return
from ..replies.endings import NORMAL, Ending, ending_of
from ..replies.expected import Expected
from ..replies.repeats import unseen
from ..values import excerpt, json_safe, json_text, parse_json
from .request import call_item

_REASONING_DELTAS = {
    "response.reasoning_summary_text.delta",
    "response.reasoning_text.delta",
    "response.reasoning.delta",
}
_ENDINGS = {f"response.{how}" for how in ("completed", "incomplete", "failed", "cancelled", "done")}
_OTHER_DELTAS = {
    "response.custom_tool_call_input.delta",
    "response.audio.delta",
    "response.audio.transcript.delta",
}
# The calls that are no fault: a `Reply` holds a function's, and the provider runs the others.
_SETTLED_CALLS = {
    *("function_call", "web_search_call", "file_search_call", "x_search_call"),
    *("code_interpreter_call", "image_generation_call", "mcp_call"),
}


class ResponsesDecoder(Decoder):
    """Content comes up to three times: as deltas, in each finished item, and in the ending.

    Gateways leave out any of the three, so the later ones supply only what is still missing.
    """

    def __init__(self, builder: ReplyBuilder, request: Expected) -> None:
        super().__init__(builder, request)
        self._saw_text = self._saw_reasoning = False
        self._items: dict[object, Json] = {}
        self._calls: dict[object, PendingCall] = {}  # by output index, item id and call id
        self._open_items = self._open_work = 0

    def feed(self, frame: Json) -> None:
        kind = frame.get("type")
        if kind == "response.output_text.delta":
            self.recognized = self._saw_text = True
            self.builder.text(frame.get("delta"))
            return
        if kind == "error" or (frame.get("error") and "output" not in frame):
            raise self._failure(frame)
        if not isinstance(kind, str) or not kind.startswith("response."):
            if "output" in frame or frame.get("object") == "response":
                self.recognized = True
                self._end(frame, frame.get("status") or "completed")
                if self._is_plain and not self.progress.ended:
                    _check_is_no_job(frame)
            else:
                self.recognized |= kind == "keepalive"
                self._unknown(frame)
            return
        self.recognized = True
        if kind == "response.function_call_arguments.delta":
            self.builder.arguments(self._call_at(frame), frame.get("delta"))
        elif kind in _REASONING_DELTAS:
            self._saw_reasoning = True
            self.builder.reasoning(frame.get("delta"))
        elif kind == "response.content_part.added":
            self.builder.begin_block()
        elif kind == "response.output_item.added":
            self._item_added(frame["item"], frame.get("output_index"))
        elif kind == "response.output_item.done":
            self._item_done(frame["item"], frame.get("output_index"))
        elif kind == "response.function_call_arguments.done":
            if self.builder.calls:
                self._settle(self._call_at(frame), frame.get("arguments"))
        elif kind == "response.refusal.delta":
            self.builder.refuse(frame.get("delta"))
        elif kind in _ENDINGS:
            response = frame.get("response") or {}
            named = "completed" if kind == "response.done" else kind.removeprefix("response.")
            status = response.get("status")
            self._end(
                response, status if status in ("incomplete", "failed", "cancelled") else named
            )
        elif kind in ("response.created", "response.in_progress"):
            self._describe(frame.get("response") or {})
        elif kind == "response.error":
            raise self._failure(frame)
        elif kind in _OTHER_DELTAS:
            if str(frame.get("delta") or "").strip():
                self.progress.other_output()
        elif kind.partition(".")[2].partition(".")[0].endswith("_call"):  # e.g. web_search_call
            self.progress.provider_tool()

    def is_midway(self) -> bool:
        return self._open_items > 0

    def call_fault(self) -> LLMError | None:
        """Name an item that waits for the caller, such as a patch to apply or a command to run."""
        items = self._items.values()
        answered = {str(i.get("call_id")) for i in items if str(i.get("type")).endswith("_output")}
        # xAI reports the searches that it runs itself as calls of custom tools.
        searches_x = any(
            type(t) is dict and t.get("type") == "x_search" for t in self.request.tools
        )
        for item in items:
            kind = str(item.get("type"))
            # The caller answers a call by its call_id, so one without it is the provider's own.
            is_call = kind.endswith("_call") and item.get("call_id") and kind not in _SETTLED_CALLS
            is_run = (
                item.get("execution") == "server"
                or str(item.get("call_id")) in answered
                or (searches_x and str(item.get("name")).startswith("x_"))
            )
            if kind.endswith("_approval_request") or (is_call and not is_run):
                return cannot_return(f"{kind} item")
        return None

    def answer(self) -> str:
        """The last message that is not commentary. A model may send its answer more than once."""
        messages = [item for item in self._items.values() if item.get("type") == "message"]
        texts = [_text_in([item]) for item in messages if item.get("phase") != "commentary"]
        if len(messages) < 2 or not any(map(str.strip, texts)):
            return super().answer()
        last = next(text for text in reversed(texts) if text.strip())
        try:
            parse_json(last)
        except ValueError:  # it may be the rest of an earlier message
            return "".join(texts)
        return last

    def _describe(self, response: Json) -> None:
        self._report_usage(response.get("usage"))
        self.builder.identify(response.get("id"), response.get("model"))

    def _item_added(self, item: Json, position: object) -> None:
        kind = item.get("type")
        self._open_items += 1
        self.builder.begin_block()
        if kind == "function_call":
            self._call_for(item, position, is_new=True)
        elif kind != "message":
            self._open_work += 1
            self.progress.begin_work()
            if kind != "reasoning":
                self.progress.provider_tool()

    def _item_done(self, item: Json, position: object) -> None:
        kind = item.get("type")
        place = position if position is not None else item.get("id") or len(self._items)
        key = place, kind, item.get("call_id")
        is_repeat = key in self._items
        self._items[key] = item
        self._open_items -= 1
        self.builder.begin_block()
        if kind == "function_call":
            self._settle(self._call_for(item, position, is_new=False), item.get("arguments"))
            self.progress.end_call()
        elif kind == "message":
            if not (self._saw_text or is_repeat):
                self.builder.text(_text_in([item]))
        else:
            if not (self._saw_reasoning or is_repeat):
                self.builder.reasoning(_reasoning_in([item]))
            if kind != "reasoning":
                self.progress.provider_tool()
            self._open_work = max(self._open_work - 1, 0)
            if not self._open_work:
                self.progress.end_work()

    def _call_for(self, item: Json, position: object, *, is_new: bool) -> PendingCall:
        """Find or open an item's call. Gateways repeat ids, repeat positions, or omit either."""
        call_id = item.get("call_id") or item.get("id")
        call = self._calls.get((call_id, position))
        if call is None and not is_new:
            call = self._calls.get(call_id if item.get("call_id") or position is None else position)
        call = call or self.builder.call(call_id, item["name"])
        keys = position, item.get("id"), call_id, call_id and (call_id, position)
        self._calls |= {key: call for key in keys if key is not None}
        return call

    def _call_at(self, frame: Json) -> PendingCall:
        # Copilot changes item ids with every event, and llama.cpp sends no output index.
        call = self._calls.get(frame.get("item_id")) or self._calls.get(frame.get("output_index"))
        return call or self.builder.calls[-1]

    def _settle(self, call: PendingCall, whole: object) -> None:
        if not call.pieces:
            self.builder.arguments(call, whole)
        elif isinstance(whole, str) and whole not in ("", "{}"):
            if (rest := unseen(call.pieces, whole)) is None:
                call.replace(whole)
            else:
                self.builder.arguments(call, rest)

    def _settle_text(self, whole: str) -> None:
        builder = self.builder
        if (rest := unseen(builder.texts, whole)) is not None:
            builder.text(rest)
            return
        # Gateways shorten the final copy, so only a longer one shows that a delta was lost.
        sent, final = ("".join(json_safe(text).split()) for text in ("".join(builder.texts), whole))
        is_doubled = sent != final and whole == "".join(text for text, _ in groupby(builder.texts))
        if len(final) > len(sent) or is_doubled:
            builder.correct_text(whole)

    def _end(self, response: Json, status: str) -> None:
        builder = self.builder
        self._describe(response)
        items = response.get("output") or list(self._items.values())
        for item in items:
            if item.get("type") not in ("message", "reasoning", "function_call"):
                self.progress.provider_tool()
            if item.get("type") == "image_generation_call":
                builder.cannot_hold("an item of type image_generation_call")
        if status in ("failed", "cancelled") or response.get("error"):
            raise from_report({"error": response.get("error") or f"the response was {status}"})
        if len(items) > len(self._items):
            self._items = dict(enumerate(items))
        builder.reasoning(unseen(builder.thoughts, _reasoning_in(items)))
        self._settle_text(_text_in(items))
        if not builder.refusal:
            builder.refuse(_text_in(items, "refusal"))
        calls = [item for item in items if item.get("type") == "function_call"]
        ids = {item.get("call_id") for item in calls}
        # If a gateway repeated or changed the ids, match the calls by their order.
        by_order = len(calls) == len(builder.calls) != len(ids & self._calls.keys())
        for order, item in enumerate(calls):
            call = builder.calls[order] if by_order else self._call_for(item, None, is_new=False)
            self._settle(call, item.get("arguments"))
            call.unfinished |= item.get("status") == "incomplete"
        raw = (response.get("incomplete_details") or {}).get("reason") or status
        ending, cap = ending_of(raw), self.request.max_tokens
        is_at_cap = cap is not None and self._count("output_tokens") == cap
        if status == "incomplete" and (ending is None or ending in NORMAL):
            ending = Ending.FAILURE
        elif ending is Ending.STOP and is_at_cap and "incomplete_details" not in response:
            ending = Ending.LENGTH  # llama.cpp has no such field, and always says "completed"
        if ending:  # it has none while it is queued or in progress
            builder.finish(raw, ending)
            self.progress.end()

    def usage(self) -> Usage:
        count = self._count
        prompt = count("input_tokens")
        return Usage(
            prompt,
            openai.output_tokens(prompt, count("output_tokens"), count("total_tokens")),
            count("input_tokens_details.cached_tokens"),
            count("output_tokens_details.reasoning_tokens"),
            count("input_tokens_details.cache_write_tokens", "cache_creation_input_tokens"),
            raw=self._safe_usage(),
        )

    def native(self, calls: dict[PendingCall, Json]) -> list[Json] | None:
        items = list(self._items.values())
        kinds = [item.get("type") for item in items]
        if {*map(str, kinds)} <= {"message", "function_call"} and not any(
            item.get("phase") for item in items
        ):
            return None
        # The calls go back as we returned them, each in the place of an item that held one.
        waiting = deque(call_item(c.id, c.name, json_text(found)) for c, found in calls.items())
        native = []
        for item in items:
            if item.get("type") != "function_call":
                native.append(item)
            elif waiting:
                native.append(item | waiting.popleft())
        # What came as deltas, and never as a finished item, still belongs in the history.
        if "message" not in kinds and (text := "".join(self.builder.texts)):
            native.append({"type": "message", "role": "assistant", "content": text})
        return [*native, *waiting]


def _check_is_no_job(response: Json) -> None:
    """Raise if the server took the request as a background job. A resend would start another."""
    status = response.get("status")
    if status == "queued" or response.get("background"):
        raise ProviderError(
            f"The response {excerpt(response.get('id'))} is a background job that is {status}, so "
            "it has no answer yet. Fetch it with the provider's SDK, or leave out 'background'.",
            transient=False,
            code=str(status),
        )


def _joined(parts: str | list[Json] | None, key: str = "text") -> str:
    if isinstance(parts, str):
        return parts if key == "text" else ""
    return "".join(part.get(key) or "" for part in parts or ())


def _text_in(items: list[Json], key: str = "text") -> str:
    return "".join(_joined(i.get("content"), key) for i in items if i.get("type") == "message")


def _reasoning_in(items: list[Json]) -> str:
    thoughts: list[str] = []
    for item in items:
        if item.get("type") == "reasoning":  # the same text in both fields counts once
            thoughts += dict.fromkeys(_joined(item.get(key)) for key in ("summary", "content"))
    return "".join(thoughts)
