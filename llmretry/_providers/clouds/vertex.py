"""Gemini and Claude on Google's Vertex AI. google-auth finds and refreshes the credentials."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self
from urllib.parse import SplitResult

from ..._base.errors import AuthError, ConfigError, ConnectionFailed, LLMError
from ..._base.reply import Json
from ..._http.request import HttpRequest
from ..._protocols.base import ProtocolName, in_path
from ..._protocols.gemini.request import has_version, method
from ..._protocols.requests.traits import Traits
from ..addresses import checked_url, setting
from ..keys import checked_key
from ..traits import VERTEX_FAMILIES, family_protocol
from .cloud import Cloud, Credentials, require

_CLAUDE_VERSION = "vertex-2023-10-16"
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# An attempt's deadline ends the wait for a token. This limit only frees its worker afterwards.
_TOKEN_TIMEOUT = 30
_LOCATION_IN_HOST = r"(?:([a-z]+-[a-z]+\d+)-aiplatform|aiplatform\.(\w+)\.rep)\.googleapis\.com"
_PREFIX_OF_MODEL = re.compile(r"^(publishers/)?((google|anthropic)/)?(models/)?")

# Each pair is Google's variable and then Anthropic's. A model goes by its own maker's first.
_PROJECT = "GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID"
_LOCATION = "GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION"
_GOOGLE_URL, _CLAUDE_URL = "GOOGLE_VERTEX_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL"


def _find_credentials() -> Any:
    import google.auth

    return google.auth.default(scopes=_SCOPES)[0]


def _headers_from(credentials: Any) -> dict[str, str]:
    if not credentials.valid:
        from google.auth.transport.requests import Request

        transport = Request()
        with transport.session:
            credentials.refresh(partial(transport, timeout=_TOKEN_TIMEOUT))
    headers: dict[str, str] = {}
    credentials.apply(headers)
    return {name: checked_key(value, f"Google's {name}") for name, value in headers.items()}


def _explain(error: Exception) -> LLMError:
    from google.auth import exceptions

    if isinstance(error, exceptions.DefaultCredentialsError):
        return ConfigError(
            "No usable Google credentials were found. Check GOOGLE_APPLICATION_CREDENTIALS, run "
            "'gcloud auth application-default login', or pass a token as api_key."
        )
    kind = type(error).__name__
    causes = error, error.__cause__
    if any(isinstance(e, exceptions.TransportError) or getattr(e, "retryable", 0) for e in causes):
        return ConnectionFailed(f"The service that gives Google tokens failed ({kind}).")
    code = re.match(r"[a-z]+(_[a-z]+)+(?=:)", str(error.args[0]) if error.args else "")
    return AuthError(
        f"Google gave no token for the default credentials ({code[0] if code else kind}). "
        "Renew them, as with 'gcloud auth application-default login'."
    )


class _Place(NamedTuple):
    base: SplitResult
    #: The project and the location as a path. Empty if `base` holds them.
    project_path: str
    #: Whether the API's version must follow `base`.
    needs_version: bool


def _host_of(location: str) -> str:
    if location == "global":
        return "aiplatform.googleapis.com"
    if location in ("us", "eu"):
        return f"aiplatform.{location}.rep.googleapis.com"
    return f"{location}-aiplatform.googleapis.com"


@dataclass(frozen=True, repr=False)
class Vertex(Cloud):
    #: The caller's base URL, which holds for Gemini and Claude alike.
    base: SplitResult | None
    #: Vertex's variables, as they were when the client was made.
    environment: Mapping[str, str]
    credentials: Credentials[Any] = field(
        default_factory=lambda: Credentials(_find_credentials, _explain), compare=False
    )

    @classmethod
    def from_environment(cls, base: SplitResult | None, *, has_key: bool) -> Self:
        if not has_key:
            require("google.auth", "google")
        names = (*_PROJECT, *_LOCATION, _GOOGLE_URL, _CLAUDE_URL)
        return cls(base, {name: os.environ.get(name, "").strip() for name in names})

    def base_for(self, protocol: ProtocolName) -> SplitResult:
        return self._place(protocol).base

    def _place(self, protocol: ProtocolName) -> _Place:
        is_claude, environment = protocol == "anthropic", self.environment

        def read(pair: tuple[str, str]) -> str | None:
            return setting(*(reversed(pair) if is_claude else pair), environment=environment)

        base, needs_version = self.base, True
        if base is None and is_claude and environment[_CLAUDE_URL]:
            # Anthropic's SDK adds no version to this one.
            base, needs_version = checked_url(environment[_CLAUDE_URL]), False
        elif base is None and environment[_GOOGLE_URL]:
            base = checked_url(environment[_GOOGLE_URL])
        if base and has_version(base.path):
            needs_version = False
        if base and re.search(r"/projects/[^/]+/locations/[^/]+", base.path):
            return _Place(base, "", needs_version)
        if (project := read(_PROJECT)) is None:
            raise ConfigError("No project for vertex. Set GOOGLE_CLOUD_PROJECT.")
        named = base and re.fullmatch(_LOCATION_IN_HOST, base.netloc)
        location = (named[1] or named[2]) if named else read(_LOCATION) or "global"
        base = base or checked_url(f"https://{_host_of(location)}")
        return _Place(base, f"/projects/{project}/locations/{location}", needs_version)

    def protocol_of(self, model: str) -> ProtocolName:
        if protocol := family_protocol(VERTEX_FAMILIES, model):
            return protocol
        raise ConfigError(
            f'vertex calls only Gemini and Claude, such as "vertex:gemini-3.8-flash", and not '
            f"{model!r}. For a model that Vertex serves in OpenAI's format, give "
            'protocol="chat", its base_url and a token as api_key.'
        )

    def path(self, base: str, protocol: ProtocolName, traits: Traits, streaming: bool) -> str:
        model = _PREFIX_OF_MODEL.sub("", traits.model)
        if "/" in model:
            raise ConfigError(
                f"On vertex, give only the model's name, and not the path {traits.model!r}. To "
                "choose the project and the location, end base_url with "
                "/v1/projects/PROJECT/locations/LOCATION."
            )
        if protocol == "gemini":
            version, publisher = traits.api_version or "v1beta1", "google"
            action = method(streaming)
        else:
            version, publisher = "v1", "anthropic"
            action = "streamRawPredict" if streaming else "rawPredict"
        place = self._place(protocol)
        path = (f"/{version}" if place.needs_version else "") + place.project_path
        if "/publishers/" not in base:
            path += f"/publishers/{publisher}"
        return f"{path}/models/{in_path(model, safe='@')}:{action}"

    def adapt_body(self, body: Json, protocol: ProtocolName, headers: Mapping[str, str]) -> None:
        if protocol == "anthropic":
            del body["model"]
            body["anthropic_version"] = _CLAUDE_VERSION

    def authorize(self, outgoing: HttpRequest) -> None:
        for name, value in self.credentials.use(_headers_from).items():
            outgoing.headers.setdefault(name.lower(), value)
