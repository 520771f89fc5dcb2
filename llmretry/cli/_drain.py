"""Make every process on a shared memory ask a model last, for a while."""

import argparse

from .. import ConfigError
from .._memory.status import drain, status_of_all
from .._memory.stores.store import LIFETIME
from ._flags import add_memory_flags, memory_from
from ._terminal import OK, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help="a client's name, or a model's")
    add("--for", dest="seconds", type=float, required=True, metavar="SECONDS", help="0 undoes it")
    add_memory_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    name, seconds = arguments.name, arguments.seconds
    if not 0 <= seconds <= LIFETIME:
        raise ConfigError(f"--for takes seconds, from 0 to {LIFETIME} (a day).")
    memory = memory_from(arguments)
    drain(memory, name, seconds)
    say(f"{name} is asked last for {seconds:g} s." if seconds else f"{name} is no longer drained.")
    # An unknown name is drained all the same, as its processes may be about to start.
    names = {model[key] for model in status_of_all(memory) for key in ("name", "model")}
    if name not in names:
        known = ", ".join(sorted(names)) or "none"
        say(f"But no model of that name is known to this memory. It knows: {known}.")
    return OK
