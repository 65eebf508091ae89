"""What a PyTorch trainer beside the server sees: over CUDA IPC, or on a CPU in shared memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch

import fp8d
from bench.clients import Server, check_cast, local_cast, medians, shared_copy
from bench.layers import MIN_SQNR_DB
from bench.models import Model, NormFfnNorm, torch_step
from bench.report import Table
from bench.shards import SHAPES

_TRANSPORTS = {"cuda": "cuda_ipc", "cpu": "shared_memory"}
_ROUNDS = {"cuda": 21, "cpu": 3}


@contextlib.contextmanager
def _session(server: Server) -> Iterator[fp8d.Session]:
    transport = _TRANSPORTS[server.device]
    with fp8d.connect(server.unix, transport=transport) as client, client.session() as session:
        yield session


def shards(server: Server) -> list[Table]:
    device, rounds = server.device, _ROUNDS[server.device]
    shapes = SHAPES if device == "cuda" else [(rows // 16, cols // 16) for rows, cols in SHAPES]
    table = Table(f"Python client: 224 Llama-3-8B fp32 shards in one call, {_TRANSPORTS[device]}")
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
        calls: dict[str, Callable[[], object]] = {
            "compute_scales": partial(session.compute_scales, weights),
            "delayed cast": partial(session.quantize, weights, delayed=True),
            "dynamic cast": partial(session.quantize, weights),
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


def _block_step(
    session: fp8d.Session, module: NormFfnNorm, x: torch.Tensor, dy: torch.Tensor, shared: bool
) -> Callable[[], tuple[torch.Tensor, ...]]:
    """Sets the weights anew, runs both passes and commits. It returns y and dx."""
    weights = [torch.cat([module.w1.weight.data, module.w3.weight.data]), module.w2.weight.data]
    if shared:
        weights = [shared_copy(session, weight) for weight in weights]
    w13, w2 = (
        session.linear(f"w{i} {shared}", weight, keep_weights=False)
        for i, weight in enumerate(weights)
    )
    last = fp8d.RMSNorm(module.last.weight, residual=fp8d.BLOCK_INPUT)
    block = session.block(fp8d.RMSNorm(module.first.weight), w13, fp8d.SwiGLU(), w2, last)

    def run() -> tuple[torch.Tensor, ...]:
        session.set_weights({w13: (weights[0], None), w2: (weights[1], None)})
        y, dx = block.forward(x), block.backward(dy).input
        session.step()
        return y, dx

    return run


def step(server: Server, compiled: bool) -> list[Table]:
    device = server.device
    sizes = (8192, 4096, 14336) if device == "cuda" else (256, 512, 1024)
    module, x, dy = Model("norm_ffn_norm", *sizes, device).build()
    assert isinstance(module, NormFfnNorm)
    compiled = compiled and device == "cuda"
    local = torch_step(module, x, dy, "bf16", compiled)

    def finished(work: Callable[[], object]) -> None:
        work()
        if device == "cuda":
            torch.cuda.synchronize()

    with _session(server) as session:
        steps = [_block_step(session, module, x, dy, shared) for shared in (True, False)]
        for run in steps:
            for name, found, expected in zip(("y", "dx"), run(), local(), strict=False):
                noise = (found.float() - expected.float()).norm()
                if not 20 * torch.log10(expected.float().norm() / noise) >= MIN_SQNR_DB:
                    raise AssertionError(f"{name} is not within {MIN_SQNR_DB} dB of bf16's")
        works = [partial(finished, work) for work in (*steps, local)]
        *ours, theirs = medians(*works, rounds=_ROUNDS[device])
    title = "Python client: a norm_ffn_norm step in wall time, {} tokens, width {}, hidden {}"
    table = Table(title.format(*sizes))
    for weights, seconds in zip(("in shared memory", "copied in"), ours, strict=True):
        table.add(
            {
                "Weights": weights,
                f"{_TRANSPORTS[device]} ms": seconds * 1e3,
                f"{'Compiled' if compiled else 'Eager'} bf16 ms": theirs * 1e3,
                "Speed-up": theirs / seconds,
            }
        )
    return [table]
