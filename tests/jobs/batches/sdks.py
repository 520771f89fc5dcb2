"""Each official SDK's Batch API, behind one interface."""

import io
import json

import pytest

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")
genai = pytest.importorskip("google.genai")

KEY = "not-a-key"
ERRORS = (openai.APIError, anthropic.APIError, genai.errors.APIError)


def as_file(lines):
    return io.BytesIO("".join(json.dumps(line) + "\n" for line in lines).encode())


class OpenAI:
    def __init__(self, url):
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)

    def create(self, prompts, name="job"):
        url = "/v1/chat/completions"
        lines = [
            {"custom_id": key, "method": "POST", "url": url, "body": self.body(prompt)}
            for key, prompt in prompts.items()
        ]
        file = self.client.files.create(file=(f"{name}.jsonl", as_file(lines)), purpose="batch")
        return self.client.batches.create(
            input_file_id=file.id,
            endpoint=url,
            completion_window="24h",
            metadata={"llmretry": name},
        ).id

    def body(self, prompt):
        return {"model": "m", "messages": [{"role": "user", "content": prompt}]}

    def has_ended(self, name):
        return self.client.batches.retrieve(name).status != "in_progress"

    def listed(self):
        return [batch.id for batch in self.client.batches.list(limit=2)]

    def cancel(self, name):
        self.client.batches.cancel(name)

    def answers(self, name):
        file = self.client.batches.retrieve(name).output_file_id
        lines = map(json.loads, self.client.files.content(file).text.splitlines() if file else [])
        return {
            line["custom_id"]: line["response"]["body"]["choices"][0]["message"]["content"]
            for line in lines
        }

    def clean_up(self, name):
        for file in list(self.client.files.list()):
            assert self.client.files.delete(file.id).deleted


class Anthropic:
    def __init__(self, url):
        self.client = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0)
        self.batches = self.client.messages.batches

    def create(self, prompts, name=None):
        rows = [{"custom_id": key, "params": self.body(prompt)} for key, prompt in prompts.items()]
        return self.batches.create(requests=rows).id

    def body(self, prompt):
        return {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": prompt}]}

    def has_ended(self, name):
        return self.batches.retrieve(name).processing_status == "ended"

    def listed(self):
        return [batch.id for batch in self.batches.list(limit=2)]

    def cancel(self, name):
        self.batches.cancel(name)

    def answers(self, name):
        good = (row for row in self.batches.results(name) if row.result.type == "succeeded")
        return {row.custom_id: row.result.message.content[0].text for row in good}

    def clean_up(self, name):
        self.batches.delete(name)


class Gemini:
    def __init__(self, url):
        self.client = genai.Client(api_key=KEY, vertexai=False, http_options={"base_url": url})

    def create(self, prompts, name="job"):
        lines = [{"key": key, "request": self.body(prompt)} for key, prompt in prompts.items()]
        config = {"mime_type": "application/jsonl", "display_name": name}
        file = self.client.files.upload(file=as_file(lines), config=config)
        config = {"display_name": name}
        return self.client.batches.create(model="m", src=file.name, config=config).name

    def body(self, prompt):
        return {"contents": [{"role": "user", "parts": [{"text": prompt}]}]}

    def has_ended(self, name):
        return self.client.batches.get(name=name).done

    def listed(self):
        return [batch.name for batch in self.client.batches.list(config={"page_size": 2})]

    def cancel(self, name):
        self.client.batches.cancel(name=name)

    def answers(self, name):
        dest = self.client.batches.get(name=name).dest
        lines = self.client.files.download(file=dest.file_name).splitlines() if dest else []
        return {
            line["key"]: line["response"]["candidates"][0]["content"]["parts"][0]["text"]
            for line in map(json.loads, lines)
            if "response" in line
        }

    def clean_up(self, name):
        for file in list(self.client.files.list()):
            self.client.files.delete(name=file.name)
        self.client.batches.delete(name=name)


SDKS = {"chat": OpenAI, "anthropic": Anthropic, "gemini": Gemini}
