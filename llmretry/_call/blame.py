"""Whose fault a failure is, which decides what a call does next and what is remembered."""

from enum import Enum

from .._base.errors import (
    AuthError,
    BadRequest,
    BrokenToolCall,
    ConfigError,
    ContextOverflow,
    EmptyCompletion,
    InvalidOutput,
    LLMError,
    ProviderError,
    QuotaExceeded,
    RateLimited,
)
from .._base.policy import Policy
from .._protocols.failures.reports import is_filtered


class Blame(Enum):
    ANSWER = "it is the model's answer: a refusal, a filter, a token limit or invalid output"
    PROMPT = "the next prompt might well be answered"
    LIMIT = "too much was sent"
    KEY = "any prompt would fail with this key"
    SERVER = "any prompt might fail, whoever sends it"


def blame_for(error: LLMError, policy: Policy) -> Blame:
    is_cut = not error.transient and error.partial and error.partial.finish_reason == "length"
    if is_cut or is_filtered(error) or isinstance(error, InvalidOutput):
        return Blame.ANSWER
    if isinstance(error, RateLimited):
        return Blame.KEY if is_too_long(hint_of(error), policy) else Blame.LIMIT
    if isinstance(error, BadRequest):
        return Blame.KEY if error.status == 404 else Blame.PROMPT  # a key may lack a model
    if isinstance(error, AuthError):
        return Blame.PROMPT if error.status == 403 else Blame.KEY  # a firewall refuses one prompt
    if isinstance(error, ContextOverflow | EmptyCompletion | BrokenToolCall):
        return Blame.PROMPT
    return Blame.KEY if isinstance(error, QuotaExceeded | ConfigError) else Blame.SERVER


def hint_of(error: LLMError) -> float | None:
    return error.retry_after if isinstance(error, ProviderError) else None


def is_too_long(hint: float | None, policy: Policy) -> bool:
    return bool(hint and policy.retry_after_max is not None and hint > policy.retry_after_max)
