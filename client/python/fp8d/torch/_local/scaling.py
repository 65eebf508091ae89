"""The scaling state of layers that run in this process."""

from __future__ import annotations

import atexit
import random
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fp8d
import fp8d_engine
from fp8d._calls.trainer import StepRecord
from fp8d._recovery import scaling_state
from fp8d._transport.interrupts import all_or_nothing
from fp8d.torch._local.tables import DeviceTables
from fp8d.torch._steps import OPERANDS, layers_by_table

_NEW_STATE = {
    "format_version": 1,
    "checksum": None,
    "options": {"history_len": 16, "margin": 0, "algorithm": "max", "initial_scale": None},
    "step": 0,
    "last_commit_digest": 0,
    "slots": {},
}
_FOLLOWED: weakref.WeakSet[LocalScaling] = weakref.WeakSet()


class Counts(NamedTuple):
    elements: int
    nonfinite: int
    clipped: int
    recasts: int


class LocalScaling:
    """A history and its tables. With a session, it is that session's `Trainer` from `start` on.

    Attributes:
        commits: Those that Python has asked for; a graph's replays do not count.
        sample_every: As in LayerGroup.
    """

    def __init__(self, session: fp8d.Session | None, sample_every: int) -> None:
        self.sample_every = sample_every
        self.margin = self.commits = self._countdown = 0
        self.is_started = session is None
        self._history = fp8d_engine.History(_NEW_STATE)
        self.tables = DeviceTables(self._history)
        self._session = session and weakref.ref(session)
        self._rows: dict[str, int] = {}
        # The first row and the number of rows of each layer, and of each stack of experts.
        self._spans: dict[str, tuple[int, int]] = {}
        self._indices: tuple[object, torch.device, Tensor, Tensor] | None = None
        self._countdown_from = 0
        self._random = random.Random(0)

    def add_layers(self, modules: Mapping[str, int]) -> None:
        """Takes each module's name, and its number of experts or 0."""
        new = {
            table: [f"{layer}/{operand}" for layer in layers for operand in OPERANDS]
            for module in modules.items()
            for table, layers in layers_by_table(*module).items()
            if table not in self._spans
        }
        slots = [slot for own in new.values() for slot in own]
        rows = self.tables.add_rows([(slot, _format_of(slot)) for slot in slots])
        self._rows.update(zip(slots, rows, strict=True))
        self._spans.update({table: (self._rows[own[0]], len(own)) for table, own in new.items()})
        self._indices = None

    def can_add(self, name: str, experts: int) -> bool:
        """False if an earlier module of that name has left stacks of another size."""
        return all(
            self._spans[table][1] == len(layers) * len(OPERANDS)
            for table, layers in layers_by_table(name, experts).items()
            if table in self._spans
        )

    def forget_samples(self, name: str, experts: int) -> None:
        """For a module that is gone, or has another recipe."""
        for table in layers_by_table(name, experts):
            self.tables.forget_samples(*self._spans[table])

    def start(self) -> None:
        """Takes the state over from the session."""
        if not self.is_started and self._session and (session := self._session()):
            self._history.keep_records()
            session._follow(lambda: self)
            _FOLLOWED.add(self)
            self.is_started, self._countdown, self._countdown_from = True, 1, 1

    def forget_session(self) -> None:
        self._session, self.is_started, self._countdown = None, True, 0

    def phase_to_time(self, count: int) -> int:
        """Of the next `count`, if the index is among them. One a step is, for the metrics."""
        self._countdown -= count
        return self._countdown + count - 1

    def rows(self, layer: str, device: torch.device) -> Tensor:
        """A layer's or a stack's part of the table. The first call for a device waits for it."""
        first, count = self._spans[layer]
        return self.tables.view(first, count, device)

    def read_amaxes(self, slots: list[str]) -> Tensor:
        """The open step's, with 0 for a slot that has no row. It does not wait for the GPU."""
        amaxes = self.tables.amaxes()
        places, rows = self._locate(slots, amaxes.device)
        return amaxes.new_zeros(len(slots)).index_copy_(0, places, amaxes[rows])

    def write_amaxes(self, slots: list[str], amaxes: Tensor) -> None:
        """They are at least what `read_amaxes` gave, and on its device."""
        places, rows = self._locate(slots, amaxes.device)
        self.tables.set_amaxes(rows, amaxes[places])

    def commit(self, amaxes: Mapping[str, float]) -> None:
        given = [(s, self._slot_format(s), amax) for s, amax in amaxes.items() if self.holds(s)]
        self.tables.commit(given)
        self.commits += 1
        if self._session:
            phases = max(self._countdown_from - self._countdown, 1)
            self._countdown = self._countdown_from = self._random.randint(1, phases)

    def settle(self) -> int:
        self.tables.wait()
        return self._history.step

    def take_steps(self, timeout: float) -> list[StepRecord]:
        return [StepRecord(*fields) for fields in self._history.take_records(timeout)]

    def wake(self) -> None:
        self._history.wake()

    def holds(self, slot: str) -> bool:
        return slot in self._rows or self._history.has_slot(slot)

    def holds_all(self, slots: list[str], device: torch.device) -> bool:
        """Quick after `read_amaxes` on that device, though experts have tens of thousands."""
        return len(self._locate(slots, device)[0]) == len(slots) or all(map(self.holds, slots))

    def committed_state(self) -> dict[str, Any]:
        return self._history.export([])

    def open_amaxes(self) -> list[tuple[str, str, float]]:
        self.settle()
        amaxes = self.tables.amaxes().tolist()
        found = {slot: amax for slot, amax in zip(self._rows, amaxes, strict=True) if amax > 0}
        for slot, _, amax in self.tables.loaded_amaxes:
            found[slot] = max(amax, found.get(slot, 0))
        return [(slot, self._slot_format(slot), amax) for slot, amax in found.items()]

    def state_dict(self) -> dict[str, Any]:
        return self._history.export(self.open_amaxes())

    def load(self, state: Mapping[str, Any]) -> None:
        checked = scaling_state.to_dict(scaling_state.from_dict(state))
        self.settle()
        all_or_nothing(lambda: self._load(checked))

    def _load(self, checked: dict[str, Any]) -> None:
        try:
            self._history.load(checked)
        except ValueError as error:
            raise fp8d.InvalidArgumentError(str(error)) from None
        self.margin = self._history.margin
        slots = checked["slots"].items()
        self.tables.restart([(n, s["format"], s["open_amax"]) for n, s in slots if s["open_amax"]])

    def counts(self) -> dict[str, Counts]:
        """By slot, for every cast so far. It waits for the GPU."""
        rows = zip(self._rows, self.tables.counts(), strict=True)
        return {slot: Counts(*row) for slot, row in rows}

    def health(self) -> dict[str, fp8d.OperandHealth]:
        """By slot, for those that have had a sample, a recast or a nonfinite value."""
        rows = zip(self.counts().items(), self.tables.qualities(), strict=True)
        return {
            slot: fp8d.OperandHealth(slot, counts.recasts, counts.nonfinite, *quality or ())
            for (slot, counts), quality in rows
            if quality or counts.recasts or counts.nonfinite
        }

    def _slot_format(self, slot: str) -> str:
        if slot in self._rows:
            return _format_of(slot)
        format: str = self.committed_state()["slots"][slot]["format"]
        return format

    def _locate(self, slots: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
        """Where in `slots` those with a row are, and their rows. Callers reuse their list."""
        if self._indices is None or self._indices[0] is not slots or self._indices[1] != device:
            pairs = [(i, self._rows[slot]) for i, slot in enumerate(slots) if slot in self._rows]
            places, rows = torch.tensor(pairs, dtype=torch.int64, device=device).view(-1, 2).t()
            self._indices = slots, device, places, rows
        return self._indices[2:]


def _format_of(slot: str) -> str:
    return "e5m2" if slot.endswith("/grad_output") else "e4m3"


@atexit.register
def _finish_steps() -> None:
    """It runs before the sessions send their last steps, since it was registered after them."""
    for scaling in _FOLLOWED:
        scaling.settle()
