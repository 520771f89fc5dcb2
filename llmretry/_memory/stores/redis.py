"""Records in Redis, for the processes of many machines. Times are kept on the server's clock."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any
from urllib.parse import urlsplit

import redis

from ..._base import clock
from ..._base.threads import Mailbox, workers
from .store import LIFETIME, PREFIX, Found, checksum

# The braces keep the keys together in a cluster.
_PREFIX = f"{{{PREFIX}}}:"
_READ = "return {redis.call('TIME'), redis.call('MGET', unpack(KEYS))}"
# Writes unless another process has written first. Returns what it found.
_SWAP = f"""
local old = redis.call('MGET', KEYS[1])[1] or ''
if string.sub(old, 1, 8) == ARGV[1] then redis.call('SET', KEYS[1], ARGV[2], 'EX', {LIFETIME}) end
return old
"""
# On a busy machine a few lost races can outlast our patience, though the server is well.
_FEWEST_TRIES = 16


class Redis:
    def __init__(self, url: str, patience: float) -> None:
        parts = urlsplit(url)
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._patience = patience
        # What a URL asks for would outrank these, and it is often shared with another program.
        pool: Any = redis.ConnectionPool.from_url(url)
        pool.connection_kwargs.update(
            socket_timeout=patience,
            socket_connect_timeout=patience,
            retry_on_timeout=False,
            decode_responses=False,
        )
        self._client: Any = redis.Redis(connection_pool=pool)
        #: What the server's clock is ahead of ours. It is None until a connection has worked.
        self._ahead: float | None = None

    def read(self, names: Sequence[str]) -> list[Found]:
        self._connect()
        asked = clock.now()
        time, values = self._run(_READ, len(names), *(_PREFIX + name for name in names))
        self._set_clock(time, asked)
        return [self._found(value or b"") for value in values]

    def update(
        self, name: str, seen: Found, rewrite: Callable[[Found], bytes], now: float
    ) -> Found:
        give_up_at, ahead = clock.now() + self._patience, self._connect()
        for tries in count(1):
            text = rewrite(seen)
            line = b"%.6f %s" % (now + ahead, text)
            version = checksum(line)
            old = self._run(_SWAP, 1, _PREFIX + name, seen.version, b"%s %s" % (version, line))
            if old[:8] == seen.version:
                return Found(version, text, now)
            if tries >= _FEWEST_TRIES and clock.now() > give_up_at:
                break
            seen = self._found(old)
        raise TimeoutError("other processes kept writing first")

    def names(self) -> list[str]:
        keys = self._client.scan_iter(_PREFIX + "*", count=1000)
        return [key.decode(errors="replace").removeprefix(_PREFIX) for key in keys]

    def _connect(self) -> float:
        """It is done on a worker, as a socket's timeout covers neither DNS nor a whole greeting."""
        if self._ahead is not None:
            return self._ahead
        outcome: Mailbox[Any] = Mailbox()

        def connect() -> None:
            try:
                outcome.put(self._client.time())
            except Exception as error:
                outcome.put(error)

        asked = clock.now()
        workers.get().run(connect)
        time = outcome.get(self._patience) or TimeoutError("it did not answer in time")
        if isinstance(time, Exception):
            raise time
        return self._set_clock(time, asked)

    def _run(self, *script: object) -> Any:
        ahead, self._ahead = self._ahead, None  # and so it stays, if this fails
        result = self._client.eval(*script)
        self._ahead = ahead
        return result

    def _set_clock(self, time: Any, asked: float) -> float:
        """The server read its clock between `asked` and now, which narrows the difference down."""
        theirs = int(time[0]) + int(time[1]) / 1e6
        self._ahead = min(max(self._ahead or 0, theirs - clock.now()), theirs - asked)
        return self._ahead

    def _found(self, value: bytes) -> Found:
        version, line = value[:8], value[9:]
        if version != checksum(line):
            return Found(version)
        written, text = line.split(b" ", 1)
        # A record from the future shows that the server's clock has been put back.
        return Found(version, text, min(float(written) - (self._ahead or 0), clock.now()))
