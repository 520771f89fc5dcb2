"""The text of a provider file, read as YAML or JSON."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from ..._base.errors import ConfigError
from ..._base.text import one_line

#: The keys under which other providers may be written.
LISTS_OF_MODELS = ("replicas", "fallbacks")


class _Loader(yaml.SafeLoader):
    """The safe loader, but it refuses a key given twice, and keeps what is sent as written."""

    def construct_document(self, node: yaml.Node) -> Any:
        _retag_provider(node, seen=set())
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _once([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


def _retag_provider(node: yaml.Node, seen: set[yaml.Node]) -> None:
    """Retag what a provider sends, and what its fallbacks and replicas send."""
    if node in seen or not isinstance(node, yaml.MappingNode):
        return
    seen.add(node)
    for key, value in node.value:
        if key.value in ("headers", "extra_body"):
            _retag(value, as_text=key.value == "headers", seen=set())
        elif key.value in LISTS_OF_MODELS:
            for entry in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                _retag_provider(entry, seen)


def _retag(node: yaml.Node, *, as_text: bool, seen: set[yaml.Node]) -> None:
    """Undo YAML's guesses. To a server, 2023-06-01 is text and 1e-3 is a number."""
    if node in seen:  # an alias
        return
    seen.add(node)
    prefix, _, kind = node.tag.rpartition(":")
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            _retag(key, as_text=True, seen=seen)
            _retag(value, as_text=as_text, seen=seen)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _retag(item, as_text=as_text, seen=seen)
    elif kind == "timestamp" or (kind in ("int", "float", "bool") and as_text):
        node.tag = f"{prefix}:str"
    elif isinstance(node, yaml.ScalarNode) and not (as_text or node.style):
        if re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d+", node.value):
            node.tag = f"{prefix}:float"
        elif kind == "bool" and node.value.lower() not in ("true", "false"):
            node.tag = f"{prefix}:str"  # such as "off"


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ConfigError(f"{one_line(key)} is given twice. Remove one.")
        found[key] = value
    return found


def read_document(path: Path) -> dict[str, Any]:
    # The parsers' own messages quote the line, which may hold a key.
    try:
        data = path.read_bytes()
        if path.suffix.lower() == ".json":
            document = json.loads(data, object_pairs_hook=_once)
        else:
            document = yaml.load(data, _Loader)
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"line {error.lineno} is not valid JSON: {error.msg}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"line {line} is not valid YAML: {error.problem}.") from None
    except (yaml.reader.ReaderError, UnicodeError):
        raise ConfigError("is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"has a value that cannot be read: {error}.") from None
    if not isinstance(document, dict):
        raise ConfigError("must hold keys and values, such as 'base_url: https://...'.")
    return {str(key): value for key, value in document.items()}
