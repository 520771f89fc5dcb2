"""Each library in the fault comparison, set up as well as it allows, with the same limits.

Each streams, and uses its own helper to assemble the answer, since the helpers make checks of
their own. A failure that it reports in any way, even as an event, counts as raised. So does an
answer without text whose finish reason names the token limit. No other check or retry is added that
the library does not have. Only llmretry tells text that was shown from text that was not: the
others never resend once a stream has begun.

Underneath an SDK, llmretry cannot tell either, so it takes a stream's text as shown. There a caller
gets a resend in mid-answer by making a plain call, and so that group of cases makes one.
"""

import json
import os
from functools import cache

from .callers import KEY, PROMPT, messages
from .cases import LIMIT, RETRIES, Result

_MODEL = "scripted"
_MESSAGES = messages(PROMPT)
_LIMITS = {"timeout": LIMIT, "max_retries": RETRIES}
_POLICY = {"start_timeout": LIMIT, "idle_timeout": LIMIT, "max_retries": RETRIES}
# LiteLLM looks a model up to learn whether it can stream, so these are names that it knows.
_LITELLM_MODELS = {
    "chat": "openai/gpt-4.1",
    "responses": "openai/responses/gpt-4.1",
    "anthropic": "anthropic/claude-sonnet-4-5",
    "gemini": "gemini/gemini-2.5-flash",
}
# Without these, it downloads its tables.
_LITELLM_TABLES = (
    *("ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS"),
    *("MODEL_COST_MAP", "POLICY_TEMPLATES"),
)


def with_llmretry(protocol, url, group):
    import llmretry

    with llmretry.Client(_MODEL, protocol=protocol, base_url=url, **_POLICY) as client:
        reply = client.stream(PROMPT).result() if group == "shown" else client.complete(PROMPT)
    return Result(reply.text, tuple((call.name, call.arguments) for call in reply.tool_calls))


def with_the_sdk(protocol, url, group):
    return _SDKS[protocol](url, None, streams=True)


def with_llmretry_under_the_sdk(protocol, url, group):
    from llmretry.sdk import http_client

    # It keeps to the SDK's own timeout and retries. Google's SDK has no retries, and gets ours.
    http = http_client(max_retries=RETRIES) if protocol == "gemini" else http_client()
    return _SDKS[protocol](url, http, streams=group != "during")


def with_litellm(protocol, url, group):
    litellm = _litellm()
    deployment = {"model": _LITELLM_MODELS[protocol], "api_base": url, "api_key": KEY}
    # Unlike completion(num_retries=...), the router waits for hints and sorts errors by kind.
    router = litellm.Router(
        [{"model_name": _MODEL, "litellm_params": deployment}],
        num_retries=RETRIES,
        timeout=LIMIT,
        stream_timeout=LIMIT,
        disable_cooldowns=True,
    )
    chunks = list(router.completion(_MODEL, _MESSAGES, stream=True))
    return _from_chat(litellm.stream_chunk_builder(chunks))


CONTENDERS = {
    "llmretry": with_llmretry,
    "SDK on llmretry": with_llmretry_under_the_sdk,
    "SDK": with_the_sdk,
    "LiteLLM": with_litellm,
}


def _chat(url, http, *, streams):
    import openai

    with openai.OpenAI(base_url=url, api_key=KEY, http_client=http, **_LIMITS) as client:
        if not streams:
            return _from_chat(client.chat.completions.create(model=_MODEL, messages=_MESSAGES))
        with client.chat.completions.stream(model=_MODEL, messages=_MESSAGES) as stream:
            try:
                return _from_chat(stream.get_final_completion())
            except openai.LengthFinishReasonError as cut:  # it carries the answer
                return _from_chat(cut.completion)


def _check_limit(text, is_at_limit):
    if is_at_limit and not text:
        raise ValueError("The finish reason says that the token limit cut the answer.")


def _from_chat(completion):
    message = completion.choices[0].message
    _check_limit(message.content, completion.choices[0].finish_reason == "length")
    functions = (call.function for call in message.tool_calls or ())
    return Result(message.content or "", _parsed(functions))


def _responses(url, http, *, streams):
    import openai

    with openai.OpenAI(base_url=url, api_key=KEY, http_client=http, **_LIMITS) as client:
        if streams:
            with client.responses.stream(model=_MODEL, input=PROMPT) as stream:
                cut = [event.response for event in stream if event.type == "response.incomplete"]
                response = cut[0] if cut else stream.get_final_response()
        else:
            response = client.responses.create(model=_MODEL, input=PROMPT)
    _check_limit(response.output_text, response.status == "incomplete")
    functions = (item for item in response.output if item.type == "function_call")
    return Result(response.output_text, _parsed(functions))


def _parsed(functions):
    return tuple((function.name, json.loads(function.arguments)) for function in functions)


def _anthropic(url, http, *, streams):
    import anthropic

    request = {"model": _MODEL, "max_tokens": 1024, "messages": _MESSAGES}
    with anthropic.Anthropic(base_url=url, api_key=KEY, http_client=http, **_LIMITS) as client:
        if streams:
            with client.messages.stream(**request) as stream:
                message = stream.get_final_message()
        else:
            message = client.messages.create(**request)
    text = "".join(block.text for block in message.content if block.type == "text")
    _check_limit(text, message.stop_reason == "max_tokens")
    return Result(text, tuple((b.name, b.input) for b in message.content if b.type == "tool_use"))


def _gemini(url, http, *, streams):
    from google import genai

    # It has no retries unless asked.
    retries = {"httpx_client": http} if http else {"retry_options": {"attempts": RETRIES + 1}}
    options = {"base_url": url, "timeout": int(LIMIT * 1000), **retries}
    request = {"model": _MODEL, "contents": PROMPT}
    with genai.Client(api_key=KEY, vertexai=False, http_options=options) as client:
        if streams:
            chunks = list(client.models.generate_content_stream(**request))
        else:
            chunks = [client.models.generate_content(**request)]
    text = "".join(chunk.text or "" for chunk in chunks)
    reasons = [each.finish_reason for chunk in chunks for each in chunk.candidates or ()]
    _check_limit(text, "MAX_TOKENS" in reasons)
    return Result(
        text,
        tuple((call.name, call.args) for chunk in chunks for call in chunk.function_calls or ()),
    )


_SDKS = {"chat": _chat, "responses": _responses, "anthropic": _anthropic, "gemini": _gemini}


@cache
def _litellm():
    os.environ.update({f"LITELLM_LOCAL_{table}": "True" for table in _LITELLM_TABLES})
    import litellm

    litellm.suppress_debug_info = True
    return litellm
