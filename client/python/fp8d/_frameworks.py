"""Conversions between HostTensor and the caller's NumPy arrays or PyTorch tensors.

PyTorch and ml_dtypes are optional, so neither is imported until a value calls for it.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fp8d._errors import InvalidArgumentError
from fp8d._tensors import BF16, FLOATS, DType, HostTensor

# A result: numpy.ndarray or torch.Tensor, according to the input.
Array: TypeAlias = Any


class TensorLike(Protocol):
    """An argument: numpy.ndarray or torch.Tensor."""

    @property
    def dtype(self) -> Any: ...

    @property
    def shape(self) -> Any: ...


class Framework(Protocol):
    def type_name(self, value: Any) -> str:
        """The name of `value`'s element type, as in DType.library_name."""

    def view(self, value: Any, dtype: DType) -> NDArray[Any]:
        """`value` as `dtype.storage`, with no copy if it lies in host memory."""

    def native_type(self, dtype: DType) -> Any:
        """The element type of results of `dtype`; raises if there is none."""

    def export(self, tensor: HostTensor) -> Array:
        """Hands `tensor`'s memory to the caller."""

    def narrow(self, values: NDArray[np.float32], dtype: DType) -> Array:
        """Rounds `values` to nearest even."""


class _NumPy:
    def type_name(self, value: Any) -> str:
        return str(value.dtype.type.__name__)

    def view(self, value: Any, dtype: DType) -> NDArray[Any]:
        array = np.asarray(value)
        as_given = dtype.storage.newbyteorder(array.dtype.byteorder)
        return array.view(as_given).astype(dtype.storage, copy=False)

    def native_type(self, dtype: DType) -> Any:
        if dtype is not BF16:
            return dtype.storage
        try:
            import ml_dtypes
        except ImportError:
            raise InvalidArgumentError(
                "NumPy has no bfloat16; install ml_dtypes, or ask for fp32 or fp16"
            ) from None
        return ml_dtypes.bfloat16

    def export(self, tensor: HostTensor) -> Array:
        return tensor.array.view(self.native_type(BF16)) if tensor.dtype is BF16 else tensor.array

    def narrow(self, values: NDArray[np.float32], dtype: DType) -> Array:
        with np.errstate(over="ignore"):
            return values.astype(self.native_type(dtype), copy=False)


class _PyTorch:
    def __init__(self, torch: Any, device: Any) -> None:
        self._torch = torch
        self._device = device

    def type_name(self, value: Any) -> str:
        return str(value.dtype).removeprefix("torch.")

    def view(self, value: Any, dtype: DType) -> NDArray[Any]:
        if dtype.storage.kind != "f":
            value = value.view(getattr(self._torch, dtype.storage.type.__name__))
        array: NDArray[Any] = value.numpy(force=True)
        return array

    def native_type(self, dtype: DType) -> Any:
        # PyTorch before 2.7 has no E8M0.
        return getattr(self._torch, dtype.library_name, self._torch.uint8)

    def export(self, tensor: HostTensor) -> Array:
        stored = self._torch.from_numpy(tensor.array).to(self._device)
        return stored.view(self.native_type(tensor.dtype))

    def narrow(self, values: NDArray[np.float32], dtype: DType) -> Array:
        return self._torch.from_numpy(values).to(self._device, self.native_type(dtype))


NUMPY = _NumPy()


def framework_of(value: object, label: str) -> Framework:
    """The framework that makes results of `value`'s kind, on its device."""
    if isinstance(value, np.ndarray | np.generic):
        return NUMPY
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        raise InvalidArgumentError(
            f"{label}: expected a NumPy array or a PyTorch tensor, got {type(value).__name__}"
        )
    if value.layout is not torch.strided or value.is_meta or value.is_nested:
        raise InvalidArgumentError(f"{label}: sparse, nested and meta tensors are not supported")
    return _PyTorch(torch, value.device)


def export_all(framework: Framework, tensors: Sequence[HostTensor | None]) -> list[Array]:
    return [None if tensor is None else framework.export(tensor) for tensor in tensors]


def load(value: object, label: str, accepted: Sequence[DType] = FLOATS) -> HostTensor:
    """Views `value` as one of the `accepted` types; uint8 stands for any of one byte."""
    framework = framework_of(value, label)
    name = framework.type_name(value)
    for dtype in accepted:
        if name == dtype.library_name or (name == "uint8" and dtype.storage.itemsize == 1):
            return HostTensor(dtype, framework.view(value, dtype))
    known = " or ".join(dtype.library_name for dtype in accepted)
    raise InvalidArgumentError(f"{label}: {name} is not supported; convert it to {known}")
