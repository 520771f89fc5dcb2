"""The direction of imports, and the public names."""

import ast
import re
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import llmretry
import llmretry.testing
import llmretry.web
from llmretry._base.policy import PolicyOptions

PACKAGE = Path(llmretry.__file__).parent
# From the bottom up. A folder imports only from itself and the folders before it.
FOLDERS = [
    "_base",
    "_protocols",
    "_http",
    "_providers",
    "_attempt",
    "_memory",
    "_call",
    "_relay",
    "_map",
    "_jobs",
]
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def layer_of(folder):
    return FOLDERS.index(folder) if folder in FOLDERS else len(FOLDERS)


def imports_of(module):
    """The full name of all that a module imports."""
    package, names = ".".join(["llmretry", *module.parts[:-1]]), set()
    for node in ast.walk(ast.parse((PACKAGE / module).read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{source}.{alias.name}" for alias in node.names}
    return names


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_imports_point_down(module):
    folder, names = module.parts[0], imports_of(module)
    ours = {name for name in names if name.startswith("llmretry.")}
    assert {name for name in ours if layer_of(name.split(".")[1]) > layer_of(folder)} == set()
    assert folder == "_http" or not {name.split(".")[0] for name in names} & {"requests", "urllib3"}
    assert module.name == "sdk.py" or "httpx2" not in names


@pytest.mark.parametrize("module", [m for m in MODULES if m.parts[0] == "_protocols"], ids=str)
def test_protocols_have_no_io_clock_or_environment(module):
    outside = r"(os|sys|io|time|socket|ssl|threading|queue|random|pathlib|mimetypes|logging)\b"
    ours = r"llmretry\._base\.(clock|threads|scope|status_line)"
    assert {name for name in imports_of(module) if re.match(f"{outside}|{ours}", name)} == set()
    assert not re.search(r"\.now\(|\bopen\(", (PACKAGE / module).read_text())


def test_no_name_stands_for_two_classes():
    trees = [ast.parse((PACKAGE / module).read_bytes()) for module in MODULES]
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_top_of_the_package_stays_small():
    assert len(list(PACKAGE.glob("*.py"))) <= 10


def test_the_public_names():
    assert {*llmretry.__all__} == {
        *("Client", "Stream", "CancelToken", "Policy", "attach", "run_batch", "BatchReport"),
        *("Reply", "ToolCall", "Usage", "AttemptRecord", "Event", "LifecycleEvent"),
        *("TextDelta", "ReasoningDelta", "ToolCallStart", "ToolCallDelta", "Done"),
        *("AttemptStarted", "Waiting", "TimedOut", "Retrying", "Restarted", "CallEnded"),
        *("LLMError", "Timeout", "StartTimeout", "IdleTimeout", "RequestTimeout", "TotalTimeout"),
        *("ProviderError", "AuthError", "RateLimited", "QuotaExceeded", "ContextOverflow"),
        *("BadRequest", "EmptyCompletion", "TruncatedStream", "BrokenToolCall", "InvalidOutput"),
        *("ConnectionFailed", "ProtocolError", "ConfigError", "Cancelled"),
    }
    assert llmretry.web.__all__ == ["EventStream"]
    assert {*llmretry.testing.__all__} == {
        *("ScriptedProvider", "ReceivedRequest", "Script", "Reasoning", "Thinking", "Call"),
        *("Finish", "Pause", "Stall", "Hang", "Status", "Error", "End", "Cut", "Reset"),
        *("ScriptedBatches", "ScriptedBatch"),
    }


def test_each_policy_field_is_a_typed_option():
    options = PolicyOptions.__annotations__
    assert options == llmretry.Policy.__annotations__
