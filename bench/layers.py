"""Times a training step of fp8d's layers beside bf16 and torchao under torch.compile."""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from bench.models import Model, Resident, torch_step
from bench.report import Table
from bench.server import Session, open_session
from bench.timing import precompile, replayer, single_seconds

RECIPES = ["delayed", "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "bf16"]
ROUNDS = {"cuda": 21, "cpu": 3}
# FP8 gives about 25 dB on one layer's gradients, and a few less through a block.
MIN_SQNR_DB = 18


def _check(name: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    expected = expected.flatten()[: found.numel()].cpu().double()
    sqnr = 20 * torch.log10(expected.norm() / (found.double() - expected).norm())
    if not sqnr >= MIN_SQNR_DB:
        raise AssertionError(f"{name} is {sqnr:.1f} dB from bf16's")


def _compare(
    session: Session, model: Model, recipes: Sequence[str], peers: Sequence[str], compiled: bool
) -> dict[tuple[str, str], float]:
    """Median seconds by contender and measure.

    The contenders take turns, one step each, so that all meet the same clocks and heat.
    """
    module, x, dy = model.build()
    y, dx, *_ = torch_step(module, x, dy, "bf16", compiled=False)()
    resident = Resident(session, module, x, dy)
    ours = {recipe: resident.add_layers(recipe) for recipe in recipes}
    for recipe, (_, step) in ours.items():
        session.run(step)
        _check(f"{recipe}: y", session.head(resident.y), y)
        _check(f"{recipe}: dx", session.head(resident.dx), dx)
    theirs: dict[str, Callable[[], object]] = {
        peer: replayer(torch_step(module, x, dy, peer, compiled), model.device) for peer in peers
    }
    samples = defaultdict(list)
    for _ in range(ROUNDS[model.device]):
        for recipe, (update, step) in ours.items():
            session.run(update)
            timing, waited = session.run(step)
            products = sum(k.seconds for k in timing.kernels if k.kernel == "matmul")
            samples[recipe, "device"].append(timing.compute_seconds)
            samples[recipe, "products"].append(products)
            samples[recipe, "client"].append(waited)
        for peer, replay in theirs.items():
            samples[peer, "peer"].append(single_seconds(replay, model.device))
    return {key: statistics.median(values) for key, values in samples.items()}


def _compile(model: Model, peer: str) -> None:
    torch_step(*model.build(), peer, compiled=True)()


def run(device: str, with_peers: bool) -> Table:
    sizes = (8192, 4096, 14336) if device == "cuda" else (256, 512, 1024)
    models = [Model(name, *sizes, device) for name in ("linear", "norm_ffn_norm")]
    peers = ["bf16", "tensorwise", "rowwise"] if with_peers and device == "cuda" else ["bf16"]
    if with_peers:
        precompile([functools.partial(_compile, m, peer) for m in models for peer in peers])
    table = Table("Forward and backward, {} tokens, width {}, hidden {}".format(*sizes))
    for model in models:
        torch.compiler.reset()
        with open_session(device) as session:
            times = _compare(session, model, RECIPES, peers, with_peers)
        for recipe in RECIPES:
            ours, bf16 = times[recipe, "device"], times["bf16", "peer"]
            torchao = times.get((recipe, "peer")) if recipe != "bf16" else None
            table.add(
                {
                    "Model": model.name,
                    "Recipe": recipe,
                    "fp8d ms": ours * 1e3,
                    "Products ms": times[recipe, "products"] * 1e3,
                    "Client ms": times[recipe, "client"] * 1e3,
                    "PyTorch bf16 ms": bf16 * 1e3,
                    "Speed-up": bf16 / ours,
                    "torchao ms": torchao and torchao * 1e3,
                    "Over torchao": torchao and torchao / ours,
                }
            )
    return table


def sweep(device: str) -> Table:
    """Where FP8 starts to pay: a linear layer's speed-up over PyTorch's bf16 products."""
    sides = (1024, 2048, 4096, 8192) if device == "cuda" else (128, 256)
    shapes = [(side, side) for side in sides] + [(sides[0], sides[-1]), (sides[-1], sides[0])]
    table = Table("Speed-up of a delayed linear layer over bf16, forward and backward")
    with open_session(device) as session:
        for k, n in shapes:
            row: dict[str, str | float | None] = {"K x N": f"{k} x {n}"}
            for m in (sides[0] // 2, sides[1], sides[-1]):
                times = _compare(
                    session, Model("linear", m, k, n, device), ["delayed"], ["bf16"], False
                )
                row[f"M = {m}"] = times["bf16", "peer"] / times["delayed", "device"]
            table.add(row)
    return table
