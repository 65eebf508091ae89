"""What a transformer layer's own forward sees in place of its children."""

from __future__ import annotations

import contextvars
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8d.torch._equivalence import proofs
from fp8d.torch._equivalence.interception import interception, is_library_code
from fp8d.torch._fusion import deferred, families
from fp8d.torch._fusion.deferred import Adapter, Step, computed, is_plain
from fp8d.torch._fusion.lora import Lora
from fp8d.torch._fusion.roles import Kind, Scope, records_weights
from fp8d.torch._fusion.tape import RECORDER
from fp8d.torch._local import rope

# Stand-ins serve every call and every thread, so a call's own state is here.
BLOCKS: contextvars.ContextVar[deferred.Blocks] = contextvars.ContextVar("blocks")


class View:
    """A module as its forward sees it."""

    def __init__(self, module: nn.Module, stand_ins: Mapping[str, StandIn]) -> None:
        self.__dict__.update(stand_ins, _viewed=module)

    def __getattr__(self, name: str) -> Any:
        return RECORDER.get().attribute(self._viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        RECORDER.get().spoil()
        setattr(self._viewed, name, value)


def stand_ins_of(parent: nn.Module, scope: Scope) -> dict[str, StandIn]:
    """By each child's name."""
    found = {name: _stand_in(m, scope) for name, m in parent._modules.items() if m is not None}
    first, *others = map(found.get, families.QKV)
    if isinstance(first, _Layer):
        first._lead(others)
    return found


def _stand_in(module: nn.Module, scope: Scope) -> StandIn:
    role = scope.role_of(module)
    if isinstance(role, proofs.Norm):
        return _Norm(module, role)
    if isinstance(role, proofs.Activation):
        return _Activation(module, role.name)
    if role is Kind.LAYER:
        return _Layer(module, scope.device)
    if isinstance(role, Lora):
        return _Layer(module, scope.device, role)
    if role is Kind.PARENT:
        return _Parent(module, scope)
    if role is Kind.MIXTURE:
        return _Mixture(module)
    return _Identity(module) if role is Kind.IDENTITY else StandIn(module)


class StandIn:
    """It has its module's attributes, and calls the module unless a subclass can fuse the call."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return RECORDER.get().attribute(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fits = len(args) == 1 and not kwargs and not self._has_new_hook()
        result = self._fuse(args[0]) if fits else None
        return self._call_out(args, kwargs) if result is None else result

    def _has_new_hook(self) -> bool:
        return BLOCKS.get().has_called_out and interception(self._module) is not None

    def _call_out(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        BLOCKS.get().has_called_out = True
        return deferred.call_unfused(self._module, *args, **kwargs)

    def _fuse(self, value: Any) -> Any:
        return None


class _Identity(StandIn):
    def _fuse(self, value: Any) -> Any:
        return value


class _Activation(StandIn):
    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module)
        self._name = name

    def _fuse(self, value: Any) -> Any:
        is_gate = isinstance(value, deferred.Projected | deferred.Half)
        return deferred.Activated(self._module, self._name, value) if is_gate else None


class _Norm(StandIn):
    def __init__(self, module: nn.Module, norm: proofs.Norm) -> None:
        super().__init__(module)
        self._norm = norm

    def _fuse(self, value: Any) -> Any:
        follows_layer = isinstance(value, deferred.Projected) and value.is_pending
        x = value.x if follows_layer else computed(value)
        if not is_plain(x):
            return None
        # Outside autocast, norms differ in what they make of mixed types.
        any_type = torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
        if (step := Step.of_norm(self._module, self._norm, x, any_type)) is None:
            return None
        if follows_layer:
            return deferred.PostNormed(step, value)
        weight: Any = step.parameters[0]
        if weight.shape != (x.shape[-1],):
            return None
        return deferred.Normed(BLOCKS.get(), self._module, step, x)


class _Layer(StandIn):
    def __init__(self, module: Any, device: torch.device, lora: Lora | None = None) -> None:
        """With `lora`, the module is peft's layer around the converted one."""
        super().__init__(module)
        self._layer, self._adapter = module.base_layer if lora else module, None
        if lora and (name := lora.adapter) is not None:
            self._adapter = Adapter(module.lora_A[name], module.lora_B[name], module.scaling[name])
        self._device, self._options = device, self._layer._binding.local_options
        self._siblings: list[_Layer] = []

    def _lead(self, others: list[Any]) -> None:
        """Has a call compute these layers too, if they can share its cast."""
        if all(isinstance(other, _Layer) and other._options == self._options for other in others):
            self._siblings = others

    def _fuse(self, value: Any) -> Any:
        blocks = BLOCKS.get()
        if (ahead := blocks.ahead.pop(self, None)) and ahead[0] is value:
            return ahead[1]
        x, steps = deferred.as_input(value)
        if not is_plain(x) or x.device != self._device:
            return None
        steps = *steps, Step.of_layer(self._layer, "projection", self._adapter)
        if not self._siblings:
            return deferred.Projected(blocks, x, steps, self._layer is not self._module)
        siblings = [
            Step.of_layer(other._layer, "sibling", other._adapter) for other in self._siblings
        ]
        q, *rest = blocks.outputs(x, (*steps, *siblings))
        blocks.ahead = {other: (value, y) for other, y in zip(self._siblings, rest, strict=True)}
        return q


class _Mixture(StandIn):
    """The router needs the norm's result too, so that is a block by itself."""

    def _fuse(self, value: Any) -> Any:
        x = value.by_itself() if isinstance(value, deferred.Normed) else computed(value)
        BLOCKS.get().has_called_out = True
        return RECORDER.get().call(self._module, x)


class _Parent(StandIn):
    """An attention or an MLP."""

    def __init__(self, module: nn.Module, scope: Scope) -> None:
        super().__init__(module)
        self._view = View(module, stand_ins_of(module, scope))
        self._forward: Any = type(module).forward
        if families.ATTENTION_FUNCTIONS in self._forward.__code__.co_names:
            names = self._forward.__globals__.copy()
            functions = names[families.ATTENTION_FUNCTIONS]
            names[families.ATTENTION_FUNCTIONS] = _AttentionFunctions(functions)
            if families.ROPE in names:
                names[families.ROPE] = _Rope(names[families.ROPE], scope)
            self._forward = _with_globals(self._forward, names)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_new_hook():
            return self._call_out(args, kwargs)
        output = self._forward(self._view, *args, **kwargs)
        for hook in filter(records_weights, self._module._forward_hooks.values()):
            RECORDER.get().spoil()
            hook(self._module, args, output)
        return output


def _with_globals(function: Any, names: dict[str, Any]) -> Any:
    copy = types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _AttentionFunctions:
    """Those of transformers, which get the attention itself in place of its view."""

    def __init__(self, functions: Any) -> None:
        self._functions = functions

    def get_interface(self, *args: Any) -> Callable[..., Any]:
        return functools.partial(_attend, RECORDER.get().read(self._functions.get_interface, *args))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return functools.partial(_attend, RECORDER.get().read(self._functions.__getitem__, name))


def _attend(function: Callable[..., Any], view: View, *args: Any, **kwargs: Any) -> Any:
    recorder = RECORDER.get()
    if not is_library_code(function):  # Its result's shape might change.
        recorder.spoil()
    return recorder.call(functools.partial(function, view._viewed), *computed(args), **kwargs)


class _Rope:
    def __init__(self, function: Callable[..., Any], scope: Scope) -> None:
        self._function, self._scaling, self._device = function, scope.scaling, scope.device
        self._is_proven = functools.cache(functools.partial(proofs.is_rope, function))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 4 and not kwargs:
            cos, sin = args[2:]
            q, q_weight, q_eps = _head_norm(args[0], cos)
            k, k_weight, k_eps = _head_norm(args[1], cos)
            if (
                all(map(is_plain, (q, k, cos, sin)))
                and q.device == self._device
                and rope.takes(q, k, cos, sin)
                and self._is_proven(cos.shape[-1] < q.shape[-1])
            ):
                rotate = functools.partial(rope.rotate, self._scaling, (q_eps, k_eps))
                return RECORDER.get().call(rotate, cos, sin, q, k, q_weight, k_weight)
        RECORDER.get().spoil()
        return self._function(*computed(args), **kwargs)


def _head_norm(value: Any, cos: Tensor) -> tuple[Any, Tensor | None, Any]:
    """RoPE's input, and the weight and the epsilon of any norm that its kernel takes in."""
    if isinstance(value, deferred.Normed) and value.is_pending:
        (_, producer, eps, _), (weight, bias), _ = value.steps[0]
        # A wider weight might widen the result.
        keeps_type = value.module.weight.dtype in (value.x.dtype, cos.dtype)
        if producer == "rms_norm" and bias is None and keeps_type:
            return value.x, weight, eps
    return computed(value), None, 0
