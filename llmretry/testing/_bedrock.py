"""Claude's answers as Bedrock sends them: in binary frames, with no pings and with AWS's errors."""

from .._base.reply import Json
from .._protocols.framing.binary import binary_event, binary_frame
from ._dialects import Anthropic

_EXCEPTIONS = {
    400: "Validation",
    401: "AccessDenied",
    403: "AccessDenied",
    404: "ResourceNotFound",
    408: "ModelTimeout",
    424: "ModelStreamError",
    429: "Throttling",
    500: "InternalServer",
    503: "ServiceUnavailable",
}


class BedrockDialect(Anthropic):
    heartbeat = b""
    stream_type = "application/vnd.amazon.eventstream"

    def failure(self, message: str, status: int) -> bytes:
        name = _exception(status)
        headers = {":message-type": "exception", ":exception-type": name[0].lower() + name[1:]}
        return binary_frame(headers, self.error(message, status))

    def error(self, message: str, status: int) -> Json:
        return {"message": message}

    def error_headers(self, status: int) -> dict[str, str]:
        return {"x-amzn-ErrorType": _exception(status)}

    def _encoded(self, frames: list[Json]) -> bytes:
        return b"".join(map(binary_event, frames))


def _exception(status: int) -> str:
    return f"{_EXCEPTIONS.get(status) or _EXCEPTIONS[500 if status >= 500 else 400]}Exception"
