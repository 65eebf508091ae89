"""Calls to one run of a server, which are sent again when a connection breaks."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from fp8d._errors import DisplacedError, UnavailableError
from fp8d._info import ServerInfo
from fp8d._transport.connection import Connection, RawMethod
from fp8d._transport.credentials import Metadata
from fp8d._transport.retry_budget import RetryBudget
from fp8d._transport.stripes import Stripes
from fp8d.v1 import session_pb2


@dataclass(frozen=True, eq=False)
class Server:
    """One run of a server's process, as it described itself."""

    connection: Connection
    stripes: Stripes
    info: ServerInfo

    @property
    def address(self) -> str:
        return self.connection.address

    @property
    def pin(self) -> Metadata:
        """With this, any other process refuses a call."""
        return (("fp8d-instance", self.info.instance_id),)

    @property
    def devices(self) -> list[str]:
        return [device.name for device in self.info.devices]

    def call(self, request: Message) -> Any:
        """As `Connection.call`, for this process alone."""
        return self.connection.call(request, self.pin)

    def export(self, session_id: str, *, for_move: bool) -> session_pb2.SessionState:
        """`for_move` pauses this server's copy, so that no holder changes it afterwards."""
        request = session_pb2.ExportSessionRequest(session_id=session_id, for_move=for_move)
        state: session_pb2.SessionState = self.call(request).state
        return state

    def can_take(self, session: session_pb2.Session) -> bool:
        """Without starving the others. A paused session holds no passes, so it needs more."""
        free = min(d.memory_limit_bytes - d.memory_used_bytes for d in self.info.devices)
        return not self.info.session_count or 2 * session.memory_bytes <= free

    def same_as(self, other: Server) -> bool:
        return self.info.instance_id == other.info.instance_id


class RetryingChannel:
    """Gives each of one holder's calls an id, so that a retry is safe. Thread-safe.

    Args:
        reconnect: The seconds that a call waits for the server.
        is_elsewhere: Whether to give up on a server that does not answer, for another.
        on_outage: Is told of each failed retry.
        epoch: The session's, or 0 without one. In any other, the server refuses these calls.
    """

    def __init__(
        self,
        server: Server,
        reconnect: float,
        is_elsewhere: Callable[[], bool],
        on_outage: Callable[[str], None],
        epoch: int,
    ) -> None:
        self.server, self.connection = server, server.connection
        self.limits = server.info.limits
        self.release = server.connection.release
        self.epoch = epoch
        self._pin = (*server.pin, ("fp8d-epoch", str(epoch))) if epoch else server.pin
        self._reconnect, self._is_elsewhere, self._on_outage = reconnect, is_elsewhere, on_outage
        # The server remembers one call of each caller. These have none under way.
        self._callers: list[int] = []
        self._numbers = itertools.count(1)

    def call(
        self,
        request: Message | bytes,
        *,
        rpc: RawMethod | None = None,
        size: int | None = None,
    ) -> Any:
        """As `Connection.call`. It takes effect once, or raises DisplacedError to go elsewhere.

        `size` bounds a request with tensors, so that it need not wait behind others' large ones.
        """
        try:
            caller = self._callers.pop()
        except IndexError:
            caller = secrets.randbits(64)
        metadata = (*self._pin, ("fp8d-call-id", f"{caller}.{next(self._numbers)}"))
        if size is not None:
            metadata += (("fp8d-request-bytes", str(size)),)
        budget = None
        try:
            while True:
                try:
                    return self.connection.call(request, metadata, rpc)
                except DisplacedError as error:
                    error.retried = budget is not None
                    raise
                except UnavailableError as error:
                    # The first retry is at once, since a cut alone needs no more.
                    if (budget or not self._reconnect) and self._is_elsewhere():
                        displaced = DisplacedError(error)
                        displaced.retried = True
                        raise displaced from None
                    if budget:
                        self._on_outage(str(error))
                    budget = budget or RetryBudget(self._reconnect)
                    budget.await_server(str(error))
        finally:
            self._callers.append(caller)
