"""Fields that a row may hold in the belief that they set its request's options."""

import re
from functools import lru_cache

from .checked import InputRow
from .template import loosely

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


def option_in(row: InputRow) -> str | None:
    """A field of the row that looks like an option of its request, and would not be applied."""
    options = _OPTIONS if isinstance(row.prompt, str) else _OPTIONS_BESIDE_MESSAGES
    for name, value in row.carried.items():
        if _snake_case(name) in options and value not in (None, ""):
            return name
        if name in _OPTIONS_IF_OBJECTS and isinstance(value, dict) and value.keys() & _SWITCHES:
            return name
    return None


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return loosely(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
