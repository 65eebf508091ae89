"""Keeps Ctrl-C, or any other exception from a signal's handler, from leaving a lock held."""

import contextlib
import threading
import traceback
from types import TracebackType

_ENTER, _EXIT = threading.Condition.__enter__.__code__, threading.Condition.__exit__.__code__


class _Interruptible:
    """Goes around calls of gRPC, thread pools and futures, inside any clean-up that needs them.

    They lock by `with condition`, whose two methods are written in Python. An exception there,
    after the first has locked or before the second has unlocked, leaves the lock held. gRPC's
    native code runs no handlers, so a signal that arrives in it is often handled just there.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None or hasattr(error, "fp8d_unlocked"):
            return
        for frame, line in traceback.walk_tb(trace):
            code = frame.f_code
            at_start = line == code.co_firstlineno
            if code is (_EXIT if at_start else _ENTER):
                # Blocks may nest, and a second release could be of another thread's hold.
                vars(error)["fp8d_unlocked"] = True
                with contextlib.suppress(RuntimeError):
                    frame.f_locals["self"].release()


interruptible = _Interruptible()
