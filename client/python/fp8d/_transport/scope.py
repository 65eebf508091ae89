"""Deadlines and cancellation, which reach every RPC of a call without being passed down to it."""

from __future__ import annotations

import io
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from fp8d._errors import DeadlineExceededError, InvalidArgumentError
from fp8d._transport.interrupts import interruptible

_Result = TypeVar("_Result")


class Cancellation:
    """Stops the RPCs of one submitted call. Thread-safe."""

    def __init__(self) -> None:
        self.requested = threading.Event()
        self._rpcs: set[Any] = set()

    def request(self) -> None:
        """Leaves RPCs that are under way alone, so finalizers may call it."""
        with interruptible:
            self.requested.set()

    def cancel(self) -> None:
        self.request()
        with interruptible:
            for rpc in self._rpcs.copy():
                rpc.cancel()

    def wait_for(self, rpc: Any) -> Any:
        """The result of a gRPC future."""
        self._rpcs.add(rpc)
        try:
            # `cancel` may have looked at the set a moment before.
            if self.requested.is_set():
                rpc.cancel()
            return rpc.result()
        finally:
            self._rpcs.discard(rpc)


class Scope:
    """When calls must stop."""

    __slots__ = ("cancellation", "expiry")

    def __init__(self, expiry: float, cancellation: Cancellation | None) -> None:
        # On the clock of time.monotonic.
        self.expiry = expiry
        self.cancellation = cancellation

    def run(self, work: Callable[..., _Result], /, *args: Any) -> _Result:
        """Applies to the calls that `work` makes, and to no later ones, wherever Ctrl-C lands."""
        context = copy_context()
        context.run(_CURRENT.set, (self, ()))
        return context.run(work, *args)

    def remaining(self) -> float | None:
        """The seconds left, or None without a deadline. Raises if the call must stop."""
        if self.cancellation and self.cancellation.requested.is_set():
            raise CancelledError
        if self.expiry == math.inf:
            return None
        seconds = self.expiry - time.monotonic()
        if seconds <= 0:
            raise DeadlineExceededError("the call's deadline has passed")
        return seconds

    def sleep(self, seconds: float) -> None:
        if self.cancellation:
            self.cancellation.requested.wait(seconds)
        else:
            time.sleep(seconds)

    def with_default(self, timeout: float | None) -> Scope:
        """A copy, which ends after `timeout` seconds if this one has no deadline."""
        expiry = expiry_after(timeout) if self.expiry == math.inf else self.expiry
        return Scope(expiry, self.cancellation)

    def limited_to(self, seconds: float) -> Scope:
        """A copy, which ends after `seconds` at the latest."""
        return Scope(min(self.expiry, expiry_after(seconds)), self.cancellation)


class _DeadlineBlock(io.StringIO):
    """Applies while it is open. It is a file for the sake of `__exit__`, which is written in C.

    Ctrl-C can skip one that is written in Python. The thread would then keep the deadline, and all
    of its later calls would fail.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def __enter__(self) -> _DeadlineBlock:
        scope, blocks = _CURRENT.get()
        outer = [block for block in blocks if not block.closed]
        try:
            super().__init__()  # Opens it.
            _CURRENT.set((scope, (self, *outer)))
        except BaseException:
            self.close()
            raise
        return self


_UNBOUNDED = Scope(math.inf, None)
# The scope that is running, and the blocks that were entered within it, innermost first.
_CURRENT: ContextVar[tuple[Scope, tuple[_DeadlineBlock, ...]]] = ContextVar(
    "fp8d_scope", default=(_UNBOUNDED, ())
)


def current_scope() -> Scope:
    scope, blocks = _CURRENT.get()
    for block in blocks:
        if not block.closed:
            return block.scope
    return scope


def expiry_after(seconds: float | None) -> float:
    if seconds is None:
        return math.inf
    if not seconds >= 0:
        raise InvalidArgumentError(f"a timeout must be 0 seconds or more, got {seconds}")
    return time.monotonic() + seconds


def deadline(seconds: float) -> AbstractContextManager[object]:
    """Gives all of this thread's calls in a `with` block one deadline, `seconds` from now.

    It takes the place of `connect`'s timeout. Of nested deadlines, the earliest holds.
    """
    return _DeadlineBlock(current_scope().limited_to(seconds))
