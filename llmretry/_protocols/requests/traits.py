"""What a request builder needs to know of one model at one provider."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

#: How a typed answer is asked for: enforced by the server, as any JSON, or only in words.
SchemaMode = Literal["json_schema", "json_object", "prompt"]
#: Where a system message from the middle of a history goes: in a turn with the system role, in a
#: user's turn, or into the system prompt.
LateSystem = Literal["system", "user", "joined"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Traits:
    """The defaults suit a server of which nothing is known. The rows in `_providers` change them.

    Some fields list several forms. The first is sent, and the next if the server refuses it.
    """

    model: str = ""
    #: Tags the turns that this provider made, so that their signatures go to no other.
    origin: str = ""
    #: Whether a stream shows signs of life while the model thinks unseen.
    heartbeats: bool = True
    #: Whether the model thinks even if it is not asked to.
    thinks_unasked: bool = False
    #: The efforts that are not worth trying for ``reasoning=True`` or ``False``.
    refused_efforts: tuple[str, ...] = ()
    schema_modes: tuple[SchemaMode, ...] = ("json_schema", "json_object", "prompt")

    # Chat.
    #: The names of the token cap.
    cap_fields: tuple[str, ...] = ("max_tokens", "max_completion_tokens")
    seed_field: str = "seed"
    stream_options: bool = True
    developer_role: bool = True
    #: Whether ``cache_control`` can mean something here. False for a provider that caches unasked.
    cache_control: bool = True
    #: The only fields in which reasoning may go back. None allows whichever it came in.
    reasoning_fields: tuple[str, ...] | None = None
    #: A field that every assistant turn must have, if only empty, when tools are in use.
    required_reasoning_field: str | None = None
    #: What to send in place of ``reasoning_effort`` to switch reasoning off.
    reasoning_off: Mapping[str, Any] = field(default_factory=dict)
    #: The pattern that a tool call's id must match.
    call_ids: str | None = None
    remote_images: bool = True
    #: Whether a file goes in a ``document_url`` part.
    document_urls: bool = False

    # Responses.
    #: Whether to send ``store: false``, since the server would keep the conversation.
    stores_by_default: bool = False
    #: Whether encrypted reasoning comes only if ``include`` asks for it.
    withholds_reasoning: bool = False

    # Anthropic and Gemini.
    #: Whether thinking takes a budget of tokens, and not an effort.
    thinking_budget: bool = False

    # Anthropic.
    #: The protocol requires a cap. These are for a caller who gives none.
    default_caps: tuple[int, ...] = (8192, 4096)
    late_system: tuple[LateSystem, ...] = ("user",)
    #: Whether the server fetches an image or a PDF from its URL.
    url_sources: bool = True

    # Gemini.
    #: The version in the path, unless the base URL names one.
    api_version: str | None = None
    #: Whether a call in the history needs a signature.
    signed_calls: bool = True
    #: Whether a call in the history may have an id.
    takes_call_ids: bool = True
    #: Whether functions beside a built-in tool need ``includeServerSideToolInvocations``.
    flags_built_in_tools: bool = True
