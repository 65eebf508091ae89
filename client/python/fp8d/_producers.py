"""Operations that the server fuses into a cast. Each computes in FP32 and rounds only once."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from fp8d._tensors.frameworks import TensorLike


class BlockInput(enum.Enum):
    """As a norm's `residual` in a block, `fp8d.BLOCK_INPUT` stands for each forward's input."""

    BLOCK_INPUT = enum.auto()


BLOCK_INPUT = BlockInput.BLOCK_INPUT


@dataclass(frozen=True, eq=False)
class LayerNorm:
    """Casts layer_norm(input + residual) * weight + bias, along the last dimension."""

    weight: TensorLike | None = None
    bias: TensorLike | None = None
    eps: float = 1e-5
    residual: TensorLike | BlockInput | None = None


@dataclass(frozen=True, eq=False)
class RMSNorm:
    """Casts rms_norm(input + residual) * weight + bias, along the last dimension."""

    weight: TensorLike | None = None
    eps: float = 1e-5
    bias: TensorLike | None = None
    residual: TensorLike | BlockInput | None = None


@dataclass(frozen=True, eq=False)
class SwiGLU:
    """Casts silu(input) * up. Without `up`, each input row holds the gate and then `up`."""

    up: TensorLike | None = None
