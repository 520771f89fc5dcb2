"""Which rows a run would buy a second time, and why. A large rebuy has to be asked for."""

from collections.abc import Sequence

from .._base.reply import Json
from .join import Join, Standing
from .journal import Journal
from .records import validated
from .settings import Settings

_FEW = 100
_SHARE = 1 / 4


class Rebuy:
    def __init__(
        self,
        places: Sequence[int],
        join: Join,
        journal: Journal,
        settings: Settings,
        description: Json,
    ) -> None:
        """`places` are those that the run would send, and `description` is of its settings."""
        self._settings, self._description = settings, description
        # A row that has since failed with today's request was let through by an earlier run.
        self.places = [p for p in places if join.outdated[p] and not join.standings[p]]
        self.answered = sum(map(join.standings.count, (Standing.ANSWERED, Standing.PENDING))) + sum(
            bool(join.outdated[place]) for place in join.places(Standing.OPEN)
        )
        self.is_large = len(self.places) > max(_FEW, self.answered * _SHARE)
        earlier = [join.outdated[place] for place in places if join.outdated[place]]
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
