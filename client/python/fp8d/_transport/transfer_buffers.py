"""Chooses the transport for a tensor from where it lies, and remembers why."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import deque

from fp8d._errors import ResourceExhaustedError, TransportError, TransportWarning
from fp8d._routes import TransportChoice
from fp8d._transport import lease
from fp8d._transport.arena import Arena, Extent
from fp8d._transport.mapping import Mapper, handover_path
from fp8d._transport.retrying_channel import RetryingChannel
from fp8d._transport.scope import Cancellation
from fp8d._transport.settings import AUTO, CUDA_IPC, NETWORK, SHARED_MEMORY
from fp8d._transport.tensor_codec import aligned
from fp8d.v1 import session_pb2

# A GPU's index in this process, or None for host memory.
Place = int | None


class UnsharedError(Exception):
    """No shared memory is to be had, and the caller allows the network."""


class TransferBuffers:
    """One session's arenas. Without a session, it opens a hidden one when needed. Thread-safe.

    Attributes:
        path: Of the server's handover socket; None if no memory is shared.
    """

    def __init__(
        self, channel: RetryingChannel, wanted: str, session: session_pb2.Session | None
    ) -> None:
        """`wanted` is the transport that `connect` was asked for."""
        self._channel, self._wanted, server = channel, wanted, channel.server
        self.path = None if wanted == NETWORK else handover_path(server.address)
        self._reason = "it was asked for"
        if wanted == AUTO:
            self._reason = "the client is on the server's machine"
        if wanted != NETWORK and self.path is None:
            self._reason = f"{server.address} is not a unix: address, so no memory is shared"
            if wanted != AUTO:
                raise _refusal(wanted, self._reason)
        if wanted == CUDA_IPC and not any(device.uuid for device in server.info.devices):
            raise _refusal(wanted, "the server runs on the cpu, not on a GPU")
        self._session = session
        self._lock = threading.Lock()
        self._closed = Cancellation()
        # Why the last allocation of each kind failed; None if it did not.
        self._faults: dict[Place, str | None] = {}
        self._warned: set[Place] = set()
        self.hidden = session is None
        self.arenas: dict[Place, Arena] = {}

    @property
    def session_id(self) -> str:
        """Empty until a hidden session is open."""
        return self._session.id if self._session else ""

    def allocate(self, sizes: deque[int], place: Place, in_place: bool = False) -> list[Extent]:
        """As `Arena.allocate`, in the best shared memory for tensors at `place`.

        With `in_place`, only memory that lies there will do. Raises UnsharedError if there is none.
        """
        for kind in self._candidates(place):
            if in_place and kind != place:
                continue
            if extents := self._try(sizes, kind):
                return extents
            if kind not in self._warned:
                self._warned.add(kind)
                message = f"fp8d falls back to a slower transport: {self._cause(kind)}"
                warnings.warn(message, TransportWarning, stacklevel=2)
        raise UnsharedError

    def choice(self, place: Place) -> TransportChoice:
        """Sets up and tests a transport that has not been used yet."""
        causes: list[str] = []
        for kind in self._candidates(place):
            if kind not in self._faults:
                self._try(deque([aligned(1)]), kind)
            if self._faults[kind] is None:
                reason = self._reason
                if kind is not None and self._wanted == AUTO:
                    reason = f"the session is on the same GPU as cuda:{kind}"
                return TransportChoice(_name(kind), "; ".join(causes) or reason)
            if self._wanted != AUTO:
                raise TransportError(self._cause(kind))
            causes.append(self._cause(kind))
        return TransportChoice(NETWORK, "; ".join(causes) or self._reason)

    def trim(self) -> bool:
        """Gives back the buffers that hold nothing; returns whether there were any."""
        trimmed = [arena.trim() for arena in list(self.arenas.values())]
        return any(trimmed)

    def close(self, *, session_ends: bool) -> None:
        """Frees the server's side of the shared memory. Tensors that lie in it stay valid."""
        for arena in list(self.arenas.values()):
            arena.clear(delete=not (session_ends or self.hidden))
        if self.hidden:
            lease.delete_transfer_session(self.session_id)
        self._closed.request()

    def _candidates(self, place: Place) -> tuple[Place, ...]:
        """The kinds of shared memory to try for a tensor, best first."""
        if self.path is None:
            return ()
        if self._wanted == CUDA_IPC:
            if place is None:
                raise _refusal(CUDA_IPC, "the tensor lies in host memory; move it to the GPU")
            return (place,)
        return (None,) if place is None or self._wanted == SHARED_MEMORY else (place, None)

    def _try(self, sizes: deque[int], kind: Place) -> list[Extent]:
        try:
            extents = (self.arenas.get(kind) or self._add_arena(kind)).allocate(sizes)
        except (TransportError, ResourceExhaustedError) as error:
            self._faults[kind] = str(error)
            if self._wanted != AUTO:
                raise TransportError(self._cause(kind)) from None
            return []
        self._faults[kind] = None
        return extents

    def _add_arena(self, kind: Place) -> Arena:
        assert self.path is not None
        with self._lock:
            if self._session is None:
                self._session = lease.open_transfer_session(self._channel, self._closed)
                # At exit, `lease` deletes the session itself, since no thread may then be at work.
                weakref.finalize(self, self._closed.request).atexit = False
            mapper = Mapper(self._channel, self.path, self._session, kind)
            return self.arenas.setdefault(kind, Arena(mapper))

    def _cause(self, kind: Place) -> str:
        return str(_refusal(_name(kind), self._faults[kind]))


def _name(kind: Place) -> str:
    return SHARED_MEMORY if kind is None else CUDA_IPC


def _refusal(name: str, cause: str | None) -> TransportError:
    return TransportError(f"{name} cannot be used: {cause}")
