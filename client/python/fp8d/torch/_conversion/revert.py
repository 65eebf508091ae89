"""Takes a converted model back to full precision, for a while or for good."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

import fp8d
from fp8d.torch._binding.freezer import frozen_weights
from fp8d.torch._binding.wide import set_wide
from fp8d.torch._conversion.convert import keep_unfused
from fp8d.torch._modules.converted import Converted, bindings_in, make_plain, set_class
from fp8d.torch._modules.norm_mlp import NormMLP

_Model = TypeVar("_Model", bound=nn.Module)
_DISABLED = "it is inside fp8d.torch.disabled"


@contextlib.contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    """Inside the block, the model computes what the plain one would, and records no amax.

    It acts on the model, and so on every thread that calls it.
    """
    layers = [module for module in model.modules() if isinstance(module, Converted)]
    for layer in layers:
        set_wide(layer, _DISABLED, True)
    try:
        yield
    finally:
        for layer in layers:
            set_wide(layer, _DISABLED, False)


def revert(model: _Model) -> _Model:
    """Makes it the plain model again, in place, and returns it. Frozen weights are widened."""
    bindings = bindings_in(model)
    for name, binding in bindings.items():
        if binding.gather:
            raise fp8d.InvalidArgumentError(
                f'layer "{name}" has fp8_all_gather, so it cannot be reverted; load its '
                "state_dict() into a plain model"
            )
    for module in model.modules():
        if isinstance(module, Converted):
            for stored in frozen_weights(module).values():
                stored.written = stored.values()
            frozen_weights(module)
            make_plain(module)
        elif isinstance(module, NormMLP):
            module._binding = None
        elif plain := getattr(type(module), "_plain_class", None):
            vars(module).pop("_binding", None)
            # fully_shard's class derives from ours, which fuses nothing by itself.
            if "_plain_class" in vars(type(module)):
                set_class(module, plain)
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is keep_unfused]:
            del module._forward_pre_hooks[key]
    for binding in bindings.values():
        binding.group.models.discard(model)
        binding.leave()
        if not binding.group.bindings:
            binding.group.remove_tie()
        if binding.weight_sync:
            binding.weight_sync.close()
    return model
