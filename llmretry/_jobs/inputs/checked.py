"""A job's input: checked as a whole, and kept in a temporary file until each row is needed."""

import json
import marshal
import weakref
from array import array
from collections import Counter
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple, cast

from ..._base.errors import ConfigError
from ..._base.reply import Json
from ..._protocols.requests.messages import Prompt
from . import limits
from .attachments import Attachment, find_attachment
from .limits import RowError
from .sources import Source
from .template import Template, column_in, missing, parts_in

#: Begins the id of a row that has none.
AUTOMATIC = "auto-"

_OUR_FIELDS = ("id", "prompt", "messages", "system")
# What a job writes about how it got an answer. When that output is an input, these are no data.
_BOOKKEEPING = {
    *("format_version", "finish_reason", "usage", "model", "served_model", "answered_at"),
    *("max_tokens", "provider_batch", "fingerprint"),
}
_CONTAINERS = frozenset({dict, list})
_DEEPEST = 100
_NEARBY = 8192  # bytes
_MARSHAL_VERSION = 2  # later ones track shared objects, which is slower
_sorted_json = json.JSONEncoder(sort_keys=True).encode


class InputRow(NamedTuple):
    id: str | int
    #: None if the row leaves the template blank, as a total under a table does. It is not sent.
    prompt: Prompt | None
    system: str | None
    attachment: Attachment | None
    #: The row's data, and the names in it that are not copied to the output.
    fields: Json
    not_carried: tuple[str, ...]
    #: Its number in the file, or in the iterable.
    number: int

    @property
    def carried(self) -> Json:
        fields = self.fields.copy()
        for name in self.not_carried:
            fields.pop(name, None)
        return fields


# `InputRow._make`, without a call in Python for each of a million rows.
_as_row: Callable[[Any], InputRow] = partial(tuple.__new__, InputRow)


def digest(value: object) -> str:
    return sha256(_sorted_json(value).encode()).hexdigest()[:20]


class Spool:
    """The rows, each known by its place from 0. Its file lasts for as long as a report needs it."""

    def __init__(self, folder: Path) -> None:
        """A large file goes in `folder`, as /tmp is often held in memory."""
        self._file = SpooledTemporaryFile(max_size=4 << 20, dir=str(folder))  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._block, self._block_start = b"", 0  # the part of the file that was read last

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, place: int) -> InputRow:
        start, end = self._offsets[place : place + 2]
        if start < self._block_start or end > self._block_start + len(self._block):
            # Rows are read backwards as often as forwards, so the block has those on both sides.
            self._block_start = self._file.seek(max(start - _NEARBY, 0))
            self._block = self._file.read(end + _NEARBY - self._block_start)
        return _as_row(
            marshal.loads(self._block[start - self._block_start : end - self._block_start])
        )

    def append(self, row: InputRow) -> int:
        """Returns the row's size. Every row is added before any is read."""
        size = self._file.write(marshal.dumps(cast(Any, row[:]), _MARSHAL_VERSION))
        self._offsets.append(self._offsets[-1] + size)
        return size


