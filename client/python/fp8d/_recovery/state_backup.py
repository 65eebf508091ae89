"""The owner's copy of a scaling state that the server holds in memory alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fp8d._recovery import scaling_state
from fp8d._recovery.server_slots import ServerSlots
from fp8d._recovery.step_ledger import Seen, StepLedger
from fp8d.v1 import session_pb2

# See `generation` in session.proto.
_REBUILD_GENERATIONS = 1 << 16


class StateBackup:
    """The server's last export, and the owner's amaxes since. They give the server's state only
    while no other holder records or commits, so the first sign of one ends the backup.

    The export precedes the commit, since a crash could come between the commit and a later one.

    Attributes:
        shared: Whether there has been such a sign.
    """

    def __init__(self, exported: session_pb2.SessionState) -> None:
        self._first = self._exported = exported
        self._committed: Sequence[Seen] | None = None
        self.shared = False

    def before_commit(
        self, exported: session_pb2.SessionState, ledger: StepLedger, added: Sequence[Seen]
    ) -> None:
        """The owner is about to observe `added`, and commit its open step."""
        own = ledger.amaxes()
        if exported.step == self._first.step:
            for slot in self._first.slots:
                own[slot.name] = max(slot.open_amax, own.get(slot.name, 0.0))
        for name, _, given in added:
            # An earlier try of this commit may have observed them.
            own[name] = max(given, own.get(name, 0.0))
        if exported.step == ledger.step:
            self.shared |= not self._reaches(ledger.step) or any(
                slot.open_amax > (amax := own.get(slot.name, 0.0))
                and slot.open_amax > np.float32(amax)
                for slot in exported.slots
            )
            self._exported, self._committed = exported, added

    def state(self, ledger: StepLedger) -> session_pb2.SessionState | None:
        """In the owner's open step; None if that is not known."""
        if self.shared or not self._reaches(ledger.step):
            return None
        state = scaling_state.to_dict(self._exported)
        slots = ServerSlots(state["options"])
        slots.learn(state, lambda _: False)
        if ledger.step > self._exported.step:
            slots.record(self._exported.step, self._committed or ())
            state["last_commit_digest"] = 0
        slots.record(ledger.step, ledger.observations())
        state |= {"step": ledger.step, "slots": slots.export(ledger.step), "checksum": None}
        message = scaling_state.from_dict(state)
        message.checksum = scaling_state.checksum(message)
        return message

    def _reaches(self, step: int) -> bool:
        last = self._exported.step
        return step == last or (step == last + 1 and self._committed is not None)


def rebuilt_generation(session: session_pb2.Session) -> int:
    return (session.generation // _REBUILD_GENERATIONS + 1) * _REBUILD_GENERATIONS


def is_rebuilt(copy: session_pb2.Session, earlier: session_pb2.Session) -> bool:
    return copy.generation >= rebuilt_generation(earlier)
