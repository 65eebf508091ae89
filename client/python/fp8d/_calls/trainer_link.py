"""A session whose scaling state a trainer holds: the side of the threads that call it."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fp8d._calls.step_sender import StepSender
from fp8d._calls.trainer import Trainer
from fp8d._errors import DeadlineExceededError, Error, UnavailableError
from fp8d._info import Slot, optional
from fp8d._recovery import scaling_state
from fp8d._recovery.outage_log import OutageLog
from fp8d._recovery.search import open_session
from fp8d._recovery.server_slots import Amax, ServerSlots, merge_open_amaxes
from fp8d._recovery.session_failover import SessionFailover
from fp8d._recovery.step_ledger import Seen
from fp8d._transport.interrupts import all_or_nothing
from fp8d._transport.retrying_channel import Server
from fp8d._transport.scope import deadline
from fp8d.v1 import session_pb2, tensor_pb2

_EXPORT_SECONDS = 1.0

_IMPORT_SECONDS = 2.0
# As in the ids that servers make.
_ID_BYTES = 16


class TrainerLink:
    """Keeps the trainer and the server in the same step, until `close`.

    The trainer's state is the true one. Recovery asks for it to restore the session.
    """

    def __init__(
        self, failover: SessionFailover, trainer: Trainer, state: Mapping[str, Any]
    ) -> None:
        """The trainer has just loaded `state`."""
        self._failover, self.trainer = failover, trainer
        self.start(state)

    def start(self, state: Mapping[str, Any]) -> None:
        """Begins, or begins again after `close`, from a state that the trainer has loaded."""
        failover = self._failover
        # The trainer's open step, if no CUDA graph was captured or replayed since it last settled.
        self._step: int = failover.ledger.enter(state["step"])
        self.log = OutageLog(failover.session.id, failover.session.label)
        self._slots = ServerSlots(state["options"])
        self._slots.record(self._step, failover.ledger.observations())
        self._resume()

    @property
    def last_known_step(self) -> int:
        return max(self._step, self._sender.trainer_step)

    def commit(self, amaxes: Mapping[str, float]) -> None:
        """Waits for neither the GPU nor the server."""
        self._failover.settings.check_process()
        step, holds = self.last_known_step, self.trainer.holds
        if others := [slot for slot in amaxes if not holds(slot)]:
            unknown = tensor_pb2.FORMAT_UNSPECIFIED
            self._slots.record(step, [(slot, unknown, amaxes[slot]) for slot in others])
        if recorded := self._slots.amaxes(step):
            merged = {slot: max(amax, amaxes.get(slot, 0.0)) for slot, _, amax in recorded}
            amaxes = {**amaxes, **merged}
        self.trainer.commit(amaxes)
        self._step = step + 1

    def settle(self) -> int:
        """Waits for the GPU, and returns the open step."""
        self._failover.settings.check_process()
        self._step = self.trainer.settle()
        return self._step

    def drain(self) -> None:
        """Waits until the server has every committed step, as long as any call would."""
        self._sender.wait(self.settle())

    def open_step(self) -> int:
        """As `settle`, and gives a prompt server the time to get there."""
        self._sender.wait_briefly(step := self.settle())
        return step

    def recorded(self, observations: Iterable[Seen]) -> None:
        """Notes amaxes that the server has merged in a call that followed `drain`."""
        self._slots.record(self._step, observations)

    def open_amaxes(self) -> list[Amax]:
        """A slot may appear twice."""
        return [*self._slots.amaxes(self.open_step()), *self.trainer.open_amaxes()]

    def state_dict(self) -> dict[str, Any]:
        """It asks the server only for other holders' slots, and only if that takes no time."""
        failover = self._failover
        if (
            self._sender.wait_briefly(self.settle())
            and not self.log.fault
            and not failover.displaced
        ):
            with contextlib.suppress(Error), deadline(_EXPORT_SECONDS):
                self.learn(failover.binding.server.export(failover.session.id, for_move=False))
        state = self._committed_state()
        merge_open_amaxes(state["slots"], self.trainer.open_amaxes())
        message = scaling_state.from_dict(state)
        message.checksum = scaling_state.checksum(message)
        return scaling_state.to_dict(message)

    def state_to_import(self) -> session_pb2.SessionState:
        """Touches no GPU, so it lacks the trainer's open amaxes, which come with their step."""
        return scaling_state.from_dict(self._committed_state())

    def learn(self, exported: session_pb2.SessionState) -> None:
        """Keeps the slots of a server's export that the trainer does not hold."""
        if exported.step <= self.last_known_step:
            self._slots.learn(scaling_state.to_dict(exported), self.trainer.holds)

    def skip_to(self, step: int) -> int:
        """Gives the trainer the server's state, if other holders have taken that to `step`."""
        if step > self.settle():
            own = self.state_dict()["slots"]
            state = scaling_state.to_dict(self._failover.export())
            state |= {"slots": own | state["slots"], "checksum": None}
            opened = [(name, slot["format"], slot["open_amax"]) for name, slot in own.items()]
            merge_open_amaxes(state["slots"], opened)
            all_or_nothing(lambda: self._start_again(state))
        return self._step

    def load(self, state: Mapping[str, Any]) -> None:
        """Closes, and has the trainer load the state. If that fails, it goes on as before."""
        self.close()
        try:
            # Steps that were never sent do not lead to the new state.
            self.trainer.take_steps(0)
            self.trainer.load(state)
        except BaseException:
            self._resume()
            raise

    def finish(self) -> None:
        """As `close`, but without waiting, for a session that has been dropped."""
        self._sender.finish()

    def close(self) -> None:
        """Sends the committed steps, waiting only briefly for a server that is away."""
        if not self._failover.settings.forked:
            # A GPU that has failed must not keep the session from closing.
            with contextlib.suppress(Exception):
                self.settle()
            self._sender.close()
            self._failover.unfollow(self.log)

    def _start_again(self, state: Mapping[str, Any]) -> None:
        self.load(state)
        self.start(state)

    def _resume(self) -> None:
        self._failover.follow(self)
        self._sender = StepSender(self._failover, self.trainer, self._slots, self.log, self._step)

    def _committed_state(self) -> dict[str, Any]:
        state = self.trainer.committed_state()
        slots = self._slots.export(state["step"]) | state["slots"]
        merge_open_amaxes(slots, self._slots.amaxes(state["step"]))
        # The digest is the server's, and would make a checkpoint depend on whether that answered.
        return state | {"slots": slots, "checksum": None, "last_commit_digest": 0}


