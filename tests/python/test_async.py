"""Background calls, cancellation, deadlines, and retries on a busy server."""

import concurrent.futures
import threading
import time

import grpc
import numpy as np
import pytest

import fp8d
import reference
from fp8d.v1 import service_pb2_grpc
from reference import assert_matches, normal

SMALL, LARGE = normal((256, 256)), normal((1500, 1024))


@pytest.fixture
def server(shared_server):
    return shared_server("cpu")


@pytest.fixture(params=["network", "shared_memory"])
def session(request, server):
    with server.connect(transport=request.param) as client, client.session() as session:
        yield session


def test_submitted_calls_run_in_order(session):
    fc = session.linear("fc", normal((8, 256)))
    futures = []
    for amax in (1, 4, 2):
        futures.append(session.submit(session.quantize, np.float32([amax]), delayed="x"))
        futures.append(session.submit(session.step))
    failed = session.submit(fc.backward, SMALL[:, :8])
    forward, large = session.submit(fc.forward, SMALL), session.submit(session.quantize, LARGE)
    assert_matches(large.result(), reference.quantize(LARGE))
    assert [future.result() for future in futures[1::2]] == [1, 2, 3]
    assert session.slot("x").history == [1, 4, 2]
    assert isinstance(failed.exception(), fp8d.NotFoundError)
    assert forward.result().shape == (256, 8)
    assert not large.cancel()


@pytest.mark.parametrize("x", [SMALL, LARGE], ids=["small", "large"])
def test_cancelling_stops_a_running_call_and_skips_a_queued_one(server, session, x):
    session.quantize(x)
    with server.paused():
        running, queued = session.submit(session.quantize, x), session.submit(session.step)
        time.sleep(0.1)
        assert (running.running(), queued.running()) == (True, False)
        assert queued.cancel()
        assert running.cancel()
        # The queue goes on although the server never answered.
        assert session.submit(lambda: "next").result(30) == "next"
        assert concurrent.futures.wait([running, queued], 30).not_done == set()
    with pytest.raises(concurrent.futures.CancelledError):
        running.result()
    assert session.refresh() == 0
    assert_matches(session.quantize(-x), reference.quantize(-x))


def test_every_kind_of_deadline(server, session):
    session.quantize(LARGE)
    with server.connect(wait=30, timeout=0.2) as impatient, server.paused():
        with pytest.raises(fp8d.DeadlineExceededError):
            impatient.quantize(LARGE)
        with pytest.raises(fp8d.DeadlineExceededError), fp8d.deadline(0.1), fp8d.deadline(600):
            session.quantize(LARGE)
        with pytest.raises(fp8d.DeadlineExceededError):
            session.submit(session.info, timeout=0.1).result(30)
    with pytest.raises(fp8d.DeadlineExceededError), fp8d.deadline(0):
        session.step()
    assert session.refresh() == 0


def test_a_timeout_covers_all_of_a_calls_chunks(server):
    with fp8d.connect(server.address, wait=30, timeout=0.1, chunk_bytes=1024) as client:
        with pytest.raises(fp8d.DeadlineExceededError):
            client.quantize(LARGE)
        with fp8d.deadline(60):
            assert client.quantize(SMALL).amax == np.abs(SMALL).max()


def test_the_memory_of_a_call_that_was_given_up_is_not_used_again(server):
    with server.connect() as client, client.session() as session:
        kept = session.quantize(SMALL)
        before = session.info().memory_bytes
        with server.paused(), pytest.raises(fp8d.DeadlineExceededError), fp8d.deadline(0.1):
            session.quantize(SMALL)
        assert_matches(session.quantize(-SMALL), reference.quantize(-SMALL))
        assert session.info().memory_bytes > before
        assert_matches(kept, reference.quantize(SMALL))


class Overloaded(service_pb2_grpc.Fp8ServiceServicer):
    """Stands before a real server, and refuses some casts as one that is overloaded does."""

    def __init__(self, stub):
        self._stub = stub
        self.refusals = 0
        self.refused = threading.Event()

    def GetServerInfo(self, request, context):
        return self._stub.GetServerInfo(request)

    def Quantize(self, request, context):
        if self.refusals:
            self.refusals -= 1
            self.refused.set()
            context.set_trailing_metadata([("fp8d-reason", "BUSY")])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "over --max_queued_bytes")
        return self._stub.Quantize(request)


@pytest.fixture
def overloaded(stub):
    servicer, front = Overloaded(stub), grpc.server(concurrent.futures.ThreadPoolExecutor(2))
    service_pb2_grpc.add_Fp8ServiceServicer_to_server(servicer, front)
    port = front.add_insecure_port("127.0.0.1:0")
    front.start()
    with fp8d.connect(f"127.0.0.1:{port}") as client:
        yield servicer, client
    front.stop(0).wait()


def test_a_busy_server_is_tried_again(overloaded):
    servicer, client = overloaded
    servicer.refusals = 5
    assert_matches(client.quantize(SMALL), reference.quantize(SMALL))
    assert servicer.refusals == 0


def test_retries_end_at_the_deadline_or_when_cancelled(overloaded):
    servicer, client = overloaded
    servicer.refusals = 1000
    with pytest.raises(fp8d.BusyError, match="max_queued_bytes"), fp8d.deadline(1):
        client.quantize(SMALL)
    assert 970 < servicer.refusals < 999
    servicer.refused.clear()
    future = client.submit(client.quantize, SMALL)
    assert servicer.refused.wait(30)
    assert future.cancel()
    assert client.submit(lambda: "next").result(10) == "next"


def test_a_queued_call_expires_while_it_waits(session):
    release = threading.Event()
    first = session.submit(release.wait)
    try:
        with pytest.raises(fp8d.DeadlineExceededError):
            session.submit(session.quantize, SMALL, timeout=0.05).result(30)
        assert not first.done()
    finally:
        release.set()
