"""The example's transformer, trained in bf16, by fp8d and by torchao from the same start."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import os
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import fp8d
import fp8d.torch
from bench.clients import serve
from bench.report import Table
from examples import train_transformer as example

# Steps, batch size and width.
_SIZES = {"cuda": (500, 32, 256), "cpu": (6, 2, 128)}
_HELD_OUT_BATCHES = {"cuda": 32, "cpu": 2}


class Contender(NamedTuple):
    library: str
    recipe: str
    seed: int = 0

    def __str__(self) -> str:
        return (
            f"bf16, seed {self.seed}" if self.recipe == "bf16" else f"{self.library} {self.recipe}"
        )


class Outcome(NamedTuple):
    losses: list[float]
    held_out: float
    seconds: float


_BF16 = [Contender("PyTorch", "bf16", seed) for seed in range(3)]
_OURS = [Contender("fp8d", recipe) for recipe in ("delayed", "tensorwise", "rowwise", "blockwise")]
_TORCHAO = [Contender("torchao", recipe) for recipe in ("tensorwise", "rowwise")]


def _train(contender: Contender, device: str, address: str) -> Outcome:
    steps, batch, width = _SIZES[device]
    torch.set_num_threads(1)
    torch.manual_seed(contender.seed)
    training, held_out = example.split(example.make_text(), device)
    model = example.Transformer(width).to(device)
    if contender.library == "torchao":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig.from_recipe_name(contender.recipe)
        # The CPU has no product with a scale for each row.
        config = dataclasses.replace(config, emulate=device == "cpu")
        convert_to_float8_training(model, module_filter_fn=example.in_blocks, config=config)
    optimizer = example.make_optimizer(model)
    with contextlib.ExitStack() as stack:
        if contender.library == "fp8d":
            session = stack.enter_context(stack.enter_context(fp8d.connect(address)).session())
            fp8d.torch.convert(model, session, contender.recipe, filter=example.in_blocks)
            fp8d.torch.tie(session, optimizer)
        start = time.perf_counter()
        data = example.batches(training, steps, batch, contender.seed)
        losses = torch.stack(list(example.train(model, optimizer, data, steps))).tolist()
        final = example.evaluate(
            model, example.batches(held_out, _HELD_OUT_BATCHES[device], batch, seed=0)
        )
        return Outcome(losses, final, time.perf_counter() - start)


def run(device: str, with_peers: bool, out: Path) -> Iterator[Table]:
    # Processes take turns on a GPU, and each of fp8d's calls would wait for the peers' turns.
    heats = [_OURS, (_TORCHAO if with_peers else []) + _BF16]
    workers = min(len(os.sched_getaffinity(0)), max(map(len, heats)))
    outcomes: dict[Contender, Outcome] = {}
    spawn = multiprocessing.get_context("spawn")
    with serve(device) as server, ProcessPoolExecutor(workers, spawn) as pool:
        for heat in heats:
            futures = {c: pool.submit(_train, c, device, server.unix) for c in heat}
            for contender, future in futures.items():
                try:
                    outcomes[contender] = outcome = future.result()
                    print(f"{contender}: {outcome.held_out:.4f} in {outcome.seconds:.0f} s")
                except Exception:
                    traceback.print_exc()
    ordered = {c: outcomes[c] for c in _BF16 + _OURS + _TORCHAO if c in outcomes}
    yield _table(ordered, device)
    _plot(ordered, out / "training.png")
    if failed := [str(c) for heat in heats for c in heat if c not in outcomes]:
        raise RuntimeError(f"these runs failed, as shown above: {failed}")


def _table(outcomes: dict[Contender, Outcome], device: str) -> Table:
    steps, batch, width = _SIZES[device]
    seeds = [outcomes[contender].held_out for contender in _BF16]
    table = Table(
        f"Held-out loss after {steps} steps of {batch * example.CONTEXT} characters, width {width}"
    )
    for contender, outcome in outcomes.items():
        change = outcome.held_out / seeds[0] - 1
        table.add(
            {
                "Run": str(contender),
                "Loss": f"{outcome.held_out:.4f}",
                "Over bf16, seed 0, %": 100 * change,
                "Within 1%": "yes" if abs(change) <= 0.01 else "no",
                "Within bf16's seeds": "yes"
                if min(seeds) <= outcome.held_out <= max(seeds)
                else "no",
            }
        )
    return table


def _plot(outcomes: dict[Contender, Outcome], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    whole, end = figure.subplots(1, 2)
    styles: dict[str, dict[str, object]] = {
        "PyTorch": {"color": "#b8bec6", "lw": 3},
        "fp8d": {},
        "torchao": {"ls": "--"},
    }
    for contender, outcome in outcomes.items():
        count = len(outcome.losses)
        window = max(1, count // 25)
        smooth = np.convolve(outcome.losses, np.full(window, 1 / window), "valid")
        style = {"lw": 1, "label": str(contender), **styles[contender.library]}
        whole.plot(outcome.losses, **style)
        end.plot(np.arange(window, count + 1)[-count // 2 :], smooth[-count // 2 :], **style)
    whole.set_title("Training loss, in nats a character", loc="left")
    end.set_title(f"The second half, averaged over {window} steps", loc="left")
    for axes in (whole, end):
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
    whole.legend(frameon=False)
    figure.savefig(path, dpi=110)
