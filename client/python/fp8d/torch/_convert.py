"""Moves a model's linear layers to the server."""

from __future__ import annotations

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn

import fp8d
from fp8d._enums import RECIPES, SCALINGS
from fp8d.torch._fsdp import Gather
from fp8d.torch._mirror import Mirror, is_sharded, mirrors_of
from fp8d.torch._modules import Converted, Linear, NormMLP, TransposedLinear
from fp8d.torch._runner import BlockRunner, LinearRunner

_Model = TypeVar("_Model", bound=nn.Module)


def convert(
    model: _Model,
    session: fp8d.Session,
    recipe: str = "delayed",
    *,
    filter: Callable[[nn.Module, str], bool] | None = None,
    prefix: str = "",
    fp8_all_gather: bool = False,
    replay: bool | None = None,
    input_scaling: str | None = None,
    weight_scaling: str | None = None,
    grad_output_scaling: str | None = None,
    fast_output: bool | None = None,
    fast_grad_input: bool | None = None,
    fast_grad_weight: bool | None = None,
) -> _Model:
    """Makes the model's torch.nn.Linear and Conv1D layers run in `session`; returns the model.

    Only their class changes, so parameters, ties, hooks and state_dict keys stay. Subclasses are
    left alone, since they may compute something else. Layers of another session move to this one.
    Weights go up at a layer's first use.

    Args:
        filter: Gets each layer and its name in the model, and says whether to convert it.
        prefix: Starts the layers' names on the server, to keep two models in a session apart.
        fp8_all_gather: Has FSDP2 all-gather the weights in FP8. It replaces their parameters, so
            call `fully_shard` and make the optimizer afterwards.
        replay: Saves each layer's input, as PyTorch does, to run a forward pass again that was
            lost with the server. By default, it is on if the session is `recoverable`.

    The other arguments are those of `Session.linear`.
    """
    options: dict[str, Any] = {
        "recipe": recipe,
        "input_scaling": input_scaling,
        "weight_scaling": weight_scaling,
        "grad_output_scaling": grad_output_scaling,
        "fast_output": fast_output,
        "fast_grad_input": fast_grad_input,
        "fast_grad_weight": fast_grad_weight,
    }
    RECIPES.number(recipe)
    for scaling in (input_scaling, weight_scaling, grad_output_scaling):
        SCALINGS.number(scaling or "dynamic")
    chosen = {
        prefix + name or "linear": (module, kind)
        for name, module in model.named_modules()
        if (kind := _converted_class(module, session)) and (filter is None or filter(module, name))
    }
    _check(chosen, session, recipe, fp8_all_gather)
    if not chosen:
        warnings.warn("fp8d.torch.convert found no layer to convert", stacklevel=2)

    replay = session.recoverable if replay is None else replay
    owners = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
    for name, (module, kind) in chosen.items():
        plain_class = module._plain_class if isinstance(module, Converted) else type(module)
        module.__class__ = kind
        assert isinstance(module, Converted)
        module._plain_class = plain_class
        mirror = Mirror(module, session, name, options, kind is TransposedLinear, replay)
        module._mirror, module._runner = mirror, LinearRunner(mirror)
        # A tied weight's other owner, such as an embedding, needs it in full precision.
        if fp8_all_gather and owners[id(module.weight)] == 1:
            mirror.gather = Gather(mirror)
    for name, block in model.named_modules():
        if isinstance(block, NormMLP):
            _fuse(block, prefix + name)
        elif isinstance(block, nn.TransformerEncoder):
            block.use_nested_tensor = False
        elif isinstance(block, nn.TransformerEncoderLayer):
            # In evaluation it would read its layers' weights itself, unless it has a hook.
            block.register_forward_pre_hook(_do_nothing)
    return model


def mark_changed(model: nn.Module) -> None:
    """Sends the weights again at their next use. Call it after writing them through `.data`."""
    for module in model.modules():
        if isinstance(module, Converted):
            module._mirror.mark_changed()


def _do_nothing(*_: object) -> None:
    pass


def _converted_class(module: nn.Module, session: fp8d.Session) -> type[Converted] | None:
    if isinstance(module, Converted):
        return None if module._mirror.session is session else type(module)
    kind = type(module)
    if kind is nn.Linear:
        return Linear
    is_conv1d = kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    return TransposedLinear if is_conv1d else None


def _check(
    chosen: Mapping[str, tuple[Any, object]],
    session: fp8d.Session,
    recipe: str,
    fp8_all_gather: bool,
) -> None:
    """Before anything changes, so that a refusal leaves the model as it was."""
    if fp8_all_gather and recipe not in ("delayed", "tensorwise"):
        raise fp8d.InvalidArgumentError(
            f"fp8_all_gather needs one scale a weight, which the recipe {recipe!r} does not have; "
            'use "delayed" or "tensorwise"'
        )
    if not chosen.keys().isdisjoint(mirror.name for mirror in mirrors_of(session)):
        gc.collect()  # A module that was replaced lingers in a cycle with its mirror.
    taken = {mirror.name for mirror in mirrors_of(session)}
    for name, (module, _) in chosen.items():
        if name in taken:
            raise fp8d.AlreadyExistsError(
                f'layer "{name}": another model in the session has this name; give one a prefix'
            )
        if isinstance(module, Converted) and module._mirror.gather:
            raise fp8d.InvalidArgumentError(
                f'layer "{name}" has fp8_all_gather, so it cannot move to another session'
            )
        if fp8_all_gather and is_sharded(module.weight):
            raise fp8d.InvalidArgumentError(
                f'layer "{name}" is sharded already; with fp8_all_gather, convert comes first'
            )


def _fuse(block: NormMLP, name: str) -> None:
    gate_up, down = block.gate_up, block.down
    if not (isinstance(gate_up, Linear) and isinstance(down, Linear)):
        return
    if gate_up._mirror.session is not down._mirror.session:
        block._runner = None
    elif block._runner is None or block._runner.mirrors != (gate_up._mirror, down._mirror):
        norms = [norm for norm in (block.norm, block.post_norm) if norm is not None]
        block._runner = BlockRunner(name, gate_up._mirror, down._mirror, norms)
