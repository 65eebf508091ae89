"""Times each operation in fp8d, eager PyTorch and torch.compile, on the same inputs."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.casts import Casts
from bench.operations import FP8, Inputs, Operation
from bench.report import Row, Table
from bench.timing import Work, median_seconds, precompile, replayer, turns

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The inputs of one timing add up to at least this, so that none is still in the cache.
ROTATION_BYTES = {"cuda": 1 << 30, "cpu": 1 << 27}
MAX_SETS = 384


@dataclass(frozen=True)
class Case:
    operation: Operation
    rows: int
    cols: int
    dtype: str
    device: str

    def inputs(self) -> Inputs:
        return self.operation.make_inputs(self.rows, self.cols, DTYPES[self.dtype], self.device)

    def compiled(self) -> Callable[[Inputs], dict[str, Tensor]]:
        torch.compiler.reset()
        return torch.compile(self.operation.formula, dynamic=False, fullgraph=True)


def _fill_cache(case: Case) -> None:
    case.compiled()(case.inputs())


def check(operation: Operation, ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> None:
    """Raises unless our results are the formula's: exactly, or as closely as a producer allows."""
    exact = operation.producer == "none"
    for name, expected in theirs.items():
        if name not in ours:  # The host derives a tensor's scale from its amax.
            continue
        found = ours[name].reshape(expected.shape)
        if expected.dtype == FP8:
            differs = found.view(torch.uint8) != expected.view(torch.uint8)
            right = int(differs.sum()) <= (0 if exact else expected.numel() // 1000)
        else:
            right = torch.allclose(found.float(), expected.float(), 0 if exact else 1e-4, 0)
        if not right:
            raise AssertionError(f"{operation.name}: fp8d's {name} differs from PyTorch's")


def measure(case: Case, rate: float, peers: bool) -> Row:
    operation, device = case.operation, case.device
    size = DTYPES[case.dtype].itemsize
    count = min(max(ROTATION_BYTES[device] // (case.rows * case.cols * size), 2), MAX_SETS)
    sets = [case.inputs() for _ in range(count)]
    casts = Casts(operation, sets)
    casts.run_each()
    casts.finish()
    check(operation, casts.results(count - 1), operation.formula(sets[-1]))

    works: dict[str, Work] = {"ours": casts.run_each}
    eager = None
    if peers:
        function = case.compiled()
        works["compiled"] = lambda: [function(inputs) for inputs in sets]
        plain = replayer(lambda: [operation.formula(inputs) for inputs in sets], device)
        eager = median_seconds(plain, device, repeats=3) / count * 1e6
    # They take turns, since a GPU's clocks follow what it has just run.
    replays = {name: replayer(work, device) for name, work in works.items()}
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for name in turns(list(works), rounds=5):
        seconds[name].append(median_seconds(replays[name], device, repeats=5))
    casts.finish()
    micros = {name: statistics.median(each) / count * 1e6 for name, each in seconds.items()}
    ours, compiled = micros["ours"], micros.get("compiled")
    moved = case.rows * case.cols * operation.floor_bytes(size)
    return {
        "Operation": operation.name,
        "fp8d µs": ours,
        "GB/s": moved / ours / 1e3,
        "Over floor": ours / (moved / rate * 1e6),
        "Eager µs": eager,
        "Compiled µs": compiled,
        "Speed-up": min(eager, compiled) / ours if eager and compiled else None,
    }


def run(cases: Sequence[Case], rate: float, peers: bool) -> Iterator[Table]:
    """A table for each shape."""
    if peers:
        precompile([functools.partial(_fill_cache, case) for case in cases])
    for title, group in itertools.groupby(cases, lambda c: f"{c.rows}x{c.cols} {c.dtype}"):
        table = Table(title)
        for case in group:
            table.add(measure(case, rate, peers))
        yield table
