"""What a round may still spend. A batch's spending cannot be watched, so it is checked first."""

import json
from itertools import islice
from math import inf

from ..._base.reply import Usage
from ..bill import USUAL_ANSWER
from ..report import Stop
from ..settings import tokens_written
from ..work import Work
from .submissions import Submission

_ANSWERS_READ = 2000
# With neither max_tokens nor an answer to go by, this share of a budget buys a first sample.
_SAMPLE_SHARE = 0.1


def committed(batches: list[Submission]) -> tuple[int, float]:
    """The tokens and the cost that these batches have used, or may yet use."""
    tokens = sum(b.expected_tokens if b.is_open else b.tokens for b in batches)
    return tokens, sum(b.expected_cost if b.is_open else b.cost for b in batches)


class Allowance:
    """Sets money aside for the rows of one batch, as if each had the longest answer."""

    def __init__(
        self,
        work: Work,
        earlier: list[Submission],
        token_budget: int | None,
        max_cost: float | None,
    ) -> None:
        self._price = work.settings.primary.price(half=True)
        self._budgets = (
            inf if token_budget is None else token_budget,
            inf if max_cost is None else max_cost,
        )
        self._before = committed(earlier)
        longest = work.settings.request.max_tokens or _longest_answer(work)
        # If no row has an answer yet, go by what the rows that failed were billed.
        longest = longest or max((batch.tokens // batch.rows for batch in earlier), default=0)
        self._output, self._is_guess = longest or USUAL_ANSWER, not longest
        #: What is set aside for this batch.
        self.input_tokens, self.tokens, self.cost = 0, 0, 0.0
        self._is_first = not any(batch.is_open for batch in earlier)

    def take(self, input_tokens: int) -> Stop | None:
        """Set aside what a row may use, or name the budget that forbids it."""
        tokens = self.tokens + input_tokens + self._output
        cost = self.cost + (self._price(Usage(input_tokens, self._output)) or 0)
        share = _SAMPLE_SHARE if self._is_guess and not self._is_first else 1
        if self._before[0] + tokens > self._budgets[0] * share:
            return "token_budget"
        if round(self._before[1] + cost, 12) > self._budgets[1] * share:
            return "max_cost"
        self.tokens, self.cost, self._is_first = tokens, cost, False
        self.input_tokens += input_tokens
        return None


def _longest_answer(work: Work) -> int:
    """The tokens in the longest recent answer to today's settings, or 0 if there is none."""
    latest = islice(work.journal.entries("answer"), _ANSWERS_READ)
    records = (json.loads(e.record) for e in latest if e.settings == work.settings_number)
    return max((tokens_written(r) or len(r["text"]) // 4 + 1 for r in records), default=0)
