"""Images and PDFs as message parts."""

import base64
import os
import re
from pathlib import Path
from typing import Any

from .errors import ConfigError

_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}


def attach(source: str | os.PathLike[str] | bytes, media_type: str | None = None) -> dict[str, Any]:
    """Make a message part from a path or bytes.

    PNG, JPEG, GIF, WebP and PDF are known by their content. Give ``media_type`` for anything
    else. ::

        content = [{"type": "text", "text": "What is this?"}, llmretry.attach("photo.jpg")]
        client.complete([{"role": "user", "content": content}])
    """
    if isinstance(source, bytes):
        data, name = source, None
    else:
        path = Path(source)
        try:
            data, name = path.read_bytes(), path.name
        except OSError as error:
            raise ConfigError(f"Cannot attach {path}: {error.strerror}.") from error
    known = (kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL))
    media_type = media_type or next(known, None)
    if media_type is None:
        raise ConfigError(
            f"{name or 'The data'} is not a PNG, JPEG, GIF, WebP or PDF. Give its media_type."
        )
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    if media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    name = name or f"document.{media_type.rpartition('/')[2]}"
    return {"type": "file", "file": {"filename": name, "file_data": url}}
