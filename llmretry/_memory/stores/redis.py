"""Records in Redis, for the processes of many machines. Times are kept on the server's clock."""

import os
import re
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import redis

from ..._base import clock
from ..._base.threads import Mailbox, workers
from .store import LIFETIME, PATIENCE, PREFIX, Found

# The braces keep the keys together in a cluster.
_PREFIX = f"{{{PREFIX}}}:"
_READ = "return {redis.call('TIME'), redis.call('MGET', unpack(KEYS))}"
# Writes unless another process has written first. Returns what it found.
_SWAP = f"""
local old = redis.call('MGET', KEYS[1])[1] or ''
if string.sub(old, 1, 16) == ARGV[1] then redis.call('SET', KEYS[1], ARGV[2], 'EX', {LIFETIME}) end
return old
"""


class Redis:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._host = parts.hostname or "localhost"
        self._client: Any = redis.Redis.from_url(
            url, socket_timeout=PATIENCE, socket_connect_timeout=PATIENCE
        )
        #: What the server's clock is ahead of ours, once it is known.
        self._ahead: float | None = None

    def read(self, names: Sequence[str]) -> list[Found]:
        if self._ahead is None:
            self._look_up_host()
        ahead, self._ahead, asked = self._ahead, None, clock.now()  # unknown, if this fails
        (seconds, micros), values = self._client.eval(
            _READ, len(names), *(_PREFIX + name for name in names)
        )
        theirs, now = int(seconds) + int(micros) / 1e6, clock.now()
        # The server read its clock between our two readings, which narrows the difference down.
        self._ahead = min(max(ahead or 0, theirs - now), theirs - asked)
        return [self._found(value or b"") for value in values]

    def update(
        self, name: str, seen: Found, rewrite: Callable[[Found], bytes], now: float
    ) -> Found:
        if self._ahead is None:
            [seen] = self.read([name])
        assert self._ahead is not None
        give_up_at, version = clock.now() + PATIENCE, os.urandom(8).hex().encode()
        while True:
            text = rewrite(seen)
            value = b"%s %.6f %s" % (version, now + self._ahead, text)
            found = self._found(self._client.eval(_SWAP, 1, _PREFIX + name, seen.version, value))
            if found.version == seen.version:
                return Found(version, text, now)
            if clock.now() > give_up_at:
                raise TimeoutError("other processes kept writing first")
            seen = found

    def names(self) -> list[str]:
        keys = self._client.scan_iter(_PREFIX + "*", count=1000)
        return [key.decode(errors="replace").removeprefix(_PREFIX) for key in keys]

    def _found(self, value: bytes) -> Found:
        try:
            _, written, text = value.split(b" ", 2)
            # A record from the future shows that the server's clock has been put back.
            return Found(value[:16], text, min(float(written) - (self._ahead or 0), clock.now()))
        except ValueError:
            return Found(value[:16])

    def _look_up_host(self) -> None:
        """A socket's timeout does not cover DNS, so see first that the name is found quickly."""
        if self._host == "localhost" or re.fullmatch(r"[\d.]+|.*:.*", self._host):
            return
        done: Mailbox[bool] = Mailbox()

        def look_up() -> None:
            with suppress(OSError, UnicodeError):  # connecting will report it
                socket.getaddrinfo(self._host, None)
            done.put(True)

        workers.get().run(look_up)
        if not done.get(PATIENCE):
            raise TimeoutError("its name was not found in time")
