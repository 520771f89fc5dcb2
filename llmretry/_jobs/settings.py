"""What a run asks for, and whether a stored answer or failure was made under the same terms.

Users keep fingerprints in their files, so the recipes here are part of the output's format.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from .._base.policy import is_finite
from .._base.reply import Json
from .._call.model import Model
from .._protocols.requests.body import Body
from .._protocols.requests.request import Request, Tool
from .inputs.checked import Job, digest
from .inputs.template import loosely

#: The version of the rows that are written today.
FORMAT_VERSION = 2

# Fields that a line may hold in the belief that they set its request's options.
_OPTIONS = {
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "response_format", "top_p"),
    *("tool_choice", "reasoning_effort", "extra_body", "frequency_penalty", "presence_penalty"),
    *("max_new_tokens", "generation_config", "output_config", "parallel_tool_calls"),
}
# These may be data, such as a car's model. Beside "messages" they are taken for options too.
_OPTIONS_BESIDE_MESSAGES = _OPTIONS | {
    *("model", "temperature", "tools", "functions", "seed", "stop", "stop_sequences", "top_k"),
    *("logit_bias", "logprobs", "service_tier"),
}
# These often hold an earlier model's reasoning. They are options only with one of the switches.
_OPTIONS_IF_OBJECTS = {"reasoning", "thinking"}
_SWITCHES = {"effort", "budget_tokens", "max_tokens", "enabled"}
# For how many rows of format 1 a run searches for the max_tokens that they were made with.
_SEARCHES = 3


class Settings:
    def __init__(self, models: Sequence[Model], options: Mapping[str, Any]) -> None:
        self._model = models[0]
        self._options = options
        self.request = request = Request("", options)
        self._terms = {
            "model": self._model.endpoint.model,
            "tools": [tool.function if isinstance(tool, Tool) else tool for tool in request.tools],
            "tool_choice": request.tool_choice,
            "output": request.output and request.output.schema,
            "temperature": None if request.temperature is None else float(request.temperature),
            "top_p": None if request.top_p is None else float(request.top_p),
            "stop": list(request.stop),
            "seed": request.seed,
            "reasoning": request.reasoning,
            "extra_body": dict(self._model.own_request(request).extra_body),
        }
        self._digest = self._digest_with(None)
        #: Format 1 had max_tokens among the terms. These are its digests for the values met so far.
        self._old_digests = {cap: self._digest_with(cap) for cap in (request.max_tokens, None)}
        self._searches = _SEARCHES
        # These leave a good answer good, but may turn a failure into an answer.
        fallbacks = [model.endpoint.model for model in models[1:]]
        self._remedies = [request.max_tokens, request.reask, fallbacks]

    def system_of(self, job: Job) -> str | None:
        return self.request.system if job.system is None else job.system

    def body(self, job: Job) -> Body:
        """What would be sent for a line. Raises a ConfigError if it cannot be."""
        request = Request(job.prompt, {**self._options, "system": self.system_of(job)})
        return self._model.body(request)

    def fingerprint(self, job: Job) -> str:
        """Stands for all that decides a line's answer, apart from where a token limit cuts it."""
        return self._fingerprint(job, self._digest)

    def fingerprints(self, job: Job, version: int) -> list[str]:
        """Each fingerprint that a whole answer to this line may have in a row of that format."""
        digests = self._old_digests.values() if version == 1 else [self._digest]
        return [self._fingerprint(job, terms) for terms in digests]

    def failure_fingerprint(self, job: Job) -> str:
        return digest([self.fingerprint(job), self._remedies])

    def as_current(self, row: Json, job: Job) -> Json | None:
        """The row with today's fingerprint and its max_tokens, if it answers the line. Or None."""
        if row["format_version"] == 1:
            found = self._old_cap(row, job)
            if not found:
                return None
            row = row | {"fingerprint": self.fingerprint(job), "max_tokens": found[0]}
        elif row["fingerprint"] != self.fingerprint(job):
            return None
        return None if self.could_go_further(row) else row

    def could_go_further(self, row: Json) -> bool:
        """Whether the token limit cut this answer, and the limit is higher now."""
        if row.get("finish_reason") != "length":
            return False
        then, now = row.get("max_tokens"), self.request.max_tokens
        if is_finite(then):
            return now is None or now > row["max_tokens"]
        return now is not None and now > _tokens_written(row)  # the provider's own limit cut it

    def _old_cap(self, row: Json, job: Job) -> tuple[int | None] | None:
        """The max_tokens with which a row of format 1 matches the line, if there is one.

        That format does not record it, and a user who raises it must not pay for every line again.
        """
        for cap, terms in self._old_digests.items():
            if row["fingerprint"] == self._fingerprint(job, terms):
                return (cap,)
        if self._searches:
            self._searches -= 1
            rounds = chain(range(2000, 200_001, 500), range(2048, 200_001, 256))
            for cap in chain([int(_tokens_written(row))], range(1, 2001), rounds):
                if row["fingerprint"] == self._fingerprint(job, terms := self._digest_with(cap)):
                    self._old_digests[cap] = terms
                    return (cap,)
        return None

    def _digest_with(self, max_tokens: int | None) -> str:
        terms = self._terms | {"max_tokens": max_tokens}
        return digest({name: value for name, value in terms.items() if value not in (None, [], {})})

    def _fingerprint(self, job: Job, terms: str) -> str:
        prompt = job.prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return digest([terms, self.system_of(job) or None, messages])


def option_in(job: Job) -> str | None:
    """A field of the line that looks like an option of its request, and would not be applied."""
    options = _OPTIONS if isinstance(job.prompt, str) else _OPTIONS_BESIDE_MESSAGES
    for name, value in job.carried.items():
        if _snake_case(name) in options and value not in (None, ""):
            return name
        if name in _OPTIONS_IF_OBJECTS and isinstance(value, dict) and value.keys() & _SWITCHES:
            return name
    return None


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return loosely(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


def _tokens_written(row: Json) -> float:
    usage = row.get("usage")
    count: Any = usage.get("output_tokens") if isinstance(usage, dict) else None
    return count if is_finite(count) else 0
