"""Raises KeyboardInterrupt at each point where Python runs a signal's handler."""

import contextvars
import itertools
import sys
import threading
import traceback

import pytest

from fp8d._transport.scope import current_scope

MARKS = [
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.skipif(sys.version_info < (3, 11), reason="its tracebacks omit a profiler's frame"),
]
# The interpreter reports an exception in these and goes on, so they interrupt no call.
_FINALIZERS = {"__del__", "_remove", "weakref_cb"}
_WEAK_CALLBACKS = {"finalize.__call__", "Runner.forward.<locals>.<lambda>"}
# An interactive interpreter keeps the last exception, and with it all that its frames hold.
_last = []


def _in_finalizer(frame):
    """A profiler also sees a generator being closed, where no signal is handled."""
    return frame.f_code.co_name == "<genexpr>" or any(
        code.co_name in _FINALIZERS or code.co_qualname in _WEAK_CALLBACKS
        for code in (each.f_code for each, _ in traceback.walk_stack(frame))
    )


def interrupted(call, point, files=""):
    """Raises at that function's start or return from C. Returns False if the call has fewer.

    Only the points in files whose paths contain `files` count.
    """
    seen, places = itertools.count(), []

    def profile(frame, event, _):
        counts = event in ("call", "c_return") and files in frame.f_code.co_filename
        if counts and not _in_finalizer(frame) and next(seen) == point:
            places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise KeyboardInterrupt

    def run():
        try:
            sys.setprofile(profile)
            call()
        except KeyboardInterrupt as error:
            if not places:
                raise
            _last[:] = [error]
        else:
            assert not places, f"the interrupt at {places} is lost"
        finally:
            sys.setprofile(None)
        assert current_scope().remaining() is None, f"a deadline is left after {places}"

    # Such a deadline would otherwise fail the tests that follow.
    contextvars.copy_context().run(run)
    if not places:
        _last.clear()
    return bool(places)


def on_another_thread(call, point):
    results = []
    thread = threading.Thread(target=lambda: results.append(call()), daemon=True)
    thread.start()
    thread.join(30)
    assert results, f"another thread fails or is stuck after point {point}"
    return results[0]
