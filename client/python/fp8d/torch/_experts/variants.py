"""Which experts compute what the kernels do, and why the others stay wide.

Each cause completes a sentence about the module. `layout_fault` and `form_of` can be traced, so
torch.compile guards on what they read.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import fp8d
from fp8d.torch._equivalence import proofs
from fp8d.torch._equivalence.interception import has_global_hooks, interception, is_library_code
from fp8d.torch._local import engine
from fp8d.torch._steps import STACKS

_INTERFACE = "transformers.integrations.moe"
# What `use_experts_implementation` sets on each instance.
_FLAGS = {"has_bias", "has_gate", "is_concatenated", "is_transposed"}
# By the interface's contract, each computes what the flags describe.
_IMPLEMENTATIONS = (None, "eager", "batched_mm", "grouped_mm", "deepgemm", "sonicmoe")
_WIDE = (torch.float32, torch.bfloat16, torch.float16)


def is_experts(module: nn.Module) -> bool:
    return vars(module).keys() >= _FLAGS


def obstacle(module: Any, plain: type) -> str | None:
    """Why no device can run it. `plain` is its class before `convert`."""
    if cause := layout_fault(module) or code_fault(module, plain):
        return cause
    return stacks_fault(module, stacks_of(module), module.num_experts)


def stacks_of(module: nn.Module) -> list[Tensor]:
    """A parametrized one is not computed; its original stands for it."""
    computed: Any = module._modules.get("parametrizations") or {}
    return [
        next(computed[name].parameters()) if name in computed else getattr(module, name)
        for name in STACKS
    ]


def layout_fault(module: Any) -> str | None:
    if module.has_bias:
        return "it has biases"
    if not module.has_gate:
        return "it has no gate"
    if module.is_transposed:
        return "its weights are transposed"
    if not module.is_concatenated:
        return "its gate and up are interleaved"
    if (name := module.config._experts_implementation) not in _IMPLEMENTATIONS:
        return f'its implementation, "{name}", is not one of transformers'
    if has_global_hooks():
        return "PyTorch has a hook for all modules, which must see its activation"
    activation = getattr(module, "act_fn", None)
    if isinstance(activation, nn.Module) and (cause := interception(activation)):
        return f"its activation {cause}"
    return None


def form_of(module: Any, plain: Any) -> tuple[object, ...]:
    """What `code_fault` and `activation_of` depend on, as far as the compiler can see it."""
    activation = module.act_fn
    kind = type(activation) if isinstance(activation, nn.Module) else activation
    setting = getattr(activation, "approximate", None)
    return plain.forward, type(module)._apply_gate, "_apply_gate" in module.__dict__, kind, setting


def code_fault(module: Any, plain: Any) -> str | None:
    if not _is_interface_code(getattr(module._apply_gate, "__func__", None)):
        return "it has a gate of its own, such as a clamped one"
    if not _is_interface_code(plain.forward):
        return "its forward has been replaced"
    cells = zip(plain.forward.__code__.co_freevars, plain.forward.__closure__, strict=True)
    interface = {name: cell.cell_contents for name, cell in cells}["experts_interface"]
    own = inspect.unwrap(plain.forward)
    chosen = interface.get(module.config._experts_implementation, own)
    if not (is_library_code(own) and is_library_code(chosen)):
        return "its forward is not code of transformers"
    if activation_of(module) is None:
        return "its activation is not known to be SiLU or GELU"
    if not proofs.is_experts_forward(module, plain, own):
        return "its forward is not known to compute what the kernels do"
    return None


def activation_of(module: nn.Module) -> str | None:
    """In the engine's terms."""
    activation = getattr(module, "act_fn", None)
    if not isinstance(activation, nn.Module):
        proven: object = is_library_code(activation) and proofs.of_function(activation)
    elif is_library_code(type(activation).forward) and not activation._modules:
        proven = proofs.of_module(activation, type(activation))
    else:
        return None
    return proven.name if isinstance(proven, proofs.Activation) else None


def stacks_fault(module: Any, stacks: Sequence[Tensor], count: int) -> str | None:
    """`count` is the number of experts that it must have."""
    gate_up, down = stacks
    if gate_up.dtype not in _WIDE or down.dtype not in _WIDE:
        return f"its weights are {gate_up.dtype} and {down.dtype}"
    if module.num_experts != count:
        return f"it has {module.num_experts} experts, but had {count} when it was converted"
    width, hidden = gate_up.shape[-1], down.shape[-1]
    if gate_up.shape != (count, 2 * hidden, width) or down.shape != (count, width, hidden):
        return (
            f"its weights are {list(gate_up.shape)} and {list(down.shape)}, and not "
            f"[{count}, 2 * hidden, width] and [{count}, width, hidden]"
        )
    return None


def engine_fault(
    recipe: str, count: int, width: int, hidden: int, device: torch.device
) -> str | None:
    """Why the engine cannot run such experts there. The CPU stands for the meta device."""
    try:
        opened = engine.open_device(engine.CPU if device.type == "meta" else device)
        import fp8d_engine

        fp8d_engine.check_experts(recipe, count, width, hidden, opened)
    except (fp8d.FailedPreconditionError, ValueError, RuntimeError) as error:
        return str(error)
    return None


def device_fault(module: nn.Module, recipe: str) -> str | None:
    """As `engine_fault`, for a module with no `obstacle`, where it is now."""
    down = stacks_of(module)[1]
    count, width, hidden = down.shape
    return engine_fault(recipe, count, width, hidden, down.device)


def _is_interface_code(function: object) -> bool:
    return bool(getattr(function, "__globals__", {}).get("__name__") == _INTERFACE)
