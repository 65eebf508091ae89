"""The items of every call but Quantize, in the form that the transport takes."""

from __future__ import annotations

from dataclasses import dataclass

from fp8d._batch import label_of
from fp8d._carrier import ITEM_OVERHEAD, Carrier, inline_bytes
from fp8d._enums import GRANULARITIES
from fp8d._errors import InvalidArgumentError
from fp8d._frameworks import Array, Framework, load
from fp8d._info import LayerInfo
from fp8d._results import Quantized, TensorScale, load_payload
from fp8d._tensors import E4M3, E8M0, FLOATS, FP32, DType, Shape, Spec, Tensor
from fp8d.v1 import layer_pb2, quantize_pb2, run_pb2, session_pb2, tensor_pb2


def _request_bytes(name: str, *tensors: Tensor | None) -> int:
    elements = sum(inline_bytes(tensor.dtype, tensor.shape) for tensor in tensors if tensor)
    return ITEM_OVERHEAD + len(name.encode()) + elements


class Dequantization:
    def __init__(self, name: str, quantized: object, dtype: DType) -> None:
        label = label_of(name)
        if not isinstance(quantized, Quantized):
            raise InvalidArgumentError(
                f"{label}: expected an fp8d.Quantized, got {type(quantized).__name__}"
            )
        self._name, self._dtype, self._shape = name, dtype, quantized.shape
        self._granularity = GRANULARITIES.number(quantized.granularity)
        self._payload, self._framework = load_payload(quantized, label)
        self._framework.native_type(dtype)
        if quantized.granularity == "mx":
            self._scale_inv = load(quantized.e8m0, f"{label}: e8m0", [E8M0])
        else:
            self._scale_inv = load(quantized.scale_inv, f"{label}: scale_inv", [FP32])

    def sizes(self) -> tuple[int, int]:
        sent = _request_bytes(self._name, self._payload, self._scale_inv)
        return sent, inline_bytes(self._dtype, self._payload.shape)

    def write(self, request: quantize_pb2.DequantizeRequest, carrier: Carrier) -> None:
        item = request.items.add(
            name=self._name, granularity=self._granularity, dtype=self._dtype.number
        )
        carrier.put(self._payload, item.data)
        carrier.put(self._scale_inv.row_major(), item.scale_inv)
        carrier.reserve(item.output_to, self._framework, Spec(self._dtype, self._shape).nbytes)

    def read(
        self, response: quantize_pb2.DequantizeResponse, index: int, carrier: Carrier
    ) -> Array:
        return self._framework.export(carrier.take(response.tensors[index]).reshape(self._shape))


@dataclass(slots=True)
class ScaleQuery:
    tensor: Tensor

    def sizes(self) -> tuple[int, int]:
        return inline_bytes(self.tensor.dtype, self.tensor.shape), ITEM_OVERHEAD

    def write(self, request: quantize_pb2.ComputeScalesRequest, carrier: Carrier) -> None:
        carrier.put(self.tensor, request.tensors.add())

    def read(self, response: quantize_pb2.ComputeScalesResponse, i: int, _: Carrier) -> TensorScale:
        return TensorScale(
            response.amax[i], response.scale[i], response.scale_inv[i], response.nonfinite[i]
        )


@dataclass(slots=True)
class Observation:
    slot: str
    format: tensor_pb2.Format
    amax: float

    def sizes(self) -> tuple[int, int]:
        return _request_bytes(self.slot), 0

    def write(self, request: session_pb2.ObserveRequest, _: Carrier) -> None:
        request.observations.add(slot=self.slot, format=self.format, amax=self.amax)

    def read(self, response: session_pb2.ObserveResponse, index: int, _: Carrier) -> int:
        """A call has one count of dropped amaxes, which its first item reports."""
        return response.nonfinite if index == 0 else 0


@dataclass(slots=True)
class HandleDrop:
    handle: str

    def sizes(self) -> tuple[int, int]:
        return _request_bytes(self.handle), 0

    def write(self, request: layer_pb2.DropHandlesRequest, _: Carrier) -> None:
        request.handles.append(self.handle)

    def read(self, _response: layer_pb2.DropHandlesResponse, _index: int, _: Carrier) -> None:
        pass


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

    def sizes(self) -> tuple[int, int]:
        return _request_bytes(self.layer, self.weight, self.bias), _request_bytes(self.layer)

    def write(
        self, request: layer_pb2.CreateLayerRequest | layer_pb2.SetWeightsRequest, carrier: Carrier
    ) -> None:
        if self.weight:
            carrier.put(self.weight, request.weight)
        if self.bias:
            carrier.put(self.bias, request.bias)
        if self.scale is not None:
            target = (
                request.restore if isinstance(request, layer_pb2.CreateLayerRequest) else request
            )
            target.weight_scale = self.scale

    def read(
        self,
        response: layer_pb2.CreateLayerResponse | layer_pb2.SetWeightsResponse,
        _index: int,
        _carrier: Carrier,
    ) -> layer_pb2.Layer:
        return response.layer


@dataclass(slots=True)
class WeightsOperation:
    """The same as one of a Run's operations."""

    weights: Weights

    def sizes(self) -> tuple[int, int]:
        return self.weights.sizes()

    def write(self, request: run_pb2.RunRequest, carrier: Carrier) -> None:
        operation = request.operations.add().set_weights
        operation.layer = self.weights.layer
        self.weights.write(operation, carrier)

    def read(self, response: run_pb2.RunResponse, index: int, _: Carrier) -> layer_pb2.Layer:
        return response.results[index].set_weights.layer


@dataclass(slots=True)
class _ParameterQuery:
    """Fetches a tensor in the shape of a layer's weight, and one in the shape of its bias."""

    layer: LayerInfo
    framework: Framework
    dtype: DType

    @property
    def _shape(self) -> Shape:
        return self.layer.weight_shape

    def sizes(self) -> tuple[int, int]:
        sent = _request_bytes(self.layer.name)
        tensors = inline_bytes(self.dtype, self._shape) + inline_bytes(self.dtype, self._shape[:1])
        return sent, sent + tensors


class WeightsQuery(_ParameterQuery):
    def __init__(self, layer: LayerInfo, framework: Framework) -> None:
        # Another holder may have changed the weight's type, so there is room for the widest.
        super().__init__(layer, framework, FP32)

    def write(self, request: layer_pb2.GetWeightsRequest, carrier: Carrier) -> None:
        request.layer = self.layer.name
        carrier.reserve(request.weight_to, self.framework, Spec(self.dtype, self._shape).nbytes)

    def read(
        self, response: layer_pb2.GetWeightsResponse, _: int, carrier: Carrier
    ) -> tuple[layer_pb2.Layer, list[Tensor | None]]:
        return response.layer, carrier.take_fields(response, "weight", "bias")


class GradientsQuery(_ParameterQuery):
    def write(self, request: layer_pb2.FetchGradientsRequest, carrier: Carrier) -> None:
        request.layer, request.dtype = self.layer.name, self.dtype.number
        size = Spec(self.dtype, self._shape).nbytes
        carrier.reserve(request.grad_weight_to, self.framework, size)

    def read(
        self, response: layer_pb2.FetchGradientsResponse, _: int, carrier: Carrier
    ) -> list[Tensor | None]:
        return carrier.take_fields(response, "grad_weight", "grad_bias")
