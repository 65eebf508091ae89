"""A holder's own copy of the slots that its trainer does not hold."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fp8d._recovery.step_ledger import Seen
from fp8d._tensors.enums import FORMATS

# Slot, format and amax.
Amax = tuple[str, str, float]

_MAX_UNFOLDED_STEPS = 1024
_FP32_MAX = float(np.finfo(np.float32).max)


class _History(NamedTuple):
    format: str
    amaxes: list[float]
    previous_amax: float
    # The open step when this was last known to be right.
    step: int


class ServerSlots:
    """Lets a checkpoint or an import have those slots while the server is away. Thread-safe.

    It knows the amaxes that this holder recorded, and the exports that it was shown. A step's
    amaxes are kept apart until `fold`, since the server and the GPU both lag behind the caller.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._length: int = options["history_len"]
        self._takes_max: bool = options["algorithm"] == "max"
        self._lock = threading.Lock()
        self._histories: dict[str, _History] = {}
        self._steps: dict[int, dict[str, Amax]] = {}

    def record(self, step: int, observations: Iterable[Seen]) -> None:
        """Merges by maximum. As on the server, only a finite amax above 0 counts."""
        with self._lock:
            for slot, number, given in observations:
                if 0 < given <= _FP32_MAX and (amax := float(np.float32(given))):
                    format = FORMATS.name(number) if number else self._format(slot)
                    self._merge(step, (slot, format, amax))
            if len(self._steps) > _MAX_UNFOLDED_STEPS:
                self._commit(self._histories, self._steps.pop(first := min(self._steps)), first)

    def amaxes(self, step: int) -> list[Amax]:
        with self._lock:
            return list(self._steps.get(step, {}).values())

    def fold(self, open_step: int) -> None:
        """Commits the earlier steps, which nobody will ask about again."""
        if not self._steps:
            return
        with self._lock:
            for step in sorted(step for step in self._steps if step < open_step):
                self._commit(self._histories, self._steps.pop(step), step)

    def learn(self, state: Mapping[str, Any], is_trainers: Callable[[str], bool]) -> None:
        """Takes the slots of a server's export, unless it has something newer."""
        step = state["step"]
        with self._lock:
            for name, slot in state["slots"].items():
                known = self._histories.get(name)
                if is_trainers(name) or (known and known.step > step):
                    continue
                format = slot["format"]
                self._histories[name] = _History(
                    format, slot["history"], slot["previous_amax"], step
                )
                if slot["open_amax"]:
                    self._merge(step, (name, format, slot["open_amax"]))

    def export(self, open_step: int) -> dict[str, dict[str, Any]]:
        """The slots as `Session.state_dict()` has them in that step."""
        with self._lock:
            histories = self._histories.copy()
            for step in sorted(step for step in self._steps if step < open_step):
                self._commit(histories, self._steps[step], step)
        slots = {
            name: {
                "format": format,
                "history": list(amaxes),
                "open_amax": 0.0,
                "previous_amax": previous if step == open_step else self._choose(amaxes),
            }
            for name, (format, amaxes, previous, step) in histories.items()
        }
        merge_open_amaxes(slots, self.amaxes(open_step))
        return slots

    def _format(self, slot: str) -> str:
        if history := self._histories.get(slot):
            return history.format
        for amaxes in self._steps.values():
            if slot in amaxes:
                return amaxes[slot][1]
        return "e5m2" if slot.endswith("/grad_output") else "e4m3"

    def _merge(self, step: int, seen: Amax) -> None:
        amaxes = self._steps.setdefault(step, {})
        if seen[2] >= amaxes.get(seen[0], seen)[2]:
            amaxes[seen[0]] = seen

    def _choose(self, amaxes: list[float]) -> float:
        return max(amaxes if self._takes_max else amaxes[-1:], default=0.0)

    def _commit(self, histories: dict[str, _History], amaxes: dict[str, Amax], step: int) -> None:
        for name, format, amax in amaxes.values():
            old = histories.get(name) or _History(format, [], 0.0, step)
            # Otherwise an export has brought this step already.
            if old.step <= step:
                newer = [*old.amaxes, amax][-self._length :]
                histories[name] = _History(old.format, newer, self._choose(old.amaxes), step + 1)


def merge_open_amaxes(slots: dict[str, dict[str, Any]], amaxes: Iterable[Amax]) -> None:
    """Raises the open amaxes of a state's slots, and adds the slots that it lacks."""
    for name, format, amax in amaxes:
        new = {"format": format, "history": [], "open_amax": 0.0, "previous_amax": 0.0}
        slot = slots.get(name, new)
        slots[name] = slot | {"open_amax": max(slot["open_amax"], amax)}
