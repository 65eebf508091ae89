"""The three grouped products of a layer of experts, beside DeepGEMM and PyTorch's bf16."""

from __future__ import annotations

import functools
import importlib
import statistics
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

import fp8d_engine
from bench import timing
from bench.failures import Failures
from bench.report import Cell, Table
from bench.timing import Work
from fp8d.torch._local import engine

_BAND = 128
_PRODUCTS = ("Y", "dX", "dW")
_RECIPES = ("delayed", "blockwise")
# FP8's own is up to 0.06, and a wrong result's 1 or more.
_MAX_ERROR = 0.08
_ROUNDS = 5
# Long enough for the GPU to settle at its power limit.
_BURST_SECONDS = 0.03


class Shape(NamedTuple):
    experts: int
    rows: int
    k: int
    n: int

    def __str__(self) -> str:
        return f"{self.experts} x {self.rows}, {self.k} to {self.n}"

    def sizes(self, skewed: bool) -> list[int]:
        """If `skewed`, they follow Zipf's law in a random order, and have the same sum."""
        if not skewed:
            return [self.rows] * self.experts
        order = torch.randperm(self.experts, generator=torch.Generator().manual_seed(0))
        shares = 1 / (order.double() + 1)
        ends = (shares.cumsum(0) / shares.sum() * self.experts * self.rows).round().long()
        return ends.diff(prepend=ends.new_zeros(1)).tolist()


SHAPES = {
    "cuda": [
        Shape(128, 1024, 2048, 1536),
        Shape(128, 1024, 768, 2048),
        Shape(32, 2048, 7168, 4096),
        Shape(8, 2048, 4096, 28672),
    ],
    "cpu": [Shape(4, 128, 128, 256)],
}


class Operands(NamedTuple):
    """In bf16, with the rows sorted by expert."""

    x: Tensor
    weight: Tensor
    g: Tensor

    @staticmethod
    def random(shape: Shape, device: str) -> Operands:
        experts, rows, k, n = shape
        sizes = (experts * rows, k), (experts, n, k), (experts * rows, n)
        return Operands(*(torch.randn(size, dtype=torch.bfloat16, device=device) for size in sizes))

    def check(self, product: str, found: Tensor, rows: slice) -> None:
        """`found` is the last expert's result, whose rows are `rows`."""
        x, weight, g = self.x[rows], self.weight[-1], self.g[rows]
        a, b = {"Y": (x, weight.t()), "dX": (g, weight), "dW": (g.t(), x)}[product]
        expected = (a @ b).float()
        error = float(torch.dist(found.float(), expected) / expected.norm())
        if not error < _MAX_ERROR:
            raise AssertionError(f"{product} is {error:.2f} off")


