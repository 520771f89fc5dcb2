"""The one way out to the network: it sends a request once, and never retries."""

import logging
import threading
from dataclasses import replace

import requests

from .auth import AuthExchange
from .connections.adapter import Adapter
from .connections.recorders import in_cassette, refuse_to_go_live, through_cassette
from .errors import FAILURES, translated, without_queries
from .options import ConnectionOptions
from .proxies import proxy_for
from .request import HttpRequest, prepared, split_url, whole
from .response import Response
from .socket_handle import SocketHandle, current_handle

__all__ = ["Response", "Transport"]

_MOST_ORIGINS = 16


def _hide_our_queries(record: logging.LogRecord) -> bool:
    """urllib3 logs each URL, and a query can hold a key. Other code's records are left alone."""
    if current_handle.get(None):
        record.msg, record.args = without_queries(record.getMessage()), ()
    return True


for _logger in "urllib3.connection", "urllib3.connectionpool":
    logging.getLogger(_logger).addFilter(_hide_our_queries)


class Transport:
    """One client's connections to `origin`, and to any other that its `auth` sends requests to."""

    def __init__(self, origin: str, options: ConnectionOptions) -> None:
        self._origin = origin
        self._options = options
        self._adapters: dict[str, Adapter] = {}
        self._opening = threading.Lock()
        self._is_closed = False

    def send(self, outgoing: HttpRequest, handle: SocketHandle) -> Response:
        """Send a request, by any method, and wait for its headers. Shutting `handle` ends any wait.

        The proxy and what `auth` changes are written to `outgoing`, for errors to be redacted.
        """
        current_handle.set(handle)
        handle.connect_timeout = outgoing.connect_timeout
        if self._options.auth is None:
            return self._send_once(outgoing)
        return AuthExchange(outgoing, self._send_once).run(self._options.auth)

    def close(self) -> None:
        """Close the idle connections now, and the busy ones when their calls end."""
        self._is_closed = True
        for adapter in self._adapters.copy().values():
            adapter.pool.retire()

    def _send_once(self, outgoing: HttpRequest) -> Response:
        handle, proxy = current_handle.get(), ""
        try:
            adapter = self._adapter_for(split_url(outgoing.url)[0] or self._origin)
            proxy = outgoing.proxy = adapter.proxy
            if in_cassette():
                adapter = Adapter(adapter.origin, proxy, self._options)
                in_one_piece = replace(outgoing, body=whole(outgoing.body))  # for vcrpy to save
                with through_cassette(adapter.pool):
                    response = _send_by(adapter, in_one_piece, handle)
            else:
                response = _send_by(adapter, outgoing, handle)
            return Response(response, proxy, adapter.forwarder)
        except FAILURES as error:
            failure = translated(error, proxy)
        raise failure  # out here, so that their exception is not kept as its context

    def _adapter_for(self, origin: str) -> Adapter:
        """The adapter for `origin`, made anew if a certificate's file has been replaced."""
        adapters, options = self._adapters, self._options
        adapter = adapters.get(origin)
        if adapter is not None and adapter.files_version == options.files_version():
            return adapter
        with self._opening:
            if adapters.get(origin, adapter) is not adapter:
                return adapters[origin]  # another thread has just made it
            new = Adapter(origin, proxy_for(origin, options.proxies), options)
            if origin in adapters:
                adapters[origin].pool.retire()
            elif len(adapters) >= _MOST_ORIGINS:
                adapters.pop(next(iter(adapters))).pool.retire()
            adapters[origin] = new
        if self._is_closed:
            new.pool.retire()
        return new


def _send_by(adapter: Adapter, outgoing: HttpRequest, handle: SocketHandle) -> requests.Response:
    request = prepared(outgoing, for_users=handle.is_recorded)
    handle.raise_if_shut()
    if handle.is_recorded:
        refuse_to_go_live()
    return adapter.send(request, **adapter.arguments)
