"""Makes a model's linear layers and experts run in FP8."""

from __future__ import annotations

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn

import fp8d
from fp8d._tensors.enums import RECIPES, SCALINGS
from fp8d.torch._binding.binding import Binding
from fp8d.torch._binding.freezer import WRITTEN, frozen_weights
from fp8d.torch._binding.group import LayerGroup
from fp8d.torch._binding.wide import set_wide
from fp8d.torch._conversion import choice
from fp8d.torch._conversion.closing import go_on_alone
from fp8d.torch._experts.binding import ExpertsBinding
from fp8d.torch._experts.module import Experts, experts_class
from fp8d.torch._experts.variants import is_experts
from fp8d.torch._frozen.weight import FrozenWeight
from fp8d.torch._fsdp.gather import Gather
from fp8d.torch._local import engine
from fp8d.torch._modules.converted import Converted, bindings_in, set_class
from fp8d.torch._modules.linear import converted_class
from fp8d.torch._modules.norm_mlp import fuse_blocks
from fp8d.torch._ranks import is_sharded

_Model = TypeVar("_Model", bound=nn.Module)


def convert(
    model: _Model,
    session: fp8d.Session | None = None,
    recipe: str | Mapping[str, str] = "delayed",
    *,
    where: str = "auto",
    guard: bool = True,
    fuse: bool = True,
    frozen: str = "keep",
    sample_every: int | None = None,
    filter: Callable[[nn.Module, str], bool] | None = None,
    prefix: str = "",
    fp8_all_gather: bool = False,
    replay: bool | None = None,
    history_len: int | None = None,
    margin: int | None = None,
    algorithm: str | None = None,
    input_scaling: str | None = None,
    weight_scaling: str | None = None,
    grad_output_scaling: str | None = None,
    fast_output: bool | None = None,
    fast_grad_input: bool | None = None,
    fast_grad_weight: bool | None = None,
) -> _Model:
    """Makes the model's torch.nn.Linear and Conv1D layers, and its experts, run in FP8; returns it.

    Only their class changes, so parameters, ties, hooks and state_dict keys stay. Subclasses are
    left alone, since they may compute something else. Layers of another session move to this one.

    Args:
        session: Holds the scaling state, and gets the metrics. Without one, this process does.
        recipe: One for all layers, or one for each layer by its name in the model. A mapping also
            chooses the layers, and changes the recipes of those that are converted already.
        where: Where the kernels run: "local", in this process, or "server". With "auto" they run
            in this process, unless there is a session and the tensors are on the CPU.
        guard: Casts a delayed operand again if the scale from its history does not fit it.
        fuse: Runs the norms, activations, RoPE and residual adds of known models in the layers'
            kernels.
        frozen: With "fp8", a weight that needs no gradient is kept as FP8 alone, in this process.
        sample_every: One in so many passes measures its casts for `report`; 64 at first, and 0
            for none.
        filter: Gets each layer or module of experts, and its name in the model, and says whether
            to convert it. Without one, output heads, routers, adapters and narrow layers stay wide.
        prefix: Starts the layers' names, to keep two models in a session apart.
        fp8_all_gather: Has FSDP2 all-gather the weights in FP8. It replaces their parameters, so
            call `fully_shard` and make the optimizer afterwards.
        replay: For layers on the server: saves their inputs, as PyTorch does, to run a forward pass
            again that the server no longer has. It is on by default.
        history_len, margin, algorithm: Without a session, as in `Client.session`.

    The other arguments are those of `Session.linear`.
    """
    options: dict[str, Any] = {
        "guard": guard,
        "input_scaling": input_scaling,
        "weight_scaling": weight_scaling,
        "grad_output_scaling": grad_output_scaling,
        "fast_output": fast_output,
        "fast_grad_input": fast_grad_input,
        "fast_grad_weight": fast_grad_weight,
    }
    recipes = {*recipe.values()} if isinstance(recipe, Mapping) else {recipe}
    for each in recipes:
        RECIPES.number(each)
    where = _where_for_frozen(frozen, where, fp8_all_gather)
    if where == "auto" and any(isinstance(p, FrozenWeight) for p in model.parameters()):
        where = "local"
    if sample_every is not None and not (isinstance(sample_every, int) and sample_every >= 0):
        raise fp8d.InvalidArgumentError(f"sample_every is {sample_every!r}, but must be 0 or more")
    for kind_of_scaling in (input_scaling, weight_scaling, grad_output_scaling):
        SCALINGS.number(kind_of_scaling or "dynamic")
    history = {"history_len": history_len, "margin": margin, "algorithm": algorithm}
    history = {name: value for name, value in history.items() if value is not None}
    where = _resolve(where, session, history)
    has_engine = where != "server" and engine.import_fault() is None
    if has_engine:
        from fp8d.torch._local.runner import engine_options

        for each in recipes:
            engine_options(options | {"recipe": each})  # It raises if they do not go together.
    if isinstance(recipe, Mapping):
        layers = _named(model, recipe, filter, where)
        recipe_of = {layer: recipe[name] for name, layer in layers}
    else:
        layers = _choose(model, session, filter, frozen == "fp8", recipe, where)
        recipe_of = {layer: _own_recipe(layer, session) or recipe for _, layer in layers}
    adapted = {layer for name, layer in layers if choice.is_adapters(name, layer)}
    chosen = {prefix + name or ("experts" if is_experts(m) else "linear"): m for name, m in layers}
    group = _group_for(model, session)
    _check_names(chosen, group, model, prefix)
    _check(chosen, where, recipe_of, fp8_all_gather)
    if sample_every is not None:
        group.sample_every = sample_every
    if history:
        state = group.state_dict()
        group.load_state_dict(state | {"options": state["options"] | history, "checksum": None})
    if not chosen:
        return model

    chosen = {_slot_name(name, layer, group): layer for name, layer in chosen.items()}
    if has_engine:
        group.local_scaling().add_layers({n: _count_experts(m) for n, m in chosen.items()})
    owners = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
    bindings = {}
    for name, layer in chosen.items():
        own = options | {"recipe": recipe_of[layer]}
        binding = bindings[name] = _bind(layer, own, group, where, fuse, frozen == "fp8")
        binding.enter(group, name, replay is not False)
        weights = {each: id(layer._parameters.get(each)) for each in binding.weight_names}
        # A tied weight's other owner, such as an embedding, needs it in full precision.
        untied = {each: weight for each, weight in weights.items() if owners[weight] == 1}
        if binding.freezes and recipe_of[layer] != "bf16" and layer not in adapted:
            binding.to_freeze = untied
        if fp8_all_gather and untied and not binding.experts:
            binding.gather = Gather(binding)
    group.add(bindings)
    group.models.add(model)
    if session is not None:
        session._before_close = go_on_alone
    fuse_blocks(model, prefix)
    if has_engine and fuse:
        from fp8d.torch._fusion.classes import fuse_model

        fuse_model(model)
    for block in model.modules():
        if isinstance(block, nn.TransformerEncoder):
            block.use_nested_tensor = False
        elif isinstance(block, nn.TransformerEncoderLayer):
            # In evaluation it would read its layers' weights itself, unless it has a hook.
            block.register_forward_pre_hook(keep_unfused)
    for binding in bindings_in(model).values():
        binding.prepare()
    return model


