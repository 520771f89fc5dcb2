"""A stream as the body of a Server-Sent Events response, for any WSGI or ASGI framework."""

from ._body import EventStream

__all__ = ["EventStream"]
