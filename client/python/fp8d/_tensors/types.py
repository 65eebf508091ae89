"""Tensors as the client holds them: typed views of the caller's memory, or of a result's."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fp8d._errors import InvalidArgumentError
from fp8d.v1 import tensor_pb2

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    # What NumPy, ml_dtypes and PyTorch all call it.
    library_name: str
    number: tensor_pb2.DataType
    # A type of the same size that NumPy has without ml_dtypes, in the wire's byte order.
    storage: np.dtype[Any]
    size: int


FP32 = DType("fp32", "float32", tensor_pb2.DATA_TYPE_FP32, np.dtype("<f4"), 4)
BF16 = DType("bf16", "bfloat16", tensor_pb2.DATA_TYPE_BF16, np.dtype("<i2"), 2)
FP16 = DType("fp16", "float16", tensor_pb2.DATA_TYPE_FP16, np.dtype("<f2"), 2)
E4M3 = DType("e4m3", "float8_e4m3fn", tensor_pb2.DATA_TYPE_E4M3, np.dtype("u1"), 1)
E5M2 = DType("e5m2", "float8_e5m2", tensor_pb2.DATA_TYPE_E5M2, np.dtype("u1"), 1)
E8M0 = DType("e8m0", "float8_e8m0fnu", tensor_pb2.DATA_TYPE_E8M0, np.dtype("u1"), 1)

FLOATS = (FP32, BF16, FP16)
PAYLOADS = {dtype.name: dtype for dtype in (E4M3, E5M2)}
BY_NUMBER = {dtype.number: dtype for dtype in (*FLOATS, E4M3, E5M2, E8M0)}
_FLOATS_BY_NAME = {name: dtype for dtype in FLOATS for name in (dtype.name, dtype.library_name)}


def float_type(spec: object) -> DType:
    """Resolves a name such as "bf16" or "bfloat16", or a NumPy or PyTorch dtype."""
    name = spec.__name__ if isinstance(spec, type) else str(spec).removeprefix("torch.")
    if name not in _FLOATS_BY_NAME:
        raise InvalidArgumentError(f"unsupported output type {name}; use fp32, bf16 or fp16")
    return _FLOATS_BY_NAME[name]


@functools.cache
def torch_type(dtype: DType) -> Any:
    import torch

    # PyTorch before 2.7 has no E8M0.
    return getattr(torch, dtype.library_name, torch.uint8)


def fold(shape: Shape) -> tuple[int, int]:
    """The rows and columns of the matrix that the server sees."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


class Spec(NamedTuple):
    """A tensor without its elements."""

    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    def __str__(self) -> str:
        return f"{self.dtype.name} {list(self.shape)}"


class _View:
    __slots__ = ("dtype", "shape")
    dtype: DType
    shape: Shape

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


class HostTensor(_View):
    """A NumPy array of `dtype.storage`, with any strides. An input is never written."""

    __slots__ = ("array",)
    gpu = None

    def __init__(self, dtype: DType, array: NDArray[Any]) -> None:
        self.dtype, self.shape, self.array = dtype, array.shape, array

    @property
    def address(self) -> int:
        return self.array.ctypes.data

    @property
    def contiguous(self) -> bool:
        return self.array.flags.c_contiguous

    @property
    def strides(self) -> Shape | None:
        """In elements; None unless they are whole numbers."""
        strides, size = self.array.strides, self.dtype.size
        return None if any(s % size for s in strides) else tuple(s // size for s in strides)

    def host(self) -> HostTensor:
        return self

    def copy(self) -> HostTensor:
        return HostTensor(self.dtype, self.array.copy("K"))

    def reshape(self, shape: Shape) -> HostTensor:
        return HostTensor(self.dtype, self.array.reshape(shape))

    def transposed(self) -> HostTensor:
        return HostTensor(self.dtype, self.array.T)

    def row_major(self) -> HostTensor:
        return self if self.contiguous else HostTensor(self.dtype, np.ascontiguousarray(self.array))

    def look_up(self, table: NDArray[np.float32]) -> HostTensor:
        """The table's entry for each byte."""
        return HostTensor(FP32, table[self.array])

    def widen(self) -> NDArray[np.float32]:
        """The values of an FP32, BF16 or FP16 tensor."""
        if self.dtype is BF16:
            return np.asarray(self.array.astype(np.int32) << np.int32(16)).view(np.float32)
        return self.array.astype(np.float32, copy=False)


class TorchTensor(_View):
    """The same for a PyTorch tensor, which stays on its device unless `host` is called."""

    __slots__ = ("gpu", "tensor")

    def __init__(self, dtype: DType, tensor: Any, gpu: int | None) -> None:
        self.dtype, self.shape, self.tensor = dtype, tuple(tensor.shape), tensor
        # The index of its CUDA device.
        self.gpu = gpu

    @property
    def address(self) -> int:
        return int(self.tensor.data_ptr())

    @property
    def contiguous(self) -> bool:
        return bool(self.tensor.is_contiguous())

    @property
    def strides(self) -> Shape:
        return tuple(self.tensor.stride())

    def host(self) -> HostTensor:
        """With no copy if it lies in host memory."""
        tensor = self.tensor
        if tensor.is_cpu and tensor.data_ptr():
            # Tensor.numpy would bar its storage from being resized, which is how FSDP2 frees it.
            return HostTensor(self.dtype, np.asarray(self))
        return HostTensor(self.dtype, self._stored().numpy(force=True))

    def copy(self) -> TorchTensor:
        return TorchTensor(self.dtype, self.tensor.detach().clone(), self.gpu)

    @property
    def __array_interface__(self) -> dict[str, object]:
        """Only for host memory."""
        size = self.dtype.size
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.storage.str,
            "data": (self.address, False),
            "strides": None if self.contiguous else tuple(size * s for s in self.strides),
        }

    def reshape(self, shape: Shape) -> TorchTensor:
        return TorchTensor(self.dtype, self.tensor.reshape(shape), self.gpu)

    def transposed(self) -> TorchTensor:
        return TorchTensor(self.dtype, self.tensor.t(), self.gpu)

    def row_major(self) -> TorchTensor:
        if self.contiguous:
            return self
        return TorchTensor(self.dtype, self.tensor.detach().contiguous(), self.gpu)

    def look_up(self, table: NDArray[np.float32]) -> TorchTensor:
        import torch

        entries = torch.from_numpy(table).to(self.tensor.device)
        return TorchTensor(FP32, entries[self._stored().int()], self.gpu)

    def _stored(self) -> Any:
        """As the type that NumPy has for it."""
        import torch

        storage = self.dtype.storage
        if storage.kind == "f":
            return self.tensor
        return self.tensor.view(getattr(torch, storage.type.__name__))


Tensor: TypeAlias = HostTensor | TorchTensor
