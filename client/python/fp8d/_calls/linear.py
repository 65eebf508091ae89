"""Linear layers whose weights stay on the server."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fp8d._calls.chain import Chain, layer_output
from fp8d._calls.passes import Forward
from fp8d._errors import (
    DisplacedError,
    NoLayerError,
    NotFoundError,
    SumsLostError,
)
from fp8d._info import LayerInfo, layer_info
from fp8d._recovery.failover import recovering
from fp8d._recovery.handles import Handles, KeptPass
from fp8d._recovery.session_failover import SessionFailover
from fp8d._recovery.weights import Weights
from fp8d._results import Gradients, Parameters
from fp8d._tensors.frameworks import Array, Framework, TensorLike, export_all, framework_of
from fp8d._tensors.types import FP32, DType, Shape, Spec, Tensor, float_type
from fp8d._transport.tensor_codec import TensorCodec, inline_bytes, item_bytes
from fp8d.v1 import layer_pb2, run_pb2


class Linear(Chain):
    """y = x @ weight.T + bias in FP8. Made by `Session.linear` or found by `Session.layer`.

    Attributes:
        info: The layer as of this object's last read or change of its weights.
    """

    _IS_BLOCK = False

    def __init__(
        self, failover: SessionFailover, handles: Handles, info: LayerInfo, framework: Framework
    ) -> None:
        super().__init__(failover, handles, [info.name])
        self.info = info
        self._framework = framework

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def session_id(self) -> str:
        return self._failover.session.id

    def forward(
        self,
        x: TensorLike,
        *,
        out_dtype: object = None,
        record: bool = True,
        keep: bool = True,
        handle: str | None = None,
    ) -> Array:
        """Maps [..., K] to [..., N], and keeps on the server what `backward` needs.

        Args:
            out_dtype: The output's type; `x`'s by default.
            record: False keeps nothing and leaves the slots as they were, as evaluation should.
            keep: False records but keeps nothing, for a training pass that gets no backward.
            handle: Names the pass, so that several can be in flight. It replaces the last pass of
                that name, as an unnamed pass does the last unnamed one.
        """
        return self._forward(x, out_dtype, record, keep, handle)

    def backward(
        self,
        dy: TensorLike,
        *,
        handle: str | None = None,
        accumulate: bool = False,
        grad_input: bool = True,
        grad_weight: bool = True,
        grad_dtype: object = None,
    ) -> Gradients:
        """Returns dX, dW and db for the output's gradient, and frees the forward pass.

        Args:
            handle: As given to `forward`.
            accumulate: Adds dW and db to FP32 sums on the server, for `fetch_gradients`.
            grad_input: False skips dX.
            grad_weight: False skips dW and db.
            grad_dtype: The type of dW and db; the weight's by default. dX has the input's.
        """
        dx, [layer], _ = self._backward(dy, handle, accumulate, grad_input, grad_weight, grad_dtype)
        return Gradients(dx, *layer)

    @recovering
    def fetch_gradients(
        self, *, dtype: object = "fp32", keep: bool = False, like: TensorLike | None = None
    ) -> Parameters:
        """Returns the sums of dW and db, and starts them again from zero unless `keep`.

        `like` is as in `weights`.
        """
        framework = self._kind(like)
        query = GradientsQuery(self.info, framework, float_type(dtype))
        # A type that cannot be returned must fail before the call clears the sums.
        framework.native_type(query.dtype)
        new_request = partial(layer_pb2.FetchGradientsRequest, keep=keep)
        self._failover.recovery_state.need_sums([self.name])
        self._need_layers()
        try:
            [sums] = self._failover.binding.send(new_request, [query])
        except (SumsLostError, DisplacedError) as error:
            if isinstance(error, SumsLostError):
                self._failover.recovery_state.lost_sums[self.name] = str(error)
            elif error.retried and not keep:
                # A try whose answer was lost may have taken the sums, whoever added to them.
                self._failover.recovery_state.lost_sums[self.name] = None
            raise
        if not keep:
            self._failover.recovery_state.sums.discard(self.name)
        return Parameters(*export_all(framework, sums))

    @recovering
    def weights(self, *, like: TensorLike | None = None) -> Parameters:
        """Reads the weight and the bias back, in the types that they were given in.

        They are of `like`'s kind and on its device. The default is the weight that this object
        was last given, or NumPy if there was none.
        """
        framework = self._kind(like)
        query = WeightsQuery(self.info, framework)
        self._need_layers()
        [(layer, tensors)] = self._failover.binding.send(layer_pb2.GetWeightsRequest, [query])
        self.info = layer_info(layer)
        return Parameters(*export_all(framework, tensors))

    @recovering
    def set_weights(
        self,
        weight: TensorLike | None = None,
        bias: TensorLike | None = None,
        scale: float | None = None,
    ) -> None:
        """Replaces the weight, the bias or both. A new weight makes the passes in flight stale.

        With `scale`, the weight is an E4M3 payload that was cast with it, and products use those
        bytes. That needs the recipe "delayed" or "tensorwise".
        """
        weights, failover = Weights.of(self.name, weight, bias, scale), self._failover
        copy = failover.recovery_state.copy_to_keep(weights)
        new_request = partial(layer_pb2.SetWeightsRequest, layer=self.name)
        with failover.recovery_state.setting(failover.binding, [weights]):
            [layer] = failover.binding.send(new_request, [weights])
            self._took(layer, weight, copy)

    def close(self) -> None:
        """Frees the layer, for every holder of the session, and this one's passes. Slots stay."""
        with contextlib.suppress(NotFoundError):
            self.drop_handles()
            self._delete()

    def __repr__(self) -> str:
        info = self.info
        sizes = f"{info.in_features} -> {info.out_features}"
        stack = f" for {info.experts} experts" if info.experts else ""
        return f"<fp8d.Linear {info.name!r} {sizes} {info.recipe}{stack}>"

    def _layer_infos(self) -> list[LayerInfo]:
        return [self.info]

    def _new_forward(
        self, source: Tensor, dtype: DType, handle: str, framework: Framework, record: bool
    ) -> Forward:
        output = layer_output(self.info, source.spec, dtype)
        kept = KeptPass(handle, source.spec, output, output.shape[-1:])
        return Forward(self.name, source, kept, framework, record)

    @recovering
    def _delete(self) -> None:
        with contextlib.suppress(NoLayerError):
            self._failover.binding.call(layer_pb2.DeleteLayerRequest(layer=self.name))
        self._failover.recovery_state.deleted(self.name)

    def _took(
        self, layer: layer_pb2.Layer, weight: TensorLike | None, copy: Weights | None
    ) -> None:
        self.info, self._framework = (
            self._failover.recovery_state.updated(layer, copy),
            self._kind(weight),
        )

    def _kind(self, like: TensorLike | None) -> Framework:
        return self._framework if like is None else framework_of(like, "like")


