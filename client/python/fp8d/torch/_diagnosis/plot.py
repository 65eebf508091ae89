"""Draws each operand's amax and SQNR by layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import fp8d
from fp8d.torch._diagnosis.health import Operand
from fp8d.torch._steps import OPERANDS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS = {"amax": "amax", "sqnr_db": "SQNR, dB", "flushed_share": "Share flushed to zero"}
_MAX_LABELS = 32


def plot(layers: Sequence[str], operands: Sequence[Operand]) -> Figure:
    """`layers` are in the model's order, and `operands` have the worst first."""
    from matplotlib.figure import Figure

    if not (sampled := [each for each in operands if each.sqnr_db is not None]):
        raise fp8d.FailedPreconditionError(
            "no cast has been sampled yet; run a training step first"
        )
    figure = Figure(figsize=(11, 9), layout="constrained")
    panels = figure.subplots(len(_PANELS), sharex=True)
    places = {name: i for i, name in enumerate(layers)}
    for axes, (field, label) in zip(panels, _PANELS.items(), strict=True):
        for operand, marker in zip(OPERANDS, "os^", strict=True):
            own = [each for each in sampled if each.operand == operand]
            values = [getattr(each, field) for each in own]
            axes.plot([places[each.layer] for each in own], values, marker, ms=4, label=operand)
        axes.set_ylabel(label)
        axes.grid(alpha=0.3)
    panels[0].set_yscale("log")
    panels[0].legend(ncols=len(OPERANDS))
    # A name is text, even with a dollar sign in it.
    panels[0].set_title(f"Worst: {sampled[0].layer}, {sampled[0].operand}", parse_math=False)
    labelled = range(0, len(layers), -(-len(layers) // _MAX_LABELS))
    names = [layers[i] for i in labelled]
    panels[-1].set_xticks(labelled, names, rotation=90, fontsize=8, parse_math=False)
    return figure
