"""The one collective that scaling needs."""

from __future__ import annotations

from typing import TypeAlias

import torch
from torch import distributed

# None stands for all ranks.
Group: TypeAlias = "distributed.ProcessGroup | None"


def reduce_max(values: list[float], group: Group) -> list[float]:
    """The largest of each FP32 value over the ranks, by one all-reduce."""
    on_host = "cpu:" in distributed.get_backend_config(group)
    vector = torch.tensor(values, dtype=torch.float32, device="cpu" if on_host else "cuda")
    distributed.all_reduce(vector, distributed.ReduceOp.MAX, group)
    return vector.tolist()
