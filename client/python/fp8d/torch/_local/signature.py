"""What a pass's plan depends on."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import fp8d_engine
from fp8d.torch._local.gathered import GatheredWeight

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "e4m3": torch.uint8}
_WIDE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class Parameter(NamedTuple):
    dtype: str
    shape: Sequence[int]
    column_major: bool
    trainable: bool
    is_fp8: bool


class Signature(NamedTuple):
    """All that decides a block's passes, but for its input's shape and the state of its scaling.

    Attributes:
        parts: JSON: a list of ["layer", options], ["swiglu"], ["activation", name] and
            ["norm", producer, eps, residual_from]. A layer that casts its input again in backward
            is a "projection", or a "sibling" of the one before it. The last part may be
            ["add_input"], or ["add"] for another residual. Or it may be ["pass"], which returns the
            input too, so that its gradient as a residual is added in the first norm's kernel.
            Or it is ["experts", options, activation] alone.
        parameters: A weight and a bias, or None, for each layer and norm, and then any residual.
            Scales follow those of a layer whose weight is bytes. If a layer's part ends in the
            scale of an adapter, that adapter's A and B come next. Experts have their choices as
            bytes and the router's weights, with -1 rows, and each stack with its scales or None.
        dtype: Of the layers' outputs. A sum has its residual's type.
        differentiable: Whether a backward pass may follow.
        records: Whether the forward pass records its amaxes.
    """

    parts: str
    parameters: Sequence[Parameter | None]
    input_dtype: str
    dtype: str
    input_trainable: bool
    differentiable: bool
    records: bool

    def to_json(self) -> str:
        return json.dumps([fp8d_engine.__version__, *self])

    @staticmethod
    def from_json(text: str) -> Signature:
        _, parts, parameters, *rest = json.loads(text)
        return Signature(parts, [fields and Parameter(*fields) for fields in parameters], *rest)


def is_of_experts(parts: str) -> bool:
    return parts.startswith('[["experts"')


def signature_of(
    parts: str,
    x: Tensor,
    parameters: Sequence[Tensor | None],
    dtype: torch.dtype,
    differentiable: bool,
    records: bool,
) -> Signature:
    """It raises ValueError for tensors that the engine cannot take."""
    if x.ndim == 0:
        raise ValueError("the input is a scalar, but must have a last dimension")
    # The number of tokens may be a symbol, and is no part of a signature.
    by_token = 2 * is_of_experts(parts)
    described = [
        None
        if p is None
        else Parameter(
            "e4m3" if p.dtype is torch.uint8 else _type_name(p.dtype, "a parameter"),
            [-1, int(p.shape[1])] if i < by_token else list(map(int, p.shape)),
            i >= by_token and p.ndim == 2 and not p.is_contiguous() and bool(p.stride(0) == 1),
            p.requires_grad,
            isinstance(p, GatheredWeight),
        )
        for i, p in enumerate(parameters)
    ]
    types = _type_name(x.dtype, "the input"), _type_name(dtype, "the output")
    return Signature(parts, described, *types, x.requires_grad, differentiable, records)


def _type_name(dtype: torch.dtype, role: str) -> str:
    if dtype not in _WIDE_NAMES:
        raise ValueError(f"{role} is {dtype}, but must be float32, bfloat16 or float16")
    return _WIDE_NAMES[dtype]
