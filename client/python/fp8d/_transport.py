"""Moves tensors to the server and back within its limits.

A batch goes inline, in as few calls as fit. An item that is too large for one message travels
through server buffers, a chunk a call. Nothing outside this module knows which way was taken.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import grpc
import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from fp8d._connection import Connection, Request, Response
from fp8d._errors import Error
from fp8d._tensors import BY_NUMBER, DType, HostTensor, Shape
from fp8d.v1 import buffer_pb2, session_pb2, tensor_pb2

# Upper bounds on all that is not elements or names: in a message, in an item and in a tensor.
_MESSAGE_OVERHEAD = 256
ITEM_OVERHEAD = 96
_TENSOR_OVERHEAD = 64
_DIMENSION_OVERHEAD = 20

# Larger chunks are slower: every copy that protobuf and gRPC make then misses the cache.
_CHUNK_BYTES = 2 << 20

_Request_contra = TypeVar("_Request_contra", contravariant=True)
_Response_contra = TypeVar("_Response_contra", contravariant=True)
_Result_co = TypeVar("_Result_co", covariant=True)
_Result = TypeVar("_Result")


def inline_bytes(dtype: DType, shape: Shape) -> int:
    """At least what a tensor adds to a message when it travels inline."""
    elements = math.prod(shape) * dtype.storage.itemsize
    return elements + _TENSOR_OVERHEAD + _DIMENSION_OVERHEAD * len(shape)


class Carrier:
    """Carries one call's tensors inside its messages."""

    def put(self, tensor: HostTensor, message: tensor_pb2.Tensor) -> None:
        """Sends a transposed matrix as it lies, and any other view as a row-major copy."""
        array = tensor.array
        message.dtype = tensor.dtype.number
        message.shape.extend(array.shape)
        if array.ndim == 2 and array.flags.fnc:
            message.strides.extend((1, array.shape[0]))
            array = array.T
        self._store(array, message)

    def reserve(self, dtype: DType, shape: Shape, place: tensor_pb2.BufferRange) -> None:
        """Chooses where the server leaves a result; an untouched `place` means inline."""
        self.reserve_bytes(math.prod(shape) * dtype.storage.itemsize, place)

    def reserve_bytes(self, size: int, place: tensor_pb2.BufferRange) -> None:
        pass

    def take(self, message: tensor_pb2.Tensor) -> HostTensor:
        """Copies a result into memory of its own."""
        dtype = BY_NUMBER[message.dtype]
        array = np.empty(tuple(message.shape), dtype.storage)
        self._fetch(message, array.reshape(-1).view(np.uint8))
        return HostTensor(dtype, array)

    def take_fields(self, message: Message, *fields: str) -> list[HostTensor | None]:
        """The results in these fields; None for each that is absent."""
        return [self.take(getattr(message, f)) if message.HasField(f) else None for f in fields]

    def _store(self, array: NDArray[Any], message: tensor_pb2.Tensor) -> None:
        message.data = array.tobytes()

    def _fetch(self, message: tensor_pb2.Tensor, out: NDArray[np.uint8]) -> None:
        out.data[:] = message.data


INLINE = Carrier()


