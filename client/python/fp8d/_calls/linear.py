"""Linear layers whose weights stay on the server."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from fp8d._calls.chain import Chain, Plan, layer_output
from fp8d._errors import DisplacedError, NoLayerError, NotFoundError, SumsLostError
from fp8d._info import LayerInfo, layer_info
from fp8d._recovery.failover import recovering
from fp8d._recovery.handles import Handles, KeptPass
from fp8d._recovery.session_failover import SessionFailover
from fp8d._recovery.weights import Weights
from fp8d._results import Gradients, Parameters
from fp8d._tensors.frameworks import Array, Framework, TensorLike, framework_of
from fp8d._tensors.types import FP32, DType, Spec, Tensor, float_type
from fp8d._transport.tensor_codec import Item, NewRequest, TensorCodec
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
        return self._forward(self._plan, x, out_dtype, record, keep, handle)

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
        options = grad_input, grad_weight, grad_dtype
        dx, [layer], _ = self._backward([self.info], dy, handle, accumulate, *options)
        return Gradients(dx, *layer)

    @recovering
    def fetch_gradients(
        self, *, dtype: object = "fp32", keep: bool = False, like: TensorLike | None = None
    ) -> Parameters:
        """Returns the sums of dW and db, and starts them again from zero unless `keep`.

        `like` is as in `weights`.
        """
        framework, result_type = self._kind(like), float_type(dtype)
        # A type that cannot be returned must fail before the call clears the sums.
        framework.native_type(result_type)
        new_request = partial(layer_pb2.FetchGradientsRequest, dtype=result_type.number, keep=keep)
        self._failover.recovery_state.need_sums([self.name])
        self._need_layers()
        try:
            _, sums = self._fetch(new_request, "grad_weight", "grad_bias", result_type, framework)
        except (SumsLostError, DisplacedError) as error:
            if isinstance(error, SumsLostError):
                self._failover.recovery_state.lost_sums[self.name] = str(error)
            elif error.retried and not keep:
                # A try whose answer was lost may have taken the sums, whoever added to them.
                self._failover.recovery_state.lost_sums[self.name] = None
            raise
        if not keep:
            self._failover.recovery_state.sums.discard(self.name)
        return sums

    @recovering
    def weights(self, *, like: TensorLike | None = None) -> Parameters:
        """Reads the weight and the bias back, in the types that they were given in.

        They are of `like`'s kind and on its device. The default is the weight that this object
        was last given, or NumPy if there was none.
        """
        framework = self._kind(like)
        self._need_layers()
        # Another holder may have changed the weight's type, so there is room for the widest.
        response, found = self._fetch(
            layer_pb2.GetWeightsRequest, "weight", "bias", FP32, framework
        )
        self.info = layer_info(response.layer)
        return found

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
            [layer] = failover.binding.send(new_request, [weights.item()])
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

    def _plan(self, source: Tensor, dtype: DType) -> Plan:
        def write(request: layer_pb2.ForwardRequest, codec: TensorCodec) -> None:
            request.layer = self.name
            codec.put(source, request.input)

        output = layer_output(self.info, source.spec, dtype)
        return KeptPass(source.spec, output, output.shape[-1:], self._handles.owner), write

    def _fetch(
        self, new_request: NewRequest, weight: str, bias: str, dtype: DType, framework: Framework
    ) -> tuple[Any, Parameters]:
        """The response, and its two fields that have the shapes of the weight and the bias."""
        size = Spec(dtype, self.info.weight_shape).nbytes

        def write(request: Any, codec: TensorCodec) -> None:
            request.layer = self.name
            codec.reserve(getattr(request, f"{weight}_to"), framework, size)
            codec.expect(dtype.size * self.info.out_features, 1)

        def read(response: Any, _: int, codec: TensorCodec) -> tuple[Any, Parameters]:
            return response, Parameters(*codec.take_arrays(framework, response, weight, bias))

        return self._failover.binding.send(new_request, [Item(write, read)])[0]

    @recovering
    def _delete(self) -> None:
        with contextlib.suppress(NoLayerError):
            self._failover.binding.call(layer_pb2.DeleteLayerRequest(layer=self.name))
        self._failover.recovery_state.deleted(self.name)

    def _took(
        self, layer: layer_pb2.Layer, weight: TensorLike | None, copy: Weights | None
    ) -> None:
        self.info = self._failover.recovery_state.updated(layer, copy)
        self._framework = self._kind(weight)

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
            items = [_operation(each) for each in weights[start:][:most]]
            for index, result in enumerate(binding.send(run_pb2.RunRequest, items), start):
                layers[index]._took(result, updates[layers[index]][0], copies[index])


def _operation(weights: Weights) -> Item[layer_pb2.Layer]:
    """SetWeights as one of a Run's operations."""

    def write(run: run_pb2.RunRequest, codec: TensorCodec) -> None:
        weights.write(run.operations.add(set_weights={"layer": weights.layer}).set_weights, codec)

    return Item(write, lambda response, index, _: response.results[index].set_weights.layer)
