"""Claude on Amazon Bedrock, through ``invoke``. botocore finds the credentials and signs."""
# mypy: disable-error-code="import-untyped"

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Self
from urllib.parse import SplitResult

from ..._base.errors import AuthError, ConfigError, ConnectionFailed, LLMError
from ..._base.reply import Json
from ..._http.request import HttpRequest
from ..._protocols.base import ProtocolName, in_path
from ..._protocols.framing.binary import BinaryFramer
from ..._protocols.requests.traits import Traits
from ..addresses import checked_url, setting
from ..keys import checked_key
from ..traits import BEDROCK_FAMILIES, family_protocol
from .cloud import Cloud, Credentials, require

# The later version refuses temperature, and Bedrock has it only for Claude 4.7 and later.
_VERSION = "bedrock-2023-05-31"
_REGION_IN_HOST = r"bedrock-runtime(?:-fips)?\.([a-z]{2,4}(?:-[a-z]+)+-\d+)\."


def _find_credentials() -> Any:
    from botocore.session import Session

    credentials = Session().get_credentials()
    if credentials is None:
        raise ConfigError(
            "No AWS credentials were found. Set AWS_BEARER_TOKEN_BEDROCK, pass api_key, or set up "
            "credentials as for the AWS command line."
        )
    return credentials


def _current_keys(credentials: Any) -> Any:
    """The key's id, its secret and any session token. This refreshes them as they expire."""
    keys = credentials.get_frozen_credentials()
    names = "access_key", "secret_key", "token"
    return keys._replace(
        **{name: checked_key(getattr(keys, name) or "", f"The AWS {name}") for name in names}
    )


def _explain(error: Exception) -> LLMError:
    from botocore import exceptions

    kind = type(error).__name__
    is_outage = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
    if isinstance(error, exceptions.CredentialRetrievalError):  # from a container's agent
        is_outage = "container" in str(error.kwargs.get("provider"))
    elif isinstance(error, exceptions.ClientError):
        is_outage = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500
    if is_outage:
        return ConnectionFailed(f"The service that gives AWS credentials failed ({kind}).")
    return AuthError(
        f"The AWS credentials could not be loaded ({kind}). "
        "Run 'aws sts get-caller-identity' to see why."
    )


@dataclass(frozen=True, repr=False)
class Bedrock(Cloud):
    base: SplitResult
    #: None only if nothing needs it: there is a base URL, and a key in place of a signature.
    region: str | None
    credentials: Credentials[Any] = field(
        default_factory=lambda: Credentials(_find_credentials, _explain), compare=False
    )

    @classmethod
    def from_environment(cls, base: SplitResult | None, *, has_key: bool) -> Self:
        require("botocore", "aws")
        if base and (named := re.search(_REGION_IN_HOST, base.netloc)):
            return cls(base, named[1])
        if base and has_key:
            return cls(base, None)
        region = setting("AWS_REGION", "AWS_DEFAULT_REGION") or _region_of_profile()
        if region is None:
            raise ConfigError("No region for bedrock. Set AWS_REGION, such as us-east-1.")
        return cls(base or checked_url(f"https://bedrock-runtime.{region}.amazonaws.com"), region)

    def base_for(self, protocol: ProtocolName) -> SplitResult:
        return self.base

    def protocol_of(self, model: str) -> ProtocolName:
        if protocol := family_protocol(BEDROCK_FAMILIES, model):
            return protocol
        raise ConfigError(
            f'bedrock calls only Claude, such as "bedrock:global.anthropic.claude-sonnet-5-5", and '
            f"not {model!r}. For a model that Bedrock serves in OpenAI's format, give "
            'protocol="chat", base_url="https://bedrock-runtime.REGION.amazonaws.com/openai/v1" '
            "and a Bedrock API key."
        )

    def path(self, base: str, protocol: ProtocolName, traits: Traits, streaming: bool) -> str:
        action = "invoke-with-response-stream" if streaming else "invoke"
        return f"/model/{in_path(traits.model, safe=':')}/{action}"

    def adapt_body(self, body: Json, protocol: ProtocolName, headers: Mapping[str, str]) -> None:
        del body["model"]
        body.pop("stream", None)
        body["anthropic_version"] = _VERSION
        if betas := headers.get("anthropic-beta", "").replace(",", " ").split():
            body["anthropic_beta"] = betas

    def authorize(self, outgoing: HttpRequest) -> None:
        from botocore.auth import SIGV4_TIMESTAMP, SigV4Auth
        from botocore.awsrequest import AWSRequest

        credentials = self.credentials.use(_current_keys)
        # Only what AWS requires is signed, so that a proxy or a tracer may change the rest.
        headers = {
            name: value
            for name, value in outgoing.headers.items()
            if name in ("content-type", "host") or name.startswith("x-amz")
        }
        headers["x-amz-date"] = time.strftime(SIGV4_TIMESTAMP, time.gmtime())
        if credentials.token:
            headers["x-amz-security-token"] = credentials.token
        body = outgoing.body
        if not isinstance(body, bytes):  # botocore takes a long body's hash in its place
            state = sha256()
            for piece in body:
                state.update(piece)
            headers["x-amz-content-sha256"], body = state.hexdigest(), b""
        request = AWSRequest(outgoing.method, outgoing.url, headers, body)
        request.context["timestamp"] = headers["x-amz-date"]
        # These are the steps of `add_auth`, which would log the session token at DEBUG.
        signer = SigV4Auth(credentials, "bedrock", self.region)
        summary = signer.string_to_sign(request, signer.canonical_request(request))
        outgoing.headers.update(headers)
        outgoing.headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={signer.scope(request)}, "
            f"SignedHeaders={signer.signed_headers(signer.headers_to_sign(request))}, "
            f"Signature={signer.signature(summary, request)}"
        )

    def framer(self) -> BinaryFramer:
        return BinaryFramer()


def _region_of_profile() -> str | None:
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        region: str | None = Session().get_config_variable("region")
    except BotoCoreError as error:
        raise ConfigError(f"The AWS profile cannot be read: {error}") from None
    return region
