"""A session's scaling state as plain values.

A Python float holds an FP32 value exactly, so JSON and pickle both keep every bit.
"""

from collections.abc import Mapping
from typing import Any

from fp8d._enums import ALGORITHMS, FORMATS
from fp8d._errors import InvalidArgumentError
from fp8d._info import optional, scaling_options
from fp8d.v1 import session_pb2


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
