"""Ctrl-C at each point of a call where Python runs a signal's handler."""

import itertools
import sys
import threading

import pytest

from raw import eventually
from reference import assert_identical, normal

# The interpreter reports an exception in these and goes on, so they interrupt no call.
FINALIZERS = {"__del__", "_remove", "weakref_cb"}


def interrupted(call, point):
    """Raises at that function's start or return from C. Returns False if the call has fewer."""
    seen = itertools.count()

    def profile(frame, event, _):
        skipped = event not in ("call", "c_return") or frame.f_code.co_name in FINALIZERS
        if not skipped and next(seen) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except BaseException:
        assert next(seen) > point
        return True
    finally:
        sys.setprofile(None)
    return next(seen) > point


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("transport", "size"),
    [("shared_memory", 1 << 14), ("shared_memory", 1 << 22), ("network", 1 << 20)],
    ids=["copied", "streamed", "chunks"],
)
def test_the_session_stays_usable(server, transport, size):
    x, other = normal(size), normal(size, seed=1)
    with server.connect(transport=transport) as client, client.session() as session:
        expected, expected_other = (session.quantize(each).data.copy() for each in (x, other))
        for point in itertools.count():
            if not interrupted(lambda: session.quantize(x), point):
                break
            held = session.quantize(other)
            results = []
            thread = threading.Thread(
                target=lambda to: to.append(session.quantize(x)), args=[results], daemon=True
            )
            thread.start()
            thread.join(30)
            assert results, f"another thread is stuck after point {point}"
            assert_identical(results[0].data, expected, f"after point {point}")
            assert_identical(held.data, expected_other, f"after point {point}")
            assert eventually(lambda: not session._failover._working)
        assert point > 100
