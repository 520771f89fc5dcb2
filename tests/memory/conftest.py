import os
import shutil
from importlib.util import find_spec

import pytest

from .redis_server import RedisServer


@pytest.fixture
def redis_server():
    if not (shutil.which("redis-server") and find_spec("redis")):
        stop = pytest.fail if os.environ.get("LLMRETRY_NEEDS_REDIS") else pytest.skip
        stop("it needs redis-server and the redis package")
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["directory", "redis"])
def place(request, tmp_path):
    """What ``memory=`` takes, for each kind of store."""
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return str(tmp_path / "memory")
