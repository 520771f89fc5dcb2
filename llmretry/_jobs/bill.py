"""What a run has spent, what it may still spend, and what some rows would cost."""

import json
import random
from collections.abc import Sequence
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from .._base.errors import ConfigError, LLMError
from .._base.reply import Reply, Usage, cost_of
from .._call.model import Model
from .._protocols.requests.estimate import estimate_tokens
from .._providers.prices import Prices
from .inputs.checked import InputRow, Spool
from .report import BatchReport, Stop, money, tokens
from .settings import Settings, tokens_written
from .stored.journal import Journal

# An estimate builds the requests of at most this many rows, and reads this many stored answers.
_SAMPLE = 2000
#: How many tokens an answer is taken to have, with no stored answer and no max_tokens to go by.
USUAL_ANSWER = 300
# Without max_tokens, at least this many tokens of output are set aside for a call in flight.
_LONG_ANSWER = 2000


class Forecast(NamedTuple):
    usage: Usage
    cost: float | None
    #: What the number of output tokens rests on.
    basis: str

    def __str__(self) -> str:
        price = "at an unknown price" if self.cost is None else f"for about {money(self.cost)}"
        return f"about {tokens(self.usage)} ({self.basis}), {price}"


class _Booking(NamedTuple):
    """What is set aside for a call in flight."""

    estimated_input: int
    tokens: int
    cost: float


class Bill:
    """A row is sent only if the budget covers it beside all that is spent or in flight."""

    def __init__(
        self,
        models: Sequence[Model],
        settings: Settings,
        report: BatchReport,
        token_budget: int | None,
        max_cost: float | None,
    ) -> None:
        self._models, self._settings, self.report = models, settings, report
        self._token_budget, self._max_cost = token_budget, max_cost
        self._prices: list[Prices] = []
        for model in models if max_cost is not None else ():
            if model.prices is None:
                raise ConfigError(
                    f"max_cost needs the prices of {model.endpoint.model}. Give them to its client "
                    "as prices= (--prices), or install llmretry[prices] if they are list prices."
                )
            self._prices.append(model.prices)
        self._has_budget = token_budget is not None or max_cost is not None
        self._spent_tokens, self._spent_cost = 0, 0.0
        self._booked: dict[int, _Booking] = {}
        #: The most that a call's input has been above its estimate, and the longest output.
        self._excess = self._longest = 0
        self._examples = 0

    @property
    def has_room(self) -> bool:
        """Under a budget, a run widens slowly: each call that has shown its cost allows another."""
        return len(self._booked) < max(self._examples, 1)

    def book(self, place: int, row: InputRow) -> Stop | None:
        """Set aside the most that a row should cost, or name the budget that forbids it."""
        if not self._has_budget:
            return None
        estimate, cap = self._input_tokens(row), self._settings.request.max_tokens
        output = max(cap, self._longest) if cap else max(_LONG_ANSWER, 4 * self._longest)
        most = needed = self._booking(estimate, output, reasks=self._settings.request.reask)
        # Without a max_tokens that the budget could pay for, no amount is safe. The end of the
        # budget then goes one call at a time, so that only the last call can pass it.
        if not self._booked and (not cap or self._passed_by(most.tokens, most.cost)):
            needed = self._booking(estimate, self._longest, reasks=0)
        calls = [needed, *self._booked.values()]
        if spent := self._passed_by(
            self._spent_tokens + sum(call.tokens for call in calls),
            self._spent_cost + sum(call.cost for call in calls),
        ):
            return spent
        self._booked[place] = most
        return None

    def count(self, place: int | None, result: Reply | LLMError) -> None:
        """Put what a call used in the report, in place of what was set aside for it."""
        report, cost = self.report, cost_of(result.attempts)
        read = written = 0
        for attempt in result.attempts:
            before = report.usage_by_model.get(attempt.model, Usage())
            report.usage_by_model[attempt.model] = before + attempt.usage
            report.usage += attempt.usage
            report.estimated |= attempt.estimated
            billed = attempt.estimate or attempt.usage
            read, written = read + (billed.input_tokens or 0), written + (billed.output_tokens or 0)
        report.cost = None if cost is None or report.cost is None else report.cost + cost
        self._spent_tokens += read + written
        self._spent_cost += cost or 0
        if place is not None and (booking := self._booked.pop(place, None)):
            self._excess = max(self._excess, read - booking.estimated_input)
            self._longest = max(self._longest, written)
            self._examples += written > 0

    def assume_spent(self, spent_tokens: int, cost: float) -> None:
        """Count the budgets on from these amounts, which may include those of earlier runs."""
        self._spent_tokens, self._spent_cost = spent_tokens, cost

    def forecast(
        self, rows: Spool, places: Sequence[int], journal: Journal, *, half_price: bool = False
    ) -> Forecast:
        """What the primary model would charge for these rows."""
        cap = self._settings.request.max_tokens
        stored = (json.loads(e.record) for e in islice(journal.entries("answer"), _SAMPLE))
        if lengths := [*filter(None, map(tokens_written, stored))]:
            output, basis = round(fmean(lengths)), "with answers as long as the earlier ones"
            output = min(output, cap or output)
        elif cap:
            output, basis = cap, "if every answer reaches max_tokens"
        else:
            output, basis = USUAL_ANSWER, f"if an answer has {USUAL_ANSWER}"
        sample = random.Random(0).sample(places, min(len(places), _SAMPLE))
        inputs = [self._input_tokens(rows[place]) for place in sample]
        scale, prices = len(places) / max(len(sample), 1), self._models[0].prices
        is_half = half_price or self._settings.request.flex
        costs = (
            (prices and prices.cost(Usage(n, output), half_price=is_half)) or 0 for n in inputs
        )
        usage = Usage(round(sum(inputs) * scale), output * len(places))
        return Forecast(usage, sum(costs) * scale if prices else None, basis)

    def _input_tokens(self, row: InputRow) -> int:
        try:
            return estimate_tokens(self._models[0].body(self._settings.request_of(row)))
        except ConfigError:  # the row will fail without being sent
            return 0

    def _passed_by(self, all_tokens: int, cost: float) -> Stop | None:
        if self._token_budget is not None and all_tokens > self._token_budget:
            return "token_budget"
        is_too_dear = self._max_cost is not None and round(cost, 12) > self._max_cost
        return "max_cost" if is_too_dear else None

    def _booking(self, estimated_input: int, output: int, *, reasks: int) -> _Booking:
        """At the dearest model's prices, as any of them may answer."""
        # Each reask sends the prompt again, with the answers so far.
        read = sum(estimated_input + asked * output for asked in range(reasks + 1)) + self._excess
        written, is_flex = (reasks + 1) * output, self._settings.request.flex
        costs = (each.cost(Usage(read, written), half_price=is_flex) or 0 for each in self._prices)
        return _Booking(estimated_input, read + written, max(costs, default=0))
