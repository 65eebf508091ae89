"""What layers and blocks share: running their stages forward and backward, under handles."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from fp8d._carrier import Item
from fp8d._errors import InvalidArgumentError
from fp8d._frameworks import Array, TensorLike, export_all, framework_of, load
from fp8d._handles import Handles
from fp8d._operations import BackwardResult, ForwardResult, Run
from fp8d._plan import Stage, Wanted, plan_backward, plan_forward
from fp8d._results import Parameters
from fp8d._tensors import float_type
from fp8d._transport import Transport
from fp8d.v1 import layer_pb2, run_pb2

if TYPE_CHECKING:
    from fp8d._session import Session

_Result = TypeVar("_Result", ForwardResult, BackwardResult)


class ChainGradients(NamedTuple):
    input: Array
    # Both are keyed by the stage's index.
    layers: dict[int, Parameters]
    norms: dict[int, Parameters]


class Chain(abc.ABC):
    """Threads that share one must each use handles of their own.

    Attributes:
        nonfinite: The NaNs and infinities in the operands that the last pass cast.
        clipped: The clipped elements in those operands.
    """

    def __init__(self, transport: Transport, session: Session, handles: Handles) -> None:
        self._transport = transport
        self._stub = transport.connection.stub
        self._session = session
        self._handles = handles
        self.nonfinite = 0
        self.clipped = 0

    def drop_handles(self, *handles: str) -> None:
        """Frees these forward passes; with no names, all that this object has kept."""
        names: Sequence[str | None] = handles or self._handles.names()
        on_server = [handle for name in names for handle in self._handles.on_server(name)]
        request = layer_pb2.DropHandlesRequest(session_id=self._session.id, handles=on_server)
        self._transport.connection.call(self._stub.DropHandles, request)
        for name in names:
            self._handles.forget(name)

    @abc.abstractmethod
    def _stages(self) -> Sequence[Stage]: ...

    def _forward(self, x: TensorLike, out_dtype: object, record: bool, handle: str | None) -> Array:
        owner, stages = self._handles.owner, self._stages()
        if handle is not None and not record:
            raise InvalidArgumentError(
                f"{owner}: record=False keeps nothing, so it takes no handle"
            )
        label = f"{owner}: input"
        framework = framework_of(x, label)
        source = load(x, label, framework=framework)
        dtype = source.dtype if out_dtype is None else float_type(out_dtype)
        # A type that cannot be returned must fail before the call records an amax.
        framework.native_type(dtype)
        handles = self._handles.on_server(handle) if record else [""] * len(stages)
        operations = plan_forward(stages, source, dtype, handles, framework)
        results = self._send("forward", self._stub.Forward, layer_pb2.ForwardRequest, operations)
        if record:
            self._handles.add(handle, [operation.kept for operation in operations])
        return export_all(framework, [results[-1].output])[0]

    def _backward(
        self,
        dy: TensorLike,
        handle: str | None,
        accumulate: bool,
        grad_input: bool,
        grad_weight: bool,
        grad_dtype: object,
    ) -> ChainGradients:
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
        wanted = Wanted(grad_input, mode, dtype, framework)
        operations = plan_backward(self._stages(), self._handles.find(handle), grad, wanted)
        # A type that cannot be returned must fail before the call uses the handle up.
        framework.native_type(operations[-1].kept.input.dtype)
        for operation in operations:
            if operation.grad_weight:
                framework.native_type(operation.grad_weight.dtype)
        results = self._send("backward", self._stub.Backward, layer_pb2.BackwardRequest, operations)
        self._handles.forget(handle)

        gradients = ChainGradients(export_all(framework, [results[-1].grad_input])[0], {}, {})
        for operation, result in zip(operations, results, strict=True):
            stage = operation.stage
            gradients.layers[stage] = Parameters(*export_all(framework, result.layer))
            gradients.norms[stage] = Parameters(*export_all(framework, result.norm))
            if operation.through:
                gradients.norms[stage + 1] = Parameters(*export_all(framework, result.through_norm))
        return gradients

    def _send(
        self, kind: str, rpc: Any, message: Any, operations: Sequence[Item[Any, Any, _Result]]
    ) -> list[_Result]:
        """One operation goes as the call of its kind, and several as one Run."""
        step = self._session.step_number
        if len(operations) == 1:
            results = self._transport.send(rpc, partial(message, step=step), operations)
        else:
            new_request, run = partial(run_pb2.RunRequest, step=step), Run(kind, operations)
            [results] = self._transport.send(self._stub.Run, new_request, [run])
        self.nonfinite = sum(result.nonfinite for result in results)
        self.clipped = sum(result.clipped for result in results)
        return results
