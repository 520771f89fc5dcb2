"""Which tool call a Chat delta belongs to. Gateways omit, repeat and reuse both id and index."""

from ..._base.errors import LLMError
from ..._base.reply import Json
from ..replies.builder import ReplyBuilder
from ..replies.calls import PendingCall
from ..replies.decoder import cannot_return, nameless_call


class CallDeltas:
    def __init__(self, builder: ReplyBuilder) -> None:
        #: The fields that must go back on each call, by its id.
        self.extras: dict[str, Json] = {}
        self._builder = builder
        self._by_index: dict[object, PendingCall] = {}
        self._by_id: dict[tuple[object, object], PendingCall] = {}  # by (id, index), (id, None)
        self._unnamed: dict[object, tuple[object, list[object]]] = {}  # id, arguments by index
        self._custom: str | None = None  # the first call of a tool that takes free text

    def add(self, delta: Json) -> None:
        function = delta.get("function") or {}
        call_id, index = delta.get("id"), delta.get("index")
        name, arguments = function.get("name"), function.get("arguments")
        if not function and (custom := delta.get("custom")):
            self._custom = self._custom or f"custom tool call {custom.get('name')!r}"
            self._builder.progress.other_output()
            return
        call = self._by_index.get(index)
        if name or call_id or call is None:
            call = self._continued_call(call_id, index, name, arguments)
        if call:
            if name:
                self._builder.continue_name(call, name)
                if index is not None:
                    self._by_index[index] = call
            self._builder.arguments(call, arguments)
        elif name or call_id or arguments:
            call = self._new_call(call_id, index, name, arguments)
        if call and (extra := delta.get("extra_content")):
            self.extras[call.id] = {"extra_content": extra}

    def add_whole(self, calls: list[Json]) -> None:
        """Take the calls of a message. If calls have come before, it may be repeating them."""
        known = len(self._builder.calls)
        if known:
            calls = [c for c in calls if c.get("id") and (c["id"], None) not in self._by_id]
        for number, call in enumerate(calls, known):
            self.add(call | {"index": ("whole", number)})

    def fault(self) -> LLMError | None:
        if self._custom:
            return cannot_return(self._custom)
        return nameless_call() if self._unnamed else None

    def _continued_call(
        self, call_id: object, index: object, name: object, arguments: object
    ) -> PendingCall | None:
        """The call that a delta adds to, or None if it begins a new one."""
        at_index, calls = self._by_index.get(index), self._builder.calls
        if index in self._unnamed:
            return None
        if name and index is not None and at_index is None:
            # A call may be announced at one index, and get its arguments at the next.
            known = self._by_id.get((call_id, None)) if call_id else None
            is_waiting = known and not known.pieces and (known.has_placeholder or arguments)
            return known if known and is_waiting and known.name == name else None
        is_bare = at_index and at_index.given_id and not at_index.has_arguments
        if is_bare and not call_id and index is not None:
            return at_index  # a different name here is the next piece of its name
        if call_id:
            known = self._by_id.get((call_id, index)) or self._by_id.get((call_id, None))
            if known and name and name != known.name:
                return None
            return known or (None if name else at_index)
        call = at_index or (calls[-1] if calls else None)
        if not (call and name):
            return call
        opens = isinstance(arguments, dict) or str(arguments).startswith("{")
        is_full = call.is_closed() or (index is None and call.has_placeholder and not call.pieces)
        return None if name != call.name or (opens and is_full) else call

    def _new_call(
        self, call_id: object, index: object, name: str | None, arguments: object
    ) -> PendingCall | None:
        """Open a call or, if its name has yet to come, keep what has."""
        first_id, pieces = self._unnamed.pop(index, (None, []))
        call_id = first_id or call_id
        pieces.append(arguments)
        if not name:
            self._unnamed[index] = call_id, pieces
            return None
        call = self._builder.call(call_id, name)
        self._by_index[index] = self._by_id[call_id, index] = self._by_id[call_id, None] = call
        for piece in pieces:
            self._builder.arguments(call, piece)
        return call
