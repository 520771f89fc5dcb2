"""How much to put in a provider's queue, whose cap on enqueued tokens we are never told.

The room is in bytes, and has no bound until a batch is refused. A refusal shrinks it, and each
batch that runs widens it again, since other jobs come and go. It is filled with two batches, so
that when it has grown too far only the second is refused and the queue is not left idle.
"""

from ..._base.errors import LLMError, ProviderError, QuotaExceeded


def is_lack_of_room(error: LLMError) -> bool:
    """OpenAI and Azure have a code for it. Gemini and Anthropic answer as for any other limit."""
    if not isinstance(error, ProviderError) or isinstance(error, QuotaExceeded):
        return False
    return error.code == "token_limit_exceeded" or error.status in (413, 429)


def after_refusal(room: int | None, ahead: int, size: int) -> int:
    """A batch of `size` did not fit behind `ahead` bytes of our own, which did."""
    fits = max(ahead, (ahead + size) // 2)
    return fits if room is None else min(room, fits)


def after_success(room: int | None, size: int) -> int | None:
    return None if room is None else room + size


def next_size(room: int | None, enqueued: int, most: int) -> int | None:
    """The most bytes for the next batch, or None to wait."""
    if room is None:
        return most
    size = min(room // 2, most)
    return size if not enqueued or enqueued + size <= room else None
