"""How a call's items hand over their tensors, without knowing which way those travel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from google.protobuf.message import Message

from fp8d._info import Limits
from fp8d._tensors.frameworks import Array, Framework, SharedRange
from fp8d._tensors.types import BY_NUMBER, HostTensor, Tensor
from fp8d.v1 import tensor_pb2

# Upper bounds on all that is not elements or names: in a message, in an item and in a tensor.
_MESSAGE_OVERHEAD = 256
_ITEM_OVERHEAD = 96
_TENSOR_OVERHEAD = 64
_DIMENSION_OVERHEAD = 20
_TENSORS_PER_ITEM = 8

# Beside buffers, a tensor of up to the first size stays inline, until a call has the second.
_TINY_BYTES, _TINY_TOTAL_BYTES = 16 << 10, 256 << 10
# The server's kernels are fastest at such offsets.
_ALIGNMENT = 256

_Result = TypeVar("_Result")


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@dataclass(slots=True)
class Item(Generic[_Result]):
    """A part of a call that could as well be sent in a call of its own."""

    # Adds the item to a request. It may be called more than once, for different requests.
    write: Callable[[Any, TensorCodec], object]
    # Is given the response, and the item's place in it.
    read: Callable[[Any, int, TensorCodec], _Result]


Items = Sequence[Item[Any]]
# Makes a request as it is before it has items or a session.
NewRequest = Callable[[], Any]


class Capacity:
    """What the server's limits leave for the items of one call."""

    def __init__(self, limits: Limits) -> None:
        # One client may take half of the queue.
        self.bytes = min(limits.max_message_bytes, limits.max_queued_bytes // 2) - _MESSAGE_OVERHEAD
        self.items = limits.max_call_tensors
        # Beside buffers, tiny tensors take up to a quarter of a message, and so do descriptions.
        self.tiny_bytes = min(_TINY_TOTAL_BYTES, self.bytes // 4)
        self.tensor = _TENSOR_OVERHEAD + _DIMENSION_OVERHEAD * limits.max_rank
        names = 2 * limits.max_name_bytes
        self.description = _ITEM_OVERHEAD + names + _TENSORS_PER_ITEM * self.tensor
        self.described_items = max(1, min(self.items, self.bytes // 4 // self.description))


def describe(tensor: Tensor, message: tensor_pb2.Tensor) -> Tensor:
    """Fills in all but the storage, which must hold the returned tensor in row-major order.

    A transposed matrix is sent as it lies.
    """
    message.dtype = tensor.dtype.number
    message.shape.extend(tensor.shape)
    if len(tensor.shape) == 2 and not tensor.contiguous:
        transposed = tensor.transposed()
        if transposed.contiguous:
            message.strides.extend((1, tensor.shape[0]))
            return transposed
    return tensor


class TensorCodec:
    """Puts a call's tensors inside its messages. Subclasses put them in buffers."""

    # While a response is read, the shared memory of its results. None for any that must be copied
    # to its framework's device.
    ranges: Sequence[SharedRange | None] = ()

    def put(self, tensor: Tensor, message: tensor_pb2.Tensor) -> None:
        self.put_inline(tensor, message)

    def put_rows(self, tensor: Tensor, message: tensor_pb2.Tensor) -> None:
        """For an operand that the server takes only in row-major order."""
        self.put(tensor.row_major(), message)

    def put_inline(self, tensor: Tensor, message: tensor_pb2.Tensor) -> None:
        message.data = describe(tensor, message).host().array.tobytes()

    def note_inline(self, size: int) -> None:
        """Counts bytes of the request that are no tensor's."""

    def expect(self, size: int, count: int) -> None:
        """Counts results that get no place: at most this many, with these bytes in all."""

    def reserve(self, to: tensor_pb2.BufferRange, framework: Framework, *sizes: int) -> int | None:
        """Chooses a place for results of these sizes, end to end; if untouched, it means inline.

        Returns the place's index in `ranges`, if it has one.
        """

    def take(self, message: tensor_pb2.Tensor) -> Tensor:
        """A result, in memory that no later call writes."""
        dtype = BY_NUMBER[message.dtype]
        array = np.empty(message.shape[:], dtype.storage)
        array.reshape(-1).view(np.uint8).data[:] = message.data
        return HostTensor(dtype, array)

    def take_arrays(self, framework: Framework, message: Message, *fields: str) -> list[Array]:
        """The results in these fields, for the caller; None for each that is absent."""
        found = (self.take(getattr(message, f)) if message.HasField(f) else None for f in fields)
        return [tensor and framework.export(tensor) for tensor in found]

    def read(self, response: Message, items: Items) -> list[Any]:
        return [item.read(response, index, self) for index, item in enumerate(items)]


INLINE = TensorCodec()


class InlineSizes(TensorCodec):
    """At least what an item adds to a request and to its response, if everything is inline."""

    def __init__(self, item: Item[Any], empty_request: Message, capacity: Capacity) -> None:
        self._overhead, self.sent, self.received = capacity.tensor, 0, _ITEM_OVERHEAD
        item.write(empty_request, self)
        # The response may repeat the request's names.
        self.sent += (names := empty_request.ByteSize())
        self.received += names

    def put_inline(self, tensor: Tensor, message: tensor_pb2.Tensor) -> None:
        self.sent += tensor.nbytes + self._overhead

    put_rows = put_inline

    def expect(self, size: int, count: int) -> None:
        self.received += size + count * self._overhead

    def reserve(self, to: tensor_pb2.BufferRange, framework: Framework, *sizes: int) -> None:
        self.expect(sum(sizes), len(sizes))


class BufferCodec(TensorCodec):
    """The base of those that carry one call's tensors through buffers, all but the tiny ones."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._inline_bytes = 0
        # At 1, the call takes no further item. It bounds the memory that a batch needs.
        self._fullness = 0.0

    def fill(self, request: Message, items: Items, start: int) -> Items:
        """Writes as many items from `start` on as one call should have, and returns them."""
        taken = items[start : start + self._capacity.described_items]
        for count, item in enumerate(taken, 1):
            item.write(request, self)
            if self._fullness >= 1:
                return taken[:count]
        return taken

    def request_bytes(self, items: Items) -> int:
        """About the most that the request takes, once `fill` has written these items."""
        return self._inline_bytes + len(items) * self._capacity.description

    def put_inline(self, tensor: Tensor, message: tensor_pb2.Tensor) -> None:
        super().put_inline(tensor, message)
        self.note_inline(tensor.nbytes)

    def note_inline(self, size: int) -> None:
        self._inline_bytes += size
        if self._inline_bytes > self._capacity.bytes // 4:
            self._fullness = 1

    def _is_tiny(self, size: int) -> bool:
        room = self._capacity.tiny_bytes - self._inline_bytes
        return size == 0 or (size <= _TINY_BYTES and size <= room)
