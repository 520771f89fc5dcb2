"""A provider file's keys, checked and turned into an endpoint and a client's options."""

import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from ..._base.errors import ConfigError
from ..._base.policy import POLICY_FIELDS, Policy
from ..._base.text import one_line
from ..._protocols.base import ProtocolName
from ..addresses import checked_url
from ..endpoint import Endpoint, resolve
from ..keys import EnvironmentKey
from ..rows import PROVIDERS, provider_named_in
from .options import FORMS, check_connection, laid_over, number_from, option_from
from .text import LISTS_OF_MODELS, read_document

log = logging.getLogger("llmretry")

# Each key that holds a number: the policy's fields that it sets, and how many of it make a second.
# The first six are other programs' spellings.
_SPELLINGS = {
    "generate_max_retries": (["max_retries"], 1),
    "generate_start_timeout_sec": (["start_timeout"], 1),
    "generate_idle_timeout_sec": (["idle_timeout"], 1),
    "maxRetries": (["max_retries"], 1),
    "requestTimeoutMs": (["start_timeout", "request_timeout"], 1000),
    "streamIdleTimeoutMs": (["idle_timeout"], 1000),
} | {name: ([name], 1) for name in POLICY_FIELDS if name not in FORMS}
# Keys that applications are known to use, and that would pass for misspellings of ours.
_APPLICATION_KEYS = {"api_key_file", "discovery_endpoint_path", "model_source", "mode", "model_id"}
_MODES: dict[str, tuple[ProtocolName, str]] = {
    "chat_completions": ("chat", "/chat/completions"),
    "responses": ("responses", "/responses"),
}


class _Model(BaseModel):
    id: str = Field(min_length=1)


