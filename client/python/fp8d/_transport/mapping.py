"""Shared buffers: made by the server, handed over its socket, and mapped into this process."""

from __future__ import annotations

import functools
import mmap
import os
import socket
import uuid
from typing import Any

import numpy as np

from fp8d._errors import FailedPreconditionError, TransportError
from fp8d._transport import cuda_driver
from fp8d._transport.retrying_channel import RetryingChannel
from fp8d._transport.scope import current_scope
from fp8d.v1 import buffer_pb2, session_pb2

_HANDOVER_SECONDS = 10.0
_PACKET_BYTES = 4096
_PATTERN_BYTES = 256


def handover_path(address: str) -> str | None:
    """Of the socket that passes descriptors; None unless `address` is a Unix socket's."""
    if not address.startswith("unix:"):
        return None
    return os.path.abspath(address.removeprefix("unix:").removeprefix("//")) + ".fd"


class HostMapping:
    def __init__(self, descriptor: int, size: int) -> None:
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        self._bytes = np.frombuffer(mmap.mmap(descriptor, size, flags), np.uint8)
        self.address, self.size = self._bytes.ctypes.data, size

    @functools.cached_property
    def tensor(self) -> Any:
        """All of it, as PyTorch's bytes."""
        import torch

        return torch.from_numpy(self._bytes)

    def read(self, size: int) -> bytes:
        return self._bytes[:size].tobytes()

    def write(self, data: bytes) -> None:
        self._bytes.data[: len(data)] = data


class CudaMapping:
    def __init__(self, descriptor: int, size: int, gpu: int) -> None:
        try:
            import torch
        except ImportError:
            raise TransportError("PyTorch is not installed") from None

        memory = cuda_driver.ImportedMemory(descriptor, size, gpu)
        self.address, self.size = memory.address, size
        try:
            torch.cuda.init()  # type: ignore[no-untyped-call]
            # The tensor's storage keeps `memory` alive.
            self.tensor: Any = torch.as_tensor(memory, device=torch.device("cuda", gpu))
        except (AssertionError, RuntimeError) as error:
            raise TransportError(f"PyTorch cannot use the mapped memory: {error}") from None
        if self.tensor.data_ptr() != self.address:
            raise TransportError("PyTorch made a copy of the mapped memory")

    def read(self, size: int) -> bytes:
        return bytes(self.tensor[:size].tolist())

    def write(self, data: bytes) -> None:
        self.tensor[: len(data)] = self.tensor.new_tensor(list(data))
        synchronize(self.tensor.device.index)


Mapping = HostMapping | CudaMapping


def synchronize(gpu: int) -> None:
    """Waits for this thread's stream, which the server's work cannot be queued behind."""
    import torch

    torch.cuda.current_stream(gpu).synchronize()


class Mapper:
    """Makes one session's shared buffers, in host memory or on the client's GPU `gpu`."""

    def __init__(
        self, channel: RetryingChannel, path: str, session: session_pb2.Session, gpu: int | None
    ) -> None:
        self._channel = channel
        self._path = path
        self._device = session.device
        self._tested = False
        self.session_id = session.id
        self.gpu = gpu

    def create(self, size: int) -> tuple[buffer_pb2.CreateBufferResponse, Mapping]:
        """Returns the server's description of the buffer, and its mapping.

        Raises ResourceExhaustedError at a limit, and TransportError if memory cannot be shared.
        """
        kind = buffer_pb2.BUFFER_KIND_SHARED_HOST
        if self.gpu is not None:
            kind = buffer_pb2.BUFFER_KIND_SHARED_CUDA
            self._check_gpu(self.gpu)
        request = buffer_pb2.CreateBufferRequest(session_id=self.session_id, size=size, kind=kind)
        try:
            created = self._channel.call(request)
        except FailedPreconditionError as error:  # The kind is not on offer.
            raise TransportError(str(error)) from None
        try:
            mapping = self._map(created.buffer_id, created.size)
            if not self._tested:
                self._self_test(created.buffer_id, mapping)
        except BaseException as error:
            self.delete([created.buffer_id])
            if isinstance(error, TransportError):
                # If the server or the session has just gone, that is the fault to report.
                self._channel.call(session_pb2.RenewSessionRequest(session_id=self.session_id))
            raise
        return created, mapping

    def delete(self, buffer_ids: list[str]) -> None:
        """Their mappings stay valid."""
        new_request = functools.partial(buffer_pb2.DeleteBufferRequest, session_id=self.session_id)
        requests = [new_request(buffer_id=buffer_id) for buffer_id in buffer_ids]
        self._channel.release(*requests)

    def _check_gpu(self, gpu: int) -> None:
        theirs = {device.name: device.uuid for device in self._channel.server.info.devices}.get(
            self._device
        )
        if not theirs:
            raise TransportError(f"the session runs on the server's {self._device}, not on a GPU")
        ours = cuda_driver.device_uuid(gpu)
        if ours != theirs:
            raise TransportError(
                f"the session is on another GPU: the server's {self._device} is "
                f"GPU-{uuid.UUID(bytes=theirs)}, and cuda:{gpu} here is GPU-{uuid.UUID(bytes=ours)}"
            )

    def _map(self, buffer_id: str, size: int) -> Mapping:
        descriptor = self._descriptor(buffer_id)
        try:
            if self.gpu is not None:
                return CudaMapping(descriptor, size, self.gpu)
            return HostMapping(descriptor, size)
        except OSError as error:
            raise TransportError(f"{size} bytes cannot be mapped: {error}") from None
        finally:
            os.close(descriptor)

    def _descriptor(self, buffer_id: str) -> int:
        request = buffer_pb2.HandoverRequest(
            session_id=self.session_id,
            buffer_id=buffer_id,
            authorization=self._channel.connection.authorization,
        )
        scope = current_scope()
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as handover:
                handover.settimeout(min(scope.remaining() or _HANDOVER_SECONDS, _HANDOVER_SECONDS))
                handover.connect(self._path)
                handover.send(request.SerializeToString())
                packet, descriptors, _, _ = socket.recv_fds(handover, _PACKET_BYTES, 1)
        except OSError as error:
            # The call's own deadline says nothing against the socket.
            scope.remaining()
            raise TransportError(
                f"the server's socket {self._path} is out of reach ({error}); "
                "a container needs the whole directory mounted"
            ) from None
        if not descriptors:
            cause = buffer_pb2.HandoverResponse.FromString(packet).message or "no cause was given"
            raise TransportError(f"{self._path} handed over no descriptor: {cause}")
        return descriptors[0]

    def _self_test(self, buffer_id: str, mapping: Mapping) -> None:
        """Sends a pattern each way, so that a mapping of the wrong memory gives no results."""
        outward, inward = os.urandom(_PATTERN_BYTES), os.urandom(_PATTERN_BYTES)
        read = buffer_pb2.ReadBufferRequest(session_id=self.session_id, size=len(outward))
        write = buffer_pb2.WriteBufferRequest(session_id=self.session_id, data=inward)
        read.source.buffer_id = write.to.buffer_id = buffer_id
        mapping.write(outward)
        seen = self._channel.call(read).data
        self._channel.call(write)
        if seen != outward or mapping.read(len(inward)) != inward:
            raise TransportError("the self-test failed: the two sides see different memory")
        self._tested = True
