"""Print a pin for the lowest version of each dependency that setup.cfg declares."""

import re
from configparser import ConfigParser

setup = ConfigParser()
setup.read("setup.cfg")
extras = setup["options.extras_require"]
declared = setup["options"]["install_requires"], *map(extras.get, ["aws", "google", "redis"])
for requirement in "".join(declared).strip().splitlines():
    floor = re.match(r"([\w.-]+).*>=\s*([\w.]+)", requirement)
    if not floor:
        raise SystemExit(f"setup.cfg gives no lowest version for {requirement}")
    print(*floor.groups(), sep="==")
