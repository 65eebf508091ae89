"""Runs a transformer layer's own forward, with stand-ins that are made again after any change."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fp8d.torch._equivalence import proofs
from fp8d.torch._equivalence.interception import is_library_code
from fp8d.torch._fusion import deferred, families, lora, roles
from fp8d.torch._fusion.replays import Replays
from fp8d.torch._fusion.snapshot import Snapshot
from fp8d.torch._fusion.stand_ins import BLOCKS, View, stand_ins_of

_MAX_PASSES_IN_FLIGHT = 64


def forward(layer: nn.Module, plain: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`plain` was the layer's class before `convert`, and its input is a plain tensor."""
    fusions = vars(layer).get("_binding")
    # DataParallel's replicas have their original's attributes, but children of their own.
    if fusions is None or fusions.children is not layer._modules:
        fusions = vars(layer)["_binding"] = _Fusions(layer._modules)
    fusion = fusions.of_call(layer, plain, args[0] if args else kwargs["hidden_states"])
    if fusion is None:
        return plain.forward(layer, *args, **kwargs)
    return fusion.run(layer, args, kwargs)


class _Fusion:
    """For a transformer layer as it is now. It holds the children, but not the layer."""

    def __init__(self, layer: nn.Module, plain: Any, scope: roles.Scope) -> None:
        self._forward, self._mode = plain.forward, (scope.device, scope.training)
        self._stand_ins, self._owner = stand_ins_of(layer, scope), scope.owner
        # A child that runs unfused would spoil every recording.
        is_whole = not any(isinstance(role, str) for role in scope.roles.values())
        self._replays = Replays(scope.roles) if is_whole else None

    def suits(self, layer: nn.Module, plain: Any, device: torch.device) -> bool:
        return plain.forward is self._forward and (device, layer.training) == self._mode

    def run(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._replays is None:
            return self._trace(layer, *args, **kwargs)
        return self._replays.run(functools.partial(self._trace, layer), args, kwargs)

    def _trace(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outer = BLOCKS.set(deferred.Blocks(self._mode[1], self._owner))
        try:
            return deferred.computed(self._forward(View(layer, self._stand_ins), *args, **kwargs))
        finally:
            BLOCKS.reset(outer)


class _Fusions:
    """A transformer layer's latest, and those of its checkpointed passes."""

    def __init__(self, children: dict[str, Any]) -> None:
        self.children = children
        self._latest: tuple[_Fusion, Snapshot] | None = None
        # By the address of each pass's input.
        self._checkpointed: dict[int, _Fusion | None] = {}

    def of_call(self, layer: nn.Module, plain: Any, x: Tensor) -> _Fusion | None:
        """A checkpointed pass that runs again gets that of its first run.

        It must save the same tensors, though a hook may have come or gone since.
        """
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
            return self._present(layer, plain, x.device)
        # A checkpoint holds its input, and so the address. One that offloads it gets the latest.
        earlier = self._checkpointed
        if earlier and torch._C._current_graph_task_id() != -1:
            return earlier.get(x.data_ptr(), next(reversed(earlier.values())))
        earlier.pop(x.data_ptr(), None)
        if len(earlier) == _MAX_PASSES_IN_FLIGHT:
            del earlier[next(iter(earlier))]
        return earlier.setdefault(x.data_ptr(), self._present(layer, plain, x.device))

    def _present(self, layer: nn.Module, plain: Any, device: torch.device) -> _Fusion | None:
        if roles.why_unfused(plain):
            return None
        latest = self._latest
        if latest and latest[0].suits(layer, plain, device) and latest[1].is_current():
            return latest[0]
        self._latest = None
        if (scope := roles.scope_of(layer, plain, device)) is None:
            return None
        fusion = _Fusion(layer, plain, scope)
        settings = [s for m in scope.roles if lora.is_lora(m) for s in lora.settings_of(m)]
        snapshot = Snapshot(list(scope.roles), [self.children, *settings], _names_used(scope))
        self._latest = fusion, snapshot
        return fusion


def _names_used(scope: roles.Scope) -> list[tuple[Any, str]]:
    """The globals of the forwards that run on views, and all that the proofs have called."""
    names = []
    for module, role in scope.roles.items():
        if role is roles.Kind.PARENT:
            function: Any = type(module).forward
            space = function.__globals__
            names += [(space, name) for name in function.__code__.co_names if name in space]
            if is_library_code(rope := space.get(families.ROPE)):
                names += proofs.lookups(rope)
        elif role not in (roles.Kind.ADAPTER, roles.Kind.MIXTURE) or not module._modules:
            kind: Any = getattr(module, "_plain_class", type(module))
            names += proofs.lookups(kind)
    # Many modules name the same.
    return list({(id(space), name): (space, name) for space, name in names}.values())
