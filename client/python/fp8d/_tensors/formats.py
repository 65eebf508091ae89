"""The exact values of FP8 and E8M0 bytes, and the groups of elements that share a scale."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8d._tensors.types import E4M3, E5M2, HostTensor, Shape, Tensor, fold


def _e4m3_values() -> NDArray[np.float32]:
    codes = np.arange(128)
    exponent, mantissa = codes >> 3, codes & 7
    significand = np.where(exponent > 0, 8 + mantissa, mantissa)
    positive = np.ldexp(significand.astype(np.float32), np.maximum(exponent, 1) - 10)
    positive[0x7F] = np.nan
    return np.concatenate([positive, -positive])


def _e5m2_values() -> NDArray[np.float32]:
    """E5M2 is the upper byte of FP16."""
    with np.errstate(invalid="ignore"):
        return (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32)


_VALUES = {E4M3: _e4m3_values(), E5M2: _e5m2_values()}
with np.errstate(over="ignore"):
    _MX_SCALES = np.ldexp(np.float32(1), 127 - np.arange(256, dtype=np.int32))
    _MX_INVERSES = np.ldexp(np.float32(1), np.arange(256, dtype=np.int32) - 127)


def decode(payload: HostTensor) -> NDArray[np.float32]:
    """The values of a payload of rank 1 or more, as a new row-major array."""
    return np.ascontiguousarray(_VALUES[payload.dtype][payload.array])


def mx_scales(e8m0: Tensor) -> tuple[Tensor, Tensor]:
    """The scale 2^(127 - b) and its inverse; FP32 holds both exactly."""
    return e8m0.look_up(_MX_SCALES), e8m0.look_up(_MX_INVERSES)


# A group's height and width; None spans the matrix.
GROUP_SHAPES: dict[str, tuple[int | None, int | None]] = {
    "tensor": (None, None),
    "row": (1, None),
    "column": (None, 1),
    "1x128": (1, 128),
    "128x1": (128, 1),
    "128x128": (128, 128),
    "mx": (1, 32),
}


def table_shape(shape: Shape, granularity: str) -> tuple[int, int]:
    """The groups down and across a tensor of `shape`."""
    (rows, columns), (height, width) = fold(shape), GROUP_SHAPES[granularity]
    return -(-rows // height) if height else 1, -(-columns // width) if width else 1


def spread(table: NDArray[Any], shape: Shape, granularity: str) -> NDArray[Any]:
    """Repeats one value a group until it broadcasts against the folded matrix."""
    (rows, columns), (height, width) = fold(shape), GROUP_SHAPES[granularity]
    table = table.reshape(table_shape(shape, granularity))
    if height and height > 1:
        table = table.repeat(height, axis=0)[:rows]
    if width and width > 1:
        table = table.repeat(width, axis=1)[:, :columns]
    return table
