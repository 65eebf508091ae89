"""FSDP2's all-gather in FP8: each rank casts its shard with the whole weight's scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import fp8d
from fp8d.torch._mirror import Mirror, is_sharded, mirrors_of
from fp8d.torch._ranks import Group, reduce_max

_E4M3_MAX, _MIN_AMAX = 448.0, 1e-12
_aten = torch.ops.aten
# The ways in which FSDP2, `Module.to` and `to_empty` derive a parameter from another.
_DERIVING = {
    _aten._pin_memory,
    _aten._to_copy,
    _aten.alias,
    _aten.as_strided,
    _aten.clone,
    _aten.detach,
    _aten.empty_like,
    _aten.new_zeros,
    _aten.slice,
    _aten.split,
    _aten.view,
}


def precompute_scales(session: fp8d.Session) -> None:
    """Finds the scale of every changed weight that is all-gathered in FP8.

    It takes one call, and one all-reduce for each group of ranks that weights are sharded over, so
    all ranks must call it together. A tie does so after each step, and an all-gather if need be.
    """
    stale = [m.gather for m in mirrors_of(session) if m.gather and m.gather.scale is None]
    stale = [gather for gather in stale if gather.locate()]
    if not stale:
        return
    found = session.compute_scales([gather.shard for gather in stale])
    by_group: dict[Group, list[int]] = {}
    for index, gather in enumerate(stale):
        by_group.setdefault(gather.group, []).append(index)
    for group, indices in by_group.items():
        amaxes = reduce_max([found[index].amax for index in indices], group)
        scales = (_E4M3_MAX / np.maximum(amaxes, _MIN_AMAX)).astype(np.float32)
        for index, scale in zip(indices, scales.tolist(), strict=True):
            stale[index].scale = scale


def plain(weight: Any) -> Tensor:
    """The same memory without the wrapper, so that a checkpoint does not depend on fp8d."""
    if not is_sharded(weight):
        return weight.wrapped if isinstance(weight, _Weight) else weight
    local: Tensor = type(weight).from_local(
        plain(weight.to_local()),
        weight.device_mesh,
        weight.placements,
        shape=weight.shape,
        stride=weight.stride(),
    )
    return local


class Gather:
    """One weight's way from its shard to the server. Making it wraps the module's parameter.

    Attributes:
        shard, group: This rank's rows and the ranks that hold the rest, once `locate` has them.
        scale: The whole weight's; None from a change until the next `precompute_scales`.
    """

    shard: Tensor
    group: Group

    def __init__(self, mirror: Mirror) -> None:
        self._mirror, self.session = mirror, mirror.session
        self.scale: float | None = None
        self._sharded: Tensor | None = None
        self._cast: Tensor | None = None
        self._whole: tuple[Tensor, float] | None = None
        weight, _ = mirror.parameters()
        mirror.module.weight = nn.Parameter(_Weight(weight.detach(), self), weight.requires_grad)

    def reset(self) -> None:
        self.scale = self._cast = None

    def locate(self) -> bool:
        """Whether the weight is sharded. While it is gathered, the module has another parameter."""
        weight: Any = self._mirror.parameters()[0]
        if weight is not self._sharded and is_sharded(weight):
            if not weight.placements[-1].is_shard(0):
                raise fp8d.InvalidArgumentError(
                    f'layer "{self._mirror.name}": fp8_all_gather needs weights sharded by rows, '
                    f"not as {weight.placements}"
                )
            self._sharded, self.group = weight, weight.device_mesh.get_group(-1)
        if self._sharded is None:
            return False
        self.shard = self._sharded._local_tensor.wrapped  # type: ignore[attr-defined]
        return True

    def cast_shard(self) -> tuple[Tensor, float]:
        """The bytes to send, and their scale. One call casts all the shards that have changed."""
        if self.scale is None:
            precompute_scales(self.session)
        if self._cast is None:
            gathers = [mirror.gather for mirror in mirrors_of(self.session) if mirror.gather]
            stale = [g for g in gathers if g._cast is None and g.scale is not None]
            casts = self.session.quantize([g.shard for g in stale], scale=[g.scale for g in stale])
            for gather, cast in zip(stale, casts, strict=True):
                # Gloo has no FP8 types.
                gather._cast = cast.data.view(torch.uint8)
        assert self._cast is not None
        assert self.scale is not None
        return self._cast, self.scale

    def receive(self, payload: Tensor, scale: float) -> None:
        self._whole = payload, scale

    def whole(self) -> tuple[Tensor, float]:
        """The gathered payload and its scale. FSDP2 frees the payload when it reshards."""
        if self._whole is None:
            raise fp8d.InvalidArgumentError(
                f'layer "{self._mirror.name}" was converted with fp8_all_gather, but is not '
                "sharded; call fully_shard on the model, or leave the option out"
            )
        return self._whole


class _Weight(Tensor):
    """Carries FSDP2's all-gather hooks, which it looks for on a parameter's local tensor."""

    wrapped: Tensor
    _gather: Gather
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, wrapped: Tensor, gather: Gather) -> _Weight:
        weight = Tensor._make_wrapper_subclass(
            cls,
            wrapped.shape,
            strides=wrapped.stride(),
            storage_offset=wrapped.storage_offset(),
            dtype=wrapped.dtype,
            device=wrapped.device,
        )
        weight.wrapped, weight._gather = wrapped, gather
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.wrapped)

    def __tensor_flatten__(self) -> tuple[list[str], Gather]:
        return ["wrapped"], self._gather

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], gather: Gather, *_: object) -> _Weight:
        return _Weight(tensors["wrapped"], gather)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        plain_args, plain_kwargs = tree_map_only(cls, lambda w: w.wrapped, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        if func.overloadpacket not in _DERIVING or not isinstance(args[0], cls):
            return result
        gather = args[0]._gather
        makes_shard = func.overloadpacket is _aten.new_zeros or (
            func.overloadpacket is _aten.empty_like and args[0].is_meta
        )
        if makes_shard and not result.is_meta:
            # That is `fully_shard` or `to_empty`. Where the server can read it, it is never copied.
            result = gather.session.empty(result.shape, result.dtype, device=result.device).zero_()
        return tree_map_only(Tensor, lambda tensor: cls(tensor, gather), result)

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: object, module: object, policy: object
    ) -> tuple[tuple[Tensor], tuple[int, float]]:
        payload, scale = self._gather.cast_shard()
        if missing := -(-size[0] // mesh.size()) - len(payload):
            payload = nn.functional.pad(payload, (0, 0, 0, missing))
        return (payload.to(self.device),), (size[0], scale)

    def fsdp_post_all_gather(
        self,
        outputs: Sequence[Tensor],
        metadata: tuple[int, float],
        dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor]] | None:
        """The module gets the payload's values, so that any other use of its weight is right."""
        rows, scale = metadata
        payload = outputs[0][:rows].view(torch.float8_e4m3fn)
        self._gather.receive(payload, scale)
        # Through `.data`, since gathering the same values again is no new version.
        values = torch.empty_like(payload, dtype=dtype) if out is None else out.data
        values.copy_(payload).div_(scale)
        return (values, (values,)) if out is None else None
