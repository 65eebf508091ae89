"""Keeps Ctrl-C, or any other exception from a signal's handler, from stopping other calls."""

import contextlib
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from types import TracebackType
from typing import TypeVar

_Result = TypeVar("_Result")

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


def uninterrupted(work: Callable[[], _Result]) -> Future[_Result]:
    """Starts `work` on a thread of its own, where no signal's handler runs.

    The main thread starts gRPC's futures so. An exception there can come after gRPC has counted
    the future and before it has started the thread that serves the channel's futures. Then none
    of them would ever end, not even at its deadline.
    """
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    with interruptible:
        threading.Thread(target=run, name="fp8d-uninterrupted", daemon=True).start()
    return outcome
