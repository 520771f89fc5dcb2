"""API keys and headers: checked before they are sent, and never shown."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._base.errors import AuthError, ConfigError, LLMError
from .._http.request import HEADER_NAME
from .._protocols.failures.causes import BAD_KEY

ApiKey = str | Callable[[], str]

_HEADER_VALUE = re.compile(r"[\t -~]*")


class EnvironmentKey:
    """A key that pickles as its variable's name, and is read again wherever it is unpickled."""

    def __init__(self, variable: str) -> None:
        self.variable = variable
        self._key = ""

    @property
    def value(self) -> str:
        """The key, or "" if it is not set."""
        return self._key or os.environ.get(self.variable, "").strip()

    def __call__(self) -> str:
        if not self._key:
            if not os.environ.get(self.variable, "").strip():
                raise ConfigError(f"No API key. Set the environment variable {self.variable}.")
            self._key = checked_key(os.environ[self.variable], self.variable)
        return self._key

    def __reduce__(self) -> tuple[Any, ...]:
        return EnvironmentKey, (self.variable,)


def key_in_environment(variables: Iterable[str]) -> EnvironmentKey | None:
    """The key in the first of `variables` that is set."""
    for variable in variables:
        if os.environ.get(variable, "").strip():
            key = EnvironmentKey(variable)
            key()  # checks it, and keeps it even if the variable changes later
            return key
    return None


def account_in_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """The header of each of `variables` that is set."""
    values = {name: checked_key(os.environ.get(name, ""), name) for name in variables}
    return {variables[name]: value for name, value in values.items() if value}


def checked_key(key: object, source: str = "api_key") -> str:
    # The HTTP library would refuse these too, but with the whole key in its message.
    if not isinstance(key, str):
        raise ConfigError(f"{source} must be a string, or a function that returns one.")
    key = key.strip("\ufeff \t\r\n")
    if not _HEADER_VALUE.fullmatch(key):
        raise ConfigError(f"{source} has a character that no key has. Copy the key again.")
    return key


def current_key(key: ApiKey | None) -> str:
    if not callable(key):
        return key or ""
    try:
        return checked_key(key())
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"The api_key function raised {type(error).__name__}.") from error


def refuses_the_key(error: LLMError) -> bool:
    """Whether a server said that the credential is not valid, and not that it lacks permission."""
    if not isinstance(error, AuthError):
        return False
    words = error.args[0]
    has_expired = error.status == 403 and "expired" in words.lower()  # as AWS and gateways say it
    return error.status == 401 or has_expired or BAD_KEY.fits([error.code or ""], words)


def checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """`headers`, with their names in lower case."""
    if not isinstance(headers or {}, Mapping):
        raise ConfigError(f"headers must be a dict, not {type(headers).__name__}.")
    checked = {}
    for name, value in (headers or {}).items():
        if not isinstance(name, str) or not HEADER_NAME.fullmatch(name):
            raise ConfigError("A name in headers is not a valid header name.")
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value.strip()):
            raise ConfigError(f"The header {name} must be a string of printable ASCII.")
        checked[name.lower()] = value.strip()
    return checked
