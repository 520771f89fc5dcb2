"""Get an answer as an instance of your own class."""

import os
from typing import Literal

from pydantic import BaseModel, Field

import llmretry


class City(BaseModel):
    name: str = Field(max_length=40)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


client = llmretry.Client.from_config(os.environ.get("PROVIDER_FILE", "provider.yaml"))

try:
    reply = client.complete("What is the capital of France?", output=City, temperature=0)
except llmretry.InvalidOutput as error:
    raise SystemExit(f"That is not a city: {error.text!r}") from None

print(repr(reply.parsed))
