"""Calls against one key's limits, through the real routing and ledger, on a simulated clock."""

from functools import partial
from math import inf

import llmretry
from llmretry._base.reply import Usage

from ..call.simulator import Answer, World
from .quotas import prompt_size


class LimitedWorld(World):
    """Each model is a `Quota`, or any other server. A call is known to it as "job" or "site"."""

    def __init__(self, seed=0, *, lag=0.3, counts=1.0, output=100, **models):
        """Headers take about `lag` seconds. The provider `counts` so many tokens for our one."""
        servers = {
            n: partial(self._serve, m) if hasattr(m, "admit") else m for n, m in models.items()
        }
        super().__init__(seed, **servers)
        self.lag, self.counts, self.output = lag, counts, output

    def _serve(self, quota, now, call):
        tokens = round(call.tokens * self.counts)
        is_accepted, hint, headers = quota.admit(now, tokens, "job" if call.low else "site")
        if not is_accepted:
            error = partial(llmretry.RateLimited, status=429, retry_after=hint)
            return Answer(inf, 0.05, error, headers)
        lag, made = (
            round(mean * self.rng.uniform(0.5, 1.5), 3) for mean in (self.lag, self.output)
        )
        self.at(now + lag + 0.1, lambda: quota.charge_output(self.now, made))
        return Answer(lag, lag + 0.2, None, headers, Usage(tokens, round(made)))

    def mixed(self, **options):
        """The options of calls whose prompts have 200 to 20,000 tokens."""
        return lambda: {"tokens": prompt_size(self.rng), **options}

    def stranger(self, quota, share, until):
        """Another program spends this share of the tokens, and ignores refusals."""
        rate, time = share * quota.buckets["tokens"].size / 60 / 4300, 0
        while (time := time + self.rng.expovariate(rate)) < until:
            self.at(time, lambda: quota.admit(self.now, prompt_size(self.rng), "stranger"))

    def added_waits(self, *, low=False):
        """How long each call of that priority waited before its last request."""
        return [call.times[-1] for call in self.calls if call.low == low and call.sent]
