"""What a browser may see of a call. Anything that is not named here stays on the server."""

from .._base import clock
from .._base.events import (
    AttemptStarted,
    Done,
    Event,
    Payload,
    ReasoningDelta,
    ToolCallDelta,
    Waiting,
)
from .._base.reply import Json, Reply

# The fields of an event that a browser may see. A field that is not listed here stays private.
_PUBLIC_FIELDS = {
    *("type", "text", "index", "id", "name", "arguments"),
    *("attempt", "max_retries", "timeout", "phase", "elapsed", "limit", "reason", "delay"),
}
#: The fewest seconds between two `Waiting` events that stand in for withheld output.
_THINKING_TICK = 0.5


class BrowserView:
    def __init__(self, *, reasoning: bool, tool_arguments: bool) -> None:
        self._reasoning = reasoning
        self._tool_arguments = tool_arguments
        optional = {ReasoningDelta: reasoning, ToolCallDelta: tool_arguments}
        self._withheld = tuple(kind for kind, is_sent in optional.items() if not is_sent)
        self._has_shown_output = False
        self._thinking_since: float | None = None
        self._next_tick = 0.0

    def of(self, event: Event) -> Json | None:
        """The fields to send for `event`, if any."""
        if isinstance(event, self._withheld) or self._is_pause_in_thought(event):
            return self._thinking()
        self._thinking_since = None
        self._has_shown_output |= isinstance(event, Payload)
        if isinstance(event, Done):
            return {"type": event.type, "reply": self._of_reply(event.reply)}
        fields = event.to_dict()
        if isinstance(event, AttemptStarted):
            del fields["name"]  # a tool's name is public, but a client's is not
        return {name: value for name, value in fields.items() if name in _PUBLIC_FIELDS}

    def _is_pause_in_thought(self, event: Event) -> bool:
        if not isinstance(event, Waiting):
            return False
        # An idle wait before any output that is shown can only follow hidden or withheld work.
        follows_thought = self._thinking_since is not None or not self._has_shown_output
        return event.phase == "thinking" or (event.phase == "idle" and follows_thought)

    def _thinking(self) -> Json | None:
        """Stand in for work that is not shown, so that the page and the server see life."""
        now = clock.now()
        if self._thinking_since is None:
            self._thinking_since = now
        elif now < self._next_tick:
            return None
        self._next_tick = now + _THINKING_TICK
        elapsed = now - self._thinking_since
        return {"type": "waiting", "phase": "thinking", "elapsed": elapsed, "limit": None}

    def _of_reply(self, reply: Reply) -> Json:
        calls = [
            {"id": call.id, "name": call.name}
            | ({"arguments": call.arguments} if self._tool_arguments else {})
            for call in reply.tool_calls
        ]
        return {
            "text": reply.text,
            "tool_calls": calls,
            "finish_reason": reply.finish_reason,
            "output_limited": reply.output_limited,
        } | ({"reasoning": reply.reasoning} if self._reasoning else {})
