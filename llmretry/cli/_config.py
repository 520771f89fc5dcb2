"""Show what a provider file resolves to. No secret is shown."""

import argparse
import logging
import os
import re
from collections.abc import Iterator, Mapping
from math import inf
from typing import TYPE_CHECKING, Any

from .. import Policy
from .._base.policy import POLICY_FIELDS, longest_backoff
from .._base.text import one_line
from .._call.settings import OWN_SETTINGS
from .._http.proxies import address_of, checked_proxies
from .._providers.rows import PROVIDERS, provider_named_in
from ._terminal import OK, Answer

if TYPE_CHECKING:
    from .._providers.files import ProviderFile

Settings = Mapping[str, Any]
_LISTS = {"replicas": "replica", "fallbacks": "fallback"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a provider file, in YAML or JSON")


def run(arguments: argparse.Namespace) -> int:
    from .._providers.files import load  # slow to import, so the other commands do without

    logging.getLogger("llmretry").setLevel(logging.ERROR)  # the ignored keys are listed below
    Answer().write("".join(_lines(load(arguments.file))))
    return OK


def _lines(file: "ProviderFile", indent: str = "") -> Iterator[str]:
    """The file's own rows, and then its replicas and fallbacks, each with its rows indented."""

    def line(name: str, value: str) -> str:
        return f"{indent}{name + ':':<21}{one_line(value, 10_000)}\n"

    rows = _rows(file, is_primary=not indent)
    yield from (line(name, value) for name, value in rows.items() if value)
    for key, title in _LISTS.items():
        for other in file.options.get(key, ()):
            if isinstance(other, str):
                yield line(title, other)
            else:
                yield line(title, other.path)
                yield from _lines(other, indent + "  ")


def _rows(file: "ProviderFile", *, is_primary: bool) -> dict[str, str]:
    key, stand_in = _key(file)
    endpoint, options = file.resolve({"api_key": stand_in})
    url, query = endpoint.urls[True], endpoint.base.query
    limits = {name: options.get(name) for name in ("requests_per_minute", "tokens_per_minute")}
    prices = ", ".join(f"{name} {price}" for name, price in options.get("prices", {}).items())
    rows = {
        "name": endpoint.label or "",
        "model": endpoint.model,
        "protocol": endpoint.protocol_name,
        "url": url.replace(f"?{query}", "?...") if query else url,
        "key": key,
        **_connection(options),
        # The values of these two may be secrets.
        "headers": ", ".join(options.get("headers", ())),
        "extra_body": ", ".join(options.get("extra_body", ())),
        "memory": _without_password(options.get("memory", "")),
        **{name: f"{size:,}" for name, size in limits.items() if size},
        "prices": prices and f"{prices} for a million tokens",
    }
    settings = _settings(file)
    if is_primary:
        policy = Policy(**settings)
        rows["priority"] = options.get("priority", "")
        rows |= {name: _limit(name, getattr(policy, name)) for name in POLICY_FIELDS}
        rows["longest wait"] = _longest_wait(file)
    else:  # all but its deadlines is the primary's to set
        rows |= {name: _limit(name, settings[name]) for name in settings if name in OWN_SETTINGS}
    ignored = (f"{name} ({hint})" if hint else name for name, hint in file.ignored.items())
    return rows | {"ignored": ", ".join(ignored)}


def _key(file: "ProviderFile") -> tuple[str, str | None]:
    """Where the key comes from, and an ``api_key`` that resolves the file even if it is not set."""
    name = provider_named_in(file.model) if not file.base_url else None
    provider = PROVIDERS[name] if name and not file.fields.api_key_env else None
    variables = [*provider.key_variables] if provider else [file.fields.api_key_env or ""]
    if found := next((each for each in variables if os.environ.get(each, "").strip()), None):
        return f"from {found} (set)", "unused"
    if provider and provider.cloud:
        return "the cloud's default credentials", None
    if not any(variables):
        return "none is sent", None
    state = "not set, so none is sent" if provider and provider.key_is_optional else "NOT SET"
    return f"from {' or '.join(variables)} ({state})", "unused"


def _connection(options: Mapping[str, Any]) -> dict[str, str]:
    verify, cert = options.get("verify", ""), options.get("cert", "")
    proxies = checked_proxies(options.get("proxies", {}))
    return {
        "verify": {True: "true", False: "false (the server is NOT CHECKED)"}.get(verify, verify),
        "cert": cert if isinstance(cert, str) else ", ".join(cert),
        "proxies": ", ".join(
            f"none for {url}" if key == "no_proxy" else f"{address_of(url) or 'none'} for {key}"
            for key, url in proxies.items()
        ),
    }


def _without_password(memory: str) -> str:
    """A Redis URL can have its password before the host, or in its query."""
    if not memory.startswith(("redis://", "rediss://")):
        return memory
    if re.search(r"\?.*@", memory, re.DOTALL):  # either of the two may be part of the password
        return f"{memory.partition('//')[0]}//..."
    return re.sub(r"(?s)\?.*", "?...", re.sub(r"(?s)//.*@", "//...@", memory))


def _limit(name: str, value: float | None) -> str:
    if isinstance(value, bool):
        return "after a delay that is learned" if value else "off"
    return "none" if value is None else f"{value:g}" + ("" if name == "max_retries" else " s")


def _settings(file: "ProviderFile") -> Settings:
    """The fields of the policy that the file sets."""
    options = file.settings | file.options
    return {name: options[name] for name in POLICY_FIELDS if name in options}


def _each_model(file: "ProviderFile", settings: Settings, *, fallbacks: bool) -> Iterator[Settings]:
    """The settings of each model that a call may ask. A replica's own fallbacks are not asked."""
    yield settings
    for key in _LISTS if fallbacks else ["replicas"]:
        for other in file.options.get(key, ()):
            if isinstance(other, str):
                yield settings
            else:
                own = {name: v for name, v in _settings(other).items() if name in OWN_SETTINGS}
                yield from _each_model(other, {**settings, **own}, fallbacks=key == "fallbacks")


def _longest_wait(file: "ProviderFile") -> str:
    """Each model has its own retries, and at worst no two of them run at the same time."""
    settings = _settings(file)
    waits = [_waits_of_one_model(each) for each in _each_model(file, settings, fallbacks=True)]
    total = Policy(**settings).total_timeout or inf
    silent, worst = (
        "no limit" if seconds == inf else f"{seconds:g} s"
        for seconds in (min(sum(each), total) for each in zip(*waits, strict=True))
    )
    servers = f"if all {len(waits)} models are silent" if waits[1:] else "from a silent server"
    return (
        f"{silent} before output {servers}; {worst} "
        "if every attempt starts late and thinks unseen, and every wait is the longest"
    )


def _waits_of_one_model(settings: Settings) -> tuple[float, float]:
    """How long it can go without output: against a silent server, and at the very worst."""
    policy = Policy(**settings)
    retries, hedges = policy.max_retries, int(bool(policy.hedge))
    start = once = widest = policy.start_timeout or inf
    if "start_timeout" not in settings:
        # The default window widens: for one attempt after two timeouts in a row, and for every
        # attempt if the model is slow or reasons in silence.
        once = max(start, policy.idle_timeout or Policy().idle_timeout or 0)
        widest = max(start, policy.idle_timeout or inf)
    # A hedge uses no retry, but its failure lengthens the backoff as any other does.
    waits = [longest_backoff(policy, hedges + n) for n in range(1, min(retries, 100) + 1)]
    backoff = sum(waits) + max(retries - 100, 0) * policy.backoff_max
    further = retries + hedges
    silent = once + (further and further * start) + backoff
    hint = inf if policy.retry_after_max is None else policy.retry_after_max
    attempt = widest + (policy.thinking_timeout or inf)
    return silent, attempt * (further + 1) + (retries and retries * max(hint, *waits))
