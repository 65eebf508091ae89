"""The shared_memory and cuda_ipc transports: a request names places in the session's arenas."""

from __future__ import annotations

from typing import Any

from fp8d._errors import REFUSALS, BusyError, ResourceExhaustedError
from fp8d._tensors.frameworks import Framework
from fp8d._tensors.types import BY_NUMBER, HostTensor, Shape, Tensor
from fp8d._transport.arena import Buffer, Extent
from fp8d._transport.mapping import synchronize
from fp8d._transport.retrying_channel import RetryingChannel
from fp8d._transport.tensor_codec import (
    BufferCodec,
    Capacity,
    Items,
    NewRequest,
    describe,
)
from fp8d._transport.transfer_buffers import TransferBuffers
from fp8d.v1 import tensor_pb2

# A batch takes another call once this much of it has been copied in.
_HOST_COPY_BYTES, _CUDA_COPY_BYTES = 256 << 20, 1 << 30


class SharedCall(BufferCodec):
    """One request. Inputs that lie in an arena go by reference, and results are views of one."""

    def __init__(
        self, channel: RetryingChannel, capacity: Capacity, buffers: TransferBuffers
    ) -> None:
        super().__init__(capacity)
        self._channel = channel
        self._buffers = buffers
        # The buffers that the request names.
        self._used: set[Buffer] = set()
        # Keeps the inputs' memory from being used again before the server has read it.
        self._held: list[object] = []
        # By buffer and offset: a result's extent, the bytes before it there, and its framework.
        self._places: dict[tuple[str, int], tuple[Extent, int, Framework]] = {}

    def send(self, new_request: NewRequest, items: Items, start: int) -> list[Any]:
        """Sends some of the items from `start` on. It raises UnsharedError before sending any."""
        request = new_request()
        try:
            taken = self.fill(request, items, start)
            if self._used or not self._buffers.hidden:
                request.session_id = self._buffers.session_id
            # Queued kernels may still write the inputs, or read what lay in the results' places.
            for gpu in {buffer.gpu for buffer in self._used}:
                if gpu is not None:
                    synchronize(gpu)
            return self.read(self._call(request, self.request_bytes(taken)), taken)
        finally:
            # An exception's traceback would keep them alive.
            self._held.clear()
            self._places.clear()

    def put(self, tensor: Tensor, message: tensor_pb2.Tensor) -> None:
        if self._refer(tensor, message):
            return
        size = tensor.nbytes
        if size == 0 or (tensor.gpu is None and self._is_tiny(size)):
            self.put_inline(tensor, message)
        elif tensor in self._copied:
            message.CopyFrom(self._copied[tensor])
        else:
            self._copied[tensor] = message
            extent = self._allocate(size, tensor.gpu, message.buffer)
            self._held.append(extent)
            _copy(describe(tensor, message), extent)
            on_host = extent.buffer.gpu is None
            self._fullness += size / (_HOST_COPY_BYTES if on_host else _CUDA_COPY_BYTES)

    def reserve(self, place: tensor_pb2.BufferRange, framework: Framework, *sizes: int) -> None:
        total = sum(sizes)
        if total == 0 or (framework.gpu is None and self._is_tiny(total)):
            self._inline_bytes += total
            return
        extent, skip = self._allocate(total, framework.gpu, place), 0
        for size in sizes:
            self._places[extent.buffer.id, extent.offset + skip] = extent, skip, framework
            skip += size

    def take(self, message: tensor_pb2.Tensor) -> Tensor:
        place = message.buffer
        found = self._places.get((place.buffer_id, place.offset))
        if found is None:
            return super().take(message)
        extent, skip, framework = found
        return framework.view(extent, BY_NUMBER[message.dtype], tuple(message.shape[:]), skip)

    def _refer(self, tensor: Tensor, message: tensor_pb2.Tensor) -> bool:
        """Names `tensor` where it lies, if that is in an arena and the server takes its strides."""
        arenas = self._buffers.arenas
        if (arena := arenas.get(tensor.gpu)) is None:
            return False
        address, dtype, shape = tensor.address, tensor.dtype, tensor.shape
        buffer = arena.find(address)
        if buffer is None or address % dtype.size or 0 in shape:
            return False
        if not tensor.contiguous:
            strides = tensor.strides
            if strides is None or not _folds(shape, strides):
                return False
            message.strides.extend(strides)
        message.dtype = dtype.number
        message.shape.extend(shape)
        place = message.buffer
        place.buffer_id, place.offset = buffer.id, address - buffer.address
        self._used.add(buffer)
        self._held.append(tensor)
        return True

    def _allocate(self, size: int, gpu: int | None, place: tensor_pb2.BufferRange) -> Extent:
        extent = self._buffers.allocate(size, gpu)
        place.buffer_id, place.offset = extent.buffer.id, extent.offset
        self._used.add(extent.buffer)
        return extent

    def _call(self, request: Any, size: int) -> Any:
        try:
            try:
                return self._channel.call(request, size=size)
            except ResourceExhaustedError as error:
                # Spare buffers count against the memory that the call itself needs.
                if isinstance(error, BusyError) or not self._buffers.trim():
                    raise
            return self._channel.call(request, size=size)
        except REFUSALS:
            raise
        except BaseException:
            # The server may yet run the call, and nothing will say when it has.
            for buffer in self._used:
                buffer.retired = True
            raise


def _copy(source: Tensor, extent: Extent) -> None:
    if isinstance(source, HostTensor):
        extent.array(source.dtype, source.shape).array[...] = source.array
    else:
        target = extent.tensor(source.dtype, source.shape).tensor
        if source.dtype.size == 1:
            target = target.view(source.tensor.dtype)
        target.copy_(source.tensor.detach())


def _folds(shape: Shape, strides: Shape) -> bool:
    """Whether a view is a matrix whose rows, or whose columns, are contiguous and lie apart."""
    if len(shape) < 2 or min(strides) <= 0:
        return False
    if len(shape) == 2 and strides[0] == 1:
        return strides[1] >= shape[0]
    leading = range(len(shape) - 2)
    even = all(strides[i] == strides[i + 1] * shape[i + 1] for i in leading)
    return even and strides[-1] == 1 and strides[-2] >= shape[-1]
