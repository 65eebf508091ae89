"""Sweeps the Python client's network settings: `python -m bench.stripes`."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import grpc
import torch

import fp8d
from bench.clients import Server, check_cast, local_cast, medians, serve
from bench.report import Cell, Table
from fp8d.v1 import buffer_pb2, service_pb2_grpc, tensor_pb2

# The defaults of fp8d.connect.
_CONNECTIONS, _CALLS_IN_FLIGHT, _CHUNK_BYTES = 8, 16, 4 << 20


def large_input(device: str) -> torch.Tensor:
    return torch.randn(16384 if device == "cuda" else 4096, 4096).bfloat16()


def bare_seconds(server: Server, size: int, rounds: int) -> float:
    """Of sending `size` bytes and fetching half as many, with no work and no copy of our own."""
    options = [
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.max_receive_message_length", -1),
    ]
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(stack.enter_context(fp8d.connect(server.tcp)).session())
        pool = stack.enter_context(ThreadPoolExecutor(_CALLS_IN_FLIGHT))
        channels = [
            stack.enter_context(grpc.insecure_channel(server.tcp, options))
            for _ in range(_CONNECTIONS)
        ]
        create = buffer_pb2.CreateBufferRequest(session_id=session.id, size=size)
        buffer_id = service_pb2_grpc.Fp8ServiceStub(channels[0]).CreateBuffer(create).buffer_id
        places = [
            tensor_pb2.BufferRange(buffer_id=buffer_id, offset=offset)
            for offset in range(0, size, _CHUNK_BYTES)
        ]
        write = partial(buffer_pb2.WriteBufferRequest, data=bytes(_CHUNK_BYTES))
        read = partial(buffer_pb2.ReadBufferRequest, size=_CHUNK_BYTES)
        writes = [write(session_id=session.id, to=p).SerializeToString() for p in places]
        reads = [read(session_id=session.id, source=p).SerializeToString() for p in places[::2]]

        def send(method: str, messages: Sequence[bytes]) -> None:
            def call(channel: grpc.Channel, message: bytes) -> None:
                rpc: grpc.UnaryUnaryMultiCallable[bytes, bytes]
                rpc = channel.unary_unary(f"/fp8d.v1.Fp8Service/{method}")
                rpc(message)

            list(pool.map(call, itertools.cycle(channels), messages))

        phases = partial(send, "WriteBuffer", writes), partial(send, "ReadBuffer", reads)
        return sum(medians(*phases, rounds=rounds))


def sweep_settings(server: Server) -> None:
    x = large_input(server.device)
    expected = local_cast(x)
    table = Table(f"Input GB/s of a cast of {x.nbytes >> 20} MiB, by the size of a chunk")
    for connections, calls in itertools.product((2, 4, 8), (4, 8, 16)):
        row: dict[str, Cell] = {"Connections": str(connections), "Calls in flight": str(calls)}
        for mib in (1, 2, 4):
            with fp8d.connect(
                server.tcp, connections=connections, calls_in_flight=calls, chunk_bytes=mib << 20
            ) as client:
                check_cast("network", client.quantize(x), expected)
                [seconds] = medians(partial(client.quantize, x), rounds=3)
            row[f"{mib} MiB"] = x.nbytes / seconds / 1e9
        table.add(row)


def sweep_threshold(server: Server) -> None:
    table = Table("Where a buffer starts to pay, by the input and the result together")
    with fp8d.connect(server.tcp) as client, client.session() as session:
        for rows in (128, 256, 512, 1024, 2048):
            x = torch.randn(rows, 2048).bfloat16()
            row: dict[str, Cell] = {"MiB": 1.5 * x.nbytes / 2**20}
            for heading, threshold in (("Inline ms", 1 << 30), ("Striped ms", 0)):
                with mock.patch("fp8d._transport.network._INLINE_BYTES", threshold):
                    row[heading] = medians(partial(session.quantize, x), rounds=15)[0] * 1e3
            table.add(row)


if __name__ == "__main__":
    with serve("cuda" if torch.cuda.is_available() else "cpu") as running:
        sweep_settings(running)
        sweep_threshold(running)
