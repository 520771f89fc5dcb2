"""A reply in Gemini generateContent."""

import re
from collections.abc import Iterable
from typing import Any

from ..._base.errors import LLMError
from ..._base.reply import Json, Usage, total
from ..base import present
from ..failures.reports import from_report
from ..replies.builder import ReplyBuilder
from ..replies.calls import PendingCall
from ..replies.decoder import Decoder, nameless_call
from ..replies.endings import Ending, ending_of
from ..replies.expected import Expected
from ..replies.legs import Checkpoint

_TEXT_KEYS = {"text", "thought"}
_PROVIDER_TOOLS = {"executableCode", "codeExecutionResult", "toolCall", "toolResponse"}
_PATH_STEP = r"""\.([^.\[]+)|\[(\d+)\]|\[['"](.{0,200}?)['"]\]"""


class GeminiDecoder(Decoder):
    def __init__(self, builder: ReplyBuilder, request: Expected) -> None:
        super().__init__(builder, request)
        config = request.extra_body.get("generationConfig") or {}
        self._several = config.get("candidateCount") not in (None, 1)
        self._received: list[Json] = []  # every part, in this leg and the earlier ones
        self._parts: list[Json] = []  # for the history. A call in fragments is one part here.
        #: The latest continuation token, how many parts came before it, and the `_output` by then.
        self._token: tuple[object, int, tuple[int, int, int]] | None = None
        self._call_parts: dict[int, PendingCall] = {}  # by their place among the parts
        self._has_nameless_call = False
        #: A call whose arguments are coming in fragments: the call, its part, and the fragments.
        self._open: tuple[PendingCall, Json, dict[str, list[Any]]] | None = None

    def feed(self, frame: Json) -> None:
        usage, builder = frame.get("usageMetadata"), self.builder
        if type(usage) is dict and (
            "totalTokenCount" in usage or not self._count("totalTokenCount")
        ):
            self.raw_usage = usage
        if frame.get("error"):
            raise from_report(frame)
        if not self.recognized and frame.keys() & {"candidates", "usageMetadata", "promptFeedback"}:
            self.recognized = True
            builder.identify(frame.get("responseId"), frame.get("modelVersion"))
        if candidates := frame.get("candidates"):
            if answer := self._first_answer(candidates) if self._several else candidates[0]:
                self._read_parts((answer.get("content") or {}).get("parts") or ())
                if token := answer.get("continuationToken"):
                    self._token = token, len(self._received), self._output()
                if answer.get("finishReason"):
                    builder.identify(None, frame.get("modelVersion"))
                    self._finish(answer)
        elif reason := (feedback := frame.get("promptFeedback") or {}).get("blockReason"):
            details = feedback.get("blockReasonMessage") or f"prompt blocked: {reason}"
            builder.finish(reason, Ending.FILTER, details)
            self.progress.end()
        elif not frame.keys() & {"candidates", "promptFeedback"}:
            self._unknown(frame)

    def is_midway(self) -> bool:
        return self.builder.ending is None  # Gemini has no [DONE] of its own

    def call_fault(self) -> LLMError | None:
        return nameless_call() if self._has_nameless_call else None

    def checkpoint(self, *, may_drop_output: bool) -> Checkpoint | None:
        if self._token is None or self._several:
            return None
        token, length, output = self._token
        # A tool that the provider ran after the token would run again.
        if output != self._output() and (self.progress.provider_tool_began or not may_drop_output):
            return None
        return Checkpoint({"continuationToken": token}, self._received[:length], output[0] > 0)

    def replay(self, checkpoint: Checkpoint) -> None:
        self._read_parts(checkpoint.parts)
        self.builder.begin_block()

    def _output(self) -> tuple[int, int, int]:
        return self.progress.outputs, self.progress.blanks, self.progress.works

    def _read_parts(self, parts: Iterable[Json]) -> None:
        for place, part in enumerate(parts):
            if place or "text" not in part:
                self.builder.begin_block()
            self._part(part)
            self._received.append(part)

    def _part(self, part: Json) -> None:
        builder, progress = self.builder, self.progress
        if text := part.get("text"):
            part["text"] = builder.reasoning(text) if part.get("thought") else builder.text(text)
            if progress.working:
                progress.end_work()
        elif part.get("functionCall") is not None:
            progress.end_work()
            if not self._call(part):
                return
        elif part.keys() & _PROVIDER_TOOLS:
            progress.reopen()
            progress.begin_work()
            progress.provider_tool()
        elif "inlineData" in part or "fileData" in part:
            builder.cannot_hold("audio or an image")
        elif part.get("thought"):
            progress.begin_work()
        self._parts.append(part)

    def _call(self, part: Json) -> bool:
        """Read a call or a fragment of one. Returns whether `part` opened a call."""
        given = part["functionCall"]
        opens = bool(given.get("name"))
        if opens:
            self._open = self.builder.call(given.get("id"), given["name"]), part, {}
            self._call_parts[len(self._parts)] = self._open[0]
        elif self._open is None:
            self._has_nameless_call |= bool(given)
            return False
        call, first_part, fragments = self._open
        if "thoughtSignature" in part:
            first_part["thoughtSignature"] = part["thoughtSignature"]
        for fragment in given.get("partialArgs") or ():
            values = (fragment.get(kind) for kind in ("stringValue", "numberValue", "boolValue"))
            value = next((value for value in values if value is not None), None)
            if value is not None or "nullValue" in fragment:
                fragments.setdefault(fragment["jsonPath"], []).append(value)
                if str(value).strip():
                    self.progress.payload(call.name)
        call.unfinished = bool(given.get("willContinue"))
        if not call.unfinished:
            self.builder.arguments(call, _assembled(fragments) if fragments else given.get("args"))
            self.progress.end_call()
            self._open = None
        return opens

    def _finish(self, candidate: Json) -> None:
        raw, progress = candidate["finishReason"], self.progress
        if not (ending := ending_of(raw)):
            return
        tool_is_running = progress.working and bool(self._parts[-1].keys() & _PROVIDER_TOOLS)
        self.builder.finish(raw, ending, candidate.get("finishMessage"))
        if tool_is_running and ending is Ending.STOP:  # more may follow the tool's result
            progress.begin_work()
        elif self._is_plain:
            progress.end()

    def usage(self) -> Usage:
        count = self._count
        thoughts = count("thoughtsTokenCount")
        output = total(count("candidatesTokenCount"), thoughts)
        return Usage(
            total(count("promptTokenCount"), count("toolUsePromptTokenCount")),
            0 if output is None and count("totalTokenCount") else output,  # a zero is left out
            count("cachedContentTokenCount"),
            thoughts,
            raw=self._safe_usage(),
        )

    def native(self, calls: dict[PendingCall, Json]) -> list[Json] | None:
        if all(map(_TEXT_KEYS.issuperset, self._parts)):
            return None
        # Join each run of plain text. A part with a signature must stay as it came.
        runs: list[tuple[Json, list[str]]] = []
        for place, part in enumerate(self._parts):
            if call := self._call_parts.get(place):
                if call in calls:
                    sent = present(id=call.given_id or None, name=call.name, args=calls[call])
                    runs.append((part | {"functionCall": sent}, []))
            elif not _TEXT_KEYS.issuperset(part):
                runs.append((part, []))
            elif not part.get("text"):
                continue
            elif runs and runs[-1][1] and runs[-1][0].get("thought") == part.get("thought"):
                runs[-1][1].append(part["text"])
            else:
                runs.append((part, [part["text"]]))
        return [part | {"text": "".join(texts)} if texts else part for part, texts in runs]


def _assembled(fragments: dict[str, list[Any]]) -> Json:
    """Build the arguments that Vertex sent as values at JSON paths such as ``$.items[0].id``."""
    root: Json = {}
    for where, values in fragments.items():
        steps = [int(n) if n else a or b for a, n, b in re.findall(_PATH_STEP, where)]
        value = "".join(values) if isinstance(values[0], str) else values[-1]
        fillers: list[Any] = [[] if isinstance(step, int) else {} for step in steps[1:]]
        node: Any = root
        for step, filler in zip(steps, [*fillers, value], strict=True):
            if isinstance(node, dict):
                node.setdefault(step, filler)
            elif step == len(node):
                node.append(filler)
            node = node[step]
    return root
