"""Descriptions of the work that the native module plans."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

# What `torch.utils.dlpack.to_dlpack` returns. The engine borrows the tensor, and does not take it.
Capsule: TypeAlias = Any


class Matrix(NamedTuple):
    """A tensor with no gaps, whose leading dimensions are folded into rows."""

    dtype: str
    """One of "fp32", "bf16", "fp16" and "e4m3"."""
    rows: int
    cols: int
    column_major: bool = False


class Options(NamedTuple):
    """A layer's recipe. An option that is None is as the recipe says."""

    recipe: str
    delayed_input: bool | None = None
    delayed_weight: bool | None = None
    delayed_grad_output: bool | None = None
    fast_output: bool | None = None
    fast_grad_input: bool | None = None
    fast_grad_weight: bool | None = None
    guard: bool | None = None


# In a block's parts, each tensor is an index into `Block.tensors`, and None if there is none.


class Layer(NamedTuple):
    options: Options
    scaling: int
    """The three rows of a History's table for its input, its weight and its output's gradient."""
    weight: int
    weight_scale_inv: int | None = None
    """For a weight that is E4M3 already."""
    bias: int | None = None
    grad_weight: int | None = None
    grad_bias: int | None = None
    is_sibling: bool = False
    """Whether it reads the input of the layer before it, and so shares that cast."""
    casts_input_again: bool = False
    """Saves what its input is computed from, and not the input's cast."""
    weight_group: tuple[int, int] = (0, 0)
    """The rows and columns that share an entry of `weight_scale_inv`; 0 stands for all."""
    adapter_a: int | None = None
    """[rank, K]. The output gets `adapter_scale` * X * A^T * B^T too, in bf16."""
    adapter_b: int | None = None
    adapter_scale: float = 1
    grad_adapter_a: int | None = None
    grad_adapter_b: int | None = None


class Norm(NamedTuple):
    producer: str
    """Either "layer_norm" or "rms_norm"."""
    eps: float
    residual_from: int | None = None
    """The index of an earlier part, a norm whose input is added to this one's."""
    weight: int | None = None
    bias: int | None = None
    grad_weight: int | None = None
    grad_bias: int | None = None


class SwiGLU(NamedTuple):
    producer: str = "swiglu"


class Activation(NamedTuple):
    """Of the layer before it. After two siblings, it is of the first, times the second."""

    activation: str
    """One of "silu", "gelu" and "gelu_tanh"."""


class Block(NamedTuple):
    tensors: Sequence[Matrix]
    parts: Sequence[Layer | Norm | SwiGLU | Activation]
    dtype: str
    """Of what passes between the parts."""
    input: int
    outputs: Sequence[int]
    """One for each of the siblings that end it."""
    residual: int | None
    """It is added to the last layer's output."""
    grad_outputs: Sequence[int]
    """Empty for a block with no backward pass."""
    grad_input: int | None
    grad_residual: int | None
    """It is added to the input's gradient, by a norm that starts the block."""
    records: bool
    """False leaves the forward pass's amaxes for the backward pass to record."""
    margin: int


class StackedLayer(NamedTuple):
    """One of the two layers of every expert."""

    scaling: int
    """As a Layer's, for one expert after another."""
    weight: int
    """[experts * N, K]."""
    weight_scale_inv: int | None = None
    """For a weight that is E4M3 already: [experts], or blockwise [experts, N / 128, K / 128]."""
    grad_weight: int | None = None


class Experts(NamedTuple):
    """The block of core/experts.h. What it has in common with a Block means the same."""

    tensors: Sequence[Matrix]
    options: Options
    activation: str
    experts: int
    gate_up: StackedLayer
    down: StackedLayer
    input: int
    choices: int
    """The bytes of each token's experts, as int64: [tokens, 8 * top_k]."""
    weights: int
    """The router's: [tokens, top_k]."""
    output: int
    grad_output: int | None
    """None for a block with no backward pass."""
    grad_input: int | None
    grad_weights: int | None
    records: bool
    margin: int


class GroupedProducts(NamedTuple):
    """One StackedLayer's products, to time them. Its phases are the casts, Y, dX and dW.

    `output` and `grad_input` get the rows of kernels/grouped.h: each expert's start on a multiple
    of 128, and there is room for ceil(choices / 128) + min(experts, choices) such bands.
    """

    tensors: Sequence[Matrix]
    options: Options
    experts: int
    choices: int
    weights: int
    input: int
    weight: int
    grad_output: int
    output: int
    grad_input: int
    grad_weight: int


class Heads(NamedTuple):
    """RoPE's q or k. Each of the first three is [batch, heads, tokens, size]."""

    input: Capsule
    """A backward pass needs it only for a norm."""
    rotated: Capsule
    """Forward, the result. Backward, the result's gradient."""
    grad_input: Capsule = None
    weight: Capsule = None
    """With one, each head goes through an RMSNorm first."""
    eps: float = 0
    grad_weight: Capsule = None
    scratch: Capsule = None
    """`rope_scratch_floats` fp32 values, for `grad_weight`."""


class Cast(NamedTuple):
    """One cast to E4M3, of contiguous tensors. An input that is FP8 is widened to `output`."""

    input: Capsule
    zeroed: Capsule = None
    """`zeroed_bytes` bytes. A tensor-wide cast leaves its amax in the first four."""
    group: tuple[int, int] = (0, 0)
    """The rows and columns that share a scale; 0 stands for all."""
    tensor_scale: float = 0
    stored_scale: Capsule = None
    """Two fp32 values, of which the first is the scale. With neither scale, it is dynamic."""
    producer: str = "none"
    eps: float = 1e-5
    second: Capsule = None
    weight: Capsule = None
    bias: Capsule = None
    moments: Capsule = None
    """A norm's scratch memory: 16 bytes a row."""
    data: Capsule = None
    transposed: Capsule = None
    scale: Capsule = None
    scale_inv: Capsule = None
    amax: Capsule = None
    e8m0: Capsule = None
    output: Capsule = None
    pow2: bool = False
