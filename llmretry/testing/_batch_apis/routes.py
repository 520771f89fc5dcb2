"""Serves one request to a Batch API: finds its vendor and step, and lets the test's hooks in."""

import json
import re
import socket
from email.utils import formatdate
from urllib.parse import urlsplit

from .._dialects import DIALECTS
from .._player import Player, head
from .._received import ReceivedRequest
from .._steps import Cut
from .anthropic import AnthropicApi
from .batches import BatchStep, ScriptedBatches
from .gemini import GeminiApi
from .openai import OpenAIApi
from .vendor import Refusal, Served, VendorApi

# The first that fits the method and the end of the path serves, by the method that it names.
_ROUTES: list[tuple[str, type[VendorApi], BatchStep, str]] = [
    (r"POST .*/messages/batches", AnthropicApi, "create", "create"),
    (r"GET .*/messages/batches", AnthropicApi, "list", "list_batches"),
    (r"GET .*/messages/batches/(\w+)", AnthropicApi, "poll", "poll"),
    (r"GET .*/messages/batches/(\w+)/results", AnthropicApi, "download", "results"),
    (r"POST .*/messages/batches/(\w+)/cancel", AnthropicApi, "cancel", "cancel"),
    (r"DELETE .*/messages/batches/(\w+)", AnthropicApi, "delete", "delete_batch"),
    (r"POST .*/upload/v\w+/files", GeminiApi, "upload", "upload"),
    (r"POST .*/(models/[^/]+):batchGenerateContent", GeminiApi, "create", "create"),
    (r"GET .*/batches", GeminiApi, "list", "list_batches"),
    (r"GET .*/(batches/\w+)", GeminiApi, "poll", "poll"),
    (r"POST .*/(batches/\w+):cancel", GeminiApi, "cancel", "cancel"),
    (r"DELETE .*/(batches/\w+)", GeminiApi, "delete", "delete_batch"),
    (r"GET .*/files", GeminiApi, "list", "list_files"),
    (r"GET .*/(files/[\w-]+):download", GeminiApi, "download", "download"),
    (r"GET .*/(files/[\w-]+)", GeminiApi, "poll", "describe_file"),
    (r"DELETE .*/(files/[\w-]+)", GeminiApi, "delete", "delete_file"),
    (r"POST .*/files", OpenAIApi, "upload", "upload"),
    (r"POST .*/batches", OpenAIApi, "create", "create"),
    (r"GET .*/batches", OpenAIApi, "list", "list_batches"),
    (r"GET .*/batches/(\w+)", OpenAIApi, "poll", "poll"),
    (r"POST .*/batches/(\w+)/cancel", OpenAIApi, "cancel", "cancel"),
    (r"GET .*/files", OpenAIApi, "list", "list_files"),
    (r"GET .*/files/([\w-]+)/content", OpenAIApi, "download", "download"),
    (r"GET .*/files/([\w-]+)", OpenAIApi, "poll", "describe_file"),
    (r"DELETE .*/files/([\w-]+)", OpenAIApi, "delete", "delete_file"),
]
_ANY_ROUTE = re.compile(r"/(batches|files)\b|:batchGenerateContent")


def serve_batch_api(
    batches: ScriptedBatches, url: str, sock: socket.socket, request: ReceivedRequest
) -> bool | None:
    """Returns whether the connection can be used again, or None if this is no Batch API's path."""
    if not _ANY_ROUTE.search(request.path):
        return None
    line = f"{request.method} {urlsplit(request.path).path}"
    # OpenAI's paths and Gemini's can be the same.
    is_google = "/v1beta/" in line or any(name.startswith("x-goog-") for name in request.headers)
    for pattern, vendor, step, method in _ROUTES:
        if (vendor is GeminiApi) == is_google and (match := re.fullmatch(pattern, line)):
            api = vendor(batches, url, request)
            return _serve(api, sock, step, method, match.groups())
    return None


def _serve(
    api: VendorApi, sock: socket.socket, step: BatchStep, method: str, names: tuple[str, ...]
) -> bool:
    batches, dialect = api.batches, DIALECTS[api.protocol]("scripted", 0)
    player = Player(sock, dialect, streaming=False)
    if batches.before and (script := batches.before(step, api.request)) is not None:
        return player.play(script)
    try:
        with batches._lock:
            status, body = 200, getattr(api, method)(*names)
    except Refusal as refusal:
        status, body = refusal.status, dialect.error(refusal.message, refusal.status)
    data, headers = body if isinstance(body, Served) else (json.dumps(body).encode(), {})
    headers = {"Content-Type": "application/json", "Date": formatdate(usegmt=True), **headers}
    start = head(status, headers | {"Content-Length": str(len(data))})
    script = batches.after(step, api.request) if batches.after else None
    if isinstance(script, Cut):
        sock.sendall(start + data[: len(data) // 2])
        return False
    if script is not None:
        return player.play(script)
    sock.sendall(start + data)
    return True
