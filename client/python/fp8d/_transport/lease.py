"""Keeps a session alive while its holder is busy elsewhere."""

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial

from fp8d._errors import ClosedError, Error, NotFoundError
from fp8d._transport.interrupts import interruptible
from fp8d._transport.retrying_channel import RetryingChannel
from fp8d._transport.scope import Cancellation, Scope, deadline, expiry_after
from fp8d.v1 import session_pb2

# Three renewals in a row can fail before the lease runs out.
_RENEWALS_PER_LEASE = 4
# Short, since a client that dies leaves such a session's memory behind for this long.
_TRANSFER_LEASE_SECONDS = 60.0
# By id. Left to expire, such a session would look like that of a client that died.
_TRANSFER_SESSIONS: dict[str, RetryingChannel] = {}
_EXIT_SECONDS = 2.0
_ENDINGS = (NotFoundError, ClosedError, CancelledError)


def period_of(session: session_pb2.Session) -> float:
    return session.lease_seconds / _RENEWALS_PER_LEASE


def repeat(
    renew: Callable[[], object],
    pause: float,
    timeout: float,
    stop: Cancellation,
    at_end: Callable[[], None] = lambda: None,
) -> threading.Thread:
    """Calls `renew` from a daemon thread until `stop` is requested or the session is gone.

    After `stop`, that thread calls `at_end`.
    """

    def loop() -> None:
        while not stop.requested.wait(pause):
            try:
                Scope(expiry_after(timeout), stop).run(renew)
            except _ENDINGS:
                return
            except Error:
                # If the fault lasts, the holder's next call reports it.
                continue
        at_end()

    thread = threading.Thread(target=loop, name="fp8d-lease", daemon=True)
    with interruptible:
        thread.start()
    return thread


def open_transfer_session(channel: RetryingChannel, stop: Cancellation) -> session_pb2.Session:
    """Opens a session for the buffers of calls that have none, which `stop` or the exit ends."""
    lease = min(_TRANSFER_LEASE_SECONDS, channel.limits.max_lease_seconds)
    create = session_pb2.CreateSessionRequest(label="transfer", lease_seconds=lease)
    session: session_pb2.Session = channel.call(create).session
    _TRANSFER_SESSIONS[session.id] = channel
    delete = partial(delete_transfer_session, session.id)

    def renew() -> None:
        try:
            channel.connection.call(session_pb2.RenewSessionRequest(session_id=session.id))
        except _ENDINGS:
            delete()
            raise

    repeat(renew, period_of(session), period_of(session), stop, delete)
    return session


def delete_transfer_session(session_id: str) -> None:
    if channel := _TRANSFER_SESSIONS.get(session_id):
        channel.release(session_pb2.DeleteSessionRequest(session_id=session_id))
        _TRANSFER_SESSIONS.pop(session_id, None)


@atexit.register
def _delete_transfer_sessions() -> None:
    with deadline(_EXIT_SECONDS):
        for session_id in list(_TRANSFER_SESSIONS):
            delete_transfer_session(session_id)
