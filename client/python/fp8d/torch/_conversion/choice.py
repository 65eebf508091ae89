"""Which of a model's layers are converted, and why the others stay wide."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from fp8d.torch._experts import variants
from fp8d.torch._modules.converted import FORWARD_ATTRIBUTES, Converted, is_own_forward

_HEADS = {"lm_head", "embed_out", "classifier", "score", "qa_outputs", "head"}
# A `gate` beside no experts is a SwiGLU's.
_ROUTERS = {"gate", "gating", "wg", "shared_expert_gate"}
_ADAPTER = re.compile(r"(^|\.)(lora_|adapters?(\.|_|$))")
# Below this many features, the casts cost more than the products.
_NARROW = 128
# By layer or module of experts, why `convert` or `load_pretrained` last left it wide.
REFUSED: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def layers_in(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Linear layers and modules of experts, converted or not, and with the subclasses."""
    for name, module in model.named_modules():
        is_linear = isinstance(module, nn.Linear) or any(map(_is_conv1d, type(module).__mro__))
        if is_linear or variants.is_experts(module):
            yield name, module


def obstacle(layer: nn.Module) -> str | None:
    """Why it cannot be converted, if it cannot."""
    kind = type(layer)
    if isinstance(layer, Converted):
        return None
    is_experts = variants.is_experts(layer)
    if is_experts and is_hidden_by_pytorch(layer):
        return "fully_shard or a parametrization has changed its class, and convert comes first"
    if not (is_experts or kind is nn.Linear or _is_conv1d(kind)):
        return f"it is a {kind.__name__}, a subclass that may compute something else"
    if "forward" in vars(layer) and not any(is_own_forward(layer, a) for a in FORWARD_ATTRIBUTES):
        return "its forward has been replaced"
    return variants.obstacle(layer, kind) if is_experts else None


def why_experts_stay_wide(module: Any, recipe: str, where: str) -> str | None:
    """Under these arguments of `convert`."""
    is_converted = isinstance(module, Converted)
    cause = variants.obstacle(module, module._plain_class) if is_converted else obstacle(module)
    if not cause and where == "server":
        return 'experts run only in this process, and where is "server"'
    return cause or variants.device_fault(module, recipe)


def is_hidden_by_pytorch(layer: nn.Module) -> bool:
    """Whether it is a subclass only through `fully_shard` or a parametrization."""
    return nn.utils.parametrize.is_parametrized(layer) or hasattr(layer, "unshard")


def is_adapters(name: str, layer: nn.Module) -> bool:
    """Whether it is part of what peft saves as an adapter, or peft adds one to its weight."""
    if variants.is_experts(layer) and name.endswith(".base_layer"):
        return True
    return bool(_ADAPTER.search(name)) or "modules_to_save" in name.split(".")


def wide_by_default(model: nn.Module) -> dict[str, str]:
    """By name, the layers whose errors cost more than FP8 saves in them, and what each is."""
    modules = dict(model.named_modules())
    tables = {id(m.weight) for m in modules.values() if isinstance(m, nn.Embedding)}
    heads = {id(part) for module in modules.values() for part in _output_embeddings(module)}
    found = {}
    for name, layer in layers_in(model):
        weight = layer._parameters.get("weight")
        if not name or weight is None or weight.ndim != 2:
            continue
        own = name.rpartition(".")[2]
        features, width = weight.shape if isinstance(layer, nn.Linear) else weight.shape[::-1]
        short, long = sorted(weight.shape)
        if id(layer) in heads or id(weight) in tables or own in _HEADS:
            found[name] = "it is an output head"
        elif _is_in_router(name, modules):
            found[name] = "it is a router"
        elif _ADAPTER.search(name):
            found[name] = "it is an adapter"
        elif (short < _NARROW and long >= 8 * short) or features < min(16, width):
            found[name] = f"it is narrow, {width} to {features}"
    return found


def _is_in_router(name: str, modules: Mapping[str, nn.Module]) -> bool:
    parts = name.split(".")
    return "router" in parts or any(
        part in _ROUTERS and hasattr(modules[".".join(parts[:i])], "experts")
        for i, part in enumerate(parts)
    )


def _is_conv1d(kind: type) -> bool:
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def _output_embeddings(module: nn.Module) -> Iterable[nn.Module]:
    """A model of transformers knows its head, under whatever name. It may be wrapped."""
    find = getattr(type(module), "get_output_embeddings", None)
    head = find and find(module)
    return head.modules() if isinstance(head, nn.Module) else ()
