"""Small transformers, trained on real text in bf16, by fp8d and by torchao."""

from __future__ import annotations

import functools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import fp8d.torch
from bench import contenders
from bench.contenders import EAGER_BF16, Contender
from bench.failures import Failures
from bench.report import Table
from examples import train_transformer as example


class Size(NamedTuple):
    steps: int
    batch: int
    context: int
    width: int
    depth: int
    held_out_batches: int


_SIZES = {"cuda": Size(600, 32, 256, 256, 4, 64), "cpu": Size(6, 2, 32, 128, 1, 2)}
_SEEDS = 3
_BALANCE_WEIGHT = 0.01
_EXAMPLE, _LLAMA = "the example's model", "a Llama, which fp8d fuses"
_MOE = "a Qwen3-MoE with 4 of 16 experts"


class Run(NamedTuple):
    """The seed picks the first weights and the order of the text."""

    contender: Contender
    seed: int = 0

    def __str__(self) -> str:
        contender = self.contender
        if contender == EAGER_BF16:
            return f"bf16, seed {self.seed}"
        return f"{contender.library} {contender.recipe}{'' if contender.guard else ', no guard'}"


class Outcome(NamedTuple):
    losses: list[float]
    held_out: float
    recast_share: float | None


_BF16 = [Run(EAGER_BF16, seed) for seed in range(_SEEDS)]
_OURS = [Run(Contender("fp8d", recipe)) for recipe in contenders.RECIPES]
_OURS.insert(1, Run(Contender("fp8d", "delayed", guard=False)))
_TORCHAO = [Run(Contender("torchao", recipe)) for recipe in contenders.TORCHAO_RECIPES]


class _CausalLM(nn.Module):
    """With fp32 weights under bf16 autocast, and a byte for each token."""

    def __init__(self, size: Size, has_experts: bool) -> None:
        import transformers

        super().__init__()
        heads = size.width // example.HEAD_WIDTH
        of_experts = {
            "num_experts": 16,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": size.width,
            "norm_topk_prob": True,
            "output_router_logits": True,
        }
        config = transformers.AutoConfig.for_model(
            "qwen3_moe" if has_experts else "llama",
            vocab_size=256,
            hidden_size=size.width,
            intermediate_size=3 * size.width,
            num_hidden_layers=size.depth,
            num_attention_heads=heads,
            num_key_value_heads=heads,
            use_cache=False,
            **(of_experts if has_experts else {}),
        )
        models: Any = transformers.AutoModelForCausalLM
        self.model = models.from_config(config)

    def forward(self, windows: Tensor) -> Tensor:
        with torch.autocast(windows.device.type, torch.bfloat16):
            output = self.model(windows[:, :-1])
        logits = output.logits.flatten(0, 1).float()
        loss = functional.cross_entropy(logits, windows[:, 1:].flatten())
        # It keeps the experts' loads even.
        balance: Tensor | None = getattr(output, "aux_loss", None)
        if balance is None or not torch.is_grad_enabled():
            return loss
        return loss + _BALANCE_WEIGHT * balance


def _in_layers(module: nn.Module, name: str) -> bool:
    return ".layers." in name or example.in_blocks(module, name)


def _train(name: str, run: Run, text: bytes, device: str) -> Outcome:
    size = _SIZES[device]
    torch.set_num_threads(1)
    torch.manual_seed(run.seed)
    training, held_out = example.split(text, size.context, device)
    model: nn.Module = (
        _CausalLM(size, has_experts=name == _MOE)
        if name != _EXAMPLE
        else example.Transformer(size.width, size.depth, size.context)
    )
    contenders.convert(run.contender, model.to(device), device, chosen=_in_layers)
    data = example.batches(training, size.steps, size.batch, size.context, run.seed)
    losses = list(example.train(model, example.make_optimizer(model, size.width), data, size.steps))
    share = None
    # The Llama's layers share casts, so the report does not give their number.
    if run.contender == contenders.DELAYED and name == _EXAMPLE:
        report = [row for row in fp8d.torch.report(model) if row.recipe]
        recasts = sum(row.recasts for row in report)
        share = recasts / (contenders.CASTS_A_LAYER * len(report) * size.steps)
    data = example.batches(held_out, size.held_out_batches, size.batch, size.context, seed=0)
    return Outcome(torch.stack(losses).tolist(), example.evaluate(model, data), share)


