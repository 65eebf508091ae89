"""A session's steps and slots, whether the server holds them or a trainer does."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, SupportsFloat

from fp8d._calls.endpoint import Endpoint
from fp8d._calls.trainer import Trainer
from fp8d._calls.trainer_link import TrainerLink, with_open_amaxes
from fp8d._errors import REFUSALS, InvalidArgumentError, StaleStepError, UnavailableError
from fp8d._info import OperandHealth, SessionInfo, Slot, operand_health, session_info, slot_info
from fp8d._recovery import scaling_state
from fp8d._recovery.failover import in_open_step, recovering
from fp8d._recovery.session_failover import SessionFailover
from fp8d._recovery.state_backup import StateBackup
from fp8d._recovery.step_ledger import Seen, observe_request
from fp8d._tensors.enums import FORMATS
from fp8d._transport.interrupts import all_or_nothing
from fp8d.v1 import run_pb2, session_pb2, tensor_pb2


class ScalingCalls(Endpoint):
    """The part of `Session` that is about delayed scaling."""

    _failover: SessionFailover

    def __init__(self, failover: SessionFailover) -> None:
        super().__init__(failover)
        self._step_lock, self._link_lock = threading.Lock(), threading.Lock()
        self._link: TrainerLink | None = None
        self._backs_up = False

    @property
    def step_number(self) -> int:
        """The open step, as this object knows it and as its calls carry it."""
        return self._link.open_step() if self._link else self._failover.ledger.step

    @property
    def open_amaxes(self) -> dict[str, float]:
        """By slot, what this object's calls have recorded in the open step. It takes no call."""
        if self._link is None:
            return self._failover.ledger.amaxes()
        rising = sorted(self._link.open_amaxes(), key=lambda seen: seen[2])
        return {slot: amax for slot, _, amax in rising}

    def step(self, amaxes: Mapping[str, SupportsFloat] | None = None) -> int:
        """Commits the open step's amaxes to every slot's history; returns the new step's number.

        When several holders of a session each call this once a step, only the first commits.

        Args:
            amaxes: Observed first, in the same call. Holders that share a step give the same ones.
        """
        if self._link is None:
            try:
                return self._step(amaxes)
            except REFUSALS:
                raise
            except BaseException:
                self._failover.ledger.in_doubt = True
                raise
        observations = self._observations(amaxes or {}, None)
        self._link.settle()
        self._link.commit({slot: amax for slot, _, amax in observations if amax < math.inf})
        return self._link.open_step()

    def refresh(self) -> int:
        """Renews the lease, catches up with steps committed elsewhere, and returns the open one."""
        self._failover.drain()
        step = self._renew()
        return self._link.skip_to(step) if self._link else step

    @in_open_step
    def observe(self, amaxes: Mapping[str, SupportsFloat], *, format: str | None = None) -> int:
        """Merges amaxes found elsewhere into the open step; returns how many were not finite.

        Without `format`, a slot keeps its own, and a new one gets "e4m3".
        """
        items, step = self._observations(amaxes, format), self._failover.ledger.step
        responses = self._failover.binding.call_in_parts(partial(observe_request, step), items)
        self._failover.record(step, [item for item in items if item[2] < math.inf])
        return sum(response.nonfinite for response in responses)

    def info(self) -> SessionInfo:
        self._failover.drain()
        return session_info(self._get().session)

    def health(self) -> list[OperandHealth]:
        """The worst first: the operands of its layers, and the worst that its trainer reported."""
        self._failover.drain()
        return list(map(operand_health, self._get(all_health=True).health))

    def slot(self, name: str) -> Slot:
        # The server does not know a trainer's slot before the end of its first step.
        if self._link and name in self.open_amaxes:
            return self.slots()[name]
        self._failover.drain()
        return slot_info(self._get(slots=[name]).slots[0])

    def slots(self) -> dict[str, Slot]:
        self._failover.drain()
        found = self._get(all_slots=True)
        slots = {slot.name: slot_info(slot) for slot in found.slots}
        if self._link is None:
            return slots
        return with_open_amaxes(slots, self._link.open_amaxes(), found.session)

    def state_dict(self) -> dict[str, Any]:
        """The scaling state as plain values, for `Client.session(state=...)` on any server."""
        if self._link:
            return self._link.state_dict()
        failover = self._failover
        try:
            return scaling_state.to_dict(failover.export())
        except UnavailableError:
            state = failover.carried or failover.backed_up_state() or failover.stranded_state()
            if state is None:
                raise
        return scaling_state.to_dict(state)

    def _follow(self, make: Callable[[], Trainer]) -> Trainer:
        """The session's trainer, which holds the scaling state from the first call on.

        That call makes it and loads the state into it. It must not refer to the session.
        """

        def start(state: dict[str, Any]) -> TrainerLink:
            trainer = make()
            trainer.load(state)
            self._link = TrainerLink(self._failover, trainer, state)
            weakref.finalize(self, self._link.finish)
            return self._link

        with self._link_lock:
            if (link := self._link) is None:
                opened = self._failover.session
                unused = self._failover.ledger.step == opened.slot_count == 0
                state = scaling_state.initial(opened) if unused else self.state_dict()
                link = all_or_nothing(partial(start, state))
            return link.trainer

    def _back_up(self) -> None:
        """From now on, an owner makes the session again if a server without a store loses it."""
        failover, self._backs_up = self._failover, True
        has_copy = self._link or failover.backup or failover.binding.server.info.stores_sessions
        if failover.owned and failover.settings.reconnect and not has_copy:
            failover.backup = StateBackup(failover.export())

    def _end_step(self, amaxes: Mapping[str, float] | None = None) -> None:
        """As `step`, but with a trainer it waits for neither the GPU nor the server."""
        if self._link:
            self._link.commit(amaxes or {})
        else:
            self.step(amaxes)

    def _catch_up(self) -> bool:
        """After a StaleStepError: whether a step that this object gave up on explains it.

        Asking any earlier could overtake that step on the server.
        """
        if in_doubt := self._failover.ledger.in_doubt:
            self.refresh()
        return in_doubt

    @recovering
    def _renew(self) -> int:
        with self._step_lock:
            renewed = self._failover.binding.call(session_pb2.RenewSessionRequest())
            return self._failover.ledger.enter(renewed.session.step)

    @recovering
    def _step(self, amaxes: Mapping[str, SupportsFloat] | None) -> int:
        binding, ledger = self._failover.binding, self._failover.ledger
        with self._step_lock:
            step, items = ledger.step, self._observations(amaxes or {}, None)
            if (backup := self._failover.backup) and not backup.shared:
                exported = binding.call(session_pb2.ExportSessionRequest(for_move=False)).state
                backup.before_commit(exported, ledger, items)
            if not items:
                return ledger.enter(binding.call(session_pb2.StepRequest(step=step)).step)
            most = binding.capacity.described_items
            # If another holder has committed the step, the last call shows whether it was the same.
            with contextlib.suppress(StaleStepError):
                binding.call_in_parts(partial(observe_request, step), items[:-most])
            run = run_pb2.RunRequest(step=step)
            run.operations.add(observe=observe_request(0, items[-most:]))
            run.operations.add().step.SetInParent()
            return ledger.enter(binding.call(run).results[-1].step.step)

    def _observations(self, amaxes: Mapping[str, SupportsFloat], format: str | None) -> list[Seen]:
        number = tensor_pb2.FORMAT_UNSPECIFIED if format is None else FORMATS.number(format)
        items = [(self._checked_slot(k), number, float(v)) for k, v in amaxes.items()]
        for slot, _, amax in items:
            if -math.inf < amax < 0:
                raise InvalidArgumentError(f'slot "{slot}": the amax {amax} is negative')
        return items

    def _get(self, **which_slots: Any) -> Any:
        return self._failover.call(session_pb2.GetSessionRequest(**which_slots))
