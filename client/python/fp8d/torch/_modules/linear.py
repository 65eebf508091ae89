"""The classes that `convert` gives to linear layers."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn

import fp8d
from fp8d.torch._equivalence.interception import is_library_code
from fp8d.torch._modules.converted import Converted, output_type

_ADDMM = torch._C._VariableFunctions.addmm


class Linear(Converted, nn.Linear):
    """What `convert` makes of a torch.nn.Linear."""

    def forward(self, input: Tensor) -> Tensor:
        if self._wide_because:
            return self._run_wide(input)
        return self._binding.call(input, self.operands(), output_type(input), self.training)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self._binding.options['recipe']}"


class TransposedLinear(Converted):
    """What `convert` makes of a Conv1D of transformers, whose weight is [K, N]. It stays one."""

    def forward(self, x: Tensor) -> Tensor:
        if self._wide_because:
            return self._run_wide(x)
        if not torch.compiler.is_compiling() and is_patched(self):
            raise fp8d.InvalidArgumentError(
                f"{self._binding.label}: a patch of Conv1D.forward or torch.addmm is not "
                "supported; use a copy.deepcopy() of the model, which is plain"
            )
        return self._binding.call(x, self.operands(), output_type(x), self.training)

    def __repr__(self) -> str:
        width, features = self.weight.shape
        recipe = self._binding.options["recipe"]
        return f"TransposedLinear(in_features={width}, out_features={features}, recipe={recipe})"


def is_patched(layer: Converted) -> bool:
    """Whether a Conv1D would now compute something else."""
    return torch.addmm is not _ADDMM or not is_library_code(layer._plain_class.forward)


@functools.cache
def converted_class(plain: type[nn.Module]) -> type[Converted]:
    """Libraries such as peft find the layers that they know by `isinstance`, and others by name."""
    return Linear if plain is nn.Linear else type(plain.__name__, (TransposedLinear, plain), {})
