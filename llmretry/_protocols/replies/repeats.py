"""Text that a server sends more than once.

A model may repeat itself too, and refusing its answer would be worse than letting a server's
repeat through. So the checks here need evidence that no real answer gives, all within one block.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import dropwhile, pairwise

from ..._base.errors import ProtocolError

#: No word or number is longer than this. It stands in for spaces in languages that have none.
_LONGEST_WORD = 20


def unseen(pieces: Iterable[str], whole: str) -> str | None:
    """What `whole` has after the `pieces` that came before it, or None if it begins otherwise."""
    at = 0
    for piece in pieces:
        if not whole.startswith(piece, at):
            return None
        at += len(piece)
    return whole[at:]


def adds_new_text(earlier: str, later: str) -> bool:
    """Whether `later`, which begins with `earlier`, goes on with something other than a repeat.

    "The sky" after "The" does. "ha ha h" after "ha " does not.
    """
    return not (earlier + later).startswith(later)


def check_for_repeats(block: Sequence[str]) -> None:
    """Raise if the pieces of one block of text show that the server sent some of it again."""
    if len(block) < 3 or not _has_several_words(block[-1]):
        return
    if _is_cumulative(block) or _ends_with_a_copy(block):
        raise ProtocolError(
            "A piece of the stream repeats all the text before it. "
            "Set the server to send only what is new, or use streaming=False."
        )


def _has_several_words(piece: str) -> bool:
    """Single tokens often extend each other by chance, as "1", "10" and "100" do."""
    return len(piece.strip()) > _LONGEST_WORD or bool(re.search(r"[^\W\d]\W* \w", piece.strip()))


def _is_cumulative(block: Sequence[str]) -> bool:
    """Whether every piece begins with the whole of the one before, and two of them add to it."""
    additions = 0
    for earlier, later in pairwise(dropwhile(str.isspace, filter(None, block))):
        earlier = earlier.rstrip("\ufffd")  # half a character, which the next piece completes
        if not later.startswith(earlier):
            return False
        additions += adds_new_text(earlier, later)
    return additions >= 2


def _ends_with_a_copy(block: Sequence[str]) -> bool:
    """Whether the last piece alone is all that came before it in three or more different pieces.

    A model that says something twice puts a space or a line break between the two.
    """
    last = block[-1]
    return last == last.strip() and unseen(block[:-1], last) == "" and len(set(block[:-1])) > 2
