"""The class that `convert` gives to a module of experts."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fp8d.torch._binding import freezer
from fp8d.torch._experts import variants
from fp8d.torch._experts.binding import ADDS_TO_FROZEN, ExpertsBinding, warn_of_wide_pass
from fp8d.torch._frozen.weight import FrozenWeight
from fp8d.torch._modules.converted import Converted


class Experts(Converted):
    """What `convert` makes of the stacked experts of transformers. They stay of their class too."""

    _binding: ExpertsBinding
    gate_up_proj: Any
    down_proj: Any

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        binding = self._binding
        if not self._wide_because:
            if not torch.compiler.is_compiling():
                # peft parametrizes the stacks for each pass.
                binding.note_adapter(parametrize.is_parametrized(self))
                if binding.to_freeze:
                    freezer.settle(binding)
            stacks = self._present(self.gate_up_proj), self._present(self.down_proj)
            if not (cause := binding.why_wide(self, stacks, hidden_states.device)):
                return binding.run(hidden_states, top_k_index, top_k_weights, stacks, self.training)
            warn_of_wide_pass(cause)
        y: Tensor = self._plain_class.forward(
            self._widened(), hidden_states, top_k_index, top_k_weights
        )
        return y

    def why_wide(self) -> str | None:
        """Why the kernels could not compute it as it is now."""
        if self._binding.has_adapter and freezer.frozen_weights(self):
            return ADDS_TO_FROZEN
        return self._binding.why_wide(self, variants.stacks_of(self), self._binding.device)

    def extra_repr(self) -> str:
        return f"experts={self._binding.experts}, recipe={self._binding.options['recipe']}"

    def _present(self, stack: Any) -> Any:
        is_changed = type(stack) is FrozenWeight and not stack.has_bytes()
        return freezer.values_of(self, stack) if is_changed else stack

    def _widened(self) -> Any:
        """As the plain forward is to see it. That would widen a frozen stack for each expert."""
        if not torch.compiler.is_compiling():
            freezer.frozen_weights(self)
        parameters: dict[str, Any] = self._parameters
        frozen = {name: p for name, p in parameters.items() if type(p) is FrozenWeight}
        if not frozen:
            return self
        return _Overlay(self, {name: freezer.values_of(self, p) for name, p in frozen.items()})


class _Overlay:
    """A module, with some of its attributes replaced."""

    def __init__(self, module: nn.Module, attributes: dict[str, Tensor]) -> None:
        self._module, self._attributes = module, attributes

    def __getattr__(self, name: str) -> Any:
        return self._attributes[name] if name in self._attributes else getattr(self._module, name)


@functools.cache
def experts_class(plain: type[nn.Module]) -> type[Experts]:
    """It keeps the name, by which libraries choose what to shard or to adapt."""
    return type(plain.__name__, (Experts, plain), {})
