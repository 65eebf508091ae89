"""Chains of layers, norms and SwiGLUs that run in one round trip each way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from fp8d._calls.chain import Chain, layer_output, wrong_gradient
from fp8d._calls.linear import Linear
from fp8d._calls.passes import BlockProducer, Forward
from fp8d._calls.producers import load_norm, load_swiglu
from fp8d._errors import InvalidArgumentError
from fp8d._info import LayerInfo
from fp8d._producers import BLOCK_INPUT, LayerNorm, RMSNorm, SwiGLU
from fp8d._recovery.handles import KeptPass
from fp8d._recovery.session_failover import SessionFailover
from fp8d._results import Parameters
from fp8d._tensors.frameworks import Array, Framework, TensorLike
from fp8d._tensors.types import DType, Spec, Tensor, fold

Part: TypeAlias = Linear | LayerNorm | RMSNorm | SwiGLU


@dataclass(frozen=True, eq=False)
class BlockGradients:
    """`gradients[part]` has the gradients of a layer's or a norm's weight and bias."""

    input: Array
    parts: Mapping[Part, Parameters]

    def __getitem__(self, part: Part) -> Parameters:
        return self.parts[part]


class Block(Chain):
    """Made by `Session.block`. Its intermediates have the input's type and stay on the server.

    Each forward pass reads the norms' weights anew, so an update in place takes effect.
    """

    _IS_BLOCK = True

    def __init__(self, failover: SessionFailover, parts: Sequence[Part]) -> None:
        _check(parts, failover.session.id)
        self.parts = tuple(parts)
        self._layers = [part for part in parts if isinstance(part, Linear)]
        self._labels = [_label(index, part) for index, part in enumerate(parts)]
        names = [layer.name for layer in self._layers]
        super().__init__(failover, failover.recovery_state.new_handles("the block"), names)

    def forward(
        self, x: TensorLike, *, record: bool = True, keep: bool = True, handle: str | None = None
    ) -> Array:
        """As `Linear.forward`."""
        return self._forward(x, None, record, keep, handle)

    def backward(
        self,
        dy: TensorLike,
        *,
        handle: str | None = None,
        accumulate: bool = False,
        grad_input: bool = True,
        grad_weight: bool = True,
        grad_dtype: object = None,
    ) -> BlockGradients:
        """As `Linear.backward`, for every layer. Norms' gradients are always returned, in FP32."""
        dx, pairs, _ = self._backward(dy, handle, accumulate, grad_input, grad_weight, grad_dtype)
        parts = zip(self.parts, pairs, strict=True)
        return BlockGradients(dx, {part: p for part, p in parts if not isinstance(part, SwiGLU)})

    def __repr__(self) -> str:
        return f"<fp8d.Block of {', '.join(map(_name, self.parts))}>"

    def _layer_infos(self) -> list[LayerInfo]:
        return [layer.info for layer in self._layers]

    def _new_forward(
        self, source: Tensor, dtype: DType, handle: str, framework: Framework, record: bool
    ) -> Forward:
        first, spec, widths = self.parts[0], source.spec, []
        sent: list[str | BlockProducer] = []
        for part, label in zip(self.parts, self._labels, strict=True):
            if isinstance(part, Linear):
                sent.append(part.name)
                spec = layer_output(part.info, spec, dtype)
            else:
                sent.append(loaded := _load(part, spec, source.spec, label))
                spec = Spec(dtype, loaded.producer.result_shape(spec.shape))
            widths.append(fold(spec.shape)[1])
        kept = KeptPass(handle, source.spec, spec, widths, isinstance(first, LayerNorm | RMSNorm))
        source = source if isinstance(first, Linear) else source.row_major()
        return Forward(sent, source, kept, framework, record)

    def _checked_gradient(self, output: Spec, grad: Tensor) -> Tensor:
        """A layer takes a gradient of any type and layout; a norm or a SwiGLU takes its input's."""
        is_layer = isinstance(self.parts[-1], Linear)
        if grad.shape != output.shape or not (is_layer or grad.dtype is output.dtype):
            raise wrong_gradient(self._labels[-1], output, grad)
        return grad if is_layer else grad.row_major()


def _load(
    part: LayerNorm | RMSNorm | SwiGLU, given: Spec, source: Spec, label: str
) -> BlockProducer:
    if isinstance(part, SwiGLU):
        return BlockProducer(load_swiglu(part, given, label), False)
    if part.residual is None:
        return BlockProducer(load_norm(part, given, label), False)
    # BLOCK_INPUT is no tensor, so the norm is loaded without it.
    producer = load_norm(replace(part, residual=None), given, label)
    if given != source:
        raise InvalidArgumentError(f"{label}: the residual is {source}, but the input is {given}")
    return BlockProducer(producer, True)


def _name(part: object) -> str:
    return f'layer "{part.name}"' if isinstance(part, Linear) else type(part).__name__


def _label(index: int, part: object) -> str:
    return f"part {index} of the block ({_name(part)})"


def _check(parts: Sequence[object], session_id: str) -> None:
    if not parts:
        raise InvalidArgumentError("a block needs at least one part")
    for index, part in enumerate(parts):
        if fault := _fault(part, parts[:index], session_id):
            raise InvalidArgumentError(f"{_label(index, part)}: {fault}")


def _fault(part: object, before: Sequence[object], session_id: str) -> str | None:
    """Why `part` cannot follow these parts, if it cannot."""
    twice = "it appears twice, and each part has one gradient"
    if isinstance(part, Linear):
        if part.session_id != session_id:
            return "it belongs to another session"
        return twice if _name(part) in map(_name, before) else None
    if isinstance(part, SwiGLU):
        if part.up is not None:
            return "a block cannot take up; stack the gate's and up's weights in one layer"
        return None
    if not isinstance(part, LayerNorm | RMSNorm):
        return "expected an fp8d.Linear, LayerNorm, RMSNorm or SwiGLU"
    if part in before:
        return twice
    if part.residual is None:
        return None
    if part.residual is not BLOCK_INPUT:
        return "a residual in a block must be fp8d.BLOCK_INPUT"
    # On the server a residual is an earlier norm's input, which only one part may add.
    if not before or not isinstance(before[0], LayerNorm | RMSNorm):
        return "a residual needs another norm as the block's first part"
    if any(getattr(earlier, "residual", None) is not None for earlier in before):
        return "a block can have only one residual"
    return None
