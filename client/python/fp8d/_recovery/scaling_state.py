"""A session's scaling state as plain values.

A Python float holds an FP32 value exactly, so JSON and pickle both keep every bit.
"""

import functools
import struct
from collections.abc import Mapping
from typing import Any

from fp8d._errors import InvalidArgumentError
from fp8d._info import optional, scaling_options
from fp8d._tensors.enums import ALGORITHMS, FORMATS
from fp8d.v1 import session_pb2, tensor_pb2

FORMAT_VERSION = 1
_CRC32C_POLYNOMIAL = 0x82F63B78


def options_message(options: Mapping[str, Any]) -> session_pb2.ScalingOptions:
    """An option that is None takes the server's default."""
    given = {name: value for name, value in options.items() if value is not None}
    if "algorithm" in given:
        given["algorithm"] = ALGORITHMS.number(given["algorithm"])
    try:
        return session_pb2.ScalingOptions(**given)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"scaling options {given}: {error}") from None


def to_dict(state: session_pb2.SessionState) -> dict[str, Any]:
    return {
        "format_version": state.format_version,
        "checksum": optional(state, "checksum"),
        "options": scaling_options(state.options),
        "step": state.step,
        "last_commit_digest": state.last_commit_digest,
        "slots": {
            slot.name: {
                "format": FORMATS.name(slot.format),
                "history": list(slot.history),
                "open_amax": slot.open_amax,
                "previous_amax": slot.previous_amax,
            }
            for slot in state.slots
        },
    }


def from_dict(state: Mapping[str, Any]) -> session_pb2.SessionState:
    try:
        slots = [
            session_pb2.Slot(**{**slot, "name": name, "format": FORMATS.number(slot["format"])})
            for name, slot in sorted(state["slots"].items())
        ]
        options = options_message(state["options"])
        return session_pb2.SessionState(**{**state, "options": options, "slots": slots})
    except KeyError as error:
        raise InvalidArgumentError(f"the state has no {error}; use state_dict()'s") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"the state is malformed: {error}") from None


def initial(session: session_pb2.Session) -> dict[str, Any]:
    """The state of a session that is at step 0 and has no slots."""
    return to_dict(session_pb2.SessionState(format_version=FORMAT_VERSION, options=session.options))


def checksum(state: session_pb2.SessionState) -> int:
    """As the server computes it (docs/sessions.md), for a state that no server has seen."""
    options = state.options
    newest = options.algorithm == session_pb2.AMAX_ALGORITHM_MOST_RECENT
    head = (options.history_len, options.margin, newest, options.initial_scale, state.step)
    data = bytearray(
        struct.pack(
            "<IiiBfQQI", state.format_version, *head, state.last_commit_digest, len(state.slots)
        )
    )
    for slot in state.slots:
        name, count = slot.name.encode(), len(slot.history)
        amaxes = (*slot.history, slot.open_amax, slot.previous_amax)
        wide = slot.format == tensor_pb2.FORMAT_E5M2
        data += struct.pack(f"<I{len(name)}sBI{count + 2}f", len(name), name, wide, count, *amaxes)
    crc, table = 0xFFFFFFFF, _crc32c_table()
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


def check(state: session_pb2.SessionState) -> None:
    """Refuses a state of another version or a damaged one, when no server can be asked."""
    if state.format_version != FORMAT_VERSION:
        raise InvalidArgumentError(
            f"the state has format version {state.format_version}, but this client reads version "
            f"{FORMAT_VERSION}"
        )
    if state.HasField("checksum") and state.checksum != checksum(state):
        raise InvalidArgumentError(
            "the state's checksum does not match, so it is damaged; if you edited it on purpose, "
            "leave the checksum out"
        )


@functools.cache
def _crc32c_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(crc >> 1) ^ (_CRC32C_POLYNOMIAL if crc & 1 else 0) for crc in table]
    return table
