"""Which rows a run would buy a second time, and why. A large rebuy has to be asked for."""

from collections.abc import Sequence
from itertools import chain

from .._base.reply import Json
from .inputs.checked import AUTOMATIC, Inputs
from .settings import Settings
from .stored.join import Join, Standing
from .stored.journal import Journal
from .stored.records import validated

_FEW = 100
_SHARE = 1 / 4


class Rebuy:
    def __init__(
        self,
        places: Sequence[int],
        inputs: Inputs,
        join: Join,
        journal: Journal,
        settings: Settings,
        description: Json,
    ) -> None:
        """`places` are those that the run would send, and `description` is of its settings."""
        self._settings, self._description = settings, description
        outdated = _outdated(inputs, join, journal)
        # A row that has since failed with today's request was let through by an earlier run.
        self.places = [p for p in places if outdated[p] and not join.standings[p]]
        self.answered = sum(map(join.standings.count, (Standing.ANSWERED, Standing.PENDING)))
        self.answered += sum(bool(outdated[place]) for place in join.places(Standing.OPEN))
        self.is_large = len(self.places) > max(_FEW, self.answered * _SHARE)
        earlier = [outdated[place] for place in join.unanswered() if outdated[place]]
        sample = earlier[:: len(earlier) // _FEW + 1]
        #: The settings and the answer that some of those rows had.
        self._before = [
            (journal.settings(entry.settings), journal.record(entry.number))
            for entry in map(journal.entry, sample)
            if entry
        ]

    @property
    def changes_the_model(self) -> bool:
        models = {(settings or answer).get("model") for settings, answer in self._before}
        return bool(models) and self._description["model"] not in models

    def causes(self) -> str:
        """Words that follow "because"."""
        found = {cause: None for before in self._before for cause in self._causes_of(*before)}
        return ", and ".join(found)

    def _causes_of(self, settings: Json | None, answer: Json) -> list[str]:
        today = self._description
        before = settings or today | {"model": answer.get("model")}
        changed = [name for name in {**before, **today} if before.get(name) != today.get(name)]
        if changed:
            model = f"the model changed from {before['model']!r} to {today['model']!r}"
            names = {"output": "the output type or schema", "system": "the system prompt"}
            return [model if n == "model" else f"{names.get(n, n)} changed" for n in changed]
        if self._settings.could_go_further(answer):
            return ["max_tokens is higher than the limit that cut them"]
        shape = self._settings.request.output
        if shape and "text" in answer and validated(answer, shape) is None:
            return ["the output type now rejects them"]
        return ["their prompts changed" if settings else "their prompts or the settings changed"]


def _outdated(inputs: Inputs, join: Join, journal: Journal) -> Sequence[int]:
    """By place: the number of the answer that the row had before a change, or 0.

    Nothing links an edited row without an id to its answer. So if no row has an answer any more,
    such rows are taken to be the earlier ones, edited.
    """
    outdated = join.outdated[:]
    if Standing.ANSWERED not in join.standings and Standing.PENDING not in join.standings:
        places = (place for key, place in inputs.places.items() if key.startswith(AUTOMATIC))
        entries = chain(journal.entries("pending"), journal.entries("answer"))
        earlier = (entry.number for entry in entries if entry.owner.startswith(AUTOMATIC))
        for place, number in zip(places, earlier, strict=False):
            outdated[place] = outdated[place] or number
    return outdated
