"""The requests that bring a trainer's steps to the server."""

from __future__ import annotations

from collections.abc import Sequence

from fp8d._calls.trainer import StepRecord
from fp8d._recovery.server_slots import Amax
from fp8d._recovery.step_ledger import observe_request
from fp8d._tensors.enums import DEVICE_KINDS, FORMATS
from fp8d.v1 import quantize_pb2, run_pb2, session_pb2

# Well under the server's default limit, and enough for any histogram.
_MAX_KERNEL_SAMPLES = 1024
_COUNTS = ("elements", "nonfinite", "clipped", "recasts")


def merge(records: Sequence[StepRecord]) -> StepRecord:
    """The last record, with the counts and the kernel times of all."""
    kernels = [kernel for record in records for kernel in record.kernels]
    elements, nonfinite, clipped, recasts = (
        sum(getattr(record, count) for record in records) for count in _COUNTS
    )
    last, sample = records[-1], kernels[-_MAX_KERNEL_SAMPLES:]
    worst = next((record.worst for record in reversed(records) if record.worst), ())
    return StepRecord(
        last.step, last.amaxes, elements, nonfinite, clipped, recasts, last.device, sample, worst
    )


def add_report(run: run_pb2.RunRequest, record: StepRecord) -> None:
    report = run.operations.add().report
    report.device = DEVICE_KINDS.number(record.device)
    report.elements, report.nonfinite = record.elements, record.nonfinite
    report.clipped, report.recasts = record.clipped, record.recasts
    for kernel, seconds, size, flops in record.kernels[:_MAX_KERNEL_SAMPLES]:
        report.kernels.add(kernel=kernel, seconds=seconds, bytes=size, flops=flops)
    for slot, recasts, nonfinite, (sqnr_db, flushed_share, amax) in record.worst:
        quality = session_pb2.CastQuality(sqnr_db=sqnr_db, flushed_share=flushed_share, amax=amax)
        report.worst.add(slot=slot, recasts=recasts, nonfinite=nonfinite, quality=quality)


class ObserveBuilder:
    """Reuses its messages while the slots stay the same. For one thread.

    The training thread waits for the GIL meanwhile, and setting an amax takes a tenth of the time
    that making an observation does.
    """

    def __init__(self) -> None:
        self._layout: object = None
        self._requests: list[session_pb2.ObserveRequest] = []
        self._observations: list[quantize_pb2.Observation] = []

    def build(self, amaxes: Sequence[Amax], most: int) -> list[session_pb2.ObserveRequest]:
        """Requests of at most that many amaxes, valid until the next call. They carry no step."""
        if not amaxes:
            return []
        slots, formats, values = zip(*amaxes, strict=True)
        if (layout := (slots, formats, most)) != self._layout:
            seen = [(slot, FORMATS.number(format), 0.0) for slot, format, _ in amaxes]
            parts = (seen[start : start + most] for start in range(0, len(seen), most))
            self._requests = [observe_request(0, part) for part in parts]
            self._observations = [o for request in self._requests for o in request.observations]
            self._layout = layout
        for observation, amax in zip(self._observations, values, strict=True):
            observation.amax = amax
        return self._requests