def _train_in_new_process(name: str, run: Run, text: bytes, device: str) -> Outcome:
    """In a shared pool, one crash would end every run."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_train, name, run, text, device).result()


def _train_all(
    name: str, runs: list[Run], text: bytes, device: str, failures: Failures
) -> dict[Run, Outcome]:
    outcomes = {}
    train = functools.partial(_train_in_new_process, name, text=text, device=device)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        for each, future in {each: threads.submit(train, each) for each in runs}.items():
            with failures.attempt(f"loss of {each} on {name}"):
                outcomes[each] = future.result()
    return outcomes


def run(device: str, with_peers: bool, out: Path, failures: Failures) -> Iterator[Table]:
    runs = _BF16 + _OURS + (_TORCHAO if with_peers else [])
    text = example.standard_library()
    for name in (_EXAMPLE, _LLAMA):
        outcomes = _train_all(name, runs, text, device, failures)
        yield _table(name, outcomes, _SIZES[device], len(text))
        if name == _EXAMPLE:
            _plot(outcomes, out / "training.png")


def moe(device: str, failures: Failures) -> Iterator[Table]:
    runs = _BF16 + [Run(Contender("fp8d", recipe)) for recipe in contenders.EXPERTS_RECIPES]
    text = example.standard_library()
    yield _table(_MOE, _train_all(_MOE, runs, text, device, failures), _SIZES[device], len(text))


def _table(name: str, outcomes: dict[Run, Outcome], size: Size, text_bytes: int) -> Table:
    seeds = [outcomes[each].held_out for each in _BF16]
    table = Table(
        f"Held-out loss of {name}, after {size.steps} steps of {size.batch} x {size.context} "
        f"bytes, of {text_bytes / 1e6:.1f} MB of Python's standard library; width {size.width}, "
        f"depth {size.depth}. bf16's seeds span {100 * (max(seeds) - min(seeds)) / seeds[0]:.2f}%"
    )
    for each, outcome in outcomes.items():
        change = outcome.held_out / seeds[0] - 1
        within_seeds = min(seeds) <= outcome.held_out <= max(seeds)
        table.add(
            {
                "Run": str(each),
                "Loss": f"{outcome.held_out:.4f}",
                "Over bf16, seed 0, %": 100 * change,
                "Within 1%": "yes" if abs(change) <= 0.01 else "no",
                "Within bf16's seeds": "yes" if within_seeds else "no",
                "Casts made again %": outcome.recast_share and 100 * outcome.recast_share,
            }
        )
    return table


def _plot(outcomes: dict[Run, Outcome], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    whole, apart = figure.subplots(1, 2)
    styles: dict[str, dict[str, object]] = {
        "PyTorch": {"color": "#b8bec6", "lw": 3},
        "fp8d": {},
        "torchao": {"ls": "--"},
    }
    steps = len(outcomes[_BF16[0]].losses)
    window = max(1, steps // 20)

    def smooth(run: Run) -> np.typing.NDArray[np.float64]:
        return np.convolve(outcomes[run].losses, np.full(window, 1 / window), "valid")

    for each in outcomes:
        style = {"lw": 1, **styles[each.contender.library]}
        label = f"bf16, {_SEEDS} seeds" if each == _BF16[0] else None if each.seed else str(each)
        whole.plot(range(window, steps + 1), smooth(each), label=label, **style)
        # Other seeds see other text, so their distance at a step says nothing.
        if each.seed == 0:
            percents = 100 * (smooth(each) / smooth(_BF16[0]) - 1)
            apart.plot(range(window, steps + 1), percents, **style)
    whole.set_title(f"Training loss in nats a byte, averaged over {window} steps", loc="left")
    apart.set_title("Its distance from bf16's with the same seed, in %", loc="left")
    for axes in (whole, apart):
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
    whole.legend(frameon=False)
    figure.savefig(path, dpi=110)
