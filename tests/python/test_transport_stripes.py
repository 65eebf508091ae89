"""Large calls over the network: chunks, waves, and clients that die in the middle of one."""

import os
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest

import fp8d
import reference
from reference import assert_identical, assert_matches, normal


def calls(server, method):
    return server.metric("fp8d_calls_total", method=method)


@pytest.mark.parametrize(
    "striping",
    [
        {},
        {"connections": 1, "calls_in_flight": 1},
        {"connections": 3, "calls_in_flight": 9, "chunk_bytes": 70001},
    ],
    ids=["default", "one lane", "odd chunks"],
)
def test_views_of_every_kind_arrive_whole(server, striping):
    x = normal((3, 700, 1001), "bf16")
    batch = [x, x[1].T, x[:, ::-2, 5:], x.reshape(-1)[::3], normal(5), x.reshape(2, -1)[:, 1:]]
    with fp8d.connect(server.address, **striping) as client:
        results = client.quantize(batch, granularity="1x128", layout="both")
        widened = client.dequantize(results)
    for view, q, values in zip(batch, results, widened, strict=True):
        expected = reference.quantize(view, granularity="1x128")
        assert_matches(q, expected)
        assert_identical(values, expected.values)


def test_many_small_tensors_share_a_buffer_and_its_chunks(server, session):
    batch = [normal(5000 + i, seed=i) for i in range(400)]
    before = [calls(server, method) for method in ("CreateBuffer", "WriteBuffer")]
    for x, q in zip(batch, session.quantize(batch), strict=True):
        assert_matches(q, reference.quantize(x))
    assert calls(server, "CreateBuffer") == before[0] + 1
    assert calls(server, "WriteBuffer") <= before[1] + 10
    assert session.info().memory_bytes == 0


@pytest.mark.parametrize("quota", ["200MiB", "100MiB", "1MiB"])
def test_a_batch_that_outgrows_the_sessions_memory(start_server, quota):
    x = normal((1024, 1024))
    batch = [x * np.float32(2**i) for i in range(4)] * 13
    with start_server(max_session_bytes=quota).client.session() as session:
        results = session.quantize(batch)
        assert session.info().memory_bytes == 0
    expected = reference.quantize(x)
    for i, q in enumerate(results):
        assert q.amax == expected.amax * 2 ** (i % 4)
        assert_identical(q.data, expected.data)


@pytest.mark.parametrize("calls_in_flight", [8, 16])
def test_a_strided_input_is_copied_only_a_chunk_at_a_time(server, calls_in_flight):
    x = np.broadcast_to(normal(4096), (8192, 4096))
    with server.connect(transport="network", calls_in_flight=calls_in_flight) as client:
        tracemalloc.start()
        try:
            assert client.compute_scales(x).amax == np.abs(x[0]).max()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < (calls_in_flight + 2) * (4 << 20) < x.nbytes


@pytest.mark.parametrize("transport", ["network", "shared_memory"])
def test_over_4_gib(server, device, transport):
    if device == "cpu" and not os.environ.get("FP8D_LARGE_TESTS"):
        pytest.skip("slow on a CPU; set FP8D_LARGE_TESTS=1")
    with server.connect(transport=transport) as client, client.session() as session:
        x = session.empty((65537, 32768), "fp16")
        x.view(np.uint16).fill(0)
        x[[0, 32768, 65535, -1], [0, 0, -1, -1]] = 1, 2, -4, 7
        q = session.quantize(x)
    assert (q.amax, q.scale) == (7, 64)
    assert q.data[[0, 32768, 65535, -1], [0, 0, -1, -1]].tolist() == [0x68, 0x70, 0xF8, 0x7E]
    assert np.count_nonzero(q.data) == 4


BUSY_CLIENT = """
import sys, numpy, fp8d
client = fp8d.connect(sys.argv[1], transport=sys.argv[2], chunk_bytes=1 << 16)
session = client.session(lease=1)
x = numpy.ones((2048, 2048), numpy.float32)
for _ in range(10000):
    session.quantize(x)
"""


@pytest.mark.parametrize(
    ("transport", "method"), [("network", "WriteBuffer"), ("shared_memory", "Quantize")]
)
def test_a_client_that_is_killed_in_mid_call(server, transport, method):
    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def session_ids():
        return {session.id for session in server.client.sessions()}

    sessions, before = session_ids(), calls(server, method)
    command = [sys.executable, "-c", BUSY_CLIENT, server.unix_address, transport]
    with subprocess.Popen(command) as victim:
        try:
            wait_until(lambda: calls(server, method) >= before + 5)
        finally:
            victim.kill()
    x = normal((1100, 1000))
    assert_matches(server.client.quantize(x), reference.quantize(x))
    wait_until(lambda: session_ids() <= sessions)


@pytest.mark.parametrize(
    "option", [{"connections": 0}, {"chunk_bytes": 1.5}, {"transport": "rdma"}], ids=str
)
def test_bad_settings(server, option):
    with pytest.raises(fp8d.InvalidArgumentError, match=next(iter(option))):
        fp8d.connect(server.address, **option)


def test_gradient_sums_come_back_from_a_device_that_is_nearly_full(start_server):
    server = start_server(max_device_bytes="36MiB")
    with server.connect(transport="network") as client, client.session() as session:
        fc = session.linear("fc", np.ones((1024, 2048), np.float32), recipe="bf16")
        fc.backward(np.ones_like(fc.forward(np.ones((1, 2048), np.float32))), accumulate=True)
        assert (fc.fetch_gradients().weight == 1).all()
