"""The few calls of the CUDA driver that map a server's buffer. Signatures follow cuda.h."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from fp8d._errors import TransportError

_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1
_LOCATION_TYPE_DEVICE = 1
_ACCESS_READ_WRITE = 3


class _AccessDesc(ctypes.Structure):
    _fields_ = (("location_type", c_int), ("location_id", c_int), ("flags", c_int))


_SIGNATURES: dict[str, list[Any]] = {
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuInit": [c_uint],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetUuid_v2": [c_void_p, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuCtxSynchronize": [],
    "cuMemImportFromShareableHandle": [POINTER(c_uint64), c_void_p, c_int],
    "cuMemRelease": [c_uint64],
    "cuMemAddressReserve": [POINTER(c_uint64), c_size_t, c_size_t, c_uint64, c_uint64],
    "cuMemAddressFree": [c_uint64, c_size_t],
    "cuMemMap": [c_uint64, c_size_t, c_size_t, c_uint64, c_uint64],
    "cuMemUnmap": [c_uint64, c_size_t],
    "cuMemSetAccess": [c_uint64, c_size_t, POINTER(_AccessDesc), c_size_t],
}


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        for name, arguments in _SIGNATURES.items():
            getattr(driver, name).argtypes = arguments
    except (OSError, AttributeError) as error:
        raise TransportError(f"this process has no usable CUDA driver: {error}") from None
    return driver


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = c_char_p()
        _driver().cuGetErrorName(status, byref(name))
        raise TransportError(f"{function} failed: {name.value.decode() if name.value else status}")


def _device(gpu: int) -> int:
    device = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), gpu)
    return device.value


def device_uuid(gpu: int) -> bytes:
    """`gpu` is the index that PyTorch uses."""
    uuid = ctypes.create_string_buffer(16)
    _call("cuDeviceGetUuid_v2", uuid, _device(gpu))
    return uuid.raw


@functools.cache
def _primary_context(gpu: int) -> c_void_p:
    """The context that PyTorch uses. It is kept for the life of the process, as PyTorch's is."""
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _device(gpu))
    return context


@contextlib.contextmanager
def _current(gpu: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(gpu))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


class ImportedMemory:
    """GPU memory of another process, mapped for as long as this object lives."""

    def __init__(self, descriptor: int, size: int, gpu: int) -> None:
        handle, address = c_uint64(), c_uint64()
        access = _AccessDesc(_LOCATION_TYPE_DEVICE, _device(gpu), _ACCESS_READ_WRITE)
        with _current(gpu), contextlib.ExitStack() as stack:
            kind = _HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
            _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), kind)
            # The mapping holds the memory from then on.
            stack.callback(_call, "cuMemRelease", handle)
            undo = stack.enter_context(contextlib.ExitStack())
            _call("cuMemAddressReserve", byref(address), size, 0, 0, 0)
            undo.callback(_call, "cuMemAddressFree", address, size)
            _call("cuMemMap", address, size, 0, handle, 0)
            undo.callback(_call, "cuMemUnmap", address, size)
            _call("cuMemSetAccess", address, size, byref(access), 1)
            # At exit the driver may be gone, and takes the mapping with it.
            weakref.finalize(self, _unmap, gpu, undo.pop_all()).atexit = False
        self.address = address.value
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
        }


def _unmap(gpu: int, undo: contextlib.ExitStack) -> None:
    # It fails in a forked child, and after a fault of the GPU that PyTorch reports itself.
    with contextlib.suppress(TransportError), _current(gpu), undo:
        # Kernels that use the memory may still be queued, on any stream.
        _call("cuCtxSynchronize")
