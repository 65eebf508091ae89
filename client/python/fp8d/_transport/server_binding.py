"""Moves a call's tensors to the server and back. Nothing above this module knows which way."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from fp8d._errors import DisplacedError, DrainingError, NotFoundError
from fp8d._routes import TransportChoice
from fp8d._tensors.frameworks import Array, Framework
from fp8d._tensors.types import DType, Shape
from fp8d._transport.network import Network
from fp8d._transport.retrying_channel import RetryingChannel
from fp8d._transport.settings import Settings
from fp8d._transport.shared_call import SharedCall
from fp8d._transport.tensor_codec import Item, Items, NewRequest, aligned
from fp8d._transport.transfer_buffers import Place, TransferBuffers, UnsharedError
from fp8d.v1 import session_pb2

_Entry = TypeVar("_Entry")
_Result = TypeVar("_Result")

# Over all the requests that are kept for `repeat`. An item takes about 2 KB.
_KEPT_ITEMS = 4096


class ServerBinding:
    """To one server: of one session, or with None for it, of a client's own calls. Thread-safe."""

    def __init__(
        self, channel: RetryingChannel, settings: Settings, session: session_pb2.Session | None
    ) -> None:
        self.server, self.connection = channel.server, channel.connection
        self.limits = channel.limits
        self._channel, self._settings = channel, settings
        self._network = Network(channel, settings.chunk_bytes)
        self.capacity = self._network.capacity
        self._session_id = session.id if session else ""
        self._buffers = TransferBuffers(channel, settings.transport, session)
        # The least lately used first. A call is taken out while a thread sends it.
        self._kept: OrderedDict[Hashable, SharedCall] = OrderedDict()
        self._kept_items, self._lock = 0, threading.Lock()

    @property
    def shares_memory(self) -> bool:
        """Whether any tensor may lie in shared memory by now."""
        return bool(self._buffers.arenas)

    def call(self, request: Any) -> Any:
        """Sends a request that has no tensors, in the session's name."""
        if self._session_id:
            request.session_id = self._session_id
        response = self._channel.call(request)
        # The server answers these even for a session whose other calls it would refuse.
        if isinstance(response, session_pb2.GetSessionResponse | session_pb2.RenewSessionResponse):
            if response.session.epoch != self._channel.epoch:
                raise DisplacedError("the session's lease has run out, or it was imported again")
            if response.session.moving:
                raise DrainingError(
                    f"the session is moving off the server at {self.server.address}"
                )
        return response

    def call_in_parts(
        self, new_request: Callable[[Sequence[_Entry]], Any], entries: Sequence[_Entry]
    ) -> list[Any]:
        """Sends a list of names in as many requests as the limits demand; returns the responses."""
        most = self.capacity.described_items
        return [self.call(new_request(entries[i : i + most])) for i in range(0, len(entries), most)]

    def send(
        self, new_request: NewRequest, items: Sequence[Item[_Result]], key: Hashable = None
    ) -> list[_Result]:
        """Returns each item's result, however many RPCs that takes.

        Args:
            key: Keeps the request for `repeat`, if it is the only one and copies no input. The key
                must settle all that the items write, and their `read` must hold no input.
        """
        if self._buffers.path is None:
            return self._network.send(new_request, self._session_id, items)
        return self._with_buffers(self._send_shared, new_request, items, key)

    def repeat(self, key: Hashable, **fields: int) -> list[Any] | None:
        """Sends the request of that key again, with these fields. None means that `send` must."""
        if key is None:
            return None
        with self._lock:
            if (call := self._kept.pop(key, None)) is None:
                return None
            self._kept_items -= len(call.readers)
        try:
            results = self._with_buffers(lambda _: call.repeat(fields))
        except UnsharedError:
            return None
        if results:
            self._keep(key, call)
        return results

    def choice(self, place: Place) -> TransportChoice:
        return self._with_buffers(TransferBuffers.choice, place)

    def empty(self, dtype: DType, shape: Shape, framework: Framework) -> Array:
        """In shared memory if the transport has any where `framework` keeps its tensors."""
        if size := math.prod(shape) * dtype.size:
            with contextlib.suppress(UnsharedError):
                sizes = deque([aligned(size)])
                [extent] = self._with_buffers(TransferBuffers.allocate, sizes, framework.gpu, True)
                return framework.export(extent.view(framework, dtype, shape))
        return framework.empty(dtype, shape)

    def release(self, *, session_ends: bool = False) -> None:
        """Gives back the shared memory; a later call makes more."""
        if not self._settings.forked:
            self._buffers.close(session_ends=session_ends)

    def _keep(self, key: Hashable, call: SharedCall) -> None:
        with self._lock:
            if call.repeats and self._kept.setdefault(key, call) is call:
                self._kept_items += len(call.readers)
            while self._kept_items > _KEPT_ITEMS:
                self._kept_items -= len(self._kept.popitem(last=False)[1].readers)

    def _send_shared(
        self, buffers: TransferBuffers, new_request: NewRequest, items: Items, key: Hashable
    ) -> list[Any]:
        results: list[Any] = []
        try:
            while len(results) < len(items):
                call = SharedCall(self._channel, self.capacity, buffers)
                results += call.send(new_request, items, len(results))
                if key is not None and len(call.readers) == len(items):
                    self._keep(key, call)
            return results
        except UnsharedError:
            pass
        # The network's buffers need the room.
        buffers.trim()
        return results + self._network.send(new_request, self._session_id, items[len(results) :])

    def _with_buffers(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        """Runs `work(buffers, *arguments)`, and again if a hidden session turns out to be gone."""
        buffers = self._buffers
        try:
            return work(buffers, *arguments)
        except NotFoundError:
            if not buffers.hidden:
                raise
        if self._buffers is buffers:
            self._buffers = TransferBuffers(self._channel, self._settings.transport, None)
            buffers.close(session_ends=True)
        return work(self._buffers, *arguments)
