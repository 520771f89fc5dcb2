"""Print the oldest and the newest Python on PATH or under pyenv that setup.cfg supports."""

import re
import shutil
import subprocess
from configparser import ConfigParser
from pathlib import Path


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def installations(version):
    name = f"python{version}"
    if shutil.which("pyenv"):
        yield from sorted(Path(output_of("pyenv", "root")).glob(f"versions/*/bin/{name}"))
    if on_path := shutil.which(name):
        yield on_path


def find(version):
    # A name on PATH may be only a shim, or lack what a virtual environment needs.
    check = "import ensurepip, ssl, sys; print(sys.executable)"
    return next(filter(None, (output_of(p, "-c", check) for p in installations(version))), None)


setup = ConfigParser()
setup.read("setup.cfg")
supported = re.findall(r"Python :: (3\.\d+)", setup["metadata"]["classifiers"])
found = list(filter(None, map(find, supported)))
if not found:
    raise SystemExit(f"Install one of Python {', '.join(supported)}.")
print(found[0], found[-1], sep="\n")
