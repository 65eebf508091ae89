"""A mixture of experts over two stacked layers."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fp8d._calls.chain import Chain, Plan, layer_output
from fp8d._calls.linear import Linear
from fp8d._errors import InvalidArgumentError
from fp8d._recovery.handles import KeptPass
from fp8d._recovery.session_failover import SessionFailover
from fp8d._tensors.enums import ACTIVATIONS
from fp8d._tensors.frameworks import NUMPY, Array, TensorLike, framework_of, load
from fp8d._tensors.types import DType, Spec, Tensor
from fp8d._transport.tensor_codec import TensorCodec
from fp8d.v1 import layer_pb2

_OWNER = "the block of experts"
_INTEGERS = ("int64", "int32", "int16", "int8", "uint32", "uint16", "uint8")


class ExpertsGradients(NamedTuple):
    """Each has the shape of its tensor; None if it was skipped."""

    input: Array
    router_weights: Array
    gate_up: Array
    down: Array


class Experts(Chain):
    """Made by `Session.experts`.

    A token x that has chosen the experts e, with the router's weights w, gives the sum of
    down_e(w * activation(gate_e(x)) * up_e(x)).
    """

    _IS_BLOCK = True

    def __init__(
        self, failover: SessionFailover, gate_up: Linear, down: Linear, activation: str
    ) -> None:
        for role, layer in ("gate_up", gate_up), ("down", down):
            if not isinstance(layer, Linear) or layer.session_id != failover.session.id:
                raise InvalidArgumentError(f"{role} must be a layer from this session's linear()")
        first, second = gate_up.info, down.info
        if first.weight_shape != (second.experts, 2 * second.in_features, second.out_features):
            raise InvalidArgumentError(
                f"gate_up is {list(first.weight_shape)} and down is {list(second.weight_shape)}, "
                "but they must be [experts, 2 * hidden, width] and [experts, width, hidden]"
            )
        self.gate_up, self.down = gate_up, down
        self._activation = ACTIVATIONS.number(activation)
        super().__init__(
            failover, failover.recovery_state.new_handles(_OWNER), [gate_up.name, down.name]
        )

    def forward(
        self,
        x: TensorLike,
        choices: TensorLike,
        router_weights: TensorLike,
        *,
        out_dtype: object = None,
        record: bool = True,
        keep: bool = True,
        handle: str | None = None,
    ) -> Array:
        """Maps [..., width] to the same shape. The options are those of `Linear.forward`.

        Args:
            choices: Each token's experts, as integers: [..., top_k].
            router_weights: The weight of each choice, in the same shape.
        """
        weights = load(router_weights, f"{_OWNER}: router_weights")
        plan = partial(self._plan, _choice_bytes(choices, weights), weights)
        return self._forward(plan, x, out_dtype, record, keep, handle)

    def backward(
        self,
        dy: TensorLike,
        *,
        handle: str | None = None,
        grad_input: bool = True,
        grad_weight: bool = True,
        grad_dtype: object = None,
    ) -> ExpertsGradients:
        """As `Linear.backward`. The gradient of the router's weights is always returned."""
        layers = self.gate_up.info, self.down.info
        options = grad_input, grad_weight, grad_dtype
        dx, parts, router = self._backward(layers, dy, handle, False, *options)
        return ExpertsGradients(dx, router, *(part.weight for part in parts))

    def __repr__(self) -> str:
        return f"<fp8d.Experts of {self.gate_up.name!r} and {self.down.name!r}>"

    def _plan(self, choices: bytes, weights: Tensor, source: Tensor, dtype: DType) -> Plan:
        def write(request: layer_pb2.ForwardRequest, codec: TensorCodec) -> None:
            codec.put(source, request.input)
            experts = request.experts
            experts.gate_up, experts.down = self._layer_names
            experts.activation, experts.choices = self._activation, choices
            codec.note_inline(len(choices))
            codec.put(weights, experts.router_weights)

        widths = layer_output(self.gate_up.info, source.spec, dtype).shape[-1], source.shape[-1]
        output = Spec(dtype, source.shape)
        return KeptPass(source.spec, output, widths, _OWNER, router_weights=weights.spec), write


def _choice_bytes(choices: Any, weights: Tensor) -> bytes:
    label = f"{_OWNER}: choices"
    framework = framework_of(choices, label)
    if (name := framework.type_name(choices)) not in _INTEGERS:
        raise InvalidArgumentError(f"{label}: {name} is not supported; convert it to int64")
    if tuple(choices.shape) != weights.shape:
        raise InvalidArgumentError(
            f"{label} is {list(choices.shape)}, but router_weights is {list(weights.shape)}"
        )
    return np.asarray(choices if framework is NUMPY else choices.numpy(force=True), "<i8").tobytes()
