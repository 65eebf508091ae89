"""Turns a chain of stages into the operations of its forward and backward passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fp8d._errors import InvalidArgumentError
from fp8d._frameworks import Framework
from fp8d._handles import Kept
from fp8d._info import LayerInfo
from fp8d._operations import Backward, Forward, Operand, Temporary, Through
from fp8d._producers import BLOCK_INPUT, LayerNorm, Producer, RMSNorm, SwiGLU, load_producer
from fp8d._tensors import DType, Spec, Tensor, float_type
from fp8d.v1 import layer_pb2


class Stage:
    """What one Forward runs: a producer, a layer, or a producer fused into a layer's cast."""

    def __init__(
        self, label: str, producer: LayerNorm | RMSNorm | SwiGLU | None, layer: LayerInfo | None
    ) -> None:
        self.label, self.producer, self.layer = label, producer, layer
        self.norm = None if isinstance(producer, SwiGLU) else producer
        self.adds_input = self.norm is not None and self.norm.residual is BLOCK_INPUT
        # BLOCK_INPUT is no tensor, so the norm is loaded without it.
        self.norm_alone = self.norm and replace(self.norm, residual=None)


class Wanted(NamedTuple):
    """The gradients that a backward pass is asked for."""

    grad_input: bool
    weight_gradient: layer_pb2.WeightGradient
    # Of a returned dW and db; None for each weight's own.
    dtype: DType | None
    framework: Framework


def plan_forward(
    stages: Sequence[Stage],
    source: Tensor,
    dtype: DType,
    handles: Sequence[str],
    framework: Framework,
    record: bool,
) -> list[Forward]:
    """Every stage's output is of `dtype`. Empty handles keep nothing."""
    if stages[0].producer:
        source = source.row_major()
    operand: Operand = source
    operations = []
    for index, (stage, handle) in enumerate(zip(stages, handles, strict=True)):
        given = operand.spec
        producer = _load_producer(stage, given, source)
        x = Spec(given.dtype, producer.result_shape(given.shape)) if producer else given
        output = Temporary(f"y{index}", _output(stage, x, dtype))
        operations.append(
            Forward(
                stage.layer.name if stage.layer else "",
                producer,
                operand,
                output.spec if index == len(stages) - 1 else output,
                Kept(handle, given, x, output.spec),
                framework,
                record,
            )
        )
        operand = output
    return operations


def plan_backward(
    stages: Sequence[Stage], kept: Sequence[Kept], grad_output: Tensor, wanted: Wanted
) -> list[Backward]:
    grad: Operand = _checked_gradient(stages[-1], kept[-1].output, grad_output)
    through: Through | None = None
    # The gradient that reaches the chain's input through a residual.
    shortcut: Operand | None = None
    operations = []
    for index, stage in reversed(list(enumerate(stages))):
        fused = _fuses_into_previous(stages, index)
        if stage.layer or not fused:
            result = Temporary(f"dx{index}", kept[index].x if fused else kept[index].input)
            operations.append(
                Backward(
                    stage=index,
                    kept=kept[index],
                    grad_output=grad,
                    through=through,
                    defer_producer=fused,
                    grad_residual=None if index else shortcut,
                    grad_input=result if index else _input_gradient(stage, result, wanted),
                    weight_gradient=wanted.weight_gradient,
                    grad_weight=_weight_gradient(stage.layer, wanted),
                    framework=wanted.framework,
                )
            )
            grad = result
        residual = Temporary("residual", kept[index].input) if stage.adds_input else None
        through = Through(kept[index], residual) if fused else None
        if residual:
            shortcut = residual if fused else grad
    return operations


def _load_producer(stage: Stage, given: Spec, chain_input: Tensor) -> Producer | None:
    if stage.producer is None:
        return None
    if stage.norm is None:
        return load_producer(None, stage.producer, given, stage.label)
    producer = load_producer(stage.norm_alone, None, given, stage.label)
    if producer and stage.adds_input:
        if given != chain_input.spec:
            raise InvalidArgumentError(
                f"{stage.label}: the residual is {chain_input.spec}, but the input is {given}"
            )
        producer.per_element["residual"] = chain_input
    return producer


def _output(stage: Stage, x: Spec, dtype: DType) -> Spec:
    if stage.layer is None:
        return Spec(dtype, x.shape)
    if x.shape[-1:] != (stage.layer.in_features,):
        raise InvalidArgumentError(
            f'layer "{stage.layer.name}": input is {x}, '
            f"but its last dimension must be {stage.layer.in_features}"
        )
    return Spec(dtype, (*x.shape[:-1], stage.layer.out_features))


def _checked_gradient(last: Stage, output: Spec, grad: Tensor) -> Tensor:
    """A layer takes a gradient of any type and layout; a producer takes its input's."""
    if grad.shape != output.shape or (last.layer is None and grad.dtype is not output.dtype):
        raise InvalidArgumentError(
            f"{last.label}: the gradient is {grad.spec}, but the output was {output}"
        )
    return grad if last.layer else grad.row_major()


def _fuses_into_previous(stages: Sequence[Stage], index: int) -> bool:
    """Whether a stage's producer goes backward inside the cast of the previous layer's G."""
    stage = stages[index]
    # The first stage reads the residual's gradient, so an earlier operation must have made it.
    if index == 0 or (index == 1 and stage.adds_input):
        return False
    return stage.producer is not None and stages[index - 1].layer is not None


def _input_gradient(first: Stage, result: Temporary, wanted: Wanted) -> Spec | Temporary | None:
    if wanted.grad_input:
        return result.spec
    # Skipping dX would skip the gradients of a norm's parameters too.
    return result if first.producer else None


def _weight_gradient(layer: LayerInfo | None, wanted: Wanted) -> Spec | None:
    if layer is None or wanted.weight_gradient != layer_pb2.WEIGHT_GRADIENT_RETURN:
        return None
    dtype = wanted.dtype or float_type(layer.weight_dtype)
    return Spec(dtype, (layer.out_features, layer.in_features))
