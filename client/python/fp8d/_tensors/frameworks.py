"""Conversions between the client's tensors and the caller's NumPy arrays or PyTorch tensors.

PyTorch and ml_dtypes are optional, so neither is imported until a value calls for it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fp8d._errors import InvalidArgumentError
from fp8d._tensors.types import (
    BF16,
    FLOATS,
    DType,
    HostTensor,
    Shape,
    Tensor,
    TorchTensor,
    torch_type,
)

# A result: numpy.ndarray or torch.Tensor, according to the input.
Array: TypeAlias = Any


class TensorLike(Protocol):
    """An argument: numpy.ndarray or torch.Tensor."""

    @property
    def dtype(self) -> Any: ...

    @property
    def shape(self) -> Any: ...


class SharedRange(Protocol):
    """Memory that the server shares."""

    def view(self, framework: Framework, dtype: DType, shape: Shape, skip: int = 0) -> Tensor:
        """A contiguous tensor from byte `skip` on, which keeps the memory alive."""


class _NumPy:
    gpu = None

    def type_name(self, value: Any) -> str:
        """The name of `value`'s element type, as in DType.library_name."""
        return str(value.dtype.type.__name__)

    def wrap(self, value: Any, dtype: DType) -> Tensor:
        """`value` as `dtype`, with no copy."""
        array = np.asarray(value)
        if array.dtype != dtype.storage:
            as_given = dtype.storage.newbyteorder(array.dtype.byteorder)
            array = array.view(as_given).astype(dtype.storage, copy=False)
        return HostTensor(dtype, array)

    def empty(self, dtype: DType, shape: Shape) -> Array:
        """An ordinary tensor whose elements are not set."""
        return np.empty(shape, self.native_type(dtype))

    def scalars(self, rows: Sequence[Sequence[float]]) -> Callable[[int, int], Array]:
        """Returns what makes the 0-d FP32 result for a row and a column."""
        return lambda row, column: np.array(rows[row][column], np.float32)

    def native_type(self, dtype: DType) -> Any:
        """The element type of results of `dtype`; raises if there is none."""
        if dtype is not BF16:
            return dtype.storage
        try:
            import ml_dtypes
        except ImportError:
            raise InvalidArgumentError(
                "NumPy has no bfloat16; install ml_dtypes, or ask for fp32 or fp16"
            ) from None
        return ml_dtypes.bfloat16

    def export(self, tensor: Tensor) -> Array:
        """Hands `tensor`'s memory to the caller."""
        array = tensor.host().array
        return array.view(self.native_type(BF16)) if tensor.dtype is BF16 else array

    def narrow(self, values: NDArray[np.float32], dtype: DType) -> Array:
        """Rounds `values` to nearest even."""
        with np.errstate(over="ignore"):
            return values.astype(self.native_type(dtype), copy=False)


class _PyTorch:
    """The same for PyTorch's tensors on one device."""

    def __init__(self, device: Any) -> None:
        import torch

        self._torch = torch
        self._device = device
        self._on_host = device.type == "cpu"
        # The index of its CUDA device.
        self.gpu: int | None = device.index if device.type == "cuda" else None

    def type_name(self, value: Any) -> str:
        return _torch_type_name(value.dtype)

    def wrap(self, value: Any, dtype: DType) -> Tensor:
        # Few of PyTorch's operations take FP8.
        stored = value.view(self._torch.uint8) if dtype.size == 1 else value.resolve_neg()
        return TorchTensor(dtype, stored, self.gpu)

    def empty(self, dtype: DType, shape: Shape) -> Array:
        return self._torch.empty(shape, dtype=torch_type(dtype), device=self._device)

    def scalars(self, rows: Sequence[Sequence[float]]) -> Callable[[int, int], Array]:
        # One copy to the device serves a whole batch. Each is aligned to 16 bytes, for cuBLASLt.
        together = np.zeros((len(rows), len(rows[0]), 4), np.float32)
        together[..., 0] = rows
        vectors = self._torch.from_numpy(together).to(self._device).select(2, 0).unbind()
        return lambda row, column: vectors[row][column]

    def native_type(self, dtype: DType) -> Any:
        return torch_type(dtype)

    def export(self, tensor: Tensor) -> Array:
        if isinstance(tensor, TorchTensor):
            result = tensor.tensor
        else:
            result = self._torch.from_numpy(tensor.array)
            if tensor.dtype.storage.kind != "f":
                result = result.view(torch_type(tensor.dtype))
        in_place = self._on_host or tensor.gpu is not None
        return result if in_place else result.to(self._device)

    def narrow(self, values: NDArray[np.float32], dtype: DType) -> Array:
        return self._torch.from_numpy(values).to(self._device, self.native_type(dtype))


