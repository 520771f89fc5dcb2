"""Make many calls at once under gevent, and print how they end: python greenlets.py URL"""

from gevent import monkey

monkey.patch_all()

import sys  # noqa: E402
from collections import Counter  # noqa: E402

import gevent  # noqa: E402

import llmretry  # noqa: E402

client = llmretry.Client("m", protocol="chat", base_url=sys.argv[1], max_retries=0)


def outcome(prompt, cancel=None, **policy):
    try:
        return client.with_options(**policy).complete(prompt, cancel=cancel).text
    except llmretry.LLMError as error:
        return error.reason


def spawn(prompt, **options):
    return [gevent.spawn(outcome, prompt, **options) for _ in range(10)]


token = llmretry.CancelToken()
waiting = spawn("hang", cancel=token)
ending = spawn("answer") + spawn("hang", start_timeout=1) + spawn("stall", idle_timeout=0.1)
gevent.joinall(ending)  # so those that wait keep nobody else from running
token.cancel()
gevent.joinall(waiting, timeout=1)
print(dict(Counter(call.value for call in ending + waiting)), flush=True)
