"""Where threads are greenlets."""

from ast import literal_eval
from pathlib import Path

import pytest

from llmretry.testing import Hang, Stall

from .processes import run_python

pytest.importorskip("gevent")


def test_answers_deadlines_and_cancel_work_over_tls(serve, tls):
    scripts = {"answer": "answered", "hang": Hang(), "stall": ["Some", Stall()]}
    provider = serve(lambda request: scripts[request.prompt], tls=tls)
    outcomes = literal_eval(run_python(Path(__file__).with_name("greenlets.py"), provider.url))
    assert outcomes == {"answered": 10, "start timeout": 10, "idle timeout": 10, "cancelled": 10}
