"""Finds the scales of an FP8 checkpoint's weight, and lays them out as a frozen weight's."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from fp8d.torch._frozen.weight import BLOCK

# All of these multiply the stored values.
SCALES = ("weight_scale", "weight_scale_inv")
# By name, what reads each of a checkpoint's tensors that has found no place yet.
Unread: TypeAlias = dict[str, Callable[[], Tensor]]


def take_scales(name: str, shape: torch.Size, left: Unread) -> Tensor:
    """Of the weight of that name and shape, as in `Stored`. It takes them from `left`."""
    owner = name.rpartition(".")[0]
    keys = [key for suffix in SCALES if (key := f"{owner}.{suffix}") in left]
    if len(keys) != 1:
        raise ValueError(f'"{name}" needs one of {" and ".join(SCALES)}')
    return _laid_out(keys[0], left.pop(keys[0])(), shape)


def _laid_out(key: str, scales: Tensor, shape: torch.Size) -> Tensor:
    blocks = tuple(-(-size // BLOCK) for size in shape)
    if scales.is_floating_point():
        if not scales.float().isfinite().all():
            raise ValueError(f'"{key}" has a NaN or an infinity')
        if scales.numel() == 1 and not (scales.shape == blocks == (1, 1)):
            return scales.float().reshape(())
        if scales.shape in ((shape[0],), (shape[0], 1)):
            return scales.float().reshape(-1)
        if scales.shape == blocks:
            return scales.float().contiguous()
    raise ValueError(
        f'"{key}" is {scales.dtype} {list(scales.shape)} for a weight of {list(shape)}, but only '
        f"scales by tensor, by channel or by {BLOCK} x {BLOCK} are loaded; `fp8ctl convert` "
        "changes the scheme"
    )
