"""What one holder of a session notes of the open step: to save round trips, and to tell again."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable

from fp8d.v1 import session_pb2, tensor_pb2

# So that their names always fit in a message, beside the call that takes them along.
_DROPS_PER_CALL = 64

# Slot, format and amax.
Seen = tuple[str, tensor_pb2.Format, float]


def observe_request(step: int, observations: Iterable[Seen]) -> session_pb2.ObserveRequest:
    request = session_pb2.ObserveRequest(step=step)
    for slot, format, amax in observations:
        request.observations.add(slot=slot, format=format, amax=amax)
    return request


class StepLedger:
    """Thread-safe.

    Attributes:
        step: The open step, as the holder knows it.
        drops: Handles for a later call to free. Finalizers add to it, so it has no lock.
        in_doubt: Whether the server may have committed `step`, in a call that was given up.
    """

    def __init__(self, step: int) -> None:
        self.step, self.in_doubt = step, False
        self.drops: deque[str] = deque()
        self._lock = threading.Lock()
        self._amaxes: dict[str, float] = {}
        self._formats: dict[str, tensor_pb2.Format] = {}

    def record(self, step: int, observations: Iterable[Seen]) -> None:
        """Merges by maximum, as the server has in that step."""
        with self._lock:
            if step != self.step:
                return
            for slot, format, amax in observations:
                if amax > self._amaxes.get(slot, 0.0):
                    self._amaxes[slot] = amax
                    if format:
                        self._formats[slot] = format

    def amaxes(self) -> dict[str, float]:
        with self._lock:
            return self._amaxes.copy()

    def observations(self) -> list[Seen]:
        formats, unknown = self._formats, tensor_pb2.FORMAT_UNSPECIFIED
        return [(slot, formats.get(slot, unknown), amax) for slot, amax in self.amaxes().items()]

    def enter(self, step: int) -> int:
        with self._lock:
            if step != self.step:
                self._amaxes.clear()
            self.step, self.in_doubt = step, False
        return step

    def take_drops(self, most: int) -> list[str]:
        with self._lock:
            count = min(len(self.drops), most, _DROPS_PER_CALL)
            return [self.drops.popleft() for _ in range(count)]
