"""The exact values of FP8 and E8M0 bytes."""

import numpy as np
from numpy.typing import NDArray

from fp8d._tensors import E4M3, E5M2, HostTensor, Tensor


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
