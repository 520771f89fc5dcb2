"""Ask one question. The answer goes to stdout, and waits and retries to stderr."""

import argparse
import json
import sys

from .. import ConfigError
from ._flags import add_model_flags, client_from, request_from
from ._terminal import OK, Answer, say

_CUT_SHORT = {
    "length": "The token limit cut the answer short. Raise --max-tokens for the rest.",
    "context_window": "The answer was cut short because the context window is full.",
    "content_filter": "A content filter cut the answer short.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="piped input is added after it")
    parser.add_argument("--json", action="store_true", help="print the whole reply as JSON")
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    with client_from(arguments, progress=True) as client, Answer() as answer:
        prompt, request = _prompt(arguments.prompt), request_from(arguments)
        if arguments.json:
            reply = client.complete(prompt, **request)
            answer.write(json.dumps(reply.to_dict()))
        else:
            with client.stream(prompt, **request) as stream:
                for text in stream.text():
                    answer.write(text)
                reply = stream.result()
    if reply.finish_reason in _CUT_SHORT:
        say(_CUT_SHORT[reply.finish_reason])
    elif not reply.text.strip():
        say("The model wrote only reasoning or tool calls. Use --json to see them.")
    return OK


def _prompt(given: str | None) -> str:
    piped = ""
    if sys.stdin is not None and not sys.stdin.isatty():
        try:
            piped = sys.stdin.buffer.read().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError("The piped input is not UTF-8 text.") from None
    prompt = "\n\n".join(part for part in (given, piped) if part and part.strip() not in ("", "-"))
    if not prompt:
        raise ConfigError("There is no prompt. Give one as an argument, or pipe one in.")
    return prompt
