"""What casts and backward passes return."""

from __future__ import annotations

import sys
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from fp8d._tensors.formats import decode, spread
from fp8d._tensors.frameworks import Array, Framework, framework_of, load, outside_of_modes
from fp8d._tensors.types import FP32, PAYLOADS, Shape, Tensor, float_type, fold


@dataclass(frozen=True)
class Statistics:
    """What a cast lost."""

    flushed_share: float
    """The share of elements that were not zero and became zero."""
    clipped_share: float
    sqnr_db: float
    """Signal to quantization noise; infinite if the cast was exact."""


class TensorScale(NamedTuple):
    """A whole tensor's amax and dynamic scale. The floats are exact FP32 values."""

    amax: float
    scale: float
    scale_inv: float
    nonfinite: int


class Parameters(NamedTuple):
    """A layer's or a norm's weight and bias, or their gradients; None for what it lacks."""

    weight: Array
    bias: Array


class Gradients(NamedTuple):
    """dX, dW and db; None for each that was skipped or accumulated, or that the layer lacks."""

    input: Array
    weight: Array
    bias: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantized:
    """A tensor after its cast. Its arrays are of the input's kind, and belong to the caller.

    Payloads are uint8 in NumPy and float8 in PyTorch. `scale`, `scale_inv` and `amax` are FP32:
    0-d for granularity "tensor", and otherwise [groups down, groups across].

    A PyTorch tensor takes microseconds to make, so each is made when its field is first read.
    """

    format: str
    granularity: str
    shape: Shape
    """Of the values that were cast."""
    scale: Array
    """payload = value * scale."""
    scale_inv: Array
    """value = payload * scale_inv."""
    amax: Array
    data: Array = None
    """The row-major payload; None for layout "transposed"."""
    transposed: Array = None
    """The payload as [columns, rows]; None for layout "row_major"."""
    e8m0: Array = None
    """The scale bytes of granularity "mx"."""
    residual_sum: Array = None
    """input + residual, if a norm had a residual."""
    nonfinite: int = 0
    clipped: int = 0
    recast: bool = False
    """The guard cast it again, so `scale` is the dynamic one."""
    statistics: Statistics | None = None

    def __copy__(self) -> Quantized:
        return replace(self)

    def __getstate__(self) -> dict[str, object]:
        # PyTorch pickles an FP8 tensor, but cannot load it again. So such a tensor goes as bytes.
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        torch, types = sys.modules.get("torch"), {}
        for name, value in state.items():
            if torch and isinstance(value, torch.Tensor) and value.element_size() == 1:
                state[name], types[name] = value.view(torch.uint8), value.dtype
        return state | {"_types": types} if types else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name, dtype in vars(self).pop("_types", {}).items():
            vars(self)[name] = state[name].view(dtype)

    def dequantize(self, dtype: object = "fp32") -> Array:
        """payload * scale_inv, rounded once to `dtype`: the server's result, computed locally."""
        result_type = float_type(dtype)
        payload, framework = load_payload(self, "tensor")
        scale_inv = load(self.scale_inv, "scale_inv", [FP32]).host().array
        values = decode(payload.host())
        if values.size:
            with np.errstate(over="ignore", under="ignore", invalid="ignore"):
                values *= spread(scale_inv, self.shape, self.granularity)
        return framework.narrow(values.reshape(self.shape), result_type)


class _OnFirstUse:
    """Makes the view for a field that a cast has left out of a `Quantized`'s dict.

    The dict has instead the shared memory of a payload, as "_data" or "_transposed", and in
    "_scalars" what `Framework.scalars` gave for its batch, and its column there.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, quantized: Quantized | None, _: object = None) -> Array:
        if quantized is None:
            return None
        name, known = self._name, vars(quantized)
        if name not in _SCALARS and f"_{name}" not in known:
            return None
        # Of two threads' views, both return the first.
        return known.setdefault(name, outside_of_modes(lambda: self._view(quantized)))

    def _view(self, quantized: Quantized) -> Array:
        name, known = self._name, vars(quantized)
        if name in _SCALARS:
            make, column = known["_scalars"]
            return make(_SCALARS.index(name), column)
        framework, dtype = known["_framework"], PAYLOADS[quantized.format]
        shape = quantized.shape if name == "data" else fold(quantized.shape)[::-1]
        return framework.export(known[f"_{name}"].view(framework, dtype, shape))


_SCALARS = "scale", "scale_inv", "amax"
for _name in "data", "transposed", *_SCALARS:
    setattr(Quantized, _name, _OnFirstUse(_name))


def load_payload(quantized: Quantized, label: str) -> tuple[Tensor, Framework]:
    """The payload as [rows, columns], from whichever layout there is."""
    row_major = quantized.data is not None
    stored = quantized.data if row_major else quantized.transposed
    payload = load(stored, label, [PAYLOADS[quantized.format]])
    matrix = payload.reshape(fold(payload.shape)) if row_major else payload.transposed()
    return matrix, framework_of(stored, label)
