"""One item of a Quantize call: its checks, its request and its result."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from fp8d._batch import label_of
from fp8d._decode import mx_scales
from fp8d._enums import FORMATS, GRANULARITIES, LAYOUTS
from fp8d._errors import InvalidArgumentError
from fp8d._frameworks import Framework, load
from fp8d._groups import table_shape
from fp8d._producers import Producer
from fp8d._results import Quantized, Statistics
from fp8d._tensors import FP32, PAYLOADS, HostTensor, Shape, fold
from fp8d._transport import INLINE, ITEM_OVERHEAD, Carrier, inline_bytes
from fp8d.v1 import quantize_pb2

_MIN_SCALE, _MAX_SCALE = 2.0**-126, 2.0**126


class Settings:
    """The options that all casts of a batch share."""

    def __init__(
        self, format: str, granularity: str, layout: str, pow2: bool, record: bool, statistics: bool
    ) -> None:
        self.template = quantize_pb2.QuantizeItem(
            format=FORMATS.number(format),
            granularity=GRANULARITIES.number(granularity),
            layout=LAYOUTS.number(layout),
            pow2=bool(pow2),
            statistics=bool(statistics),
        )
        self.format, self.granularity = format, granularity
        self.row_major, self.transposed = layout != "transposed", layout != "row_major"
        self.record, self.statistics = record, statistics


@dataclass(slots=True)
class Cast:
    name: str
    source: HostTensor
    framework: Framework
    settings: Settings
    producer: Producer | None
    slot: str | None = None
    # [groups down, groups across].
    scale: HostTensor | None = None

    @property
    def shape(self) -> Shape:
        """Of the values that are cast."""
        return self.producer.result_shape(self.source.shape) if self.producer else self.source.shape

    @property
    def groups(self) -> tuple[int, int]:
        return table_shape(self.shape, self.settings.granularity)

    @property
    def _table_bytes(self) -> int:
        """A group's amax, and then its scale and scale_inv or its E8M0 byte."""
        return math.prod(self.groups) * (5 if self.settings.granularity == "mx" else 12)

    @property
    def _has_residual(self) -> bool:
        return self.producer is not None and "residual" in self.producer.per_element

    def sizes(self) -> tuple[int, int]:
        settings, groups = self.settings, math.prod(self.groups)
        up = self.source.array.nbytes + (4 * groups if self.scale else 0)
        down = math.prod(self.shape) * (settings.row_major + settings.transposed)
        down += self._table_bytes
        if self.producer:
            up += sum(tensor.array.nbytes for tensor in self.producer.operands.values())
        if self._has_residual:
            down += self.source.array.nbytes
        names = len(self.name.encode()) + len((self.slot or "").encode())
        fixed = ITEM_OVERHEAD + names + 6 * inline_bytes(FP32, (0, *self.source.shape))
        return fixed + up, fixed + down

    def write(self, request: quantize_pb2.QuantizeRequest, carrier: Carrier) -> None:
        item = request.items.add()
        item.MergeFrom(self.settings.template)
        item.name = self.name
        carrier.put(self.source.row_major() if self.producer else self.source, item.input)
        if self.slot is not None:
            item.delayed.slot, item.delayed.read_only = self.slot, not self.settings.record
        if self.scale:
            INLINE.put(self.scale.row_major(), item.scale)
        if self.producer:
            self.producer.write(item, carrier)
        if self._has_residual:
            carrier.reserve(self.source.dtype, self.source.shape, item.norm.residual_sum_to)
        payload = PAYLOADS[self.settings.format]
        if self.settings.row_major:
            carrier.reserve(payload, self.shape, item.data_to)
        if self.settings.transposed:
            carrier.reserve(payload, self.shape, item.transposed_to)
        if self.settings.granularity != "tensor":
            carrier.reserve_bytes(self._table_bytes, item.scales_to)

    def read(
        self, response: quantize_pb2.QuantizeResponse, index: int, carrier: Carrier
    ) -> Quantized:
        result = response.tensors[index]
        tensors = {
            field: carrier.take(getattr(result, field))
            for field in ("data", "transposed", "residual_sum")
            if result.HasField(field)
        }
        if result.HasField("tensor_scale"):
            for field in ("scale", "scale_inv", "amax"):
                value = getattr(result.tensor_scale, field)
                tensors[field] = HostTensor(FP32, np.array(value, np.float32))
        else:
            for descriptor, table in result.group_scales.ListFields():
                tensors[descriptor.name] = carrier.take(table)
        if "e8m0" in tensors:
            tensors["scale"], tensors["scale_inv"] = mx_scales(tensors["e8m0"])
        statistics = None
        if self.settings.statistics:
            lost = result.statistics
            statistics = Statistics(lost.flushed_share, lost.clipped_share, lost.sqnr_db)
        return Quantized(
            format=self.settings.format,
            granularity=self.settings.granularity,
            shape=self.shape,
            nonfinite=result.nonfinite,
            clipped=result.clipped,
            statistics=statistics,
            **{field: self.framework.export(tensor) for field, tensor in tensors.items()},
        )


def load_scale(value: object, cast: Cast) -> HostTensor:
    """A scale that the caller gives, checked and shaped as `cast`'s table."""
    label, granularity = label_of(cast.name), cast.settings.granularity
    if cast.slot is not None:
        raise InvalidArgumentError(f"{label}: scale and delayed cannot be combined")
    if granularity == "mx":
        raise InvalidArgumentError(f"{label}: granularity mx cannot take a given scale")
    table = np.array(value) if isinstance(value, Real) else load(value, f"{label}: scale").widen()
    groups = cast.groups
    is_vector = table.ndim <= 1 and 1 in groups and table.size == math.prod(groups)
    if not is_vector and fold(table.shape) != groups:
        raise InvalidArgumentError(
            f"{label}: scale has shape {list(table.shape)}, "
            f"but granularity {granularity} of {list(cast.shape)} needs {list(groups)}"
        )
    if not np.all((table >= _MIN_SCALE) & (table <= _MAX_SCALE)):
        raise InvalidArgumentError(f"{label}: every scale must be between 2^-126 and 2^126")
    return HostTensor(FP32, table.astype(np.float32, copy=False).reshape(groups))
