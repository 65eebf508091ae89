"""Gathers the health of a model's operands, from this process and from its sessions."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Mapping
from typing import NamedTuple

import fp8d
from fp8d.torch._binding.binding import Binding
from fp8d.torch._steps import OPERANDS


class Operand(NamedTuple):
    """A layer's "input", "weight" or "grad_output". For a module of experts, its worst expert's.

    Attributes:
        recasts, nonfinite: In all its casts, and those of the module's other experts.
        sqnr_db, flushed_share, amax: From its latest sample; None before the first.
        expert: That expert's layer, such as "down_proj.17"; None for a linear layer.
    """

    layer: str
    operand: str
    recasts: int
    nonfinite: int
    sqnr_db: float | None = None
    flushed_share: float | None = None
    amax: float | None = None
    expert: str | None = None


def damage(sqnr_db: float | None, flushed_share: float | None) -> float:
    """What operands are ranked by, as on the server.

    Outliers carry the signal, so the SQNR hardly shows the values that they flush to zero.
    """
    return 0 if sqnr_db is None else 10 ** (-sqnr_db / 10) + (flushed_share or 0)


def operands_of(bindings: Mapping[str, Binding]) -> list[Operand]:
    """The worst first. One that has had no sample, recast or nonfinite value is left out."""
    in_process = functools.cache(lambda scaling: scaling.health())
    on_server = functools.cache(lambda session: {each.slot: each for each in session.health()})
    operands = []
    for name, binding in bindings.items():
        tables: list[dict[str, fp8d.OperandHealth]] = []
        if binding.weight_sync and binding.weight_sync.weight_id:
            tables.append(on_server(binding.session))
        if binding.local and binding.local.scaling.is_started:
            tables.append(in_process(binding.local.scaling))
        layers, known = binding.layers, ChainMap(*reversed(tables))
        for operand in OPERANDS:
            if found := {n: each for n in layers if (each := known.get(f"{n}/{operand}"))}:
                operands.append(_summary(name, operand, binding, found))
    return sorted(operands, key=lambda each: -damage(each.sqnr_db, each.flushed_share))


def _summary(
    name: str, operand: str, binding: Binding, by_layer: Mapping[str, fp8d.OperandHealth]
) -> Operand:
    layer, worst = max(by_layer.items(), key=lambda x: damage(x[1].sqnr_db, x[1].flushed_share))
    recasts = sum(each.recasts for each in by_layer.values())
    nonfinite = sum(each.nonfinite for each in by_layer.values())
    sample = worst.sqnr_db, worst.flushed_share, worst.amax
    expert = layer.removeprefix(f"{binding.name}.") if binding.experts else None
    return Operand(name, operand, recasts, nonfinite, *sample, expert)
