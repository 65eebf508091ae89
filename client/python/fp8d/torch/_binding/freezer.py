"""Decides when a converted layer's weight is kept as FP8 alone."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fp8d._tensors.frameworks import outside_inference_mode
from fp8d.torch._binding.wide import set_wide
from fp8d.torch._frozen.weight import FrozenWeight, Stored

if TYPE_CHECKING:
    from fp8d.torch._binding.binding import Binding

_MAX_FLUSHED_SHARE = 0.02
# Rounding it to the same FP8 values again would erase a small change, such as a merged adapter.
WRITTEN = "its frozen weight has been written to"


def settle(binding: Binding) -> None:
    """Freezes each weight if that is wanted and it needs no gradient now."""
    for name in binding.weight_names:
        _settle(binding, name)


def _settle(binding: Binding, name: str) -> None:
    module = binding.module
    weight = module._parameters.get(name)
    if isinstance(weight, FrozenWeight):
        binding.to_freeze.pop(name, None)
        weight.stored.on_write = functools.partial(_note_write, binding)
    # Under `functional_call`, it may be another module's parameter.
    elif id(weight) == binding.to_freeze.get(name) and not why_wide(module, name):
        from fp8d.torch._local.freezing import cast

        assert weight is not None
        del binding.to_freeze[name]
        with outside_inference_mode():
            stored = cast(weight, binding.options["recipe"], binding.transposed)
            frozen = FrozenWeight(stored)
        if _flushed_share(weight, stored.payload) > _MAX_FLUSHED_SHARE:
            return  # The report can then show its outliers, and another recipe mend them.
        try:
            # An optimizer or a wrapper may hold the parameter, and so its wide values.
            torch.utils.swap_tensors(weight, frozen)  # type: ignore[no-untyped-call]
        except RuntimeError:
            module._parameters[name] = frozen  # type: ignore[assignment]
        _settle(binding, name)


def _flushed_share(weight: Tensor, payload: Tensor) -> float:
    """Of a stack, its worst expert's."""
    pairs = zip(weight, payload, strict=True) if weight.ndim == 3 else [(weight, payload)]
    flushed = [wide.count_nonzero() - (cast & 0x7F).count_nonzero() for wide, cast in pairs]
    return int(torch.stack(flushed).max()) / weight.shape[-2:].numel()


def why_wide(module: nn.Module, name: str) -> str | None:
    """Why that weight cannot be frozen now."""
    weight = module._parameters.get(name)
    if weight is None or weight.requires_grad:
        return "its weight needs a gradient"
    is_offloaded = getattr(getattr(module, "_hf_hook", None), "offload", False)
    if is_offloaded or hasattr(module, "_is_fsdp_managed_module") or weight.is_meta:
        return "its weight is sharded or offloaded"
    if type(weight) is not nn.Parameter or weight.numel() == 0:
        return "its weight is no plain matrix"
    return None


def _note_write(binding: Binding) -> None:
    """It takes the binding, since a weight that held its module would keep both in a cycle."""
    if WRITTEN not in getattr(binding.module, "_wide_because", ()):
        set_wide(binding.module, WRITTEN, True)
        warnings.warn(
            "a frozen FP8 weight has been written to, so its layer now runs in full precision. "
            'fp8d.torch.convert(model, frozen="fp8") rounds such weights to FP8 again',
            RuntimeWarning,
            stacklevel=1,
        )


def values_of(module: nn.Module, weight: FrozenWeight) -> Tensor:
    """For a pass that cannot use the bytes of one of the module's weights."""
    if weight.is_whole:
        return weight.stored.values()
    if not torch.compiler.is_compiling():
        frozen_weights(module)
    return weight.widen()


def frozen_weights(module: nn.Module) -> dict[str, Stored]:
    """By name. One that is written to, or is a part of another, becomes a plain parameter here."""
    return {name: s for name in list(module._parameters) if (s := _stored_of(module, name))}


def _stored_of(module: nn.Module, name: str) -> Stored | None:
    weight = module._parameters.get(name)
    if not isinstance(weight, FrozenWeight):
        return None
    if not weight.is_whole:
        module._parameters[name] = nn.Parameter(weight.widen(), False)
        return None
    if weight.stored.written is None:
        return weight.stored
    try:
        weight.thaw()
    except RuntimeError:  # It has the same memory, so writes through its views still count.
        module._parameters[name] = nn.Parameter(weight.widen(), False)
    return None


def moved(weight: FrozenWeight, move: Callable[[Tensor], Tensor]) -> FrozenWeight:
    """As `Module.to` and the like would leave it, without widening it."""
    like, stored = move(torch.empty(0, dtype=weight.dtype, device=weight.device)), weight.stored
    if (like.device, like.dtype) == (weight.device, weight.dtype):
        return weight
    return FrozenWeight(stored.to(like.device, like.dtype))


def after_load(binding: Binding, name: str, before: Stored | None) -> None:
    """Loaded values are frozen in turn, unless that would erase much of how they differ."""
    module = binding.module
    has_changed = before is not None and _stored_of(module, name) is None
    weight = module._parameters.get(name)
    if before and has_changed and weight is not None:
        if not binding.freezes or binding.options["recipe"] == "bf16" or why_wide(module, name):
            if not weight.requires_grad:
                _note_write(binding)
            return
        from fp8d.torch._local.freezing import cast

        old = dataclasses.replace(before, written=None).values().to(weight.device)
        new = cast(weight, binding.options["recipe"], binding.transposed).values()
        lost, change = (torch.dist(each.float(), weight.float()) for each in (new, old))
        # Only the values that were frozen are so far from the old ones, and all round to them.
        is_original = torch.equal(new, old) and change > weight.float().norm() / 100
        if lost > change / 4 and not is_original:
            _note_write(binding)
            return
    if has_changed or name in binding.to_freeze:
        binding.to_freeze[name] = id(weight)
    _settle(binding, name)
