"""The way in: a connection to a server, and the sessions opened through it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from typing import Any

from fp8d import _state
from fp8d._connection import Connection
from fp8d._credentials import Tls
from fp8d._errors import InvalidArgumentError
from fp8d._info import ServerInfo, SessionInfo, server_info, session_info
from fp8d._network import Network
from fp8d._quantizer import Quantizer
from fp8d._routes import NAMES, Policy
from fp8d._session import Session
from fp8d._transport import Transport
from fp8d.v1 import service_pb2, session_pb2


def connect(
    address: str = "127.0.0.1:50051",
    *,
    wait: float = 0.0,
    timeout: float | None = None,
    tls: Tls | None = None,
    token: str | None = None,
    transport: str = "auto",
    connections: int = 4,
    calls_in_flight: int = 8,
    chunk_bytes: int = 4 << 20,
) -> Client:
    """Connects to the server at "HOST:PORT" or "unix:PATH", or raises UnavailableError.

    Args:
        wait: Keeps trying for this many seconds, for a server that is still starting.
        timeout: The seconds that each call may take, with all of its chunks and retries.
        tls: Encrypts the connection, for a server with --tls_cert_file.
        token: A bearer token, for a server with --token_file.
        transport: "auto" takes the best that works for each tensor. "network", "shared_memory"
            and "cuda_ipc" insist on that one, and raise TransportError where it cannot be used.
        connections: The connections that large tensors are striped over, opened when needed.
        calls_in_flight: The chunks that are under way at once, over all of them.
        chunk_bytes: The size of a chunk.
    """
    if transport not in NAMES:
        known = ", ".join(map(repr, NAMES))
        raise InvalidArgumentError(f"unknown transport {transport!r}; use one of {known}")
    striping = {
        "connections": connections,
        "calls_in_flight": calls_in_flight,
        "chunk_bytes": chunk_bytes,
    }
    for name, value in striping.items():
        if not isinstance(value, int) or value < 1:
            raise InvalidArgumentError(f"{name} must be an integer of 1 or more, got {value!r}")
    connection = Connection(address, wait, timeout, tls, token)
    try:
        policy = Policy(connection, transport)
    except BaseException:
        connection.close()
        raise
    return Client(Transport(Network(connection, **striping), policy, None))


class Client(Quantizer):
    """Made by `connect`. Thread-safe."""

    def __init__(self, transport: Transport) -> None:
        super().__init__(transport)
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._sessions_lock = threading.Lock()

    def info(self) -> ServerInfo:
        request = service_pb2.GetServerInfoRequest()
        return server_info(self._connection.call(self._stub.GetServerInfo, request))

    def sessions(self) -> list[SessionInfo]:
        """The server's live sessions, oldest first."""
        response = self._connection.call(self._stub.ListSessions, session_pb2.ListSessionsRequest())
        return [session_info(session) for session in response.sessions]

    def session(
        self,
        history_len: int | None = None,
        margin: int | None = None,
        algorithm: str | None = None,
        initial_scale: float | None = None,
        lease: float | None = None,
        label: str = "",
        *,
        device: str | None = None,
        state: Mapping[str, Any] | None = None,
        keep_alive: bool = True,
    ) -> Session:
        """Opens a session, which closing it deletes.

        Args:
            history_len: The committed amaxes that a slot keeps; 16 by default.
            margin: Delayed scales are multiplied by 2^-margin; 0 by default.
            algorithm: The entry of a history that sets the scale: "max" (default), "most_recent".
            initial_scale: The scale of a slot with no history; by default its casts are dynamic.
            lease: The seconds that the session outlives its last use; the server has a default.
            label: Shown in listings.
            device: One of the server's, as in "cuda:1"; by default the one with the fewest.
            state: Goes on from a `Session.state_dict()`, with its scaling options.
            keep_alive: Renews the lease from a background thread until the session is closed.
        """
        given = {
            "history_len": history_len,
            "margin": margin,
            "algorithm": algorithm,
            "initial_scale": initial_scale,
        }
        options = _state.options_message(given)
        if state is None:
            create = session_pb2.CreateSessionRequest(
                options=options, lease_seconds=lease, label=label, device=device
            )
            opened = self._connection.call(self._stub.CreateSession, create).session
        else:
            saved = _state.from_dict(state)
            for name, value in given.items():
                if value is not None and getattr(options, name) != getattr(saved.options, name):
                    raise InvalidArgumentError(f"{name}={value!r} differs from the state's {name}")
            resume = session_pb2.ImportSessionRequest(
                state=saved, lease_seconds=lease, label=label, device=device
            )
            opened = self._connection.call(self._stub.ImportSession, resume).session
        return self._hold(Session(self._transport, opened, owned=True, keep_alive=keep_alive))

    def attach(self, session_id: str, *, keep_alive: bool = True) -> Session:
        """Joins a live session at its open step. Closing the result does not delete it."""
        request = session_pb2.RenewSessionRequest(session_id=session_id)
        found = self._connection.call(self._stub.RenewSession, request).session
        return self._hold(Session(self._transport, found, owned=False, keep_alive=keep_alive))

    def close(self) -> None:
        """Ends the connection. Sessions that are still open live until their leases run out."""
        with self._sessions_lock:
            for session in self._sessions:
                session.detach()
        self._transport.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<fp8d.Client of {self._connection.address}>"

    def _hold(self, session: Session) -> Session:
        with self._sessions_lock:
            self._sessions.add(session)
        return session
