"""A block's passes for one shape of input: the engine's plan, and when each buffer is needed."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

import fp8d_engine
from fp8d.torch._local import engine
from fp8d.torch._local.experts_layout import ExpertsLayout
from fp8d.torch._local.layout import Layout
from fp8d.torch._local.signature import DTYPES, Signature, is_of_experts

# By number, each buffer that exists just now.
Buffers: TypeAlias = list[Tensor | None]


class NewBuffer(NamedTuple):
    number: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def packed(number: int, shape: Sequence[int], dtype: torch.dtype) -> NewBuffer:
        strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        return NewBuffer(number, tuple(shape), strides, dtype)


class Phase(NamedTuple):
    """Launches that need the same buffers. Between two phases, memory goes back to PyTorch."""

    number: int
    uses: list[int]
    makes: list[NewBuffer]
    frees: list[int]


class Plan:
    """Immutable. It raises ValueError if the block's parts do not fit together.

    If `traced`, the buffers that pass between its phases are the same for any number of rows.

    Attributes:
        outputs: Picks the result from the buffers: a tensor, or a tuple of several.
        saved: The buffers that pass from the forward phases to the backward ones.
        is_empty: Whether the input has no rows. Nothing is launched then, and results are zero.
    """

    def __init__(
        self,
        signature: Signature,
        shape: Sequence[int],
        device: torch.device,
        margin: int,
        traced: bool = False,
    ) -> None:
        *self._leading, width = shape
        rows = math.prod(self._leading)
        self.device, self.is_empty = device, rows == 0
        kind = ExpertsLayout if is_of_experts(signature.parts) else Layout
        self.layout = layout = kind(signature, rows or 1, width, margin)
        self.native = fp8d_engine.Plan(engine.open_device(device), layout.block, traced)
        self._sizes, uses = self.native.buffer_bytes, self.native.uses
        self.buffer_count = len(self._sizes)

        self.outputs = operator.itemgetter(*layout.outputs)
        results = {*layout.outputs, *(g for g in layout.gradients if g is not None)}
        made = results - {0, *layout.grad_outputs} | {*range(len(layout.shapes), self.buffer_count)}
        kept = results - {0} | {*layout.tables}
        first = {n: i for i, used in reversed(list(enumerate(uses))) for n in used}
        last = {n: i for i, used in enumerate(uses) for n in used}
        phases = [
            Phase(
                i,
                used,
                [self._new_buffer(n) for n in used if n in made and first[n] == i],
                [n for n in used if last[n] == i and n not in kept],
            )
            for i, used in enumerate(uses)
        ]
        split = self.native.forward_phases
        self.forward, self.backward = phases[:split], phases[split:]
        given = range(len(layout.gradients))
        before = {*given, *(n for n in made if first[n] < split)}
        self.saved = sorted(n for n in before if last.get(n, 0) >= split)

    def packed(self, number: int, tensor: Tensor) -> Tensor:
        """A copy that is laid out as the plan needs."""
        if number in self.layout.tables:  # What the casts record would go to the copy.
            raise ValueError("its rows of the scaling table are unaligned")
        matrices = self.layout.matrices
        if number < len(matrices) and matrices[number].column_major:
            return tensor.t().clone(memory_format=torch.contiguous_format).t()
        return tensor.clone(memory_format=torch.contiguous_format)

    def zeros(self, number: int) -> Tensor:
        _, shape, _, dtype = self._new_buffer(number)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def _new_buffer(self, number: int) -> NewBuffer:
        if number >= len(self.layout.shapes):
            return NewBuffer.packed(number, (self._sizes[number],), torch.uint8)
        shape = self.layout.shapes[number]
        if shape[:1] == (-1,):
            shape = (*self._leading, shape[-1])
        return NewBuffer.packed(number, shape, DTYPES[self.layout.matrices[number].dtype])
