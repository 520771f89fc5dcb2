"""An SDK's request, for another model than the one that it was written for."""

import json
import re
from collections.abc import Mapping

from .._base.errors import ConfigError
from .._base.reply import Json
from .._call.effects import STORED_FIELDS, names_a_stored_file
from .._call.model import Model
from .._http.request import HttpRequest, whole
from .._protocols.base import in_path
from .._protocols.requests.body import merged
from .._providers.endpoint import Endpoint
from .request import SdkRequest

# The only headers of the SDK's that go to another account. Any other may name the primary's.
_NEUTRAL_HEADERS = (
    *("anthropic-beta", "openai-beta", "traceparent", "tracestate"),
    *("x-vertex-ai-llm-request-type", "x-vertex-ai-llm-shared-request-type"),
)
# The usual version of Anthropic's API. Each cloud calls it something else, and adds that itself.
_OLD_VERSION = "2023-06-01"


def renamed(request: SdkRequest, endpoint: Endpoint) -> HttpRequest:
    """The request for another model at the SDK's own address, with the SDK's own headers."""
    if request.is_signed:
        raise ConfigError(
            f'The SDK has signed the request for its own model. Write "bedrock:{endpoint.model}".'
        )
    written, url = request.written, request.written.url
    if span := request.target.model_span:
        name = in_path(endpoint.model.removeprefix("models/"), safe=":@")
        url = url[: span[0]] + name + url[span[1] :]
    return HttpRequest(url, written.headers, _encoded(_with_model(request, endpoint.model)))


def moved(request: SdkRequest, primary: Endpoint, model: Model) -> tuple[bytes, dict[str, str]]:
    """The body for a model with an address and a key of its own, and the SDK's headers that fit."""
    endpoint, url, written = model.endpoint, request.written.url, request.written.headers
    if endpoint.protocol_name != request.protocol:
        raise ConfigError(
            f"It speaks the {endpoint.protocol_name} protocol, and the SDK {request.protocol}."
        )
    if request.document.get("background"):
        raise ConfigError("The SDK could not fetch a background job from it.")
    if endpoint.base.netloc != primary.base.netloc:
        _check_needs_nothing_stored(request)
    headers = {name: written[name] for name in _NEUTRAL_HEADERS if name in written}
    body = _with_model(request, endpoint.model)
    if request.protocol == "anthropic":
        _fit_claude(request, endpoint, body, headers)
    elif _embeds_at_google(request) and bool(endpoint.cloud) != ("/publishers/" in url):
        raise ConfigError("Gemini and Vertex take embeddings in different forms.")
    return _encoded(merged(body, model.extra_body)), headers


def post_to(
    endpoint: Endpoint, request: SdkRequest, body: bytes, headers: Mapping[str, str]
) -> HttpRequest:
    """What one attempt sends of a request that was `moved`."""
    outgoing = endpoint.post(body, request.streaming, headers)
    if _embeds_at_google(request):
        method = request.written.url.partition("?")[0].rpartition(":")[2]
        outgoing.url = outgoing.url.replace(":generateContent", f":{method}")
    return outgoing


def _embeds_at_google(request: SdkRequest) -> bool:
    return request.protocol == "gemini" and not request.target.generates


def _check_needs_nothing_stored(request: SdkRequest) -> None:
    stored = next(filter(request.document.get, STORED_FIELDS), None)
    if stored or names_a_stored_file(whole(request.written.body)):
        raise ConfigError(f"It cannot see the {stored or 'file'} that the request refers to.")


def _with_model(request: SdkRequest, model: str) -> Json:
    """A copy of the body, with `model` wherever that names one."""
    body = dict(request.document)
    if request.protocol == "gemini":  # only its embedding requests have a model in the body
        model = f"models/{model.removeprefix('models/')}"
        if isinstance(body.get("requests"), list):
            body["requests"] = [{**each, "model": model} for each in body["requests"]]
    if "model" in body or request.protocol in ("chat", "responses"):
        body["model"] = model
    return body


def _fit_claude(
    request: SdkRequest, endpoint: Endpoint, body: Json, headers: dict[str, str]
) -> None:
    """Put the model, the version and the betas where `endpoint` takes them. Each cloud differs."""
    written: Mapping[str, str] = request.written.headers
    version = str(body.pop("anthropic_version", written.get("anthropic-version")))
    if betas := body.pop("anthropic_beta", None):
        headers["anthropic-beta"] = ",".join(betas)
    body.pop("user_profile_id", None)  # it belongs to the primary's account
    body["model"] = endpoint.model
    if request.streaming:
        body["stream"] = True
    if endpoint.cloud:
        endpoint.cloud.adapt_body(body, "anthropic", {**headers, **endpoint.extra_headers})
    # Any other version goes along, because the SDK expects the answer in that version.
    if version != _OLD_VERSION and re.fullmatch(r"[\d-]+", version):
        if endpoint.cloud:
            body["anthropic_version"] = version
        else:
            headers["anthropic-version"] = version


def _encoded(body: Json) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()
