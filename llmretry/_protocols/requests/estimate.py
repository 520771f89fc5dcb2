"""A cheap guess at the tokens in a request's body, on any protocol."""

import re

from .body import Body

_BYTES_PER_TOKEN = 4
# Base64, as in an image or a signature, is not billed by its length. This is about an image's cost.
_TOKENS_PER_ATTACHMENT = 1000
# What comes just before base64. A literal is found many times faster than a pattern.
_BEFORE_BASE64 = (b";base64,", b'"data":"', b'"data": "', b'ignature":"', b'"encrypted_content":"')
_CAP = re.compile(rb'"(?:max_(?:completion_|output_)?tokens|maxOutputTokens)": ?(\d{1,9})')


def estimate_tokens(body: Body) -> int:
    """The input tokens."""
    outline, strings = (body, []) if isinstance(body, bytes) else (body.outline, body.strings)
    size, attachments = len(outline), 0
    for opening in _BEFORE_BASE64 if size > _TOKENS_PER_ATTACHMENT * _BYTES_PER_TOKEN else ():
        end = 0
        while (start := outline.find(opening, end)) >= 0:
            end = max(outline.find(b'"', start + len(opening)), start + 1)
            if end - start > _TOKENS_PER_ATTACHMENT * _BYTES_PER_TOKEN:
                size, attachments = size - (end - start), attachments + 1
    texts = [string for string in strings if re.search(r"\s|[^ -~]", string[:1000])]
    attachments += len(strings) - len(texts)
    return (size + sum(map(len, texts))) // _BYTES_PER_TOKEN + attachments * _TOKENS_PER_ATTACHMENT


def output_cap(body: Body) -> int:
    """The most output tokens that the body asks for, or 0 if it does not say."""
    found = _CAP.search(body if isinstance(body, bytes) else body.outline)
    return int(found[1]) if found else 0
