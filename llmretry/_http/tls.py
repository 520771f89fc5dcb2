"""TLS contexts: whom a client trusts, and the certificate that it shows."""

import os
import ssl
from functools import lru_cache
from typing import NamedTuple, NoReturn

from requests.utils import DEFAULT_CA_BUNDLE_PATH

from .._base.errors import ConfigError


class Authorities(NamedTuple):
    """A file or a directory of trusted certificates."""

    path: str
    #: The argument or the variable that named it.
    setting: str


def usual_authorities() -> tuple[Authorities, ...]:
    """Those that ``requests`` or the vendors' SDKs would trust in this environment."""

    def named_by(variable: str) -> list[Authorities]:
        return [Authorities(path, variable)] if (path := os.environ.get(variable)) else []

    files = named_by("REQUESTS_CA_BUNDLE") or named_by("CURL_CA_BUNDLE")
    files += named_by("SSL_CERT_FILE")
    # To OpenSSL this is a list, in which a directory that is missing is no error.
    directories = filter(os.path.isdir, os.environ.get("SSL_CERT_DIR", "").split(os.pathsep))
    return (
        *(files or [Authorities(DEFAULT_CA_BUNDLE_PATH, "the certifi package")]),
        *(Authorities(path, "SSL_CERT_DIR") for path in directories),
    )


def shared_context(trusted: tuple[Authorities, ...]) -> ssl.SSLContext:
    """A context with no client certificate. It is shared, because loading one takes 20 ms."""
    return _cached_context(trusted, version_of([authorities.path for authorities in trusted]))


@lru_cache(maxsize=8)
def _cached_context(trusted: tuple[Authorities, ...], version: object) -> ssl.SSLContext:
    return _new_context(trusted)


class ClientCertificate:
    """One client's certificate, in a context that no other client uses."""

    def __init__(self, cert: str, key: str | None) -> None:
        self._cert, self._key = cert, key
        self.as_given = (cert, key) if key else cert
        self.paths = [cert, key] if key else [cert]
        self._loaded: tuple[object, ssl.SSLContext] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return ClientCertificate, (self._cert, self._key)

    def context(self, trusted: tuple[Authorities, ...]) -> ssl.SSLContext:
        """The context, loaded again if a file has changed, as when a certificate is renewed."""
        paths = self.paths + [authorities.path for authorities in trusted]
        version, loaded = version_of(paths), self._loaded
        if loaded is None or loaded[0] != version:
            try:
                loaded = version, self._load(trusted)
            except ConfigError:
                if loaded is None:
                    raise
                loaded = version, loaded[1]  # a renewal may have replaced only one file so far
            self._loaded = loaded
        return loaded[1]

    def _load(self, trusted: tuple[Authorities, ...]) -> ssl.SSLContext:
        def refuse_to_prompt() -> NoReturn:
            raise ConfigError(
                f"The key in {self.paths[-1]} is encrypted, and cert takes no password. "
                "Decrypt it with 'openssl pkey'."
            )

        context = _new_context(trusted)
        context.post_handshake_auth = True  # some servers ask only once they have seen the path
        try:
            context.load_cert_chain(self._cert, self._key, refuse_to_prompt)
        except OSError as error:
            cause = error.strerror
            if isinstance(error, ssl.SSLError):
                cause = "it needs a certificate and the key that belongs to it, both as PEM"
            files = " and ".join(self.paths)
            raise ConfigError(f"Cannot load cert from {files}: {cause}.") from None
        return context


def _new_context(trusted: tuple[Authorities, ...]) -> ssl.SSLContext:
    """With nobody `trusted`, the server is not checked at all."""
    if not trusted:
        unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
        return unchecked
    context = None
    for authorities in trusted:
        path = authorities.path
        file, directory = (None, path) if os.path.isdir(path) else (path, None)
        try:
            if context is None:
                context = ssl.create_default_context(cafile=file, capath=directory)
            else:
                context.load_verify_locations(file, directory)
        except OSError as error:
            cause = "it is not a PEM file" if isinstance(error, ssl.SSLError) else error.strerror
            raise ConfigError(
                f"Cannot load the certificates in {path}: {cause}. Check {authorities.setting}."
            ) from None
    assert context is not None
    context.hostname_checks_common_name = False
    return context


def version_of(paths: list[str]) -> tuple[object, ...]:
    """A value that changes whenever a context made from these files would."""
    version: list[object] = [ssl.SSLContext]  # gevent replaces the class, perhaps after a call
    for path in paths:
        try:
            status = os.stat(path)
            version.append((path, status.st_ino, status.st_size, status.st_ctime_ns))
        except OSError:
            version.append(None)
    return tuple(version)
