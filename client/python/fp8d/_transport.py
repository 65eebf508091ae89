"""Moves a call's tensors to the server and back. Nothing above this module knows which way."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import grpc

from fp8d._carrier import Item, Items, Method
from fp8d._connection import Request, Response
from fp8d._errors import NotFoundError
from fp8d._frameworks import Array, Framework
from fp8d._network import Network
from fp8d._routes import Place, Policy, Routes, TransportChoice, UnsharedError
from fp8d._scope import current_scope
from fp8d._shared import SharedCall
from fp8d._tensors import DType, Shape
from fp8d.v1 import session_pb2

_Result = TypeVar("_Result")


class Transport:
    """Of one session, or with None for it, of a client's own calls. Thread-safe."""

    def __init__(
        self, network: Network, policy: Policy, session: session_pb2.Session | None
    ) -> None:
        self.connection = network.connection
        self._network = network
        self._policy = policy
        self._session_id = session.id if session else ""
        self._routes = Routes(self.connection, policy, session)

    def of_session(self, session: session_pb2.Session) -> Transport:
        return Transport(self._network, self._policy, session)

    def send(
        self,
        rpc: grpc.UnaryUnaryMultiCallable[Request, Response],
        new_request: Callable[[], Request],
        items: Sequence[Item[Request, Response, _Result]],
    ) -> list[_Result]:
        """Returns each item's result, under one deadline however many RPCs that takes."""
        # Before any input is copied into memory that the parent still allocates from.
        self.connection.check_process()
        method = Method(rpc, new_request)
        if self.connection.timeout is None:
            return self._send(method, items)
        with current_scope().with_default(self.connection.timeout):
            return self._send(method, items)

    def choice(self, place: Place) -> TransportChoice:
        return self._with_routes(Routes.choice, place)

    def empty(self, dtype: DType, shape: Shape, framework: Framework) -> Array:
        """In shared memory if the transport has any where `framework` keeps its tensors."""
        self.connection.check_process()
        if size := math.prod(shape) * dtype.size:
            with contextlib.suppress(UnsharedError):
                extent = self._with_routes(Routes.allocate, size, framework.gpu, True)
                return framework.export(framework.view(extent, dtype, shape, 0))
        return framework.empty(dtype, shape)

    def release(self, *, session_ends: bool = False) -> None:
        """Gives back the shared memory; a later call makes more."""
        if not self.connection.forked:
            self._routes.close(session_ends=session_ends)

    def move_to(self, session: session_pb2.Session) -> None:
        """Serves this session from now on. Call `release` first."""
        self._session_id = session.id
        self._routes = Routes(self.connection, self._policy, session)

    def close(self) -> None:
        """Ends the client's connections, and so its sessions' too."""
        if self.connection.forked:
            return
        self.release()
        self.connection.close()
        self._network.stripes.close()

    def _send(self, method: Method, items: Items) -> list[Any]:
        if self._policy.path is None:
            return self._network.send(method, self._session_id, items)
        return self._with_routes(self._send_shared, method, items)

    def _send_shared(self, routes: Routes, method: Method, items: Items) -> list[Any]:
        results: list[Any] = []
        try:
            while len(results) < len(items):
                call = SharedCall(self.connection, self._network.capacity, routes)
                results += call.send(method, items, len(results))
            return results
        except UnsharedError:
            pass
        # The network's buffers need the room.
        routes.trim()
        return results + self._network.send(method, self._session_id, items[len(results) :])

    def _with_routes(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        """Runs `work(routes, *arguments)`, and again if a hidden session turns out to be gone."""
        routes = self._routes
        try:
            return work(routes, *arguments)
        except NotFoundError:
            if not routes.hidden:
                raise
        if self._routes is routes:
            self._routes = Routes(self.connection, self._policy, None)
            routes.close(session_ends=True)
        return work(self._routes, *arguments)
