"""Sending in a user's tests, under ``responses`` or vcrpy.

``responses`` replaces the adapter's ``send``, which every request passes through anyway.

vcrpy swaps the connection class of urllib3's pools for a stub, which replays a response or makes
a real connection and records it. Our pools have a class of their own, and would go live. So inside
a cassette each request gets a new pool that uses the stub, and nothing outlives the cassette.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool

from ..._base.threads import PerProcess

# Older versions of vcrpy lift their patches from the whole process while a stub is made, connects
# or sends. A request from another thread would then go live, so requests take turns at that.
_turn = PerProcess(lambda: threading.Lock())


def in_cassette() -> bool:
    # This is a patch that vcrpy never lifts until the cassette ends.
    return "vcr" in sys.modules and hasattr(HTTPConnectionPool._get_conn, "__wrapped__")


def in_recorder() -> bool:
    return in_cassette() or getattr(HTTPAdapter.send, "__module__", "") == "responses"


def refuse_to_go_live() -> None:
    """For a request that was begun under a recorder, which may have ended before the worker ran."""
    if not in_recorder():
        # Not an LLMError, which would be followed by a live retry or fallback.
        raise RuntimeError(
            "The cassette or mock ended before this request was sent. Read the stream inside it."
        )


@contextmanager
def through_cassette(pool: Any) -> Iterator[None]:
    """Put a new pool under the cassette, for the one request that is sent in the block."""
    with ExitStack() as turn:

        class Live(pool.ConnectionCls):  # type: ignore[misc]
            """What the stub records from. It is our kind, so that a deadline can shut it."""

            def getresponse(self) -> Any:
                turn.close()  # others need not wait for the answer
                return super().getresponse()

        turn.enter_context(_turn.get())
        stub = super(type(pool), pool).ConnectionCls  # what urllib3's own pools now use
        if hasattr(stub, "cassette"):  # or else some other library has patched urllib3
            pool.ConnectionCls = type(stub.__name__, (stub,), {"_baseclass": Live})
        else:
            turn.close()
        pool.retire()
        yield