def with_open_amaxes(
    slots: dict[str, Slot], amaxes: Iterable[Amax], session: session_pb2.Session
) -> dict[str, Slot]:
    """The server's slots, with the amaxes that it gets only at the end of the step."""
    for name, format, amax in amaxes:
        slot = slots.get(name) or Slot(
            name, format, [], 0.0, optional(session.options, "initial_scale")
        )
        slots[name] = replace(slot, open_amax=max(slot.open_amax, amax))
    return dict(sorted(slots.items()))


def load_state(
    failover: SessionFailover, link: TrainerLink, request: session_pb2.ImportSessionRequest
) -> tuple[Server | None, session_pb2.Session]:
    """Closes the link, and loads the state into its trainer and into a new session.

    If no server answers, the session is only described, for the next link to import. A state that
    the server refuses changes nothing.
    """
    scaling_state.check(request.state)
    # Chosen here, so that an import whose answer is lost leaves no second session behind.
    request.session_id = secrets.token_hex(_ID_BYTES)
    server: Server | None = None
    session = session_pb2.Session(
        id=request.session_id,
        label=request.label,
        options=request.state.options,
        step=request.state.step,
        lease_seconds=request.lease_seconds,
        device=request.device,
    )
    with contextlib.suppress(UnavailableError, DeadlineExceededError), deadline(_IMPORT_SECONDS):
        server, session = open_session(failover.servers, request, failover.binding.server)
    try:
        link.load(scaling_state.to_dict(request.state))
    except BaseException:
        if server:
            server.connection.release(session_pb2.DeleteSessionRequest(session_id=session.id))
        raise
    return server, session
