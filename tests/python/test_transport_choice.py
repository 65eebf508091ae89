"""Which transport a client takes, the reasons that it gives, and what insisting raises."""

import gc
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import fp8d
import reference
from fp8d._transport import arena, lease
from raw import eventually
from reference import assert_matches, normal

X = normal((512, 512))


def test_the_choice_and_its_reason(server):
    name, reason = server.client.transport()
    assert name == "network"
    assert "not a unix: address" in reason
    with server.connect() as client, client.session() as session:
        assert client.transport().name == session.transport("cpu").name == "shared_memory"
    with server.connect(transport="network") as client:
        assert client.transport() == ("network", "it was asked for")
        assert client.empty((2, 3), "fp16").flags.owndata


@pytest.mark.parametrize("transport", ["shared_memory", "cuda_ipc"])
def test_insisting_over_tcp(server, transport):
    with pytest.raises(fp8d.TransportError, match=f"{transport} .* not a unix: address"):
        fp8d.connect(server.address, transport=transport)


def test_insisting_on_cuda_ipc(server, device):
    cause = "runs on the cpu" if device == "cpu" else "lies in host memory"
    with pytest.raises(fp8d.TransportError, match=cause), server.connect(transport="cuda_ipc") as c:
        c.quantize(X)


def test_a_handover_socket_that_is_out_of_reach(server, tmp_path_factory):
    """As in a container that was given the one socket and not its directory."""
    link = tmp_path_factory.mktemp("s") / "fp8d"
    link.symlink_to(server.socket_path)
    with fp8d.connect(f"unix:{link}") as client, client.session() as session:
        with pytest.warns(fp8d.TransportWarning, match=r"fp8d\.fd is out of reach") as warnings:
            results = [session.quantize(X) for _ in range(2)]
        assert len(warnings) == 1
        assert_matches(results[1], reference.quantize(X))
        assert session.transport().name == "network"
        assert "fp8d.fd" in session.transport().reason
        assert session.info().memory_bytes == 0
    with fp8d.connect(f"unix://{link}", transport="shared_memory") as client:
        for call in (client.transport, lambda: client.quantize(X)):
            with pytest.raises(fp8d.TransportError, match=r"fp8d\.fd"):
                call()


def test_a_quota_that_runs_out_in_mid_run(start_server):
    server, expected = start_server(max_session_bytes="6MiB"), reference.quantize(X)
    with server.connect() as client, client.session() as session:
        with pytest.warns(fp8d.TransportWarning, match="max_session_bytes") as warnings:
            results = [session.quantize(X) for _ in range(30)]
        assert len(warnings) == 1
        assert session.transport().name == "network"
        for q in results:
            assert_matches(q, expected)
        del results
        assert_matches(session.quantize(X), expected)
        assert session.transport().name == "shared_memory"
    with server.connect(transport="shared_memory") as client:
        with pytest.raises(fp8d.TransportError, match="max_session_bytes"):
            client.empty(2 << 20)
        assert_matches(client.quantize(X), expected)


def test_spare_buffers_make_room_for_a_layer(start_server):
    with start_server(max_session_bytes="11MiB").connect() as client, client.session() as session:
        weight = session.empty((1024, 1024))
        weight[:] = 1
        session.empty((1024, 1024))
        assert session.info().memory_bytes == 8 << 20
        assert (session.linear("fc", weight).forward(np.ones((1, 1024), "f")) > 1000).all()


def test_idle_buffers_are_given_back(server, monkeypatch):
    monkeypatch.setattr(arena, "IDLE_SECONDS", 0.05)
    with server.connect() as client, client.session() as session:
        q = session.quantize(X)
        time.sleep(0.3)
        assert session.info().memory_bytes > 0
        assert_matches(q, reference.quantize(X))
        del q
        deadline = time.monotonic() + 30
        while session.info().memory_bytes:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.mark.parametrize("ending", ["", "del client"], ids=["kept", "dropped"])
