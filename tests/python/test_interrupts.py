"""Ctrl-C at each point of a call where Python runs a signal's handler."""

import contextvars
import itertools
import sys
import threading

import pytest

import fp8d
from fp8d._transport.scope import current_scope
from raw import eventually
from reference import assert_identical, normal

# The interpreter reports an exception in these and goes on, so they interrupt no call.
FINALIZERS = {"__del__", "_remove", "weakref_cb"}

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def interrupted(call, point):
    """Raises at that function's start or return from C. Returns False if the call has fewer."""
    seen = itertools.count()

    def profile(frame, event, _):
        skipped = event not in ("call", "c_return") or frame.f_code.co_name in FINALIZERS
        if not skipped and next(seen) == point:
            raise KeyboardInterrupt

    def run():
        try:
            sys.setprofile(profile)
            call()
        except BaseException:
            if next(seen) <= point:
                raise
        finally:
            sys.setprofile(None)
        assert current_scope().remaining() is None, f"point {point} leaves a deadline behind"

    # Such a deadline would otherwise fail the tests that follow.
    contextvars.copy_context().run(run)
    return next(seen) > point


def on_another_thread(call, point):
    results = []
    thread = threading.Thread(target=lambda: results.append(call()), daemon=True)
    thread.start()
    thread.join(30)
    assert results, f"another thread fails or is stuck after point {point}"
    return results[0]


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
            result = on_another_thread(lambda: session.quantize(x), point)
            assert_identical(result.data, expected, f"after point {point}")
            assert_identical(held.data, expected_other, f"after point {point}")
            assert eventually(lambda: not session._failover._working)
        assert point > 100


@pytest.mark.parametrize("way", ["session", "attach"])
def test_a_client_of_several_servers_goes_on_finding_them(start_server, way):
    server = start_server()
    first = server.client.session()
    addresses = f"{server.address},{server.unix_address}"
    with fp8d.connect(addresses, timeout=120) as client:

        def visit():
            with client.session() if way == "session" else client.attach(first.id) as session:
                return session.id

        for point in itertools.count():
            if not interrupted(visit, point):
                break
            found = on_another_thread(visit, point)
            assert (found == first.id) == (way == "attach")
        assert point > 100
