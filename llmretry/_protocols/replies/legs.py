"""An answer that takes several requests. Each request is one leg of it.

Gemini may stop at a limit for one request, and give a token. The same request with that token added
gets the rest. A token may also come in mid-stream, and then it can mend a stream that is cut.
"""

from typing import NamedTuple

from ..._base.reply import Json, Usage

#: A leg may be all hidden reasoning. More such legs in a row than this are going nowhere.
MOST_IDLE_LEGS = 3


class Checkpoint(NamedTuple):
    """A place in an answer from which the server can go on."""

    #: The fields that a request needs in its body to go on from here.
    fields: Json
    #: The answer up to here, as the server sent it in every leg.
    parts: list[Json]
    #: Whether the leg had output before this place.
    is_progress: bool


class Legs(NamedTuple):
    """The legs of an answer that have ended."""

    latest: Checkpoint
    usage: Usage
    #: The `Checkpoint.fields` of every leg.
    used: tuple[Json, ...]
    #: How many of the last legs had no output.
    idle: int


def with_leg(legs: Legs | None, end: Checkpoint, usage: Usage) -> Legs | None:
    """`legs` and one more, or None if the server is going round in circles."""
    before = legs or Legs(end, Usage(), (), 0)
    idle = 0 if end.is_progress else before.idle + 1
    if end.fields in before.used or idle > MOST_IDLE_LEGS:
        return None
    return Legs(end, before.usage + usage, (*before.used, end.fields), idle)
