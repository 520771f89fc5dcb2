"""What a benchmark asks its server for. The order travels in the base URL."""

import json
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import cycle, islice

WORDS = (" The", " river", " bends", ",", " and", " a", " café", " stands", " there", ".\n")
#: A token that the server replaces with its monotonic clock, in nanoseconds, as it sends it.
STAMP = "#" * 20


@dataclass(frozen=True)
class Answer:
    #: How many tokens or, for JSON, how many records.
    size: int
    #: "words", "stamps", "blob" (one token of `size` bytes), "json" or "call".
    kind: str = "words"
    #: Seconds between tokens.
    gap: float = 0
    streamed: bool = True
    #: Go silent after the tokens, until the client hangs up.
    stalls: bool = False
    #: The server refuses a request of fewer bytes, so that an upload is checked too.
    least_upload: int = 0
    #: Whether the headers state rate limits in full, as the vendors' own do. None is ever reached.
    states_limits: bool = False

    @cached_property
    def tokens(self):
        if self.kind == "words":
            return list(islice(cycle(WORDS), self.size))
        if self.kind == "stamps":
            return [STAMP] * self.size
        if self.kind == "blob":
            return ["river " * (self.size // 6)]
        text = json.dumps(self.value)
        return [text[start : start + 8] for start in range(0, len(text), 8)]

    @cached_property
    def text(self):
        return "".join(self.tokens)

    @cached_property
    def value(self):
        return {"rivers": [{"name": f"River {n}", "km": n} for n in range(self.size)]}

    def to_path(self):
        return json.dumps(astuple(self)).encode().hex()

    @classmethod
    def from_path(cls, path):
        return cls(*json.loads(bytes.fromhex(path)))
