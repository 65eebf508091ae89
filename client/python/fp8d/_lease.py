"""Keeps a session alive while its holder is busy elsewhere."""

import threading

from fp8d._connection import Connection
from fp8d._errors import ClosedError, Error, NotFoundError
from fp8d._scope import Scope, expiry_after
from fp8d.v1 import session_pb2

# Three renewals in a row can fail before the lease runs out.
_RENEWALS_PER_LEASE = 4
# Short, since a client that dies leaves such a session's memory behind for this long.
_TRANSFER_LEASE_SECONDS = 60.0


def keep_alive(connection: Connection, session: session_pb2.Session, stop: threading.Event) -> None:
    """Renews `session` from a daemon thread until `stop` is set or the session is gone."""
    period = session.lease_seconds / _RENEWALS_PER_LEASE
    request = session_pb2.RenewSessionRequest(session_id=session.id)

    def renew() -> None:
        while not stop.wait(period):
            try:
                with Scope(expiry_after(period), None):
                    connection.call(connection.stub.RenewSession, request)
            except (NotFoundError, ClosedError):
                return
            except Error:
                # If the fault lasts, the holder's next call reports it.
                continue

    threading.Thread(target=renew, name="fp8d-lease", daemon=True).start()


def open_transfer_session(connection: Connection, stop: threading.Event) -> session_pb2.Session:
    """Opens a session for the buffers of calls that have none, kept alive until `stop` is set."""
    lease = min(_TRANSFER_LEASE_SECONDS, connection.limits.max_lease_seconds)
    request = session_pb2.CreateSessionRequest(label="transfer", lease_seconds=lease)
    session = connection.call(connection.stub.CreateSession, request).session
    keep_alive(connection, session, stop)
    return session
