"""Keeps Ctrl-C, or any other exception from a signal's handler, from stopping other calls."""

import contextlib
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from types import TracebackType
from typing import Any, TypeVar

_Result = TypeVar("_Result")

_ENTER, _EXIT = threading.Condition.__enter__.__code__, threading.Condition.__exit__.__code__
_MANAGER = contextlib._GeneratorContextManager
_AROUND_GENERATOR = _MANAGER.__enter__.__code__, _MANAGER.__exit__.__code__
_PLAIN_LOCK = type(threading.Lock())
# Far longer than any thread holds one of these locks.
_HOLD_SECONDS = 0.5


class _Interruptible:
    """Goes around calls of gRPC, thread pools and futures, inside any clean-up that needs them.

    They lock by `with condition`, whose two methods are written in Python. An exception there,
    after the first has locked or before the second has unlocked, leaves the lock held. gRPC's
    native code runs no handlers, so a signal that arrives in it is often handled just there.

    An exception in `Condition.wait` can instead leave the lock free. The block's exit then hides
    that exception behind a RuntimeError.

    gRPC also holds a global lock in a `contextmanager`. If that is interrupted, its generator keeps
    the lock for as long as the exception lives, and an interactive interpreter keeps the last one.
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
                _unlock(frame.f_locals["self"])
            elif code is _EXIT and isinstance(error, RuntimeError) and error.__context__:
                raise error.__context__ from None
            elif code in _AROUND_GENERATOR:
                frame.f_locals["self"].gen.close()


def _unlock(condition: Any) -> None:
    """The exception may have come while this thread was still waiting for the lock."""
    # Only an RLock knows its owner. Another thread's hold ends in this time, and ours does not.
    if isinstance(condition._lock, _PLAIN_LOCK):
        condition.acquire(timeout=_HOLD_SECONDS)
    with contextlib.suppress(RuntimeError):
        condition.release()


interruptible = _Interruptible()


def uninterrupted(work: Callable[[], _Result]) -> Future[_Result]:
    """Starts `work` on a thread of its own, where no signal's handler runs."""
    outcome: Future[_Result] = Future()
    _start(work, outcome)
    return outcome


def no_thread_can_start(error: RuntimeError) -> bool:
    """Python 3.12.2, for one, starts none in `atexit`. Signal handlers raise this type too."""
    return "new thread" in str(error)


def all_or_nothing(work: Callable[[], _Result]) -> _Result:
    """Ctrl-C takes effect before `work` starts, or when it has ended. A second one does at once."""
    outcome: Future[_Result] = Future()
    try:
        try:
            _start(work, outcome)
        except RuntimeError as error:
            if not no_thread_can_start(error):
                raise
            _run(work, outcome)
        with interruptible:
            return outcome.result()
    except BaseException:
        with interruptible:
            if not outcome.cancel():
                outcome.exception()
        raise
    finally:
        del outcome  # As in `_run`.


def _start(work: Callable[[], _Result], outcome: Future[_Result]) -> None:
    arguments = _run, work, outcome
    with interruptible:
        threading.Thread(target=copy_context().run, args=arguments, daemon=True).start()


def _run(work: Callable[[], _Result], outcome: Future[_Result]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
            # The error's traceback has this frame, and the cycle would keep a session alive.
            del outcome
