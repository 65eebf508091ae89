"""What both paths know of a training step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

# A layer's slots are named "<layer>/<operand>".
OPERANDS = ("input", "weight", "grad_output")
# A module of experts has these weights. Each expert's part of one is a layer, "<stack>.<number>".
STACKS = ("gate_up_proj", "down_proj")
# The tie's state rides in the first parameter group of its optimizer's. There it outlasts a load
# that comes before the tie is made, until the next step.
OPTIMIZER_KEY = "fp8d_scaling"


def layers_by_table(name: str, experts: int) -> dict[str, list[str]]:
    """A module's layers, grouped by the runs of the scaling table that the engine is given.

    `experts` is 0 for a linear layer.
    """
    if not experts:
        return {name: [name]}
    return {f"{name}.{s}": [f"{name}.{s}.{i}" for i in range(experts)] for s in STACKS}


def delayed_operands(options: Mapping[str, Any]) -> list[str]:
    """`options` are the arguments of `Session.linear`."""
    default = "delayed" if options["recipe"] == "delayed" else "dynamic"
    return [name for name in OPERANDS if (options[f"{name}_scaling"] or default) == "delayed"]


def was_skipped(optimizer: torch.optim.Optimizer) -> bool:
    """A GradScaler calls a fused optimizer's step even on overflow, and tells it to do nothing."""
    return bool(getattr(optimizer, "found_inf", False))
