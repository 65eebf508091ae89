"""Measures one pass of a module under a recipe, against the same pass in fp32."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8d.torch._conversion.convert import convert
from fp8d.torch._steps import STACKS


class _Trial(abc.ABC):
    """Of the module's output, or with `g` of the gradients that it needs."""

    # How many layers a value passes, each of which adds its noise.
    _DEPTH = 1

    def __init__(self, x: Tensor, weights: Sequence[Tensor], g: Tensor | None) -> None:
        self._weights = [
            nn.Parameter(each.detach().clone().to(x.dtype), each.requires_grad) for each in weights
        ]
        self._x = x.detach().reshape(-1, x.shape[-1]).clone().requires_grad_(x.requires_grad)
        self._g = None if g is None else g.reshape(-1, g.shape[-1])

    def sqnr_db(self, recipe: str) -> float:
        """Of the worst product. Rows count alike, or a few outliers would hide the others' loss."""
        worst = 0.0
        for found, exact in zip(self._products(self._converted(recipe)), self._exact, strict=True):
            signal = exact.double().square().sum(-1)
            shares = (found - exact).double().square().sum(-1) / signal
            # A row of zeros has no SQNR, and a NaN is no fault of the recipe.
            counted = shares[(signal > 0) & signal.isfinite()]
            worst = max(worst, float(counted.nan_to_num(1).mean()) if len(counted) else 0)
        return float(-10 * torch.tensor(worst / self._DEPTH).log10())

    @abc.abstractmethod
    def _converted(self, recipe: str) -> Callable[[Tensor], Tensor]: ...

    @abc.abstractmethod
    def _in_fp32(self, x: Tensor) -> Tensor: ...

    @functools.cached_property
    def _exact(self) -> list[Tensor]:
        return self._products(self._in_fp32)

    def _products(self, layer: Callable[[Tensor], Tensor]) -> list[Tensor]:
        inputs = [tensor for tensor in (self._x, *self._weights) if tensor.requires_grad]
        with (
            torch.enable_grad(),
            torch.autocast(self._x.device.type, enabled=False),
            # An activation checkpoint around the layer must not count what this saves.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            y = layer(self._x)
            if self._g is None or not inputs:
                return [y.detach().float()]
            return [each.float() for each in torch.autograd.grad(y, inputs, self._g.to(y.dtype))]


class LinearTrial(_Trial):
    def __init__(self, layer: Any, inputs: Sequence[Tensor], g: Tensor | None) -> None:
        with torch.enable_grad():  # The transpose then says whether the weight trains.
            matrix = layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()
        super().__init__(inputs[0], [matrix], g)

    def _converted(self, recipe: str) -> Callable[[Tensor], Tensor]:
        layer = nn.Linear(1, 1, False, "meta")
        [layer.weight] = self._weights
        return convert(layer, recipe=recipe, sample_every=0)

    def _in_fp32(self, x: Tensor) -> Tensor:
        return x.float() @ self._weights[0].float().t()


class ExpertsTrial(_Trial):
    _DEPTH = len(STACKS)

    def __init__(self, module: Any, inputs: Sequence[Tensor], g: Tensor | None) -> None:
        x, *self._routing = inputs
        self._module = module
        super().__init__(x, [getattr(module, name) for name in STACKS], g)

    def _converted(self, recipe: str) -> Callable[[Tensor], Tensor]:
        twin = convert(self._twin(self._weights), recipe=recipe, sample_every=0)
        return lambda x: twin(x, *self._routing)

    def _in_fp32(self, x: Tensor) -> Tensor:
        y: Tensor = self._twin([each.float() for each in self._weights])(x.float(), *self._routing)
        return y

    def _twin(self, stacks: Sequence[Tensor]) -> Any:
        """A plain module with these weights, and with no hooks."""
        module = self._module
        twin: Any = object.__new__(getattr(module, "_plain_class", type(module)))
        nn.Module.__init__(twin)
        settings = {n: v for n, v in vars(module).items() if n[0] != "_" and n != "forward"}
        vars(twin).update(settings)
        twin._parameters.update(zip(STACKS, stacks, strict=True))
        twin.act_fn = module.act_fn
        return twin