def mark_changed(model: nn.Module) -> None:
    """Call it on all ranks after writing to FP8 all-gathered weights through a `state_dict()`."""
    for binding in bindings_in(model).values():
        binding.mark_changed()


def keep_unfused(*_: object) -> None:
    """A hook that does nothing."""


def _where_for_frozen(frozen: str, where: str, fp8_all_gather: bool) -> str:
    if frozen not in ("keep", "fp8"):
        raise fp8d.InvalidArgumentError(f'frozen is {frozen!r}, but must be "keep" or "fp8"')
    if frozen == "fp8" and (where == "server" or fp8_all_gather):
        raise fp8d.InvalidArgumentError(
            'frozen="fp8" goes with neither where="server" nor fp8_all_gather'
        )
    return "local" if (frozen, where) == ("fp8", "auto") else where


def _resolve(where: str, session: fp8d.Session | None, history: Mapping[str, object]) -> str:
    """It leaves "auto" only where there is a choice."""
    if not (session is None or isinstance(session, fp8d.Session)):
        raise fp8d.InvalidArgumentError(
            f"session is {session!r}, but must be an fp8d.Session or None; name a recipe as "
            "recipe=..."
        )
    if where not in ("auto", "local", "server"):
        raise fp8d.InvalidArgumentError(
            f'where is {where!r}, but must be "auto", "local" or "server"'
        )
    if session is None and where == "server":
        raise fp8d.InvalidArgumentError('where="server" needs a session')
    if session is not None and history:
        raise fp8d.InvalidArgumentError(
            f"with a session, give {' and '.join(history)} to client.session, and not to convert"
        )
    where = "local" if session is None else where
    if where == "local" and (cause := engine.import_fault()):
        raise fp8d.FailedPreconditionError(f"FP8 layers cannot run in this process: {cause}")
    return where


