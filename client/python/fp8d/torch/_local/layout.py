"""How the engine is told of a signature."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch

import fp8d_engine
from fp8d.torch._local.signature import Signature
from fp8d.torch._steps import OPERANDS

_Part: TypeAlias = (
    fp8d_engine.Layer | fp8d_engine.Norm | fp8d_engine.SwiGLU | fp8d_engine.Activation
)
# By the number of dimensions of a frozen weight's scales.
_GROUPS = (0, 0), (1, 0), (128, 128)


class Layout:
    """Numbers a signature's tensors, and describes the block to the engine.

    The input is tensor 0, and the parameters follow.

    Attributes:
        shapes: Of each tensor; -1 first stands for the input's leading dimensions.
        gradients: For the input and each parameter, its gradient's number, if it gets one.
        outputs, grad_outputs: The results' numbers, and their gradients' if they have any.
        last_layers: For each output but a passed input, the numbers of its last layer's tensors.
        scales: By an FP8 weight's number, that of its inverse scale.
        tables: For each layer, the number of its rows of the scaling table.
    """

    def __init__(self, signature: Signature, rows: int, width: int, margin: int) -> None:
        self._signature, self._rows = signature, rows
        self.matrices: list[fp8d_engine.Matrix] = []
        self.shapes: list[tuple[int, ...]] = []
        self.scales: dict[int, int] = {}
        self.tables: list[int] = []
        self._add(signature.input_dtype, (-1, width))
        for p in signature.parameters:
            if p is None:
                self._add("fp32", (0,))
            else:
                self._add("e4m3" if p.is_fp8 else p.dtype, tuple(p.shape), p.column_major)
        self.gradients = [
            self._gradient(signature.input_trainable, signature.input_dtype, (-1, width))
        ]
        self.block = self._describe(signature, width, margin)

    def _describe(
        self, signature: Signature, width: int, margin: int
    ) -> fp8d_engine.Block | fp8d_engine.Experts:
        """Numbers the remaining tensors."""
        described = json.loads(signature.parts)
        end = described.pop()[0] if described[-1][0] in ("add", "add_input", "pass") else None
        residual = {"add_input": 0, "add": len(signature.parameters)}.get(end or "")
        for p in signature.parameters[: -1 if end == "add" else None]:
            self.gradients.append(p and self._gradient(p.trainable, p.dtype, p.shape))
        numbers = iter(range(1, len(self.gradients)))
        parts = [self._part(numbers, *part) for part in described]

        dtype = signature.dtype if residual is None else self.matrices[residual].dtype
        shapes = [(-1, cols) for cols in self._output_widths(parts, width)]
        self.outputs = [self._add(dtype, shape) for shape in shapes]
        self.grad_outputs = [self._add(dtype, s) for s in shapes if signature.differentiable]
        layers = [part for part in parts if isinstance(part, fp8d_engine.Layer)][-len(shapes) :]
        self.last_layers = [range(p.weight, (p.adapter_b or p.weight + 1) + 1) for p in layers]
        block = fp8d_engine.Block(
            self.matrices,
            parts,
            signature.dtype,
            0,
            tuple(self.outputs),
            residual,
            tuple(self.grad_outputs),
            self.gradients[0],
            None,
            signature.records,
            margin,
        )
        if end == "pass":
            self.outputs.append(0)
            self.grad_outputs.append(self._add(signature.input_dtype, (-1, width)))
        if end == "add":
            self.gradients += self.grad_outputs
        elif end and self.grad_outputs:
            block = block._replace(grad_residual=self.grad_outputs[-1])
        return block

    def _output_widths(self, parts: Sequence[_Part], width: int) -> list[int]:
        widths = [width]
        for part in parts:
            if isinstance(part, fp8d_engine.Layer):
                widths = [*widths * part.is_sibling, self.matrices[part.weight].rows]
            else:
                widths = [widths[0] // 2 if isinstance(part, fp8d_engine.SwiGLU) else widths[0]]
        return widths

    def _add(self, dtype: str, shape: Sequence[int], column_major: bool = False) -> int:
        *leading, cols = shape or (1,)
        rows = self._rows if leading == [-1] else torch.Size(leading).numel()
        self.matrices.append(fp8d_engine.Matrix(dtype, rows, cols, column_major))
        self.shapes.append(tuple(shape))
        return len(self.shapes) - 1

    def _gradient(self, wanted: bool, dtype: str, shape: Sequence[int]) -> int | None:
        return self._add(dtype, shape) if wanted and self._signature.differentiable else None

    def _part(self, numbers: Iterator[int], kind: str, *fields: Any) -> _Part:
        if kind == "activation":
            return fp8d_engine.Activation(*fields)
        if kind == "swiglu":
            return fp8d_engine.SwiGLU()
        first, second = next(numbers), next(numbers)
        weight, bias = self._signature.parameters[first - 1 : second]
        tensors: dict[str, Any] = {
            "weight": weight and first,
            "bias": bias and second,
            "grad_weight": self.gradients[first],
            "grad_bias": self.gradients[second],
        }
        if kind == "norm":
            return fp8d_engine.Norm(*fields, **tensors)
        if weight is None or len(weight.shape) != 2:
            raise ValueError("its weight must be a matrix")
        options = fp8d_engine.Options(*fields[0])
        if weight.dtype == "e4m3":
            if (scales := next(numbers, None)) is None:
                raise ValueError("its weight is uint8, but must be float32, bfloat16 or float16")
            tensors["weight_scale_inv"] = scales
            tensors["weight_group"] = _GROUPS[len(self.shapes[scales])]
        if fields[1:]:
            a, b = next(numbers), next(numbers)
            tensors |= {"adapter_a": a, "adapter_b": b, "adapter_scale": fields[1]}
            tensors |= {"grad_adapter_a": self.gradients[a], "grad_adapter_b": self.gradients[b]}
        if not weight.trainable:  # As on the server, which casts such a weight once.
            options = options._replace(delayed_weight=False)
        if weight.is_fp8:
            tensors["weight_scale_inv"] = self.scales[first] = self._add("fp32", (1,))
        self.tables.append(self._add("e4m3", (len(OPERANDS), fp8d_engine.ROW_BYTES)))
        tensors |= {"is_sibling": kind == "sibling", "casts_input_again": kind != "layer"}
        return fp8d_engine.Layer(options, self.tables[-1], **tensors)
