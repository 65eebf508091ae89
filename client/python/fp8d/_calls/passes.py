"""Forward and Backward as transport items, for a layer, a block or experts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from fp8d._calls.producers import Producer
from fp8d._recovery.handles import KeptPass
from fp8d._tensors.frameworks import Framework
from fp8d._tensors.types import FP32, Spec, Tensor
from fp8d._transport.tensor_codec import ITEM_OVERHEAD, Item, TensorCodec, inline_bytes
from fp8d.v1 import layer_pb2, run_pb2

_Result = TypeVar("_Result")

# A weight's and a bias's gradient.
Pair: TypeAlias = Sequence[Tensor | None]


def _bytes(*specs: Spec) -> int:
    return sum(inline_bytes(spec.dtype, spec.shape) for spec in specs)


class BlockProducer(NamedTuple):
    """A norm or a SwiGLU in a block, with its operands as of this pass."""

    producer: Producer
    # Whether the block's input is its residual.
    adds_input: bool


class Routing(NamedTuple):
    """What a forward pass of experts has beside its input."""

    activation: layer_pb2.Activation
    # As int64.
    choices: bytes
    weights: Tensor


@dataclass(slots=True)
class Forward:
    # A layer's name, or a block's parts with each layer as its name. With `routing`, two stacks.
    target: str | Sequence[str | BlockProducer]
    source: Tensor
    kept: KeptPass
    framework: Framework
    record: bool
    weight_ids: Sequence[int] = ()
    sample_health: bool = False
    routing: Routing | None = None

    def sizes(self) -> tuple[int, int]:
        sent = ITEM_OVERHEAD + len(self.kept.handle.encode()) + _bytes(self.source.spec)
        if self.routing:
            sent += len(self.routing.choices) + _bytes(self.routing.weights.spec)
        for part in [self.target] if isinstance(self.target, str) else self.target:
            if isinstance(part, str):
                sent += ITEM_OVERHEAD + len(part.encode())
            else:
                sent += ITEM_OVERHEAD + _bytes(*(t.spec for t in part.producer.operands.values()))
        return sent, ITEM_OVERHEAD * len(self.kept.widths) + _bytes(self.kept.output)

    def write(self, request: layer_pb2.ForwardRequest, codec: TensorCodec) -> None:
        request.output_dtype = self.kept.output.dtype.number
        request.keep_as, request.read_only = self.kept.handle, not self.record
        request.weight_ids.extend(self.weight_ids)
        request.sample_health = self.sample_health
        codec.put(self.source, request.input)
        if routing := self.routing:
            experts = request.experts
            experts.gate_up, experts.down = map(str, self.target)
            experts.activation, experts.choices = routing.activation, routing.choices
            codec.note_inline(len(routing.choices))
            codec.put(routing.weights, experts.router_weights)
        elif isinstance(self.target, str):
            request.layer = self.target
        else:
            for part in self.target:
                _write_part(part, request.block.add(), codec)
        codec.reserve(request.output_to, self.framework, self.kept.output.nbytes)

    def read(
        self, response: layer_pb2.ForwardResponse, _: int, codec: TensorCodec
    ) -> tuple[layer_pb2.ForwardResponse, Tensor]:
        return response, codec.take(response.output)


def _write_part(
    part: str | BlockProducer, message: layer_pb2.BlockPart, codec: TensorCodec
) -> None:
    if isinstance(part, str):
        message.layer = part
        return
    part.producer.write(message, codec)
    if part.adds_input:
        message.residual_from = 0


class PassGradients(NamedTuple):
    # None if it was skipped.
    input: Tensor | None
    # One for a layer, and one for each part of a block.
    parts: list[Pair]
    # Only for experts.
    router_weights: Tensor | None


@dataclass(slots=True, kw_only=True)
class Backward:
    kept: KeptPass
    is_block: bool
    grad_output: Tensor
    grad_input: bool
    weight_gradient: layer_pb2.WeightGradient
    # Each layer's dW, in order; empty unless they are returned.
    grad_weights: Sequence[Spec]
    framework: Framework
    sample_health: bool = False

    def sizes(self) -> tuple[int, int]:
        kept = self.kept
        sent = ITEM_OVERHEAD + len(kept.handle.encode()) + _bytes(self.grad_output.spec)
        # A part has at most two vectors: the gradients of a norm's weight and bias.
        received = sum(ITEM_OVERHEAD + 2 * inline_bytes(FP32, (width,)) for width in kept.widths)
        received += _bytes(*self.grad_weights) + self.grad_input * _bytes(kept.input)
        if kept.router_weights:
            received += _bytes(kept.router_weights)
        return sent + ITEM_OVERHEAD * len(kept.widths), received

    def write(self, request: layer_pb2.BackwardRequest, codec: TensorCodec) -> None:
        request.handle, request.weight_gradient = self.kept.handle, self.weight_gradient
        request.sample_health = self.sample_health
        codec.put(self.grad_output, request.grad_output)
        if self.grad_input:
            codec.reserve(request.grad_input_to, self.framework, self.kept.input.nbytes)
        elif self.kept.starts_with_norm:
            # Skipping dX would skip the gradients of that norm's parameters too.
            request.grad_input_to.temporary = "dx"
        else:
            request.skip_grad_input = True
        if router := self.kept.router_weights:
            codec.reserve(request.grad_router_weights_to, self.framework, router.nbytes)
        for spec in self.grad_weights:
            if self.is_block:
                place = request.grad_weights.add(dtype=spec.dtype.number).to
            else:
                request.grad_weight_dtype, place = spec.dtype.number, request.grad_weight_to
            codec.reserve(place, self.framework, spec.nbytes)

    def read(
        self, response: layer_pb2.BackwardResponse, _: int, codec: TensorCodec
    ) -> tuple[layer_pb2.BackwardResponse, PassGradients]:
        parts: list[Pair]
        if self.is_block:
            parts = [codec.take_fields(part, "weight", "bias") for part in response.parts]
        else:
            parts = [codec.take_fields(response, "grad_weight", "grad_bias")]
        grad_input = codec.take(response.grad_input) if self.grad_input else None
        [router] = codec.take_fields(response, "grad_router_weights")
        return response, PassGradients(grad_input, parts, router)


@dataclass(slots=True)
class WithDrops(Generic[_Result]):
    """A pass in a Run that frees handles on the way."""

    # The pass's field in Operation and in OperationResult.
    kind: str
    operation: Item[Any, Any, _Result]
    drops: Sequence[str]

    def sizes(self) -> tuple[int, int]:
        sent, received = self.operation.sizes()
        drops = sum(ITEM_OVERHEAD + len(handle.encode()) for handle in self.drops)
        return sent + drops, received + ITEM_OVERHEAD

    def write(self, request: run_pb2.RunRequest, codec: TensorCodec) -> None:
        # First, since the pass may be kept under one of their names.
        request.operations.add().drop_handles.handles.extend(self.drops)
        self.operation.write(getattr(request.operations.add(), self.kind), codec)

    def read(self, response: run_pb2.RunResponse, _: int, codec: TensorCodec) -> _Result:
        return self.operation.read(getattr(response.results[1], self.kind), 0, codec)
