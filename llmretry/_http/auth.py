"""Runs the user's ``auth`` as ``requests`` would: on the request, and its hooks on the response."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import requests
from requests.exceptions import ChunkedEncodingError, ContentDecodingError
from requests.hooks import dispatch_hook

from .._base.errors import ConfigError, LLMError
from .errors import translated
from .request import HEADER_NAME, HttpRequest, prepared, split_url, whole
from .response import Response

_HEADER_VALUE = re.compile(r"[\t -~\x80-\xff]*")


class AuthExchange:
    """One attempt under ``auth``. A hook may send the request again, as digest auth does."""

    def __init__(self, outgoing: HttpRequest, send: Callable[[HttpRequest], Response]) -> None:
        self._outgoing, self._send = outgoing, send
        self._responses: list[Response] = []

    def run(self, auth: Callable[[Any], Any]) -> Response:
        request = _through(auth, self._outgoing)
        final = None
        try:
            run_hooks = partial(dispatch_hook, "response", request.hooks, stream=True)
            final = _blaming_auth(run_hooks, self.send(request))
            if not isinstance(final, requests.Response):
                raise ConfigError("A response hook of auth must return a response, or None.")
            return self._responses[-1].replaced_by(final)
        finally:
            self._close_all_but(final)

    def send(self, request: requests.PreparedRequest, **ignored: Any) -> Any:
        """Hooks call this as ``response.connection.send``. The client's own settings apply."""
        self._close_all_but(None)  # the handle can shut only one socket at a time
        _write_back(request, self._outgoing)
        self._responses.append(self._send(self._outgoing))
        response: Any = self._responses[-1].inner
        response.request, response.connection = request, self
        return response

    def _close_all_but(self, kept: object) -> None:
        while self._responses:
            if (response := self._responses.pop().inner) is not kept:
                response.close()


def authorize(outgoing: HttpRequest, auth: Callable[[Any], Any]) -> None:
    """Let `auth` change a request that another library will send. Its response hooks do not run."""
    _write_back(_through(auth, outgoing), outgoing)


def _through(auth: Callable[[Any], Any], outgoing: HttpRequest) -> requests.PreparedRequest:
    request = prepared(outgoing, for_users=True)
    if request.body is not None:
        request.body = whole(request.body)  # a signer hashes it
    request.prepare_cookies(None)  # hooks expect a cookie jar
    request = _blaming_auth(auth, request)
    if not isinstance(request, requests.PreparedRequest):
        raise ConfigError("The auth function must return the request that it is given.")
    return request


def _blaming_auth(function: Callable[[Any], Any], argument: object) -> Any:
    try:
        return function(argument)
    except LLMError:
        raise  # such as the failure of a request that a hook sent
    except (ChunkedEncodingError, ContentDecodingError) as error:
        failure = translated(error, proxy="")  # the response broke while a hook was reading it
    except Exception as error:
        raise ConfigError(f"The auth function raised {type(error).__name__}.") from error
    raise failure


def _write_back(request: Any, outgoing: HttpRequest) -> None:
    """Copy what ``auth`` made into `outgoing`, where errors look for secrets to hide."""
    # http.client would refuse a bad header too, but with its value in the message.
    headers = {}
    for name, value in request.headers.items():
        name, value = _text(name), _text(value)
        if not isinstance(name, str) or not HEADER_NAME.fullmatch(name):
            raise ConfigError("The auth function set a header whose name is not valid.")
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
            raise ConfigError(f"The auth function must set the header {name} to one line of text.")
        headers[name.lower()] = value
    body = request.body.encode() if isinstance(request.body, str) else request.body or b""
    if not isinstance(body, bytes | bytearray):
        raise ConfigError("The auth function must leave the body as bytes or a string.")
    url = _text(request.url)
    if not isinstance(url, str) or not split_url(url)[0]:
        raise ConfigError("The auth function must leave an http:// or https:// URL with a host.")
    outgoing.method, outgoing.url = request.method, url
    outgoing.headers, outgoing.body = headers, bytes(body)


def _text(value: object) -> object:
    return value.decode("latin-1") if isinstance(value, bytes) else value
