"""The manual's recipe: gunicorn and Celery on one Redis."""

import json
import os
import shutil
import socket
import sys

import pytest
import requests

from llmretry.testing import Status

from ..commands import run
from ..memory.redis_server import RedisServer
from .processes import EXAMPLES, serving
from .sites import GUNICORN

celery = pytest.importorskip("celery")
pytest.importorskip("redis")
pytestmark = [
    pytest.mark.posix,
    pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server"),
]


def test_a_worker_avoids_an_outage_that_the_site_has_found(serve):
    openai, anthropic = serve(Status(503, retry_after=100)), serve("Hi")
    site, unused = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
    url = f"http://127.0.0.1:{site.getsockname()[1]}/ask"
    gunicorn = f"{GUNICORN.format(fd=site.fileno(), workers=2)} --threads 8 service:app"
    worker = "celery --app service:tasks worker -c 1 --without-mingle --without-gossip"
    with RedisServer() as redis:
        memory = redis.url.removesuffix("0") + "1"
        environment = {
            "PYTHONPATH": os.pathsep.join([str(EXAMPLES), *sys.path]),
            "LLMRETRY_MEMORY": memory,
            "BROKER_URL": redis.url,
            "OPENAI_BASE_URL": openai.url,
            "OPENAI_API_KEY": "key",
            "ANTHROPIC_BASE_URL": anthropic.url,
            "ANTHROPIC_API_KEY": "key",
        }
        with (
            serving([sys.executable, "-m", *gunicorn.split()], site, environment),
            serving([sys.executable, "-m", *worker.split()], unused, environment),
            celery.Celery(broker=redis.url, set_as_current=False) as tasks,
        ):
            for _ in range(3):
                assert '"text": "Hi"' in requests.post(url, {"prompt": "Hi"}, timeout=60).text
            tasks.send_task("service.summarize", ["a river"])
            assert anthropic.wait_for_requests(4, timeout=60).prompt == "Summarize: a river"
        assert len(openai.requests) == 3
        rows = json.loads(run("status", "--json", "--memory", memory)[1])
    assert {row["name"]: row["health"] for row in rows}["gpt-6-sol"] == "down"
