"""Sessions: delayed-scaling state and layers, held by the server under a lease."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fp8d._calls.block import Block, Part
from fp8d._calls.experts import Experts
from fp8d._calls.linear import Linear, set_all_weights
from fp8d._calls.scaling_calls import ScalingCalls
from fp8d._calls.trainer_link import load_state
from fp8d._errors import (
    ClosedError,
    DeadlineExceededError,
    InvalidArgumentError,
    NotFoundError,
    UnavailableError,
)
from fp8d._info import LayerInfo, layer_info
from fp8d._recovery import scaling_state
from fp8d._recovery.failover import recovering
from fp8d._recovery.handles import Handles
from fp8d._recovery.search import open_session
from fp8d._recovery.session_failover import SessionFailover
from fp8d._recovery.weights import Weights
from fp8d._tensors.enums import RECIPES, SCALINGS
from fp8d._tensors.frameworks import NUMPY, Framework, TensorLike, framework_of
from fp8d._transport.interrupts import all_or_nothing
from fp8d._transport.retrying_channel import Server
from fp8d._transport.scope import Scope, current_scope, deadline
from fp8d.v1 import layer_pb2, session_pb2

# With a trainer, nothing waits long for a server that has stopped answering. A load may also run
# this long past its deadline, to delete the old session.
_DELETE_SECONDS = 1.0


class Session(ScalingCalls):
    """Made by `Client.session` or `Client.attach`. Thread-safe."""

    def __init__(self, failover: SessionFailover, keep_alive: bool) -> None:
        super().__init__(failover)
        self._keep_alive = keep_alive
        # By layer, so that looking a layer up again and again leaves no handles behind.
        self._handles: dict[str, Handles] = {}
        self._before_close: Callable[[Session], None] | None = None
        if keep_alive:
            failover.keep_alive(self)

    @property
    def id(self) -> str:
        """What `Client.attach` takes."""
        return self._failover.session.id

    @property
    def recoverable(self) -> bool:
        """Whether the session can outlast its server: in a store, or by a move to a replica."""
        failover = self._failover
        lasting = failover.binding.server.info.stores_sessions or failover.servers.several
        return lasting and failover.settings.reconnect > 0

    @recovering
    def restart_step(self) -> None:
        """Discards this object's forward passes and gradient sums, as after a StepLostError."""
        self._failover.recovery_state.discard_step(self._failover.binding)

    @recovering
    def linear(
        self,
        name: str,
        weight: TensorLike,
        bias: TensorLike | None = None,
        recipe: str = "delayed",
        *,
        input_scaling: str | None = None,
        weight_scaling: str | None = None,
        grad_output_scaling: str | None = None,
        fast_output: bool | None = None,
        fast_grad_input: bool | None = None,
        fast_grad_weight: bool | None = None,
        guard: bool = True,
        keep_weights: bool = True,
    ) -> Linear:
        """Makes a layer from a weight [N, K] and a bias [N], which stay on the server.

        A weight of [experts, N, K], with no bias, makes a stack for `experts`.

        Args:
            recipe: "delayed", "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise" or "bf16".
            input_scaling, weight_scaling, grad_output_scaling: "delayed" or "dynamic", for one
                operand of the first two recipes.
            fast_output, fast_grad_input, fast_grad_weight: Fast accumulation in one product.
            guard: Casts a delayed operand again, dynamically, if its scale clipped it or was over
                16 times too small. False lets it saturate.
            keep_weights: Keeps a copy of the last weights where they lie, to make the layer again
                after a restart or a move.

        An option that is left out is as the recipe says.
        """
        options: dict[str, Any] = {
            "input_scaling": _scaling(input_scaling),
            "weight_scaling": _scaling(weight_scaling),
            "grad_output_scaling": _scaling(grad_output_scaling),
            "fast_output": fast_output,
            "fast_grad_input": fast_grad_input,
            "fast_grad_weight": fast_grad_weight,
            "guard": bool(guard),
        }
        new_request = partial(
            layer_pb2.CreateLayerRequest, name=name, recipe=RECIPES.number(recipe), options=options
        )
        weights, recovery_state = Weights.of(name, weight, bias), self._failover.recovery_state
        copy = recovery_state.copy_to_keep(weights, keep_weights)
        [layer] = self._failover.binding.send(new_request, [weights.item()])
        return self._linear(recovery_state.made(layer, copy), framework_of(weight, name))

    @recovering
    def layer(self, name: str, *, keep_weights: bool = True) -> Linear:
        """Finds a layer that any holder of the session made.

        `keep_weights` is as in `linear`, for the weights that this holder sets in another's layer.
        """
        info = self._failover.recovery_state.find(self._failover.binding, name, keep_weights)
        return self._linear(info, NUMPY)

    def block(self, *parts: Part) -> Block:
        """Chains this session's layers, norms and SwiGLUs, to run in one round trip each way."""
        return Block(self._failover, parts)

    def experts(self, gate_up: Linear, down: Linear, activation: str = "silu") -> Experts:
        """Joins two stacks, with one recipe and the same options, into a mixture of experts.

        Args:
            gate_up: Of [experts, 2 * hidden, width]. An expert's rows hold its gate first.
            down: Of [experts, width, hidden].
            activation: "silu", "gelu" or "gelu_tanh".
        """
        return Experts(self._failover, gate_up, down, activation)

    def set_weights(self, updates: Mapping[Linear, Sequence[Any]]) -> None:
        """Sets many layers' weights in one call, or as few as their size allows.

        Each value holds the arguments of `Linear.set_weights`, as in `(weight, bias)`.
        """
        for layer in updates:
            if layer.session_id != self.id:
                raise InvalidArgumentError(f'layer "{layer.name}" belongs to another session')
        self._failover.run(set_all_weights, self._failover, updates)

    def drop_handles(self) -> int:
        """Frees what every holder's forward passes have kept; returns the count of handles."""
        dropped: int = self._failover.call(layer_pb2.DropHandlesRequest(all=True)).dropped
        return dropped

    def layers(self) -> dict[str, LayerInfo]:
        """Those that the server has now, without any that are lost until their weights are set."""
        return {layer.name: layer_info(layer) for layer in self._get().layers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict()`, in a new session with a new `id` and no layers.

        The old session is closed. No other call of this object may be under way.
        """
        failover, link = self._failover, self._link
        request = session_pb2.ImportSessionRequest(
            state=scaling_state.from_dict(state),
            lease_seconds=failover.session.lease_seconds,
            label=failover.session.label,
            device=failover.session.device,
        )
        scope = Scope(current_scope().expiry + _DELETE_SECONDS, None)
        go_on = partial(scope.run, self._go_on_in, request.state)
        if link:
            all_or_nothing(lambda: go_on(*load_state(failover, link, request)))
        else:
            opened = open_session(failover.servers, request, failover.binding.server)
            all_or_nothing(lambda: go_on(*opened))

    def _go_on_in(
        self, state: session_pb2.SessionState, server: Server | None, session: session_pb2.Session
    ) -> None:
        """A deadline or an absent server only skips its calls, so neither stops it halfway."""
        failover, link = self._failover, self._link
        with contextlib.suppress(DeadlineExceededError):
            self._leave()
        failover.replace(server or failover.binding.server, session)
        self._handles.clear()
        seen = [(slot.name, slot.format, slot.open_amax) for slot in state.slots]
        failover.ledger.record(session.step, seen)
        if server is None:
            failover.displace("no server has answered since the state was loaded")
        if link:
            link.start(scaling_state.to_dict(state))
        if self._keep_alive:
            failover.keep_alive(self)
        if self._backs_up:
            # The next pass tries again.
            with contextlib.suppress(DeadlineExceededError, UnavailableError):
                self._back_up()

    def detach(self) -> None:
        """Stops renewing the lease, and leaves the session to its other holders."""
        if self._link:
            self._link.close()
        self._failover.leave(session_ends=False)

    def delete(self) -> None:
        """Ends the session for every holder. It does not wait for a server that is away."""
        if self._link is None:
            self._failover.delete()
            return
        self._link.close()
        try:
            with deadline(_DELETE_SECONDS):
                self._failover.delete()
        except DeadlineExceededError:
            raise UnavailableError(f"the server at {self.address} did not answer") from None

    def close(self) -> None:
        """Deletes a session that this object opened, and detaches from any other."""
        try:
            if self._before_close:
                all_or_nothing(self._run_before_close)
        finally:
            # It is still set if Ctrl-C came first, and then it needs the session in a later close.
            if self._before_close is None:
                self._leave()

    def _run_before_close(self) -> None:
        before_close, self._before_close = self._before_close, None
        if before_close:
            before_close(self)

    def _leave(self) -> None:
        if self._failover.owned:
            # Each of these means that the session is gone, or is left to expire.
            with contextlib.suppress(NotFoundError, UnavailableError, ClosedError):
                self.delete()
        self.detach()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        """After an exception the session stays open, so that a handler can save its state."""
        if raised is None:
            self.close()

    def __repr__(self) -> str:
        step = self._link.last_known_step if self._link else self._failover.ledger.step
        return f"<fp8d.Session {self.id} at step {step}>"

    def _linear(self, info: LayerInfo, framework: Framework) -> Linear:
        handles = self._failover.recovery_state.new_handles(f'layer "{info.name}"')
        return Linear(self._failover, self._handles.setdefault(info.name, handles), info, framework)


def _scaling(name: str | None) -> Any:
    return None if name is None else SCALINGS.number(name)
