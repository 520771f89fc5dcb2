"""The Dask example, on a cluster of worker processes."""

import pytest

from llmretry.testing import Status

from .processes import provider_file, run_example

distributed = pytest.importorskip("distributed")


@pytest.fixture
def cluster():
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        # Even with no dashboard the scheduler serves HTTP, by default on a fixed port.
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        env={"GATEWAY_KEY": "key-of-the-workers"},
    ) as cluster:
        yield cluster


def test_workers_answer_in_order_with_a_key_of_their_own(cluster, serve, tmp_path):
    provider = serve(lambda request: Status(400) if request.prompt == "bad" else request.prompt * 2)
    environment = provider_file(tmp_path, base_url=provider.url, api_key_env="GATEWAY_KEY")
    prompts = [str(number) for number in range(100)]
    output = run_example(
        "dask_map.py",
        cluster.scheduler_address,
        stdin="\n".join(["bad", *prompts]),
        environment=environment | {"GATEWAY_KEY": "key-of-the-driver"},
    )
    answers = [f"{prompt} -> {prompt * 2}" for prompt in prompts]
    assert output.splitlines() == ["bad -> failed: bad request", *answers]
    keys = [request.headers["authorization"] for request in provider.requests]
    assert keys == ["Bearer key-of-the-workers"] * 101
