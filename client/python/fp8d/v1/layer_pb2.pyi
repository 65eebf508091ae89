from fp8d.v1 import quantize_pb2 as _quantize_pb2
from fp8d.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Recipe(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RECIPE_UNSPECIFIED: _ClassVar[Recipe]
    RECIPE_DELAYED: _ClassVar[Recipe]
    RECIPE_TENSORWISE: _ClassVar[Recipe]
    RECIPE_ROWWISE: _ClassVar[Recipe]
    RECIPE_ROWWISE_WITH_GW_HP: _ClassVar[Recipe]
    RECIPE_BLOCKWISE: _ClassVar[Recipe]
    RECIPE_BF16: _ClassVar[Recipe]

class Scaling(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SCALING_UNSPECIFIED: _ClassVar[Scaling]
    SCALING_DELAYED: _ClassVar[Scaling]
    SCALING_DYNAMIC: _ClassVar[Scaling]

class Activation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACTIVATION_UNSPECIFIED: _ClassVar[Activation]
    ACTIVATION_SILU: _ClassVar[Activation]
    ACTIVATION_GELU: _ClassVar[Activation]
    ACTIVATION_GELU_TANH: _ClassVar[Activation]

class WeightGradient(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WEIGHT_GRADIENT_UNSPECIFIED: _ClassVar[WeightGradient]
    WEIGHT_GRADIENT_RETURN: _ClassVar[WeightGradient]
    WEIGHT_GRADIENT_ACCUMULATE: _ClassVar[WeightGradient]
    WEIGHT_GRADIENT_SKIP: _ClassVar[WeightGradient]
RECIPE_UNSPECIFIED: Recipe
RECIPE_DELAYED: Recipe
RECIPE_TENSORWISE: Recipe
RECIPE_ROWWISE: Recipe
RECIPE_ROWWISE_WITH_GW_HP: Recipe
RECIPE_BLOCKWISE: Recipe
RECIPE_BF16: Recipe
SCALING_UNSPECIFIED: Scaling
SCALING_DELAYED: Scaling
SCALING_DYNAMIC: Scaling
ACTIVATION_UNSPECIFIED: Activation
ACTIVATION_SILU: Activation
ACTIVATION_GELU: Activation
ACTIVATION_GELU_TANH: Activation
WEIGHT_GRADIENT_UNSPECIFIED: WeightGradient
WEIGHT_GRADIENT_RETURN: WeightGradient
WEIGHT_GRADIENT_ACCUMULATE: WeightGradient
WEIGHT_GRADIENT_SKIP: WeightGradient

class LayerOptions(_message.Message):
    __slots__ = ("input_scaling", "weight_scaling", "grad_output_scaling", "fast_output", "fast_grad_input", "fast_grad_weight", "guard")
    INPUT_SCALING_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_SCALING_FIELD_NUMBER: _ClassVar[int]
    GRAD_OUTPUT_SCALING_FIELD_NUMBER: _ClassVar[int]
    FAST_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    FAST_GRAD_INPUT_FIELD_NUMBER: _ClassVar[int]
    FAST_GRAD_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    GUARD_FIELD_NUMBER: _ClassVar[int]
    input_scaling: Scaling
    weight_scaling: Scaling
    grad_output_scaling: Scaling
    fast_output: bool
    fast_grad_input: bool
    fast_grad_weight: bool
    guard: bool
    def __init__(self, input_scaling: _Optional[_Union[Scaling, str]] = ..., weight_scaling: _Optional[_Union[Scaling, str]] = ..., grad_output_scaling: _Optional[_Union[Scaling, str]] = ..., fast_output: bool = ..., fast_grad_input: bool = ..., fast_grad_weight: bool = ..., guard: bool = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ("name", "recipe", "in_features", "out_features", "has_bias", "weight_version", "options", "weight_dtype", "weight_id", "experts")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    IN_FEATURES_FIELD_NUMBER: _ClassVar[int]
    OUT_FEATURES_FIELD_NUMBER: _ClassVar[int]
    HAS_BIAS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_ID_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    recipe: Recipe
    in_features: int
    out_features: int
    has_bias: bool
    weight_version: int
    options: LayerOptions
    weight_dtype: _tensor_pb2.DataType
    weight_id: int
    experts: int
    def __init__(self, name: _Optional[str] = ..., recipe: _Optional[_Union[Recipe, str]] = ..., in_features: _Optional[int] = ..., out_features: _Optional[int] = ..., has_bias: bool = ..., weight_version: _Optional[int] = ..., options: _Optional[_Union[LayerOptions, _Mapping]] = ..., weight_dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., weight_id: _Optional[int] = ..., experts: _Optional[int] = ...) -> None: ...

class LayerRecord(_message.Message):
    __slots__ = ("name", "weight_version", "weight_id", "has_sums")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_VERSION_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_ID_FIELD_NUMBER: _ClassVar[int]
    HAS_SUMS_FIELD_NUMBER: _ClassVar[int]
    name: str
    weight_version: int
    weight_id: int
    has_sums: bool
    def __init__(self, name: _Optional[str] = ..., weight_version: _Optional[int] = ..., weight_id: _Optional[int] = ..., has_sums: bool = ...) -> None: ...

class LayerRestore(_message.Message):
    __slots__ = ("weight_id", "weight_scale", "weight_dtype")
    WEIGHT_ID_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_SCALE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    weight_id: int
    weight_scale: float
    weight_dtype: _tensor_pb2.DataType
    def __init__(self, weight_id: _Optional[int] = ..., weight_scale: _Optional[float] = ..., weight_dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ...) -> None: ...

class CreateLayerRequest(_message.Message):
    __slots__ = ("session_id", "name", "recipe", "weight", "bias", "options", "restore")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    name: str
    recipe: Recipe
    weight: _tensor_pb2.Tensor
    bias: _tensor_pb2.Tensor
    options: LayerOptions
    restore: LayerRestore
    def __init__(self, session_id: _Optional[str] = ..., name: _Optional[str] = ..., recipe: _Optional[_Union[Recipe, str]] = ..., weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., options: _Optional[_Union[LayerOptions, _Mapping]] = ..., restore: _Optional[_Union[LayerRestore, _Mapping]] = ...) -> None: ...

class CreateLayerResponse(_message.Message):
    __slots__ = ("layer",)
    LAYER_FIELD_NUMBER: _ClassVar[int]
    layer: Layer
    def __init__(self, layer: _Optional[_Union[Layer, _Mapping]] = ...) -> None: ...

class SetWeightsRequest(_message.Message):
    __slots__ = ("session_id", "layer", "weight", "bias", "weight_scale")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_SCALE_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    layer: str
    weight: _tensor_pb2.Tensor
    bias: _tensor_pb2.Tensor
    weight_scale: float
    def __init__(self, session_id: _Optional[str] = ..., layer: _Optional[str] = ..., weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., weight_scale: _Optional[float] = ...) -> None: ...

class SetWeightsResponse(_message.Message):
    __slots__ = ("layer",)
    LAYER_FIELD_NUMBER: _ClassVar[int]
    layer: Layer
    def __init__(self, layer: _Optional[_Union[Layer, _Mapping]] = ...) -> None: ...

class GetWeightsRequest(_message.Message):
    __slots__ = ("session_id", "layer", "weight_to")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_TO_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    layer: str
    weight_to: _tensor_pb2.BufferRange
    def __init__(self, session_id: _Optional[str] = ..., layer: _Optional[str] = ..., weight_to: _Optional[_Union[_tensor_pb2.BufferRange, _Mapping]] = ...) -> None: ...

class GetWeightsResponse(_message.Message):
    __slots__ = ("layer", "weight", "bias")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    layer: Layer
    weight: _tensor_pb2.Tensor
    bias: _tensor_pb2.Tensor
    def __init__(self, layer: _Optional[_Union[Layer, _Mapping]] = ..., weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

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

class BlockPart(_message.Message):
    __slots__ = ("layer", "norm", "swiglu", "residual_from")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    SWIGLU_FIELD_NUMBER: _ClassVar[int]
    RESIDUAL_FROM_FIELD_NUMBER: _ClassVar[int]
    layer: str
    norm: _quantize_pb2.Norm
    swiglu: _quantize_pb2.SwiGlu
    residual_from: int
    def __init__(self, layer: _Optional[str] = ..., norm: _Optional[_Union[_quantize_pb2.Norm, _Mapping]] = ..., swiglu: _Optional[_Union[_quantize_pb2.SwiGlu, _Mapping]] = ..., residual_from: _Optional[int] = ...) -> None: ...

class RoutedExperts(_message.Message):
    __slots__ = ("gate_up", "down", "activation", "router_weights", "choices")
    GATE_UP_FIELD_NUMBER: _ClassVar[int]
    DOWN_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    ROUTER_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    gate_up: str
    down: str
    activation: Activation
    router_weights: _tensor_pb2.Tensor
    choices: bytes
    def __init__(self, gate_up: _Optional[str] = ..., down: _Optional[str] = ..., activation: _Optional[_Union[Activation, str]] = ..., router_weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., choices: _Optional[bytes] = ...) -> None: ...

class ForwardRequest(_message.Message):
    __slots__ = ("session_id", "step", "layer", "input", "output_dtype", "read_only", "output_to", "keep_as", "norm", "swiglu", "return_residual_sum", "block", "weight_ids", "sample_health", "experts")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    READ_ONLY_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TO_FIELD_NUMBER: _ClassVar[int]
    KEEP_AS_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    SWIGLU_FIELD_NUMBER: _ClassVar[int]
    RETURN_RESIDUAL_SUM_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_HEALTH_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    step: int
    layer: str
    input: _tensor_pb2.Tensor
    output_dtype: _tensor_pb2.DataType
    read_only: bool
    output_to: _tensor_pb2.BufferRange
    keep_as: str
    norm: _quantize_pb2.Norm
    swiglu: _quantize_pb2.SwiGlu
    return_residual_sum: bool
    block: _containers.RepeatedCompositeFieldContainer[BlockPart]
    weight_ids: _containers.RepeatedScalarFieldContainer[int]
    sample_health: bool
    experts: RoutedExperts
    def __init__(self, session_id: _Optional[str] = ..., step: _Optional[int] = ..., layer: _Optional[str] = ..., input: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., output_dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., read_only: bool = ..., output_to: _Optional[_Union[_tensor_pb2.BufferRange, _Mapping]] = ..., keep_as: _Optional[str] = ..., norm: _Optional[_Union[_quantize_pb2.Norm, _Mapping]] = ..., swiglu: _Optional[_Union[_quantize_pb2.SwiGlu, _Mapping]] = ..., return_residual_sum: bool = ..., block: _Optional[_Iterable[_Union[BlockPart, _Mapping]]] = ..., weight_ids: _Optional[_Iterable[int]] = ..., sample_health: bool = ..., experts: _Optional[_Union[RoutedExperts, _Mapping]] = ...) -> None: ...

class ForwardResponse(_message.Message):
    __slots__ = ("output", "nonfinite", "clipped", "residual_sum", "recorded", "recasts")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    NONFINITE_FIELD_NUMBER: _ClassVar[int]
    CLIPPED_FIELD_NUMBER: _ClassVar[int]
    RESIDUAL_SUM_FIELD_NUMBER: _ClassVar[int]
    RECORDED_FIELD_NUMBER: _ClassVar[int]
    RECASTS_FIELD_NUMBER: _ClassVar[int]
    output: _tensor_pb2.Tensor
    nonfinite: int
    clipped: int
    residual_sum: _tensor_pb2.Tensor
    recorded: _containers.RepeatedCompositeFieldContainer[_quantize_pb2.Observation]
    recasts: int
    def __init__(self, output: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., nonfinite: _Optional[int] = ..., clipped: _Optional[int] = ..., residual_sum: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., recorded: _Optional[_Iterable[_Union[_quantize_pb2.Observation, _Mapping]]] = ..., recasts: _Optional[int] = ...) -> None: ...

class FusedProducer(_message.Message):
    __slots__ = ("handle", "grad_residual", "grad_to")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    GRAD_RESIDUAL_FIELD_NUMBER: _ClassVar[int]
    GRAD_TO_FIELD_NUMBER: _ClassVar[int]
    handle: str
    grad_residual: _tensor_pb2.Tensor
    grad_to: _tensor_pb2.BufferRange
    def __init__(self, handle: _Optional[str] = ..., grad_residual: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., grad_to: _Optional[_Union[_tensor_pb2.BufferRange, _Mapping]] = ...) -> None: ...

class WeightGradientOutput(_message.Message):
    __slots__ = ("dtype", "to")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.DataType
    to: _tensor_pb2.BufferRange
    def __init__(self, dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., to: _Optional[_Union[_tensor_pb2.BufferRange, _Mapping]] = ...) -> None: ...

class BackwardRequest(_message.Message):
    __slots__ = ("session_id", "step", "handle", "grad_output", "through", "defer_producer", "grad_residual", "skip_grad_input", "grad_input_to", "weight_gradient", "grad_weight_dtype", "grad_weight_to", "grad_weights", "sample_health", "grad_router_weights_to")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    GRAD_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    THROUGH_FIELD_NUMBER: _ClassVar[int]
    DEFER_PRODUCER_FIELD_NUMBER: _ClassVar[int]
    GRAD_RESIDUAL_FIELD_NUMBER: _ClassVar[int]
    SKIP_GRAD_INPUT_FIELD_NUMBER: _ClassVar[int]
    GRAD_INPUT_TO_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    GRAD_WEIGHT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    GRAD_WEIGHT_TO_FIELD_NUMBER: _ClassVar[int]
    GRAD_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_HEALTH_FIELD_NUMBER: _ClassVar[int]
    GRAD_ROUTER_WEIGHTS_TO_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    step: int
    handle: str
    grad_output: _tensor_pb2.Tensor
    through: FusedProducer
    defer_producer: bool
    grad_residual: _tensor_pb2.Tensor
    skip_grad_input: bool
    grad_input_to: _tensor_pb2.BufferRange
    weight_gradient: WeightGradient
    grad_weight_dtype: _tensor_pb2.DataType
    grad_weight_to: _tensor_pb2.BufferRange
    grad_weights: _containers.RepeatedCompositeFieldContainer[WeightGradientOutput]
    sample_health: bool
    grad_router_weights_to: _tensor_pb2.BufferRange
    def __init__(self, session_id: _Optional[str] = ..., step: _Optional[int] = ..., handle: _Optional[str] = ..., grad_output: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., through: _Optional[_Union[FusedProducer, _Mapping]] = ..., defer_producer: bool = ..., grad_residual: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., skip_grad_input: bool = ..., grad_input_to: _Optional[_Union[_tensor_pb2.BufferRange, _Mapping]] = ..., weight_gradient: _Optional[_Union[WeightGradient, str]] = ..., grad_weight_dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., grad_weight_to: _Optional[_Union[_tensor_pb2.BufferRange, _Mapping]] = ..., grad_weights: _Optional[_Iterable[_Union[WeightGradientOutput, _Mapping]]] = ..., sample_health: bool = ..., grad_router_weights_to: _Optional[_Union[_tensor_pb2.BufferRange, _Mapping]] = ...) -> None: ...

class NormGradients(_message.Message):
    __slots__ = ("weight", "bias")
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    weight: _tensor_pb2.Tensor
    bias: _tensor_pb2.Tensor
    def __init__(self, weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class PartGradients(_message.Message):
    __slots__ = ("weight", "bias")
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    weight: _tensor_pb2.Tensor
    bias: _tensor_pb2.Tensor
    def __init__(self, weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class BackwardResponse(_message.Message):
    __slots__ = ("grad_input", "grad_weight", "grad_bias", "norm", "through_norm", "nonfinite", "clipped", "recorded", "recasts", "parts", "grad_router_weights")
    GRAD_INPUT_FIELD_NUMBER: _ClassVar[int]
    GRAD_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    GRAD_BIAS_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    THROUGH_NORM_FIELD_NUMBER: _ClassVar[int]
    NONFINITE_FIELD_NUMBER: _ClassVar[int]
    CLIPPED_FIELD_NUMBER: _ClassVar[int]
    RECORDED_FIELD_NUMBER: _ClassVar[int]
    RECASTS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    GRAD_ROUTER_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    grad_input: _tensor_pb2.Tensor
    grad_weight: _tensor_pb2.Tensor
    grad_bias: _tensor_pb2.Tensor
    norm: NormGradients
    through_norm: NormGradients
    nonfinite: int
    clipped: int
    recorded: _containers.RepeatedCompositeFieldContainer[_quantize_pb2.Observation]
    recasts: int
    parts: _containers.RepeatedCompositeFieldContainer[PartGradients]
    grad_router_weights: _tensor_pb2.Tensor
    def __init__(self, grad_input: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., grad_weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., grad_bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., norm: _Optional[_Union[NormGradients, _Mapping]] = ..., through_norm: _Optional[_Union[NormGradients, _Mapping]] = ..., nonfinite: _Optional[int] = ..., clipped: _Optional[int] = ..., recorded: _Optional[_Iterable[_Union[_quantize_pb2.Observation, _Mapping]]] = ..., recasts: _Optional[int] = ..., parts: _Optional[_Iterable[_Union[PartGradients, _Mapping]]] = ..., grad_router_weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class FetchGradientsRequest(_message.Message):
    __slots__ = ("session_id", "layer", "dtype", "keep", "grad_weight_to", "discard", "discard_if_lost")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    GRAD_WEIGHT_TO_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    DISCARD_IF_LOST_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    layer: str
    dtype: _tensor_pb2.DataType
    keep: bool
    grad_weight_to: _tensor_pb2.BufferRange
    discard: bool
    discard_if_lost: bool
    def __init__(self, session_id: _Optional[str] = ..., layer: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., keep: bool = ..., grad_weight_to: _Optional[_Union[_tensor_pb2.BufferRange, _Mapping]] = ..., discard: bool = ..., discard_if_lost: bool = ...) -> None: ...

class FetchGradientsResponse(_message.Message):
    __slots__ = ("grad_weight", "grad_bias", "count")
    GRAD_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    GRAD_BIAS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    grad_weight: _tensor_pb2.Tensor
    grad_bias: _tensor_pb2.Tensor
    count: int
    def __init__(self, grad_weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., grad_bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., count: _Optional[int] = ...) -> None: ...

class DropHandlesRequest(_message.Message):
    __slots__ = ("session_id", "handles", "all")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    handles: _containers.RepeatedScalarFieldContainer[str]
    all: bool
    def __init__(self, session_id: _Optional[str] = ..., handles: _Optional[_Iterable[str]] = ..., all: bool = ...) -> None: ...

class DropHandlesResponse(_message.Message):
    __slots__ = ("dropped",)
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    dropped: int
    def __init__(self, dropped: _Optional[int] = ...) -> None: ...
