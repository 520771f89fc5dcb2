"""The flags that the benchmarks share, and the files that they save."""

import argparse
import json
import os
import platform
import re
from contextlib import suppress
from datetime import date
from importlib import metadata
from pathlib import Path

from . import PROTOCOLS
from .measure import ROOT

FOLDER = ROOT / "docs" / "benchmarks"
_PACKAGES = (
    *("llmretry", "requests", "urllib3", "pydantic"),
    *("openai", "anthropic", "google-genai", "litellm"),
)


def parser_for(description, names):
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"run only these: {', '.join(names)}")
    add("-p", "--protocol", action="append", choices=PROTOCOLS, help="may be repeated")
    add("--save", action="store_true", help="write the results under docs/benchmarks")
    return parser


def parse(parser, names):
    """The arguments, with `names` and `protocol` filled in where none were chosen."""
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"unknown name {min(unknown)!r}")
    if arguments.save and (arguments.names or arguments.protocol):
        parser.error("--save needs a whole run")
    arguments.names = arguments.names or list(names)
    arguments.protocol = arguments.protocol or PROTOCOLS
    return arguments


def save(name, **results):
    FOLDER.mkdir(parents=True, exist_ok=True)
    path = FOLDER / f"{name}.json"
    path.write_text(json.dumps({"machine": _machine(), **results}, indent=1) + "\n")
    print(f"Saved {path.relative_to(ROOT)}")


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def rounded(number):
    """To three figures, which is more than the noise allows."""
    return float(f"{number:.3g}")


def duration(seconds):
    size = abs(seconds)
    unit, scale = ("s", 1) if size >= 1 else ("ms", 1e3) if size >= 1e-3 else ("µs", 1e6)
    return f"{rounded(seconds * scale):g} {unit}"


def _machine():
    cpu, versions = platform.machine(), {}
    with suppress(OSError, TypeError):
        cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "date": date.today().isoformat(),
        "cpu": cpu,
        "cores": os.cpu_count(),
        "system": platform.system(),
        "python": platform.python_version(),
        "packages": versions,
    }
