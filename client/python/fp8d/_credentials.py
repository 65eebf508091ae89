"""The files for TLS that `connect` takes."""

from __future__ import annotations

import os
from dataclasses import dataclass

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """PEM files, which are read when a client connects and again when a connection fails.

    Attributes:
        ca_file: The authorities that may have signed the server's certificate; by default gRPC's
            public ones.
        cert_file, key_file: The client's own certificate and key, for mutual TLS.
    """

    ca_file: FilePath | None = None
    cert_file: FilePath | None = None
    key_file: FilePath | None = None