def _choose(
    model: nn.Module,
    session: fp8d.Session | None,
    filter: Callable[[nn.Module, str], bool] | None,
    freezes: bool,
    recipe: str,
    where: str,
) -> list[tuple[str, nn.Module]]:
    def is_done(layer: nn.Module) -> bool:
        if not (isinstance(layer, Converted) and layer._binding.session is session):
            return False
        return not (freezes and (WRITTEN in layer._wide_because or not layer._binding.freezes))

    wide = {} if filter else choice.wide_by_default(model)
    layers = [(name, layer) for name, layer in choice.layers_in(model) if name not in wide]
    wanted = [
        (name, layer)
        for name, layer in layers
        if not is_done(layer)
        and (is_experts(layer) or not choice.obstacle(layer) or choice.is_hidden_by_pytorch(layer))
        and (filter is None or filter(layer, name))
    ]
    refused = {
        name: choice.REFUSED.setdefault(layer, cause)
        for name, layer in wanted
        if is_experts(layer) and (cause := _refusal(layer, session, recipe, where))
    }
    if refused:
        warnings.warn(f"fp8d.torch.convert leaves experts wide: {_by_cause(refused)}", stacklevel=3)
    wanted = [(name, layer) for name, layer in wanted if name not in refused]
    chosen = [(name, layer) for name, layer in wanted if not choice.obstacle(layer)]
    if hidden := [name for name, layer in wanted if choice.obstacle(layer)]:
        warnings.warn(
            f"fp8d.torch.convert leaves {hidden} wide, since fully_shard or a parametrization has "
            "changed their class; convert comes first",
            stacklevel=3,
        )
    elif not chosen and not refused:
        warnings.warn(
            "fp8d.torch.convert found no layer to convert. Layers that are converted already keep "
            "their options, and fp8d.torch.report(model) says why others stay wide",
            stacklevel=3,
        )
    return chosen


def _refusal(
    experts: nn.Module, session: fp8d.Session | None, recipe: str, where: str
) -> str | None:
    choice.REFUSED.pop(experts, None)
    cause = choice.why_experts_stay_wide(experts, _own_recipe(experts, session) or recipe, where)
    if cause and isinstance(experts, Converted) and experts._binding.session is not session:
        raise fp8d.InvalidArgumentError(
            f"{experts._binding.label} cannot move to this session, since {cause}; call "
            "fp8d.torch.revert on the model first"
        )
    return cause


def _by_cause(causes: Mapping[str, str]) -> str:
    names: dict[str, list[str]] = {}
    for name, cause in causes.items():
        names.setdefault(cause, []).append(f'"{name}"')
    for own in names.values():
        if len(own) > 2:
            own[1:] = [f"{len(own) - 1} more"]
    return "; ".join(f"{' and '.join(own)}, since {cause}" for cause, own in names.items())


def _count_experts(layer: Any) -> int:
    count: int = layer.num_experts if is_experts(layer) else 0
    return count


def _own_recipe(layer: nn.Module, session: fp8d.Session | None) -> str | None:
    """A layer that is only frozen by this call keeps it."""
    stays = isinstance(layer, Converted) and layer._binding.session is session
    return vars(layer)["_binding"].options["recipe"] if stays else None


def _named(
    model: nn.Module,
    recipes: Mapping[str, str],
    filter: Callable[[nn.Module, str], bool] | None,
    where: str,
) -> list[tuple[str, nn.Module]]:
    layers = dict(choice.layers_in(model))
    for name, recipe in recipes.items():
        if name not in layers:
            cause: str | None = "the model has no such linear layer"
        elif is_experts(layers[name]):
            cause = choice.why_experts_stay_wide(layers[name], recipe, where)
        else:
            cause = choice.obstacle(layers[name])
        if cause:
            raise fp8d.InvalidArgumentError(f'the recipes name "{name}", but {cause}')
    return [(n, m) for n, m in layers.items() if n in recipes and (not filter or filter(m, n))]


