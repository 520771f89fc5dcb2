"""What a run asks for, and the fingerprint that stands for each row's request.

Users keep fingerprints in their files, so the recipes here are part of the output's format.
"""

import json
from collections.abc import Mapping, Sequence
from hashlib import sha256
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from .._base.policy import is_finite
from .._base.reply import Json
from .._call.model import Model
from .._protocols.requests.messages import Prompt
from .._protocols.requests.request import Request, Tool
from .._protocols.schemas.schema import Shape
from .inputs.attachments import with_attachment
from .inputs.checked import InputRow, digest

_DEFINITIONS = "#/$defs/"


class Settings:
    def __init__(self, models: Sequence[Model], options: Mapping[str, Any]) -> None:
        self.primary = models[0]
        #: What the primary is called, at each of its replicas too.
        self.primary_names = [model.endpoint.model for model in models if not model.rank]
        self._options = options
        self.request = request = Request("", options)
        #: The settings that decide an answer. max_tokens is not one, as it only cuts it short.
        self.terms: Json = {
            "model": self.primary.endpoint.model,
            "tools": [tool.function if isinstance(tool, Tool) else tool for tool in request.tools],
            "tool_choice": request.tool_choice,
            "output": request.output and _without_class_names(request.output),
            "temperature": None if request.temperature is None else float(request.temperature),
            "top_p": None if request.top_p is None else float(request.top_p),
            "stop": list(request.stop),
            "seed": request.seed,
            "reasoning": request.reasoning,
            "extra_body": dict(self.primary.own_request(request).extra_body),
        }
        self._digest = digest_of_terms(self.terms)
        #: Whether the answer's type is Python code, which can change while its schema does not.
        self.has_validator = bool(request.output) and not isinstance(options["output"], Mapping)
        # These leave a good answer good, but may turn a failure into an answer.
        fallbacks = [model.endpoint.model for model in models if model.rank]
        self._remedies = json.dumps([request.max_tokens, request.reask, fallbacks])

    def description(self, template: str | None, attach: str | None) -> Json:
        """Enough to tell later what has changed. All but the model's name is hashed."""
        named = self.terms | {"system": self.request.system, "template": template, "attach": attach}
        given = {name: value for name, value in named.items() if value not in (None, [], {})}
        return {name: digest(value) for name, value in given.items()} | {"model": named["model"]}

    def system_of(self, row: InputRow) -> str | None:
        return self.request.system if row.system is None else row.system

    def prompt_of(self, row: InputRow) -> Prompt:
        """Raises a ConfigError if the row's file cannot be attached."""
        prompt = row.prompt or ""
        return with_attachment(prompt, row.attachment) if row.attachment else prompt

    def request_of(self, row: InputRow) -> Request:
        """Raises a ConfigError if the row cannot be sent."""
        return Request(self.prompt_of(row), {**self._options, "system": self.system_of(row)})

    def fingerprint(self, row: InputRow, terms: str | None = None) -> str:
        """Given `terms`, the digest of some other settings, it is the fingerprint under those."""
        prompt, system, terms = row.prompt, self.system_of(row) or None, terms or self._digest
        if (
            isinstance(prompt, str)
            and (system is None or isinstance(system, str))
            and not row.attachment
        ):
            # The same text as `digest` would hash, in a third of the time.
            start = f'["{terms}", {quoted(system) if system else "null"}, [{{"content": '
            return sha256(f'{start}{quoted(prompt)}, "role": "user"}}]]'.encode()).hexdigest()[:20]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return digest([terms, system, messages, *(row.attachment[1:] if row.attachment else ())])

    def held_under(self, fingerprint: str) -> str:
        """The fingerprint of a held failure, which also covers what might have prevented it."""
        return sha256(f'["{fingerprint}", {self._remedies}]'.encode()).hexdigest()[:20]

    def could_go_further(self, answer: Json) -> bool:
        """Whether the token limit cut this answer, and the limit is higher now."""
        if answer.get("finish_reason") != "length":
            return False
        now = self.request.max_tokens
        if is_finite(answer.get("max_tokens")):
            return now is None or now > answer["max_tokens"]
        return now is not None and now > tokens_written(answer)  # the provider's own limit cut it


def digest_of_terms(terms: Json) -> str:
    return digest({name: value for name, value in terms.items() if value not in (None, [], {})})


def tokens_written(answer: Json) -> int:
    usage = answer.get("usage")
    count: Any = usage.get("output_tokens") if isinstance(usage, dict) else None
    return int(count) if is_finite(count) else 0


def _without_class_names(shape: Shape) -> list[object]:
    """The schema with its definitions numbered in order of use, and no title on them or on it."""
    schema = shape.schema
    definitions = schema.get("$defs", {})
    used: list[str] = []

    def numbered(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: numbered(value[key]) for key in sorted(value)}
        if isinstance(value, list):
            return [numbered(item) for item in value]
        is_reference = isinstance(value, str) and value.startswith(_DEFINITIONS)
        if is_reference and (name := value.removeprefix(_DEFINITIONS)) in definitions:
            used.extend([] if name in used else [name])
            return f"{_DEFINITIONS}{used.index(name)}"
        return value

    def untitled(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        return numbered({key: node[key] for key in node.keys() - {"title", "$defs"}})

    root = untitled(schema)
    if shape.wrapper_key:  # the user's own type is one level down
        root["properties"][shape.wrapper_key].pop("title", None)
    in_order = [untitled(definitions[name]) for name in used]  # `used` grows as this goes
    return [root, in_order, {name: definitions[name] for name in definitions.keys() - used}]
