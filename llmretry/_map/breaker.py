"""Tells a run whether its failures are bad luck, or will meet every call. Pure state.

After several failures in a row the breaker trips, and no call starts until those under way have
ended. One answer resets it. If none comes, an outage is probed a few times with a single call, and
any other cause ends the run.
"""

from collections.abc import Sequence

from .._base.errors import (
    AuthError,
    BrokenToolCall,
    ConfigError,
    EmptyCompletion,
    LLMError,
    ProtocolError,
    ProviderError,
    QuotaExceeded,
)
from .._base.policy import Policy, backoff
from .._call.blame import hint_of, is_too_long

# How many failures in a row trip the breaker. A sorted input can have many bad prompts together,
# so a failure that the prompt may have caused counts for less, and less again after an answer.
_SERVER_FAILURES = 4
_PROMPT_FAILURES = 20
_PROMPT_FAILURES_AFTER_AN_ANSWER = 100
_PROBES = 3


class Breaker:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._server_failures = self._probes = 0
        self._may_recover = False
        #: How many calls in a row have failed, and how the last of them did.
        self.failures = 0
        self.last_error: LLMError | None = None
        #: Whether that failure proves, on its own, that no other call can succeed.
        self.is_certain = False
        #: Whether these settings are known to have produced an answer.
        self.has_answer = False
        #: Set while the prompts are ones that failed before, so that failing again says nothing.
        self.expects_bad_prompts = False

    def answered(self) -> None:
        self.failures = self._server_failures = self._probes = 0
        self.has_answer = True

    def failed(self, error: LLMError, by_model: Sequence[LLMError | None]) -> None:
        """`by_model` is how each model of the call failed, or None for one that was not asked."""
        errors = [each for each in by_model if each]
        if not errors and error.transient:  # it ran out of time while waiting, say for a rate limit
            errors = [error]
        self.failures += 1
        self.last_error = error
        self.is_certain = all(map(_refuses_every_prompt, by_model))
        self._may_recover = any(map(self._is_worth_a_probe, errors))
        if errors and all(map(_is_the_servers, errors)):
            self._server_failures += 1
        else:
            self._server_failures = self._probes = 0

    @property
    def is_tripped(self) -> bool:
        most = _PROMPT_FAILURES_AFTER_AN_ANSWER if self.has_answer else _PROMPT_FAILURES
        return self._server_failures >= _SERVER_FAILURES or (
            self.failures >= most and not self.expects_bad_prompts
        )

    def next_probe(self) -> float | None:
        """Once tripped: how many seconds to pause before one more call, or None to give up."""
        if not (self._server_failures and self._may_recover and self._probes < _PROBES):
            return None
        self._probes += 1
        # The pause goes on from where the backoff of a single call ended.
        return backoff(self._policy, self._policy.max_retries + self._probes)

    def _is_worth_a_probe(self, error: LLMError) -> bool:
        return error.transient and not is_too_long(hint_of(error), self._policy)


def _refuses_every_prompt(error: LLMError | None) -> bool:
    # A firewall may give a 403 to a single prompt.
    return isinstance(error, QuotaExceeded) or (
        isinstance(error, AuthError) and error.status != 403
    )


def _is_the_servers(error: LLMError) -> bool:
    """Whether a failure points at the server, the key or the model's name, and not the prompt."""
    if error.transient:
        return not isinstance(error, EmptyCompletion | BrokenToolCall)
    if isinstance(error, ProviderError) and error.status in (404, 405, 501):
        return True
    return isinstance(error, AuthError | QuotaExceeded | ConfigError | ProtocolError)
