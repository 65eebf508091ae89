"""Cuts a cast whose scales alone outgrow a message into bands of whole groups.

Scales cannot travel through buffers. Groups are independent, so the bands' bytes are the whole's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fp8d._batch import label_of
from fp8d._cast import Cast, Outcome
from fp8d._errors import ResourceExhaustedError
from fp8d._groups import GROUP_SHAPES
from fp8d._results import Statistics
from fp8d._tensors import HostTensor


def _axis(cast: Cast) -> int:
    down, across = cast.groups
    return 0 if cast.producer or down >= across else 1


def split(cast: Cast, capacity: int) -> list[Cast]:
    """Bands whose scales each fit in `capacity` bytes; just `cast` if its own do."""
    groups = cast.groups
    max_groups = (capacity - cast.fixed_bytes()) // cast.bytes_per_group
    if math.prod(groups) <= max(max_groups, 1):
        return [cast]
    axis = _axis(cast)
    step = max_groups // groups[1 - axis]
    extent = GROUP_SHAPES[cast.settings.granularity][axis]
    # Joining SQNRs takes each band's signal, which under a producer only the server has seen.
    if step < 1 or extent is None or (cast.producer and cast.settings.statistics):
        raise ResourceExhaustedError(
            f"{label_of(cast.name)}: its {math.prod(groups)} scales do not fit in a message "
            "(--max_message_bytes); cast it in parts"
        )

    def cut(tensor: HostTensor, start: int, unit: int) -> HostTensor:
        span = slice(start * unit, (start + step) * unit)
        return HostTensor(tensor.dtype, tensor.array[:, span] if axis else tensor.array[span])

    source, producer = cast.source.as_matrix(), cast.producer
    operands = {k: v.as_matrix() for k, v in producer.per_element.items()} if producer else {}
    bands = []
    for start in range(0, groups[axis], step):
        band = replace(cast, source=cut(source, start, extent))
        if cast.scale:
            band.scale = cut(cast.scale, start, 1)
        if producer:
            per_element = {k: cut(v, start, extent) for k, v in operands.items()}
            band.producer = replace(producer, per_element=per_element)
        bands.append(band)
    return bands


def join(cast: Cast, bands: Sequence[Cast], outcomes: Sequence[Outcome]) -> Outcome:
    if len(outcomes) == 1:
        return outcomes[0]
    axis = _axis(cast)
    tensors = {}
    for field, first in outcomes[0].tensors.items():
        parts = [outcome.tensors[field].array for outcome in outcomes]
        whole = np.concatenate(parts, axis=1 - axis if field == "transposed" else axis)
        tensor = HostTensor(first.dtype, whole)
        tensors[field] = tensor.reshape(cast.shape) if field in ("data", "residual_sum") else tensor
    statistics = [outcome.statistics for outcome in outcomes if outcome.statistics]
    return Outcome(
        tensors,
        sum(outcome.nonfinite for outcome in outcomes),
        sum(outcome.clipped for outcome in outcomes),
        _join_statistics(bands, statistics) if statistics else None,
    )


def _join_statistics(bands: Sequence[Cast], parts: Sequence[Statistics]) -> Statistics:
    elements = flushed = clipped = signal = noise = 0.0
    for band, part in zip(bands, parts, strict=True):
        values = band.source.widen()
        energy = float(np.square(values[np.isfinite(values)], dtype=np.float64).sum())
        elements += values.size
        flushed += part.flushed_share * values.size
        clipped += part.clipped_share * values.size
        signal += energy
        noise += energy * 10 ** (-part.sqnr_db / 10)
    sqnr_db = 10 * math.log10(signal / noise) if noise else math.inf
    return Statistics(flushed / max(elements, 1), clipped / max(elements, 1), sqnr_db)
