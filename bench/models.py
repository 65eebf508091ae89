"""The models whose training step is timed, in PyTorch and as fp8d operations."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.server import Session
from fp8d.v1 import layer_pb2, quantize_pb2, run_pb2, session_pb2, tensor_pb2

Step = Callable[[], tuple[Tensor, ...]]


class NormFfnNorm(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.first, self.last = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.w1, self.w3 = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.w2 = nn.Linear(hidden, width, False)

    def forward(self, h: Tensor) -> Tensor:
        u = self.first(h)
        output: Tensor = self.last(h + self.w2(functional.silu(self.w1(u)) * self.w3(u)))
        return output


@dataclass(frozen=True)
class Model:
    """A linear layer from `width` to `hidden`, or norm_ffn_norm."""

    name: str
    tokens: int
    width: int
    hidden: int
    device: str

    def build(self) -> tuple[nn.Module, Tensor, Tensor]:
        """The module, its input and its output's gradient; the same at every call."""
        torch.manual_seed(0)
        linear = self.name == "linear"
        with torch.device(self.device):
            module = (
                nn.Sequential(nn.Linear(self.width, self.hidden, False))
                if linear
                else NormFfnNorm(self.width, self.hidden)
            )
            x = torch.randn(self.tokens, self.width).bfloat16().requires_grad_()
            dy = torch.randn(self.tokens, self.hidden if linear else self.width).bfloat16()
        return module.bfloat16(), x, dy


def torch_step(module: nn.Module, x: Tensor, dy: Tensor, recipe: str, compiled: bool) -> Step:
    """Forward and backward in bf16, or in one of torchao's recipes. It returns y and dx first."""
    if recipe != "bf16":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig.from_recipe_name(recipe)
        module = convert_to_float8_training(copy.deepcopy(module), config=config)
    inputs = [x, *module.parameters()]
    forward = torch.compile(module, dynamic=False) if compiled else module

    def step() -> tuple[Tensor, ...]:
        y = forward(x)
        return (y.detach(), *torch.autograd.grad(y, inputs, dy))

    return step


def _temporary(name: str, tokens: int, width: int) -> tensor_pb2.Tensor:
    place = tensor_pb2.BufferRange(temporary=name)
    return tensor_pb2.Tensor(dtype=tensor_pb2.DATA_TYPE_BF16, shape=[tokens, width], buffer=place)


class Resident:
    """A model's operands and results in a session's buffers."""

    def __init__(self, session: Session, module: nn.Module, x: Tensor, dy: Tensor) -> None:
        self.session = session
        self._norms: list[tensor_pb2.Tensor] = []
        weights = [next(module.parameters()).data]
        if isinstance(module, NormFfnNorm):
            weights = [torch.cat([module.w1.weight, module.w3.weight]), module.w2.weight]
            self._norms = [session.upload(norm.weight) for norm in (module.first, module.last)]
        self._weights = [session.upload(weight) for weight in weights]
        self._dw = [session.zeros(weight.shape, weight.dtype).buffer for weight in weights]
        self._x, self._dy = session.upload(x), session.upload(dy)
        self.y, self.dx = session.zeros(dy.shape, dy.dtype), session.zeros(x.shape, x.dtype)

    def add_layers(self, recipe: str) -> tuple[list[run_pb2.Operation], list[run_pb2.Operation]]:
        """Returns the operations that set the weights anew, and those of a training step."""
        names = [f"{recipe} {weight.buffer.buffer_id}" for weight in self._weights]
        update = []
        for name, weight in zip(names, self._weights, strict=True):
            self.session.stub.CreateLayer(
                layer_pb2.CreateLayerRequest(
                    session_id=self.session.id,
                    name=name,
                    recipe=f"RECIPE_{recipe.upper()}",
                    weight=weight,
                )
            )
            request = layer_pb2.SetWeightsRequest(layer=name, weight=weight)
            update.append(run_pb2.Operation(set_weights=request))
        forward, backward = self._block(*names) if self._norms else self._linear(*names)
        return update, [
            *(run_pb2.Operation(forward=request) for request in forward),
            *(run_pb2.Operation(backward=request) for request in backward),
            run_pb2.Operation(step=session_pb2.StepRequest()),
        ]

    def _linear(
        self, layer: str
    ) -> tuple[list[layer_pb2.ForwardRequest], list[layer_pb2.BackwardRequest]]:
        forward = layer_pb2.ForwardRequest(
            layer=layer, input=self._x, keep_as="fc", output_to=self.y.buffer
        )
        backward = layer_pb2.BackwardRequest(
            handle="fc",
            grad_output=self._dy,
            grad_input_to=self.dx.buffer,
            grad_weight_to=self._dw[0],
        )
        return [forward], [backward]

    def _block(
        self, w13: str, w2: str
    ) -> tuple[list[layer_pb2.ForwardRequest], list[layer_pb2.BackwardRequest]]:
        tokens, (width, hidden) = self._x.shape[0], self._weights[1].shape
        gate_up, ffn = _temporary("gate_up", tokens, 2 * hidden), _temporary("ffn", tokens, width)
        d_sum, d_act = _temporary("d_sum", tokens, width), _temporary("d_act", tokens, hidden)
        rms = quantize_pb2.NORM_KIND_RMS
        first = quantize_pb2.Norm(kind=rms, weight=self._norms[0])
        last = quantize_pb2.Norm(kind=rms, weight=self._norms[1], residual=self._x)
        swiglu = quantize_pb2.SwiGlu()
        forward, backward = layer_pb2.ForwardRequest, layer_pb2.BackwardRequest
        return [
            forward(layer=w13, input=self._x, norm=first, keep_as="a", output_to=gate_up.buffer),
            forward(layer=w2, input=gate_up, swiglu=swiglu, keep_as="b", output_to=ffn.buffer),
            forward(input=ffn, norm=last, keep_as="c", output_to=self.y.buffer),
        ], [
            backward(
                handle="b",
                grad_output=self._dy,
                through=layer_pb2.FusedProducer(handle="c", grad_to=d_sum.buffer),
                defer_producer=True,
                grad_input_to=d_act.buffer,
                grad_weight_to=self._dw[1],
            ),
            backward(
                handle="a",
                grad_output=d_act,
                through=layer_pb2.FusedProducer(handle="b"),
                grad_residual=d_sum,
                grad_input_to=self.dx.buffer,
                grad_weight_to=self._dw[0],
            ),
        ]
