"""Turns the address that `connect` was given into one target for each server."""

from __future__ import annotations

import ipaddress
import re
import socket
from typing import NamedTuple

from fp8d._errors import InvalidArgumentError

_NAME_AND_PORT = re.compile(r"([\w.-]+):(\d+)")
_LOOPBACK = re.compile(r"(127\.[\d.]+|localhost|\[::1\]):\d+")


class Target(NamedTuple):
    address: str
    # The name and port that `address` was resolved from, which a certificate must match.
    authority: str | None = None

    @property
    def direct(self) -> bool:
        """Whether to pass over any HTTP proxy that the environment names."""
        return self.authority is not None or bool(_LOOPBACK.fullmatch(self.address))


class Addresses:
    """Thread-safe.

    Attributes:
        several: Whether they may stand for more than one server, now or later.
    """

    def __init__(self, text: str) -> None:
        self._given = [address.strip() for address in text.split(",")]
        if not all(self._given):
            raise InvalidArgumentError(
                f'{text!r} has an empty address; give "HOST:PORT" or "unix:PATH", with commas '
                "between several"
            )
        self._resolved = {address: [Target(address)] for address in self._given}
        self.several = len(self._resolved) > 1 or _dns_name(self._given[0]) is not None

    def resolve(self) -> list[Target]:
        """A name that cannot be resolved keeps its last targets, or is left to gRPC."""
        for address in self._given:
            if name := _dns_name(address):
                try:
                    found = socket.getaddrinfo(*name, type=socket.SOCK_STREAM)
                except (OSError, UnicodeError):
                    continue
                hosts = (f"[{to[0]}]" if ":" in str(to[0]) else to[0] for *_, to in found)
                self._resolved[address] = [Target(f"{h}:{name[1]}", address) for h in hosts]
        return list(dict.fromkeys(t for targets in self._resolved.values() for t in targets))


def _dns_name(address: str) -> tuple[str, str] | None:
    """The host and port, unless the address needs no lookup here."""
    match = _NAME_AND_PORT.fullmatch(address)
    if match is None or match[1] in ("unix", "localhost"):
        return None
    try:
        ipaddress.ip_address(match[1])
    except ValueError:
        # Not at the top, where it would slow every program's start.
        import urllib.request

        proxies = urllib.request.getproxies().keys() & {"grpc", "https", "http"}
        if not proxies or urllib.request.proxy_bypass(match[1]):
            return match[1], match[2]
    return None
