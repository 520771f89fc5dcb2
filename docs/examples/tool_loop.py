"""Let the model call a tool, and hand it the result, until it answers in words."""

import os
from typing import Literal

from pydantic import BaseModel

import llmretry

MOST_ROUNDS = 5


class Weather(BaseModel):
    """Get the weather in a city."""

    city: Literal["Paris", "Oslo", "Lima"]

    def run(self) -> str:
        return f"It is sunny in {self.city}."


client = llmretry.Client.from_config(os.environ.get("PROVIDER_FILE", "provider.yaml"))
history = [{"role": "user", "content": "What is the weather in Paris?"}]

for _ in range(MOST_ROUNDS):
    reply = client.complete(history, tools=[Weather], temperature=0)
    if not reply.tool_calls:
        break
    history.append(reply.message)
    for call in reply.tool_calls:
        result = Weather.model_validate(call.arguments).run()
        print(f"{call.name}({call.arguments}) -> {result}")
        history.append({"role": "tool", "tool_call_id": call.id, "content": result})
else:  # the model would go on calling tools, so ask it for words
    reply = client.complete(history, tools=[Weather], tool_choice="none", temperature=0)

print(reply.text)
