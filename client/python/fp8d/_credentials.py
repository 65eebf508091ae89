"""How a client proves who it is, and checks who the server is."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

import grpc

from fp8d._errors import InvalidArgumentError

Metadata = tuple[tuple[str, str], ...]
_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """PEM files, which are read when a client connects.

    Attributes:
        ca_file: The authorities that may have signed the server's certificate; by default gRPC's
            public ones.
        cert_file, key_file: The client's own certificate and key, for mutual TLS.
    """

    ca_file: _Path | None = None
    cert_file: _Path | None = None
    key_file: _Path | None = None


def channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    if (tls.cert_file is None) != (tls.key_file is None):
        raise InvalidArgumentError("mutual TLS needs both cert_file and key_file")
    files = tls.ca_file, tls.key_file, tls.cert_file
    try:
        ca, key, cert = (None if path is None else Path(path).read_bytes() for path in files)
    except OSError as error:
        raise InvalidArgumentError(f"a TLS file cannot be read: {error}") from None
    return grpc.ssl_channel_credentials(ca, key, cert)


def token_metadata(token: str | None) -> Metadata:
    if token is None:
        return ()
    # As it comes from a file, with its newline.
    if not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise InvalidArgumentError("the token must be printable ASCII, with no spaces")
    return (("authorization", f"Bearer {token}"),)
