"""Keeps a session alive while its holder is busy elsewhere."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial

from fp8d._errors import ClosedError, Error, NotFoundError
from fp8d._transport.interrupts import interruptible
from fp8d._transport.retrying_channel import RetryingChannel
from fp8d._transport.scope import Cancellation, Scope, expiry_after
from fp8d.v1 import session_pb2

# Three renewals in a row can fail before the lease runs out.
_RENEWALS_PER_LEASE = 4
# Short, since a client that dies leaves such a session's memory behind for this long.
_TRANSFER_LEASE_SECONDS = 60.0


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
            except (NotFoundError, ClosedError, CancelledError):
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
    """Opens a session for the buffers of calls that have none, kept alive until `stop`."""
    lease = min(_TRANSFER_LEASE_SECONDS, channel.limits.max_lease_seconds)
    create = session_pb2.CreateSessionRequest(label="transfer", lease_seconds=lease)
    session: session_pb2.Session = channel.call(create).session
    renew = session_pb2.RenewSessionRequest(session_id=session.id)
    repeat(partial(channel.connection.call, renew), period_of(session), period_of(session), stop)
    return session
