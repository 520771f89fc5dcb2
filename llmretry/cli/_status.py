"""Show each model's health, usual start and limits, as a shared memory has them."""

import argparse
import json
from typing import Any

from .._base.text import one_line
from .._memory.status import status_of_all
from ._flags import add_memory_flags, memory_from
from ._terminal import OK, Answer, say

_HEADINGS = "NAME", "MODEL", "HOST", "HEALTH", "USUAL START", "LIMITS"
_WINDOWS = {"a second": 1, "a minute": 60, "an hour": 3600, "a day": 86400}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print what client.status() returns")
    add_memory_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    models = status_of_all(memory_from(arguments))
    with Answer() as answer:
        if arguments.json:
            answer.write(json.dumps(models))
        elif models:
            answer.write(_table([_HEADINGS, *map(_row, models)]))
        else:
            say("This memory knows of no model. No process has used it in the last day.")
    return OK


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    health, start = model["health"], model["usual_start"]
    if model["drained_for"]:
        health += f" for {model['drained_for']:.0f} s"
    if model["reason"]:
        health += f" ({model['reason']})"
    limits = "; ".join(
        f"{name}: {limit['remaining']:,} left of {limit['size']:,.0f} {_period(limit['window'])}"
        for name, limit in model["limits"].items()
    )
    usual = "-" if start is None else f"{start:.2f} s"
    return model["name"], model["model"], model["host"], health, usual, limits or "none known"


def _period(window: float) -> str:
    near = (words for words, seconds in _WINDOWS.items() if abs(window / seconds - 1) < 0.1)
    return next(near, f"in {window:g} s")


def _table(rows: list[tuple[str, ...]]) -> str:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
