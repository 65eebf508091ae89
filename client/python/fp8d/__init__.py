"""Client for fp8d, an FP8 quantization service.

with fp8d.connect("127.0.0.1:50051") as client, client.session() as session:
    q = session.quantize(x, delayed="fc1.x")
    session.step()
"""

# The code is in _calls, _recovery, _transport and _tensors, each using only those after it. The
# modules beside them hold the public values and errors. Users' pickles name those modules, so their
# classes must not move.

from fp8d._calls.block import Block, BlockGradients
from fp8d._calls.client import Client, connect
from fp8d._calls.experts import Experts, ExpertsGradients
from fp8d._calls.linear import Linear
from fp8d._calls.session import Session
from fp8d._credentials import Tls
from fp8d._errors import (
    AlreadyExistsError,
    BusyError,
    ClosedError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    LostError,
    NotFoundError,
    ResourceExhaustedError,
    SessionExpiredError,
    SessionWarning,
    StaleHandleError,
    StaleStepError,
    StepLostError,
    TransportError,
    TransportWarning,
    UnauthenticatedError,
    UnavailableError,
)
from fp8d._info import Device, LayerInfo, Limits, OperandHealth, ServerInfo, SessionInfo, Slot
from fp8d._producers import BLOCK_INPUT, LayerNorm, RMSNorm, SwiGLU
from fp8d._results import Gradients, Parameters, Quantized, Statistics, TensorScale
from fp8d._routes import TransportChoice
from fp8d._transport.scope import deadline

__all__ = [
    "BLOCK_INPUT",
    "AlreadyExistsError",
    "Block",
    "BlockGradients",
    "BusyError",
    "Client",
    "ClosedError",
    "DeadlineExceededError",
    "Device",
    "Error",
    "Experts",
    "ExpertsGradients",
    "FailedPreconditionError",
    "Gradients",
    "InvalidArgumentError",
    "LayerInfo",
    "LayerNorm",
    "Limits",
    "Linear",
    "LostError",
    "NotFoundError",
    "OperandHealth",
    "Parameters",
    "Quantized",
    "RMSNorm",
    "ResourceExhaustedError",
    "ServerInfo",
    "Session",
    "SessionExpiredError",
    "SessionInfo",
    "SessionWarning",
    "Slot",
    "StaleHandleError",
    "StaleStepError",
    "Statistics",
    "StepLostError",
    "SwiGLU",
    "TensorScale",
    "Tls",
    "TransportChoice",
    "TransportError",
    "TransportWarning",
    "UnauthenticatedError",
    "UnavailableError",
    "connect",
    "deadline",
]
