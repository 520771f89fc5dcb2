"""Spread prompts over a Dask cluster: python dask_map.py SCHEDULER_ADDRESS < prompts.txt

The client travels to the workers without its sockets or threads. Of its key only the variable's
name travels, so set that variable on the workers too.
"""

import os
import sys

import dask.bag
import dask.distributed

import llmretry


def answer_all(prompts, client):
    """Runs on a worker, whose calls share their connections and what they learn of the limit."""
    return list(client.map(prompts, concurrency=8))


client = llmretry.Client.from_config(os.environ.get("PROVIDER_FILE", "provider.yaml"))
prompts = sys.stdin.read().splitlines()

with dask.distributed.Client(sys.argv[1]):
    parts = dask.bag.from_sequence(prompts, partition_size=20)
    results = parts.map_partitions(answer_all, client).compute()

for prompt, result in zip(prompts, results, strict=True):
    if isinstance(result, llmretry.LLMError):
        print(f"{prompt} -> failed: {result.reason}")
    else:
        print(f"{prompt} -> {result.text}")
