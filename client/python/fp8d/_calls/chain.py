"""What layers, blocks and experts share: a Forward and a Backward, joined by a handle."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

from fp8d._calls.passes import Backward, Forward, Routing, WithDrops
from fp8d._errors import REFUSALS, DisplacedError, InvalidArgumentError, SumsLostError
from fp8d._info import LayerInfo
from fp8d._recovery.failover import in_open_step
from fp8d._recovery.handles import HandleDrop, Handles
from fp8d._recovery.session_failover import SessionFailover
from fp8d._results import Parameters
from fp8d._tensors.frameworks import Array, Framework, TensorLike, export_all, framework_of, load
from fp8d._tensors.types import DType, Spec, Tensor, float_type
from fp8d._transport.server_binding import ServerBinding
from fp8d._transport.tensor_codec import Item
from fp8d.v1 import layer_pb2, run_pb2

_Result = TypeVar("_Result")
_NO_COUNTS = 0, 0, 0


class Chain(abc.ABC):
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
        on_server = [self._handles.on_server(name) for name in names]
        if defer:
            self._failover.ledger.drops.extend(on_server)
        else:
            drops, failover = [HandleDrop(handle) for handle in on_server], self._failover
            failover.run(lambda: failover.binding.send(layer_pb2.DropHandlesRequest, drops))
        for name in names:
            self._handles.forget(name)

    @abc.abstractmethod
    def _layer_infos(self) -> Sequence[LayerInfo]:
        """In order, and as of their last weights, whose type may have changed."""

    @abc.abstractmethod
    def _new_forward(
        self, source: Tensor, dtype: DType, handle: str, framework: Framework, record: bool
    ) -> Forward:
        """Checks the input and finds the output's shape, for which the transport needs room."""

    def _checked_gradient(self, output: Spec, grad: Tensor) -> Tensor:
        if grad.shape != output.shape:
            raise wrong_gradient(self._handles.owner, output, grad)
        return grad

    @in_open_step
    def _forward(
        self,
        x: TensorLike,
        out_dtype: object,
        record: bool,
        keep: bool,
        handle: str | None,
        routing: Routing | None = None,
    ) -> Array:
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
        forward = self._new_forward(source, dtype, on_server, framework, record)
        forward.weight_ids, forward.sample_health = self._weight_ids, self._samples_health
        if routing:
            forward.routing = routing
            forward.kept = forward.kept._replace(router_weights=routing.weights.spec)
        self._need_layers()
        output = self._send("forward", layer_pb2.ForwardRequest, forward)
        if keep:
            self._handles.add(handle, forward.kept)
        return framework.export(output)

    @in_open_step
    def _backward(
        self,
        dy: TensorLike,
        handle: str | None,
        accumulate: bool,
        grad_input: bool,
        grad_weight: bool,
        grad_dtype: object,
    ) -> tuple[Array, list[Parameters], Array]:
        """Returns dX, the layer's or each part's gradients, and that of any router weights."""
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
        returned = self._layer_infos() if mode == layer_pb2.WEIGHT_GRADIENT_RETURN else ()
        backward = Backward(
            kept=kept,
            is_block=self._IS_BLOCK,
            grad_output=self._checked_gradient(kept.output, grad),
            grad_input=grad_input,
            weight_gradient=mode,
            grad_weights=[
                Spec(dtype or float_type(info.weight_dtype), info.weight_shape) for info in returned
            ],
            framework=framework,
            sample_health=self._samples_health,
        )
        # A type that cannot be returned must fail before the call uses the handle up.
        for spec in kept.input, kept.router_weights or kept.input, *backward.grad_weights:
            framework.native_type(spec.dtype)
        recovery_state, summed = (
            self._failover.recovery_state,
            self._layer_names if accumulate else (),
        )
        if recovery_state.lost_sums:
            recovery_state.need_sums(summed)
        try:
            gradients = self._send("backward", layer_pb2.BackwardRequest, backward)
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
        parts = [Parameters(*export_all(framework, pair)) for pair in gradients.parts]
        dx, router = export_all(framework, [gradients.input, gradients.router_weights])
        return dx, parts, router

    def _counts(self) -> tuple[int, int, int]:
        if self._IS_BLOCK:
            return self._last_counts
        return self._failover.recovery_state.counts.get(self._layer_names[0], _NO_COUNTS)

    def _need_layers(self) -> None:
        if (recovery_state := self._failover.recovery_state).lost_layers:
            recovery_state.need_layers(self._failover.binding, self._layer_names)

    def _room_for_drops(self, binding: ServerBinding) -> int:
        """They share a call's limits with the pass, which counts a gradient for each layer."""
        limits = binding.limits
        room = limits.max_call_tensors - len(self._layer_names)
        return room if limits.max_call_operations > 1 else 0

    def _send(self, kind: str, message: Any, item: Item[Any, Any, tuple[Any, _Result]]) -> _Result:
        """It goes as the call of its kind, or in a Run if there are handles to free."""
        binding, ledger = self._failover.binding, self._failover.ledger
        step = ledger.step
        if drops := ledger.take_drops(self._room_for_drops(binding)) if ledger.drops else ():
            message, item = run_pb2.RunRequest, WithDrops(kind, item, drops)
        try:
            [(response, result)] = binding.send(partial(message, step=step), [item])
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


def wrong_gradient(label: str, output: Spec, grad: Tensor) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{label}: the gradient is {grad.spec}, but the output was {output}"
    )
