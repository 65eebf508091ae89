"""What `connect` was given, checked."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from fp8d._errors import ClosedError, InvalidArgumentError
from fp8d._transport.credentials import Credentials

AUTO, NETWORK, SHARED_MEMORY, CUDA_IPC = _NAMES = ("auto", "network", "shared_memory", "cuda_ipc")


@dataclass(frozen=True)
class Settings:
    address: str
    timeout: float | None
    reconnect: float
    credentials: Credentials
    transport: str
    connections: int
    calls_in_flight: int
    chunk_bytes: int
    process: int = field(default_factory=os.getpid)

    def __post_init__(self) -> None:
        if self.transport not in _NAMES:
            known = ", ".join(map(repr, _NAMES))
            raise InvalidArgumentError(f"unknown transport {self.transport!r}; use one of {known}")
        for name in ("connections", "calls_in_flight", "chunk_bytes"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise InvalidArgumentError(f"{name} must be an integer of 1 or more, got {value!r}")
        seconds = self.reconnect
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
            raise InvalidArgumentError(f"reconnect must be 0 seconds or more, got {seconds!r}")

    @property
    def forked(self) -> bool:
        return os.getpid() != self.process

    def check_process(self) -> None:
        if os.getpid() != self.process:
            raise ClosedError(
                f"the client of {self.address} was opened by process {self.process}, and its "
                "sockets and shared memory cannot be used after a fork; start the child with "
                'the "spawn" method and connect there'
            )
