"""The classes that `convert` gives to transformer layers, and to the norm after the last one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fp8d.torch._equivalence import proofs
from fp8d.torch._equivalence.interception import is_library_code
from fp8d.torch._equivalence.operands import unsupported_feature
from fp8d.torch._fusion import deferred, families, roles, transformer_layer
from fp8d.torch._modules.converted import bindings_in, set_class

# It gets the module, its plain class, and the call's arguments.
_Forward = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


def fuse_model(model: nn.Module) -> None:
    for module in model.modules():
        kind: Any = type(module)
        if families.base_of(kind) and not isinstance(module, families.FusedLayer):
            set_class(module, _subclass(kind, transformer_layer.forward, families.FusedLayer))
        layers = module._modules.get("layers")
        if isinstance(layers, nn.ModuleList) and layers and families.base_of(type(layers[-1])):
            _fuse_final_norm(module._modules.get("norm"), layers[-1])


def _fuse_final_norm(norm: Any, last_layer: nn.Module) -> None:
    """Only transformers' own norms take several kernels."""
    bindings = [binding for binding in bindings_in(last_layer).values() if binding.fuses]
    kind: Any = type(norm)
    if bindings and kind.__module__.startswith("transformers."):
        set_class(norm, _subclass(kind, _final_norm))
    if bindings and hasattr(norm, "_plain_class"):
        vars(norm)["_binding"] = bindings[0]


def _final_norm(module: Any, plain: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A copy of a module that accelerate has hooked keeps this forward, but has no binding.
    binding = vars(module).get("_binding")
    layer = binding and binding.module
    if (
        len(args) == 1
        and getattr(layer, "_binding", None) is binding is not None
        and is_library_code(plain.forward)
        and roles.runs_in_process(layer, args[0].device)
    ):
        norm = proofs.of_module(module, plain)
        if isinstance(norm, proofs.Norm) and (
            step := deferred.Step.of_norm(module, norm, args[0], False)
        ):
            return deferred.run_block(args[0], [step], args[0].dtype, module.training, binding)
    return plain.forward(module, *args, **kwargs)


@functools.cache
def _subclass(plain: Any, fused: _Forward, *marks: type) -> type[nn.Module]:
    """It keeps the name, by which libraries choose what to shard, to checkpoint or to decay."""

    @functools.wraps(plain.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        # The compiler fuses these operations by itself.
        if torch.compiler.is_compiling() or not deferred.is_plain(x) or unsupported_feature():
            return plain.forward(self, *args, **kwargs)
        return fused(self, plain, args, kwargs)

    def reduce(self: Any, _: object) -> tuple[object, ...]:
        """A copy is plain, as its linear layers are."""
        state = {name: value for name, value in self.__getstate__().items() if name != "_binding"}
        return object.__new__, (plain,), state

    members = {"forward": forward, "__reduce_ex__": reduce, "_plain_class": plain}
    return type(plain.__name__, (plain, *marks), members)
