"""The ``llmretry`` command. It parses, calls the library and prints."""

import argparse
import errno
import os
import sys
from collections.abc import Sequence

from .. import LLMError, __version__
from . import _ask, _batch, _config, _demo, _drain, _status
from ._terminal import FAILED, INTERRUPTED, OK, exit_code_for, say_error

__all__ = ["main"]

_COMMANDS = {
    "ask": _ask,
    "batch": _batch,
    "status": _status,
    "drain": _drain,
    "config": _config,
    "demo": _demo,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="llmretry",
        description="Call a language model: a complete answer or a precise error, in bounded time.",
        epilog="Exit codes: 0 done, 1 permanent failure, 2 usage or configuration, "
        "75 transient failure, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"llmretry {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        # With abbreviations, --api-key SECRET would be taken for --api-key-env, and then echoed.
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        parser.error(
            f"unknown option {flags[0]!r}" if flags else "too many arguments; quote the prompt"
        )
    try:
        code: int = arguments.run(arguments)
        sys.stdout.flush()
        return code
    except LLMError as error:
        say_error(error, str(error))
        return exit_code_for(error)
    except KeyboardInterrupt as error:
        say_error(error, "")
        return INTERRUPTED
    except OSError as error:
        # Or else Python would try to flush stdout again on its way out, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if _is_closed_pipe(error):
            return OK
        say_error(error, f"Cannot write {error.filename or 'the output'}: {error.strerror}.")
        return FAILED


def _is_closed_pipe(error: OSError) -> bool:
    if sys.platform == "win32" and error.errno == errno.EINVAL:  # which is its word for that
        return error.filename is None
    return isinstance(error, BrokenPipeError)
