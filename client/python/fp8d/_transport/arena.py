"""Sub-allocates a session's shared buffers, which are too slow to make for each call."""

from __future__ import annotations

import bisect
import functools
import math
import threading
import time
import weakref
from collections import deque
from typing import Any

import numpy as np

from fp8d._errors import ResourceExhaustedError, TransportError
from fp8d._tensors.frameworks import NUMPY, Framework
from fp8d._tensors.types import DType, HostTensor, Shape, Tensor, TorchTensor, torch_type
from fp8d._transport.interrupts import interruptible
from fp8d._transport.mapping import Mapper, Mapping
from fp8d.v1.buffer_pb2 import CreateBufferResponse

# A new buffer doubles the arena, within these bounds, unless one tensor needs more.
_SMALLEST_BYTES = 4 << 20
_HOST_STEP_BYTES, _CUDA_STEP_BYTES = 64 << 20, 256 << 20
# An empty buffer is given back after one or two such periods.
IDLE_SECONDS = 15.0
_RETRY_SECONDS = 30.0


class Buffer:
    """A shared buffer and its free ranges, which the arena's lock guards."""

    def __init__(self, created: CreateBufferResponse, mapping: Mapping, gpu: int | None) -> None:
        self.id, self.gpu = created.buffer_id, gpu
        # The time from which the server is to read inputs here while they are being written.
        self.streams_from = -math.inf if created.streams else math.inf
        self.mapping = mapping
        self.address, self.size = mapping.address, mapping.size
        self.used_lately = True
        # Set when the server may still be working on it for a call that was given up.
        self.retired = False
        # (start, end), in order, and never adjacent.
        self._holes = [(0, self.size)]
        # (start, end) of each extent.
        self._claims: dict[weakref.ref[Extent], tuple[int, int]] = {}
        # The claims whose extents have died since `collect`. Native code adds them, with no lock:
        # a finalizer in Python would swallow Ctrl-C, and could run inside the arena's lock.
        self._dead: list[weakref.ref[Extent]] = []

    @property
    def is_empty(self) -> bool:
        return not self._claims

    @functools.cached_property
    def storage(self) -> Any:
        return self.mapping.tensor.untyped_storage()

    def claim(self, sizes: deque[int]) -> list[Extent]:
        """In the first hole that has room for the first size, and as `Arena.allocate` says."""
        for index, (start, end) in enumerate(self._holes):
            if start + sizes[0] > end:
                continue
            extents, claims, bury = [], {}, self._dead.append
            while sizes and (stop := start + sizes[0]) <= end:
                extents.append(extent := Extent(self, start, sizes.popleft()))
                claims[weakref.ref(extent, bury)] = start, stop
                start = stop
            # Ctrl-C cannot come between these two, since they make no call.
            self._holes[index : index + 1] = [(start, end)] if start < end else []
            self._claims |= claims
            self.used_lately = True
            return extents
        return []

    def collect(self) -> None:
        """After Ctrl-C in here, the next call finishes the work. One precedes every `claim`."""
        if not (dead := self._dead[:]):
            return
        holes: list[tuple[int, int]] = []
        for start, end in sorted([*self._holes, *filter(None, map(self._claims.get, dead))]):
            if not holes or holes[-1][1] < start:
                holes.append((start, end))
            elif holes[-1][1] < end:
                holes[-1] = holes[-1][0], end
        self._holes, self.used_lately = holes, True
        for claim in dead:
            self._claims.pop(claim, None)
        del self._dead[: len(dead)]


class Extent:
    """A range of a buffer. Every view of it keeps it alive, and it is free when the last dies."""

    __slots__ = ("__weakref__", "buffer", "offset", "size")

    def __init__(self, buffer: Buffer, offset: int, size: int) -> None:
        self.buffer, self.offset, self.size = buffer, offset, size

    @property
    def __array_interface__(self) -> dict[str, object]:
        data = (self.buffer.address + self.offset, False)
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": data}

    def view(self, framework: Framework, dtype: DType, shape: Shape, skip: int = 0) -> Tensor:
        return (self.array if framework is NUMPY else self.tensor)(dtype, shape, skip)

    def array(self, dtype: DType, shape: Shape, skip: int = 0) -> HostTensor:
        """A view from byte `skip` on. Only for host memory."""
        return HostTensor(dtype, np.ndarray(shape, dtype.storage, np.asarray(self), skip))

    def tensor(self, dtype: DType, shape: Shape, skip: int = 0) -> TorchTensor:
        """The same for PyTorch, in memory of either kind."""
        start = self.offset + skip
        # A slice is a storage of its own, and PyTorch keeps a storage's attributes for as long as
        # any tensor uses it: views, autograd's saved tensors and DLPack's exports included.
        storage = self.buffer.storage[start : start + math.prod(shape) * dtype.size]
        storage.fp8d_extent = self
        empty = self.buffer.mapping.tensor.new_empty(0, dtype=torch_type(dtype))
        return TorchTensor(dtype, empty.set_(storage, 0, shape), self.buffer.gpu)


