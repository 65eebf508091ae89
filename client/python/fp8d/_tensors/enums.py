"""The proto's enums, under the lower-case names that the client's arguments use."""

from typing import Any

from google.protobuf.descriptor import EnumDescriptor

from fp8d._errors import InvalidArgumentError
from fp8d.v1 import layer_pb2, quantize_pb2, run_pb2, session_pb2, tensor_pb2


class Choices:
    def __init__(self, what: str, enum: EnumDescriptor) -> None:
        prefix = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
        self._what = what
        self._names = {
            value.number: value.name.removeprefix(prefix).removeprefix("BLOCK_").lower()
            for value in enum.values
            if value.number != 0
        }
        self._numbers = {name: number for number, name in self._names.items()}

    def number(self, name: str) -> Any:
        """The enum's value; typed Any because the generated setters take no plain int."""
        if not isinstance(name, str) or name not in self._numbers:
            known = ", ".join(map(repr, self._numbers))
            raise InvalidArgumentError(f"unknown {self._what} {name!r}; use one of {known}")
        return self._numbers[name]

    def name(self, number: int) -> str:
        """A value that only a newer server knows is shown as its number."""
        return self._names.get(number, str(number))


ACTIVATIONS = Choices("activation", layer_pb2.Activation.DESCRIPTOR)
ALGORITHMS = Choices("algorithm", session_pb2.AmaxAlgorithm.DESCRIPTOR)
DATA_TYPES = Choices("type", tensor_pb2.DataType.DESCRIPTOR)
DEVICE_KINDS = Choices("device", run_pb2.DeviceKind.DESCRIPTOR)
FORMATS = Choices("format", tensor_pb2.Format.DESCRIPTOR)
GRANULARITIES = Choices("granularity", quantize_pb2.Granularity.DESCRIPTOR)
LAYOUTS = Choices("layout", quantize_pb2.Layout.DESCRIPTOR)
RECIPES = Choices("recipe", layer_pb2.Recipe.DESCRIPTOR)
SCALINGS = Choices("scaling", layer_pb2.Scaling.DESCRIPTOR)
