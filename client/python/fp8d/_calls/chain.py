"""What layers, blocks and experts share: a Forward and a Backward, joined by a handle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

from fp8d._errors import REFUSALS, DisplacedError, InvalidArgumentError, SumsLostError
from fp8d._info import LayerInfo
from fp8d._recovery.failover import in_open_step
from fp8d._recovery.handles import Handles, KeptPass
from fp8d._recovery.session_failover import SessionFailover
from fp8d._results import Parameters
from fp8d._tensors.frameworks import Array, TensorLike, framework_of, load
from fp8d._tensors.types import FP32, DType, Spec, Tensor, float_type
from fp8d._transport.tensor_codec import Item, TensorCodec
from fp8d.v1 import layer_pb2, run_pb2

# A forward pass that has been checked, and what writes its input and its layers into the request.
Plan = tuple[KeptPass, Callable[[layer_pb2.ForwardRequest, TensorCodec], None]]

# dX, the layer's or each part's gradients, and that of any router weights.
_Gradients = tuple[Array, list[Parameters], Array]
_Result = TypeVar("_Result")
_NO_COUNTS = 0, 0, 0


class Chain:
    """Threads that share one must each use handles of their own."""

    _IS_BLOCK: ClassVar[bool]

    def __init__(self, failover: SessionFailover, handles: Handles, layers: Sequence[str]) -> None:
        self._failover = failover
        self._handles = handles
        self._layer_names = layers
        self._last_counts = _NO_COUNTS
        # If it is set, a forward pass raises unless its layers have the weights of these ids.
        self._weight_ids: Sequence[int] = ()
        self._samples_health = False

    @property
    def nonfinite(self) -> int:
        """The NaNs and infinities in the operands that the last pass cast."""
        return self._counts()[0]

    @property
    def clipped(self) -> int:
        """The clipped elements in those operands."""
        return self._counts()[1]

    @property
    def recasts(self) -> int:
        """How many of those operands the guard cast again."""
        return self._counts()[2]

    def drop_handles(self, *handles: str, defer: bool = False) -> None:
        """Frees these forward passes; with no names, all that this object has kept.

        With `defer` it makes no call, and is safe in a finalizer: the session's next forward and
        backward passes free them.
        """
        names: Sequence[str | None] = handles or self._handles.names()
        if not defer:
            self._failover.run(lambda: self._handles.drop(self._failover.binding, names))
            return
        self._failover.ledger.drops.extend([self._handles.on_server(name) for name in names])
        for name in names:
            self._handles.forget(name)

    @in_open_step
    def _forward(
        self,
        plan: Callable[[Tensor, DType], Plan],
        x: TensorLike,
        out_dtype: object,
        record: bool,
        keep: bool,
        handle: str | None,
    ) -> Array:
        """`plan` is given the input, and the output's type."""
        owner = self._handles.owner
        keep = keep and record
        if handle is not None and not keep:
            option = "keep" if record else "record"
            raise InvalidArgumentError(
                f"{owner}: {option}=False keeps nothing, so it takes no handle"
            )
        label = f"{owner}: input"
        framework = framework_of(x, label)
        source = load(x, label, framework=framework)
        dtype = source.dtype if out_dtype is None else float_type(out_dtype)
        # A type that cannot be returned must fail before the call records an amax.
        framework.native_type(dtype)
        on_server = self._handles.on_server(handle) if keep else ""
        kept, write_target = plan(source, dtype)

        def write(request: layer_pb2.ForwardRequest, codec: TensorCodec) -> None:
            request.output_dtype, request.keep_as = dtype.number, on_server
            request.read_only, request.sample_health = not record, self._samples_health
            request.weight_ids.extend(self._weight_ids)
            write_target(request, codec)
            codec.reserve(request.output_to, framework, kept.output.nbytes)
            # Each layer's observations.
            codec.expect(0, len(self._layer_names))

        def read(response: layer_pb2.ForwardResponse, codec: TensorCodec) -> Tensor:
            return codec.take(response.output)

        self._need_layers()
        output = self._send("forward", layer_pb2.ForwardRequest, write, read)
        if keep:
            self._handles.add(handle, kept)
        return framework.export(output)

    @in_open_step
    def _backward(
        self,
        layers: Sequence[LayerInfo],
        dy: TensorLike,
        handle: str | None,
        accumulate: bool,
        grad_input: bool,
        grad_weight: bool,
        grad_dtype: object,
    ) -> _Gradients:
        """`layers` are in order, and as of their last weights, whose type may have changed."""
        owner = self._handles.owner
        if accumulate and not grad_weight:
            raise InvalidArgumentError(f"{owner}: accumulate=True needs grad_weight=True")
        mode = layer_pb2.WEIGHT_GRADIENT_RETURN if grad_weight else layer_pb2.WEIGHT_GRADIENT_SKIP
        if accumulate:
            mode = layer_pb2.WEIGHT_GRADIENT_ACCUMULATE
        label = f"{owner}: gradient"
        framework = framework_of(dy, label)
        grad = load(dy, label, framework=framework)
        dtype = None if grad_dtype is None else float_type(grad_dtype)
        kept = self._handles.find(handle)
        wrong_type = kept.ends_with_producer and grad.dtype is not kept.output.dtype
        if wrong_type or grad.shape != kept.output.shape:
            raise InvalidArgumentError(
                f"{kept.last_part}: the gradient is {grad.spec}, but the output was {kept.output}"
            )
        returned = layers if mode == layer_pb2.WEIGHT_GRADIENT_RETURN else ()
        grad_weights = [
            Spec(dtype or float_type(info.weight_dtype), info.weight_shape) for info in returned
        ]
        # A type that cannot be returned must fail before the call uses the handle up.
        for spec in kept.input, kept.router_weights or kept.input, *grad_weights:
            framework.native_type(spec.dtype)

        def write(request: layer_pb2.BackwardRequest, codec: TensorCodec) -> None:
            request.handle, request.weight_gradient = self._handles.on_server(handle), mode
            request.sample_health = self._samples_health
            (codec.put_rows if kept.ends_with_producer else codec.put)(grad, request.grad_output)
            if grad_input:
                codec.reserve(request.grad_input_to, framework, kept.input.nbytes)
            elif kept.starts_with_norm:
                # Skipping dX would skip the gradients of that norm's parameters too.
                request.grad_input_to.temporary = "dx"
            else:
                request.skip_grad_input = True
            if router := kept.router_weights:
                codec.reserve(request.grad_router_weights_to, framework, router.nbytes)
            for spec in grad_weights:
                if self._IS_BLOCK:
                    place = request.grad_weights.add(dtype=spec.dtype.number).to
                else:
                    request.grad_weight_dtype, place = spec.dtype.number, request.grad_weight_to
                codec.reserve(place, framework, spec.nbytes)
            # A part has at most two vectors: the gradients of a norm's weight and bias.
            codec.expect(2 * FP32.size * sum(kept.widths), 2 * len(kept.widths))

        def read(response: layer_pb2.BackwardResponse, codec: TensorCodec) -> _Gradients:
            take = partial(codec.take_arrays, framework)
            if self._IS_BLOCK:
                parts = [Parameters(*take(part, "weight", "bias")) for part in response.parts]
            else:
                parts = [Parameters(*take(response, "grad_weight", "grad_bias"))]
            dx = take(response, "grad_input")[0] if grad_input else None
            return dx, parts, take(response, "grad_router_weights")[0]

        recovery_state = self._failover.recovery_state
        summed = self._layer_names if accumulate else ()
        recovery_state.need_sums(summed)
        try:
            gradients = self._send("backward", layer_pb2.BackwardRequest, write, read)
        except SumsLostError as error:
            recovery_state.lost_sums |= dict.fromkeys(summed, str(error))
            summed = ()
            raise
        except (DisplacedError, *REFUSALS):
            summed = ()
            raise
        finally:
            recovery_state.sums.update(summed)
        self._handles.forget(handle)
        return gradients

    def _counts(self) -> tuple[int, int, int]:
        if self._IS_BLOCK:
            return self._last_counts
        return self._failover.recovery_state.counts.get(self._layer_names[0], _NO_COUNTS)

    def _need_layers(self) -> None:
        self._failover.recovery_state.need_layers(self._failover.binding, self._layer_names)

    def _send(
        self,
        kind: str,
        message: Any,
        write: Callable[[Any, TensorCodec], None],
        read: Callable[[Any, TensorCodec], _Result],
    ) -> _Result:
        """A pass goes as the call of its kind, or in a Run if there are handles to free."""
        binding, ledger = self._failover.binding, self._failover.ledger
        step, drops = ledger.step, []
        if ledger.drops and binding.limits.max_call_operations > 1:
            # They share a call's limits with the pass, which counts a gradient for each layer.
            drops = ledger.take_drops(binding.limits.max_call_tensors - len(self._layer_names))

        def write_in_run(run: run_pb2.RunRequest, codec: TensorCodec) -> None:
            # First, since the pass may be kept under one of their names.
            run.operations.add().drop_handles.handles.extend(drops)
            write(getattr(run.operations.add(), kind), codec)

        def read_pass(response: Any, _: int, codec: TensorCodec) -> tuple[Any, _Result]:
            response = getattr(response.results[1], kind) if drops else response
            return response, read(response, codec)

        new_request = partial(run_pb2.RunRequest if drops else message, step=step)
        item = Item(write_in_run if drops else write, read_pass)
        try:
            [(response, result)] = binding.send(new_request, [item])
        except BaseException:
            ledger.drops.extend(drops)
            raise
        if response.recorded:
            self._failover.record(step, [(o.slot, o.format, o.amax) for o in response.recorded])
        self._last_counts = counts = response.nonfinite, response.clipped, response.recasts
        for name in self._layer_names:
            self._failover.recovery_state.counts[name] = counts
        return result


def layer_output(layer: LayerInfo, given: Spec, dtype: DType) -> Spec:
    if given.shape[-1:] != (layer.in_features,):
        raise InvalidArgumentError(
            f'layer "{layer.name}": input is {given}, '
            f"but its last dimension must be {layer.in_features}"
        )
    return Spec(dtype, (*given.shape[:-1], layer.out_features))
