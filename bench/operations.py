"""The operations that are timed, each with its formula in plain PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
DELAYED_SCALE = 24.0
EPS = 1e-5

Producer = Literal["none", "layer_norm", "rms_norm", "swiglu"]
# Rows and columns; 0 spans the matrix.
Group = tuple[int, int]
TENSOR: Group = (0, 0)
MX: Group = (1, 32)


class Inputs(NamedTuple):
    x: Tensor
    up: Tensor | None
    weight: Tensor
    bias: Tensor
    scale: Tensor


@dataclass(frozen=True)
class Operation:
    name: str
    group: Group = TENSOR
    delayed: bool = False
    data: bool = True
    transposed: bool = False
    producer: Producer = "none"
    dequantize: bool = False

    def floor_bytes(self, element_size: int) -> float:
        """The bytes that each element must move, reading the input once for each pass."""
        payloads = self.data + self.transposed
        two_passes = self.group[0] == 0 and payloads > 0 and not (self.delayed or self.dequantize)
        reads = (2 if self.producer == "swiglu" else 1) * (2 if two_passes else 1)
        group_size = self.group[0] * self.group[1]
        scales = (1 if self.group == MX else 4) / group_size if group_size else 0
        return reads * element_size + payloads + scales

    def make_inputs(self, rows: int, cols: int, dtype: torch.dtype, device: str) -> Inputs:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=device)

        x = normal(rows, cols)
        return Inputs(
            x.to(FP8) if self.dequantize else x,
            normal(rows, cols) if self.producer == "swiglu" else None,
            1 + normal(cols) / 8,
            normal(cols) / 8,
            torch.tensor(DELAYED_SCALE, device=device),
        )

    def formula(self, inputs: Inputs) -> dict[str, Tensor]:
        if self.dequantize:
            return {"output": (inputs.x.float() * inputs.scale).to(inputs.weight.dtype)}
        values = self._produce(inputs)
        if not (self.data or self.transposed):
            return {"amax": torch.linalg.vector_norm(values, torch.inf).float()}
        rows, cols = values.shape
        grouped, dims = self._split(values)
        amax = grouped.abs().amax(dim=dims, keepdim=True).float()
        results = {"amax": amax}
        if self.delayed:
            scale = inputs.scale
        elif self.group == MX:
            exponent = ((amax * (1 / FP8_MAX)).view(torch.int32) + 0x7FFFFF) >> 23
            scale = ((254 - exponent) << 23).view(torch.float32)
            results = {"e8m0": exponent.to(torch.uint8)}
        else:
            scale = (FP8_MAX / amax.double().clamp(min=1e-12)).float()
            results = {"scale": scale}
        payload = (grouped.float() * scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)
        if payload.dim() == 4:
            payload = payload.flatten(2).flatten(0, 1)[:rows, :cols]
        if self.data:
            results["data"] = payload.contiguous()
        if self.transposed:
            results["transposed"] = payload.t().contiguous()
        return results

    def _produce(self, inputs: Inputs) -> Tensor:
        x, up, weight, bias, _ = inputs
        width = x.shape[-1:]
        if self.producer == "layer_norm":
            return functional.layer_norm(x.float(), width, weight.float(), bias.float(), EPS)
        if self.producer == "rms_norm":
            return functional.rms_norm(x.float(), list(width), weight.float(), EPS)
        return x if up is None else functional.silu(x.float()) * up.float()

    def _split(self, values: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """A view of the values, and the dimensions along which its groups lie."""
        down, across = self.group
        if not (down and across):
            return values, tuple(dim for dim, size in enumerate(self.group) if size == 0)
        rows, cols = values.shape
        if rows % down or cols % across:
            values = functional.pad(values, (0, -cols % across, 0, -rows % down))
        return values.view(-1, down, values.shape[1] // across, across), (1, 3)


OPERATIONS = [
    Operation("amax", data=False),
    Operation("delayed", delayed=True),
    Operation("delayed_both", delayed=True, transposed=True),
    Operation("dynamic"),
    Operation("dynamic_both", transposed=True),
    Operation("row", group=(1, 0)),
    Operation("column_transposed", group=(0, 1), data=False, transposed=True),
    Operation("1x128", group=(1, 128)),
    Operation("128x1", group=(128, 1)),
    Operation("128x128", group=(128, 128)),
    Operation("mx", group=MX),
    Operation("layer_norm", delayed=True, producer="layer_norm"),
    Operation("rms_norm", delayed=True, producer="rms_norm"),
    Operation("rms_norm_row", group=(1, 0), producer="rms_norm"),
    Operation("rms_norm_dynamic", producer="rms_norm"),
    Operation("swiglu", delayed=True, producer="swiglu"),
    Operation("swiglu_row", group=(1, 0), producer="swiglu"),
    Operation("dequantize", dequantize=True),
]
