"""How a client connects: its certificates, proxies and authentication."""

import os
import ssl
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

from requests.auth import HTTPBasicAuth

from .._base.errors import ConfigError
from .proxies import checked_proxies
from .tls import Authorities, ClientCertificate, shared_context, usual_authorities, version_of

FilePath = str | os.PathLike[str]
Verify = bool | FilePath
Cert = FilePath | tuple[FilePath, FilePath]
Proxies = Mapping[str, str | None]
Auth = tuple[str, str] | Callable[[Any], Any]


class ConnectionOptions:
    """The four arguments, checked. Each means what it does in ``requests``."""

    def __init__(
        self,
        verify: Verify | None = True,
        cert: Cert | None = None,
        proxies: Proxies | None = None,
        auth: Auth | None = None,
    ) -> None:
        self.verify = True if verify is None else _checked_verify(verify)
        self.cert = None if cert is None else _checked_cert(cert)
        self.proxies = {} if proxies is None else checked_proxies(proxies)
        self.auth = None if auth is None else _checked_auth(auth)
        self._trusts_usual = self.verify is True
        if self.files_version() is not None:
            self.server_context()  # so that a bad file is reported now

    def files_version(self) -> object:
        """A value that changes when a file of `verify` or `cert` does. None if there are none."""
        paths = [self.verify] if isinstance(self.verify, str) else []
        paths += self.cert.paths if self.cert else []
        return version_of(paths) if paths else None

    def elsewhere(self) -> "ConnectionOptions":
        """The options for a fallback at another address.

        It needs the proxies to get out, and perhaps the authority that a proxy signs with. It
        must not get our credentials, and its own certificate is always checked.
        """
        other = copy(self)
        other.verify, other._trusts_usual = self.verify or True, True
        other.cert = other.auth = None
        return other

    def server_context(self) -> ssl.SSLContext:
        trusted = self._trusted()
        return self.cert.context(trusted) if self.cert else shared_context(trusted)

    def proxy_context(self) -> ssl.SSLContext:
        """For an HTTPS proxy, which is checked like the server but is not shown `cert`."""
        return shared_context(self._trusted())

    def _trusted(self) -> tuple[Authorities, ...]:
        own = (Authorities(self.verify, "verify"),) if isinstance(self.verify, str) else ()
        return (*usual_authorities(), *own) if self._trusts_usual else own


def _checked_verify(verify: object) -> bool | str:
    if isinstance(verify, bool):
        return verify
    return _path(verify, "verify must be True, False, or the path of a CA file or directory.")


def _checked_cert(cert: object) -> ClientCertificate:
    advice = "cert must be the path of a PEM file, or a pair of paths: (certificate, key)."
    certificate, key = cert if isinstance(cert, tuple | list) and len(cert) == 2 else (cert, None)
    return ClientCertificate(
        _path(certificate, advice), None if key is None else _path(key, advice)
    )


def _path(value: object, advice: str) -> str:
    """An absolute path, which stays right if the program changes its directory."""
    path = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    # The text of a key, given in place of its path, must not be quoted back in an error.
    if not path or "-----BEGIN" in path or "\0" in path:
        raise ConfigError(advice)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _checked_auth(auth: object) -> Callable[[Any], Any]:
    match auth:
        case (str() | bytes() as user, str() | bytes() as password):
            if any(isinstance(part, str) and max(part, default="") > "\xff" for part in auth):
                raise ConfigError("auth has a character outside Latin-1. Give it as bytes instead.")
            return HTTPBasicAuth(user, password)  # type: ignore[arg-type]
    if not callable(auth) or isinstance(auth, type):
        raise ConfigError(
            "auth must be a (user, password) pair, an instance of requests.auth.AuthBase, or a "
            "function that takes a request and returns it."
        )
    return auth
