"""Tensors as the client holds them: typed host memory, free of any framework."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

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


FP32 = DType("fp32", "float32", tensor_pb2.DATA_TYPE_FP32, np.dtype("<f4"))
BF16 = DType("bf16", "bfloat16", tensor_pb2.DATA_TYPE_BF16, np.dtype("<i2"))
FP16 = DType("fp16", "float16", tensor_pb2.DATA_TYPE_FP16, np.dtype("<f2"))
E4M3 = DType("e4m3", "float8_e4m3fn", tensor_pb2.DATA_TYPE_E4M3, np.dtype("u1"))
E5M2 = DType("e5m2", "float8_e5m2", tensor_pb2.DATA_TYPE_E5M2, np.dtype("u1"))
E8M0 = DType("e8m0", "float8_e8m0fnu", tensor_pb2.DATA_TYPE_E8M0, np.dtype("u1"))

FLOATS = (FP32, BF16, FP16)
PAYLOADS = {dtype.name: dtype for dtype in (E4M3, E5M2)}
BY_NUMBER = {dtype.number: dtype for dtype in (*FLOATS, E4M3, E5M2, E8M0)}


def float_type(spec: object) -> DType:
    """Resolves a name such as "bf16" or "bfloat16", or a NumPy or PyTorch dtype."""
    name = spec.__name__ if isinstance(spec, type) else str(spec).removeprefix("torch.")
    for dtype in FLOATS:
        if name in (dtype.name, dtype.library_name):
            return dtype
    raise InvalidArgumentError(f"unsupported output type {name}; use fp32, bf16 or fp16")


def fold(shape: Shape) -> tuple[int, int]:
    """The rows and columns of the matrix that the server sees."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


@dataclass(frozen=True, slots=True)
class Spec:
    """A tensor without its elements."""

    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype.name} {list(self.shape)}"


@dataclass(slots=True, eq=False)
class HostTensor:
    dtype: DType
    # Of `dtype.storage`, with any strides. It may be the caller's memory, so it is never written.
    array: NDArray[Any]

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    def reshape(self, shape: Shape) -> HostTensor:
        return HostTensor(self.dtype, self.array.reshape(shape))

    def as_matrix(self) -> HostTensor:
        return self.reshape(fold(self.shape))

    def row_major(self) -> HostTensor:
        if self.array.flags.c_contiguous:
            return self
        return HostTensor(self.dtype, np.ascontiguousarray(self.array))

    def widen(self) -> NDArray[np.float32]:
        """The values of an FP32, BF16 or FP16 tensor."""
        if self.dtype is BF16:
            return np.asarray(self.array.astype(np.int32) << np.int32(16)).view(np.float32)
        return self.array.astype(np.float32, copy=False)
