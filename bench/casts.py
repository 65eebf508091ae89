"""Runs fp8d's cast kernels on PyTorch's tensors and its current stream, through the engine."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

import fp8d_engine
from bench.operations import DELAYED_SCALE, EPS, FP8, MX, TENSOR, Inputs, Operation


@functools.cache
def _open(device: torch.device) -> fp8d_engine.Device:
    return fp8d_engine.open_device(device.index if device.type == "cuda" else None)


def _outputs(operation: Operation, inputs: Inputs) -> dict[str, Tensor]:
    """All that the server has the kernels write for this operation."""
    x = inputs.x
    rows, cols = x.shape
    if operation.dequantize:
        return {"output": torch.empty_like(x, dtype=inputs.weight.dtype)}
    outputs = {}
    if "norm" in operation.producer:
        outputs["moments"] = x.new_empty((rows, 4), dtype=torch.float)
    if operation.data:
        outputs["data"] = x.new_empty((rows, cols), dtype=FP8)
    if operation.transposed:
        outputs["transposed"] = x.new_empty((cols, rows), dtype=FP8)
    if operation.group != TENSOR:
        table = [-(-n // (size or n)) for n, size in zip(x.shape, operation.group, strict=True)]
        for name in ("amax", "e8m0") if operation.group == MX else ("amax", "scale", "scale_inv"):
            outputs[name] = x.new_empty(table, dtype=torch.uint8 if name == "e8m0" else torch.float)
    return outputs


def _describe(
    operation: Operation, inputs: Inputs, outputs: dict[str, Tensor], zeroed: Tensor
) -> fp8d_engine.Cast:
    tensors = {
        "input": inputs.x,
        "zeroed": zeroed,
        "second": inputs.up,
        "weight": inputs.weight if "norm" in operation.producer else None,
        "bias": inputs.bias if operation.producer == "layer_norm" else None,
        "scale_inv": inputs.scale if operation.dequantize else None,
        **outputs,
    }
    return fp8d_engine.Cast(
        group=operation.group,
        tensor_scale=DELAYED_SCALE if operation.delayed else 0,
        producer=operation.producer,
        eps=EPS,
        **{name: to_dlpack(tensor) for name, tensor in tensors.items() if tensor is not None},
    )


class Casts:
    """One operation on several sets of inputs, each with outputs of its own."""

    def __init__(self, operation: Operation, sets: Sequence[Inputs]) -> None:
        self._device = _open(sets[0].x.device)
        self._outputs = [_outputs(operation, inputs) for inputs in sets]
        size = max(
            fp8d_engine.zeroed_bytes(self._device, rows, cols, operation.group)
            for rows, cols in (inputs.x.shape for inputs in sets)
        )
        self._zeroed = sets[0].x.new_zeros((len(sets), size // 4), dtype=torch.float32)
        described = zip(sets, self._outputs, self._zeroed, strict=True)
        self._casts = fp8d_engine.Casts(
            self._device, [_describe(operation, *each) for each in described]
        )

    def run_each(self) -> None:
        """One fill of the accumulators and then each set alone, as in a call of many operations."""
        self._zero()
        self._casts.run(self._stream())

    def run_batch(self) -> None:
        """Call `finish` after a few, to free their launches' tables."""
        self._zero()
        self._casts.run(self._stream(), batched=True)

    def run_and_finish(self, timed: bool) -> list[tuple[str, float]]:
        """Each set alone. With `timed`, it gives the kernels' names and seconds."""
        stream = self._stream()
        self._casts.run(stream, timed=timed)
        return self._device.finish(stream)

    def finish(self) -> None:
        self._device.finish(self._stream())

    def results(self, index: int) -> dict[str, Tensor]:
        return {"amax": self._zeroed[index, 0], **self._outputs[index]}

    def _zero(self) -> None:
        if self._zeroed.is_cuda:
            self._zeroed.zero_()
        else:
            # PyTorch's threads would go on spinning afterwards, on the cores that the cast needs.
            self._zeroed.numpy().fill(0)

    def _stream(self) -> int:
        return torch.cuda.current_stream().cuda_stream if self._zeroed.is_cuda else 0