def test_a_program_that_never_closes_its_client_leaves_no_session(start_server, ending):
    server = start_server()
    script = (
        "import sys, numpy, fp8d; client = fp8d.connect(sys.argv[1]);"
        f"q = client.quantize(numpy.ones(1 << 18, 'f')); assert client.sessions(); {ending}"
    )
    command = [sys.executable, "-c", script, server.unix_address]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert not ended.stderr
    assert not server.client.sessions()


def test_a_dropped_client_deletes_its_hidden_session(start_server):
    server = start_server()
    q = server.connect().quantize(X)
    gc.collect()
    assert eventually(lambda: not server.client.sessions())
    assert_matches(q, reference.quantize(X))


def test_a_lost_hidden_session_is_forgotten(start_server, monkeypatch):
    monkeypatch.setattr(lease, "_TRANSFER_LEASE_SECONDS", 1.0)
    server = start_server()
    with server.connect() as client:
        client.quantize(X)
        [hidden] = server.client.sessions()
        assert hidden.id in lease._TRANSFER_SESSIONS
        server.client.attach(hidden.id).delete()
        assert eventually(lambda: hidden.id not in lease._TRANSFER_SESSIONS)
        assert_matches(client.quantize(X), reference.quantize(X))


def test_the_hidden_session(start_server):
    server = start_server()
    with server.connect() as client:
        client.quantize(normal(100))
        assert client.sessions() == []
        client.quantize(X)
        [hidden] = client.sessions()
        client.attach(hidden.id).delete()
        assert_matches(client.quantize(X), reference.quantize(X))
    assert server.client.sessions() == []


def test_empty(server):
    torch = pytest.importorskip("torch")
    with server.connect() as client:
        for tensor, dtype, shape in [
            (client.empty(5), np.float32, (5,)),
            (client.empty((), np.float16), np.float16, ()),
            (client.empty((0, 4), "bf16"), reference.DTYPES["bf16"], (0, 4)),
            (client.empty([2, 3], torch.bfloat16), torch.bfloat16, (2, 3)),
            (client.empty((2, 3), "fp16", device="cpu"), torch.float16, (2, 3)),
        ]:
            assert (tensor.dtype, tensor.shape) == (dtype, shape)
        for shape, options in [(-1, {}), (1, {"dtype": "int8"}), (1, {"device": "abacus"})]:
            with pytest.raises(fp8d.InvalidArgumentError):
                client.empty(shape, **options)


@pytest.fixture
def torch_on_cuda():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch


def test_the_choice_for_cuda_tensors(torch_on_cuda, server, device):
    with server.connect() as client:
        name, reason = client.transport("cuda")
    assert name == ("shared_memory" if device == "cpu" else "cuda_ipc"), reason
    assert ("not on a GPU" if device == "cpu" else "same GPU") in reason


def test_cuda_tensors_on_another_gpu(torch_on_cuda, shared_server, monkeypatch):
    monkeypatch.setattr("fp8d._transport.cuda_driver.device_uuid", lambda gpu: bytes(16))
    with shared_server("cuda:0").connect() as client:
        with pytest.warns(fp8d.TransportWarning, match="another GPU"):
            q = client.quantize(torch_on_cuda.from_numpy(X).cuda())
        assert client.transport("cuda").name == "shared_memory"
    assert q.data.is_cuda
    assert q.amax.item() == np.abs(X).max()


EXPANDABLE = """
import sys, torch, fp8d
x = torch.randn(2048, 2048, device="cuda")
with fp8d.connect(sys.argv[1], transport="cuda_ipc") as client:
    q = client.quantize(x)
assert torch.equal(q.data.float(), (x * q.scale).to(torch.float8_e4m3fn).float())
"""


def test_cuda_ipc_with_expandable_segments(torch_on_cuda, shared_server):
    env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    command = [sys.executable, "-c", EXPANDABLE, shared_server("cuda:0").unix_address]
    subprocess.run(command, env=env, check=True, timeout=120)
