"""Our requests to each Batch API agree with the official SDK's."""

import json
import re
from contextlib import closing

from .sdks import KEY, SDKS

# The headers that decide what a request means.
HEADERS = r"authorization|x-api-key|x-goog-api-key|anthropic-version|x-goog-upload-[\w-]+"


def described(step, request):
    """A request, without the names that are random and the sizes that follow from them."""
    body = request.body.decode()
    body = re.sub(r"llmretry-\w{20}-0", "a", body)
    body = re.sub(r"llmretry-\w{20}", "job", body)
    body = re.sub(r"[0-9a-f]{16,}", "", body)
    objects = [json.loads(line) for line in body.splitlines() if line.startswith("{")]
    for each in objects:
        each.get("file", {}).pop("size_bytes", None)
    headers = {k: v for k, v in request.headers.items() if re.fullmatch(HEADERS, k)}
    if headers.pop("anthropic-version", None):  # ours are the older forms, as on a live call
        headers = {"key": headers.get("x-api-key") or headers["authorization"].split()[1]}
    headers.pop("x-goog-upload-header-content-length", None)
    if "x-goog-upload-offset" in headers:  # the SDK repeats the first request's headers here
        headers = {k: v for k, v in headers.items() if k.endswith(("-offset", "-command"))}
    path = re.sub(r"[0-9a-f]{16,}|(?<=/v1)beta", "", request.path)
    fields = re.findall(r'name="[^"]+"(?:\r\n\r\nbatch)?', body)
    return step, request.method, path, headers, objects, fields


def test_each_request_is_one_that_the_sdk_makes(job):
    seen, sdk = [], SDKS[job.protocol](job.provider.url)
    job.batches.before = lambda step, request: seen.append(described(step, request))
    job.batches.hold = True
    with closing(sdk.client):
        name = sdk.create({"a": "a"})
        job.batches[-1].run()
        sdk.has_ended(name)
        sdk.cancel(name)
        sdk.answers(name)
        sdk.clean_up(name)
    theirs = seen.copy()
    seen.clear()

    url = job.provider.url + ("/v1" if job.protocol == "chat" else "")
    options = {"client": {"model": "m", "api_key": KEY, "base_url": url}}
    options["max_tokens"] = 9 if job.protocol == "anthropic" else None
    job.write("a")
    job.submit(**options).run()
    job.run(cancel_batches=True, **options)
    ours = [request for request in seen if request[0] != "list"]
    assert [request for request in ours if request not in theirs] == []
    assert {request[0] for request in ours} == {request[0] for request in theirs} - {"list"}
