"""The file that a row names. It is hashed when the input is read, and loaded only to be sent."""

import os
from hashlib import sha256
from pathlib import Path

from ..._base.attach import attach
from ..._base.errors import ConfigError
from ..._base.reply import Json
from ..._protocols.requests.messages import Prompt
from . import limits
from .template import text_part, whole

#: The file's path and the hash of its content or, if it cannot be sent, why not and None.
Attachment = tuple[str, str | None]


def find_attachment(cell: object, folder: Path | None) -> Attachment:
    """A file of rows may have come from anyone, so it can only name files inside its `folder`."""
    name = "" if cell is None else str(whole(cell)).strip()
    if not name:
        return "The row names no file to attach.", None
    path = Path(os.path.abspath((folder or Path()) / name))  # keeps links
    if folder and not path.is_relative_to(os.path.abspath(folder)):
        return (
            f"Cannot attach {name}: move or link it into the input's folder.",
            None,
        )
    try:
        return str(path), sha256(_content_of(path)).hexdigest()
    except ConfigError as error:
        return str(error), None


def with_attachment(prompt: Prompt, attachment: Attachment) -> Prompt:
    """`prompt` with the file at its end. Raises a ConfigError if the file cannot be sent."""
    path, expected = attachment
    if expected is None:
        raise ConfigError(path)
    content = _content_of(Path(path))
    if sha256(content).hexdigest() != expected:
        raise ConfigError(f"{path} changed during the run.", transient=True)
    try:
        part = attach(content)
    except ConfigError:
        raise ConfigError(f"Cannot attach {path}: not a PNG, JPEG, GIF, WebP or PDF.") from None
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    last = messages[-1] if messages[-1].get("role") == "user" else None
    said = last["content"] if last else ""
    parts: list[Json] = text_part(said) if isinstance(said, str) else list(said)
    return [*(messages[:-1] if last else messages), {"role": "user", "content": [*parts, part]}]


def _content_of(path: Path) -> bytes:
    try:
        if not path.is_file():  # a pipe or a device could be read for ever
            raise ConfigError(f"Cannot attach {path}: there is no such file.")
        if path.stat().st_size > limits.LARGEST_ROW:
            raise ConfigError(f"Cannot attach {path}: it {limits.ROW_TOO_LARGE}.")
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot attach {path}: {error.strerror}.") from None
