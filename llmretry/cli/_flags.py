"""The flags that several commands share: those that choose a model, and those for a memory."""

import argparse
import json
import re
from typing import Any, get_args

from .. import Client, ConfigError, Policy
from .._base.policy import POLICY_FIELDS
from .._jobs.inputs.template import read_text
from .._memory.memory import VARIABLE, Memory, memory_at
from .._protocols.base import ProtocolName
from .._protocols.requests.request import Effort
from .._protocols.schemas.schema import shape_of
from .._providers.keys import EnvironmentKey

_CLIENT_FLAGS = (
    *("model", "protocol", "base_url", "streaming", "name", "memory"),
    *("requests_per_minute", "tokens_per_minute", "priority", *POLICY_FIELDS),
)
_REQUEST_FLAGS = (
    *("system", "max_tokens", "temperature", "top_p", "stop", "seed"),
    *("reasoning", "reask", "flex"),
)
_MEMORY_HELP = f"a directory or a redis:// URL that processes share; default: ${VARIABLE}"


def seconds(text: str) -> float | None:
    return None if text.lower() in ("none", "off") else float(text)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model", argument_default=argparse.SUPPRESS).add_argument
    add("-m", "--model", help="PROVIDER:MODEL or, with --protocol or --config, the model's name")
    add("--protocol", choices=get_args(ProtocolName), help="for a server of your own")
    add("--base-url", metavar="URL")
    add("--api-key-env", metavar="NAME", help="the environment variable that holds the key")
    add("--api-key", help=argparse.SUPPRESS)
    add("--config", metavar="FILE", help="a provider file")
    for kind in "fallback", "replica":
        words = "a model or a provider file; may be repeated"
        add(f"--{kind}", dest=f"{kind}s", action="append", metavar="MODEL", help=words)
    add("--name", help="labels the model in attempts, logs and status")
    add("--prices", metavar="input=P,output=P", help="for a million tokens; also cached=P")
    add("--no-streaming", dest="streaming", action="store_false", help="send plain JSON requests")

    add = parser.add_argument_group("request", argument_default=argparse.SUPPRESS).add_argument
    add("--system", metavar="TEXT", help="the system prompt")
    add("--max-tokens", type=int, metavar="N")
    add("--temperature", type=float, metavar="T")
    add("--top-p", type=float, metavar="P")
    add("--stop", action="append", metavar="TEXT", help="end the answer here; may be repeated")
    add("--seed", type=int, metavar="N")
    add("--reasoning", choices=get_args(Effort))
    add("--schema", metavar="FILE", help="a JSON Schema that the answer must match")
    add("--reask", type=int, metavar="N", help="send an invalid answer back up to N times")
    add("--flex", action="store_true", help="use the provider's slower half-price tier")

    add = parser.add_argument_group("rate limits", argument_default=argparse.SUPPRESS).add_argument
    add("--requests-per-minute", type=float, metavar="N", help="a limit to keep to")
    add("--tokens-per-minute", type=float, metavar="N", help="the same, for input and output")
    add("--priority", choices=("normal", "low"), help="low leaves room for others, as in batch")
    add("--memory", metavar="PLACE", help=_MEMORY_HELP)

    limits = parser.add_argument_group(
        "deadlines", "In seconds. 'none' switches one off.", argument_default=argparse.SUPPRESS
    )
    limits.add_argument(
        "--hedge",
        nargs="?",
        type=seconds,
        const=True,
        metavar="S",
        help="race a second request after S seconds of silence; without S, the wait is learned",
    )
    for name in POLICY_FIELDS:
        if name == "hedge":
            continue
        is_count = name == "max_retries"
        limits.add_argument(
            f"--{name.replace('_', '-')}",
            type=int if is_count else seconds,
            metavar="N" if is_count else "S",
            help=f"default: {getattr(Policy(), name) or 'none'}",
        )


def client_from(arguments: argparse.Namespace, **options: Any) -> Client:
    given = vars(arguments)
    options |= {name: given[name] for name in _CLIENT_FLAGS if name in given}
    variable = given.get("api_key_env")
    if "api_key" in given or (variable is not None and not re.fullmatch(r"[^\W\d]\w*", variable)):
        raise ConfigError(
            "A key on the command line can be read by others. "
            "Put it in an environment variable, and give that variable's name to --api-key-env."
        )
    if variable:
        options["api_key"] = EnvironmentKey(variable)
    if "prices" in given:
        options["prices"] = _prices_in(given["prices"])
    for name in given.keys() & {"fallbacks", "replicas"}:
        options[name] = [_model_or_file(each) for each in given[name]]
    if "config" in given:
        return Client.from_config(given["config"], **options)
    if "model" not in given:
        raise ConfigError("Name a model with -m PROVIDER:MODEL, or give --config FILE.")
    return Client(**options)


def _model_or_file(given: str) -> Client | str:
    is_file = given.lower().endswith((".yaml", ".yml", ".json"))
    return Client.from_config(given) if is_file else given


def _prices_in(text: str) -> object:
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        pairs = (pair.partition("=") for pair in text.split(","))
        return {name.strip(): float(price) for name, _, price in pairs}
    except (ValueError, RecursionError):
        raise ConfigError("--prices must be such as input=1.25,output=10, or JSON.") from None


def add_memory_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--memory", metavar="PLACE", help=_MEMORY_HELP)
    parser.add_argument("--config", metavar="FILE", help="a provider file that names the memory")


def memory_from(arguments: argparse.Namespace) -> Memory:
    place = arguments.memory
    if place is None and arguments.config:
        from .._providers.files import load  # slow to import

        place = load(arguments.config).resolve({"api_key": ""})[1].get("memory")
    memory = memory_at(place)
    if memory.place is None:
        raise ConfigError(f"Name the memory that your processes share, by --memory or {VARIABLE}.")
    return memory


def request_from(arguments: argparse.Namespace) -> dict[str, Any]:
    given = vars(arguments)
    request = {name: given[name] for name in _REQUEST_FLAGS if name in given}
    if "schema" in given:
        request["output"] = _schema_in(given["schema"])
    elif request.get("reask"):
        raise ConfigError("--reask corrects answers that do not match a schema, so give --schema.")
    return request


def _schema_in(path: str) -> dict[str, Any]:
    try:
        schema = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise ConfigError(f'{path} must hold a JSON Schema, such as {{"type": "object", ...}}.')
    try:
        shape_of(schema)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return schema
