"""Finds out what a module computes, by comparing its own forward with what the kernels compute.

Both run on probes in fp32 on the CPU, and their values and all their gradients must agree. A probe
cannot show a side effect, so only the code of PyTorch and transformers is tried.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fp8d.torch._equivalence.interception import is_library_code


class Norm(NamedTuple):
    producer: str
    eps: float
    # Gemma stores its weights less 1.
    adds_one: bool = False


class Activation(NamedTuple):
    name: str


_ACTIVATIONS: dict[Activation, Callable[..., Tensor]] = {
    Activation("silu"): lambda x: x * x.sigmoid(),
    Activation("gelu"): lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    Activation("gelu_tanh"): lambda x: (
        x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2
    ),
}
ACTIVATION_NAMES = [activation.name for activation in _ACTIVATIONS]
# The two forms of GELU differ by up to 5e-4.
_TOLERANCE = 5e-5
_MAX_PROOFS = 1024
_MODULE_ATTRIBUTES = {*vars(nn.Module()), "_binding"}
_SETTINGS = (bool, int, float, str, tuple, type(None))
_PROVEN: dict[Hashable, Any] = {}
_Result = TypeVar("_Result")


def of_module(module: nn.Module, kind: Any) -> Norm | Activation | None:
    """For one that has no children. `kind` is its class before `convert`."""
    state = module.__dict__
    key = [kind, *_callees(kind)]
    for name in state.keys() - _MODULE_ATTRIBUTES:
        if not (isinstance(setting := state[name], _SETTINGS) or callable(setting)):
            return None
        key += name, setting
    shapes = {name: p.shape for name, p in module._parameters.items() if p is not None}
    if module._buffers:
        return None
    if shapes:
        return _once((*key, *shapes.items()), _find_norm, module, shapes)
    return _once(tuple(key), _find_activation, module.forward)


def of_function(function: Any) -> Activation | None:
    return _once((function, *_callees(function)), _find_activation, function)


def is_experts_forward(module: nn.Module, kind: type, forward: Callable[..., Tensor]) -> bool:
    """Whether it adds up the chosen experts' gated MLPs, times the router's weights, and no more.

    `kind` is the module's class before `convert`.
    """
    return _once((kind, forward, *_callees(forward)), _is_experts_forward, module, kind, forward)


def is_rope(function: Callable[..., Any], partial: bool) -> bool:
    """Whether it rotates the halves of each head, or if `partial` those of the head's start."""
    if not is_library_code(function):
        return False
    return _once((function, *_callees(function), partial), _is_rope, function, partial)


def drops_nothing(module: nn.Module) -> bool:
    """Whether it is a dropout that passes its input on."""
    is_dropout = type(module) is nn.Dropout and is_library_code(functional.dropout)
    return is_dropout and not (module.training and module.p)


def is_lora(module: Any, adapter: str | None) -> bool:
    """Whether peft's layer adds that adapter's scaled product to its base layer's, and no more."""
    kind: Any = type(module)
    state = module.disable_adapters, module.merged, *module.active_adapters, adapter
    return _once((kind, *_callees(kind), *state), _is_lora, module, adapter)


def _callees(owner: Hashable) -> list[object]:
    """What a class or a function calls just now, so that a patch calls for a new proof."""
    return [space.get(name) for space, name in lookups(owner)]


@functools.lru_cache(_MAX_PROOFS)
def lookups(owner: Any) -> list[tuple[Mapping[str, Any], str]]:
    """The namespaces and the names of those, and of what they call in transformers."""
    found: list[tuple[Mapping[str, Any], str]] = []
    functions = [owner]
    if isinstance(owner, type):
        found = [(vars(owner), name) for name, value in vars(owner).items() if callable(value)]
        functions = [members[name] for members, name in found]
    for function in filter(is_library_code, functions):
        for name in function.__code__.co_names:
            spaces = function.__globals__, vars(functional), vars(torch)
            found += [(space, name) for space in spaces if callable(space.get(name))]
            if (callee := function.__globals__.get(name)) not in functions:
                functions.append(callee)
    return found


def _once(key: Hashable, prove: Callable[..., _Result], *arguments: object) -> _Result:
    result: _Result
    try:
        result = _PROVEN[key]
    except KeyError:
        if len(_PROVEN) >= _MAX_PROOFS:
            _PROVEN.clear()
        # A new thread has none of the caller's modes: autocast, checkpointing, inference and so on.
        with ThreadPoolExecutor(1) as thread:
            result = _PROVEN[key] = thread.submit(prove, *arguments).result()
    return result


def _probes(*shapes: Sequence[int]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator, dtype=torch.float32, device="cpu") for s in shapes]


