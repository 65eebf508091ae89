"""Follows a session from server to server, and moves it off one that is draining."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterable
from functools import partial
from typing import Protocol

from fp8d._errors import (
    REFUSALS,
    AlreadyExistsError,
    DrainingError,
    FailedPreconditionError,
    LostError,
    NotFoundError,
    SessionExpiredError,
    StaleStepError,
    UnavailableError,
)
from fp8d._recovery.failover import Failover
from fp8d._recovery.outage_log import OutageLog
from fp8d._recovery.recovery_state import RecoveryState
from fp8d._recovery.search import Search, progress
from fp8d._recovery.servers import Servers, Survey
from fp8d._recovery.state_backup import StateBackup, is_rebuilt, rebuilt_generation
from fp8d._recovery.step_ledger import Seen, StepLedger, observe_request
from fp8d._transport.retrying_channel import Server
from fp8d.v1 import session_pb2

# After this long without its server, a trainer's session is imported on another replica.
_FAILOVER_SECONDS = 10.0


class StateSource(Protocol):
    """What recovery needs of a `TrainerLink`, which has the true scaling state of its session."""

    log: OutageLog

    def drain(self) -> None: ...

    def recorded(self, observations: Iterable[Seen]) -> None: ...

    def learn(self, exported: session_pb2.SessionState) -> None: ...

    def state_to_import(self) -> session_pb2.SessionState: ...


class SessionLocator(Failover):
    """The part of `SessionFailover` that finds the session, or makes it again.

    Attributes:
        session: As it was when this holder came to its server.
        owned: Whether this holder opened the session, and so is the one to move it.
        carried: Exported from a paused server, until another has the session.
        backup: Set for an owner that makes the session again if a restart loses it.
        restorable: Whether a trainer or the backup may import the session, as nobody deleted it.
        imported_step: The step at which it last did so.
    """

    def __init__(
        self, servers: Servers, server: Server, session: session_pb2.Session, owned: bool
    ) -> None:
        super().__init__(servers, server, session)
        self._link: StateSource | None = None
        self._begin(session, owned)

    def _begin(self, session: session_pb2.Session, owned: bool) -> None:
        """Forgets all about any earlier session."""
        self.session, self.owned = session, owned
        self.ledger = StepLedger(session.step)
        self.recovery_state = RecoveryState(self.settings.reconnect)
        self.carried: session_pb2.SessionState | None = None
        self._renewed_step = 0
        # An import whose answer was lost may have made a copy too.
        self._generation_sent = 0
        # The address of such an import, until the session has settled.
        self._importing: str | None = None
        self.backup: StateBackup | None = None
        self.restorable, self.imported_step = True, 0
        # The step that a server had acknowledged, until the trainer's import has settled.
        self._acknowledged: int | None = None
        # The addresses that a trainer has left while they were out of reach.
        self._abandoned: set[str] = set()

    def export(self) -> session_pb2.SessionState:
        """The state on the server, which may have to be found first. Not within `run`."""
        state: session_pb2.SessionState = self.call(
            session_pb2.ExportSessionRequest(for_move=False)
        ).state
        return state

    def backed_up_state(self) -> session_pb2.SessionState | None:
        """None unless the backup has all that the server is known to have had."""
        if self.backup is None or self.ledger.step < self._renewed_step:
            return None
        return self.backup.state(self.ledger)

    def stranded_state(self) -> session_pb2.SessionState | None:
        """Of a copy whose move nobody finishes, if every server answers and none has a newer."""
        search = self._search()
        if search.faults or not search.copies:
            return None
        copy = search.copies[server := search.best()]
        if not copy.moving or self._is_stale(copy):
            return None
        return server.export(copy.id, for_move=False)

    def _delete_abandoned(self) -> None:
        """Nothing marks such a copy as stale, so another holder might use it."""
        if not self._abandoned:
            return
        generation, search = self.session.generation, self._search()
        delete = session_pb2.DeleteSessionRequest(session_id=self.session.id)
        stale = [server for server, copy in search.copies.items() if copy.generation < generation]
        for server in stale:
            with contextlib.suppress(NotFoundError):
                server.call(delete)
        self._abandoned -= {server.address for server in (*search.copies, *search.denials)}
        if stale and not search.faults:  # Its server has come back on another address.
            self._abandoned.clear()

    @abc.abstractmethod
    def _renewal(self) -> session_pb2.RenewSessionRequest: ...

    def _last_step(self) -> int:
        return max(self.ledger.step, self._renewed_step)

    def _is_stale(self, copy: session_pb2.Session) -> bool:
        return progress(copy) < (self._last_step(), self.session.generation)

    def _search(self) -> Search:
        return Search.of(self.servers, self.session.id)

    def _is_elsewhere(self, server: Server, denied: bool = False) -> bool:
        """`denied` is whether that server has just said that it lacks something."""
        if not self.servers.several:
            return False
        search, link = self._search(), self._link
        copies = search.copies
        if any(map(server.same_as, copies)):
            return False
        if denied and search.faults and not (link or self.owned):
            # A server that drains deletes a session which has moved, perhaps to one that is away.
            staying = (other for other in search.survey.servers if not other.info.draining)
            if not any(map(server.same_as, staying)):
                # If it was only silent, finding it again is no sign of a load balancer.
                self._saw_drain = True
                return True
        if link and self.restorable and link.log.seconds() > _FAILOVER_SECONDS:
            answering = search.survey.with_room()
            if answering and not any(map(server.same_as, answering)):
                return True
        return not all(map(self._is_stale, copies.values()))

    def _has_moved(self, error: NotFoundError) -> bool:
        if isinstance(error, SessionExpiredError):
            return self._link is not None and self.restorable
        return self._is_elsewhere(self.binding.server, denied=True)

    def _note_outage(self, cause: str) -> None:
        if link := self._link:
            link.log.failed(UnavailableError(cause))

    def _relocate(self, cause: str) -> None:
        search, old = self._search(), self.binding.server
        best = search.best() if search.copies else None
        link = self._link if self.restorable else None
        target, answering = self._importing, {server.address for server in search.survey.servers}
        if target and target not in answering and search.faults and not link:
            # Other holders may be using the copy that an import made, though its answer was lost.
            raise UnavailableError(f"the session may have moved to {target}, which is away")
        if best is None or self._is_stale(search.copies[best]):
            if link:
                self._restore(link, search, cause)
            else:
                self._replace_missing(search, cause)
            return
        copy = search.copies[best]
        if not link and is_rebuilt(copy, self.session) and copy.generation > self._generation_sent:
            raise LostError(
                f'session "{copy.id}" was lost with its server, and another holder has made it '
                "again from a copy that may lack this one's work; attach to it again"
            )
        if copy.paused and self.owned and best.info.draining:
            self._move(search, best, cause)
        elif copy.moving and self.owned:
            # The move was cut short, and no import has made another copy.
            resume = session_pb2.RenewSessionRequest(session_id=copy.id, resume=True)
            resumed = best.call(resume).session
            if resumed.epoch == self.session.epoch:
                self._displaced = None
            else:
                self._settle(search, best, resumed)
        elif copy.moving:
            raise UnavailableError(f"{cause}, and the session's opener has not finished its move")
        elif copy.paused or (best.same_as(old) and best.info.draining):
            raise UnavailableError(cause)
        elif search.in_doubt(best) and best.address != old.address and not link:
            raise UnavailableError(f"{cause}, and the copy at {best.address} may be out of date")
        elif not best.same_as(old) or copy.epoch != self.session.epoch:
            self._settle(search, best, copy)
        else:
            self._displaced = None
            # After a pause, another holder has resumed the session.
            if not link and not self._saw_drain:
                raise FailedPreconditionError(
                    f"a call for {old.address} reached another server ({cause}); give connect the "
                    "servers' own addresses, and not a load balancer's"
                )

    def _replace_missing(self, search: Search, cause: str) -> None:
        """No server that answered has the session as it was."""
        old, label = self.binding.server, f'session "{self.session.id}"'
        denial = next((e for s, e in search.denials.items() if s.address == old.address), None)
        # A store would bring the session back beside an imported copy.
        if self.carried and self.owned and (denial or not old.info.stores_sessions):
            self._import(search, cause, search.survey.servers, self.carried)
            return
        if isinstance(denial, SessionExpiredError):
            raise denial
        if search.faults and not (denial and self.backup and self.owned):
            raise UnavailableError("; ".join(map(str, search.faults)))
        for server, copy in search.copies.items():
            if server.address == old.address:
                raise FailedPreconditionError(
                    f"{label} had reached step {self._last_step()}, but {old.address} has come "
                    f"back with step {copy.step}, as from a backup; go on from a saved "
                    "state_dict(), or attach to it again"
                )
        lost = denial and not old.info.stores_sessions
        if lost and self.owned and self.restorable and (state := self.backed_up_state()):
            state.layer_records.extend(self.recovery_state.records())
            self._mark_rebuilt()
            self._import(search, cause, search.survey.servers, state)
            return
        if denial and (self.owned or not self._saw_drain):
            why = "it was deleted" if old.info.stores_sessions else "the server has no --state_dir"
            if self.backup and lost:
                why += ", and other holders used the session, so this one's copy may be incomplete"
            raise NotFoundError(
                f"{label} is gone: {old.address} has restarted without it, since {why}; go on "
                "from a saved state_dict()"
            )
        raise UnavailableError(cause)

    def _restore(self, link: StateSource, search: Search, cause: str) -> None:
        """Imports the trainer's state, since no server has the session as far along."""
        targets = [server for server in search.survey.servers if not server.info.draining]
        if not targets:
            raise UnavailableError(cause)
        link.log.lost(cause)
        if self._acknowledged is None:
            self._acknowledged = self.ledger.step
        # Only a copy that has all that was acknowledged knows whose weights are the newest.
        current = self.carried
        if current:
            link.learn(current)
        for server, copy in search.copies.items():
            with contextlib.suppress(NotFoundError):
                link.learn(exported := server.export(copy.id, for_move=True))
                copy.moving = True
                if progress(copy) >= (self._acknowledged, self.session.generation):
                    current = exported
        if current is None:
            self._mark_rebuilt()
        state = link.state_to_import()
        state.layer_records.extend(
            current.layer_records if current else self.recovery_state.records()
        )
        self.imported_step = self._renewed_step = self.ledger.enter(state.step)
        old = self.binding.server.address
        if all(server.address != old for server in (*search.copies, *search.denials)):
            self._abandoned.add(old)
        self._import(search, cause, targets, state)

    def _mark_rebuilt(self) -> None:
        """Has the next import's generation tell other holders that it may lack their work."""
        self._generation_sent = max(self._generation_sent, rebuilt_generation(self.session) - 1)

    def _move(self, search: Search, paused: Server, cause: str) -> None:
        self.carried = state = paused.export(self.session.id, for_move=True)
        targets = search.survey.servers
        if paused.info.stores_sessions:  # It can wait for the restart instead.
            targets = [server for server in targets if server.can_take(search.copies[paused])]
        try:
            self._import(search, cause, targets, state)
        except UnavailableError:
            # So that the server exits, and the next on its address can take the session.
            wait = session_pb2.RenewSessionRequest(
                session_id=self.session.id, movable=False, resume=self._importing is None
            )
            paused.connection.release(wait)
            raise

    def _import(
        self, search: Search, cause: str, targets: list[Server], state: session_pb2.SessionState
    ) -> None:
        session = self.session
        request = session_pb2.ImportSessionRequest(
            session_id=session.id,
            state=state,
            lease_seconds=session.lease_seconds,
            label=session.label,
        )
        # Products differ in their last bits between the CPU and a GPU.
        for server in Survey(targets, []).with_room(session.device.partition(":")[0]):
            known = (copy.generation for copy in (session, *search.copies.values()))
            self._generation_sent = max(self._generation_sent, *known) + 1
            request.generation = self._generation_sent
            request.device = session.device if session.device in server.devices else ""
            try:
                # The import itself replaces a moving copy, so that its holders never find none.
                if server in search.copies and not search.copies[server].moving:
                    stale = session_pb2.DeleteSessionRequest(session_id=session.id)
                    server.call(stale)
                self._importing = server.address
                imported = server.call(request).session
            except (DrainingError, *REFUSALS) as error:
                if not isinstance(error, AlreadyExistsError):
                    self._importing = None
                cause += f"; {server.address} refused the session: {error}"
            else:
                self._settle(search, server, imported)
                return
        raise UnavailableError(cause)

    def _settle(self, search: Search, server: Server, session: session_pb2.Session) -> None:
        self.carried = None
        if self.owned or self._link:
            delete = session_pb2.DeleteSessionRequest(session_id=session.id)
            for other in search.copies.keys() - {server}:
                other.connection.release(delete)
        binding = self._bind(server, session)
        binding.call(self._renewal())
        if session.step == self.ledger.step:
            # Another holder may commit the step meanwhile.
            with contextlib.suppress(StaleStepError):
                observe = partial(observe_request, session.step)
                binding.call_in_parts(observe, self.ledger.observations())
        self.recovery_state.lose()
        # Together, or a copy that the import left behind would pass for the only one.
        self.session, self._importing, self._acknowledged = session, None, None
        self._switch(binding, self.recovery_state.restore)
