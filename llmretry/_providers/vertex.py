"""Gemini and Claude on Google's Vertex AI. google-auth finds and refreshes the credentials."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self
from urllib.parse import SplitResult, quote

from .._base.errors import AuthError, ConfigError, ConnectionFailed, LLMError
from .._base.reply import Json
from .._http.request import HttpRequest
from .._protocols.base import ProtocolName
from .._protocols.gemini.request import has_version, method
from .._protocols.requests.traits import Traits
from .cloud import Cloud, Credentials, require, setting
from .keys import checked_key
from .traits import VERTEX_FAMILIES, family_protocol

_CLAUDE_VERSION = "vertex-2023-10-16"
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# An attempt's deadline ends the wait for a token. This limit only frees its worker afterwards.
_TOKEN_TIMEOUT = 30
_LOCATION_IN_HOST = r"(?:([a-z]+-[a-z]+\d+)-aiplatform|aiplatform\.(\w+)\.rep)\.googleapis\.com"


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


@dataclass(frozen=True)
class Vertex(Cloud):
    #: None if the base URL's path names the project and the location.
    project: str | None
    location: str
    credentials: Credentials[Any] = field(
        default_factory=lambda: Credentials(_find_credentials, _explain), compare=False
    )

    @classmethod
    def from_environment(cls, base: SplitResult | None, *, has_key: bool) -> Self:
        if not has_key:
            require("google.auth", "google")
        if base and re.search(r"/projects/[^/]+/locations/[^/]+", base.path):
            return cls(None, "")
        project = setting("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")
        if project is None:
            raise ConfigError("No project for vertex. Set GOOGLE_CLOUD_PROJECT.")
        if base and (named := re.fullmatch(_LOCATION_IN_HOST, base.netloc)):
            return cls(project, named[1] or named[2])
        return cls(project, setting("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION") or "global")

    @property
    def url(self) -> str:
        if self.location == "global":
            return "https://aiplatform.googleapis.com"
        if self.location in ("us", "eu"):
            return f"https://aiplatform.{self.location}.rep.googleapis.com"
        return f"https://{self.location}-aiplatform.googleapis.com"

    def protocol_of(self, model: str) -> ProtocolName:
        if protocol := family_protocol(VERTEX_FAMILIES, model):
            return protocol
        raise ConfigError(
            f'vertex calls only Gemini and Claude, such as "vertex:gemini-3.8-flash", and not '
            f"{model!r}. For a model that Vertex serves in OpenAI's format, give "
            'protocol="chat", its base_url and a token as api_key.'
        )

    def path(self, base: str, protocol: ProtocolName, traits: Traits, streaming: bool) -> str:
        if protocol == "gemini":
            version, publisher = traits.api_version or "v1beta1", "google"
            action = method(streaming)
        else:
            version, publisher = "v1", "anthropic"
            action = "streamRawPredict" if streaming else "rawPredict"
        path = "" if has_version(base) else f"/{version}"
        if self.project:
            path += f"/projects/{self.project}/locations/{self.location}"
        if "/publishers/" not in base:
            path += f"/publishers/{publisher}"
        model = traits.model.rpartition("/")[2]  # "google/NAME" and "models/NAME" are NAME
        return f"{path}/models/{quote(model, safe='@')}:{action}"

    def adapt_body(self, body: Json, protocol: ProtocolName, headers: Mapping[str, str]) -> None:
        if protocol == "anthropic":
            del body["model"]
            body["anthropic_version"] = _CLAUDE_VERSION

    def authorize(self, outgoing: HttpRequest) -> None:
        for name, value in self.credentials.use(_headers_from).items():
            outgoing.headers.setdefault(name.lower(), value)
