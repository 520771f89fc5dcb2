"""Whether the latest 429s are more than chance.

Some gateways refuse a share of requests however slowly they come, so slowing down gains nothing.
A limit that has been reached refuses most requests. This is a CUSUM test between the two: each
refusal adds evidence for a limit, and each accepted request takes some away. Refusals whose
evidence fades were *strays*, and the more strays there are, the less the next refusal counts.
"""

from math import log

#: A limit is believed once it is a thousand times likelier than chance.
_PROOF = log(1000)
#: The share of requests that a limit is expected to refuse. Chance refuses half that at most.
_LIMIT_SHARE = 0.6
#: Until more is known, one request in this many is expected to be a stray.
_STRAY_EVERY = 40


class Chance:
    def __init__(self) -> None:
        #: The number of the newest request that was refused.
        self._newest = 0
        self._evidence = 0.0
        #: How many refusals make up that evidence, and whether a limit has accounted for them.
        self._refusals, self._is_explained = 0, False
        #: The strays and the requests of late. Older ones count for less and less.
        self._strays = self._requests = 0.0

    @property
    def is_ruled_out(self) -> bool:
        """Whether there is proof of a limit. With no strays, three refusals in a row are proof."""
        return self._evidence > _PROOF

    @property
    def is_likely(self) -> bool:
        """Whether strays are so common that a single refusal means nothing."""
        return self._strays >= 2 and self._stray_share > 2 / _STRAY_EVERY and not self.is_ruled_out

    @property
    def _stray_share(self) -> float:
        return min((self._strays + 1) / (self._requests + _STRAY_EVERY), _LIMIT_SHARE / 2)

    def refused(self, number: int) -> None:
        """Weigh the refusal of request `number`. Those sent since the last one were accepted."""
        accepted = max(number - self._newest - 1, 0)
        self._newest = max(self._newest, number)
        memory = 5 * _STRAY_EVERY
        fade = (1 - 1 / memory) ** accepted
        self._strays *= fade
        self._requests = self._requests * fade + (1 - fade) * memory
        self._evidence -= accepted * log((1 - self._stray_share) / (1 - _LIMIT_SHARE))
        if self._evidence <= 0 or (accepted and self._is_explained):
            self._strays += self._refusals
            self._requests += self._refusals
            self._evidence, self._refusals, self._is_explained = 0, 0, False
        self._refusals += 1
        weight = log(_LIMIT_SHARE / max(self._stray_share, 1 / _STRAY_EVERY))
        self._evidence = min(self._evidence + weight, _PROOF + 1)

    def explained(self) -> None:
        """A limit accounts for the latest refusals, so they were not strays."""
        self._refusals, self._is_explained = 0, True

    def forget(self) -> None:
        """The latest refusals are too old to count as evidence."""
        self._evidence, self._refusals = 0, 0
