"""A tool call as it arrives, and how its arguments are read."""

import json
import re
from dataclasses import dataclass, field
from itertools import pairwise

from ..._base.reply import Json
from ..values import json_safe, parse_json

#: Deeper arguments would overflow the stack of code that copies, stores or sends them.
MAX_DEPTH = 100

_ESCAPE = re.compile(r"\\.", re.DOTALL)
_SPACE = re.compile(r"\s*")


@dataclass(slots=True, eq=False)
class PendingCall:
    """A tool call whose arguments may still be coming."""

    id: str
    name: str
    #: The id that the provider gave it, which may be empty or shared with another call.
    given_id: str
    #: Its place among the calls that the caller has been told of, or None if it is held back.
    index: int | None = None
    pieces: list[str] = field(default_factory=list)
    #: The arguments came as ``{}``, which some servers send before the real ones.
    has_placeholder: bool = False
    #: A second object has begun after the first. It is not delivered.
    is_repeating: bool = False
    #: The provider said that more arguments would follow, and none has closed them yet.
    unfinished: bool = False
    # Where `is_closed` stopped, so that it looks at each piece once.
    _scanned: int = 0
    _depth: int = 0
    _in_string: bool = False

    @property
    def has_arguments(self) -> bool:
        return bool(self.pieces) or self.has_placeholder

    def is_closed(self) -> bool:
        """Whether the pieces so far end with the brace that closes the arguments."""
        if not self.pieces or not self.pieces[-1].rstrip().endswith("}"):
            return False
        parts = _ESCAPE.sub("", "".join(self.pieces[self._scanned :])).split('"')
        outside = "".join(parts[self._in_string :: 2])
        self._depth += outside.count("{") - outside.count("}")
        self._in_string ^= len(parts) % 2 == 0
        self._scanned = len(self.pieces)
        return not (self._depth or self._in_string)

    def replace(self, arguments: str) -> None:
        """Put the provider's final copy of the arguments in place of the pieces."""
        self.pieces = [arguments]
        self._scanned, self._depth, self._in_string = 0, 0, False

    def arguments(self, *, absent_is_empty: bool = True) -> Json | None:
        """The arguments, or None if they are broken or can be read in more than one way."""
        values = _values_in("".join(self.pieces))
        if values is None and all(b.startswith(a) for a, b in pairwise(self.pieces)):
            values = _values_in(self.pieces[-1])  # each piece held all the arguments so far
        if values is None or self.unfinished:
            return None
        if len(values) == 1 and isinstance(values[0], str):  # they were encoded twice
            values = _values_in(values[0]) or values
        real = [value for value in values if value not in (None, {})]
        if not real:
            return {} if absent_is_empty or self.has_placeholder or {} in values else None
        if not isinstance(real[0], dict):
            return None
        safe: Json = json_safe(real[0], MAX_DEPTH)
        return safe if all(value == safe for value in real) else None


def _values_in(text: str) -> list[object] | None:
    """The JSON values that `text` holds, one after another, or None if it holds anything else."""
    try:
        return [parse_json(text)]
    except ValueError:
        pass
    values, at, decode = [], 0, json.JSONDecoder().raw_decode
    try:
        while (space := _SPACE.match(text, at)) and space.end() < len(text):
            value, at = decode(text, space.end())
            values.append(value)
    except (ValueError, RecursionError):
        return None
    return values


def distinct(calls: list[PendingCall]) -> list[PendingCall]:
    """`calls` without any that repeats the id, the name and the arguments of an earlier one."""
    if len({call.given_id for call in calls}) == len(calls):
        return calls
    first: dict[object, PendingCall] = {}
    for call in calls:
        arguments = call.arguments() if call.given_id else None
        text = json.dumps(arguments, sort_keys=True)
        first.setdefault(call if arguments is None else (call.given_id, call.name, text), call)
    return list(first.values())
