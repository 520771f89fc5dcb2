"""What kind of request an SDK has made, as far as the runner needs to know."""

import re
from functools import lru_cache
from typing import NamedTuple

from .._base.reply import Json
from .._call.effects import effects_of
from .._http.request import HttpRequest
from .._protocols.base import ProtocolName
from .._protocols.requests.request import Request

#: The end of each path that we relay: its protocol, and whether it generates an answer.
_PATHS: dict[str, tuple[ProtocolName, bool]] = {
    r"/chat/completions": ("chat", True),
    r"/responses": ("responses", True),
    r"/v1/messages": ("anthropic", True),
    r"/publishers/anthropic/models/(?!count-tokens)[^/]+:(r|streamR)awPredict": ("anthropic", True),
    r":(g|streamG)enerateContent": ("gemini", True),
    r"/embeddings": ("chat", False),
    r":(embedContent|batchEmbedContents)|embedding[^/]*:predict": ("gemini", False),
}
_MODEL_IN_PATH = re.compile(r"/(?:models|tunedModels|deployments)/([^/:]+)")
_VERTEX_TIER = "x-vertex-ai-llm-shared-request-type"
# What the decoders read from a request's extra body.
_TELLING_FIELDS = ("n", "stop", "stop_sequences", "generationConfig")


class RelayedPath(NamedTuple):
    """What the path of a generation or an embedding tells."""

    protocol: ProtocolName
    generates: bool
    streams: bool
    model: str | None


@lru_cache(maxsize=64)
def route_of(method: str, path: str) -> RelayedPath | None:
    """None for a request that we do not relay."""
    for end, (protocol, generates) in _PATHS.items():
        if method == "POST" and re.search(f"({end})/?$", path):
            model = _MODEL_IN_PATH.search(path)
            return RelayedPath(protocol, generates, ":stream" in path, model and model[1])
    return None


class RelayedRequest(Request):
    """A request that is sent exactly as the SDK wrote it."""

    def __init__(self, outgoing: HttpRequest, document: Json, route: RelayedPath) -> None:
        super().__init__("", {})
        self.outgoing = outgoing
        self.protocol_name = route.protocol
        self.model = (route.model or str(document.get("model") or "")).strip() or "unnamed"
        self.streaming = route.streams or bool(document.get("stream"))
        #: Whether the response holds an answer. A background job's holds only its id.
        self.generates = route.generates and (self.streaming or not document.get("background"))
        tiers = document.get("service_tier"), document.get("serviceTier")
        self.flex = "flex" in (*tiers, outgoing.headers.get(_VERTEX_TIER))
        self.reasoning = document.get("reasoning_effort")
        config = document.get("generationConfig")
        count = config.get("candidateCount") if isinstance(config, dict) else document.get("n")
        #: How many answers it asks for.
        self.choices = count if isinstance(count, int) else 1
        self.extra_body = {name: document[name] for name in _TELLING_FIELDS if document.get(name)}
        self.effects = effects_of(document)
