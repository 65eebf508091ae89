"""The client's exceptions, and the gRPC statuses that they stand for."""

from collections.abc import Sequence
from typing import Any

import grpc


class Error(Exception):
    """The base of every exception that the client raises, and the type of a server's own fault."""


class InvalidArgumentError(Error, ValueError):
    """The request is malformed, or asks for an unsupported combination."""


class NotFoundError(Error):
    """There is no such session, slot, layer or handle."""


class SessionExpiredError(NotFoundError):
    """The session's lease ran out, and after the server's --keep_expired it was erased."""


class NoLayerError(NotFoundError):
    """The session is there, but not the layer that was to be deleted or emptied."""


class AlreadyExistsError(Error):
    """The layer's name is taken."""


class StaleStepError(Error):
    """The call's step is not the session's open step; `Session.refresh` catches up."""


class FailedPreconditionError(Error):
    """The session is not in the state that the call needs."""


class StaleHandleError(FailedPreconditionError):
    """The layer's weight was replaced, or the layer freed, since the forward pass."""


class StaleWeightsError(FailedPreconditionError):
    """A layer's weights have been set since this holder set or copied them."""


class InputLateError(FailedPreconditionError):
    """A streamed input was written too slowly. No caller sees this, since it is sent again."""


class ResourceExhaustedError(Error):
    """One of the server's limits was reached; the message names its flag."""


class BusyError(ResourceExhaustedError):
    """The server stayed overloaded for as long as the client retried."""


class TransportError(Error):
    """The transport that `connect` insisted on cannot be used; the message has the cause."""


class TransportWarning(RuntimeWarning):
    """Tensors take a slower transport than the best, for the cause in the message."""


class SessionWarning(RuntimeWarning):
    """The server lacks steps of a trainer that runs its own kernels. Training goes on."""


class UnauthenticatedError(Error):
    """The bearer token is missing, or the server does not know it."""


class UnavailableError(Error):
    """The server cannot be reached, is stopping, or has lost its device."""


class DisplacedError(UnavailableError):
    """The server will not run the call. No caller sees this, since `Failover` finds another.

    Attributes:
        retried: An earlier try got no answer, and so may have run.
    """

    retried = False


class DrainingError(DisplacedError):
    """The same, from a server that is stopping."""


class LostError(Error):
    """The call needs something that was lost with a server; the message says what to do."""


class StepLostError(LostError):
    """It is a forward pass, a gradient sum or a response, which `Session.restart_step` mends."""


class SumsLostError(StepLostError):
    """The server's word for it, which every holder gets until one discards the layer's sums."""


class DeadlineExceededError(Error):
    """The call took longer than its timeout or deadline."""


class ClosedError(Error):
    """The client was used after `close`, or in a process forked from the one that connected."""


# The server's own answers, after which it does nothing more for the call.
REFUSALS = (
    InvalidArgumentError,
    NotFoundError,
    AlreadyExistsError,
    StaleStepError,
    FailedPreconditionError,
    ResourceExhaustedError,
    UnauthenticatedError,
)

_BY_CODE: dict[grpc.StatusCode, type[Error]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgumentError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.ALREADY_EXISTS: AlreadyExistsError,
    grpc.StatusCode.ABORTED: StaleStepError,
    grpc.StatusCode.FAILED_PRECONDITION: FailedPreconditionError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhaustedError,
    grpc.StatusCode.UNAUTHENTICATED: UnauthenticatedError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    # How a call ends when its server stops, or its connection breaks, at certain moments.
    grpc.StatusCode.CANCELLED: UnavailableError,
    grpc.StatusCode.UNKNOWN: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
}
_BY_REASON: dict[str, type[Error]] = {
    "SESSION_EXPIRED": SessionExpiredError,
    "BUSY": BusyError,
    "STALE_HANDLE": StaleHandleError,
    "ALREADY_APPLIED": StepLostError,
    "STEP_LOST": SumsLostError,
    "NO_LAYER": NoLayerError,
    "LAYER_LOST": LostError,
    "STALE_WEIGHTS": StaleWeightsError,
    "INPUT_LATE": InputLateError,
    "OTHER_EPOCH": DisplacedError,
    "OTHER_INSTANCE": DisplacedError,
    "DRAINING": DrainingError,
}


def from_rpc_error(error: grpc.RpcError, address: str) -> Error:
    code, message = error.code(), error.details()
    trailers: Sequence[Any] = error.trailing_metadata() or ()
    kind = _BY_REASON.get(dict(trailers).get("fp8d-reason", "")) or _BY_CODE.get(code)
    if kind is None:
        return Error(f"{code.name}: {message}")
    if issubclass(kind, UnavailableError):
        message = f"the server at {address} is unavailable: {message}"
    return kind(message)


def over_limit(what: str, value: int, limit: int, flag: str) -> Error:
    return ResourceExhaustedError(f"{what}: {value} is over the limit of {limit} (--{flag})")
