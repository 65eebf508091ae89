"""The answer of `Client.transport` and `Session.transport`."""

from __future__ import annotations

from typing import NamedTuple


class TransportChoice(NamedTuple):
    """How tensors travel, and why."""

    name: str
    """One of "network", "shared_memory" and "cuda_ipc"."""
    reason: str
