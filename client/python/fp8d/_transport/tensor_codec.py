"""How a call's items hand over their tensors, without knowing which way those travel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from google.protobuf.message import Message

from fp8d._info import Limits
from fp8d._tensors.frameworks import Framework, SharedRange
from fp8d._tensors.types import BY_NUMBER, DType, HostTensor, Shape, Tensor
from fp8d.v1 import tensor_pb2

# Upper bounds on all that is not elements or names: in a message, in an item and in a tensor.
_MESSAGE_OVERHEAD = 256
ITEM_OVERHEAD = 96
_TENSOR_OVERHEAD = 64
_DIMENSION_OVERHEAD = 20
_TENSORS_PER_ITEM = 8

# Beside buffers, a tensor of up to the first size stays inline, until a call has the second.
_TINY_BYTES, _TINY_TOTAL_BYTES = 16 << 10, 256 << 10
# The server's kernels are fastest at such offsets.
_ALIGNMENT = 256

_Request_contra = TypeVar("_Request_contra", contravariant=True)
_Response_contra = TypeVar("_Response_contra", contravariant=True)
_Result_co = TypeVar("_Result_co", covariant=True)


def inline_bytes(dtype: DType, shape: Shape) -> int:
    """At least what a tensor adds to a message when it travels inline."""
    return math.prod(shape) * dtype.size + _TENSOR_OVERHEAD + _DIMENSION_OVERHEAD * len(shape)


def item_bytes(name: str, *tensors: Tensor | None) -> int:
    """At least what a named item with these tensors adds to a message."""
    elements = sum(inline_bytes(tensor.dtype, tensor.shape) for tensor in tensors if tensor)
    return ITEM_OVERHEAD + len(name.encode()) + elements


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Item(Protocol[_Request_contra, _Response_contra, _Result_co]):
    """A part of a call that could as well be sent in a call of its own."""

    def sizes(self) -> tuple[int, int]:
        """At least what the item adds to a request and to its response, with everything inline."""

    def write(self, request: _Request_contra, codec: TensorCodec, /) -> None: ...

    def read(self, response: _Response_contra, index: int, codec: TensorCodec, /) -> _Result_co:
        """`index` is the item's place in its call."""


Items = Sequence[Item[Any, Any, Any]]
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
        tensor = _TENSOR_OVERHEAD + _DIMENSION_OVERHEAD * limits.max_rank
        self.description = ITEM_OVERHEAD + 2 * limits.max_name_bytes + _TENSORS_PER_ITEM * tensor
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

    def put_inline(self, tensor: Tensor, message: tensor_pb2.Tensor) -> None:
        message.data = describe(tensor, message).host().array.tobytes()

    def note_inline(self, size: int) -> None:
        """Counts bytes of the request that are no tensor's."""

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

    def take_fields(self, message: Message, *fields: str) -> list[Tensor | None]:
        """The results in these fields; None for each that is absent."""
        return [self.take(getattr(message, f)) if message.HasField(f) else None for f in fields]

    def read(self, response: Message, items: Items) -> list[Any]:
        return [item.read(response, index, self) for index, item in enumerate(items)]


INLINE = TensorCodec()


class BufferCodec(TensorCodec):
    """The base of those that carry one call's tensors through buffers, all but the tiny ones."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._inline_bytes = 0
        # At 1, the call takes no further item. It bounds the memory that a batch needs.
        self._fullness = 0.0
        # So that a tensor that the call uses twice is copied once.
        self._copied: dict[Tensor, tensor_pb2.Tensor] = {}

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
