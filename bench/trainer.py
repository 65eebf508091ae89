"""What a PyTorch trainer beside the server sees: over CUDA IPC, or on a CPU in shared memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch

import fp8d
from bench.clients import Server, check_cast, local_cast, medians
from bench.contenders import SERVER_TRANSPORTS
from bench.models import SHARD_SHAPES
from bench.report import Table

_ROUNDS = {"cuda": 21, "cpu": 3}


@contextlib.contextmanager
def _session(server: Server) -> Iterator[fp8d.Session]:
    transport = SERVER_TRANSPORTS[server.device]
    with fp8d.connect(server.unix, transport=transport) as client, client.session() as session:
        yield session


def shards(server: Server) -> list[Table]:
    device, rounds = server.device, _ROUNDS[server.device]
    shrink = 1 if device == "cuda" else 16
    shapes = [(rows // shrink, cols // shrink) for rows, cols in SHARD_SHAPES]
    table = Table(
        f"Python client: 224 Llama-3-8B fp32 shards in one call, {SERVER_TRANSPORTS[device]}"
    )
    with _session(server) as session:
        weights = {
            f"w{index}": session.empty(shape, torch.float32, device=device).normal_()
            for index, shape in enumerate(shapes)
        }
        for name, scale in session.compute_scales(weights).items():
            if scale.amax != weights[name].abs().max().item():
                raise AssertionError(f"{name}: fp8d's amax differs from PyTorch's")
        session.quantize(weights, delayed=True)
        session.step()
        for name, cast in session.quantize(weights, delayed=True).items():
            check_cast(name, cast, local_cast(weights[name]))

        def cast_and_read() -> object:
            casts = session.quantize(weights, delayed=True).values()
            return [(cast.data, cast.scale_inv) for cast in casts]

        calls: dict[str, Callable[[], object]] = {
            "compute_scales": partial(session.compute_scales, weights),
            "delayed cast": partial(session.quantize, weights, delayed=True),
            "dynamic cast": partial(session.quantize, weights),
            "delayed cast, reading each data and scale_inv": cast_and_read,
        }
        for name, call in calls.items():
            ours, empty = medians(call, session.refresh, rounds=rounds)
            before = server.kernel_seconds()
            for _ in range(3):
                call()
            kernels = (server.kernel_seconds() - before) / 3
            table.add(
                {
                    "Call": name,
                    "Client ms": ours * 1e3,
                    "Empty call ms": empty * 1e3,
                    "Kernels ms": kernels * 1e3,
                    "Rest ms": (ours - empty - kernels) * 1e3,
                }
            )
    return [table]
