"""RoPE of q and k, with their heads' norms, as one kernel each way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import fp8d
import fp8d_engine
from fp8d.torch._local import engine, function
from fp8d.torch._local.engine import to_dlpack
from fp8d.torch._local.scaling import LocalScaling
from fp8d_engine import Heads


def takes_heads(size: int) -> bool:
    return 0 < size <= fp8d_engine.MAX_HEAD_SIZE and size % fp8d_engine.HEAD_ALIGNMENT == 0


def takes(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether the kernel does. q and k are [batch, heads, tokens, size]."""
    if q.ndim != 4 or cos.ndim != 3 or cos.requires_grad or sin.requires_grad:
        return False
    batch, _, tokens, size = q.shape
    tables, length, rotary = cos.shape
    return (
        (k.shape[0], *k.shape[2:]) == (batch, length, size) == (batch, tokens, size)
        and tables in (1, batch)
        and rotary <= size
        and takes_heads(size)
        and takes_heads(rotary)
        and (sin.shape, sin.dtype, k.dtype) == (cos.shape, cos.dtype, q.dtype)
        and cos.dtype in (q.dtype, torch.float32)
        and q.device == k.device == cos.device == sin.device
    )


class _Rope(torch.autograd.Function):
    """Each of q and k has an RMSNorm if it has a weight. The results have the tables' type."""

    @staticmethod
    def forward(
        ctx: Any,
        scaling: LocalScaling,
        epsilons: Sequence[float],
        cos: Tensor,
        sin: Tensor,
        *tensors: Any,
    ) -> tuple[Tensor, Tensor]:
        """`tensors` are q, k, and a weight or None for each."""
        q = Heads(tensors[0], _like(tensors[0], cos.dtype), None, tensors[2], epsilons[0])
        k = Heads(tensors[1], _like(tensors[1], cos.dtype), None, tensors[3], epsilons[1])
        _launch(scaling, q, k, cos, sin, backward=False)
        inputs = [None if heads.weight is None else heads.input for heads in (q, k)]
        ctx.save_for_backward(cos, sin, *inputs, *tensors[2:])
        ctx.set_materialize_grads(False)
        ctx.scaling, ctx.epsilons, ctx.dtype = scaling, epsilons, q.input.dtype
        ctx.shapes = q.input.shape, k.input.shape
        return q.rotated, k.rotated

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        function.refuse_second_derivative("a fused RoPE")
        cos, sin, *saved = ctx.saved_tensors

        def heads(i: int) -> Heads:
            grad, weight = grads[i], saved[2 + i]
            if grad is None:
                grad = cos.new_zeros(ctx.shapes[i])
            found = saved[i], grad, _like(grad, ctx.dtype), weight, ctx.epsilons[i]
            if not ctx.needs_input_grad[6 + i]:
                return Heads(*found)
            batch, count, tokens, size = grad.shape
            floats = fp8d_engine.rope_scratch_floats(batch * tokens, count, size)
            return Heads(
                *found, weight.new_empty(size), grad.new_empty(floats, dtype=torch.float32)
            )

        q, k = heads(0), heads(1)
        _launch(ctx.scaling, q, k, cos, sin, backward=True)
        q, k = (Heads(None, None) if g is None else h for h, g in zip((q, k), grads, strict=True))
        return None, None, None, None, q.grad_input, k.grad_input, q.grad_weight, k.grad_weight


rotate = function.quick_apply(_Rope)


def _like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """With each token's heads together, as the projections have them."""
    batch, heads, tokens, size = x.shape
    strides = tokens * heads * size, size, heads * size, 1
    return engine.allocator(x.device)((batch, heads, tokens, size), strides, dtype)


def _borrowed(heads: Any) -> Heads:
    return Heads._make([t if t is None or t is heads.eps else to_dlpack(t) for t in heads])


def _packed(tensor: Any) -> Any:
    return None if tensor is None else tensor.clone(memory_format=torch.contiguous_format)


def _launch(
    scaling: LocalScaling, q: Heads, k: Heads, cos: Tensor, sin: Tensor, backward: bool
) -> None:
    device, stream = engine.open_device(cos.device), engine.current_stream(cos.device)
    scaling.tables.note_stream(stream)
    timed = scaling.phase_to_time(1) == 0
    for _ in range(2):
        capsules = _borrowed(q), _borrowed(k), to_dlpack(cos), to_dlpack(sin)
        if fp8d_engine.rotate(device, *capsules, backward, stream, timed):
            return
        read = ("input", "weight", "rotated") if backward else ("input", "weight")
        q, k = (h._replace(**{name: _packed(getattr(h, name)) for name in read}) for h in (q, k))
        cos, sin = _packed(cos), _packed(sin)
    raise fp8d.InvalidArgumentError("a fused RoPE was given a tensor that has no memory of its own")
