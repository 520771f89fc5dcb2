"""What a request does or needs at the server, besides generating. This reads any protocol."""

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any

#: Fields of a body that refer to something which only one server has.
STORED_FIELDS = (
    *("previous_response_id", "conversation", "prompt", "container"),
    *("cachedContent", "cached_content", "previous_interaction_id"),
)
# Fields with which a request adds to a conversation, starts a job, or reaches other systems.
_ACTING_FIELDS = ("conversation", "background", "mcp_servers")
_SEARCHING_FIELDS = ("web_search_options", "search_parameters", "plugins")
# Kinds of tool, in lower case and without underscores. Any that is not here may have effects.
_CALLERS_TOOL = re.compile(
    "function|custom|namespace|bash|texteditor|computer|memory|localshell|applypatch"
)
_SEARCHING_TOOL = re.compile(".*search|webfetch|urlcontext|.*retrieval|googlemaps|imagegeneration")
# A file that was uploaded to one provider, as a message or a tool names it.
_STORED_FILE = re.compile(
    rb'"(?:file_ids?|vector_store_ids|fileSearchStoreNames|file_search_store_names)": ?["\[]'
    rb'|"(?:fileUri|file_uri)": ?"(?:files/|https://generativelanguage\.)'
)


class Effects(IntEnum):
    NONE = 0
    #: The provider may search or fetch, which is billed. It is never raced.
    READS = 1
    #: The provider may change something. It is also never resent once it may have arrived.
    WRITES = 2


def effects_of(fields: Mapping[str, Any], tools: Iterable[object] = ()) -> Effects:
    """The effects of a body with these `fields`, and with these `tools` besides its own."""
    if any(map(fields.get, _ACTING_FIELDS)):
        return Effects.WRITES
    own = fields.get("tools")
    found = [_of_tool(tool) for tool in (*tools, *(own if isinstance(own, list) else ()))]
    if any(fields.get(name) is not None for name in _SEARCHING_FIELDS):
        found.append(Effects.READS)
    return max(found, default=Effects.NONE)


def names_a_stored_file(body: bytes) -> bool:
    return _STORED_FILE.search(body) is not None


def _of_tool(tool: object) -> Effects:
    if not isinstance(tool, Mapping) or "input_schema" in tool:
        return Effects.NONE
    kinds = [tool["type"]] if "type" in tool else tool  # Gemini names each kind by a key
    found = Effects.NONE
    for kind in (str(kind).lower().replace("_", "") for kind in kinds):
        if not _CALLERS_TOOL.match(kind):
            found = max(found, Effects.READS if _SEARCHING_TOOL.match(kind) else Effects.WRITES)
    return found
