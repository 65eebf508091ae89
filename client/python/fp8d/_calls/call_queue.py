"""Calls that run in the background."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager
from typing import TypeVar

from fp8d._errors import DeadlineExceededError
from fp8d._transport.interrupts import interruptible
from fp8d._transport.scope import Cancellation, Scope, current_scope, expiry_after

_Result = TypeVar("_Result")


class _CallFuture(Future[_Result]):
    """Stays pending until its call has ended, since a Future that is running refuses `cancel`."""

    def __init__(self) -> None:
        super().__init__()
        self.cancellation = Cancellation()
        self.started = False

    def cancel(self) -> bool:
        cancelled = super().cancel()
        if cancelled:
            self.cancellation.cancel()
        return cancelled

    def running(self) -> bool:
        return self.started and not self.done()


def enqueue(queue: Executor, call: Callable[[], _Result], timeout: float | None) -> Future[_Result]:
    """`queue` has one thread, so that calls run one at a time and in order."""
    future: _CallFuture[_Result] = _CallFuture()
    scope = Scope(min(current_scope().expiry, expiry_after(timeout)), future.cancellation)
    on_stream = _callers_stream()

    # Held by whichever comes first: the call's turn, or its deadline.
    claimed = threading.Lock()

    def expire() -> None:
        if claimed.acquire(blocking=False) and future.set_running_or_notify_cancel():
            future.set_exception(DeadlineExceededError("the call expired before its turn"))

    timer = None
    if math.isfinite(scope.expiry):
        timer = threading.Timer(scope.expiry - time.monotonic(), expire)
        timer.daemon = True
        with interruptible:
            timer.start()

    def run() -> None:
        if timer:
            timer.cancel()
        if not claimed.acquire(blocking=False):
            return
        future.started = True
        try:
            with on_stream():
                scope.remaining()
                result = scope.run(call)
        except BaseException as error:
            if future.set_running_or_notify_cancel():
                future.set_exception(error)
        else:
            if future.set_running_or_notify_cancel():
                future.set_result(result)

    with interruptible:
        queue.submit(run)
    return future


def _callers_stream() -> Callable[[], AbstractContextManager[object]]:
    """Takes another thread to the CUDA stream on which this one has made the call's inputs."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return contextlib.nullcontext
    stream = torch.cuda.current_stream()

    def adopt() -> AbstractContextManager[object]:
        # Or leaving the block would go back to GPU 0, and open a context there.
        torch.cuda.set_device(stream.device)
        entered: AbstractContextManager[object] = torch.cuda.stream(stream)
        return entered

    return adopt
