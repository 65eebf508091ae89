"""A norm or a SwiGLU, checked against its input and ready to be sent."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fp8d._errors import InvalidArgumentError
from fp8d._producers import LayerNorm, RMSNorm, SwiGLU
from fp8d._tensors.frameworks import load
from fp8d._tensors.types import Shape, Spec, Tensor, fold
from fp8d._transport.tensor_codec import TensorCodec
from fp8d.v1 import layer_pb2, quantize_pb2


@dataclass(slots=True)
class Producer:
    """Its operands are keyed by their proto fields."""

    # None for SwiGLU.
    norm_kind: quantize_pb2.NormKind | None
    eps: float
    operands: dict[str, Tensor]

    def result_shape(self, shape: Shape) -> Shape:
        packed = self.norm_kind is None and not self.operands
        return (*shape[:-1], shape[-1] // 2) if packed else shape

    def write(
        self, item: quantize_pb2.QuantizeItem | layer_pb2.BlockPart, codec: TensorCodec
    ) -> None:
        if self.norm_kind is None:
            item.swiglu.SetInParent()
        else:
            item.norm.kind, item.norm.eps = self.norm_kind, self.eps
        message = item.swiglu if self.norm_kind is None else item.norm
        for field, tensor in self.operands.items():
            codec.put_rows(tensor, getattr(message, field))


def load_producer(norm: object, swiglu: object, source: Spec, label: str) -> Producer | None:
    if swiglu is None:
        return None if norm is None else load_norm(norm, source, label)
    if norm is not None:
        raise InvalidArgumentError(f"{label}: norm and swiglu cannot be combined")
    return load_swiglu(swiglu, source, label)


def load_norm(norm: object, source: Spec, label: str) -> Producer:
    if not isinstance(norm, LayerNorm | RMSNorm):
        raise InvalidArgumentError(f"{label}: norm must be an fp8d.LayerNorm or an fp8d.RMSNorm")
    if not 0 <= norm.eps < math.inf:
        raise InvalidArgumentError(f"{label}: eps must be finite and not negative, got {norm.eps}")
    _, columns = fold(source.shape)
    per_column = {}
    for field, value in (("weight", norm.weight), ("bias", norm.bias)):
        if value is not None:
            tensor = per_column[field] = load(value, f"{label}: the norm's {field}")
            if tensor.shape != (columns,):
                raise InvalidArgumentError(
                    f"{label}: the norm's {field} is {tensor.spec}, but {source} needs [{columns}]"
                )
    is_layer = isinstance(norm, LayerNorm)
    kind = quantize_pb2.NORM_KIND_LAYER if is_layer else quantize_pb2.NORM_KIND_RMS
    residual = _load_like(source, "residual", norm.residual, label)
    return Producer(kind, norm.eps, per_column | residual)


def load_swiglu(swiglu: object, source: Spec, label: str) -> Producer:
    if not isinstance(swiglu, SwiGLU):
        raise InvalidArgumentError(f"{label}: swiglu must be an fp8d.SwiGLU")
    if swiglu.up is None and fold(source.shape)[1] % 2:
        raise InvalidArgumentError(f"{label}: SwiGLU without up needs an even width, got {source}")
    return Producer(None, 0.0, _load_like(source, "up", swiglu.up, label))


def _load_like(source: Spec, field: str, value: object, label: str) -> dict[str, Tensor]:
    if value is None:
        return {}
    tensor = load(value, f"{label}: {field}")
    if tensor.spec != source:
        raise InvalidArgumentError(f"{label}: {field} is {tensor.spec}, but the input is {source}")
    return {field: tensor}
