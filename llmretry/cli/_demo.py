"""Watch the client recover from faults, and then from an outage. It needs no key or network."""

import argparse
import logging
import re
import time
from itertools import count

from .. import AttemptStarted, Done, Retrying, TextDelta, Waiting
from .._base.status_line import describe
from ._terminal import OK, Answer

_ANSWER = (
    "This answer came on the fourth request. The first stalled behind keep-alives, the second was "
    "refused with a 429, and the third was an empty 200. Nothing was shown twice."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    logging.getLogger("llmretry").setLevel(logging.ERROR)  # the retries are printed below
    with Answer() as out:
        out.write("The client is real. The provider is scripted, on a loopback port: no model.\n\n")
        _show_faults(out)
        _show_outage(out)
    return OK


def _show_faults(out: Answer) -> None:
    from ..testing import Pause, ScriptedProvider, Stall, Status

    words = [step for word in re.findall(r"\S+\s*", _ANSWER) for step in (word, Pause(0.03))]
    with ScriptedProvider(Stall(heartbeat=0.2), Status(429, retry_after=1), [], words) as provider:
        client = provider.client(start_timeout=1.5, backoff_initial=0.25)
        for event in client.stream("What happened?"):
            if isinstance(event, AttemptStarted):
                out.write(f"attempt {event.attempt}\n")
            elif isinstance(event, Waiting | Retrying):
                out.write(f"  {describe(event)}\n")
            elif isinstance(event, TextDelta):
                out.write(event.text)
            elif isinstance(event, Done):
                outcomes = ", ".join(record.outcome for record in event.reply.attempts)
                out.write(f"\n\nattempts: {outcomes}\n")


def _show_outage(out: Answer) -> None:
    from ..testing import Hang, Pause, ScriptedProvider, Status

    out.write("\nNow an outage, with a fallback. The primary fails, then hangs, then recovers.\n\n")
    answer = Pause(0.05), "Hello"
    with (
        ScriptedProvider(answer, *[Status(503)] * 3, Hang(), "Hello") as primary,
        ScriptedProvider(answer) as fallback,
    ):
        client = primary.client(model="primary", fallbacks=[fallback.client(model="fallback")])
        for number in count(1):
            began, reply = time.monotonic(), client.complete("Hello")
            outcomes = ", ".join(f"{record.model}: {record.outcome}" for record in reply.attempts)
            out.write(f"call {number}  {time.monotonic() - began:.2f}s  {outcomes}\n")
            if number > 1 and [record.model for record in reply.attempts] == ["primary"]:
                break
            time.sleep(0.35)
    out.write("\nNo call waited out the hang. While the primary was down, calls skipped it.\n")
