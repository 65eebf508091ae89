"""The network transport: small calls go inline, and large ones through a buffer, in waves."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, TimeoutError
from typing import Any

import numpy as np
from google.protobuf.message import Message

from fp8d._errors import BusyError, ResourceExhaustedError
from fp8d._tensors.frameworks import Framework
from fp8d._tensors.types import BY_NUMBER, HostTensor, Tensor
from fp8d._transport import lease
from fp8d._transport.interrupts import interruptible
from fp8d._transport.retrying_channel import RetryingChannel
from fp8d._transport.scope import Cancellation, current_scope
from fp8d._transport.stripes import Piece, Transfer
from fp8d._transport.tensor_codec import (
    INLINE,
    BufferCodec,
    Capacity,
    InlineSizes,
    Items,
    NewRequest,
    aligned,
    describe,
)
from fp8d.v1 import buffer_pb2, tensor_pb2

# Up to here, a buffer's further round trips cost more than its stripes save.
_INLINE_BYTES = 4 << 20
# Three waves are under way at a time: one going up, one running and one coming down.
_WAVE_BYTES = 64 << 20
_POLL_SECONDS = 0.05


class Network:
    """Thread-safe."""

    def __init__(self, channel: RetryingChannel, chunk_bytes: int) -> None:
        self.channel = channel
        self.capacity = Capacity(channel.limits)
        self.chunk_bytes = max(1, min(chunk_bytes, self.capacity.bytes))

    def send(self, new_request: NewRequest, session_id: str, items: Items) -> list[Any]:
        sizes = [InlineSizes(item, new_request(), self.capacity) for item in items]
        results: list[Any] = []
        if sum(size.sent + size.received for size in sizes) > _INLINE_BYTES:
            try:
                self._stream(new_request, session_id, items, results)
            except BusyError:
                raise
            except ResourceExhaustedError:
                # Waves take more of the session's memory than a call must have. The refused
                # request changed nothing, and only casts have several, which are safe to repeat.
                pass
        done = len(results)
        for group, sent, received in self._pack(items[done:], sizes[done:]):
            if max(sent, received) <= self.capacity.bytes:
                request = new_request()
                request.session_id = session_id
                for item in group:
                    item.write(request, INLINE)
                results += INLINE.read(self.channel.call(request, size=sent), group)
            else:
                self._stream(new_request, session_id, group, results)
        return results

    def _stream(
        self, new_request: NewRequest, session_id: str, items: Items, results: list[Any]
    ) -> None:
        """Appends to `results` as the waves end."""
        with contextlib.ExitStack() as cleanup:
            owner = session_id or self._open_session(cleanup)
            waves: deque[_Wave] = deque()
            start = 0
            while start < len(items) or waves:
                if start < len(items):
                    waves.append(_Wave(self, new_request, owner))
                    cleanup.callback(waves[-1].close)
                    start += waves[-1].upload(items, start)
                # The newest wave is left to upload, unless it is all that remains.
                for wave in list(waves)[: -1 if start < len(items) else None]:
                    wave.run()
                if len(waves) == 3 or start == len(items):
                    results += waves[0].finish()
                    waves.popleft().close()

    def _open_session(self, cleanup: contextlib.ExitStack) -> str:
        ended = Cancellation()
        session_id = lease.open_transfer_session(self.channel, ended).id
        cleanup.callback(ended.request)
        cleanup.callback(lease.delete_transfer_session, session_id)
        return session_id

    def _pack(self, items: Items, sizes: list[InlineSizes]) -> Iterator[tuple[Items, int, int]]:
        """Cuts `items` into calls, in order, each with the bytes it would send and get inline."""
        capacity = self.capacity
        start = sent = received = 0
        for index, size in enumerate(sizes):
            full = max(sent + size.sent, received + size.received) > capacity.bytes
            if (full or index - start == capacity.items) and index > start:
                yield items[start:index], sent, received
                start, sent, received = index, 0, 0
            sent, received = sent + size.sent, received + size.received
        if items:
            yield items[start:], sent, received


class _Wave(BufferCodec):
    """One request, with a private buffer that holds its inputs and after them its results."""

    def __init__(self, network: Network, new_request: NewRequest, session_id: str) -> None:
        super().__init__(network.capacity)
        self._channel, self._chunk_bytes = network.channel, network.chunk_bytes
        self._stripes = network.channel.server.stripes
        self._request = new_request()
        self._request.session_id = self._session_id = session_id
        self._buffer_id = ""
        self._inputs: list[Piece] = []
        self._input_bytes = self._result_bytes = 0
        # They get their buffer, and results their final offsets, once all sizes are known.
        self._sources: list[tensor_pb2.BufferRange] = []
        self._places: list[tensor_pb2.BufferRange] = []
        self._chunks: list[Future[None]] = []
        self._response: Message | None = None
        self._results: dict[int, HostTensor] = {}

    def put(self, tensor: Tensor, message: tensor_pb2.Tensor) -> None:
        if self._is_tiny(tensor.nbytes):
            self.put_inline(tensor, message)
            return
        self._inputs.append(Piece(self._input_bytes, describe(tensor, message).host().array))
        message.buffer.offset, message.buffer.uploaded = self._input_bytes, True
        self._input_bytes += aligned(tensor.nbytes)
        self._fullness += tensor.nbytes / _WAVE_BYTES
        self._sources.append(message.buffer)

    def reserve(self, to: tensor_pb2.BufferRange, framework: Framework, *sizes: int) -> None:
        size = sum(sizes)
        if self._is_tiny(size):
            self._inline_bytes += size
            return
        to.offset = self._result_bytes
        self._places.append(to)
        self._result_bytes += aligned(size)
        self._fullness += size / _WAVE_BYTES

    def take(self, message: tensor_pb2.Tensor) -> Tensor:
        if message.buffer.buffer_id:
            return self._results[message.buffer.offset]
        return super().take(message)

    def upload(self, items: Items, start: int) -> int:
        """Starts to send the inputs of some items from `start` on, and returns their count."""
        self._items = self.fill(self._request, items, start)
        if size := self._input_bytes + self._result_bytes:
            create = buffer_pb2.CreateBufferRequest(session_id=self._session_id, size=size)
            self._buffer_id = self._channel.call(create).buffer_id
        self._chunks = self._stripes.upload(self._transfer(), self._inputs)
        for place in self._places:
            place.offset += self._input_bytes
        for place in (*self._sources, *self._places):
            place.buffer_id = self._buffer_id
        return len(self._items)

    def run(self) -> None:
        """Makes the call, unless it has been made, and starts to fetch its results."""
        if self._response is not None:
            return
        self._await_chunks()
        size = self.request_bytes(self._items)
        self._response = response = self._channel.call(self._request, size=size)
        for message in _buffered_tensors(response) if self._places else ():
            dtype = BY_NUMBER[message.dtype]
            array = np.empty(message.shape[:], dtype.storage)
            self._results[message.buffer.offset] = HostTensor(dtype, array)
        pieces = [Piece(offset, self._results[offset].array) for offset in sorted(self._results)]
        self._chunks = self._stripes.download(self._transfer(), pieces)

    def finish(self) -> list[Any]:
        assert self._response is not None
        try:
            self._await_chunks()
        except ResourceExhaustedError as error:
            # Never as a plain refusal, after which the call would be sent again.
            raise BusyError(f"the call ran, but fetching its results failed: {error}") from None
        return self.read(self._response, self._items)

    def close(self) -> None:
        """May be repeated. Chunks still in flight touch nothing that the caller will see."""
        for chunk in self._chunks:
            chunk.cancel()
        self._chunks, self._inputs, self._results = [], [], {}
        if self._buffer_id:
            delete = buffer_pb2.DeleteBufferRequest(
                session_id=self._session_id, buffer_id=self._buffer_id
            )
            self._channel.release(delete)
            self._buffer_id = ""

    def _transfer(self) -> Transfer:
        return Transfer(self._channel.call, self._session_id, self._buffer_id, self._chunk_bytes)

    def _await_chunks(self) -> None:
        # They may be queued behind those of another call, which has a deadline of its own.
        scope = current_scope()
        with interruptible:
            for chunk in self._chunks:
                while not chunk.done():
                    with contextlib.suppress(TimeoutError):
                        chunk.result(min(scope.remaining() or _POLL_SECONDS, _POLL_SECONDS))
                chunk.result()


def _buffered_tensors(message: Message) -> Iterator[tensor_pb2.Tensor]:
    """The tensors anywhere in a response that the server left in a buffer."""
    if isinstance(message, tensor_pb2.Tensor):
        if message.buffer.buffer_id:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _buffered_tensors(child)