# A kind of tensor, on one device.
Framework: TypeAlias = _NumPy | _PyTorch
NUMPY = _NumPy()
_NUMPY_TYPES = (np.ndarray, np.generic)
_NUMPY_WHEREABOUTS = attrgetter("ctypes.data", "shape", "strides", "dtype", "dtype.type")
_pytorch_on = functools.cache(_PyTorch)


@functools.cache
def _torch_type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def framework_on(device: Any) -> Framework:
    """PyTorch on a device, given as PyTorch takes it."""
    try:
        import torch

        found = torch.device(device)
        if found.type == "cuda" and found.index is None:
            found = torch.device("cuda", torch.cuda.current_device())
    except (ImportError, AssertionError, RuntimeError, TypeError) as error:
        raise InvalidArgumentError(f"the device {device!r} cannot be used: {error}") from None
    return _pytorch_on(found)


def framework_of(value: object, label: str) -> Framework:
    """The framework that makes results of `value`'s kind, on its device."""
    if isinstance(value, _NUMPY_TYPES):
        return NUMPY
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        raise InvalidArgumentError(
            f"{label}: expected a NumPy array or a PyTorch tensor, got {type(value).__name__}"
        )
    if value.layout is not torch.strided or value.is_meta or value.is_nested:
        raise InvalidArgumentError(f"{label}: sparse, nested and meta tensors are not supported")
    return _pytorch_on(value.device)


def outside_inference_mode() -> AbstractContextManager[object]:
    """The native guard inside `torch.inference_mode(False)`, which Ctrl-C cannot leave entered.

    Ctrl-C in PyTorch's Python wrapper can. The guard then dies with the exception, at some later
    time, and restores the modes that it had found: no gradients, if it was entered in a pass.
    """
    guard: AbstractContextManager[object] = sys.modules["torch"]._C._InferenceMode(False)
    return guard


def outside_of_modes(make: Callable[[], Array]) -> Array:
    """Makes an ordinary tensor, even while PyTorch traces, fakes or transforms this thread's."""
    torch = sys.modules.get("torch")
    if torch is None:
        return make()
    core = torch._C
    tracer = core._get_tracing_state()
    if not (
        tracer
        or torch.is_inference_mode_enabled()
        or core._len_torch_dispatch_stack()
        or core._len_torch_function_stack()
        or core._are_functorch_transforms_active()
    ):
        return make()
    core._set_tracing_state(None)
    try:
        with (
            outside_inference_mode(),
            torch.utils._python_dispatch._disable_current_modes(),
            core._DisableFuncTorch(),
            core.DisableTorchFunction(),
        ):
            return make()
    finally:
        core._set_tracing_state(tracer)


def whereabouts(values: Sequence[Any]) -> Hashable:
    """All that a request says of tensors that it names where they lie. It holds none of them.

    None unless all are plain tensors of one library, since a subclass may answer as it likes.
    """
    kinds, torch = set(map(type, values)), sys.modules.get("torch")
    if kinds == {np.ndarray}:
        return tuple(map(_NUMPY_WHEREABOUTS, values))
    if torch is None or not kinds <= {torch.Tensor, torch.nn.Parameter}:
        return None
    kind = torch.Tensor
    getters = [kind.data_ptr, kind.get_device, kind.is_neg, *map(attrgetter, ("shape", "dtype"))]
    try:
        if not all(map(kind.is_contiguous, values)):
            getters.append(kind.stride)
        return tuple(tuple(map(get, values)) for get in getters)
    except RuntimeError:  # A sparse or nested tensor, which `framework_of` refuses.
        return None


def load(
    value: object,
    label: str,
    accepted: Sequence[DType] = FLOATS,
    framework: Framework | None = None,
) -> Tensor:
    """Views `value` as one of the `accepted` types; uint8 stands for any of one byte.

    `framework` is `value`'s, for a caller that has found it already.
    """
    framework = framework or framework_of(value, label)
    name = framework.type_name(value)
    for dtype in accepted:
        if name == dtype.library_name or (name == "uint8" and dtype.size == 1):
            return framework.wrap(value, dtype)
    known = " or ".join(dtype.library_name for dtype in accepted)
    raise InvalidArgumentError(f"{label}: {name} is not supported; convert it to {known}")
