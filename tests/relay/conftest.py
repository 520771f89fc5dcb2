import sys

import pytest


@pytest.fixture(autouse=True)
def quick_sdk_backoff(monkeypatch):
    for name in "openai._base_client", "anthropic._base_client":
        if name in sys.modules:
            monkeypatch.setattr(sys.modules[name], "INITIAL_RETRY_DELAY", 0.001)
