"""Snapshots of a server and its sessions."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypeVar

from google.protobuf.message import Message

from fp8d._tensors.enums import ALGORITHMS, DATA_TYPES, FORMATS, RECIPES, SCALINGS
from fp8d.v1 import layer_pb2, service_pb2, session_pb2

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Record = TypeVar("_Record", bound="DataclassInstance")


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    memory_limit_bytes: int
    memory_used_bytes: int
    uuid: bytes
    """A GPU's 16 bytes; empty for the CPU."""


@dataclass(frozen=True)
class Limits:
    """Each is set by the server's flag of the same name."""

    max_message_bytes: int
    max_call_tensors: int
    max_call_operations: int
    max_rank: int
    max_name_bytes: int
    max_history_len: int
    max_slots: int
    max_sessions: int
    max_session_bytes: int
    max_session_objects: int
    max_queued_bytes: int
    max_unread_bytes: int
    max_shared_buffers: int
    max_lease_seconds: float


@dataclass(frozen=True)
class ServerInfo:
    version: str
    devices: list[Device]
    limits: Limits
    session_count: int
    instance_id: str
    """New at each start of the server."""
    draining: bool
    stores_sessions: bool


@dataclass(frozen=True)
class SessionInfo:
    id: str
    label: str
    device: str
    step: int
    history_len: int
    margin: int
    algorithm: str
    initial_scale: float | None
    lease_seconds: float
    expires_in_seconds: float
    slot_count: int
    layer_count: int
    handle_count: int
    memory_bytes: int
    paused: bool
    """Its server runs no more of its calls, since it is draining or `moving` is set."""
    moving: bool
    """It was exported for a move, so another server may have a newer copy."""
    expired: bool
    """Its lease has run out, and only its scaling state is kept, for `expires_in_seconds`."""


@dataclass(frozen=True)
class Slot:
    """One tensor's delayed-scaling state."""

    name: str
    format: str
    history: list[float]
    """The committed amaxes, oldest first."""
    open_amax: float
    """The largest amax recorded in the open step; 0 if there is none."""
    scale: float | None
    """What casts use in the open step; None while they are dynamic."""


@dataclass(frozen=True)
class OperandHealth:
    """How well FP8 holds a layer's input, its weight or its output's gradient."""

    slot: str
    recasts: int
    nonfinite: int
    sqnr_db: float | None = None
    """This and the next two are from its latest sample, and None before the first."""
    flushed_share: float | None = None
    amax: float | None = None


@dataclass(frozen=True)
class LayerInfo:
    name: str
    recipe: str
    in_features: int
    out_features: int
    has_bias: bool
    weight_version: int
    weight_dtype: str
    input_scaling: str
    weight_scaling: str
    grad_output_scaling: str
    fast_output: bool
    fast_grad_input: bool
    fast_grad_weight: bool
    guard: bool
    experts: int = 0
    """Above 0 for a stack."""

    @property
    def weight_shape(self) -> tuple[int, ...]:
        matrix = self.out_features, self.in_features
        return (self.experts, *matrix) if self.experts else matrix


def optional(message: Message, field: str) -> Any:
    return getattr(message, field) if message.HasField(field) else None


def _copy(record: type[_Record], message: Message, **converted: object) -> _Record:
    """Fills the fields that are not `converted` from the message's fields of the same names."""
    names = (field.name for field in fields(record) if field.name not in converted)
    return record(**{name: getattr(message, name) for name in names}, **converted)


def server_info(message: service_pb2.GetServerInfoResponse) -> ServerInfo:
    devices = [_copy(Device, device) for device in message.devices]
    return _copy(ServerInfo, message, devices=devices, limits=_copy(Limits, message.limits))


def scaling_options(message: session_pb2.ScalingOptions) -> dict[str, Any]:
    """The options under the names of `Client.session`'s arguments."""
    return {
        "history_len": message.history_len,
        "margin": message.margin,
        "algorithm": ALGORITHMS.name(message.algorithm),
        "initial_scale": optional(message, "initial_scale"),
    }


def session_info(message: session_pb2.Session) -> SessionInfo:
    return _copy(SessionInfo, message, **scaling_options(message.options))


def operand_health(message: session_pb2.OperandHealth) -> OperandHealth:
    quality = optional(message, "quality")
    sample = () if quality is None else (quality.sqnr_db, quality.flushed_share, quality.amax)
    return OperandHealth(message.slot, message.recasts, message.nonfinite, *sample)


def slot_info(message: session_pb2.Slot) -> Slot:
    return _copy(
        Slot,
        message,
        format=FORMATS.name(message.format),
        history=list(message.history),
        scale=optional(message, "scale"),
    )


def layer_info(message: layer_pb2.Layer) -> LayerInfo:
    options = message.options
    return _copy(
        LayerInfo,
        message,
        recipe=RECIPES.name(message.recipe),
        weight_dtype=DATA_TYPES.name(message.weight_dtype),
        input_scaling=SCALINGS.name(options.input_scaling),
        weight_scaling=SCALINGS.name(options.weight_scaling),
        grad_output_scaling=SCALINGS.name(options.grad_output_scaling),
        fast_output=options.fast_output,
        fast_grad_input=options.fast_grad_input,
        fast_grad_weight=options.fast_grad_weight,
        guard=options.guard,
    )
