"""The items of Quantize, Dequantize and ComputeScales: their checks, requests and results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from fp8d._calls.batch import label_of
from fp8d._calls.producers import Producer
from fp8d._errors import InvalidArgumentError
from fp8d._results import Quantized, Statistics, TensorScale, load_payload
from fp8d._tensors.enums import FORMATS, GRANULARITIES, LAYOUTS
from fp8d._tensors.formats import mx_scales, table_shape
from fp8d._tensors.frameworks import Array, Framework, load
from fp8d._tensors.types import E8M0, FP32, DType, HostTensor, Shape, Spec, Tensor, fold
from fp8d._transport.tensor_codec import ITEM_OVERHEAD, TensorCodec, inline_bytes, item_bytes
from fp8d.v1 import quantize_pb2

_MIN_SCALE, _MAX_SCALE = 2.0**-126, 2.0**126
_PAYLOAD_FIELDS = {
    "row_major": ["data"],
    "transposed": ["transposed"],
    "both": ["data", "transposed"],
}


class CastOptions:
    """The options that all casts of a batch share."""

    def __init__(
        self,
        format: str,
        granularity: str,
        layout: str,
        pow2: bool,
        record: bool,
        guard: bool,
        statistics: bool,
    ) -> None:
        self.template = quantize_pb2.QuantizeItem(
            format=FORMATS.number(format),
            granularity=GRANULARITIES.number(granularity),
            layout=LAYOUTS.number(layout),
            pow2=bool(pow2),
            statistics=bool(statistics),
        )
        self.delayed_template = quantize_pb2.QuantizeItem()
        self.delayed_template.CopyFrom(self.template)
        delayed = self.delayed_template.delayed
        delayed.read_only, delayed.guard = not record, bool(guard)
        self.format, self.granularity = format, granularity
        self.payloads = _PAYLOAD_FIELDS[layout]
        self.record, self.statistics = record, statistics


# A `Quantized`'s dict, and its scale, scale_inv and amax if it has one of each.
CastResult = tuple[dict[str, Any], float, float, float]


@dataclass(slots=True)
class CastReader:
    """What it takes to read a cast's result. It may outlive the call, so it holds no input."""

    framework: Framework
    options: CastOptions
    # Of the values that are cast.
    shape: Shape
    has_residual: bool = False
    # The payloads' fields, each with its index in the codec's ranges.
    payloads: Sequence[tuple[str, int | None]] = ()

    def read(
        self, response: quantize_pb2.QuantizeResponse, index: int, codec: TensorCodec
    ) -> CastResult:
        result, options, framework = response.tensors[index], self.options, self.framework
        fields: dict[str, Any] = {
            "format": options.format,
            "granularity": options.granularity,
            "shape": self.shape,
            "nonfinite": result.nonfinite,
            "clipped": result.clipped,
            "recast": result.recast,
            "_framework": framework,
        }
        for name, place in self.payloads:
            if place is not None and (shared := codec.ranges[place]):
                fields["_" + name] = shared
            else:
                fields[name] = framework.export(codec.take(getattr(result, name)))
        if self.has_residual:
            fields["residual_sum"] = framework.export(codec.take(result.residual_sum))
        if options.statistics:
            lost = result.statistics
            fields["statistics"] = Statistics(lost.flushed_share, lost.clipped_share, lost.sqnr_db)
        if options.granularity == "tensor":
            whole = result.tensor_scale
            return fields, whole.scale, whole.scale_inv, whole.amax
        tables = {f.name: codec.take(table) for f, table in result.group_scales.ListFields()}
        if "e8m0" in tables:
            tables["scale"], tables["scale_inv"] = mx_scales(tables["e8m0"])
        return fields | {name: framework.export(table) for name, table in tables.items()}, 0, 0, 0


