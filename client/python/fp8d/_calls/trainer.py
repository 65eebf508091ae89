"""What a session needs of a trainer that runs the kernels in its own process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol


class StepRecord(NamedTuple):
    """What a trainer recorded in one step."""

    step: int
    """The number of the step that was committed."""
    amaxes: list[tuple[str, str, float]]
    """Slot, format ("e4m3" or "e5m2") and amax, which is above 0."""
    elements: int
    nonfinite: int
    clipped: int
    recasts: int
    device: str
    """Either "cpu" or "cuda"."""
    kernels: list[tuple[str, float, int, int]]
    """A sample of launches: name, seconds, bytes and flops."""
    worst: Sequence[tuple[str, int, int, tuple[float, float, float]]] = ()
    """If it took samples: slot, recasts, nonfinite values, and SQNR, flushed share and amax."""


class Trainer(Protocol):
    """Holds the scaling state of the layers that run in this process.

    Only `take_steps`, `wake`, `holds` and `committed_state` may be called from the session's
    background thread. None of those touches the GPU.
    """

    def commit(self, amaxes: Mapping[str, float]) -> None:
        """Merges the amaxes whose slots it holds, then queues the step's commit on its GPU stream.

        It does not wait.
        """

    def settle(self) -> int:
        """Waits for the GPU, and returns the open step."""

    def take_steps(self, timeout: float) -> list[StepRecord]:
        """The committed steps not yet taken, oldest first. Waits up to `timeout` seconds for one.

        It waits without the GIL. Steps also appear with no Python call at all, when a CUDA graph is
        replayed. The queue is bounded: old records are dropped, which shows as a gap in `step`, and
        their counts are added to a later record.
        """

    def wake(self) -> None:
        """Makes a `take_steps` that waits return now."""

    def holds(self, slot: str) -> bool:
        """Whether the slot is one of the trainer's."""

    def committed_state(self) -> dict[str, Any]:
        """Its slots as of the last commit that has run, in `Session.state_dict()`'s form.

        Thread-safe.
        """

    def open_amaxes(self) -> list[tuple[str, str, float]]:
        """Waits for the GPU, and returns the open step's slots, formats and amaxes."""

    def load(self, state: Mapping[str, Any]) -> None:
        """Replaces the options, the step and the slots by those of a `Session.state_dict()`.

        It keeps all of the slots, also those of no layer of its own, so `committed_state` returns
        them too.
        """
