"""The examples that need a model, run as a user would run them."""

import pytest

from tests.hosts.processes import provider_file, run_example

from .servers import KEY


@pytest.fixture
def environment(llama, tmp_path):
    fields = {"base_url": f"{llama.url}/v1", "api_key_env": "LLAMA_API_KEY"}
    return provider_file(tmp_path, **fields) | {"LLAMA_API_KEY": KEY}


def test_the_tool_loop(environment):
    first, *_, last = run_example("tool_loop.py", environment=environment).splitlines()
    assert first == "Weather({'city': 'Paris'}) -> It is sunny in Paris."
    assert "sunny" in last


def test_the_typed_answer(environment):
    output = run_example("typed_answer.py", environment=environment)
    assert output == "City(name='Paris', continent='Europe')\n"
