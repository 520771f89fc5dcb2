"""A scripted provider on a loopback port, for testing code against the real client. ::

def test_a_stall_keeps_the_text():
    with ScriptedProvider(["Two ", "tokens", Stall()]) as provider:
        with pytest.raises(llmretry.IdleTimeout) as caught:
            list(provider.client(idle_timeout=0.1).stream("Hi"))
    assert caught.value.partial.text == "Two tokens"
"""

from ._provider import ReceivedRequest, ScriptedProvider
from ._steps import (
    Call,
    Cut,
    End,
    Error,
    Finish,
    Hang,
    Pause,
    Reasoning,
    Reset,
    Script,
    Stall,
    Status,
    Thinking,
)

__all__ = [
    "Call",
    "Cut",
    "End",
    "Error",
    "Finish",
    "Hang",
    "Pause",
    "Reasoning",
    "ReceivedRequest",
    "Reset",
    "Script",
    "ScriptedProvider",
    "Stall",
    "Status",
    "Thinking",
]
