"""What reading a response depends on in its request."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..._base.reply import Json


class Expected:
    """By itself it stands for a body that others wrote, of which `extra_body` has some fields."""

    messages: Sequence[Json] = ()
    tools: Sequence[Any] = ()
    tool_choice: str | Json | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    reasoning: str | None = None

    def __init__(self, extra_body: Mapping[str, Any], reasoning: str | None = None) -> None:
        self.extra_body, self.reasoning = extra_body, reasoning

    def required_arguments(self, name: str) -> Sequence[str]:
        """The arguments without which a call of this tool has been cut off."""
        return ()
