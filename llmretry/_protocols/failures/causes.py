"""What providers' error codes and wordings mean: one table for every protocol.

A status and a code decide where they can. Wordings are for providers that give nothing else, and
each is specific enough that a passing mention does not match. A code must match as a whole, and a
wording anywhere in the message. Letter case never matters.
"""

import re
from typing import NamedTuple

from ..._base.errors import (
    AuthError,
    BadRequest,
    BrokenToolCall,
    ContextOverflow,
    LLMError,
    ProviderError,
    QuotaExceeded,
    RateLimited,
    is_transient_status,
)


class Cause(NamedTuple):
    kind: type[LLMError]
    advice: str
    codes: tuple[str, ...] = ()
    wordings: tuple[str, ...] = ()
    #: Whether a resend may help, if that is not as usual for `kind`.
    transient: bool | None = None

    def fits(self, codes: list[str], words: str) -> bool:
        if self.codes and any(re.fullmatch("|".join(self.codes), c, re.IGNORECASE) for c in codes):
            return True
        return bool(self.wordings and re.search("|".join(self.wordings), words, re.IGNORECASE))


NO_QUOTA = Cause(
    QuotaExceeded,
    "Check the account's credit and quota.",
    codes=(
        r"insufficient_(user_)?(quota|credits?|balance|funds)",
        r"credit_balance_exhausted|organization_usage_limit_exceeded|usage_limit_reached",  # OpenAI
        r"billing_(not_active|error|hard_limit_reached)|\w*spend_limit_(exceeded|reached)",
        r"exceeded_current_quota_error",  # Moonshot
        r"arrearage",  # Alibaba
        r"1113|base_resp_1008",  # Z.ai and MiniMax
        r"budget_exceeded",  # LiteLLM
        r"ServiceQuotaExceededException",  # Bedrock
        r"daily_quota",  # Gemini
    ),
    # Never "quota" alone: Gemini and Azure call a limit per minute that too.
    wordings=(
        r"credit balance is too low|reached your specified (workspace )?API usage limits",  # Claude
        r"credits are depleted|exceeded its monthly spending cap",  # Gemini
        r"quota exceeded for metric.{0,200}limit: 0(?![.\d]*\d)|^limit: 0,",  # no quota at all
        r"\bLimit 0, Requested",  # the same at OpenAI
        r"used all available credits|doesn't have any credits",  # xAI
        r"exceeded your monthly included credits",  # Hugging Face
        r"insufficient (account )?(balance|credits?|funds)|余额不足",
        r"balance is insufficient|\bout of credits",
    ),
)
OVERFLOW = Cause(
    ContextOverflow,
    "Shorten the prompt, or use a model with a larger context window.",
    codes=(
        r"(model_)?context_(length|window)_exceeded|exceed_context_size_error",
        r"model_max_prompt_tokens_exceeded",  # Copilot
        r"1261",  # Z.ai
    ),
    wordings=(
        r"max(imum)? (context|prompt) (length|size)",  # OpenAI, OpenRouter, xAI, Mistral, Ollama
        r"context length (is|of) only|longer than the maximum model length",  # vLLM
        r"(prompt|input) (is )?too long",  # Anthropic, Bedrock, Ollama
        r"(exceed(s|ed)?|longer than|greater than) (the |this )?(model'?s? |available )?"
        r"context[ _](window|size|length|limit)",  # OpenAI, llama.cpp, SGLang, LM Studio
        r"context[ _](window|size|length) (exceeds limit|(has been )?exceeded)",  # MiniMax
        r"exceeds the maximum number of tokens allowed",  # Gemini
        r"reduce the length of the messages",  # Groq, Cerebras
        r"prompt token count of \d+ exceeds the limit",  # Copilot
        r"exceeded model token limit",  # Moonshot
        r"range of input length should be",  # Alibaba
        r"`inputs` tokens \+ `max_new_tokens` must be",  # TGI, Together
        r"`inputs` must have less than",  # TGI
        r"input length.{0,40}exceeds the maximum allowed",  # Poolside, Baseten, SGLang
        r"input tokens exceed the configured limit",  # OpenAI
        r"input token count is \d+ but model only supports",  # Vertex
        r"prompt exceeds max length",  # Z.ai
        r"too many (input )?tokens[.:]",  # Cohere, Bedrock
        r"but the configured context size is",  # DS4
        r"ContextWindowExceededError",  # LiteLLM
    ),
)
FILTERED = Cause(
    BadRequest,
    "A filter refused it: change the prompt.",
    codes=(
        r"content_filter(ed)?|ResponsibleAIPolicyViolation",  # Azure
        r"invalid_prompt|moderation_blocked|\w*policy_violation|(bio|cyber)_policy",  # OpenAI
        r"flagged_input",  # OpenRouter's 403 for one prompt, which says nothing about the key
        r"data_?inspection_?failed",  # Alibaba
        r"1301|base_resp_102[67]",  # Z.ai and MiniMax
    ),
    wordings=(
        r"blocked by content filtering policy",  # Anthropic
        r"content management policy",  # Azure, when a gateway relays it
        r"content exists risk",  # DeepSeek
    ),
)
BAD_KEY = Cause(
    AuthError,
    "Check the API key and what it may use.",
    codes=(
        r"api_key_(invalid|expired)|invalid_api_key|authentication_error|unauthenticated",
        r"(ExpiredToken|UnrecognizedClient|InvalidSignature|IncompleteSignature)(Exception)?",
        r"base_resp_(1004|2049)",  # MiniMax
    ),
    wordings=(
        r"(incorrect|invalid) api[ -]key|api key (not valid|expired)",  # xAI and Gemini, as a 400
        r"security token included in the request is (expired|invalid)",  # Bedrock
    ),
)
BAD_SAMPLE = Cause(
    BrokenToolCall,
    "Try again, or simplify the tools.",
    codes=("tool_use_failed",),  # Groq
)
MODEL_FAILED = Cause(
    ProviderError,
    "Try again later, or use another model.",
    codes=(r"Model(Stream)?ErrorException", "output_parse_failed"),  # Bedrock's 424, Groq's 400
    transient=True,
)
WRONG_PATH = Cause(
    BadRequest,
    "The server has nothing at this path. Check base_url, which usually ends in /v1, and protocol.",
    wordings=(r"unexpected endpoint or method",),  # LM Studio, in a 200
)
SET_UP_WRONGLY = Cause(
    BadRequest,
    "The server is not set up for this request. Change its settings or its model.",
    wordings=(
        r"requires --(jinja|enable-auto-tool-choice|tool-call-parser)",  # llama.cpp, vLLM
        r"(image|audio) input is not supported|^unsupported param: ",  # llama.cpp, as a 500
        r"cannot use tools with stream",  # llama.cpp, as a 500
        r"must provide a chat template",  # vLLM
        r"no models loaded|error rendering prompt with jinja template",  # LM Studio
    ),
)
WRONG_REGION = Cause(
    BadRequest,
    "Set base_url to the address for your project's region.",
    codes=("data_residency_mismatch",),  # OpenAI
)
OVER_THE_RATE = Cause(
    BadRequest,
    "It is larger than the rate limit, so waiting cannot help. Shorten the prompt or max_tokens.",
)
RATE = Cause(RateLimited, "Try again later, or send fewer requests.")
REQUEST = Cause(BadRequest, "Check the model's name, base_url and the request.")
SERVER = Cause(ProviderError, "Try again later, or use another model.")