def _agree(theirs: Callable[..., Tensor], ours: Callable[..., Tensor], *probes: Tensor) -> bool:
    def results(function: Callable[..., Tensor]) -> list[Tensor]:
        leaves = [probe.clone().requires_grad_() for probe in probes]
        y = function(*[leaf.clone() for leaf in leaves])
        return [y, *torch.autograd.grad((y * _probes(y.shape)[0].roll(1)).sum(), leaves)]

    try:
        found = results(theirs)
    except Exception:  # It is then no such function.
        return False
    return all(
        a.shape == b.shape
        and bool(((a - b).abs() <= _TOLERANCE * (1 + b.abs().amax(-1, keepdim=True))).all())
        for a, b in zip(found, results(ours), strict=True)
    )


def _find_activation(function: Callable[..., Tensor]) -> Activation | None:
    x = torch.cat([_probes((512, 1))[0] * scale for scale in (1, 4, 1000)])
    return next((a for a, ours in _ACTIVATIONS.items() if _agree(function, ours, x)), None)


def _find_norm(module: nn.Module, shapes: Mapping[str, torch.Size]) -> Norm | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or list(shapes) not in (["weight"], ["weight", "bias"]):
        return None
    if len(size := shapes["weight"]) != 1:
        return None

    def theirs(x: Tensor, *parameters: Any) -> Any:
        twin = copy.copy(module)
        twin._parameters = module._parameters | dict(zip(shapes, parameters, strict=True))
        return twin.forward(x)

    def ours(norm: Norm, x: Tensor, weight: Tensor, bias: Tensor | float = 0) -> Tensor:
        if norm.producer == "layer_norm":
            x = x - x.mean(-1, keepdim=True)
        normalized = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        return normalized * (weight + norm.adds_one) + bias

    x, *parameters = _probes((1, 3, *size), *shapes.values())
    # The rows have a mean, and in the last the epsilon counts.
    x = (x + 1) * x.new_tensor([[1], [1000], [eps**0.5]])
    norms = Norm("rms_norm", eps), Norm("rms_norm", eps, True), Norm("layer_norm", eps)
    proven = (n for n in norms if _agree(theirs, functools.partial(ours, n), x, *parameters))
    return next(proven, None)


def _is_experts_forward(module: nn.Module, kind: Any, forward: Callable[..., Tensor]) -> bool:
    choices = torch.tensor([[0, 2], [2, 1], [1, 0], [2, 0]], device="cpu")

    def theirs(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        twin = object.__new__(kind)
        vars(twin).update(vars(module), num_experts=len(down), act_fn=functional.silu)
        vars(twin).update(gate_up_proj=gate_up, down_proj=down)
        return forward(twin, x, choices, weights)

    def ours(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        gate, up = torch.einsum("tcnk,tk->tcn", gate_up[choices], x).chunk(2, -1)
        return torch.einsum("tcnk,tck,tc->tn", down[choices], gate * gate.sigmoid() * up, weights)

    x, *rest = _probes((4, 8), (4, 2), (3, 12, 8), (3, 8, 6))
    # The last token would show a clamp.
    return _agree(theirs, ours, x * x.new_tensor([[1], [1], [1], [30]]), *rest)


class _Product(NamedTuple):
    weight: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.weight.t()


def _is_lora(module: Any, adapter: str | None) -> bool:
    scale = 0.7

    def theirs(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Any:
        twin = copy.copy(module)
        parts = {"lora_A": _Product(a), "lora_B": _Product(b), "lora_dropout": Tensor.clone}
        tables = {name: dict.fromkeys(module.lora_A, part) for name, part in parts.items()}
        twin._modules = module._modules | tables | {"base_layer": _Product(weight)}
        twin.scaling = dict.fromkeys(module.lora_A, scale)
        return twin.forward(x) + 0 * (a.sum() + b.sum())

    def ours(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return x @ (weight + (0 if adapter is None else scale) * b @ a).t()

    return _agree(theirs, ours, *_probes((2, 3, 8), (6, 8), (4, 8), (6, 4)))


def _is_rope(function: Callable[..., Any], partial: bool) -> bool:
    size, rotary = 32, 16 if partial else 32
    q, k, cos, sin = _probes((2, 4, 3, size), (2, 2, 3, size), (2, 3, rotary), (2, 3, rotary))

    def ours(*both: Tensor) -> Tensor:
        x, rest = torch.cat(both, 1).tensor_split([rotary], -1)
        a, b = x.chunk(2, -1)
        return torch.cat([x * cos[:, None] + torch.cat([-b, a], -1) * sin[:, None], rest], -1)

    return _agree(lambda *both: torch.cat(function(*both, cos, sin), 1), ours, q, k)
