"""Models of transformers, eager through fp8d, beside bf16 and torchao.

Each contender has a process of its own. They all compile at once, on models of one layer, and are
then measured one after another.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import multiprocessing
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import model_step
from bench.contenders import (
    COMPILED_BF16,
    COMPILED_TORCHAO,
    DELAYED,
    EAGER_BF16,
    EXPERTS_RECIPES,
    Contender,
)
from bench.failures import Failures
from bench.model_step import ModelStep, Shape
from bench.report import Cell, Table
from bench.workers import COMPILE_THREADS, Outcome, device_lock, speed_columns

_ON_ALL = [EAGER_BF16, COMPILED_BF16, COMPILED_TORCHAO[0], DELAYED]
_ON_FIRST = [
    COMPILED_TORCHAO[1],
    *(Contender("fp8d", recipe) for recipe in ("tensorwise", "rowwise", "blockwise")),
    Contender("fp8d", "delayed", fuse=False),
]
_FROZEN = Contender("fp8d", "delayed", frozen="fp8")
# Samples, and steps in a sample.
_SAMPLING = {"cuda": (3, 4), "cpu": (1, 1)}
# Random weights amplify FP8's errors, to about 0.5 for torchao. A wrong gradient is 1 or more off.
_MAX_GRADIENT_ERROR = 0.6
_Result = TypeVar("_Result")


class _Measured(NamedTuple):
    outcome: Outcome
    first_seconds: float
    gradient: NDArray[np.float32]
    weights_share: float | None


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _compile(contender: Contender, shapes: Sequence[Shape], device: str, lock: str) -> None:
    # What takes seconds comes before the lock.
    importlib.import_module("transformers.models.llama.modeling_llama")
    torch._dynamo.config.automatic_dynamic_shapes = False
    importlib.import_module("torch._inductor.compile_fx")
    torch._inductor.config.compile_threads = COMPILE_THREADS[device]
    torch.zeros(1, device=device).item()
    with device_lock(lock, device):
        for shape in shapes:
            model_step.compile_head(shape, device)
            if contender.compiled:
                ModelStep(contender, shape._replace(layers=1), device).seconds([shape.context])
            _release()


def _measure(contender: Contender, shape: Shape, device: str) -> _Measured:
    step = ModelStep(contender, shape, device)
    first = step.seconds([shape.context])
    gradient = step.first_gradient().numpy()
    if device == "cuda":
        _release()
        torch.cuda.reset_peak_memory_stats()
    step.seconds([shape.context] * 2)
    samples, steps = _SAMPLING[device]
    times = [step.seconds([shape.context] * steps) / steps for _ in range(samples)]
    outcome = Outcome(statistics.median(times))
    if device == "cuda":
        outcome.peak_bytes = torch.cuda.max_memory_allocated()
        outcome.gpu_bytes = torch.cuda.max_memory_reserved()
    return _Measured(outcome, first, gradient, step.weights_share)


def _lengths(contender: Contender, shape: Shape, device: str) -> list[dict[str, Cell]]:
    """A token's time with other lengths, over that with the usual one."""
    step = ModelStep(contender, shape, device)
    steps, ragged = 2 * _SAMPLING[device][1], shape.context - 21
    unseen = iter(range(shape.context - 1, 0, -3))

    def a_token(contexts: Sequence[int]) -> float:
        return step.seconds(contexts) / sum(contexts)

    def row(attention: str) -> dict[str, Cell]:
        step.seconds([shape.context, ragged])
        usual = a_token([shape.context] * steps)
        return {
            "Runs": str(contender),
            "Attention": attention,
            f"{shape.batch * ragged} tokens": a_token([ragged] * steps) / usual,
            "A new length at each step": a_token([next(unseen) for _ in range(steps)]) / usual,
        }

    default = row("SDPA's choice")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return [default, row("FlashAttention")]


def _sampling(contender: Contender, shape: Shape, device: str) -> dict[str, Cell]:
    """One step in 64 is too few to time, so it times steps that all take samples."""
    step, contexts = ModelStep(contender, shape, device), [shape.context] * _SAMPLING[device][1]
    step.seconds(contexts)
    times: dict[int, list[float]] = {0: [], 1: []}
    for every in [*times] * _SAMPLING[device][0]:
        step.sample_every(every)
        times[every].append(step.seconds(contexts))
    extra = 100 * (statistics.median(times[1]) / statistics.median(times[0]) - 1)
    return {"Model": shape.name, "A step that samples, +%": extra, "By default, +%": extra / 64}


def _profile(contender: Contender, shape: Shape, device: str) -> Counter[str]:
    step = ModelStep(contender, shape, device)
    step.seconds([shape.context] * 2)
    return step.kernel_seconds()


class _Processes(contextlib.ExitStack):
    def __init__(self, entrants: Sequence[Contender], device: str) -> None:
        super().__init__()
        context, self.device = multiprocessing.get_context("spawn"), device
        self.of = {each: self.enter_context(ProcessPoolExecutor(1, context)) for each in entrants}

    def call(self, function: Callable[..., _Result], contender: Contender, shape: Shape) -> _Result:
        """It frees the GPU's memory afterwards."""
        try:
            return self.of[contender].submit(function, contender, shape, self.device).result()
        finally:
            self.of[contender].submit(_release).result()


