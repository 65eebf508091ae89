from fp8d.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Recipe(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RECIPE_UNSPECIFIED: _ClassVar[Recipe]
    RECIPE_DELAYED: _ClassVar[Recipe]
    RECIPE_TENSORWISE: _ClassVar[Recipe]
RECIPE_UNSPECIFIED: Recipe
RECIPE_DELAYED: Recipe
RECIPE_TENSORWISE: Recipe

class Layer(_message.Message):
    __slots__ = ("name", "recipe", "in_features", "out_features", "has_bias", "weight_version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    IN_FEATURES_FIELD_NUMBER: _ClassVar[int]
    OUT_FEATURES_FIELD_NUMBER: _ClassVar[int]
    HAS_BIAS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    recipe: Recipe
    in_features: int
    out_features: int
    has_bias: bool
    weight_version: int
    def __init__(self, name: _Optional[str] = ..., recipe: _Optional[_Union[Recipe, str]] = ..., in_features: _Optional[int] = ..., out_features: _Optional[int] = ..., has_bias: bool = ..., weight_version: _Optional[int] = ...) -> None: ...

class CreateLayerRequest(_message.Message):
    __slots__ = ("session_id", "name", "recipe", "weight", "bias")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    name: str
    recipe: Recipe
    weight: _tensor_pb2.Tensor
    bias: _tensor_pb2.Tensor
    def __init__(self, session_id: _Optional[str] = ..., name: _Optional[str] = ..., recipe: _Optional[_Union[Recipe, str]] = ..., weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class CreateLayerResponse(_message.Message):
    __slots__ = ("layer",)
    LAYER_FIELD_NUMBER: _ClassVar[int]
    layer: Layer
    def __init__(self, layer: _Optional[_Union[Layer, _Mapping]] = ...) -> None: ...

class SetWeightsRequest(_message.Message):
    __slots__ = ("session_id", "layer", "weight", "bias")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    layer: str
    weight: _tensor_pb2.Tensor
    bias: _tensor_pb2.Tensor
    def __init__(self, session_id: _Optional[str] = ..., layer: _Optional[str] = ..., weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class SetWeightsResponse(_message.Message):
    __slots__ = ("layer",)
    LAYER_FIELD_NUMBER: _ClassVar[int]
    layer: Layer
    def __init__(self, layer: _Optional[_Union[Layer, _Mapping]] = ...) -> None: ...

class DeleteLayerRequest(_message.Message):
    __slots__ = ("session_id", "layer")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    layer: str
    def __init__(self, session_id: _Optional[str] = ..., layer: _Optional[str] = ...) -> None: ...

class DeleteLayerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ForwardRequest(_message.Message):
    __slots__ = ("session_id", "step", "layer", "input", "output_dtype", "read_only", "output_to")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    READ_ONLY_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TO_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    step: int
    layer: str
    input: _tensor_pb2.Tensor
    output_dtype: _tensor_pb2.DataType
    read_only: bool
    output_to: _tensor_pb2.BufferRange
    def __init__(self, session_id: _Optional[str] = ..., step: _Optional[int] = ..., layer: _Optional[str] = ..., input: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., output_dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., read_only: bool = ..., output_to: _Optional[_Union[_tensor_pb2.BufferRange, _Mapping]] = ...) -> None: ...

class ForwardResponse(_message.Message):
    __slots__ = ("output", "nonfinite", "clipped")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    NONFINITE_FIELD_NUMBER: _ClassVar[int]
    CLIPPED_FIELD_NUMBER: _ClassVar[int]
    output: _tensor_pb2.Tensor
    nonfinite: int
    clipped: int
    def __init__(self, output: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., nonfinite: _Optional[int] = ..., clipped: _Optional[int] = ...) -> None: ...
