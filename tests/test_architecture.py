"""The direction of imports, and the public names."""

import ast
from pathlib import Path

import pytest

import llmretry
import llmretry.testing
import llmretry.web

PACKAGE = Path(llmretry.__file__).parent
# From the bottom up. A module imports only from its own row and the rows before it.
ROWS = [
    "_version _text _errors _reply _events _policy _cancel _providers",
    "_messages _attach _schema _request _keys _framing _chunks _draft _deadlines _failures "
    "_protocols _reader _body _endpoint",
    "_clock _threads _monitor _line _pool _transport _pacer _route _attempt",
    "_schedule _runner",
    "_stream _progress _fanout _config _client _batch web __init__",
    "cli testing __main__",
]
ROW_OF = {name: number for number, row in enumerate(ROWS) for name in row.split()}
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def imports_of(module):
    """What a module imports: our top-level modules, and other packages."""
    ours, others = set(), set()
    for node in ast.walk(ast.parse((PACKAGE / module).read_bytes())):
        if isinstance(node, ast.Import):
            others |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            others.add(node.module.partition(".")[0])
        elif isinstance(node, ast.ImportFrom) and node.level == len(module.parts):
            names = [node.module.partition(".")[0]] if node.module else [a.name for a in node.names]
            ours |= {name if name in ROW_OF else "__init__" for name in names}
    return ours, others


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_imports_point_down(module):
    name = Path(module.parts[0]).stem
    ours, others = imports_of(module)
    assert {other for other in ours if ROW_OF[other] > ROW_OF[name]} == set()
    assert "requests" not in others or name == "_transport"
    assert "urllib3" not in others or name in ("_transport", "_pool")
    if ROW_OF[name] <= 1:
        assert not others & {"socket", "ssl", "threading", "queue", "time"}


def test_the_public_names():
    assert {*llmretry.__all__} == {
        *("Client", "Stream", "CancelToken", "Policy", "attach", "run_batch", "BatchReport"),
        *("Reply", "ToolCall", "Usage", "AttemptRecord", "Event", "LifecycleEvent"),
        *("TextDelta", "ReasoningDelta", "ToolCallStart", "ToolCallDelta", "Done"),
        *("AttemptStarted", "Waiting", "TimedOut", "Retrying", "Restarted"),
        *("LLMError", "Timeout", "StartTimeout", "IdleTimeout", "RequestTimeout", "TotalTimeout"),
        *("ProviderError", "AuthError", "RateLimited", "QuotaExceeded", "ContextOverflow"),
        *("BadRequest", "EmptyCompletion", "TruncatedStream", "BrokenToolCall", "InvalidOutput"),
        *("ConnectionFailed", "ProtocolError", "ConfigError", "Cancelled"),
    }
    assert llmretry.web.__all__ == ["EventStream"]
    assert {*llmretry.testing.__all__} == {
        *("ScriptedProvider", "ReceivedRequest", "Script", "Reasoning", "Thinking", "Call"),
        *("Finish", "Pause", "Stall", "Hang", "Status", "Error", "End", "Cut", "Reset"),
    }


def test_each_policy_field_is_a_typed_option():
    options = llmretry._policy.PolicyOptions.__annotations__
    assert options == llmretry.Policy.__annotations__