def _slot_name(name: str, layer: nn.Module, group: LayerGroup) -> str:
    """A layer that only changes its recipe keeps its histories."""
    experts = _count_experts(layer)
    stays = isinstance(layer, Converted) and layer._binding.group is group
    if stays and (binding := vars(layer)["_binding"]).experts == experts:
        return str(binding.name)
    return group.free_name(name, experts)


def _group_for(model: nn.Module, session: fp8d.Session | None) -> LayerGroup:
    """Without a session, new layers go with the model's earlier ones, and so with their tie."""
    if session is not None:
        return LayerGroup.of(session)
    groups = [b.group for b in bindings_in(model).values() if b.session is None]
    return max(groups, key=lambda group: group.tie is not None, default=None) or LayerGroup(None)


def _check_names(
    chosen: Mapping[str, Any], group: LayerGroup, model: nn.Module, prefix: str
) -> None:
    """A layer may have the name of one that it has replaced, but not of another model's."""
    if chosen.keys().isdisjoint(group.bindings):
        return
    fuse_blocks(model, prefix)  # A block lets go of a replaced layer,
    gc.collect()  # which then lingers in a cycle with its binding.
    in_use = {b.name for m in group.models for b in bindings_in(m).values() if b.group is group}
    in_use -= {
        m._binding.name
        for m in chosen.values()
        if isinstance(m, Converted) and m._binding.group is group
    }
    if group.session and (taken := sorted(in_use & chosen.keys())):
        raise fp8d.AlreadyExistsError(
            f'layer "{taken[0]}": another model in the session has this name; give one a prefix'
        )


def _check(
    chosen: Mapping[str, Any], where: str, recipes: Mapping[nn.Module, str], fp8_all_gather: bool
) -> None:
    """Before anything changes, so that a refusal leaves the model as it was."""
    for name, layer in chosen.items():
        if is_experts(layer):
            _check_frozen_stacks(name, layer, recipes[layer])
            continue
        if fp8_all_gather and (recipe := recipes[layer]) not in ("delayed", "tensorwise"):
            raise fp8d.InvalidArgumentError(
                f"fp8_all_gather needs one scale a weight, which the recipe {recipe!r} does not "
                'have; use "delayed" or "tensorwise"'
            )
        is_frozen = isinstance(layer._parameters.get("weight"), FrozenWeight)
        if is_frozen and (where != "local" or fp8_all_gather):
            raise fp8d.InvalidArgumentError(
                f'layer "{name}" has a frozen FP8 weight, so it needs where="local" and no '
                "fp8_all_gather"
            )
        if isinstance(layer, Converted) and layer._binding.gather:
            raise fp8d.InvalidArgumentError(
                f'layer "{name}" has fp8_all_gather, so it cannot get another session or recipe'
            )
        if fp8_all_gather and is_sharded(layer.weight):
            raise fp8d.InvalidArgumentError(
                f'layer "{name}" is sharded already; with fp8_all_gather, convert comes first'
            )
    if where == "local":
        used = {(p.device, recipes[layer]) for layer in chosen.values() for p in layer.parameters()}
        for device, recipe in used:
            if device.type != "meta":
                engine.check(device, recipe)


def _check_frozen_stacks(name: str, experts: nn.Module, recipe: str) -> None:
    for stored in frozen_weights(experts).values():
        if (has_blocks := stored.scale_inv.ndim > 1) != (recipe == "blockwise"):
            raise fp8d.InvalidArgumentError(
                f'experts "{name}" are frozen with a scale for each '
                f"{'block' if has_blocks else 'expert'}, which the recipe {recipe!r} cannot use"
            )


def _bind(
    layer: nn.Module,
    options: Mapping[str, Any],
    group: LayerGroup,
    where: str,
    fuse: bool,
    freezes: bool,
) -> Binding:
    if isinstance(layer, Converted):
        if freezes:
            frozen_weights(layer)
            set_wide(layer, WRITTEN, False)
        freezes |= layer._binding.freezes and where == "local" and not layer._wide_because
        layer._binding.leave(for_good=layer._binding.group is not group)
    else:
        plain: Any = type(layer)
        set_class(layer, experts_class(plain) if is_experts(layer) else converted_class(plain))
        vars(layer)["_plain_class"] = plain
    if isinstance(layer, Experts):
        binding: Binding = ExpertsBinding(layer, options)
    else:
        binding = Binding(layer, options, where, fuse)
    choice.REFUSED.pop(layer, None)
    binding.freezes = freezes
    vars(layer)["_binding"] = binding
    return binding
