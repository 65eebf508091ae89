"""Ctrl-C at each point of a call where Python runs a signal's handler."""

import contextlib
import gc
import itertools
import signal
import sys
import threading
import weakref
from functools import partial
from unittest import mock

import pytest

import fp8d
from fp8d._transport import lease
from fp8d._transport.connection import Connection
from fp8d._transport.interrupts import all_or_nothing, interruptible
from fp8d._transport.scope import current_scope
from fp8d.v1.session_pb2 import DeleteSessionRequest
from interrupting import MARKS, interrupted, on_another_thread
from raw import eventually
from reference import assert_identical, normal

pytestmark = MARKS
AT_EXIT = "can't create new thread at interpreter shutdown"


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


def test_no_shared_memory_is_lost(server):
    x = normal(1 << 14)
    with server.connect(transport="shared_memory") as client, client.session() as session:
        held = session.quantize(x)
        [arena] = session._failover.binding._buffers.arenas.values()
        for point in itertools.count():
            session.quantize(x)
            if not interrupted(lambda: session.quantize(x), point, "/arena.py"):
                break
        assert point > 10
        del held
        gc.collect()
        arena.trim()
        assert not arena._buffers


def test_dropping_a_result_runs_no_finalizer_that_could_swallow_ctrl_c(server):
    with server.connect(transport="shared_memory") as client:
        results, calls = [client.quantize(normal(1 << 16))], []
        assert results[0].data.size
        gc.collect()
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        results.clear()
        sys.setprofile(None)
        assert not calls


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


def test_an_interrupted_recovery_is_finished_by_the_next_call(replica):
    home, x = replica(), normal((16, 16))
    with fp8d.connect(home.unix_address) as client, client.session() as session:
        layer = session.linear("fc", x, recipe="tensorwise")
        expected = layer.forward(x, keep=False).copy()
        for point in itertools.count():
            home.crash_and_restart()
            if not interrupted(lambda: layer.forward(x, keep=False), point, "/failover.py"):
                break
            assert_identical(layer.forward(x, keep=False), expected, f"after point {point}")
        assert point > 10


def test_an_interrupted_wait_for_a_lock_leaves_it_to_its_holder():
    def interrupt(*_):
        timer.start()
        raise KeyboardInterrupt

    condition, held = threading.Condition(lock := threading.Lock()), []
    timer = threading.Timer(0.05, lambda: (held.append(lock.locked()), lock.release()))
    lock.acquire()
    sender = threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt), interruptible:  # noqa: PT012
            sender.start()
            with condition:
                pass
    finally:
        signal.signal(signal.SIGUSR1, before)
    timer.join()
    assert (held, lock.locked()) == ([True], False)


def test_a_client_frees_its_session_where_no_thread_can_start(start_server):
    server = start_server()
    client = server.connect(transport="shared_memory")
    client.quantize(normal(1 << 16))
    assert [session.label for session in server.client.sessions()] == ["transfer"]
    with mock.patch("threading.Thread.start", side_effect=RuntimeError(AT_EXIT)):
        client.close()
    assert not server.client.sessions()


def test_the_exit_has_one_deadline_where_no_thread_can_start(start_server, monkeypatch):
    monkeypatch.setattr(lease, "_TRANSFER_SESSIONS", {})
    server = start_server()
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(server.connect(transport="shared_memory")).quantize(normal(1 << 16))
        spy = mock.patch.object(
            Connection, "_attempt", autospec=True, side_effect=Connection._attempt
        )
        no_threads = mock.patch("threading.Thread.start", side_effect=RuntimeError(AT_EXIT))
        with server.paused(), no_threads, spy as attempt:
            lease._delete_transfer_sessions()
    calls = [call.args for call in attempt.call_args_list]
    expiries = [scope.expiry for _, method, _, scope, _ in calls if method is DeleteSessionRequest]
    assert (len(expiries), len(set(expiries))) == (3, 1)


def test_work_runs_in_place_only_where_no_thread_can_start():
    errors = [RuntimeError(AT_EXIT), RuntimeError("a handler's")]
    with mock.patch("threading.Thread.start", side_effect=errors):
        assert all_or_nothing(threading.current_thread) is threading.current_thread()
        with pytest.raises(RuntimeError, match="a handler's"):
            all_or_nothing(threading.current_thread)


def test_a_deadline_ends_with_its_block():
    def block():
        with fp8d.deadline(60), fp8d.deadline(30):
            assert 0 < current_scope().remaining() <= 30

    assert next(point for point in itertools.count() if not interrupted(block, point)) > 10


def test_a_deadline_can_be_entered_again():
    limit = fp8d.deadline(60)
    for _ in range(2):
        with contextlib.ExitStack() as stack:
            stack.enter_context(limit)
            assert 0 < current_scope().remaining() <= 60
        assert current_scope().remaining() is None


def test_a_loaded_state_is_the_old_or_the_new(start_server):
    with start_server().connect() as client, client.session() as session:
        for point in itertools.count():
            saved = session.state_dict()
            step = session.step({"x": point + 1})
            if not interrupted(partial(session.load_state_dict, saved), point):
                break
            assert session.step_number in (step - 1, step)
            assert session.state_dict()["step"] == session.step_number
        assert point > 100


def test_a_failed_load_leaves_no_cycle():
    def refuse(_):
        raise ValueError

    gc.disable()
    try:
        work = partial(refuse, None)
        freed = weakref.ref(work)
        with contextlib.suppress(ValueError):
            all_or_nothing(work)
        del work
        assert eventually(lambda: freed() is None)
    finally:
        gc.enable()


def test_a_dropped_session_can_be_left_at_exit(start_server):
    client = start_server().client
    for point in itertools.count():
        with mock.patch("weakref.finalize") as finalize:
            session = client.session()
        if not interrupted(finalize.call_args.args[1], point):
            break
        on_another_thread(session._failover.stop_renewing, point)
    assert point > 5


def test_a_client_can_be_closed_again(start_server):
    server = start_server()
    for point in itertools.count():
        client = server.connect()
        client.quantize(normal(1 << 14))
        if not interrupted(client.close, point):
            break
        on_another_thread(client.close, point)
    assert point > 20


def test_buffers_that_calls_gave_up_do_not_make_the_next_ones_larger(start_server):
    server, x, kept = start_server(), normal(1 << 16), []
    with server.connect() as client, client.session() as session:
        for _ in range(6):
            kept.append(session.quantize(x))
            with server.paused(), pytest.raises(fp8d.DeadlineExceededError), fp8d.deadline(0.05):
                session.quantize(x)
        [arena] = session._failover.binding._buffers.arenas.values()
        assert [buffer.size for buffer in arena._buffers] == [4 << 20] * len(kept)