class Inputs:
    """Reads and checks the rows. Only their ids are held in memory."""

    def __init__(
        self,
        source: Source,
        rows: Spool,
        template: Template | None,
        id_column: str | None,
        attach: str | None,
    ) -> None:
        self._source, self._id_column, self._attach = source, id_column, attach
        self._folder = source.path.absolute().parent if source.path else None
        self._repeats: Counter[str] = Counter()
        self.template = template
        self.rows = rows
        #: The place of each id, as text.
        self.places: dict[str, int] = {}
        #: The places of the rows that have no prompt.
        self.blank = array("i")

    def read(self, checkpoint: Callable[[], None]) -> None:
        """Read and check every row. `checkpoint` is called often, and may raise to stop."""
        template = self.template
        needed = [*(template.fields if template else ["prompt"])]
        needed += filter(None, (self._id_column, self._attach))
        known = ([] if self._id_column else ["id"]) + ([] if template else ["system"])
        try:
            for number, fields in self._source.rows(needed, known, checkpoint):
                checkpoint()
                try:
                    self._add(self._row_of(fields, number))
                except ValueError as error:
                    raise RowError(number, error) from None
        except RowError as error:
            raise self.refusal(error.number, f" {error}") from None
        for name, others in template.unseen.items() if template else ():
            raise ConfigError(
                f"{self._source.name} has no row with the field {name!r}. In its place it has "
                f"{others}. Correct the template."
            )

    def refusal(self, number: int, words: str) -> ConfigError:
        end = "" if words.endswith((".", "?")) else "."
        return ConfigError(f"{self._source.name}, {self._source.unit} {number}{words}{end}")

    def _row_of(self, fields: Json, number: int) -> InputRow:
        is_flat = _CONTAINERS.isdisjoint(map(type, fields.values()))
        if not (is_flat or _is_shallow(fields)):
            raise ValueError(f"is nested more than {_DEEPEST} deep")
        id_name = _required(self._id_column, fields) if self._id_column else _id_name(fields)
        # A column that the user named as the id also keeps its own name in the output.
        not_carried: tuple[str, ...] = () if self._id_column and id_name != "id" else (id_name,)
        prompt: Prompt | None
        if self.template:  # then every other field is data, even one that is called "system"
            prompt, system = self.template.render(fields), None
        else:
            prompt, system = _own_prompt(fields)
            not_carried += _OUR_FIELDS[1:]
        attachment = None
        if self._attach:
            cell = fields[_required(self._attach, fields)]
            if prompt is None and self.template and str(cell or "").strip():
                prompt = self.template.words()
            if prompt is not None:
                attachment = find_attachment(cell, self._folder)
        row_id = fields.get(id_name)
        if isinstance(row_id, float) and row_id.is_integer():  # as a data frame writes it
            row_id = int(row_id)
        # Rows that are not sent, such as subtotals, need no id of their own.
        if row_id is None or row_id == "" or (prompt is None and str(row_id) in self.places):
            data = {name: value for name, value in fields.items() if name not in not_carried}
            row_id = self._id_for(data if self.template else [prompt, system, data])
        elif type(row_id) not in (str, int):
            raise ValueError(f'has an "{id_name}" that is neither a string nor a whole number')
        elif not str(row_id).isascii() and row_id != str(row_id).encode(errors="replace").decode():
            raise ValueError(f'has an "{id_name}" that is not valid Unicode')
        data = fields if is_flat else _data_in(fields)
        return _as_row((row_id, prompt, system, attachment, data, not_carried, number))

    def _id_for(self, content: object) -> str:
        """A row is named by its content, so that it keeps its name wherever it moves."""
        name = f"{AUTOMATIC}{digest(content)}"
        if name not in self.places:
            return name
        self._repeats[name] += 1
        return f"{name}-{self._repeats[name] + 1}"

    def _add(self, row: InputRow) -> None:
        key, place = str(row.id), len(self.places)
        if key in self.places:
            raise ValueError(
                f"has the duplicate id {row.id!r}, first used on {self._source.unit} "
                f"{self.rows[self.places[key]].number}. Give each its own, or rename that field"
            )
        if place == limits.MOST_ROWS:
            raise ConfigError(f"{self._source.name} {limits.TOO_MANY_ROWS}.")
        size = self.rows.append(row)
        # A file's reader has measured its rows. With a template, a cell is in the prompt as well.
        if self._source.path is None and size > limits.LARGEST_ROW * (1 + bool(self.template)):
            raise ValueError(limits.ROW_TOO_LARGE)
        self.places[key] = place
        if row.prompt is None:
            self.blank.append(place)


def _id_name(fields: Json) -> str:
    return "id" if "id" in fields else next((n for n in fields if n.strip().lower() == "id"), "id")


def _required(name: str, fields: Json) -> str:
    if (found := column_in(fields, name)) is None:
        raise ValueError(missing(name, "field", fields))
    return found


def _data_in(fields: Json) -> Json:
    """The fields without attached files, and without the bookkeeping of an earlier job."""
    dropped = {name for name, value in fields.items() if parts_in(value)}
    if fields.keys() >= {"format_version", "fingerprint", "tool_calls"}:
        unused = (name for name in ("parsed", "tool_calls") if fields.get(name) in (None, []))
        dropped.update(_BOOKKEEPING, unused)
    return {name: value for name, value in fields.items() if name not in dropped}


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
