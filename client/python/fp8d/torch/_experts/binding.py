"""Runs the passes of a converted module of experts, or says why it must run wide just now."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import fp8d
from fp8d.torch._binding.binding import Binding
from fp8d.torch._binding.group import LayerGroup
from fp8d.torch._equivalence.operands import unsupported_feature
from fp8d.torch._equivalence.proofs import ACTIVATION_NAMES
from fp8d.torch._experts import variants
from fp8d.torch._frozen.weight import FrozenWeight
from fp8d.torch._steps import STACKS, layers_by_table

if TYPE_CHECKING:
    from fp8d.torch._local.runner import LocalRunner

ADDS_TO_FROZEN = "it adds to a frozen FP8 weight, and casting the sum would round that away"
_cached_engine_fault = functools.lru_cache(256)(variants.engine_fault)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _engine_fault(*arguments: Any) -> str | None:
    return _cached_engine_fault(*arguments)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_of_wide_pass(cause: str) -> None:
    """It names no module, so Python shows one warning for all of a model's."""
    warnings.warn(
        f"a converted module of experts runs in full precision, since {cause}; "
        "fp8d.torch.report(model) names each one",
        RuntimeWarning,
        stacklevel=1,
    )


class ExpertsBinding(Binding):
    """Experts always run in this process, and in a block by themselves."""

    def __init__(self, module: Any, options: Mapping[str, Any]) -> None:
        super().__init__(module, options, "local", fuses=False)
        self.transposed, self.weight_names, self.experts = False, STACKS, module.num_experts
        # As of its last pass outside torch.compile.
        self.has_adapter = False
        # By activation, since a compiled pass could not make one.
        self._runners: dict[str | None, LocalRunner] = {}
        # What the module was when it was last found to be computable.
        self._form = variants.form_of(module, module._plain_class)
        self._activation = variants.activation_of(module)

    def enter(self, group: LayerGroup, name: str, replay: bool) -> None:
        from fp8d.torch._local.runner import LocalRunner, engine_options

        self.group, self.session, self.name = group, group.session, name
        self.label, self.local_options = f'experts "{name}"', engine_options(self.options)
        scaling, tables = group.local_scaling(), list(layers_by_table(name, self.experts))
        self._runners = {
            each: LocalRunner(self.label, scaling, tables, [("experts", self.local_options, each)])
            for each in ACTIVATION_NAMES
        }
        self.local = self._runners[self._activation]

    def note_adapter(self, has_adapter: bool) -> None:
        if has_adapter and not self.has_adapter and self.freezes:
            self.to_freeze.clear()
            if not any(isinstance(stack, FrozenWeight) for stack in self.module.parameters()):
                warnings.warn(
                    'frozen="fp8" leaves experts with an adapter in their own type, so they save '
                    "no memory; give peft target_modules that leave the experts out",
                    RuntimeWarning,
                    stacklevel=1,
                )
        self.has_adapter = has_adapter

    def why_wide(self, module: Any, stacks: Sequence[Tensor], device: torch.device) -> str | None:
        """For a pass with these weights on that device. `call` may follow if there is no cause."""
        if cause := variants.layout_fault(module) or self._code_fault(module):
            return cause
        if cause := variants.stacks_fault(module, stacks, self.experts):
            return cause
        if "parametrizations" in module._modules and _derives_from_frozen(module):
            return ADDS_TO_FROZEN
        _, width, hidden = stacks[1].shape
        sizes = self.experts, int(width), int(hidden)
        fault: str | None = _engine_fault(self.options["recipe"], *sizes, device)
        return fault

    def run(
        self, x: Tensor, choices: Tensor, weights: Tensor, stacks: Sequence[Tensor], training: bool
    ) -> Tensor:
        if feature := unsupported_feature():
            raise fp8d.InvalidArgumentError(
                f"{self.label}: {feature} not supported; use a copy.deepcopy() of the model, which "
                "is plain"
            )
        if (
            (x.ndim, choices.ndim) != (2, 2)
            or choices.shape != weights.shape
            or choices.shape[0] != x.shape[0]
            or choices.dtype not in (torch.int64, torch.int32)
        ):
            raise fp8d.InvalidArgumentError(
                f"{self.label}: its input is {list(x.shape)}, its choices {choices.dtype} "
                f"{list(choices.shape)} and their weights {list(weights.shape)}, but they must be "
                "[tokens, width], integers [tokens, top_k] and [tokens, top_k]"
            )
        operands: list[Tensor | None] = [_bytes_of(choices), weights]
        for stack in stacks:
            if type(stack) is not FrozenWeight:
                operands += stack, None
            else:
                operands += stack.stored.payload, stack.stored.scale_inv
        y: Tensor = self._runners[self._activation].call(x, operands, x.dtype, training)
        return y

    def _code_fault(self, module: Any) -> str | None:
        plain = module._plain_class
        if torch.compiler.is_compiling():  # No proof can be traced.
            if variants.form_of(module, plain) == self._form:
                return None
            return "its code has changed, which only a pass outside torch.compile can check"
        if cause := variants.code_fault(module, plain):
            return cause
        self._form = variants.form_of(module, plain)
        self._activation = variants.activation_of(module)
        return None


def _derives_from_frozen(module: Any) -> bool:
    return any(type(stack) is FrozenWeight for stack in module.parametrizations.parameters())


def _bytes_of(choices: Tensor) -> Tensor:
    tokens, top_k = choices.shape
    flat = choices.long().reshape(-1)
    if flat.stride(0) != 1:  # `contiguous` would leave a single element with any stride.
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).view(tokens, 8 * top_k)