class _BufferCarrier(Carrier):
    """Carries each of one call's tensors through a buffer, which `cleanup` frees."""

    def __init__(
        self, connection: Connection, session_id: str, chunk: int, cleanup: contextlib.ExitStack
    ) -> None:
        self._call, self._stub = connection.call, connection.stub
        self._chunk = chunk
        self._cleanup = cleanup
        self._uploaded: dict[HostTensor, tensor_pb2.Tensor] = {}
        self.session_id = session_id or self._open_session()

    def put(self, tensor: HostTensor, message: tensor_pb2.Tensor) -> None:
        """A tensor that the call uses twice is uploaded once."""
        if tensor in self._uploaded:
            message.CopyFrom(self._uploaded[tensor])
        else:
            super().put(tensor, message)
            self._uploaded[tensor] = message

    def reserve_bytes(self, size: int, place: tensor_pb2.BufferRange) -> None:
        if size:
            place.buffer_id = self._allocate(size)

    def _store(self, array: NDArray[Any], message: tensor_pb2.Tensor) -> None:
        if array.size == 0:
            return
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        message.buffer.buffer_id = self._allocate(data.size)
        for start in range(0, data.size, self._chunk):
            request = buffer_pb2.WriteBufferRequest(session_id=self.session_id, to=message.buffer)
            request.to.offset = start
            request.data = data[start : start + self._chunk].tobytes()
            self._call(self._stub.WriteBuffer, request)

    def _fetch(self, message: tensor_pb2.Tensor, out: NDArray[np.uint8]) -> None:
        if not message.HasField("buffer"):
            super()._fetch(message, out)
            return
        request = buffer_pb2.ReadBufferRequest(session_id=self.session_id, source=message.buffer)
        for start in range(0, out.size, self._chunk):
            chunk = out[start : start + self._chunk]
            request.source.offset, request.size = message.buffer.offset + start, chunk.size
            chunk.data[:] = self._call(self._stub.ReadBuffer, request).data

    def _open_session(self) -> str:
        request = session_pb2.CreateSessionRequest(label="transfer")
        session_id = self._call(self._stub.CreateSession, request).session.id
        delete = session_pb2.DeleteSessionRequest(session_id=session_id)
        self._cleanup.callback(self._release, self._stub.DeleteSession, delete)
        return session_id

    def _allocate(self, size: int) -> str:
        request = buffer_pb2.CreateBufferRequest(session_id=self.session_id, size=size)
        buffer_id = self._call(self._stub.CreateBuffer, request).buffer_id
        delete = buffer_pb2.DeleteBufferRequest(session_id=self.session_id, buffer_id=buffer_id)
        self._cleanup.callback(self._release, self._stub.DeleteBuffer, delete)
        return buffer_id

    def _release(self, rpc: grpc.UnaryUnaryMultiCallable[Request, Any], request: Request) -> None:
        # A failure here must not hide the call's outcome; the session's end frees what is left.
        with contextlib.suppress(Error):
            self._call(rpc, request)


class Item(Protocol[_Request_contra, _Response_contra, _Result_co]):
    """A part of a call that could as well be sent in a call of its own."""

    def sizes(self) -> tuple[int, int]:
        """At least what the item adds to a request and to its response, with everything inline."""

    def write(self, request: _Request_contra, carrier: Carrier, /) -> None: ...

    def read(self, response: _Response_contra, index: int, carrier: Carrier, /) -> _Result_co:
        """`index` is the item's place in its call."""


class Transport:
    """Thread-safe."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        limits = connection.limits
        # What the items of one message may take.
        self._capacity = min(limits.max_message_bytes, limits.max_queued_bytes) - _MESSAGE_OVERHEAD

    def send(
        self,
        rpc: grpc.UnaryUnaryMultiCallable[Request, Response],
        new_request: Callable[..., Request],
        session_id: str,
        items: Sequence[Item[Request, Response, _Result]],
    ) -> list[_Result]:
        """Returns each item's result. `new_request(session_id=...)` makes an empty request."""
        results: list[_Result] = []
        for group, fits in self._pack(items):
            with contextlib.ExitStack() as cleanup:
                carrier, owner = INLINE, session_id
                if not fits:
                    chunk = max(1, min(_CHUNK_BYTES, self._capacity))
                    carrier = _BufferCarrier(self.connection, session_id, chunk, cleanup)
                    owner = carrier.session_id
                request = new_request(session_id=owner)
                for item in group:
                    item.write(request, carrier)
                response = self.connection.call(rpc, request)
                results += (item.read(response, i, carrier) for i, item in enumerate(group))
        return results

    def _pack(
        self, items: Sequence[Item[Request, Response, _Result]]
    ) -> Iterator[tuple[Sequence[Item[Request, Response, _Result]], bool]]:
        """Cuts `items` into calls, in order, and says whether each fits inline."""
        max_items = self.connection.limits.max_call_tensors
        start = sent = received = 0
        for index, item in enumerate(items):
            up, down = item.sizes()
            full = max(sent + up, received + down) > self._capacity or index - start == max_items
            if full and index > start:
                yield items[start:index], max(sent, received) <= self._capacity
                start, sent, received = index, 0, 0
            sent, received = sent + up, received + down
        if items:
            yield items[start:], max(sent, received) <= self._capacity
