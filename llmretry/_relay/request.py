"""An SDK's request, and what its path, headers and body tell."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from .._base.reply import Json
from .._call.effects import effects_of
from .._call.model import account_headers
from .._http.request import HttpRequest, whole
from .._protocols.base import ProtocolName
from .._protocols.framing.joiner import object_in
from .._protocols.replies.expected import Expected

_GOOGLE = r"(/v\d\w*)?(/projects/[^/]+/locations/[^/]+)?(/publishers/[^/]+)?"
_GEMINI = rf"{_GOOGLE}/(models|tunedModels|endpoints)/(?P<model>[^:]+)"
#: What follows the base URL in each path that we relay, its protocol, and whether it generates.
_PATHS: dict[str, tuple[ProtocolName, bool]] = {
    r"/chat/completions": ("chat", True),
    r"/responses": ("responses", True),
    r"/embeddings": ("chat", False),
    r"/v1/messages": ("anthropic", True),
    r"(?P<bedrock>/model)/(?P<model>.+)/invoke(?P<stream>-with-response-stream)?": (
        "anthropic",
        True,
    ),
    rf"{_GOOGLE}(?<=/anthropic)/models/(?!count-tokens)(?P<model>[^/]+)"
    r":(r|(?P<stream>streamR))awPredict": ("anthropic", True),
    rf"{_GEMINI}:(g|(?P<stream>streamG))enerateContent": ("gemini", True),
    rf"{_GEMINI}:(embedContent|batchEmbedContents)": ("gemini", False),
    rf"{_GOOGLE}/models/(?P<model>[^/]*embedding[^/]*):predict": ("gemini", False),
}
_DEPLOYMENT = re.compile(r"/deployments/(?P<model>[^/]+)")
# The parts of a query that choose only the form of the answer.
_MODES = ("alt=sse", "beta=true")
_VERTEX_TIER = "x-vertex-ai-llm-shared-request-type"
# The fields that change how a response is read.
_TELLING_FIELDS = ("n", "stop", "stop_sequences", "generationConfig")

#: The headers that say who is asking, as names and values.
Account = tuple[tuple[str, str], ...]


class Target(NamedTuple):
    """What the URL of a generation or an embedding tells."""

    protocol: ProtocolName
    generates: bool
    #: The ``base_url`` that a `Client` would need to reach the same address.
    base_url: str
    #: The model's name, if the URL has it, and its position in the URL.
    model: str | None
    model_span: tuple[int, int] | None
    streams: bool
    is_bedrock: bool


@lru_cache(maxsize=256)
def _target_of(url: str) -> Target | None:
    address, _, query = url.partition("?")
    query = "&".join(part for part in query.split("&") if part not in _MODES)
    for end, (protocol, generates) in _PATHS.items():
        if found := re.search(f"(?:{end})/?$", address):
            groups, base = found.groupdict(), address[: found.start()]
            named = found if "model" in groups else _DEPLOYMENT.search(base)
            return Target(
                protocol,
                generates,
                f"{re.sub(r'//[^/]*@', '//', base, count=1)}?{query}",
                named and unquote(named["model"]),
                named and named.span("model"),
                bool(groups.get("stream")),
                "bedrock" in groups,
            )
    return None


class SdkRequest:
    """A generation or an embedding, as an SDK wrote it."""

    def __init__(self, written: HttpRequest, target: Target, document: Json) -> None:
        self.written, self.target, self.document = written, target, document
        self.protocol = target.protocol
        self.account = account_of(written.headers)
        self.model = (target.model or str(document.get("model") or "")).strip() or "unnamed"
        self.streaming = target.streams or bool(document.get("stream"))
        #: Whether the response holds an answer. A background job's holds only its id.
        self.has_answer = target.generates and (self.streaming or not document.get("background"))
        tiers = document.get("service_tier"), document.get("serviceTier")
        self.is_flex = "flex" in (*tiers, written.headers.get(_VERTEX_TIER))
        self.effects = effects_of(document)
        fields = {name: document[name] for name in _TELLING_FIELDS if document.get(name)}
        self.expected = Expected(fields, document.get("reasoning_effort"))

    @property
    def is_signed(self) -> bool:
        """Whether AWS's signature covers its URL, its headers and its body."""
        return self.written.headers.get("authorization", "").startswith("AWS4")

    @property
    def choices(self) -> int:
        """How many answers it asks for."""
        config = self.document.get("generationConfig")
        count = config.get("candidateCount") if isinstance(config, dict) else self.document.get("n")
        return count if isinstance(count, int) else 1

    @property
    def ends_with_a_tools_result(self) -> bool:
        match self.document.get("messages"):
            case [*_, {"role": "tool"}]:
                return True
            case [*_, {"content": [*blocks]}]:
                return any(type(b) is dict and b.get("type") == "tool_result" for b in blocks)
        return False


def is_relayed(method: str, url: str) -> bool:
    """Whether it may be a generation or an embedding, so that its body is worth reading."""
    return method == "POST" and _target_of(url) is not None


def sdk_request(written: HttpRequest) -> SdkRequest | None:
    """None for a request that we do not relay."""
    target, document = _target_of(written.url), object_in(whole(written.body))
    if target is None or document is None:
        return None
    if target.is_bedrock and not document.keys() >= {"anthropic_version", "messages"}:
        return None  # each of Bedrock's other models has a format of its own
    return SdkRequest(written, target, document)


def account_of(headers: Mapping[str, str]) -> Account:
    """Who is asking, without what changes with each request: cookies, and a signature's digest."""
    named = account_headers(headers)
    return tuple((name, value.partition(", Sign")[0]) for name, value in named if name != "cookie")