@dataclass(slots=True)
class Cast:
    name: str
    source: Tensor
    producer: Producer | None
    reader: CastReader
    slot: str | None = None
    # [groups down, groups across].
    scale: HostTensor | None = None

    @property
    def read(self) -> Callable[[quantize_pb2.QuantizeResponse, int, TensorCodec], CastResult]:
        return self.reader.read

    @property
    def _table_sizes(self) -> tuple[int, ...]:
        """A group's amax, and then its scale and scale_inv or its E8M0 byte."""
        granularity = self.reader.options.granularity
        count = math.prod(table_shape(self.reader.shape, granularity))
        return (4 * count, count) if granularity == "mx" else (4 * count,) * 3

    def sizes(self) -> tuple[int, int]:
        reader = self.reader
        up = self.source.nbytes + (self.scale.nbytes if self.scale else 0)
        down = math.prod(reader.shape) * len(reader.options.payloads) + sum(self._table_sizes)
        if self.producer:
            up += sum(tensor.nbytes for tensor in self.producer.operands.values())
        if reader.has_residual:
            down += self.source.nbytes
        names = len(self.name.encode()) + len((self.slot or "").encode())
        fixed = ITEM_OVERHEAD + names + 6 * inline_bytes(FP32, (0, *self.source.shape))
        return fixed + up, fixed + down

    def write(self, request: quantize_pb2.QuantizeRequest, codec: TensorCodec) -> None:
        item, reader = request.items.add(), self.reader
        options, framework = reader.options, reader.framework
        if self.slot is None:
            item.CopyFrom(options.template)
        else:
            item.CopyFrom(options.delayed_template)
            item.delayed.slot = self.slot
        item.name = self.name
        codec.put(self.source.row_major() if self.producer else self.source, item.input)
        if self.scale:
            codec.put_inline(self.scale.row_major(), item.scale)
        if self.producer:
            self.producer.write(item, codec)
        if reader.has_residual:
            codec.reserve(item.norm.residual_sum_to, framework, self.source.nbytes)
        reader.payloads = [
            (name, codec.reserve(getattr(item, name + "_to"), framework, math.prod(reader.shape)))
            for name in options.payloads
        ]
        if options.granularity != "tensor":
            codec.reserve(item.scales_to, framework, *self._table_sizes)


def assemble(results: Sequence[CastResult]) -> list[Quantized]:
    """A batch's 0-d tensors share their memory, since each would cost a copy to its device."""
    vectors: dict[Framework, Sequence[Array]] = {}
    quantized, new, set_field = [], object.__new__, object.__setattr__
    for index, (fields, _, _, _) in enumerate(results):
        if "amax" not in fields:
            if (framework := fields["_framework"]) not in vectors:
                vectors[framework] = framework.scalars(list(zip(*results, strict=True))[1:])
            fields["_scalars"] = vectors[framework], index
        # A frozen class's constructor is slow enough to show in a batch.
        quantized.append(result := new(Quantized))
        set_field(result, "__dict__", fields)
    return quantized


def load_scale(value: object, cast: Cast) -> HostTensor:
    """A scale that the caller gives, checked and shaped as `cast`'s table."""
    label, shape = label_of(cast.name), cast.reader.shape
    granularity = cast.reader.options.granularity
    if cast.slot is not None:
        raise InvalidArgumentError(f"{label}: scale and delayed cannot be combined")
    if granularity == "mx":
        raise InvalidArgumentError(f"{label}: granularity mx cannot take a given scale")
    if isinstance(value, Real):
        table = np.array(value)
    else:
        table = load(value, f"{label}: scale").host().widen()
    groups = table_shape(shape, granularity)
    is_vector = table.ndim <= 1 and 1 in groups and table.size == math.prod(groups)
    if not is_vector and fold(table.shape) != groups:
        raise InvalidArgumentError(
            f"{label}: scale has shape {list(table.shape)}, "
            f"but granularity {granularity} of {list(shape)} needs {list(groups)}"
        )
    if not np.all((table >= _MIN_SCALE) & (table <= _MAX_SCALE)):
        raise InvalidArgumentError(f"{label}: every scale must be between 2^-126 and 2^126")
    return HostTensor(FP32, table.astype(np.float32, copy=False).reshape(groups))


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
        sent = item_bytes(self._name, self._payload, self._scale_inv)
        return sent, inline_bytes(self._dtype, self._payload.shape)

    def write(self, request: quantize_pb2.DequantizeRequest, codec: TensorCodec) -> None:
        item = request.items.add(
            name=self._name, granularity=self._granularity, dtype=self._dtype.number
        )
        codec.put(self._payload, item.data)
        codec.put(self._scale_inv.row_major(), item.scale_inv)
        codec.reserve(item.output_to, self._framework, Spec(self._dtype, self._shape).nbytes)

    def read(
        self, response: quantize_pb2.DequantizeResponse, index: int, codec: TensorCodec
    ) -> Array:
        return self._framework.export(codec.take(response.tensors[index]).reshape(self._shape))


@dataclass(slots=True)
class ScaleQuery:
    tensor: Tensor

    def sizes(self) -> tuple[int, int]:
        return inline_bytes(self.tensor.dtype, self.tensor.shape), ITEM_OVERHEAD

    def write(self, request: quantize_pb2.ComputeScalesRequest, codec: TensorCodec) -> None:
        codec.put(self.tensor, request.tensors.add())

    @staticmethod
    def read(response: quantize_pb2.ComputeScalesResponse, i: int, _: TensorCodec) -> TensorScale:
        return TensorScale(
            response.amax[i], response.scale[i], response.scale_inv[i], response.nonfinite[i]
        )