def _speeds(shape: Shape, measured: dict[Contender, _Measured], failures: Failures) -> Table:
    table = Table(f"A training step in wall time: {shape.name}, {shape.batch} x {shape.context}")
    expected = measured[EAGER_BF16].gradient
    outcomes = {contender: found.outcome for contender, found in measured.items()}
    for contender, (outcome, first, gradient, weights_share) in measured.items():
        error = float(np.linalg.norm(gradient - expected) / np.linalg.norm(expected))
        with failures.attempt(f"the gradient of {contender} on {shape.name}"):
            if not error <= _MAX_GRADIENT_ERROR:
                raise AssertionError(f"it is {error:.2f} off bf16's")
        table.add(
            {
                **speed_columns(contender, outcomes),
                "Peak allocated GiB": outcome.peak_bytes and outcome.peak_bytes / 2**30,
                "Peak reserved GiB": outcome.gpu_bytes and outcome.gpu_bytes / 2**30,
                "First step s": None if contender.compiled else first,
                "Gradient's error": error,
            }
            | ({"Weights' memory": weights_share} if shape.lora_rank else {})
        )
    return table


def _compare(
    processes: _Processes, shapes: Mapping[Contender, Sequence[Shape]], failures: Failures
) -> Iterator[Table]:
    with tempfile.NamedTemporaryFile() as lock:
        compiling = [
            processes.of[each].submit(_compile, each, own, processes.device, lock.name)
            for each, own in shapes.items()
        ]
        for each, future in zip(shapes, compiling, strict=True):
            with failures.attempt(f"compiling {each}"):
                future.result()
    for shape in shapes[EAGER_BF16]:
        measured = {}
        for each in (each for each, own in shapes.items() if shape in own):
            with failures.attempt(f"{each} on {shape.name}"):
                measured[each] = processes.call(_measure, each, shape)
        with failures.attempt(shape.name):
            yield _speeds(shape, measured, failures)


def _profiles(
    processes: _Processes,
    shapes: Mapping[Contender, Sequence[Shape]],
    out: Path,
    failures: Failures,
) -> Table:
    """It comes last, since the profiler can leave launches slower."""
    table, kernels = Table("Where a step's time on the GPU goes, in ms"), {}
    for shape in shapes[EAGER_BF16] if processes.device == "cuda" else ():
        for each in (each for each in _ON_ALL if each in shapes):
            with failures.attempt(f"profile of {each} on {shape.name}"):
                found = processes.call(_profile, each, shape)
                kernels[f"{shape.name}: {each}"] = dict(found.most_common())
                split = {kind: 1e3 * s for kind, s in model_step.by_kind(found).items()}
                table.add({"Model": shape.name, "Runs": str(each), **split})
    out.write_text(json.dumps(kernels, indent=1))
    return table


def moe(device: str, with_peers: bool, out: Path, failures: Failures) -> Iterator[Table]:
    """A mixture of experts. torchao's float8 would leave the experts wide."""
    ours = [Contender("fp8d", recipe) for recipe in EXPERTS_RECIPES]
    entrants = [EAGER_BF16, *[COMPILED_BF16] * with_peers, *ours]
    shapes = dict.fromkeys(entrants, (model_step.MOE_SHAPES[device],))
    with _Processes(entrants, device) as processes:
        yield from _compare(processes, shapes, failures)
        yield _profiles(processes, shapes, out / "moe_kernels.json", failures)


def lora(device: str, with_peers: bool, failures: Failures) -> Iterator[Table]:
    """LoRA over frozen FP8 weights, and what the samples for the report cost."""
    first, last = model_step.SHAPES[device][0], model_step.SHAPES[device][-1]
    adapted = first._replace(name=f"{first.name}, with LoRA of rank 16", lora_rank=16)
    entrants = [EAGER_BF16, *[COMPILED_BF16] * with_peers, _FROZEN]
    with _Processes(entrants, device) as processes:
        yield from _compare(processes, dict.fromkeys(entrants, (adapted,)), failures)
        table = Table("Health sampling, in % of a step")
        for shape in (adapted, last):
            table.add(processes.call(_sampling, _FROZEN, shape))
        yield table


def run(device: str, with_peers: bool, out: Path, failures: Failures) -> Iterator[Table]:
    first, *others = model_step.SHAPES[device]
    shapes = dict.fromkeys(_ON_ALL, (first, *others)) | dict.fromkeys(_ON_FIRST, (first,))
    shapes = {each: own for each, own in shapes.items() if with_peers or not each.compiled}
    with _Processes(list(shapes), device) as processes:
        yield from _compare(processes, shapes, failures)

        table = Table(f"A token's time, over that with {first.batch * first.context} a step")
        for each in (EAGER_BF16, DELAYED):
            with failures.attempt(f"lengths of {each}"):
                for row in processes.call(_lengths, each, first):
                    table.add(row)
        yield table

        yield _profiles(processes, shapes, out / "model_kernels.json", failures)
