"""Finds the fastest recipe under which each layer's products keep a given SQNR."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import fp8d
from fp8d.torch._conversion import choice
from fp8d.torch._conversion.revert import disabled
from fp8d.torch._diagnosis.trials import ExpertsTrial, LinearTrial
from fp8d.torch._experts.variants import is_experts
from fp8d.torch._local import engine
from fp8d.torch._modules.converted import Converted, bindings_in

# The fastest first, as docs/benchmarks.md has them. The last is taken if no other will do.
_BY_SPEED = ("delayed", "rowwise", "blockwise", "rowwise_with_gw_hp", "bf16")


def suggest_recipes(
    model: nn.Module, run: Callable[[], object], sqnr_db: float = 20
) -> dict[str, str]:
    """By each layer's name, the fastest recipe that keeps `sqnr_db`. `convert` takes the result.

    `run` makes a few forward and backward passes, in which the model is in full precision. Its
    gradients and scaling state are left as they were. The layers are the converted ones, or else
    those that `convert` would choose. Experts that no FP8 recipe suits are left out.
    """
    layers = _layers_of(model)
    candidates: dict[str, list[str]] = {}

    def judge(name: str, layer: nn.Module, inputs: list[Tensor], g: Tensor | None) -> None:
        left = candidates.get(name) or _recipes_for(layer, inputs[0].device)
        trial = (ExpertsTrial if is_experts(layer) else LinearTrial)(layer, inputs, g)
        candidates[name] = [r for r in left if r == "bf16" or trial.sqnr_db(r) >= sqnr_db]

    def watch(name: str, layer: nn.Module, args: tuple[Tensor, ...], y: Tensor) -> None:
        if len(args) < (3 if is_experts(layer) else 1) or not y.numel():
            return
        x = args[0].detach().to(y.dtype, copy=True).requires_grad_(args[0].requires_grad)
        inputs = [x, *(each.detach().clone() for each in args[1:])]
        judge(name, layer, inputs, None)
        if y.requires_grad:
            y.register_hook(functools.partial(judge, name, layer, inputs))  # type: ignore[no-untyped-call]

    with disabled(model), _keeping_gradients(model), contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(functools.partial(watch, name)))
        run()
    if not candidates:
        raise fp8d.InvalidArgumentError("`run` called none of the model's linear layers")
    best = {name: candidates[name][0] for name in layers if name in candidates}
    if unsuited := [name for name in best if best[name] == "bf16" and is_experts(layers[name])]:
        warnings.warn(
            f"no FP8 recipe suits the experts {unsuited}, so the suggestion leaves them out; call "
            "fp8d.torch.revert on any that are converted",
            stacklevel=2,
        )
    return {name: recipe for name, recipe in best.items() if name not in unsuited}


def _layers_of(model: nn.Module) -> dict[str, nn.Module]:
    layers = dict(choice.layers_in(model))
    if bindings_in(model):
        return {name: layer for name, layer in layers.items() if isinstance(layer, Converted)}
    wide = choice.wide_by_default(model)
    return {n: layer for n, layer in layers.items() if n not in wide and not choice.obstacle(layer)}


def _recipes_for(layer: nn.Module, device: torch.device) -> list[str]:
    engine.check(device, "bf16")
    if is_experts(layer):
        runs = (r for r in _BY_SPEED if not choice.why_experts_stay_wide(layer, r, "local"))
        return [*runs, "bf16"]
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
