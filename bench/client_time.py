"""The Python client's own time: the wall time of a call, less what it spends inside gRPC."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fp8d
import fp8d.torch
from bench.clients import serve, shared_copy
from bench.contenders import SERVER_TRANSPORTS
from bench.models import SHARD_SHAPES
from bench.report import Table

_RPC = "fp8d._transport.connection.Connection._attempt"
_STREAM_WAIT = "fp8d._transport.shared_call.synchronize"
_TOKENS, _WIDTH = 128, 128
# Autograd's start and end are shared among this many layers, as they are in a model.
_DEPTH = 8
_ROUNDS = {"cuda": 40, "cpu": 5}


class _Clock:
    """Stands still during RPCs, and while the client waits for its CUDA stream."""

    def __init__(self) -> None:
        self._away = 0.0
        self._samples: dict[str, list[float]] = {}

    def excluding(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: object) -> Any:
            start = time.perf_counter()
            result = function(*args)
            self._away += time.perf_counter() - start
            return result

        return timed

    def time(self, name: str, work: Callable[[], Any], calls: int = 1) -> Any:
        start = time.perf_counter() - self._away
        result = work()
        self._samples.setdefault(name, []).append(
            (time.perf_counter() - self._away - start) / calls
        )
        return result

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(samples) for name, samples in self._samples.items()}


@contextlib.contextmanager
def _clocked_session(device: str) -> Iterator[tuple[fp8d.Session, _Clock]]:
    clock = _Clock()
    with (
        serve(device) as server,
        fp8d.connect(server.unix, transport=SERVER_TRANSPORTS[device]) as client,
        client.session() as session,
        mock.patch(_RPC, clock.excluding(pkgutil.resolve_name(_RPC))),
        mock.patch(_STREAM_WAIT, clock.excluding(pkgutil.resolve_name(_STREAM_WAIT))),
    ):
        yield session, clock


def calls(device: str) -> Iterator[Table]:
    def module_passes(name: str, model: nn.Module, x: Tensor) -> None:
        y = clock.time(f"{name}, forward", partial(model, x.detach().requires_grad_()), _DEPTH)
        clock.time(f"{name}, backward", partial(y.backward, x), _DEPTH)
        model.zero_grad()

    with _clocked_session(device) as (session, clock):
        x = shared_copy(session, torch.randn(_TOKENS, _WIDTH, device=device).bfloat16())
        layer = session.linear("layer", x)
        makers: dict[str, Callable[[], nn.Module]] = {
            "fp8d.torch.Linear": partial(nn.Linear, _WIDTH, _WIDTH, False),
            "fp8d.torch.NormMLP": partial(fp8d.torch.NormMLP, _WIDTH, _WIDTH),
        }
        models = {
            name: nn.Sequential(*(make() for _ in range(_DEPTH))).to(device, torch.bfloat16)
            for name, make in makers.items()
        }
        for name, model in models.items():
            fp8d.torch.convert(model, session, prefix=name, where="server")
        for _ in range(_ROUNDS[device]):
            clock.time("empty", session.refresh)
            clock.time("fp8d.Linear.forward", partial(layer.forward, x))
            clock.time("fp8d.Linear.backward", partial(layer.backward, x))
            for name, model in models.items():
                module_passes(name, model, x)
    medians = clock.medians()
    empty = medians.pop("empty")
    table = Table(f"Python client: its own time for a call, {SERVER_TRANSPORTS[device]}")
    for name, seconds in medians.items():
        table.add({"Call": name, "Above an empty call µs": (seconds - empty) * 1e6})
    yield table


@contextlib.contextmanager
def _one_rank() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"),
    ):
        distributed.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
        try:
            yield
        finally:
            distributed.destroy_process_group()


def precompute(device: str) -> Iterator[Table]:
    shrink = 1 if device == "cuda" else 16
    with _one_rank(), _clocked_session(device) as (session, clock):
        model = nn.Sequential(
            *(
                nn.Linear(cols // shrink, rows // shrink, False, device)
                for rows, cols in SHARD_SHAPES
            )
        )
        fp8d.torch.convert(model, session, "tensorwise", fp8_all_gather=True, where="server")
        fully_shard(model, mesh=init_device_mesh(device, (1,)))
        shards = {name: shard.to_local() for name, shard in model.state_dict().items()}
        for _ in range(15):
            fp8d.torch.mark_changed(model)
            clock.time("precompute_scales", partial(fp8d.torch.precompute_scales, session))
            clock.time("compute_scales", partial(session.compute_scales, shards))
            clock.time("quantize", partial(session.quantize, shards))
        shared = {name: shared_copy(session, shard) for name, shard in shards.items()}
        cast: Callable[[], Any] = partial(session.quantize, shared, delayed=True)
        for _ in range(15):
            clock.time("quantize, in shared memory", lambda: len(cast()))
            clock.time(
                "the same, and reading each data and scale_inv",
                lambda: len([(q.data, q.scale_inv) for q in cast().values()]),
            )
    table = Table(f"Python client: its own time for {len(SHARD_SHAPES)} FSDP2 shards, on one rank")
    for name, seconds in clock.medians().items():
        table.add({"Call": name, "Client ms": seconds * 1e3})
    yield table
