"""A layer's weights, as they are sent, and as a holder keeps them to restore the layer."""

from __future__ import annotations

from dataclasses import dataclass

from fp8d._tensors.frameworks import load
from fp8d._tensors.types import E4M3, FLOATS, Tensor
from fp8d._transport.tensor_codec import Item, TensorCodec
from fp8d.v1 import layer_pb2


@dataclass(slots=True)
class Weights:
    """A layer's weight and bias, for CreateLayer or SetWeights."""

    layer: str
    weight: Tensor | None
    bias: Tensor | None
    # That of a weight which is an E4M3 payload.
    scale: float | None = None

    @staticmethod
    def of(layer: str, weight: object, bias: object = None, scale: float | None = None) -> Weights:
        types = FLOATS if scale is None else (E4M3,)
        return Weights(
            layer,
            None if weight is None else load(weight, f'layer "{layer}": weight', types),
            None if bias is None else load(bias, f'layer "{layer}": bias'),
            scale,
        )

    def copy(self) -> Weights:
        weight, bias = (tensor and tensor.copy() for tensor in (self.weight, self.bias))
        return Weights(self.layer, weight, bias, self.scale)

    def over(self, earlier: Weights) -> Weights:
        """What a layer has when these are set after `earlier`."""
        last = self if self.weight else earlier
        return Weights(self.layer, last.weight, self.bias or earlier.bias, last.scale)

    def item(self) -> Item[layer_pb2.Layer]:
        return Item(self.write, lambda response, *_: response.layer)

    def write(
        self,
        request: layer_pb2.CreateLayerRequest | layer_pb2.SetWeightsRequest,
        codec: TensorCodec,
    ) -> None:
        if self.weight:
            codec.put(self.weight, request.weight)
        if self.bias:
            codec.put(self.bias, request.bias)
        if self.scale is not None:
            target = (
                request.restore if isinstance(request, layer_pb2.CreateLayerRequest) else request
            )
            target.weight_scale = self.scale
