"""What becomes of each module in a transformer layer, as things stand."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
from torch import nn

from fp8d.torch._equivalence import proofs
from fp8d.torch._equivalence.interception import has_global_hooks, interception, is_library_code
from fp8d.torch._experts.variants import is_experts
from fp8d.torch._fusion import families, lora
from fp8d.torch._modules.converted import Converted
from fp8d.torch._modules.linear import converted_class, is_patched

if TYPE_CHECKING:
    from fp8d.torch._binding.binding import Binding
    from fp8d.torch._local.scaling import LocalScaling


_base_of: Any = functools.cache(families.base_of)


class Kind(enum.Enum):
    LAYER = enum.auto()
    # A dropout that drops nothing.
    IDENTITY = enum.auto()
    # An attention or an MLP.
    PARENT = enum.auto()
    # A router and its experts. It is called as it is, so its parts may do anything.
    MIXTURE = enum.auto()
    # Of a LoRA layer that is fused.
    ADAPTER = enum.auto()


# Text says why a module runs unfused. It completes a sentence about the module.
Role: TypeAlias = Kind | lora.Lora | proofs.Norm | proofs.Activation | str


class Scope(NamedTuple):
    """What the layers of a transformer layer's blocks have in common.

    Attributes:
        home: The Python module that has the family's classes.
        owner: One of those layers. It keeps the blocks that have no layer of their own.
        roles: Those that have been decided.
    """

    home: str
    scaling: LocalScaling
    owner: Binding
    device: torch.device
    training: bool
    roles: dict[nn.Module, Role]

    def role_of(self, module: nn.Module) -> Role:
        if (role := self.roles.get(module)) is None:
            role = self.roles[module] = self._decide(module)
        return role

    def _decide(self, module: nn.Module) -> Role:
        if isinstance(module, Converted) and not module._binding.experts:
            return interception(module) or self._role_of_layer(module)
        kind = type(module)
        is_parent = kind.__module__ == self.home and bool(module._modules)
        only_records = is_parent and all(map(records_weights, module._forward_hooks.values()))
        if cause := interception(module, forward_hooks=not only_records):
            return cause
        if lora.is_lora(module):
            return self._role_of_lora(module)
        if isinstance(module, nn.Linear) or kind.__name__ == "Conv1D":
            return "is not converted"
        is_library = kind.__module__.startswith(("torch.nn.", "transformers."))
        if is_library and is_library_code(kind.forward):
            if kind is nn.Dropout:
                return Kind.IDENTITY if proofs.drops_nothing(module) else "drops values"
            if is_parent:
                return Kind.MIXTURE if any(map(is_experts, module.modules())) else Kind.PARENT
            if not module._modules and (proven := proofs.of_module(module, kind)):
                return proven
        return f"is a {kind.__module__}.{kind.__name__} that the kernels are not known to match"

    def _role_of_lora(self, module: Any) -> Role:
        if (base := self.role_of(module.base_layer)) is not Kind.LAYER:
            return f"has a base layer that {base if isinstance(base, str) else 'is not converted'}"
        if isinstance(role := lora.role_of(module), lora.Lora):
            self.roles.update(dict.fromkeys(lora.parts_of(module, role), Kind.ADAPTER))
        return role

    def _role_of_layer(self, layer: Any) -> Role:
        binding = layer._binding
        if type(layer) is not converted_class(layer._plain_class):
            return "has had its class changed"
        if layer._wide_because:
            return f"runs wide, since {layer._wide_because[0]}"
        if binding.transposed and is_patched(layer):
            return "has been patched"
        if not binding.fuses:
            return "was converted with fuse=False"
        if binding.was_remote:
            return "ran on the server"
        if binding.local is None or not binding.runs_locally(self.device):
            return "runs on the server"
        if binding.local.scaling is not self.scaling:
            return "has another session than its neighbours"
        return Kind.LAYER if layer.training == self.training else "is in another mode"


def why_unfused(plain: Any) -> str | None:
    """For all transformer layers whose class was `plain` before `convert`."""
    base = _base_of(plain)
    if has_global_hooks():
        return "PyTorch has a hook for all modules"
    if plain.forward is not base.forward or not is_library_code(base.forward):
        return f"{plain.__name__}.forward has been replaced"
    return None


def runs_in_process(layer: Converted, device: torch.device) -> bool:
    binding = layer._binding
    return not (layer._wide_because or binding.was_remote) and binding.runs_locally(device)


def scope_of(layer: nn.Module, plain: Any, device: torch.device) -> Scope | None:
    """None unless one of the transformer layer's own projections runs in this process."""
    for parent in layer._modules.values():
        for module in parent.children() if parent is not None else ():
            child: Any = module.base_layer if lora.is_lora(module) else module
            is_projection = isinstance(child, Converted) and not child._binding.experts
            if is_projection and runs_in_process(child, device):
                binding, home = child._binding, _base_of(plain).__module__
                assert binding.local is not None
                return Scope(home, binding.local.scaling, binding, device, layer.training, {})
    return None


def survey(layer: Any, device: torch.device) -> tuple[list[nn.Module], list[str]]:
    """A FusedLayer's linear layers that are fused, and why anything else in it is not."""
    from fp8d.torch._local import rope

    if cause := why_unfused(layer._plain_class):
        return [], [cause]
    if (scope := scope_of(layer, layer._plain_class, device)) is None:
        return [], ["none of its transformer layer's own projections runs in FP8 in this process"]
    roles: list[tuple[str, Any, Role]] = list(_roles_in(layer, scope))
    fused = [module for _, module, role in roles if role is Kind.LAYER]
    fused += [module.base_layer for _, module, role in roles if isinstance(role, lora.Lora)]
    causes = [f"{name} {role}" for name, _, role in roles if isinstance(role, str)]
    for name, module, role in roles:
        forward: Any = type(module).forward
        rotates = role is Kind.PARENT and families.ROPE in forward.__code__.co_names
        if rotates and not proofs.is_rope(forward.__globals__[families.ROPE], partial=False):
            causes.append(f"{name} has another {families.ROPE} than that of transformers")
        elif rotates and not rope.takes_heads(size := getattr(module, "head_dim", 0)):
            causes.append(f"{name} has heads of {size}, which the RoPE kernel does not take")
    return fused, causes


def _roles_in(
    parent: nn.Module, scope: Scope, prefix: str = ""
) -> Iterator[tuple[str, nn.Module, Role]]:
    for name, module in parent.named_children():
        role = scope.role_of(module)
        yield prefix + name, module, role
        if role is Kind.PARENT:
            yield from _roles_in(module, scope, f"{prefix}{name}.")


def records_weights(hook: Any) -> bool:
    """transformers leaves such a hook on each attention once any output has been asked for."""
    if not (is_library_code(hook) and hook.__name__ == "output_capturing_hook"):
        return False
    index: int = hook.__closure__[hook.__code__.co_freevars.index("index")].cell_contents
    return index > 0