# The causes that a code or a wording shows, whatever the status. The first that fits wins.
_NAMED_CAUSES = (
    *(OVERFLOW, FILTERED, BAD_SAMPLE, MODEL_FAILED, BAD_KEY),
    *(WRONG_PATH, SET_UP_WRONGLY, WRONG_REGION),
)
_SIZES = r"(?i)Limit:? (\d{1,15}), (?:Used:? \d+, )?Requested:? ~?(\d{1,15})"

# The status that the code of an error inside a 200 stands for. The first match wins.
_STATUS_OF_CODE = {
    r"\w*(rate_?limit|throttling)\w*|resource_exhausted|too_many_requests|ramp_limit_exceeded"
    r"|ModelNotReadyException|base_resp_(1002|1039)": 429,
    r"\w*(server_error|overloaded|timeout|unavailable|internal)\w*|api_error": 500,
    r"permission_(error|denied)|AccessDeniedException": 403,
    r"(invalid|unsupported|bad|validation)[-\w]*|\w*(not_?found|policy|image|too_large)\w*"
    r"|failed_precondition|out_of_range|unimplemented|base_resp_2013": 400,
}


def status_of(codes: list[str], words: str) -> int:
    """The status that a report without one stands for."""
    for code in codes:
        for pattern, status in _STATUS_OF_CODE.items():
            if re.fullmatch(pattern, code, re.IGNORECASE):
                return status
    if re.search(r"rate limit (reached|exceeded)|too many requests", words, re.IGNORECASE):
        return 429
    return 500  # the request was accepted, so an unknown fault is the server's


def cause_of(status: int, codes: list[str], words: str, *, has_hint: bool) -> Cause:
    """Why a request failed. `has_hint` is whether the server said how long to wait."""
    if status == 402:  # with a hint, it is OpenRouter's budget for requests in flight
        return RATE if has_hint and not NO_QUOTA.fits(codes, "") else NO_QUOTA
    # A 422 may quote the prompt, and then its words are not the server's.
    words = "" if status == 422 and '"input":' in words else words
    if NO_QUOTA.fits(codes, words) or ("free-models-per-day" in words and not has_hint):
        return NO_QUOTA
    sizes = re.search(_SIZES, re.sub(r",(?=\d{3})", "", words))
    if status in (413, 429) and sizes and int(sizes[2]) > int(sizes[1]):
        return OVER_THE_RATE
    if status == 429:
        return RATE
    for cause in _NAMED_CAUSES:
        if cause.fits(codes, words):
            return cause
    if status in (401, 403):
        return BAD_KEY
    return SERVER if status >= 500 or is_transient_status(status) else REQUEST
