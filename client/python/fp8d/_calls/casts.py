"""The items of Quantize, Dequantize and ComputeScales: their checks, requests and results."""

from __future__ import annotations

import math
from collections.abc import Sequence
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
from fp8d._transport.tensor_codec import Item, TensorCodec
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
class _CastReader:
    """What it takes to read a cast's result. It may outlive the call, so it holds no input."""

    framework: Framework
    options: CastOptions
    # Of the values that are cast.
    shape: Shape
    has_residual: bool
    # The payloads' fields, each with its index in the ranges of the codec that wrote it last.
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


def cast(
    name: str,
    source: Tensor,
    framework: Framework,
    options: CastOptions,
    producer: Producer | None,
    slot: str | None,
    scale: object,
) -> Item[CastResult]:
    shape = producer.result_shape(source.shape) if producer else source.shape
    has_residual = producer is not None and "residual" in producer.operands
    reader = _CastReader(framework, options, shape, has_residual)
    if scale is not None and slot is not None:
        raise InvalidArgumentError(f"{label_of(name)}: scale and delayed cannot be combined")
    table = (
        None if scale is None else _load_scale(scale, shape, options.granularity, label_of(name))
    )

    def write(request: quantize_pb2.QuantizeRequest, codec: TensorCodec) -> None:
        item = request.items.add()
        item.CopyFrom(options.template if slot is None else options.delayed_template)
        item.name = name
        if slot is not None:
            item.delayed.slot = slot
        (codec.put_rows if producer else codec.put)(source, item.input)
        if table:
            codec.put_inline(table.row_major(), item.scale)
        if producer:
            producer.write(item, codec)
        if has_residual:
            codec.reserve(item.norm.residual_sum_to, framework, source.nbytes)
        reader.payloads = [
            (field, codec.reserve(getattr(item, field + "_to"), framework, math.prod(shape)))
            for field in options.payloads
        ]
        if options.granularity != "tensor":
            # A group's amax, and then its E8M0 byte or its scale and scale_inv.
            count = math.prod(table_shape(shape, options.granularity))
            sizes = (4, 1) if options.granularity == "mx" else (4, 4, 4)
            codec.reserve(item.scales_to, framework, *(size * count for size in sizes))

    return Item(write, reader.read)


def assemble(results: Sequence[CastResult]) -> list[Quantized]:
    """A batch's 0-d tensors share their memory, since each would cost a copy to its device."""
    makers: dict[Framework, object] = {}
    quantized, new, set_field = [], object.__new__, object.__setattr__
    for index, (fields, _, _, _) in enumerate(results):
        if "amax" not in fields:
            if (framework := fields["_framework"]) not in makers:
                makers[framework] = framework.scalars(list(zip(*results, strict=True))[1:])
            fields["_scalars"] = makers[framework], index
        # A frozen class's constructor is slow enough to show in a batch.
        quantized.append(result := new(Quantized))
        set_field(result, "__dict__", fields)
    return quantized


def _load_scale(value: object, shape: Shape, granularity: str, label: str) -> HostTensor:
    """A scale that the caller gives, checked and shaped as [groups down, groups across]."""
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


def dequantization(name: str, quantized: object, dtype: DType) -> Item[Array]:
    label = label_of(name)
    if not isinstance(quantized, Quantized):
        raise InvalidArgumentError(
            f"{label}: expected an fp8d.Quantized, got {type(quantized).__name__}"
        )
    shape, granularity = quantized.shape, GRANULARITIES.number(quantized.granularity)
    payload, framework = load_payload(quantized, label)
    framework.native_type(dtype)
    if quantized.granularity == "mx":
        scale_inv = load(quantized.e8m0, f"{label}: e8m0", [E8M0])
    else:
        scale_inv = load(quantized.scale_inv, f"{label}: scale_inv", [FP32])

    def write(request: quantize_pb2.DequantizeRequest, codec: TensorCodec) -> None:
        item = request.items.add(name=name, granularity=granularity, dtype=dtype.number)
        codec.put(payload, item.data)
        codec.put_rows(scale_inv, item.scale_inv)
        codec.reserve(item.output_to, framework, Spec(dtype, shape).nbytes)

    def read(response: quantize_pb2.DequantizeResponse, index: int, codec: TensorCodec) -> Array:
        return framework.export(codec.take(response.tensors[index]).reshape(shape))

    return Item(write, read)


def scale_query(tensor: Tensor) -> Item[TensorScale]:
    return Item(lambda request, codec: codec.put(tensor, request.tensors.add()), _read_scale)


def _read_scale(found: quantize_pb2.ComputeScalesResponse, i: int, _: TensorCodec) -> TensorScale:
    return TensorScale(found.amax[i], found.scale[i], found.scale_inv[i], found.nonfinite[i])
