"""Moves bytes to and from a server's buffer in chunks, over several connections at once.

The GIL bounds the rate, so no element passes through protobuf: messages are framed here, and
filled and emptied by NumPy, which copies without the GIL.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8d._transport.connection import Connection, RawMethod
from fp8d._transport.interrupts import interruptible
from fp8d._transport.settings import Settings
from fp8d.v1 import buffer_pb2

_SERVICE = "/fp8d.v1.Fp8Service"
# The keys of WriteBufferRequest.data and ReadBufferResponse.data.
_WRITE_KEY, _READ_KEY = b"\x1a", b"\x0a"

# gRPC sends only `bytes`, and Python has no way to fill one without the GIL. Its C API allows
# writing to one that was just made from NULL.
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_PYBUF_WRITE = 0x200


class Piece(NamedTuple):
    """An array of any strides, and where its elements lie in a buffer, in row-major order."""

    offset: int
    array: NDArray[Any]

    @property
    def end(self) -> int:
        return self.offset + self.array.nbytes


class Transfer(NamedTuple):
    """The buffer that chunks go to or come from, and how."""

    # `RetryingChannel.call`.
    call: Callable[..., Any]
    session: str
    buffer: str
    chunk_bytes: int


class Stripes:
    """The threads and connections for one address's chunks, started when needed. Thread-safe."""

    def __init__(self, connection: Connection, settings: Settings) -> None:
        self.connection, connections = connection, settings.connections
        self._pool = ThreadPoolExecutor(settings.calls_in_flight, "fp8d-chunks")
        # A single connection is the client's own, so that a load balancer cannot part the two.
        self._turns = itertools.cycle(range(1, connections + 1) if connections > 1 else [0])
        self._thread = threading.local()

    def upload(self, transfer: Transfer, pieces: Sequence[Piece]) -> list[Future[None]]:
        """Starts to write `pieces`, which are in order of their offsets."""
        return self._start(self._write, transfer, pieces)

    def download(self, transfer: Transfer, pieces: Sequence[Piece]) -> list[Future[None]]:
        """Starts to fill `pieces`, which are in order of their offsets."""
        return self._start(self._read, transfer, pieces)

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def _start(
        self,
        move: Callable[[Transfer, list[Piece]], None],
        transfer: Transfer,
        pieces: Sequence[Piece],
    ) -> list[Future[None]]:
        _keep_freed_chunks()
        futures = []
        for chunk in _chunks(pieces, transfer.chunk_bytes):
            try:
                # The copy of the context takes the call's deadline and cancellation along.
                with interruptible:
                    futures.append(self._pool.submit(copy_context().run, move, transfer, chunk))
            except RuntimeError:
                # The client is closed, which `move` reports, or the interpreter is exiting.
                move(transfer, chunk)
        return futures

    def _write(self, transfer: Transfer, chunk: list[Piece]) -> None:
        start, size = chunk[0].offset, chunk[-1].end - chunk[0].offset
        request = buffer_pb2.WriteBufferRequest(session_id=transfer.session)
        request.to.buffer_id, request.to.offset = transfer.buffer, start
        head = request.SerializeToString() + _WRITE_KEY + _varint(size)
        message = _new_bytes(None, len(head) + size)
        with _view_memory(message, len(message), _PYBUF_WRITE) as view:
            view[: len(head)] = head
            filled = len(head)
            for offset, array in chunk:
                position = len(head) + offset - start
                view[filled:position] = bytes(position - filled)
                _copy_into(view[position : position + array.nbytes], array)
                filled = position + array.nbytes
        transfer.call(message, rpc=self._method("WriteBuffer"), size=len(message))

    def _read(self, transfer: Transfer, chunk: list[Piece]) -> None:
        start, size = chunk[0].offset, chunk[-1].end - chunk[0].offset
        request = buffer_pb2.ReadBufferRequest(session_id=transfer.session, size=size)
        request.source.buffer_id, request.source.offset = transfer.buffer, start
        message = transfer.call(request.SerializeToString(), rpc=self._method("ReadBuffer"))
        head = _READ_KEY + _varint(size)
        if len(message) != len(head) + size or not message.startswith(head):
            # A newer server may send more fields.
            head, message = b"", buffer_pb2.ReadBufferResponse.FromString(message).data
        for offset, array in chunk:
            array[...] = np.ndarray(array.shape, array.dtype, message, len(head) + offset - start)

    def _method(self, name: str) -> RawMethod:
        """On this thread's channel."""
        if not hasattr(self._thread, "channel"):
            self._thread.channel = next(self._turns)
        return RawMethod(f"{_SERVICE}/{name}", self._thread.channel)


@functools.cache
def _keep_freed_chunks() -> None:
    """Stops glibc from returning each chunk's pages, which the next would have to fault in again.

    It keeps free memory up to twice the largest block, under 32 MiB, that it has seen freed.
    """
    np.empty(31 << 20, np.uint8)


def _copy_into(target: memoryview, array: NDArray[Any]) -> None:
    if array.strides[-1:] == (array.itemsize,):
        # As bytes, since the head leaves the target misaligned for any wider type.
        array = array.view(np.uint8)
    np.ndarray(array.shape, array.dtype, target)[...] = array


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def split(piece: Piece, limit: int) -> Iterator[Piece]:
    """Cuts a piece into views of at most `limit` bytes."""
    offset, array = piece
    if array.nbytes <= limit or array.size == 1:
        yield piece
        return
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    row_bytes = array.nbytes // len(array)
    rows = limit // row_bytes
    for row in range(0, len(array), rows or 1):
        part = array[row : row + rows] if rows else array[row, ...]
        yield from split(Piece(offset + row * row_bytes, part), limit)


def _chunks(pieces: Iterable[Piece], limit: int) -> Iterator[list[Piece]]:
    """Cuts large pieces up and joins small ones, so that each chunk spans up to `limit` bytes."""
    chunk: list[Piece] = []
    for whole in pieces:
        for piece in split(whole, limit):
            if chunk and piece.end - chunk[0].offset > limit:
                yield chunk
                chunk = []
            chunk.append(piece)
    if chunk:
        yield chunk