class Arena:
    """One session's shared memory of one kind. Thread-safe."""

    def __init__(self, mapper: Mapper) -> None:
        self._mapper = mapper
        self.gpu = mapper.gpu
        self._lock = threading.Lock()
        # Smallest first, so that small tensors do not break up the large buffers.
        self._buffers: list[Buffer] = []
        # The addresses and their buffers, in order. It is replaced whole, and read with no lock.
        self._index: tuple[list[int], list[Buffer]] = ([], [])
        self._trimming = False
        # Why no buffer could be mapped, and until when not to try again.
        self._fault: tuple[str, float] | None = None

    def find(self, address: int) -> Buffer | None:
        """The buffer that holds this address."""
        addresses, buffers = self._index
        position = bisect.bisect(addresses, address) - 1
        if position >= 0 and address - addresses[position] < buffers[position].size:
            return buffers[position]
        return None

    def allocate(self, sizes: deque[int]) -> list[Extent]:
        """Extents for the first of these aligned sizes, and for as many more as fit behind it.

        It takes those out of `sizes`. Each extent is freed by itself, so a result that is kept
        holds no other's memory. Raises as `Mapper.create` does.
        """
        with self._lock:
            for buffer in self._buffers:
                buffer.collect()
                if not buffer.retired and (extents := buffer.claim(sizes)):
                    return extents
            held = sum(buffer.size for buffer in self._buffers if not buffer.retired)
        buffer = self._create(sizes[0], held)
        extents = buffer.claim(sizes)
        with self._lock, interruptible:
            self._replace([*self._buffers, buffer])
            if not self._trimming:
                threading.Thread(target=self._trim_when_idle, name="fp8d-trim", daemon=True).start()
                self._trimming = True
        return extents

    def trim(self, *, only_idle: bool = False) -> bool:
        """Gives back the buffers that hold nothing; returns whether there were any."""
        with self._lock:
            for buffer in self._buffers:
                buffer.collect()
            empty = [b for b in self._buffers if b.is_empty]
            spare = [b for b in empty if b.retired or not (only_idle and b.used_lately)]
            self._replace([b for b in self._buffers if b not in spare])
            if only_idle:
                for buffer in self._buffers:
                    buffer.used_lately = False
        self._delete(spare)
        return bool(spare)

    def clear(self, *, delete: bool) -> None:
        """Lets go of every buffer. Each stays mapped until its last view dies."""
        with self._lock:
            buffers = self._buffers
            self._replace([])
        if delete:
            self._delete(buffers)

    def _create(self, size: int, held: int) -> Buffer:
        if self._fault and time.monotonic() < self._fault[1]:
            raise TransportError(self._fault[0])
        # Or a caller whose calls keep timing out would pile up retired buffers.
        if any(buffer.retired for buffer in self._index[1]):
            self.trim()
        step = _HOST_STEP_BYTES if self.gpu is None else _CUDA_STEP_BYTES
        ample = max(size, _SMALLEST_BYTES, min(held, step))
        try:
            try:
                return Buffer(*self._mapper.create(ample), self.gpu)
            except ResourceExhaustedError:
                if not self.trim() and ample == size:
                    raise
            return Buffer(*self._mapper.create(size), self.gpu)
        except TransportError as error:
            self._fault = str(error), time.monotonic() + _RETRY_SECONDS
            raise

    def _replace(self, buffers: list[Buffer]) -> None:
        self._buffers = sorted(buffers, key=lambda buffer: buffer.size)
        by_address = sorted(buffers, key=lambda buffer: buffer.address)
        self._index = [buffer.address for buffer in by_address], by_address

    def _delete(self, buffers: list[Buffer]) -> None:
        if buffers:
            self._mapper.delete([buffer.id for buffer in buffers])

    def _trim_when_idle(self) -> None:
        while True:
            time.sleep(IDLE_SECONDS)
            self.trim(only_idle=True)
            with self._lock:
                if not self._buffers:
                    self._trimming = False
                    return
