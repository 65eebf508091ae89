"""A weight's way from its shard, through the all-gather, to its layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

import fp8d
from fp8d.torch._fsdp.shard import Shard
from fp8d.torch._local.gathered import GatheredWeight
from fp8d.torch._ranks import Group, is_sharded, shared_scales

if TYPE_CHECKING:
    from fp8d.torch._binding.binding import Binding
    from fp8d.torch._binding.group import LayerGroup


def precompute(layers: LayerGroup) -> None:
    """Finds the scale of each changed weight, by one all-reduce for each group of ranks."""
    gathers = _gathers_of(layers)
    batches: dict[tuple[Group, torch.device], list[Gather]] = {}
    for gather in [g for g in gathers if g.scale is None and g.locate()]:
        batches.setdefault((gather.group, gather.shard.device), []).append(gather)
    for (group, device), stale in batches.items():
        scales: Sequence[Tensor | float]
        if stale[0].binding.runs_locally(device):
            from fp8d.torch._local import shards

            scales = shards.find_scales([gather.shard for gather in stale], group)
        else:
            found = stale[0].session.compute_scales([gather.shard for gather in stale])
            amaxes = torch.tensor([each.amax for each in found], device="cpu").float()
            scales = shared_scales(amaxes, group).tolist()
        for gather, scale in zip(stale, scales, strict=True):
            gather.scale = scale


def _gathers_of(layers: LayerGroup) -> list[Gather]:
    return [binding.gather for binding in layers.bindings.values() if binding.gather]


class Gather:
    """Making it wraps the module's parameter.

    Attributes:
        shard, group: This rank's rows and the ranks that hold the rest, once `locate` has them.
        scale: The whole weight's: a number if the server casts the shard, and otherwise as
            `shards.find_scales` gives it. None from a change until the next `precompute`.
    """

    shard: Tensor
    group: Group

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self.scale: Tensor | float | None = None
        self._sharded: Tensor | None = None
        self._cast: Tensor | None = None
        self._whole: tuple[Tensor, float] | None = None
        weight: Any = binding.module.weight
        binding.module.weight = nn.Parameter(Shard(weight.detach(), self), weight.requires_grad)

    @property
    def session(self) -> fp8d.Session:
        assert self.binding.session is not None
        return self.binding.session

    def reset(self) -> None:
        self.scale = self._cast = None

    def place(self, shard: Tensor) -> Tensor:
        """Where the server can read a new shard, it is never copied."""
        if self.binding.runs_locally(shard.device):
            return shard
        placed: Tensor = self.session.empty(shard.shape, shard.dtype, device=shard.device)
        return placed.zero_()

    def locate(self) -> bool:
        """Whether the weight is sharded. While it is gathered, the module has another parameter."""
        weight: Any = self.binding.module.weight
        if weight is not self._sharded and is_sharded(weight):
            if not weight.placements[-1].is_shard(0):
                raise fp8d.InvalidArgumentError(
                    f'layer "{self.binding.name}": fp8_all_gather needs weights sharded by rows, '
                    f"not as {weight.placements}"
                )
            self._sharded, self.group = weight, weight.device_mesh.get_group(-1)
        if self._sharded is None:
            return False
        self.shard = self._sharded._local_tensor.wrapped  # type: ignore[attr-defined]
        return True

    def cast_shard(self) -> tuple[Tensor, Tensor | float]:
        """The bytes to send, as uint8 since gloo has no FP8, and what `receive` needs with them."""
        if self.scale is None:
            precompute(self.binding.group)
        assert self.scale is not None
        if isinstance(self.scale, Tensor):
            from fp8d.torch._local import shards

            return shards.cast(self.shard, self.scale)
        if self._cast is None:  # One call casts all the shards that have changed.
            gathers = _gathers_of(self.binding.group)
            stale = [g for g in gathers if g._cast is None and isinstance(g.scale, float)]
            casts = self.session.quantize([g.shard for g in stale], scale=[g.scale for g in stale])
            for gather, cast in zip(stale, casts, strict=True):
                gather._cast = cast.data.view(torch.uint8)
        assert self._cast is not None
        return self._cast, self.scale

    def receive(
        self, payload: Tensor, scale: Tensor | float, dtype: torch.dtype, out: Any
    ) -> tuple[Tensor, Tensor]:
        """The module's weight, which is `out` if that is given, and the memory that it holds."""
        if isinstance(scale, Tensor):
            scale_inv = scale.to(payload.device)
            if out is None:
                return GatheredWeight(payload, scale_inv, dtype), payload
            out.scale_inv = scale_inv
            return out, payload
        # The module gets the payload's values, so that any other use of its weight is right.
        self._whole = payload.view(torch.float8_e4m3fn), scale
        # Through `.data`, since gathering the same values again is no new version.
        values = torch.empty_like(payload, dtype=dtype) if out is None else out.data
        values.copy_(self._whole[0]).div_(scale)
        return values, values

    def whole(self) -> tuple[Tensor, float]:
        """For the server: the gathered payload and its scale. FSDP2 frees it when it reshards."""
        if self._whole is None:
            raise fp8d.InvalidArgumentError(
                f'layer "{self.binding.name}" was converted with fp8_all_gather, but is not '
                "sharded; call fully_shard on the model, or leave the option out"
            )
        return self._whole
