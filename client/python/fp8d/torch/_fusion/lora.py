"""Finds out whether a LoRA layer of peft is one that a block can compute."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from fp8d.torch._equivalence import proofs
from fp8d.torch._equivalence.interception import interception, is_library_code


class Lora(NamedTuple):
    """`adapter` is the name of the one that acts, if any does."""

    adapter: str | None


def is_lora(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def role_of(module: Any) -> Lora | str:
    """Text says why it runs unfused. It completes a sentence about the module."""
    if module.disable_adapters and module.merged:
        return "is about to unmerge its adapter"
    acts = not (module.disable_adapters or module.merged)
    names = [name for name in module.active_adapters if acts and name in module.lora_A]
    if len(names) > 1:
        return "has several active adapters"
    role = Lora(names[0] if names else None)
    if names and (cause := _why_not_plain(module, names[0])):
        return cause
    if not (is_library_code(type(module).forward) and proofs.is_lora(module, role.adapter)):
        return "computes something else than LoRA"
    return role


def _why_not_plain(module: Any, name: str) -> str | None:
    if name in module.lora_variant or type(module.scaling[name]) not in (int, float):
        return "has a variant of LoRA, such as DoRA"
    dropout, *factors = (each[name] for each in (module.lora_dropout, module.lora_A, module.lora_B))
    if any(type(f) is not nn.Linear or f.bias is not None or interception(f) for f in factors):
        return "has an adapter with a bias, a hook or another class"
    if interception(dropout) or not (type(dropout) is nn.Identity or proofs.drops_nothing(dropout)):
        return "has an adapter with dropout"
    return None


def parts_of(module: Any, role: Lora) -> list[nn.Module]:
    """The other modules that the role depends on."""
    tables = [module.lora_dropout, module.lora_A, module.lora_B]
    return tables + [table[role.adapter] for table in tables if role.adapter is not None]


def settings_of(module: Any) -> list[Any]:
    """Its dicts and lists that peft changes in place."""
    return [module.scaling, module.lora_variant, module.merged_adapters, module._active_adapter]
