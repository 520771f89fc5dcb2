"""Text that a server sends more than once."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from ..._base.errors import ProtocolError

#: A piece that is longer than this does not repeat the ones before it by chance.
_LONG = 12


def unseen(pieces: Iterable[str], whole: str) -> str | None:
    """What `whole` has after the `pieces` that came before it, or None if it begins otherwise."""
    at = 0
    for piece in pieces:
        if not whole.startswith(piece, at):
            return None
        at += len(piece)
    return whole[at:]


def is_cumulative(pieces: Sequence[str]) -> bool:
    """Whether each piece holds all the text so far, beyond what chance would explain."""
    if not all(b.startswith(a) for a, b in pairwise(filter(str.strip, pieces))):
        return False
    steps = [piece for piece in dict.fromkeys(map(str.strip, pieces)) if piece]
    if len(steps) < 2 or _is_pattern(steps[0], steps[-1]):
        return False
    return len(steps) > 2 or len(steps[0]) > 3 or " " in steps[-1]


def check_for_repeats(pieces: Sequence[str]) -> None:
    """Raise if joining the pieces would repeat text."""
    if len(pieces) < 2:
        return
    # A tag or half a character can spoil the first pieces, so the last ones count by themselves.
    ends_cumulative = len(pieces) > 2 and len(pieces[-3]) > _LONG and is_cumulative(pieces[-3:])
    *before, last = pieces
    is_summed_up = len(last) > _LONG and unseen(before, last) == "" and len(set(before)) > 1
    if ends_cumulative or is_summed_up or is_cumulative(pieces):
        raise ProtocolError(
            "A piece of the stream repeats all the text before it. "
            "Set the server to send only what is new, or use streaming=False."
        )


def _is_pattern(unit: str, text: str) -> bool:
    """Whether `text` is only `unit` over and over, as "ha ha h" is for "ha"."""
    return unit.startswith(text.replace(unit, "").strip())