def set_all_weights(failover: SessionFailover, updates: Mapping[Linear, Sequence[Any]]) -> None:
    """Each value holds the arguments of `Linear.set_weights`."""
    binding, recovery_state, layers = failover.binding, failover.recovery_state, list(updates)
    weights = [Weights.of(layer.name, *given) for layer, given in updates.items()]
    copies = [recovery_state.copy_to_keep(each) for each in weights]
    most = binding.limits.max_call_operations
    with recovery_state.setting(binding, weights):
        for start in range(0, len(weights), most):
            items = [WeightsOperation(each) for each in weights[start:][:most]]
            for index, result in enumerate(binding.send(run_pb2.RunRequest, items), start):
                layers[index]._took(result, updates[layers[index]][0], copies[index])


@dataclass(slots=True)
class WeightsOperation:
    """The same as one of a Run's operations."""

    weights: Weights

    def sizes(self) -> tuple[int, int]:
        return self.weights.sizes()

    def write(self, request: run_pb2.RunRequest, codec: TensorCodec) -> None:
        operation = request.operations.add().set_weights
        operation.layer = self.weights.layer
        self.weights.write(operation, codec)

    def read(self, response: run_pb2.RunResponse, index: int, _: TensorCodec) -> layer_pb2.Layer:
        return response.results[index].set_weights.layer


@dataclass(slots=True)
class _ParameterQuery:
    """Fetches a tensor in the shape of a layer's weight, and one in the shape of its bias."""

    layer: LayerInfo
    framework: Framework
    dtype: DType

    @property
    def _shape(self) -> Shape:
        return self.layer.weight_shape

    def sizes(self) -> tuple[int, int]:
        sent = item_bytes(self.layer.name)
        tensors = inline_bytes(self.dtype, self._shape) + inline_bytes(self.dtype, self._shape[:1])
        return sent, sent + tensors


class WeightsQuery(_ParameterQuery):
    def __init__(self, layer: LayerInfo, framework: Framework) -> None:
        # Another holder may have changed the weight's type, so there is room for the widest.
        super().__init__(layer, framework, FP32)

    def write(self, request: layer_pb2.GetWeightsRequest, codec: TensorCodec) -> None:
        request.layer = self.layer.name
        codec.reserve(request.weight_to, self.framework, Spec(self.dtype, self._shape).nbytes)

    def read(
        self, response: layer_pb2.GetWeightsResponse, _: int, codec: TensorCodec
    ) -> tuple[layer_pb2.Layer, list[Tensor | None]]:
        return response.layer, codec.take_fields(response, "weight", "bias")


class GradientsQuery(_ParameterQuery):
    def write(self, request: layer_pb2.FetchGradientsRequest, codec: TensorCodec) -> None:
        request.layer, request.dtype = self.layer.name, self.dtype.number
        size = Spec(self.dtype, self._shape).nbytes
        codec.reserve(request.grad_weight_to, self.framework, size)

    def read(
        self, response: layer_pb2.FetchGradientsResponse, _: int, codec: TensorCodec
    ) -> list[Tensor | None]:
        return codec.take_fields(response, "grad_weight", "grad_bias")
