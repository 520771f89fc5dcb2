"""Ask one question. The answer goes to stdout, and waits and retries to stderr."""

import argparse
import json
import os
import sys

from .. import ConfigError, TotalTimeout
from .._base import clock
from .._base.threads import Mailbox, start_thread
from .._protocols.schemas.schema import shape_of
from ._flags import add_model_flags, client_from, request_from
from ._terminal import OK, Answer, say

# Seconds of silence on stdin after which the user is told what the command is waiting for.
_STDIN_PATIENCE = 3.0
_NO_STDIN = f"If none is coming, add <{os.devnull}."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="piped input is added after it")
    parser.add_argument("--json", action="store_true", help="print the whole reply as JSON")
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    with client_from(arguments, progress=True) as client, Answer() as answer:
        request, began, total = request_from(arguments), clock.now(), client.policy.total_timeout
        prompt = _prompt(arguments.prompt, total)
        if total and (waited := clock.now() - began) > 0.1:
            client = client.with_options(total_timeout=max(round(total - waited, 1), 0.1))
        if arguments.json or "output" in request:
            reply = client.complete(prompt, **request)
            parsed = (
                shape_of(request["output"]).jsonable(reply.parsed) if "output" in request else None
            )
            answer.write(
                json.dumps(reply.to_dict() | {"parsed": parsed} if arguments.json else parsed)
            )
        else:
            with client.stream(prompt, **request) as stream:
                for text in stream.text():
                    answer.write(text)
                reply = stream.result()
    if reply.finish_reason == "length":
        say("The token limit cut the answer short. Raise --max-tokens for the rest.")
    elif not (arguments.json or reply.text.strip()):
        say("The model wrote only reasoning or tool calls. Use --json to see them.")
    return OK


def _prompt(given: str | None, timeout: float | None) -> str:
    piped = ""
    if sys.stdin is not None and not sys.stdin.isatty():
        try:
            piped = _read_stdin(timeout).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError("The piped input is not UTF-8 text.") from None
        except OSError as error:
            raise ConfigError(f"Cannot read the piped input: {error.strerror or error}.") from None
    prompt = "\n\n".join(part for part in (given, piped) if part and part.strip() not in ("", "-"))
    if not prompt:
        raise ConfigError("There is no prompt. Give one as an argument, or pipe one in.")
    return prompt


def _read_stdin(timeout: float | None) -> bytes:
    """Cron, ssh and CI often leave stdin open and silent, so the wait is bounded and explained."""
    if sys.stdin is not sys.__stdin__:  # a program that calls `main` has put its own there
        return sys.stdin.buffer.read()
    reads: Mailbox[bytes | OSError] = Mailbox()

    def read() -> None:  # on a thread, because Windows cannot poll a pipe
        try:
            while chunk := os.read(0, 1 << 20):
                reads.put(chunk)
            reads.put(b"")
        except OSError as error:
            reads.put(error)

    start_thread("llmretry-stdin", read)
    give_up_at = clock.now() + (timeout or float("inf"))
    chunks: list[bytes] = []
    has_explained = False
    while (left := give_up_at - clock.now()) > 0:
        found = reads.get(min(left, _STDIN_PATIENCE))
        if isinstance(found, OSError):
            raise found
        if found == b"":
            return b"".join(chunks)
        if found:
            chunks.append(found)
        elif left > _STDIN_PATIENCE and not (chunks or has_explained):
            say(f"Waiting for piped input on stdin. {_NO_STDIN}")
            has_explained = True
    raise TotalTimeout(
        f"The input on stdin did not end within --total-timeout, so nothing was sent. {_NO_STDIN}",
        limit=timeout,
    )
