"""Recorded provider traffic, which is kept beside the repository and not in it."""

import json
from pathlib import Path

CORPUS = Path(__file__).parents[2] / "shared" / "corpus"


def cases(folder="*"):
    """Each recorded response as (name, description, body)."""
    return [
        (path.stem, json.loads(path.read_bytes()), path.with_suffix(".body").read_bytes())
        for path in sorted(CORPUS.glob(f"{folder}/*.json"))
        if path.with_suffix(".body").exists()
    ]
