"""A cheap guess at the tokens in a request's body, on any protocol."""

import re
from collections.abc import Iterator

from .body import Body

_BYTES_PER_TOKEN = 4
# Base64, as in an image or a signature, is not billed by its length. This is about an image's cost.
_TOKENS_PER_ATTACHMENT = 1000
_LONG = _TOKENS_PER_ATTACHMENT * _BYTES_PER_TOKEN
# Base64 is the value of one of these keys, or else a data URL.
_BASE64_KEYS = (b'"data":"', b'"data": "', b'ignature":"', b'"encrypted_content":"')
_DATA_URL = re.compile(rb"data:[^,]{0,200};base64,")
_CAP = re.compile(rb'"(?:max_(?:completion_|output_)?tokens|maxOutputTokens)": ?(\d{1,9})')


def estimate_tokens(body: Body) -> int:
    """The input tokens."""
    outline, strings = (body, []) if isinstance(body, bytes) else (body.outline, body.strings)
    size, attachments = len(outline), 0
    for start, end in _long_runs(outline):
        if outline.endswith(_BASE64_KEYS, 0, start) or _DATA_URL.match(outline, start):
            size, attachments = size - (end - start), attachments + 1
    texts = [string for string in strings if re.search(r"\s|[^ -~]", string[:1000])]
    attachments += len(strings) - len(texts)
    return (size + sum(map(len, texts))) // _BYTES_PER_TOKEN + attachments * _TOKENS_PER_ATTACHMENT


def _long_runs(outline: bytes) -> Iterator[tuple[int, int]]:
    """Where each long stretch between two quotation marks starts and ends."""
    start = 0
    while start + _LONG < len(outline):
        end = outline.rfind(b'"', start, start + _LONG)  # steps over all the short ones at once
        if end < 0:
            if (end := outline.find(b'"', start)) < 0:
                return
            yield start, end
        start = end + 1


def output_cap(body: Body) -> int:
    """The most output tokens that the body asks for, or 0 if it does not say."""
    found = _CAP.search(body if isinstance(body, bytes) else body.outline)
    return int(found[1]) if found else 0
