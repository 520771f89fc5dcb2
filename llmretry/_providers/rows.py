"""The providers that we know by name. Each is a row of data: no code tests for a name."""

import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from urllib.parse import SplitResult

from .._base.errors import ConfigError
from .._base.policy import check_names
from .._protocols.base import ProtocolName
from .._protocols.requests.traits import Traits
from .addresses import checked_url, setting

if TYPE_CHECKING:
    from .clouds.cloud import Cloud


class Flex(NamedTuple):
    """How to ask for the half-price tier."""

    protocols: tuple[ProtocolName, ...] = ()
    body: Mapping[str, Any] = {}
    headers: Mapping[str, str] = {}


class Provider(NamedTuple):
    protocol: ProtocolName
    #: The protocol to use instead, by how the base URL's path ends.
    protocol_by_path: Mapping[str, ProtocolName] = {}
    base_url: str | None = None
    #: A variable that overrides `base_url`.
    url_variable: str | None = None
    #: A variable that names the customer's resource, and the URL that the name goes into.
    resource_url: tuple[str, str] | None = None
    #: Added to a base URL that is only a host.
    url_suffix: str = ""
    #: The pattern of the provider's hosts, if it has more than the one in `base_url`.
    hosts: str | None = None
    #: Each variable that may hold the key, with the headers to send it in if not the usual one.
    #: A key given as a string goes where the first variable's does.
    key_variables: Mapping[str, tuple[str, ...]] = {}
    #: The usual header for a key, if not the protocol's. A function's tokens always go here.
    key_header: str | None = None
    key_is_optional: bool = False
    #: Each variable that says which of the key's accounts to bill, with its header.
    account_variables: Mapping[str, str] = {}
    #: What its limit on tokens does with a request's cap on output, which it takes on arrival:
    #: "kept" until the minute is over, or "settled" once the answer has ended.
    reserves_output: Literal["kept", "settled"] | None = None
    flex: Flex = Flex()
    #: Imports the class of a cloud, which has its own paths and can find credentials without a key.
    cloud: "Callable[[], type[Cloud]] | None" = None
    #: What holds for all of its models.
    traits: Traits = Traits()


def _bedrock() -> "type[Cloud]":
    from .clouds.bedrock import Bedrock

    return Bedrock


def _vertex() -> "type[Cloud]":
    from .clouds.vertex import Vertex

    return Vertex


_NEW_CAP_FIELD = ("max_completion_tokens", "max_tokens")

