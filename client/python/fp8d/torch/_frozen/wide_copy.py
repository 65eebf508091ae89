"""A frozen weight's entry in a `state_dict()`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fp8d.torch._frozen.weight import FrozenWeight


class WideCopy(Tensor):
    """It becomes a CPU tensor at its first use.

    peft asks for the whole dict only to pick the adapters from it.
    """

    _values: Callable[[], Tensor]

    def __new__(cls, weight: FrozenWeight) -> WideCopy:
        copy = Tensor._make_wrapper_subclass(
            cls, weight.shape, dtype=weight.dtype, device=torch.device("cpu")
        )
        stored = dataclasses.replace(weight.stored, on_write=None)
        copy._values = functools.cache(lambda: stored.values().cpu())
        return copy

    def _fill(self) -> Tensor:
        if not isinstance(self, WideCopy):
            return self
        values = self._values()
        with contextlib.suppress(RuntimeError):  # If C++ holds it, it only stands for them.
            torch.utils.swap_tensors(self, values.detach())  # type: ignore[no-untyped-call]
        return values

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(cls, cls._fill, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda copy: copy._values(), (args, kwargs or {}))
        return func(*args, **kwargs)


_METADATA = {
    Tensor.numel,
    Tensor.size,
    *(getattr(Tensor, name).__get__ for name in ("device", "dtype", "ndim", "shape")),
}
