"""Where a client's or a session's calls go, and how they follow when that changes."""

from __future__ import annotations

import abc
import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fp8d._errors import DisplacedError, DrainingError, NotFoundError, UnavailableError
from fp8d._recovery.servers import Servers
from fp8d._transport.retry_budget import RetryBudget
from fp8d._transport.retrying_channel import RetryingChannel, Server
from fp8d._transport.scope import current_scope
from fp8d._transport.server_binding import ServerBinding
from fp8d.v1 import session_pb2

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Result = TypeVar("_Result")


def recovering(method: _Method) -> _Method:
    """Has the object's `_failover` run the method, which must not call another so marked."""

    @functools.wraps(method)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._failover.run(method, self, *args, **kwargs)

    return cast(_Method, run)


def in_open_step(method: _Method) -> _Method:
    """As `recovering`, for a session's calls that need the server to have every committed step."""

    @functools.wraps(method)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._failover.drain()
        return self._failover.run(method, self, *args, **kwargs)

    return cast(_Method, run)


class Failover(abc.ABC):
    """Runs work on the present server, and again on the next if that one is gone. Thread-safe.

    Attributes:
        binding: To the present server. It changes only while no work is under way, so a piece of
            work notes its effects before the next server is told of them.
    """

    def __init__(
        self, servers: Servers, server: Server, session: session_pb2.Session | None
    ) -> None:
        self.servers, self.settings = servers, servers.settings
        self.binding = self._bind(server, session)
        self._lock = threading.Lock()
        self._working: set[object] = set()
        # Why the present server is of no more use; while it is set, no work starts.
        self._displaced: str | None = None
        self._saw_drain = False
        # The ticket of the thread that is looking for the next server.
        self._relocator: object = None

    def run(self, work: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
        """Does `work` under one deadline, and again from its start after each change of server."""
        # Before any lock is taken, or any input copied into memory that the parent allocates from.
        self.settings.check_process()
        scope, timeout = current_scope(), self.settings.timeout
        # A deadline is copied, so that a call which outlasts its `with` block keeps it.
        if timeout is None and scope.expiry == math.inf:
            return self._run(work, args, kwargs)
        return scope.with_default(timeout).run(lambda: self._run(work, args, kwargs))

    def call(self, request: Any) -> Any:
        """Runs `ServerBinding.call`."""
        return self.run(lambda: self.binding.call(request))

    @abc.abstractmethod
    def _is_elsewhere(self, server: Server) -> bool:
        """Whether another server has taken the place of this one."""

    @abc.abstractmethod
    def _relocate(self, cause: str) -> None:
        """Makes one attempt to `_switch`. Raises UnavailableError if there is no server yet."""

    def _has_moved(self, error: NotFoundError) -> bool:
        return False

    def _note_outage(self, cause: str) -> None:  # noqa: B027
        """A call is waiting for a server that does not answer."""

    def _bind(self, server: Server, session: session_pb2.Session | None) -> ServerBinding:
        # A cycle would leave the shared memory of a dropped session to the garbage collector.
        failover = weakref.proxy(self)
        channel = RetryingChannel(
            server,
            self.settings.reconnect,
            lambda: failover._is_elsewhere(server),
            lambda cause: failover._note_outage(cause),
            session.epoch if session else 0,
        )
        return ServerBinding(channel, self.settings, session)

    def _switch(
        self, binding: ServerBinding, restore: Callable[[ServerBinding], None] | None
    ) -> None:
        """Work starts again after `restore`, even if that fails."""
        old, self.binding = self.binding, binding
        try:
            old.release(session_ends=True)
            if restore:
                restore(binding)
        finally:
            self._displaced, self._saw_drain = None, False

    def _run(self, work: Callable[..., _Result], args: Any, kwargs: Any) -> _Result:
        budget = None
        while True:
            # Ctrl-C can come between any two steps, so the ticket is taken inside the `try`.
            ticket, fault = object(), None
            try:
                with self._lock:
                    if self._displaced is None:
                        self._working.add(ticket)
                if ticket in self._working:
                    return work(*args, **kwargs)
            except DisplacedError as error:
                self._displaced = fault = str(error)
                self._saw_drain |= isinstance(error, DrainingError)
            except NotFoundError as error:
                if not self._has_moved(error):
                    raise
                self._displaced = fault = str(error)
            finally:
                self._working.discard(ticket)
            if budget and fault is not None:
                budget.await_server(fault)
            budget = budget or RetryBudget(self.settings.reconnect)
            self._recover(budget)

    def _recover(self, budget: RetryBudget) -> None:
        """Returns once this thread or another has found a server."""
        while (fault := self._displaced) is not None:
            ticket = object()
            try:
                with self._lock:
                    if (cause := self._displaced) is None:
                        return
                    if self._relocator is None and not self._working:
                        self._relocator = ticket
                if self._relocator is ticket:
                    self._relocate(cause)
                    return
            except UnavailableError as error:
                fault = str(error)
            finally:
                if self._relocator is ticket:
                    self._relocator = None
            budget.await_server(fault)


class ClientFailover(Failover):
    """Of calls without a session, for which any server will do."""

    def _is_elsewhere(self, server: Server) -> bool:
        if not self.servers.several:
            return False
        others = self.servers.survey().with_room()
        return bool(others) and not any(map(server.same_as, others))

    def _relocate(self, cause: str) -> None:
        willing = self.servers.survey().with_room()
        if not willing:
            raise UnavailableError(cause)
        self._switch(self._bind(willing[0], None), None)