PROVIDERS = {
    # Responses, because Chat gives no sign of life while a model reasons.
    "openai": Provider(
        protocol="responses",
        base_url="https://api.openai.com/v1",
        url_variable="OPENAI_BASE_URL",
        hosts=r"(\w+\.)?api\.openai\.com",
        key_variables={"OPENAI_API_KEY": ()},
        account_variables={
            "OPENAI_ORG_ID": "openai-organization",
            "OPENAI_PROJECT_ID": "openai-project",
        },
        flex=Flex(("responses", "chat"), body={"service_tier": "flex"}),
        traits=Traits(
            stores_by_default=True,
            cap_fields=_NEW_CAP_FIELD,
            reasoning_fields=(),
            call_ids=r".{1,40}",
            cache_control=False,
        ),
    ),
    "anthropic": Provider(
        protocol="anthropic",
        base_url="https://api.anthropic.com",
        url_variable="ANTHROPIC_BASE_URL",
        key_variables={"ANTHROPIC_API_KEY": (), "ANTHROPIC_AUTH_TOKEN": ("authorization",)},
    ),
    "gemini": Provider(
        protocol="gemini",
        base_url="https://generativelanguage.googleapis.com",
        url_variable="GOOGLE_GEMINI_BASE_URL",
        key_variables={"GOOGLE_API_KEY": (), "GEMINI_API_KEY": ()},
        flex=Flex(("gemini",), body={"serviceTier": "flex"}),
        traits=Traits(cache_control=False),
    ),
    # GPT-5.6 and later refuse tools on Chat, but a deployment's own URL has nothing else.
    "azure": Provider(
        protocol="chat",
        protocol_by_path={"/openai/v1": "responses"},
        url_variable="AZURE_OPENAI_ENDPOINT",
        reserves_output="kept",
        url_suffix="/openai/v1",
        hosts=r".+\.(openai|services\.ai|cognitiveservices)\.azure\.(com|us|cn)",
        key_variables={"AZURE_OPENAI_API_KEY": ("api-key",), "AZURE_OPENAI_AD_TOKEN": ()},
        traits=Traits(
            stores_by_default=True,
            withholds_reasoning=True,
            cap_fields=_NEW_CAP_FIELD,
            call_ids=r".{1,40}",
            cache_control=False,
        ),
    ),
    "bedrock": Provider(
        protocol="anthropic",
        url_variable="ANTHROPIC_BEDROCK_BASE_URL",
        reserves_output="settled",
        key_variables={"AWS_BEARER_TOKEN_BEDROCK": ()},
        key_header="authorization",
        cloud=_bedrock,
        traits=Traits(heartbeats=False, url_sources=False),
    ),
    "vertex": Provider(
        protocol="gemini",
        hosts=r"([\w-]+-)?aiplatform\.(\w+\.rep\.)?googleapis\.com",
        key_header="authorization",
        flex=Flex(
            ("gemini",),
            headers={
                "x-vertex-ai-llm-request-type": "shared",
                "x-vertex-ai-llm-shared-request-type": "flex",
            },
        ),
        cloud=_vertex,
        traits=Traits(takes_call_ids=False, flags_built_in_tools=False, url_sources=False),
    ),
    "foundry": Provider(
        protocol="anthropic",
        url_variable="ANTHROPIC_FOUNDRY_BASE_URL",
        resource_url=("ANTHROPIC_FOUNDRY_RESOURCE", "https://{}.services.ai.azure.com"),
        url_suffix="/anthropic",
        key_variables={"ANTHROPIC_FOUNDRY_API_KEY": ("x-api-key", "api-key")},
        key_header="authorization",
    ),
    "deepseek": Provider(
        protocol="chat",
        base_url="https://api.deepseek.com",
        key_variables={"DEEPSEEK_API_KEY": ()},
        traits=Traits(
            schema_modes=("json_object", "prompt"),
            developer_role=False,
            required_reasoning_field="reasoning_content",
            reasoning_off={"thinking": {"type": "disabled"}},
            cache_control=False,
        ),
    ),
    "openrouter": Provider(
        protocol="chat",
        base_url="https://openrouter.ai/api/v1",
        key_variables={"OPENROUTER_API_KEY": ()},
    ),
    "groq": Provider(
        protocol="chat",
        base_url="https://api.groq.com/openai/v1",
        key_variables={"GROQ_API_KEY": ()},
        traits=Traits(reasoning_fields=("reasoning",), cache_control=False),
    ),
    "mistral": Provider(
        protocol="chat",
        base_url="https://api.mistral.ai/v1",
        key_variables={"MISTRAL_API_KEY": ()},
        traits=Traits(
            refused_efforts=("minimal", "low", "medium"),
            seed_field="random_seed",
            stream_options=False,
            developer_role=False,
            reasoning_fields=(),
            call_ids=r"[a-zA-Z0-9]{9}",
            document_urls=True,
            cache_control=False,
        ),
    ),
    "xai": Provider(
        protocol="chat",
        base_url="https://api.x.ai/v1",
        key_variables={"XAI_API_KEY": ()},
        traits=Traits(stores_by_default=True, withholds_reasoning=True, cache_control=False),
    ),
    "together": Provider(
        protocol="chat",
        base_url="https://api.together.ai/v1",
        key_variables={"TOGETHER_API_KEY": ()},
    ),
    "ollama": Provider(
        protocol="chat",
        base_url="http://127.0.0.1:11434/v1",
        url_suffix="/v1",
        key_variables={"OLLAMA_API_KEY": ()},
        key_is_optional=True,
        traits=Traits(remote_images=False),
    ),
    "vllm": Provider(
        protocol="chat",
        base_url="http://127.0.0.1:8000/v1",
        url_suffix="/v1",
        key_variables={"VLLM_API_KEY": ()},
        key_is_optional=True,
    ),
    "llamacpp": Provider(
        protocol="chat",
        base_url="http://127.0.0.1:8080/v1",
        url_suffix="/v1",
        key_variables={"LLAMA_API_KEY": ()},
        key_is_optional=True,
    ),
}
_UNKNOWN = Provider(protocol="chat")


def provider_named_in(model: str) -> str | None:
    """The provider whose name `model` starts with, as in ``"openai:gpt-6-sol"``."""
    prefix, colon, _ = model.partition(":")
    return prefix.lower() if colon and prefix.lower() in PROVIDERS else None


def split_name(model: str) -> tuple[str, str]:
    """The provider and the model in ``"provider:model"``."""
    name, colon, rest = model.partition(":")
    if not colon or not rest:
        raise ConfigError(
            f'Name the model as "provider:model", not {model!r}, or give protocol and base_url. '
            f"The providers are {', '.join(PROVIDERS)}."
        )
    try:
        check_names([name.lower()], PROVIDERS, "provider")
    except ConfigError as error:
        raise ConfigError(f"{error} For any other server, give protocol and base_url.") from None
    return name.lower(), rest


def base_of(provider: Provider, given: str | None) -> SplitResult | None:
    """The base URL that was given, or else the environment's, or else the provider's usual one."""
    url = given or os.environ.get(provider.url_variable or "") or provider.base_url
    if not url and provider.resource_url:
        variable, template = provider.resource_url
        url = (resource := setting(variable)) and template.format(resource)
    if not url:
        return None
    base = checked_url(url)
    return base if base.path else base._replace(path=provider.url_suffix)


def provider_at(host: str) -> Provider:
    """The row for a client made with ``protocol=``: a vendor's, if the host is a vendor's."""
    host = host.removesuffix(":443")
    for provider in PROVIDERS.values():
        if f"{provider.base_url}/".startswith(f"https://{host}/"):
            return provider
        if provider.hosts and re.fullmatch(provider.hosts, host):
            return provider
    return _UNKNOWN
