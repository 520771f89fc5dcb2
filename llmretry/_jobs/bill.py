"""What a run has spent, what it may still spend, and what some rows would cost."""

import json
import random
from collections.abc import Sequence
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from .._base.errors import ConfigError, LLMError
from .._base.reply import Reply, Usage, usage_of
from .._call.model import Model
from .._providers.prices import known_prices
from .inputs.checked import InputRow, Spool
from .journal import Journal
from .report import BatchReport, Stop, money, tokens
from .settings import Settings, tokens_written

# An estimate builds the requests of at most this many rows, and reads this many stored answers.
_SAMPLE = 2000
# How many tokens an answer is taken to have, with no stored answer and no max_tokens to go by.
_USUAL_ANSWER = 300


class Forecast(NamedTuple):
    usage: Usage
    cost: float | None
    #: What the number of output tokens rests on.
    basis: str

    def __str__(self) -> str:
        price = "at an unknown price" if self.cost is None else f"for about {money(self.cost)}"
        return f"about {tokens(self.usage)} ({self.basis}), {price}"


class _Amount(NamedTuple):
    tokens: float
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
        for model in models if max_cost is not None else ():
            if known_prices(model.endpoint) is None:
                raise ConfigError(
                    f"max_cost needs the prices of {model.endpoint.model}. Give them to its client "
                    "as prices= (--prices), or install llmretry[prices] if they are list prices."
                )
        self._spent_tokens = 0
        #: For each row in flight: its estimated input tokens, and what is set aside for it.
        self._booked: dict[int, tuple[int, _Amount]] = {}
        self._in_flight = _Amount(0, 0)
        #: The most that a call's input has been above its estimate, and the longest output.
        self._excess = self._longest = 0
        #: Whether to wait for one call's end before starting more, to learn what a call costs.
        self.is_guessing = self._has_budget

    @property
    def _has_budget(self) -> bool:
        return self._token_budget is not None or self._max_cost is not None

    def book(self, place: int, row: InputRow, *, half_price: bool = False) -> Stop | None:
        """Set aside the most that a row should cost, or name the budget that forbids it."""
        if not self._has_budget:
            return None
        estimate, cap = self._input_tokens(row), self._settings.request.max_tokens
        output = cap or self._longest or _USUAL_ANSWER
        most = self._amount(estimate + self._excess, output, half_price)
        # If a call alone needed room for all of max_tokens, a small budget would buy nothing.
        needed = (
            most
            if self._booked
            else self._amount(estimate + self._excess, self._longest, half_price)
        )
        tokens = self._spent_tokens + self._in_flight.tokens + needed.tokens
        if self._token_budget is not None and tokens > self._token_budget:
            return "token_budget"
        cost = (self.report.cost or 0) + self._in_flight.cost + needed.cost
        if self._max_cost is not None and round(cost, 12) > self._max_cost:
            return "max_cost"
        self._booked[place] = estimate, most
        self._in_flight = _Amount(*(a + b for a, b in zip(self._in_flight, most, strict=True)))
        return None

    def count(self, place: int | None, result: Reply | LLMError) -> None:
        """Put what a call used in the report, in place of what was set aside for it."""
        report = self.report
        for attempt in result.attempts:
            before = report.usage_by_model.get(attempt.model, Usage())
            report.usage_by_model[attempt.model] = before + attempt.usage
        usage = usage_of(result.attempts)
        report.usage += usage
        if result.attempts:
            report.cost = None
        if place is None or place not in self._booked:
            return
        estimate, booked = self._booked.pop(place)
        self._in_flight = _Amount(*(a - b for a, b in zip(self._in_flight, booked, strict=True)))
        reply = result if isinstance(result, Reply) else result.partial
        read = usage.input_tokens or (estimate if reply else 0)
        written = usage.output_tokens or (len(reply.text + reply.reasoning) // 4 if reply else 0)
        self._spent_tokens += read + written
        self._excess, self._longest = (
            max(self._excess, read - estimate),
            max(self._longest, written),
        )
        self.is_guessing &= reply is None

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
            output, basis = _USUAL_ANSWER, f"if an answer has {_USUAL_ANSWER}"
        sample = random.Random(0).sample(places, min(len(places), _SAMPLE))
        inputs = [self._input_tokens(rows[place]) for place in sample]
        scale, prices = len(places) / max(len(sample), 1), known_prices(self._models[0].endpoint)
        is_half = half_price or self._settings.request.flex
        costs = (
            (prices and prices.cost(Usage(n, output), half_price=is_half)) or 0 for n in inputs
        )
        usage = Usage(round(sum(inputs) * scale), output * len(places))
        return Forecast(usage, sum(costs) * scale if prices else None, basis)

    def _input_tokens(self, row: InputRow) -> int:
        try:
            return len(self._models[0].body(self._settings.request_of(row))) // 4
        except ConfigError:  # the row will fail without being sent
            return 0

    def _amount(self, read: int, written: int, half_price: bool) -> _Amount:
        """At the dearest model's prices, as any of them may answer."""
        usage, is_half = Usage(read, written), half_price or self._settings.request.flex
        models = () if self._max_cost is None else self._models[: 1 if half_price else None]
        costs = (
            p.cost(usage, half_price=is_half) or 0
            for m in models
            if (p := known_prices(m.endpoint))
        )
        return _Amount(read + written, max(costs, default=0))
