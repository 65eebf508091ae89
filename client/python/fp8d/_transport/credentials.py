"""How a client proves who it is, and checks who the server is."""

from __future__ import annotations

import contextlib
import re
import ssl
import threading
from pathlib import Path

import grpc

from fp8d._credentials import FilePath, Tls
from fp8d._errors import InvalidArgumentError

Metadata = tuple[tuple[str, str], ...]


class Credentials:
    """While a file is unusable, as in mid-rotation, its last good contents stay. Thread-safe.

    Attributes:
        channel: For new channels; another object after each change of the TLS files.
        metadata: For every call.
        accepted: Whether a server has answered a call, so that a refusal may be a rotation.
    """

    def __init__(self, tls: Tls | None, token: str | None, token_file: FilePath | None) -> None:
        if token is not None and token_file is not None:
            raise InvalidArgumentError("give token or token_file, not both")
        # Absolute, since the program may change its directory before a rotation.
        self._token_file = _absolute(token_file)
        self._tls = tls and Tls(*map(_absolute, (tls.ca_file, tls.cert_file, tls.key_file)))
        self._lock = threading.Lock()
        self._pem = self._tls and _read_tls(self._tls)
        self.channel = grpc.ssl_channel_credentials(*self._pem) if self._pem else None
        self.metadata = _read_token(self._token_file) if self._token_file else _bearer(token)
        self.accepted = False

    def reload_token(self) -> bool:
        """After a refusal. Returns whether another try may succeed."""
        if self._token_file is None:
            return False
        with contextlib.suppress(InvalidArgumentError):
            self.metadata = _read_token(self._token_file)
        return self.accepted

    def reload_tls(self) -> None:
        if self._tls:
            with self._lock, contextlib.suppress(InvalidArgumentError):
                if (pem := _read_tls(self._tls)) != self._pem:
                    self._pem, self.channel = pem, grpc.ssl_channel_credentials(*pem)


def _absolute(path: FilePath | None) -> Path | None:
    return None if path is None else Path(path).absolute()


def _read_tls(tls: Tls) -> list[bytes | None]:
    """In the order of `grpc.ssl_channel_credentials`, which checks none of them."""
    if (tls.cert_file is None) != (tls.key_file is None):
        raise InvalidArgumentError("mutual TLS needs both cert_file and key_file")
    files = tls.ca_file, tls.key_file, tls.cert_file
    try:
        pem = [None if path is None else Path(path).read_bytes() for path in files]
    except OSError as error:
        raise InvalidArgumentError(f"a TLS file cannot be read: {error}") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if tls.ca_file:
            context.load_verify_locations(tls.ca_file)
        if tls.cert_file:
            context.load_cert_chain(tls.cert_file, tls.key_file, password=b"")
    except OSError as error:
        raise InvalidArgumentError(
            f"the TLS files {', '.join(str(path) for path in files if path)} cannot be used: "
            f"{error}; each must be PEM, and a key must be its certificate's and unencrypted"
        ) from None
    return pem


def _read_token(path: Path) -> Metadata:
    try:
        return _bearer(path.read_text("utf-8-sig", "replace"))
    except (OSError, InvalidArgumentError) as error:
        raise InvalidArgumentError(f"the token file {path} cannot be used: {error}") from None


def _bearer(token: str | None) -> Metadata:
    if token is None:
        return ()
    # As it comes from a file, with its newline.
    if not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise InvalidArgumentError("the token must be printable ASCII, with no spaces")
    return (("authorization", f"Bearer {token}"),)