class _Fields(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)

    name: str | None = None
    driver: Literal["openaicompat", "anthropic", "gemini"] = "openaicompat"
    base_url: str | None = None
    api_key_env: str | None = Field(None, pattern=r"^([A-Za-z_][A-Za-z0-9_]*)?$")
    model: str | None = None
    models: list[_Model] = []
    chat_api_mode: Literal["chat_completions", "responses", ""] = ""
    chat_endpoint_path: str = ""

    @field_validator("driver", "chat_api_mode", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("models", mode="before")
    @classmethod
    def _bare_names(cls, value: object) -> object:
        if isinstance(value, list):
            return [{"id": entry} if isinstance(entry, str) else entry for entry in value]
        return value


@dataclass(frozen=True)
class ProviderFile:
    #: Where it is, for messages. One that is written inside another also has its place there.
    path: str
    fields: _Fields
    protocol: ProtocolName
    endpoint_path: str | None
    #: The policy's fields, but for ``hedge``.
    settings: dict[str, Any]
    #: The client's other arguments. A fallback or a replica is a name or a `ProviderFile`.
    options: dict[str, Any]
    #: The keys that were not read, each with a hint if it may have been meant for us.
    ignored: dict[str, str]

    @property
    def model(self) -> str:
        return self.fields.model or next((model.id for model in self.fields.models), "")

    @property
    def base_url(self) -> str | None:
        """The file's own, or else that of its driver's vendor."""
        vendor = PROVIDERS.get(self.fields.driver)
        return self.fields.base_url or (vendor.base_url if vendor else None)

    def resolve(self, overrides: Mapping[str, Any]) -> tuple[Endpoint, dict[str, Any]]:
        """The endpoint and the client's other options, with `overrides` laid over the file."""
        fields, options = self.fields, laid_over(self.settings | self.options, overrides)
        model = options.pop("model", None) or self.model
        protocol = options.pop("protocol", None) or self.protocol
        base_url = options.pop("base_url", None) or self.base_url
        key = options.pop("api_key", None)
        if key is None and fields.api_key_env:
            key = EnvironmentKey(fields.api_key_env)
        try:
            if not model:
                raise ConfigError("model is missing. Add it, or a models list of '- id: NAME'.")
            if base_url:
                endpoint = resolve(model, protocol, base_url, key)
            elif provider_named_in(model):
                endpoint = resolve(model, api_key=key)
            else:
                raise ConfigError("base_url is missing. Add the provider's address.")
            check_connection(self.options, overrides)
        except ConfigError as error:
            raise ConfigError(f"{self.path}: {error}") from None
        path = self.endpoint_path if protocol == self.protocol else None
        return replace(endpoint, path=path, label=fields.name), options


def load(path: str | os.PathLike[str]) -> ProviderFile:
    return _Loading().file(path)


class _Loading:
    """Loads a file and those that it names. Each is read once, so two may name each other."""

    def __init__(self) -> None:
        self._paths: set[str] = set()
        #: By their ids. With YAML's aliases, a mapping can appear twice or inside itself.
        self._mappings: dict[int, object] = {}

    def file(self, path: str | os.PathLike[str]) -> ProviderFile:
        try:
            document = read_document(Path(path))
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
        self._paths.add(os.path.realpath(path))
        return self._provider(document, str(path), Path(path).absolute().parent)

    def _provider(self, document: dict[str, Any], where: str, folder: Path) -> ProviderFile:
        try:
            _refuse_near_misses(document)
            fields = _fields(document)
            if fields.base_url:
                checked_url(fields.base_url)
            protocol, endpoint_path = _protocol_and_path(fields)
            settings = _settings(document)
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from None
        options, ignored = _options(document, folder)
        for key, hint in ignored.items():
            if hint:
                log.warning("%s: %s is ignored: %s.", where, one_line(key), hint)
        for key in LISTS_OF_MODELS:
            if key in options:
                options[key] = list(self._models(options[key], f"{where}: {key}", folder))
        return ProviderFile(where, fields, protocol, endpoint_path, settings, options, ignored)

    def _models(self, entries: list[Any], where: str, folder: Path) -> Iterator[str | ProviderFile]:
        for place, entry in enumerate(entries):
            if isinstance(entry, dict):
                if id(entry) not in self._mappings:
                    self._mappings[id(entry)] = entry
                    document = {str(key): value for key, value in entry.items()}
                    yield self._provider(document, f"{where}[{place}]", folder)
            elif entry.strip().lower().endswith((".yaml", ".yml", ".json")):
                path = folder / os.path.expanduser(entry.strip())
                if os.path.realpath(path) not in self._paths:
                    yield self.file(path)
            else:
                yield entry.strip()


def _refuse_near_misses(document: dict[str, Any]) -> None:
    keys = (*_Fields.model_fields, *_SPELLINGS)
    for key in sorted(document.keys() - {*keys, *FORMS, *_APPLICATION_KEYS}):
        if _bare(key) == "apikey":
            raise ConfigError(f"{key} is not read. Name the key's variable in api_key_env instead.")
        if meant := _meant_by(key, keys):
            raise ConfigError(f"unknown key {one_line(key)!r}. Did you mean {meant!r}?")


def _meant_by(key: str, keys: Collection[str]) -> str | None:
    """The one of `keys` that `key` seems to be a misspelling of."""
    known = sorted({_bare(name) for name in keys})
    anagrams = [name for name in known if sorted(name) == sorted(_bare(key))]
    if close := anagrams or get_close_matches(_bare(key), known, n=1, cutoff=0.83):
        return get_close_matches(key, [name for name in keys if _bare(name) == close[0]], 1, 0)[0]
    return None


def _bare(key: str) -> str:
    return re.sub(r"[^a-z0-9]", "", key.lower())


def _options(document: dict[str, Any], folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The client's arguments that are not numbers of the policy, and the keys that we ignore."""
    options, ignored = {}, {}
    for key, value in document.items():
        if (
            key in _Fields.model_fields
            or key in _SPELLINGS
            or (key in FORMS and value in (None, {}))
        ):
            continue
        if key not in FORMS:
            # These words are common, so one that is only like them may well be the application's.
            meant = "proxies" if _bare(key) == "proxy" else _meant_by(key, FORMS)
            ignored[key] = f"the key that is read is {meant}" if meant else ""
        elif (option := option_from(key, value, folder)) is None:
            ignored[key] = f"it is read only as {FORMS[key]}"
        else:
            options[key] = option
    return options, ignored


def _fields(document: dict[str, Any]) -> _Fields:
    try:
        return _Fields.model_validate({k: v for k, v in document.items() if v is not None})
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        fix = "it must be a variable's name, not the key" if key == "api_key_env" else first["msg"]
        raise ConfigError(f"{key} is wrong: {fix}.") from None


def _protocol_and_path(fields: _Fields) -> tuple[ProtocolName, str | None]:
    given, mode = fields.chat_endpoint_path, fields.chat_api_mode
    steps = [step for step in given.split("/") if step]
    if re.search(r"://|^//|[?#\\\s]|[^ -~]", given) or ".." in steps:
        raise ConfigError(
            "chat_endpoint_path must be a plain path, such as /gateway/chat/completions, with no "
            "host, query, space or '..'. Put the host in base_url."
        )
    path = "".join(f"/{step}" for step in steps) if given else None  # "/" is base_url itself
    if fields.driver != "openaicompat":
        if mode:
            raise ConfigError("chat_api_mode is only for the openaicompat driver. Remove it.")
        if path is not None and fields.driver == "gemini":
            raise ConfigError("chat_endpoint_path is not for the gemini driver. Use base_url.")
        return fields.driver, path
    if mode or not path:
        return _MODES[mode or "chat_completions"][0], path
    for protocol, ending in _MODES.values():
        if path.lower().endswith(ending):
            return protocol, path
    raise ConfigError(
        "chat_endpoint_path ends in neither /chat/completions nor /responses. "
        "Set chat_api_mode to chat_completions or responses."
    )


def _settings(document: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    set_by: dict[str, str] = {}
    for key, (names, unit) in _SPELLINGS.items():
        if key not in document:
            continue
        value = number_from(document[key])
        if value is None and document[key] is not None:
            raise ConfigError(f"{key} must be a plain number, with no unit or separator.")
        if value is None and not (key in POLICY_FIELDS and key.endswith("_timeout")):
            continue
        if key.startswith("generate_") and value is not None and value <= 0:
            continue
        for name in names:
            setting = value if value is None or unit == 1 else value / unit
            try:
                Policy(**{name: setting})  # type: ignore[arg-type]
            except ConfigError as error:
                raise ConfigError(f"{key} is wrong: {error}") from None
            if settings.setdefault(name, setting) != setting:
                raise ConfigError(f"{set_by[name]} and {key} disagree. Keep one of them.")
            set_by[name] = key
    if document.get("requestTimeoutMs") is not None:
        settings.setdefault("idle_timeout", settings["request_timeout"])
    return settings
