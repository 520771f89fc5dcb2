"""The content of a reply as it arrives. Decoders write to a builder, which makes the events.

Whitespace before the first payload is held back, and delivered with it. Later whitespace is
delivered at once, but is no progress.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from zlib import crc32

from ..._base.errors import TruncatedStream
from ..._base.events import Payload, ReasoningDelta, TextDelta, ToolCallDelta, ToolCallStart
from ..requests.messages import made_up_id
from ..values import has_surrogate, json_safe, json_text
from .calls import PendingCall, distinct
from .endings import NORMAL, Ending, ending_of
from .progress import ReplyProgress


class ReplyBuilder:
    """Others read its attributes, and change them only through its methods."""

    def __init__(self, request_body: bytes, *, collect_events: bool) -> None:
        self.progress = ReplyProgress()
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[PendingCall] = []
        #: The provider's words, if it declined to answer.
        self.refusal: list[str] = []
        #: Output that a `Reply` has no place for, such as "audio".
        self.unsupported: str | None = None
        #: What the finish reason means, the provider's word for it, and any explanation.
        self.ending: Ending | None = None
        self.raw_finish_reason: str | None = None
        self.finish_details = ""
        #: The id that the body gives the answer. A header may give the request another.
        self.request_id: str | None = None
        self.served_model: str | None = None
        self._events: list[Payload] | None = [] if collect_events else None
        self._request_body: bytes | int = request_body
        self._call_names: dict[str, str] = {}  # by id
        self._announced = 0  # how many calls the caller has been told of
        self._held: list[PendingCall] = []  # a call that may be a repeat, and all after it
        self._placeholders: list[PendingCall] = []
        self._block_starts = [0]  # where in `texts` each block begins
        self._half = ""  # the first half of a surrogate pair

    def take(self) -> Sequence[Payload]:
        """Remove and return the events that have not been handed over."""
        if events := self._events:
            self._events = []
            return events
        return ()

    def identify(self, request_id: object, model: object) -> None:
        """Note the response's id and the model's name, where they are given."""
        if request_id and isinstance(request_id, str | int):
            self.request_id = json_safe(str(request_id))
        if model and isinstance(model, str):
            self.served_model = json_safe(model)

    def text(self, piece: str | None) -> str:
        """Add to the answer. Returns what was added."""
        if piece is None or not (piece if piece.isascii() else (piece := self._paired(piece))):
            return ""
        self.texts.append(piece)
        progress = self.progress
        if not progress.has_payload:
            self._hold_or_begin(piece)
            return piece
        if piece.isspace():
            progress.blank()
        else:
            progress.payload()
        if self._events is not None:
            self._events.append(TextDelta(piece))
        return piece

    def begin_block(self) -> None:
        """Note that the next text belongs to another block, message or part of the answer."""
        self._block_starts.append(len(self.texts))

    def blocks(self) -> Iterator[list[str]]:
        """The pieces of each block of text."""
        bounds = pairwise([*self._block_starts, len(self.texts)])
        return (self.texts[start:end] for start, end in bounds)

    def reasoning(self, piece: str | None) -> str:
        """Add to the visible reasoning. Returns what was added."""
        if not piece or not (piece.isascii() or (piece := self._paired(piece))):
            return ""
        self.thoughts.append(piece)
        if self.progress.has_payload:
            self._count(piece)
            self._emit(ReasoningDelta(piece))
        else:
            self._hold_or_begin(piece)
        return piece

    def correct_text(self, whole: str) -> None:
        """Take the provider's final copy of the text, after a piece was lost or doubled."""
        if self._events is not None:
            raise TruncatedStream(
                "The pieces of the answer do not add up to the provider's final copy of it. "
                "Check the gateway or proxy in between."
            )
        self.texts.clear()
        self.text(whole)

    def call(self, call_id: object, name: str) -> PendingCall:
        """Open a tool call. It gets an id of our making if it has none of its own."""
        if not isinstance(name, str):
            raise TypeError("a tool's name must be a string")
        name = json_safe(name)
        own_id = given_id = json_safe(str(call_id or ""))
        may_repeat = self._call_names.get(given_id) == name
        if not own_id or own_id in self._call_names:
            own_id = made_up_id(f"{self._seed()} {len(self._call_names)} {name}")
        self._call_names[own_id] = name
        call = PendingCall(own_id, name, given_id)
        self.calls.append(call)
        if not self.progress.has_payload:
            self._deliver_held_text()
        self.progress.payload(name)
        if may_repeat or self._held:
            self._held.append(call)
        else:
            self._announce(call)
        return call

    def continue_name(self, call: PendingCall, piece: str) -> None:
        """Add to a call's name. The event that announced the call had only its start."""
        call.name += json_safe(piece.removeprefix(call.name))
        self._call_names[call.id] = call.name

    def arguments(self, call: PendingCall, piece: object) -> None:
        """Add to a call's arguments: JSON text or, from some providers, the whole object."""
        if type(piece) is not str:
            if piece is None or piece == {}:
                return
            try:
                piece = json_text(piece)
            except RecursionError:
                call.unfinished = True
                return
        if not piece or not (piece.isascii() or (piece := self._paired(piece))):
            return
        if "{" in piece and (start := piece.strip()).startswith("{"):
            if start == "{}" and not call.pieces:
                if not call.has_placeholder:
                    call.has_placeholder = True
                    self._placeholders.append(call)
                return
            call.is_repeating = call.is_repeating or call.is_closed()
        call.pieces.append(piece)
        self._count(piece, call.name)
        if self._events is not None and call.index is not None and not call.is_repeating:
            self._events.append(ToolCallDelta(call.index, piece))

    def drop_calls(self) -> None:
        """Forget the calls so far, which the provider has withdrawn."""
        for call in self.calls:
            call.index = None
        self.calls, self._held, self._placeholders, self._announced = [], [], [], 0
        self.progress.end_call()

    def release_calls(self) -> None:
        """Deliver what was held back of the calls, now that no more of them is expected."""
        if self._held:
            kept = set(distinct(self.calls))
            self.calls = [call for call in self.calls if call in kept]
            for call in filter(kept.__contains__, self._held):
                self._announce(call)
        for call in self._placeholders:
            if call.index is not None and not call.pieces:
                self._emit(ToolCallDelta(call.index, "{}"))
        self._held, self._placeholders = [], []

    def refuse(self, words: object) -> None:
        if words:
            self.refusal.append(str(words))
            if not self.refusal[-1].isspace():
                self.progress.other_output()

    def cannot_hold(self, what: str) -> None:
        """Note output that a `Reply` has no place for."""
        self.unsupported = what
        self.progress.other_output()

    def finish(self, raw: object, ending: Ending | None = None, details: object = None) -> None:
        """Note a finish reason. `ending` is its meaning, if the decoder knows better than its word.

        Gateways add a "stop" of their own after the real reason, so a normal ending never
        replaces one that was not.
        """
        if not (ending := ending or ending_of(raw)):
            return
        if self.ending is None or self.ending in NORMAL or ending not in NORMAL:
            self.ending, self.raw_finish_reason = ending, json_safe(str(raw))
            self.finish_details = details if isinstance(details, str) else ""
        self.release_calls()
        self.progress.finish()

    def _seed(self) -> int:
        """A number that is the same for the same request, to make ids from."""
        if isinstance(self._request_body, bytes):
            self._request_body = crc32(self._request_body)
        return self._request_body

    def _count(self, piece: str, call: str | None = None) -> None:
        if piece.isspace():
            self.progress.blank()
        else:
            self.progress.payload(call)

    def _emit(self, event: Payload) -> None:
        if self._events is not None:
            self._events.append(event)

    def _announce(self, call: PendingCall) -> None:
        call.index = self._announced
        self._announced += 1
        self._emit(ToolCallStart(call.index, call.id, call.name))
        if call.pieces:
            self._emit(ToolCallDelta(call.index, "".join(call.pieces)))

    def _hold_or_begin(self, piece: str) -> None:
        self._count(piece)
        if self.progress.has_payload:
            self._deliver_held_text()

    def _deliver_held_text(self) -> None:
        if self.thoughts:
            self._emit(ReasoningDelta("".join(self.thoughts)))
        if self.texts:
            self._emit(TextDelta("".join(self.texts)))

    def _paired(self, piece: str) -> str:
        """Rejoin a character that a UTF-16 gateway split between two deltas."""
        if not has_surrogate(piece):
            return piece
        piece, self._half = self._half + piece, ""
        if "\ud800" <= piece[-1] <= "\udbff":
            piece, self._half = piece[:-1], piece[-1]
        return str(json_safe(piece))
