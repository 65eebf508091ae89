"""The way in: a connection to a server, and the sessions opened through it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from typing import Any

from fp8d._calls.endpoint import Endpoint
from fp8d._calls.session import Session
from fp8d._credentials import FilePath, Tls
from fp8d._errors import Error, InvalidArgumentError
from fp8d._info import ServerInfo, SessionInfo, server_info, session_info
from fp8d._recovery import scaling_state
from fp8d._recovery.failover import ClientFailover
from fp8d._recovery.search import Opening, find_session, open_session
from fp8d._recovery.servers import Servers, ask
from fp8d._recovery.session_failover import SessionFailover
from fp8d._transport.credentials import Credentials
from fp8d._transport.retrying_channel import Server
from fp8d._transport.settings import Settings
from fp8d.v1 import service_pb2, session_pb2


def connect(
    address: str = "127.0.0.1:50051",
    *,
    wait: float = 0.0,
    timeout: float | None = None,
    reconnect: float = 120.0,
    tls: Tls | None = None,
    token: str | None = None,
    token_file: FilePath | None = None,
    transport: str = "auto",
    connections: int = 8,
    calls_in_flight: int = 16,
    chunk_bytes: int = 4 << 20,
) -> Client:
    """Connects to the server at "HOST:PORT" or "unix:PATH", or raises UnavailableError.

    Several addresses with commas between, or a name with several IP addresses, are replicas.

    Args:
        wait: Keeps trying for this many seconds, for a server that is still starting.
        timeout: The seconds that each call may take, with all of its chunks and retries.
        reconnect: The seconds that a call waits for a server that is cut off or restarting.
        tls: Encrypts the connection, for a server with --tls_cert_file.
        token: A bearer token, for a server with --token_file.
        token_file: Holds the token instead, and is read again when the server refuses it.
        transport: "auto" takes the best that works for each tensor. "network", "shared_memory"
            and "cuda_ipc" insist on that one, and raise TransportError where it cannot be used.
        connections: The connections that large tensors are striped over, opened when needed.
        calls_in_flight: The chunks that are under way at once, over all of them.
        chunk_bytes: The size of a chunk.
    """
    settings = Settings(
        address,
        timeout or None,
        reconnect,
        Credentials(tls, token, token_file),
        transport,
        connections,
        calls_in_flight,
        chunk_bytes,
    )
    servers = Servers(settings)
    try:
        return Client(ClientFailover(servers, servers.first(wait), None))
    except BaseException:
        servers.close()
        raise


class Client(Endpoint):
    """Made by `connect`. Thread-safe."""

    def __init__(self, failover: ClientFailover) -> None:
        super().__init__(failover)
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._sessions_lock = threading.Lock()

    def info(self) -> ServerInfo:
        """Of the server at `address`."""
        return server_info(self._failover.call(service_pb2.GetServerInfoRequest()))

    def sessions(self, *, include_expired: bool = False) -> list[SessionInfo]:
        """The live sessions of every server that answers; each server's oldest first.

        `include_expired` adds those whose lease has run out, and whose scaling state is still kept.
        """
        request = session_pb2.ListSessionsRequest(include_expired=include_expired)
        servers = self._failover.servers
        answers = ask(servers.survey().servers, request).values() if servers.several else ()
        lists = [a for a in answers if not isinstance(a, Error)] or [self._failover.call(request)]
        return [session_info(session) for response in lists for session in response.sessions]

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
            lease: The seconds that it keeps its memory without a call; the server has a default.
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
        options = scaling_state.options_message(given)
        if state is None:
            request: Opening = session_pb2.CreateSessionRequest(
                options=options, lease_seconds=lease, label=label, device=device
            )
        else:
            saved = scaling_state.from_dict(state)
            for name, value in given.items():
                if value is not None and getattr(options, name) != getattr(saved.options, name):
                    raise InvalidArgumentError(f"{name}={value!r} differs from the state's {name}")
            request = session_pb2.ImportSessionRequest(
                state=saved, lease_seconds=lease, label=label, device=device
            )
        servers = self._failover.servers
        at_hand = None if servers.several else self._failover.binding.server
        return self._hold(*open_session(servers, request, at_hand), True, keep_alive)

    def attach(self, session_id: str, *, keep_alive: bool = True) -> Session:
        """Joins a session at its open step. Closing the result does not delete it."""
        return self._hold(*find_session(self._failover.servers, session_id), False, keep_alive)

    def close(self) -> None:
        """Ends the connection. Sessions that are still open stay on the server."""
        with self._sessions_lock:
            for session in self._sessions:
                session.detach()
        if not self._failover.settings.forked:
            self._failover.binding.release()
            self._failover.servers.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        """After an exception the client stays open for its open sessions, as they do."""
        with self._sessions_lock:
            needed = any(not session._failover.left for session in self._sessions)
        if raised is None or not needed:
            self.close()

    def __repr__(self) -> str:
        return f"<fp8d.Client of {self._failover.settings.address}>"

    def _hold(
        self, server: Server, found: session_pb2.Session, owned: bool, keep_alive: bool
    ) -> Session:
        session = Session(SessionFailover(self._failover.servers, server, found, owned), keep_alive)
        with self._sessions_lock:
            self._sessions.add(session)
        return session
