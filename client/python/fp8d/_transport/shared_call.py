"""The shared_memory and cuda_ipc transports: a request names places in the session's arenas."""

from __future__ import annotations

import itertools
import time
from collections import deque
from operator import itemgetter
from typing import Any

import numpy as np

from fp8d._errors import REFUSALS, BusyError, InputLateError, ResourceExhaustedError
from fp8d._tensors.frameworks import Framework
from fp8d._tensors.types import BY_NUMBER, HostTensor, Shape, Tensor
from fp8d._transport import host_copy
from fp8d._transport.arena import Buffer, Extent
from fp8d._transport.mapping import synchronize
from fp8d._transport.retrying_channel import RetryingChannel
from fp8d._transport.tensor_codec import BufferCodec, Capacity, Items, NewRequest, aligned, describe
from fp8d._transport.transfer_buffers import TransferBuffers
from fp8d.v1 import tensor_pb2

# A batch takes another call once this much of it has been copied in.
_HOST_COPY_BYTES, _CUDA_COPY_BYTES = 256 << 20, 1 << 30
# A smaller input is copied by the time that its call has reached the server.
_MIN_STREAMED_BYTES = 16 << 20
# After a copy that was too slow, since the next would waste the server's time too.
_STREAMING_PAUSE_SECONDS = 1.0
# Protobuf frees the strings that were replaced in a message only with the message.
_MAX_REPEATS = 256


class SharedCall(BufferCodec):
    """One request. Inputs that lie in an arena go by reference, and results are views of one.

    Results get their places anew each time that it is sent. In between, it holds no shared memory.

    Attributes:
        repeats: How many more times it may be sent; 0 if it has a copy of any input.
    """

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
        # For each place of results: its GPU, aligned size, message, framework and results' sizes.
        self._reserved: list[tuple[int | None, int, Any, Framework, tuple[int, ...]]] = []
        self._extents: list[Extent] = []
        # By buffer and offset: a result's extent, the bytes before it there, and its framework.
        self._places: dict[tuple[str, int], tuple[Extent, int, Framework]] = {}
        # The copy that is made while the server reads it, and its buffer.
        self._streamed: tuple[host_copy.HostCopy, Buffer] | None = None
        self.repeats = _MAX_REPEATS

    def send(self, new_request: NewRequest, items: Items, start: int) -> list[Any]:
        """Sends some of the items from `start` on. It raises UnsharedError before sending any."""
        self._request = new_request()
        try:
            taken = self.fill(self._request, items, start)
            self._size, self.readers = self.request_bytes(taken), [item.read for item in taken]
            self._sources = [(buffer.gpu, buffer.address, buffer.id) for buffer in self._used]
            return self._run()
        finally:
            self._let_go()

    def repeat(self, fields: dict[str, int]) -> list[Any] | None:
        """Sends it again with these fields changed. None if an input's buffer has been replaced."""
        try:
            for gpu, address, buffer_id in self._sources:
                buffer = self._buffers.arenas[gpu].find(address)
                if buffer is None or buffer.id != buffer_id:
                    return None
                self._used.add(buffer)
            for name, value in fields.items():
                setattr(self._request, name, value)
            self.repeats -= 1
            return self._run()
        finally:
            self._let_go()

    def put(self, tensor: Tensor, message: tensor_pb2.Tensor) -> None:
        if self._refer(tensor, message):
            return
        size, self.repeats = tensor.nbytes, 0
        if size == 0 or (tensor.gpu is None and self._is_tiny(size)):
            self.put_inline(tensor, message)
            return
        source = describe(tensor, message)
        # Gathering a strided view can take longer than the server waits.
        copies_fast = source.gpu is None and source.contiguous
        may_stream = copies_fast and not self._streamed and size >= _MIN_STREAMED_BYTES
        # A streamed input is followed by its count of written bytes.
        end = aligned(size)
        sizes = deque([end + aligned(8) if may_stream else end])
        [extent] = self._buffers.allocate(sizes, tensor.gpu)
        place = message.buffer
        place.buffer_id, place.offset = extent.buffer.id, extent.offset
        self._used.add(extent.buffer)
        self._held.append(extent)
        self._fullness += size / (
            _HOST_COPY_BYTES if extent.buffer.gpu is None else _CUDA_COPY_BYTES
        )
        if may_stream and time.monotonic() >= extent.buffer.streams_from:
            place.progress_offset = extent.offset + end
            progress = np.ndarray(1, np.uint64, np.asarray(extent), end)
            target = extent.array(source.dtype, source.shape).array
            self._streamed = (
                host_copy.HostCopy(target, source.host().array, progress),
                extent.buffer,
            )
        else:
            _copy(source, extent)

    def reserve(self, to: tensor_pb2.BufferRange, framework: Framework, *sizes: int) -> int | None:
        total = sum(sizes)
        if total == 0 or (framework.gpu is None and self._is_tiny(total)):
            self._inline_bytes += total
            return None
        self._reserved.append((framework.gpu, aligned(total), to, framework, sizes))
        return len(self._reserved) - 1

    def take(self, message: tensor_pb2.Tensor) -> Tensor:
        place = message.buffer
        if not place.buffer_id:
            return super().take(message)
        if not self._places:
            for extent, (*_, framework, sizes) in zip(self._extents, self._reserved, strict=True):
                for skip in itertools.accumulate(sizes[:-1], initial=0):
                    self._places[extent.buffer.id, extent.offset + skip] = extent, skip, framework
        extent, skip, framework = self._places[place.buffer_id, place.offset]
        return extent.view(framework, BY_NUMBER[message.dtype], tuple(message.shape[:]), skip)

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

    def _run(self) -> list[Any]:
        self._place_results()
        if self._used or not self._buffers.hidden:
            self._request.session_id = self._buffers.session_id
        # Queued kernels may still write the inputs, or read what lay in the results' places.
        for gpu in {buffer.gpu for buffer in self._used}:
            if gpu is not None:
                synchronize(gpu)
        response = self._call(self._request, self._size)
        return [read(response, index, self) for index, read in enumerate(self.readers)]

    def _place_results(self) -> None:
        ranges: list[Extent | None] = []
        self.ranges, extents = ranges, self._extents
        for gpu, group in itertools.groupby(self._reserved, itemgetter(0)):
            sizes = deque(map(itemgetter(1), group))
            while sizes:
                extents += (run := self._buffers.allocate(sizes, gpu))
                self._used.add(buffer := run[0].buffer)
                ranges += run if buffer.gpu == gpu else [None] * len(run)
        for extent, (_, _, to, _, _) in zip(extents, self._reserved, strict=True):
            to.buffer_id, to.offset = extent.buffer.id, extent.offset

    def _let_go(self) -> None:
        """Also after an exception, whose traceback would keep the memory alive."""
        self.ranges, self._streamed = (), None
        for held in self._used, self._held, self._extents, self._places:
            held.clear()

    def _call(self, request: Any, size: int) -> Any:
        try:
            try:
                return self._call_streaming(request, size)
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

    def _call_streaming(self, request: Any, size: int) -> Any:
        """Makes the call while the streamed input is copied, and again if the copy was too slow."""
        if self._streamed:
            copy, buffer = self._streamed
            with copy:
                try:
                    return self._channel.call(request, size=size)
                except InputLateError:
                    buffer.streams_from = time.monotonic() + _STREAMING_PAUSE_SECONDS
        return self._channel.call(request, size=size)


def _copy(source: Tensor, extent: Extent) -> None:
    if isinstance(source, HostTensor):
        host_copy.copy(extent.array(source.dtype, source.shape).array, source.array)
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
