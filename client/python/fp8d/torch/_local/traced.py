"""A block's passes under torch.compile: each phase is one call of the operator fp8d::phase.

The compiler then frees each buffer after its last phase, as an eager pass does. The scaling table
is no argument. A graph only reads its scales and only adds to its totals, so any order is right.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import fp8d
from fp8d.torch._keys import Keyed
from fp8d.torch._local import engine, function
from fp8d.torch._local.plan import Buffers, NewBuffer, Phase, Plan
from fp8d.torch._local.signature import Signature, is_of_experts, signature_of

# The number of rows may be a symbol while a graph is traced. So a plan's own buffer gets a size
# that is affine in the number of bands of this many rows, and always enough.
_BAND_ROWS = 128
# The engine rounds a buffer's size up to a multiple of this.
_ALIGNMENT = 256

_LIBRARY = torch.library.Library("fp8d", "FRAGMENT")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "phase(Tensor[] inputs, Tensor key, str signature, SymInt[] shape, int phase) -> Tensor[]"
)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call(
    parts: str,
    forward_key: Tensor,
    backward_key: Tensor,
    dtype: torch.dtype,
    training: bool,
    x: Tensor,
    *rest: Tensor | None,
) -> Tensor:
    enabled = torch.is_grad_enabled()
    differentiable = enabled and any(t is not None and t.requires_grad for t in (x, *rest))
    try:
        signature = signature_of(parts, x, rest, dtype, differentiable, enabled and training)
        recorder = _Recorder(
            (forward_key, backward_key), signature.to_json(), [*x.shape[:-1], int(x.shape[-1])]
        )
        plan = _band_plan(recorder.signature, recorder.shape[-1])
    except ValueError as error:
        raise fp8d.InvalidArgumentError(f"{_Recorder.label}: {error}") from None
    y: Tensor = function.run(plan, recorder, (x, *rest))
    return y


class _Recorder:
    label = "a converted layer"

    def __init__(self, keys: Sequence[Tensor], signature: str, shape: list[int]) -> None:
        self.keys, self.signature, self.shape = keys, signature, shape

    def launch(self, plan: Plan, phases: Sequence[Phase], buffers: Buffers) -> None:
        key = self.keys[phases is plan.backward]
        for phase in phases:
            inputs = [buffers[number] for number in _inputs(plan, phase)]
            outputs = torch.ops.fp8d.phase(inputs, key, self.signature, self.shape, phase.number)
            for new, tensor in zip(_outputs(phase), outputs, strict=True):
                buffers[new.number] = tensor


def _inputs(plan: Plan, phase: Phase) -> list[int]:
    elsewhere = {*plan.layout.tables, *(new.number for new in phase.makes)}
    return [number for number in phase.uses if number not in elsewhere]


def _outputs(phase: Phase) -> list[NewBuffer]:
    return [new for new in phase.makes if new.number not in phase.frees]


@functools.lru_cache(1024)
def _band_plan(signature: str, width: int, bands: int = 1) -> Plan:
    shape = bands * _BAND_ROWS, width
    return Plan(Signature.from_json(signature), shape, engine.CPU, 0, traced=True)


@functools.lru_cache(1024)
def _size_bounds(signature: str, width: int) -> list[tuple[int, int]]:
    """By buffer, the bytes that it gets in any case, and those that it gets for each band."""
    described = Signature.from_json(signature)
    if not is_of_experts(described.parts):
        return [(0, size) for size in _band_plan(signature, width).native.buffer_bytes]
    # Sizes are concave in the bands, but for their rounding, so any tangent bounds them. They grow
    # much more slowly once there are as many choices as experts, which each get a band of padding.
    _, weights, stack, *_ = described.parameters
    assert weights is not None
    assert stack is not None
    first = -(-stack.shape[0] // (_BAND_ROWS * weights.shape[1]))
    sizes = (_band_plan(signature, width, n).native.buffer_bytes for n in (first, first + 1))
    return [(a, b - a + _ALIGNMENT) for a, b in zip(*sizes, strict=False)]


def _traced_outputs(signature: str, shape: Sequence[int], phase: int) -> list[NewBuffer]:
    *leading, width = shape
    plan = _band_plan(signature, int(width))
    bands = (math.prod(leading) + _BAND_ROWS - 1) // _BAND_ROWS

    def scaled(new: NewBuffer) -> NewBuffer:
        if new.number >= len(plan.layout.shapes):
            fixed, per_band = _size_bounds(signature, int(width))[new.number]
            return NewBuffer.packed(new.number, (fixed + bands * per_band,), new.dtype)
        has_rows = plan.layout.shapes[new.number][:1] == (-1,)
        return (
            NewBuffer.packed(new.number, (*leading, new.shape[-1]), new.dtype) if has_rows else new
        )

    return [scaled(new) for new in _outputs([*plan.forward, *plan.backward][phase])]


@functools.lru_cache(4096)
def _prepared(
    signature: str, shape: tuple[int, ...], number: int, device: torch.device, margin: int
) -> tuple[Plan, Phase, list[int], list[int]]:
    """The real plan, its phase with outputs of their traced sizes, and its inputs and outputs."""
    plan = _real_plan(signature, shape, device, margin)
    phase = [*plan.forward, *plan.backward][number]
    traced = {new.number: new for new in _traced_outputs(signature, shape, number)}
    makes = [traced.get(new.number, new) for new in phase.makes]
    return plan, phase._replace(makes=makes), _inputs(plan, phase), list(traced)


@functools.lru_cache(1024)
def _real_plan(signature: str, shape: tuple[int, ...], device: torch.device, margin: int) -> Plan:
    return Plan(Signature.from_json(signature), shape, device, margin, traced=True)


@torch.library.impl(_LIBRARY, "phase", "CompositeExplicitAutograd")
def _run_phase(
    inputs: list[Tensor], key: Tensor, signature: str, shape: list[int], number: int
) -> list[Any]:
    runner, device = Keyed.find(key), inputs[0].device
    runner.scaling.start()
    plan, phase, given, made = _prepared(
        signature, tuple(shape), number, device, runner.scaling.margin
    )
    buffers: Buffers = [None] * plan.buffer_count
    for index, tensor in zip(given, inputs, strict=True):
        buffers[index] = tensor
    runner.launch(plan, [phase], buffers)
    return [buffers[index] for index in made]


@torch.library.register_fake("fp8d::phase", lib=_LIBRARY)  # type: ignore[untyped-decorator]
def _(
    inputs: list[Tensor], key: Tensor, signature: str, shape: list[int], number: int
) -> list[Tensor]:
    outputs = _traced_outputs(signature, shape, number)
    return [inputs[0].new_empty(new.shape, dtype=new.dtype) for new in outputs]