def _ours(operands: Operands, sizes: Sequence[int], recipe: str) -> dict[str, Work]:
    x, weight, g = operands
    choices = torch.repeat_interleave(torch.tensor(sizes, device=x.device)).unsqueeze(1)
    rows = (-(-len(x) // _BAND) + len(sizes)) * _BAND
    y, dx = (x.new_empty(rows, width) for width in weight.shape[1:])
    dw = torch.empty_like(weight)
    buffers = [choices.view(torch.uint8), x.new_ones(len(x), 1), x, weight, g, y, dx, dw]
    matrices = [
        fp8d_engine.Matrix("e4m3" if i == 0 else "bf16", *tensor.flatten(0, -2).shape)
        for i, tensor in enumerate(buffers)
    ]
    described = fp8d_engine.GroupedProducts(
        matrices, fp8d_engine.Options(recipe), len(sizes), *range(len(buffers))
    )
    plan = fp8d_engine.Plan(engine.open_device(x.device), described, False)
    buffers += [x.new_empty(n, dtype=torch.uint8) for n in plan.buffer_bytes[len(buffers) :]]

    def run(phase: int) -> None:
        stream, allocate = engine.current_stream(x.device), engine.allocator(x.device)
        plan.launch([(phase, [], [], [])], buffers, allocate, to_dlpack, stream, -1, False)

    for phase in range(1 + len(_PRODUCTS)):
        run(phase)
    first = sum(-(-size // _BAND) for size in sizes[:-1]) * _BAND
    results = y[first : first + sizes[-1]], dx[first : first + sizes[-1]], dw[-1]
    for product, found in zip(_PRODUCTS, results, strict=True):
        operands.check(product, found, slice(len(x) - sizes[-1], None))
    return {product: functools.partial(run, 1 + i) for i, product in enumerate(_PRODUCTS)}


def _bf16(operands: Operands, shape: Shape) -> dict[str, Work]:
    x, weight, g = operands
    ends = torch.tensor(shape.sizes(skewed=False), device=x.device).cumsum(0).int()
    pairs = (x, weight.mT), (g, weight), (g.t(), x)
    return {
        product: functools.partial(torch.nn.functional.grouped_mm, *pair, offs=ends)
        for product, pair in zip(_PRODUCTS, pairs, strict=True)
    }


def _deep_gemm_product(operands: Operands, shape: Shape, product: str) -> Work:
    """Blockwise, with its scales laid out beforehand."""
    library: Any = importlib.import_module("deep_gemm")
    a, b = (operands.x, operands.weight) if product == "Y" else (operands.g, operands.weight.mT)
    data, scales = library.utils.per_token_cast_to_fp8(a, False)
    weights = [library.utils.per_block_cast_to_fp8(each.contiguous(), False) for each in b]
    result = a.new_empty(len(a), b.shape[1])
    work = functools.partial(
        library.m_grouped_fp8_gemm_nt_contiguous,
        (data, scales.t().contiguous().t()),
        tuple(map(torch.stack, zip(*weights, strict=True))),
        result,
        torch.arange(shape.experts, device=a.device).repeat_interleave(shape.rows).int(),
    )
    work()
    operands.check(product, result[-shape.rows :], slice(-shape.rows, None))
    return work


def _compile_deep_gemm(shape: Shape, product: str) -> None:
    _deep_gemm_product(Operands.random(shape, "cuda"), shape, product)


def _rates(works: dict[tuple[str, str], Work], shape: Shape, device: str) -> dict[Any, float]:
    flops = 2 * shape.experts * shape.rows * shape.k * shape.n
    repeats = max(round(_BURST_SECONDS * 1e15 / flops), 5)
    times: dict[tuple[str, str], list[float]] = {key: [] for key in works}
    for key in timing.turns(list(works), _ROUNDS):
        times[key].append(timing.median_seconds(works[key], device, repeats))
    return {key: flops / statistics.median(own) / 1e12 for key, own in times.items()}


def run(device: str, with_peers: bool, failures: Failures) -> Iterator[Table]:
    has_deep_gemm = with_peers and device == "cuda" and find_spec("deep_gemm") is not None
    if has_deep_gemm:
        pairs = [(shape, product) for shape in SHAPES[device] for product in _PRODUCTS[:2]]
        with failures.attempt("compiling DeepGEMM"):
            timing.precompile([functools.partial(_compile_deep_gemm, *pair) for pair in pairs])
    table = Table("Grouped products, in TFLOP/s")
    for shape in SHAPES[device]:
        operands = Operands.random(shape, device)
        runs = {"bf16": _bf16(operands, shape)}
        for recipe in _RECIPES:
            runs[recipe] = _ours(operands, shape.sizes(skewed=False), recipe)
            runs[f"{recipe}, skewed"] = _ours(operands, shape.sizes(skewed=True), recipe)
        runs["DeepGEMM"] = {}
        for product in _PRODUCTS[:2] if has_deep_gemm else ():
            with failures.attempt(f"DeepGEMM's {product} on {shape}"):
                runs["DeepGEMM"][product] = _deep_gemm_product(operands, shape, product)
        works = {(name, each): work for name, own in runs.items() for each, work in own.items()}
        rates = _rates(works, shape, device)
        for product in _PRODUCTS:
            found = {name: rates.get((name, product)) for name in runs}
            peer = found["DeepGEMM"]
            row: dict[str, Cell] = {"Experts x rows, K to N": str(shape), "Product": product}
            row |= {name: rate and round(rate) for name, rate in found.items()}
            for recipe in _RECIPES:
                ours = rates[recipe, product]
                row[f"{recipe} over bf16"] = ours / rates["bf16", product]
                row[f"{recipe} over DeepGEMM"] = peer and ours / peer
                row[f"{recipe}, skewed over equal"] = rates[f"{recipe}, skewed", product] / ours
            table.add(row)
    yield table
