"""A job that goes through the scripted provider's Batch API."""

from collections import Counter

import pytest

import llmretry

from ..jobs import Job

FORMS = ["chat", "anthropic", "gemini"]
ROWS = [*"abcdef"]


class BatchJob(Job):
    def __init__(self, folder, protocol):
        super().__init__(folder)
        self.protocol, self.batches = protocol, self.provider.batches
        self.write(*ROWS)

    def _script(self, request):
        script = self.scripts.get(request.prompt, self.scripts.get("*", f"to {request.prompt}"))
        return script(request) if callable(script) else script

    def run(self, client=None, **options):
        if isinstance(client, dict | None):
            client = self.provider.client(self.protocol, **client or {})
        options = {"batch_api": True, "max_time": 60, **options}
        self.report = llmretry.run_batch(client, self.source, self.output, **options)
        assert self.report.stopped_by != "max_time" or options["max_time"] != 60
        return self.report

    def arguments(self, *flags):
        model = ["-m", "scripted", "--protocol", self.protocol, "--base-url", self.provider.url]
        files = [str(self.source), str(self.output)]
        return ["batch", *files, *model, "--backoff-initial", "0.001", *flags]

    def submit(self, **options):
        """Leave the rows pending in a batch that is held, and return that."""
        self.batches.hold = True
        self.run(wait=False, **options)
        self.batches.hold = False
        return self.batches[-1]

    def once(self, when, step, script):
        """Play `script` the first time that `step` comes, "before" or "after" it is acted on."""
        scripts = [script]

        def hook(name, request):
            return scripts.pop() if name == step and scripts else None

        setattr(self.batches, when, hook)

    def billed(self):
        live = [request for request in self.provider.requests if request.batch is None]
        return Counter(request.prompt for request in [*self.batches.billed, *live])

    def check_is_done(self, prompts=ROWS):
        """Each row has its own answer and was billed once, and nothing is left at the provider."""
        assert self.answers() == {prompt: f"to {prompt}" for prompt in prompts}
        assert self.billed() == Counter(prompts)
        assert self.batches.files == {}


def sampled(cases, sample):
    """Parameters for a test. The cases that are not in `sample` run only with ``-m soak``."""
    assert all(case in cases for case in sample)
    return [pytest.param(*case, marks=() if case in sample else pytest.mark.soak) for case in cases]


def in_turn(*scripts):
    """A script for each try at one row, and the last for all later ones."""
    rest = list(scripts)
    return lambda request: rest.pop(0) if len(rest) > 1 else rest[0]
