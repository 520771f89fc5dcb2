"""The two ways in which a Chat server's ``content`` is not simply the next piece of the answer."""

from collections.abc import Callable
from typing import Literal

from ..._base.errors import ProtocolError
from ..replies.builder import ReplyBuilder
from ..replies.repeats import adds_new_text, check_for_repeats

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """Sends a leading ``<think>…</think>`` to the reasoning, wherever the pieces split it."""

    def __init__(self, builder: ReplyBuilder) -> None:
        #: Takes the next piece of content. It becomes `builder.text` once the answer has begun.
        self.add: Callable[[str], object] = self._before
        #: The content that came before the answer, tags included.
        self.head: list[str] = []
        self.found = False
        self._builder = builder
        self._held = ""  # what may be the start of a tag

    def flush(self) -> None:
        """No more is expected, so what was held back is not a tag."""
        if self.found:
            self._builder.reasoning(self._held)
            self._held = ""
        elif self._held:
            self._pass_on()

    def _before(self, piece: str) -> None:
        self.head.append(piece)
        start = self._held + piece if self._held else piece.lstrip()
        if start.startswith(_OPEN):
            self.found, self.add, self._held = True, self._inside, ""
            self._builder.progress.begin_work()  # the tag alone shows that the model has begun
            self._builder.progress.end_work()
            self._think(start.removeprefix(_OPEN))
        elif _OPEN.startswith(start):
            self._held = start
        else:
            self._pass_on()

    def _pass_on(self) -> None:
        self.add, self._held = self._builder.text, ""
        for piece in self.head:
            self.add(piece)
        self.head.clear()

    def _inside(self, piece: str) -> None:
        self.head.append(piece)
        self._think(self._held + piece)

    def _think(self, text: str) -> None:
        thought, closed, rest = text.partition(_CLOSE)
        at = -1 if closed else thought.rfind("<", -len(_CLOSE))
        self._held = thought[at:] if at >= 0 and _CLOSE.startswith(thought[at:]) else ""
        self._builder.reasoning(thought.removesuffix(self._held))
        if closed:
            check_for_repeats(self.head)
            self.add = self._after
            self.head[-1] = self.head[-1].removesuffix(rest)
            self._after(rest)

    def _after(self, piece: str) -> None:
        """Skip the whitespace between the closing tag and the answer."""
        answer = piece.lstrip()
        self.head.append(piece.removesuffix(answer))
        if answer:
            self.add = self._builder.text
            self.add(answer)


class MessageTexts:
    """Reads a stream that sends its text under ``message`` instead of ``delta``.

    Some such servers send pieces, and others send all the text so far. While the texts could be
    either, as "1" and "10" could, they are held back.
    """

    def __init__(self, tags: ThinkTags) -> None:
        self._tags = tags
        self._form: Literal["pieces", "cumulative"] | None = None
        self._texts: list[str] = []  # the last text that was passed on, then those held back

    def add(self, text: str) -> None:
        texts = self._texts
        if self._form == "pieces" or not texts:
            self._texts = [text]
            self._tags.add(text)
        elif text.startswith(texts[-1]):
            texts.append(text)
            if self._form or _is_all_so_far(texts[0], text):
                self._catch_up()
        elif self._form:
            raise _ambiguous()
        else:
            self._form = "pieces"
            for piece in (*texts[1:], text):
                self._tags.add(piece)
            self._texts = [text]

    def flush(self) -> None:
        first, *held = self._texts or [""]
        if held == [first] and len(first.strip()) > 3:  # the whole text again, as a summary
            self._catch_up()
        elif held:
            raise _ambiguous()

    def _catch_up(self) -> None:
        self._form = "cumulative"
        self._tags.add(self._texts[-1].removeprefix(self._texts[0]))
        del self._texts[:-1]


def _is_all_so_far(first: str, text: str) -> bool:
    """Whether `text` begins with `first` by more than chance, as short words and numbers can."""
    is_long = len(text.strip()) > 2 and not text.strip().isdigit()
    return is_long and not first.isspace() and adds_new_text(first, text)


def _ambiguous() -> ProtocolError:
    return ProtocolError(
        "The stream sends its text under 'message', and does not show whether each is a piece "
        "or all the text so far. Use streaming=False."
    )
