"""The four wire protocols. Each builds a request and decodes a reply, with no I/O and no clock."""

from functools import cache

from .base import Protocol, ProtocolName


@cache
def protocol_named(name: ProtocolName) -> Protocol:
    """Most programs speak only one, so each is imported when it is first named."""
    # Plain statements, and not `import_module`, so that tools which freeze a program see them.
    match name:
        case "chat":
            from .chat import PROTOCOL
        case "responses":
            from .responses import PROTOCOL
        case "anthropic":
            from .anthropic import PROTOCOL
        case "gemini":
            from .gemini import PROTOCOL
    return PROTOCOL
