"""Chains of layers, norms and SwiGLUs that run in one round trip each way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from fp8d._calls.chain import Chain, Plan, layer_output
from fp8d._calls.linear import Linear
from fp8d._calls.producers import Producer, load_norm, load_swiglu
from fp8d._errors import InvalidArgumentError
from fp8d._producers import BLOCK_INPUT, LayerNorm, RMSNorm, SwiGLU
from fp8d._recovery.handles import KeptPass
from fp8d._recovery.session_failover import SessionFailover
from fp8d._results import Parameters
from fp8d._tensors.frameworks import Array, TensorLike
from fp8d._tensors.types import DType, Spec, Tensor, fold
from fp8d._transport.tensor_codec import TensorCodec
from fp8d.v1 import layer_pb2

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
        if not parts:
            raise InvalidArgumentError("a block needs at least one part")
        self._labels = [f"part {i} of the block ({_name(part)})" for i, part in enumerate(parts)]
        for index, part in enumerate(parts):
            if fault := _fault(part, parts[:index], failover.session.id):
                raise InvalidArgumentError(f"{self._labels[index]}: {fault}")
        self.parts = tuple(parts)
        self._layers = [part for part in parts if isinstance(part, Linear)]
        names = [layer.name for layer in self._layers]
        super().__init__(failover, failover.recovery_state.new_handles("the block"), names)

    def forward(
        self, x: TensorLike, *, record: bool = True, keep: bool = True, handle: str | None = None
    ) -> Array:
        """As `Linear.forward`."""
        return self._forward(self._plan, x, None, record, keep, handle)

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
        layers = [layer.info for layer in self._layers]
        options = grad_input, grad_weight, grad_dtype
        dx, pairs, _ = self._backward(layers, dy, handle, accumulate, *options)
        parts = zip(self.parts, pairs, strict=True)
        return BlockGradients(dx, {part: p for part, p in parts if not isinstance(part, SwiGLU)})

    def __repr__(self) -> str:
        return f"<fp8d.Block of {', '.join(map(_name, self.parts))}>"

    def _plan(self, source: Tensor, dtype: DType) -> Plan:
        first, spec, widths = self.parts[0], source.spec, []
        producers: dict[int, Producer] = {}
        for index, (part, label) in enumerate(zip(self.parts, self._labels, strict=True)):
            if isinstance(part, Linear):
                spec = layer_output(part.info, spec, dtype)
            else:
                producers[index] = _load(part, spec, source.spec, label)
                spec = Spec(dtype, producers[index].result_shape(spec.shape))
            widths.append(fold(spec.shape)[1])

        def write(request: layer_pb2.ForwardRequest, codec: TensorCodec) -> None:
            (codec.put if isinstance(first, Linear) else codec.put_rows)(source, request.input)
            for index, part in enumerate(self.parts):
                if isinstance(part, Linear):
                    request.block.add(layer=part.name)
                else:
                    adds_input = getattr(part, "residual", None) is BLOCK_INPUT
                    message = request.block.add(residual_from=0 if adds_input else None)
                    producers[index].write(message, codec)

        ends = isinstance(first, LayerNorm | RMSNorm), not isinstance(self.parts[-1], Linear)
        return KeptPass(source.spec, spec, widths, self._labels[-1], *ends), write


def _load(part: LayerNorm | RMSNorm | SwiGLU, given: Spec, source: Spec, label: str) -> Producer:
    if isinstance(part, SwiGLU):
        return load_swiglu(part, given, label)
    if part.residual is None:
        return load_norm(part, given, label)
    # BLOCK_INPUT is no tensor, so the norm is loaded without it.
    producer = load_norm(replace(part, residual=None), given, label)
    if given != source:
        raise InvalidArgumentError(f"{label}: the residual is {source}, but the input is {given}")
    return producer


def _name(part: object) -> str:
    return f'layer "{part.name}"' if isinstance(part, Linear) else type(part).__name__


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
