"""A batch's input: checked as a whole, and kept in a temporary file until each line is needed."""

import json
import marshal
from array import array
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from typing import IO, Any, NamedTuple, cast

from ..._base.errors import ConfigError
from ..._base.reply import Json
from ..._protocols.requests.messages import Prompt
from . import limits
from .limits import RowError
from .sources import Source
from .template import Template

#: Begins the id of a line that has none.
AUTOMATIC = "auto-"

_OUR_FIELDS = ("id", "prompt", "messages", "system")
_DEEPEST = 100
_sorted_json = json.JSONEncoder(sort_keys=True).encode


class Job(NamedTuple):
    """One line of the input."""

    id: str | int
    prompt: Prompt
    system: str | None
    #: The line's other fields.
    carried: Json
    #: Its number in the file, or in the iterable.
    number: int


def digest(value: object) -> str:
    return sha256(_sorted_json(value).encode()).hexdigest()[:20]


class Inputs:
    """The lines, each known by its place from 0. Only their ids are held in memory."""

    def __init__(self, source: Source, template: Template | None, spool: IO[bytes]) -> None:
        self._source = source
        self._template = template
        self._spool = spool
        self._offsets = array("q", [0])
        self._repeats: Counter[str] = Counter()
        #: The place of each id, as text.
        self.places: dict[str, int] = {}
        #: The places of the lines that leave every gap of the template blank.
        self.blank = array("i")

    def read(self, checkpoint: Callable[[], None]) -> None:
        """Read and check every line. `checkpoint` is called often, and may raise to stop."""
        needed = self._template.fields if self._template else ["prompt"]
        known = ["id"] if self._template else ["id", "system"]
        try:
            for number, row in self._source.rows(needed, known, checkpoint):
                checkpoint()
                try:
                    self._add(self._job_in(row, number))
                except ValueError as error:
                    raise RowError(number, error) from None
        except RowError as error:
            raise self.refusal(error.number, f" {error}") from None

    def refusal(self, number: int, words: str) -> ConfigError:
        end = "" if words.endswith((".", "?")) else "."
        return ConfigError(f"{self._source.name}, {self._source.unit} {number}{words}{end}")

    @cached_property
    def ids_are_row_numbers(self) -> bool:
        """Whether the ids count the lines from 0 or from 1, as a data frame's index does."""
        first = 0 if "0" in self.places else 1
        return all(key == str(first + place) for key, place in self.places.items())

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, place: int) -> Job:
        start = self._offsets[place]
        self._spool.seek(start)
        return Job(*marshal.loads(self._spool.read(self._offsets[place + 1] - start)))

    def _job_in(self, row: Json, number: int) -> Job:
        if not _is_shallow(row):
            raise ValueError(f"is nested more than {_DEEPEST} deep")
        if self._template is None:
            prompt, system = _own_prompt(row)
            job_id = row.get("id")
            carried = {name: value for name, value in row.items() if name not in _OUR_FIELDS}
        else:  # then every field but the id is data, even one that is called "system"
            (prompt, is_blank), system = self._template.render(row), None
            if not prompt.strip():
                raise ValueError("makes an empty prompt. Remove it, or add words to the template")
            if is_blank:
                self.blank.append(len(self.places))
            carried = dict(row)
            id_name = (
                "id" if "id" in row else next((n for n in row if n.strip().lower() == "id"), "")
            )
            job_id = carried.pop(id_name) if id_name else None
        if isinstance(job_id, float) and job_id.is_integer():  # as a data frame writes it
            job_id = int(job_id)
        if job_id is None or job_id == "":
            job_id = self._id_for(carried if self._template else [prompt, system, carried])
        elif type(job_id) not in (str, int):
            raise ValueError('has an "id" that is neither a string nor a whole number')
        elif not str(job_id).isascii() and job_id != str(job_id).encode(errors="replace").decode():
            raise ValueError('has an "id" that is not valid Unicode')
        return Job(job_id, prompt, system, carried, number)

    def _id_for(self, content: object) -> str:
        """A line is named by its content, so that it keeps its name wherever it moves."""
        name = f"{AUTOMATIC}{digest(content)}"
        if name not in self.places:
            return name
        self._repeats[name] += 1
        return f"{name}-{self._repeats[name] + 1}"

    def _add(self, job: Job) -> None:
        key, place = str(job.id), len(self.places)
        if key in self.places:
            raise ValueError(
                f"has the duplicate id {job.id!r}, first used on {self._source.unit} "
                f"{self[self.places[key]].number}. Give each its own, or rename that field"
            )
        if place == limits.MOST_ROWS:
            raise ConfigError(f"{self._source.name} {limits.TOO_MANY_ROWS}.")
        data = marshal.dumps(cast(Any, tuple(job)))
        # A file's reader has measured its rows. Here a template's cell is counted twice.
        if self._source.path is None and len(data) > limits.LARGEST_ROW * (
            1 + bool(self._template)
        ):
            raise ValueError(limits.ROW_TOO_LARGE)
        self._offsets.append(self._offsets[-1] + self._spool.write(data))
        self.places[key] = place


def _own_prompt(row: Json) -> tuple[Prompt, str | None]:
    """The prompt and the system prompt of a line that needs no template."""
    for name in row:
        meant = name.strip().lower()
        if meant in _OUR_FIELDS and meant not in row:
            raise ValueError(
                f"has the field {name!r}. Rename it to {meant!r}, or to something else"
            )
    prompt, messages = row.get("prompt"), row.get("messages")
    if prompt is None and messages is None:
        raise ValueError(
            'needs "prompt" or "messages", or a template that makes one from its fields'
        )
    if prompt is not None and messages is not None:
        raise ValueError('needs either "prompt" or "messages", and not both')
    if messages is None and not (isinstance(prompt, str) and prompt.strip()):
        raise ValueError('has a "prompt" that is empty or is not a string')
    if prompt is None and not isinstance(messages, list):
        raise ValueError('has "messages" that are not a list')
    return prompt or messages or [], row.get("system")


def _is_shallow(row: Json) -> bool:
    """Whether every later step can walk the row without running out of stack."""
    level: list[Any] = [row]
    for _ in range(_DEEPEST):
        level = [
            item
            for value in level
            for item in (value.values() if isinstance(value, dict) else value)
            if type(item) in (dict, list)
        ]
        if not level:
            return True
    return False
