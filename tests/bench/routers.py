"""Each library in the comparisons of outages and limits, given a primary and perhaps a fallback.

Each function takes the models' addresses, a start window in seconds or None for the library's own,
the total time that a call may take, which only llmretry has a setting for, and the URL of a Redis
to share. It returns a function that streams the answer to a prompt and returns its text.
"""

import gc
import logging
import sys
import warnings
from contextlib import suppress
from functools import partial
from importlib import import_module

from ..memory.redis_server import RedisServer
from .callers import KEY, PROMPT, messages
from .contenders import _litellm
from .measure import isolate
from .models import Model, timed
from .processes import outcome, start

_MODEL = "gpt-4.1"


def prepare_to_fork(names):
    """Keep the libraries quiet and on loopback, and import them before anything is measured."""

    def check(event, arguments):
        if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
            raise OSError(f"The comparison calls only its own server, not {arguments[0]}")

    isolate()
    sys.addaudithook(check)
    logging.disable()
    warnings.simplefilter("ignore")
    if any("Router" in name for name in names):
        _litellm().token_counter(_MODEL, text="Hi")  # loads its tokenizer
    # A first call imports more of a library. But LiteLLM cannot be forked once it has made one.
    for module in outcome(start(partial(_modules_used_by, names))):
        with suppress(Exception):
            import_module(module)
    gc.freeze()


def _modules_used_by(names):
    with Model("primary", lambda: 0) as model, RedisServer() as redis:
        for name in names:
            assert timed(ROUTERS[name]([model.url], 60, redis=redis.url)).by == "primary"
    return list(sys.modules)


def llmretry_client(urls, window=None, total=None, redis=None, **options):
    import llmretry

    primary, *others = (llmretry.Client(_MODEL, protocol="chat", base_url=url) for url in urls)
    given = {"total_timeout": total} if total else {"start_timeout": window} if window else {}
    return primary.with_options(fallbacks=others, memory=redis or False, **given, **options)


def with_llmretry(*arguments, **options):
    client = llmretry_client(*arguments, **options)
    return lambda prompt=PROMPT: "".join(client.stream(prompt).text())


def with_llmretry_under_the_sdk(urls, window=None, total=None, redis=None):
    import openai

    import llmretry
    from llmretry.sdk import http_client

    others = [llmretry.Client(_MODEL, protocol="chat", base_url=url) for url in urls[1:]]
    http = http_client(fallbacks=others, total_timeout=total, memory=redis or False)
    options = {"timeout": window} if window and not total else {}
    client = openai.OpenAI(base_url=urls[0], api_key=KEY, http_client=http, **options)
    create = partial(client.chat.completions.create, model=_MODEL, stream=True)
    return lambda prompt=PROMPT: _text(create(messages=messages(prompt)))


def with_the_sdk(urls, window=None, total=None, redis=None):
    """It has no fallbacks, so this is the loop that its users write."""
    import openai

    options = {"api_key": KEY} | ({"timeout": window} if window else {})
    *others, last = (openai.OpenAI(base_url=url, **options) for url in urls)
    others = [client.with_options(max_retries=0) for client in others]

    def answer(client, prompt):
        create = client.chat.completions.create
        return _text(create(model=_MODEL, messages=messages(prompt), stream=True))

    def ask(prompt=PROMPT):
        for client in others:
            with suppress(Exception):
                return answer(client, prompt)
        return answer(last, prompt)

    return ask


def with_the_router(urls, window=None, total=None, redis=None, **options):
    groups = [f"model-{number}" for number in range(len(urls))]
    deployments = [
        {
            "model_name": group,
            "litellm_params": {"model": f"openai/{_MODEL}", "api_base": url, "api_key": KEY},
        }
        for group, url in zip(groups, urls, strict=True)
    ]
    fallbacks = [{groups[0]: groups[1:]}] if groups[1:] else []
    options |= {"timeout": window, "stream_timeout": window, "redis_url": redis}
    router = _litellm().Router(deployments, fallbacks=fallbacks, **options)
    return lambda prompt=PROMPT: _text(router.completion(groups[0], messages(prompt), stream=True))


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
