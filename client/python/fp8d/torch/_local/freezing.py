"""Casts a weight once, to the bytes that its layer's forward pass would make of it."""

from __future__ import annotations

import torch
from torch import Tensor

import fp8d_engine
from fp8d.torch._frozen.weight import Stored
from fp8d.torch._local import engine
from fp8d.torch._local.engine import to_dlpack


def cast(weight: Tensor, recipe: str, transposed: bool) -> Stored:
    """`weight` is as its module holds it. Each expert of a stack gets scales of its own."""
    if weight.ndim == 3:
        experts = [cast(matrix, recipe, transposed) for matrix in weight]
        payloads, scales = zip(*((each.payload, each.scale_inv) for each in experts), strict=True)
        return Stored(torch.stack(payloads), torch.stack(scales), weight.dtype)
    matrix = (weight.t() if transposed else weight).detach().contiguous()
    (rows, cols), device = matrix.shape, engine.open_device(weight.device)
    group, pow2 = fp8d_engine.weight_rule(recipe)
    counts = [-(-size // side) for size, side in zip(matrix.shape, group, strict=True) if side]
    payload = torch.empty_like(matrix, dtype=torch.uint8)
    scale_inv = matrix.new_empty(counts, dtype=torch.float32)
    zeroed = payload.new_zeros(fp8d_engine.zeroed_bytes(device, rows, cols, group))
    described = fp8d_engine.Cast(
        to_dlpack(matrix),
        to_dlpack(zeroed),
        group,
        data=to_dlpack(payload),
        scale_inv=to_dlpack(scale_inv),
        pow2=pow2,
    )
    fp8d_engine.Casts(device, [described]).run(engine.current_stream(weight.device))
    return Stored(payload, scale_inv, weight.dtype, transposed)
