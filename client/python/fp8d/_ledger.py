"""What one holder of a session notes between its calls, to save round trips."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable

# So that their names always fit in a message, beside the call that takes them along.
_DROPS_PER_CALL = 64


class Ledger:
    """Thread-safe.

    Attributes:
        drops: Handles for a later call to free. Finalizers add to it, so it has no lock.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._amaxes: dict[str, float] = {}
        self.drops: deque[str] = deque()

    def record(self, amaxes: Iterable[tuple[str, float]]) -> None:
        """Merges by maximum, as the server has."""
        with self._lock:
            for slot, amax in amaxes:
                if amax > self._amaxes.get(slot, 0.0):
                    self._amaxes[slot] = amax

    def amaxes(self) -> dict[str, float]:
        with self._lock:
            return self._amaxes.copy()

    def end_step(self) -> None:
        with self._lock:
            self._amaxes.clear()

    def take_drops(self) -> list[str]:
        with self._lock:
            return [self.drops.popleft() for _ in range(min(len(self.drops), _DROPS_PER_CALL))]
