"""Each library in the outage comparison, given a primary model and perhaps a fallback.

Each function takes the models' addresses, a start window in seconds, and the total time that a
call may take, which only llmretry has a setting for. It returns a function that streams one answer
and returns its text.
"""

import logging
import sys
import warnings
from contextlib import suppress
from functools import partial

from .callers import KEY, PROMPT, messages
from .contenders import _litellm

_MODEL = "gpt-4.1"
_MESSAGES = messages(PROMPT)


def keep_quiet_and_on_loopback():
    def check(event, arguments):
        if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
            raise OSError(f"The comparison calls only its own server, not {arguments[0]}")

    sys.addaudithook(check)
    logging.disable()
    warnings.simplefilter("ignore")


def with_llmretry(urls, window, total=None, **options):
    import llmretry

    primary, *others = (llmretry.Client(_MODEL, protocol="chat", base_url=url) for url in urls)
    options |= {"total_timeout": total} if total else {"start_timeout": window}
    client = primary.with_options(fallbacks=others, **options)
    return lambda: "".join(client.stream(PROMPT).text())


def with_llmretry_under_the_sdk(urls, window, total=None):
    import openai

    import llmretry
    from llmretry.sdk import http_client

    others = [llmretry.Client(_MODEL, protocol="chat", base_url=url) for url in urls[1:]]
    http = http_client(fallbacks=others, total_timeout=total)
    timeout = None if total else window
    client = openai.OpenAI(base_url=urls[0], api_key=KEY, timeout=timeout, http_client=http)
    create = partial(client.chat.completions.create, model=_MODEL, messages=_MESSAGES, stream=True)
    return lambda: _text(create())


def with_the_sdk(urls, window, total=None):
    """It has no fallbacks, so this is the loop that its users write."""
    import openai

    *others, last = (openai.OpenAI(base_url=url, api_key=KEY, timeout=window) for url in urls)
    others = [client.with_options(max_retries=0) for client in others]

    def answer(client):
        return _text(client.chat.completions.create(model=_MODEL, messages=_MESSAGES, stream=True))

    def ask():
        for client in others:
            with suppress(Exception):
                return answer(client)
        return answer(last)

    return ask


def with_the_router(urls, window, total=None, **options):
    groups = [f"model-{number}" for number in range(len(urls))]
    deployments = [
        {
            "model_name": group,
            "litellm_params": {"model": f"openai/{_MODEL}", "api_base": url, "api_key": KEY},
        }
        for group, url in zip(groups, urls, strict=True)
    ]
    fallbacks = [{groups[0]: groups[1:]}] if groups[1:] else []
    router = _litellm().Router(
        deployments, fallbacks=fallbacks, timeout=window, stream_timeout=window, **options
    )
    return lambda: _text(router.completion(groups[0], _MESSAGES, stream=True))


def _text(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


_tuned = partial(with_the_router, num_retries=0, allowed_fails=0)
ROUTERS = {
    "llmretry": with_llmretry,
    "SDK on llmretry": with_llmretry_under_the_sdk,
    "SDK": with_the_sdk,
    "Router": with_the_router,
    "Router, 5 s cooldown": partial(_tuned, cooldown_time=5),
    "Router, 30 s cooldown": partial(_tuned, cooldown_time=30),
}
