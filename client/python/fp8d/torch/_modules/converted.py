"""What the classes that `convert` gives to layers and experts have in common."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import fp8d
from fp8d.torch._binding import freezer, wide
from fp8d.torch._binding.binding import Binding
from fp8d.torch._frozen.weight import FrozenWeight
from fp8d.torch._frozen.wide_copy import WideCopy
from fp8d.torch._fsdp import shard

# Where accelerate's hooks keep a module's `forward`, and where they leave it when they go.
FORWARD_ATTRIBUTES = ("_old_forward", "forward")
_OURS = ("_binding", "_plain_class", wide.ATTRIBUTE)


def output_type(x: Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def is_own_forward(module: nn.Module, attribute: str) -> bool:
    """Whether the instance holds its class's `forward` under that name."""
    return getattr(vars(module).get(attribute), "__func__", None) is type(module).forward


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """A bound `forward` that the instance holds follows its class."""
    bound = [name for name in FORWARD_ATTRIBUTES if is_own_forward(module, name)]
    module.__class__ = kind
    vars(module).update({name: types.MethodType(kind.forward, module) for name in bound})


class Converted(nn.Module):
    """The base of the classes that `convert` gives to layers. It constructs none itself."""

    _binding: Binding
    _plain_class: type[nn.Module]
    # See `set_wide`.
    _wide_because: tuple[str, ...] = ()
    weight: Any
    bias: Any

    def __init__(self, *_: object, **__: object) -> None:
        raise fp8d.InvalidArgumentError("make a torch.nn.Linear, and call fp8d.torch.convert on it")

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """A plain layer again, as for an average of the weights."""
        kind = type(self)
        plain: nn.Module = object.__new__(kind)
        memo[id(self)] = plain
        state = {name: value for name, value in vars(self).items() if name not in _OURS}
        vars(plain).update(copy.deepcopy(state, memo), _plain_class=self._plain_class)
        make_plain(plain)
        return plain

    def operands(self) -> tuple[Tensor | None, ...]:
        """The weight as [N, K] and the bias; or a frozen one's bytes, the bias and the scales."""
        binding = self._binding
        if binding.to_freeze and not torch.compiler.is_compiling():
            freezer.settle(binding)
        weight: Any = self.weight
        if type(weight) is FrozenWeight:
            if weight.has_bytes(binding.transposed):
                return weight.stored.payload, self.bias, weight.stored.scale_inv
            weight = freezer.values_of(self, weight)
        return weight.t() if binding.transposed else weight, self.bias

    def _run_wide(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            freezer.frozen_weights(self)
        elif type(weight := self.weight) is FrozenWeight:  # The compiler cannot trace one.
            values = freezer.values_of(self, weight)
            return nn.functional.linear(
                x, values.t() if self._binding.transposed else values, self.bias
            )
        y: Tensor = self._plain_class.forward(self, x)
        return y

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        binding = self._binding
        moved: dict[str, Any] = {
            name: freezer.moved(getattr(self, name), fn) for name in freezer.frozen_weights(self)
        }
        self._parameters.update(dict.fromkeys(moved))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters.update(moved)
        binding.to_freeze = {name: id(self._parameters.get(name)) for name in binding.to_freeze}
        binding.prepare()
        return self

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        before = freezer.frozen_weights(self)
        for stored in before.values():  # `after_load` decides whether a write makes it run wide.
            stored.on_write = None
        try:
            super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        finally:
            for name in before | self._binding.to_freeze:
                freezer.after_load(self._binding, name, before.get(name))
        if gather := self._binding.gather:  # The tensors may be the shards' own, written in place.
            gather.reset()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        frozen = freezer.frozen_weights(self)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._binding.gather and not keep_vars:
            destination[f"{prefix}weight"] = shard.plain(destination[f"{prefix}weight"])
        elif not keep_vars:
            destination.update({prefix + name: WideCopy(getattr(self, name)) for name in frozen})


def make_plain(layer: Any) -> None:
    kind, plain_class = type(layer), layer._plain_class
    if nn.utils.parametrize.is_parametrized(layer):  # Its class has a property for each tensor.
        plain_class = type(kind.__name__, (plain_class,), dict(vars(kind)))
    for name in _OURS:
        vars(layer).pop(name, None)
    set_class(layer, plain_class)


def bindings_in(model: nn.Module) -> dict[str, Binding]:
    """By each converted layer's name in the model."""
    return {name: m._binding for name, m in model.named_modules() if isinstance(m, Converted)}
