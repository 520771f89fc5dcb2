"""Each library in the fault comparison, set up as well as it allows, with the same limits.

Each streams, and uses its own helper to assemble the answer, since the helpers make checks of
their own. A failure that it reports in any way, even as an event, counts as raised. No check or
retry is added that the library does not have. Only llmretry tells text that was shown from text
that was not: the others never resend once a stream has begun.
"""

import json
import os
from functools import cache

from .callers import KEY, PROMPT, messages
from .cases import LIMIT, RETRIES, Result

_MODEL = "scripted"
_MESSAGES = messages(PROMPT)
_LIMITS = {"timeout": LIMIT, "max_retries": RETRIES}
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


def with_llmretry(protocol, url, shown):
    import llmretry

    limits = {"start_timeout": LIMIT, "idle_timeout": LIMIT, "max_retries": RETRIES}
    with llmretry.Client(_MODEL, protocol=protocol, base_url=url, **limits) as client:
        reply = client.stream(PROMPT).result() if shown else client.complete(PROMPT)
    return Result(reply.text, tuple((call.name, call.arguments) for call in reply.tool_calls))


def with_the_sdk(protocol, url, shown):
    sdks = {"chat": _chat, "responses": _responses, "anthropic": _anthropic, "gemini": _gemini}
    return sdks[protocol](url)


def with_litellm(protocol, url, shown):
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


CONTENDERS = {"llmretry": with_llmretry, "SDK": with_the_sdk, "LiteLLM": with_litellm}


def _chat(url):
    import openai

    with (
        openai.OpenAI(base_url=url, api_key=KEY, **_LIMITS) as client,
        client.chat.completions.stream(model=_MODEL, messages=_MESSAGES) as stream,
    ):
        try:
            return _from_chat(stream.get_final_completion())
        except openai.LengthFinishReasonError as cut:  # it carries the answer
            return _from_chat(cut.completion)


def _from_chat(completion):
    message = completion.choices[0].message
    functions = (call.function for call in message.tool_calls or ())
    return Result(message.content or "", _parsed(functions))


def _responses(url):
    import openai

    with (
        openai.OpenAI(base_url=url, api_key=KEY, **_LIMITS) as client,
        client.responses.stream(model=_MODEL, input=PROMPT) as stream,
    ):
        cut = [event.response for event in stream if event.type == "response.incomplete"]
        response = cut[0] if cut else stream.get_final_response()
    functions = (item for item in response.output if item.type == "function_call")
    return Result(response.output_text, _parsed(functions))


def _parsed(functions):
    return tuple((function.name, json.loads(function.arguments)) for function in functions)


def _anthropic(url):
    import anthropic

    with (
        anthropic.Anthropic(base_url=url, api_key=KEY, **_LIMITS) as client,
        client.messages.stream(model=_MODEL, max_tokens=1024, messages=_MESSAGES) as stream,
    ):
        blocks = stream.get_final_message().content
    return Result(
        "".join(block.text for block in blocks if block.type == "text"),
        tuple((block.name, block.input) for block in blocks if block.type == "tool_use"),
    )


def _gemini(url):
    from google import genai

    retries = {"attempts": RETRIES + 1}  # it has none unless asked
    options = {"base_url": url, "timeout": int(LIMIT * 1000), "retry_options": retries}
    with genai.Client(api_key=KEY, vertexai=False, http_options=options) as client:
        chunks = list(client.models.generate_content_stream(model=_MODEL, contents=PROMPT))
    return Result(
        "".join(chunk.text or "" for chunk in chunks),
        tuple((call.name, call.args) for chunk in chunks for call in chunk.function_calls or ()),
    )


@cache
def _litellm():
    os.environ.update({f"LITELLM_LOCAL_{table}": "True" for table in _LITELLM_TABLES})
    import litellm

    litellm.suppress_debug_info = True
    return litellm
