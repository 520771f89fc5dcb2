"""How far a reply has come, and the one definition of a whole reply.

Everything that a server sends is one of these:

* **Output** restarts the idle deadline. It is **payload** if the caller can be given it: text,
  reasoning, a tool call's start and its arguments. Whitespace alone is not output.
* **Hidden work** is a reasoning block or a provider-run tool that the provider says is open.
* **A sign of the end** moves the `Stage`.
* **Unread** data is what we cannot make sense of. It may have been a report of a failure, so after
  it only a finish reason proves the reply whole.
* A **heartbeat** is known to mean nothing, and changes nothing here.

Only the methods of `ReplyProgress` change its state.
"""

from enum import Enum


class Stage(Enum):
    OPEN = "nothing says that the reply is over"
    HINTED = "usage came with the last output, or a finish reason came and output went on"
    COUNTED = "usage came for the first time, after the last output"
    FINISHED = "a finish reason came, and no output since"
    ENDED = "the final end mark came, and nothing more is read"


class Stop(Enum):
    """Why nothing more will be read."""

    SILENCE = "a deadline passed with the body still open"
    CUT = "the body ended inside a frame"
    BREAK = "the connection broke between frames"
    CLOSE = "the body ended cleanly"


#: The stops after which a reply at each stage is whole.
_WHOLE_AFTER: dict[Stage, set[Stop]] = {
    Stage.OPEN: set(),
    Stage.HINTED: {Stop.CLOSE},
    Stage.COUNTED: {Stop.CLOSE, Stop.BREAK},
    Stage.FINISHED: set(Stop),
    Stage.ENDED: set(Stop),
}
_OPEN = Stage.OPEN  # a global is quicker to read than an enum's member, and each token reads it


class ReplyProgress:
    def __init__(self) -> None:
        self.stage = Stage.OPEN
        #: Whether the stage is `Stage.ENDED`.
        self.ended = False
        #: How many pieces of output have come, and how many of whitespace alone.
        self.outputs = self.blanks = 0
        self.has_payload = False
        #: The name of the tool call whose arguments are arriving.
        self.open_call: str | None = None
        #: Whether hidden work is open, and how many times it has been opened.
        self.working = False
        self.works = 0
        self.provider_tool_began = False
        #: Whether the provider sends anything at all during hidden work.
        self.has_heartbeats = True
        #: The start of the first data that could not be read.
        self.unread: str | None = None
        self._has_finish_reason = self._has_usage = False
        self._stop = Stop.SILENCE

    def expect_no_heartbeats(self) -> None:
        self.has_heartbeats = False

    def payload(self, call: str | None = None) -> None:
        """Note a payload. `call` names the tool call that it is part of."""
        self.outputs += 1
        self.has_payload = True
        self.open_call = call
        if self.stage is not _OPEN:
            self._go_on()

    def other_output(self) -> None:
        """Note output that is not delivered, such as a refusal, audio or a second choice."""
        self.outputs += 1
        self._go_on()

    def blank(self) -> None:
        """Note a piece that is only whitespace."""
        self.blanks += 1

    def end_call(self) -> None:
        self.open_call = None

    def begin_work(self) -> None:
        self.working = True
        self.works += 1
        self._go_on()

    def end_work(self) -> None:
        self.working = False

    def provider_tool(self) -> None:
        """Note that the provider has begun to run a tool, which a resend would run again."""
        self.provider_tool_began = True

    def cannot_read(self, what: str) -> None:
        self.unread = self.unread or what

    def usage(self, *, with_output: bool) -> None:
        """Note a count of output tokens, on a protocol that sends one at the end.

        Some servers send a running count, so only the first can be a sign of the end.
        """
        if not self._has_usage and self.outputs and self.stage is Stage.OPEN:
            self.stage = Stage.HINTED if with_output else Stage.COUNTED
        self._has_usage = True

    def finish(self) -> None:
        """Note a finish reason. If output followed an earlier one, this one is only a hint."""
        if not (self._has_finish_reason or self.ended):
            self.stage = Stage.FINISHED
        self._has_finish_reason = True
        self.working, self.open_call = False, None

    def reopen(self) -> None:
        """Withdraw any finish reason so far: the provider ran a tool after it, and goes on."""
        if not self.ended:
            self.stage, self._has_finish_reason = Stage.OPEN, False

    def begin_leg(self) -> None:
        """Start counting again: the output so far came in earlier responses, and not this one."""
        self.outputs = self.blanks = self.works = 0
        self.working = self.provider_tool_began = False

    def end(self) -> None:
        """Note the final end mark."""
        self.stage, self.ended = Stage.ENDED, True

    def stop(self, how: Stop) -> None:
        """Note that the body is over. Of two reports, the first counts."""
        if self._stop is Stop.SILENCE:
            self._stop = how

    def is_whole(self, *, broken: bool = False) -> bool:
        """Whether the reply is whole if nothing more comes. `broken`: the connection broke."""
        if self.unread is not None and not self._has_finish_reason:
            return False
        stop = Stop.BREAK if broken and self._stop is not Stop.CUT else self._stop
        return stop in _WHOLE_AFTER[self.stage]

    def _go_on(self) -> None:
        """More has come, so an earlier sign of the end was wrong."""
        if not self.ended:
            self.stage = Stage.HINTED if self._has_finish_reason else Stage.OPEN
