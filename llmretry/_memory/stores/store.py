"""What a store has to supply."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol
from zlib import crc32

#: Seconds for which a store may keep its caller waiting. After that it raises.
PATIENCE = 0.08
#: Seconds after which a record that nobody has written expires.
LIFETIME = 86_400
#: Records of another format have another prefix, so that two releases can run side by side.
PREFIX = "llmretry-1"


class Found(NamedTuple):
    #: Differs with each write. It is empty if there is no record.
    version: bytes = b""
    text: bytes = b""
    #: When it was written, on this process's clock. Its times are counted from then.
    written: float = 0.0


def checksum(line: bytes) -> bytes:
    """A record is stored after its checksum. As it holds its time, that is also its version."""
    return b"%08x" % crc32(line)


class Store(Protocol):
    """It is used by one thread at a time, and may raise any exception."""

    #: Where it is, with no password.
    address: str

    def read(self, names: Sequence[str]) -> list[Found]: ...

    def update(
        self, name: str, seen: Found, rewrite: Callable[[Found], bytes], now: float
    ) -> Found:
        """Replace a record in one step, and return the new one.

        `seen` is what it probably holds. `rewrite` may be called more than once, and gives a text
        whose times are counted from `now`.
        """

    def names(self) -> list[str]: ...
