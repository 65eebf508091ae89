"""Says how each layer runs, and how well FP8 holds its operands."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from fp8d.torch._binding import freezer
from fp8d.torch._binding.binding import Binding
from fp8d.torch._conversion import choice
from fp8d.torch._diagnosis import health, plot
from fp8d.torch._diagnosis.health import Operand
from fp8d.torch._experts.module import Experts
from fp8d.torch._fusion import families, roles
from fp8d.torch._modules.converted import Converted, bindings_in
from fp8d.torch._modules.norm_mlp import NormMLP, is_fused
from fp8d.torch._steps import OPERANDS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = {"sqnr_db": ".1f", "flushed_share": ".2%"}


class Row(NamedTuple):
    """A linear layer or a module of experts. The counts are of all its casts in this process.

    Attributes:
        recipe, where: None for a layer that does not run converted.
        fused: Whether it runs in one block with its neighbours, outside torch.compile.
        frozen: Whether its weight is kept as FP8 alone.
        worst, sqnr_db, flushed_share: Its worst operand, and that operand's latest sample. An
            expert's is named like "down_proj.17/input".
        reason: Why it is not converted or not frozen, or what near it runs unfused.
    """

    name: str
    recipe: str | None = None
    where: str | None = None
    fused: bool = False
    frozen: bool = False
    worst: str | None = None
    sqnr_db: float | None = None
    flushed_share: float | None = None
    recasts: int = 0
    clipped: int = 0
    nonfinite: int = 0
    reason: str = ""


class Report(Sequence[Row]):
    """Its rows, with the worst layer first. It prints as a table.

    Attributes:
        operands: The health of each layer's input, weight and output gradient, the worst first.
        fp8_share: The share of the model's parameters that are multiplied in FP8.
    """

    def __init__(self, rows: Sequence[Row], operands: Sequence[Operand], fp8_share: float) -> None:
        self._layers = [row.name for row in rows if row.recipe]
        self._rows = sorted(rows, key=lambda row: -health.damage(row.sqnr_db, row.flushed_share))
        self.operands, self.fp8_share = operands, fp8_share

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        lines = [Row._fields, *(list(map(_cell, Row._fields, row)) for row in self)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        share = f"{self.fp8_share:.1%} of the parameters are multiplied in FP8"
        return "\n".join([*table, f"{len(self._layers)} of {len(self)} layers; {share}"])

    def records(self) -> list[dict[str, Any]]:
        """`operands` as plain dicts, for a logger's table or JSON. An infinite SQNR is None."""
        return [
            {key: None if value == math.inf else value for key, value in each._asdict().items()}
            for each in self.operands
        ]

    def plot(self) -> Figure:
        """Each operand's amax, SQNR and flushed share, by layer. It needs matplotlib."""
        layers = [*dict.fromkeys([*self._layers, *(each.layer for each in self.operands)])]
        return plot.plot(layers, self.operands)


def _cell(field: str, value: object) -> str:
    return "-" if value is None else format(value, _FORMATS.get(field, ""))


def report(model: nn.Module) -> Report:
    """A row for each linear layer and module of experts.

    It waits for the GPU, and asks any server that runs layers.
    """
    operands = health.operands_of(bindings_in(model))
    worst = {each.layer: each for each in reversed(operands) if each.sqnr_db is not None}
    wide, fusions, counts = choice.wide_by_default(model), dict(_fusions(model)), _counts(model)

    def row(name: str, layer: nn.Module) -> Row:
        if not isinstance(layer, Converted):
            unchosen = "a filter left it out, or it came after convert"
            cause = choice.obstacle(layer) or choice.REFUSED.get(layer)
            return Row(name, reason=cause or wide.get(name, unchosen))
        binding = layer._binding
        frozen = len(freezer.frozen_weights(layer)) == len(binding.weight_names)
        found: dict[str, Any] = {"frozen": frozen}
        found |= {key: counts[binding][key] for key in ("recasts", "clipped", "nonfinite")}
        if layer._wide_because:
            return Row(name, reason=layer._wide_because[0], **found)
        if isinstance(layer, Experts) and (cause := layer.why_wide()):
            return Row(name, reason=cause, **found)
        if own := worst.get(name):
            operand = f"{own.expert}/{own.operand}" if own.expert else own.operand
            found.update(worst=operand, sqnr_db=own.sqnr_db, flushed_share=own.flushed_share)
        fused, unfused = (True, "") if binding.experts else fusions.get(layer, (False, ""))
        reason = "; ".join(filter(None, [unfused, "" if frozen else _why_not_frozen(layer)]))
        where = "local" if binding.runs_locally(binding.device) else "server"
        return Row(name, binding.options["recipe"], where, fused, reason=reason, **found)

    layers = dict(choice.layers_in(model))
    rows = [row(name, layer) for name, layer in layers.items()]
    in_fp8 = [layers[each.name] for each in rows if each.recipe not in (None, "bf16")]
    weights = {id(p): p.numel() for layer in in_fp8 for p in layer.parameters() if p.ndim >= 2}
    total = sum(p.numel() for p in model.parameters())
    return Report(rows, operands, sum(weights.values()) / (total or 1))


def _why_not_frozen(layer: Converted) -> str:
    binding = layer._binding
    if not binding.freezes or any(p.requires_grad for p in layer.parameters() if p.ndim >= 2):
        return ""
    if not binding.to_freeze:
        if isinstance(layer, Experts):
            if layer._binding.has_adapter:
                return "not frozen: it has an adapter"
            return "not frozen: a stack is tied, has an adapter, has trained or has outliers"
        return (
            "not frozen: its weight is tied, an adapter's, has trained, has outliers or needs bf16"
        )
    cause = freezer.why_wide(layer, next(iter(binding.to_freeze)))
    return f"not frozen: {cause or 'that happens in its next pass'}"


def _counts(model: nn.Module) -> dict[Binding, Counter[str]]:
    """The server counts a block's casts together, so those go to the block's first layer."""
    counts_of = functools.cache(lambda scaling: scaling.counts())
    blocks = [m._binding for m in model.modules() if isinstance(m, NormMLP) and m._binding]
    block_of = {block.gate_up: block for block in blocks}

    def counts(binding: Binding) -> Iterable[dict[str, int]]:
        for runners in (binding, block_of.get(binding)):
            if runners and runners.remote:
                yield runners.remote.counts
        if binding.local and binding.local.scaling.is_started:
            by_slot = counts_of(binding.local.scaling)
            own = [by_slot[f"{name}/{operand}"] for name in binding.layers for operand in OPERANDS]
            yield dict(zip(own[0]._fields, map(sum, zip(*own, strict=True)), strict=True))

    return {b: sum(map(Counter, counts(b)), Counter()) for b in bindings_in(model).values()}


def _fusions(model: nn.Module) -> Iterator[tuple[nn.Module, tuple[bool, str]]]:
    """For each layer in a block that could be fused: whether it is, and what there is not."""
    for block in model.modules():
        if not isinstance(block, NormMLP | families.FusedLayer):
            continue
        layers = [module for module in block.modules() if isinstance(module, Converted)]
        if not layers:
            continue
        fused: Sequence[nn.Module]
        if not isinstance(block, NormMLP):
            fused, causes = roles.survey(block, layers[0]._binding.device)
        elif is_fused(block):
            fused, causes = layers, []
        else:
            fused, causes = [], ["a part of its block is left out, has a hook or was replaced"]
        reason = f"unfused: {'; '.join(causes)}" if causes else ""
        yield from ((layer, (layer in fused, reason)) for layer in layers)
