"""Copies an array into shared memory on several threads, since one is far slower than a GPU."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8d._transport.interrupts import interruptible
from fp8d._transport.stripes import Piece, split

# With smaller pieces or more threads, the threads queue for the GIL.
_PIECE_BYTES = 2 << 20
_MAX_THREADS = 12


class HostCopy:
    """Starts to fill a contiguous `target` from its first byte on. Leaving the block ends the copy.

    Args:
        progress: One uint64, which is kept at the number of leading bytes that have been copied.
    """

    def __init__(
        self, target: NDArray[Any], source: NDArray[Any], progress: NDArray[np.uint64]
    ) -> None:
        self._target, self._progress = target, progress
        self._pieces = iter(list(split(Piece(0, source), _PIECE_BYTES)))
        # The leading bytes that are copied, and by their offsets the ends of later such pieces.
        self._leading = 0
        self._ends: dict[int, int] = {}
        self._lock = threading.Lock()
        self._outcome: Future[None] = Future()

    def __enter__(self) -> None:
        self._progress[0] = 0
        threads = min(self._target.nbytes // _PIECE_BYTES, len(os.sched_getaffinity(0)))
        # Once the main thread has ended, a pool takes no work.
        with contextlib.suppress(RuntimeError), interruptible:
            for _ in range(min(threads, _MAX_THREADS)):
                _pool(os.getpid()).submit(self._work)

    def __exit__(self, *_: object) -> None:
        self._work()
        with interruptible:
            self._outcome.result()
        # The pool may hold this object a while longer, and the next call needs the memory.
        del self._target, self._progress

    def _work(self) -> None:
        try:
            with interruptible:
                for offset, array in self._pieces:
                    np.ndarray(array.shape, self._target.dtype, self._target, offset)[...] = array
                    self._count(offset, offset + array.nbytes)
        except BaseException as error:
            with contextlib.suppress(InvalidStateError):
                self._outcome.set_exception(error)
            raise

    def _count(self, offset: int, end: int) -> None:
        with self._lock:
            self._ends[offset] = end
            while self._leading in self._ends:
                self._leading = self._ends.pop(self._leading)
            # The server runs on x86-64, where stores are seen in order.
            self._progress[0] = self._leading
            if self._leading == self._target.nbytes:
                self._outcome.set_result(None)


def copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    if target.nbytes < 2 * _PIECE_BYTES:
        target[...] = source
    else:
        with HostCopy(target, source, np.empty(1, np.uint64)):
            pass


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process gets its own."""
    return ThreadPoolExecutor(_MAX_THREADS, f"fp8d-copy-{process}")
