"""Finds the fastest recipe under which each layer's products keep a given SQNR."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import fp8d
from fp8d.torch import _choice
from fp8d.torch._convert import convert
from fp8d.torch._local import engine
from fp8d.torch._modules import Converted, bindings_in
from fp8d.torch._revert import disabled

# The fastest first, as docs/benchmarks.md has them. The last is taken if no other will do.
_BY_SPEED = ("delayed", "rowwise", "blockwise", "rowwise_with_gw_hp", "bf16")


def suggest_recipes(
    model: nn.Module, run: Callable[[], object], sqnr_db: float = 20
) -> dict[str, str]:
    """By each layer's name, the fastest recipe that keeps `sqnr_db`. `convert` takes the result.

    `run` makes a few forward and backward passes, in which the model is in full precision. Its
    gradients and scaling state are left as they were. The layers are the converted ones, or else
    those that `convert` would choose.
    """
    layers = _layers_of(model)
    candidates: dict[str, list[str]] = {}

    def judge(name: str, layer: nn.Module, x: Tensor, g: Tensor | None) -> None:
        left = candidates.get(name) or _recipes_on(x.device)
        sqnr_of = _Trial(layer, x, g).sqnr_db
        candidates[name] = [each for each in left if each == "bf16" or sqnr_of(each) >= sqnr_db]

    def watch(name: str, layer: nn.Module, args: tuple[Tensor, ...], y: Tensor) -> None:
        if not (args and y.numel()):
            return
        x = args[0].detach().to(y.dtype, copy=True).requires_grad_(args[0].requires_grad)
        judge(name, layer, x, None)
        if y.requires_grad:
            y.register_hook(functools.partial(judge, name, layer, x))  # type: ignore[no-untyped-call]

    with disabled(model), _keeping_gradients(model), contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(functools.partial(watch, name)))
        run()
    if not candidates:
        raise fp8d.InvalidArgumentError("`run` called none of the model's linear layers")
    return {name: candidates[name][0] for name in layers if name in candidates}


def _layers_of(model: nn.Module) -> dict[str, nn.Module]:
    layers = dict(_choice.layers_in(model))
    if bindings_in(model):
        return {name: layer for name, layer in layers.items() if isinstance(layer, Converted)}
    wide = _choice.wide_by_default(model)
    return {
        n: layer for n, layer in layers.items() if n not in wide and not _choice.obstacle(layer)
    }


def _recipes_on(device: torch.device) -> list[str]:
    engine.check(device, "bf16")
    found = []
    for recipe in _BY_SPEED:
        with contextlib.suppress(fp8d.FailedPreconditionError):
            engine.check(device, recipe)
            found.append(recipe)
    return found


@contextlib.contextmanager
def _keeping_gradients(model: nn.Module) -> Iterator[None]:
    gradients = {p: p.grad for p in model.parameters() if p.requires_grad}
    model.zero_grad()
    try:
        yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


class _Trial:
    """One pass of a layer: its output, or with `g` the gradients that it needs."""

    def __init__(self, layer: nn.Module, x: Tensor, g: Tensor | None) -> None:
        weight: Tensor = layer.weight  # type: ignore[assignment]
        matrix = (weight if isinstance(layer, nn.Linear) else weight.t()).detach().clone()
        self._weight = nn.Parameter(matrix.to(x.dtype), weight.requires_grad)
        self._x = x.detach().reshape(-1, x.shape[-1]).clone().requires_grad_(x.requires_grad)
        self._g = None if g is None else g.reshape(-1, g.shape[-1])

    def sqnr_db(self, recipe: str) -> float:
        """Of the worst product. Rows count alike, or a few outliers would hide the others' loss."""
        layer = nn.Linear(1, 1, False, "meta")
        layer.weight = self._weight
        convert(layer, recipe=recipe, sample_every=0)
        worst = 0.0
        for found, exact in zip(self._products(layer), self._exact, strict=True):
            signal = exact.double().square().sum(1)
            shares = (found - exact).double().square().sum(1) / signal
            # A row of zeros has no SQNR, and a NaN is no fault of the recipe.
            counted = shares[(signal > 0) & signal.isfinite()]
            worst = max(worst, float(counted.nan_to_num(1).mean()) if len(counted) else 0)
        return float(-10 * torch.tensor(worst).log10())

    @functools.cached_property
    def _exact(self) -> list[Tensor]:
        return self._products(lambda x: x.float() @ self._weight.float().t())

    def _products(self, layer: Callable[[Tensor], Tensor]) -> list[Tensor]:
        inputs = [tensor for tensor in (self._x, self._weight) if tensor.requires_grad]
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
