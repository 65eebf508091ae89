"""One holder's part in a session: its lease, its trainer, and its end."""

from __future__ import annotations

import atexit
import contextlib
import threading
import weakref
from collections.abc import Sequence

from fp8d._errors import (
    DeadlineExceededError,
    DrainingError,
    NotFoundError,
    SessionExpiredError,
    UnavailableError,
)
from fp8d._recovery.outage_log import OutageLog
from fp8d._recovery.recovery_state import RecoveryState
from fp8d._recovery.servers import Servers
from fp8d._recovery.session_locator import SessionLocator, StateSource
from fp8d._recovery.step_ledger import Seen
from fp8d._transport import lease
from fp8d._transport.retrying_channel import Server
from fp8d._transport.scope import Cancellation
from fp8d.v1 import session_pb2

# How soon an idle holder notices that its server is draining.
_DRAIN_POLL_SECONDS = 1.0
# A renewal also notices a restart, and other holders wait only 10 s for this one's layers.
_RESTART_POLL_SECONDS = 3.0


class SessionFailover(SessionLocator):
    """The `Failover` of one `Session` object.

    Attributes:
        left: Whether this holder has detached from the session, or deleted it.
    """

    def __init__(
        self, servers: Servers, server: Server, session: session_pb2.Session, owned: bool
    ) -> None:
        super().__init__(servers, server, session, owned)
        self.left = self._movable = False
        self._lease = Cancellation()
        self._renewer: threading.Thread | None = None

    @property
    def displaced(self) -> bool:
        """Whether the next call must first find the session, or restore it."""
        return self._displaced is not None

    def displace(self, cause: str, step: int = 0) -> None:
        """Has the next call look for a copy that has reached `step`, or import the trainer's."""
        self._renewed_step = max(self._renewed_step, step)
        self._displaced = cause

    def follow(self, link: StateSource) -> None:
        self._link, self.backup = link, None

    def unfollow(self, log: OutageLog) -> None:
        """Ends `follow`, unless a link with another log has taken over."""
        if (link := self._link) and link.log is log:
            self._link = None

    def drain(self) -> None:
        """Waits until the server has a trainer's steps. Not within `run`, which they may need."""
        if link := self._link:
            link.drain()

    def record(self, step: int, observations: Sequence[Seen]) -> None:
        """Notes amaxes that the server has merged into that step."""
        self.ledger.record(step, observations)
        if link := self._link:
            link.recorded(observations)

    def keep_alive(self, holder: object) -> None:
        """Renews the lease until `leave`, or until `holder` is dropped."""
        weakref.finalize(holder, self._lease.request)
        period = lease.period_of(self.session)
        # A lone server with a store keeps the session by itself.
        needs_help = self.servers.several or not self.binding.server.info.stores_sessions
        self._movable = self.owned and needs_help and self.settings.reconnect > 0
        _RENEWING.add(self)
        if self._movable and not self.displaced:
            with contextlib.suppress(DeadlineExceededError, UnavailableError):
                self.binding.connection.call(self._renewal())
        pause = min(period, _DRAIN_POLL_SECONDS if self._movable else _RESTART_POLL_SECONDS)
        self._renewer = lease.repeat(
            self._renew_lease, pause, period, self._lease, self.stop_renewing
        )

    def replace(self, server: Server, session: session_pb2.Session) -> None:
        """Serves another session, as its owner. Call `leave` first."""
        if self._renewer:
            self._renewer.join()
        self.binding = self._bind(server, session)
        self._begin(session, owned=True)
        self._displaced, self.left, self._lease = None, False, Cancellation()

    def leave(self, *, session_ends: bool) -> None:
        self.owned, self.left = False, True
        if self.settings.forked:
            return
        if session_ends:
            self._movable = False
        self.stop_renewing()
        self.binding.release(session_ends=session_ends)

    def stop_renewing(self) -> None:
        """Also tells the server that a drain need not wait for this holder to move the session."""
        movable, self._movable = self._movable, False
        self._lease.cancel()
        if movable:
            request = session_pb2.RenewSessionRequest(
                session_id=self.session.id, movable=False, resume=False
            )
            self.binding.connection.release(request)

    def delete(self) -> None:
        """It waits for no server."""
        self.leave(session_ends=True)
        self.recovery_state = RecoveryState(self.settings.reconnect)
        request = session_pb2.DeleteSessionRequest(session_id=self.session.id)
        try:
            self.binding.connection.call(request)
        except (NotFoundError, UnavailableError):
            if not self.servers.several or not (copies := self._search().copies):
                raise
            for server in copies:
                server.connection.call(request)

    def _renewal(self) -> session_pb2.RenewSessionRequest:
        request = session_pb2.RenewSessionRequest(session_id=self.session.id)
        if self._movable:
            request.movable = True
        return request

    def _renew_lease(self) -> None:
        try:
            self.run(self._renew)
        except NotFoundError as error:
            # An idle trainer must not take a later restart for the cause.
            if not isinstance(error, SessionExpiredError):
                self.restorable = False
            raise
        self._delete_abandoned()

    def _renew(self) -> None:
        renewed = self.binding.call(self._renewal()).session
        self._renewed_step = renewed.step
        if renewed.paused and self._movable:
            raise DrainingError(f"the server at {self.binding.server.address} is stopping")


_RENEWING: weakref.WeakSet[SessionFailover] = weakref.WeakSet()


@atexit.register
def _stop_renewing() -> None:
    for failover in list(_RENEWING):
        if not failover.settings.forked:
            failover.stop_renewing()
