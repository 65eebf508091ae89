"""What one holder has in a session that no server stores: layers, passes and gradient sums."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from fp8d._backoff import Backoff
from fp8d._enums import RECIPES, SCALINGS
from fp8d._errors import REFUSALS, AlreadyExistsError, LostError, NotFoundError, UnavailableError
from fp8d._handles import Handles
from fp8d._info import LayerInfo
from fp8d._items import Weights
from fp8d._tensors import HostTensor, float_type
from fp8d._transport import Transport
from fp8d.v1 import layer_pb2, run_pb2, session_pb2

# For the holder that has a layer's weights to make it again.
_OTHER_HOLDER_SECONDS = 10.0


@dataclass(slots=True)
class _Layer:
    info: LayerInfo
    # Whether this holder has made it or set its weights.
    written: bool = False
    # Whether to have a copy.
    keep: bool = False
    copy: Weights | None = None


class Holdings:
    """Its methods run within `Home.run`, except for `restore`, which runs alone.

    Attributes:
        lost_layers, lost_sums: By the layers' names. While they are empty, nothing needs a check.
        sums: The layers that this holder has accumulated gradients in since it last fetched them.
    """

    def __init__(self, reconnect: float) -> None:
        self._reconnect = reconnect
        self._layers: dict[str, _Layer] = {}
        self._lock = threading.Lock()
        self._handles: weakref.WeakSet[Handles] = weakref.WeakSet()
        self.lost_layers: set[str] = set()
        self.lost_sums: set[str] = set()
        self.sums: set[str] = set()

    def new_handles(self, owner: str, stages: int) -> Handles:
        handles = Handles(owner, stages)
        with self._lock:
            self._handles.add(handles)
        return handles

    def copy_to_keep(self, weights: Weights, keep: bool | None = None) -> Weights | None:
        """Taken before the call that sets them, so that a lack of memory changes nothing."""
        if keep is None:
            keep = (layer := self._layers.get(weights.layer)) is not None and layer.keep
        return weights.copy() if keep and self._reconnect else None

    def found(self, info: LayerInfo) -> None:
        self._layers.setdefault(info.name, _Layer(info))

    def made(self, info: LayerInfo, copy: Weights | None) -> None:
        self._layers[info.name] = _Layer(info, written=True, keep=copy is not None, copy=copy)
        self.lost_layers.discard(info.name)
        self.sums.discard(info.name)

    def updated(self, info: LayerInfo, copy: Weights | None) -> None:
        layer = self._layers.setdefault(info.name, _Layer(info))
        layer.info, layer.written = info, True
        if copy and layer.copy:
            layer.copy = copy.over(layer.copy)

    def deleted(self, name: str) -> None:
        self._layers.pop(name, None)
        for names in (self.lost_layers, self.lost_sums, self.sums):
            names.discard(name)

    def restore(self, transport: Transport) -> None:
        """At a server that has none of it."""
        self.lost_sums |= self.sums
        self.sums.clear()
        for handles in self._all_handles():
            handles.lose()
        self.lost_layers.update(self._layers)
        for name, layer in self._layers.items():
            if layer.copy:
                # The layer's next use tries again, and reports the cause.
                with contextlib.suppress(*REFUSALS):
                    self._make(transport, name, layer.copy)

    def need_layers(self, transport: Transport, names: Iterable[str]) -> None:
        """Raises LostError for a layer that no holder has made again."""
        for name in self.lost_layers.intersection(names):
            layer = self._layers[name]
            if layer.copy:
                self._make(transport, name, layer.copy)
            else:
                self._find(transport, name, 0 if layer.written else _OTHER_HOLDER_SECONDS)

    def need_layer_for(self, transport: Transport, weights: Weights) -> None:
        """Makes a lost layer from these, if they are all that it has."""
        if (name := weights.layer) in self.lost_layers:
            if weights.weight and (weights.bias or not self._layers[name].info.has_bias):
                self._make(transport, name, weights)
            self.need_layers(transport, [name])

    def need_sums(self, names: Iterable[str]) -> None:
        for name in self.lost_sums.intersection(names):
            raise LostError(
                f'layer "{name}": its accumulated gradients were lost with the server; call '
                "restart_step() and repeat the step"
            )

    def discard_step(self, transport: Transport) -> None:
        """Frees the holder's passes and sums, and forgets those that were lost."""
        for handles in self._all_handles():
            if names := [on for name in handles.names() for on in handles.on_server(name)]:
                transport.call(layer_pb2.DropHandlesRequest(handles=names))
            for name in handles.names():
                handles.forget(name)
        for layer in self.sums.copy():
            run = run_pb2.RunRequest()
            fetch = run.operations.add().fetch_gradients
            fetch.layer, fetch.grad_weight_to.temporary = layer, "unwanted"
            with contextlib.suppress(NotFoundError):
                transport.call(run)
            self.sums.discard(layer)
        self.lost_sums.clear()

    def _all_handles(self) -> list[Handles]:
        with self._lock:
            return list(self._handles)

    def _make(self, transport: Transport, name: str, weights: Weights) -> None:
        info, first = self._layers[name].info, weights
        if weights.scale is not None:
            # A layer cannot be made from a payload.
            dtype, shape = float_type(info.weight_dtype), (info.out_features, info.in_features)
            first = Weights(name, HostTensor(dtype, np.zeros(shape, dtype.storage)), weights.bias)
        with contextlib.suppress(AlreadyExistsError):
            transport.send(partial(_create_request, info), [first])
        if first is not weights:
            transport.send(partial(layer_pb2.SetWeightsRequest, layer=name), [weights])
        self.lost_layers.discard(name)

    def _find(self, transport: Transport, name: str, seconds: float) -> None:
        backoff = Backoff(min(seconds, self._reconnect))
        request = session_pb2.GetSessionRequest()
        while all(layer.name != name for layer in transport.call(request).layers):
            try:
                backoff.await_server(f'layer "{name}" has not been made again')
            except UnavailableError:
                raise LostError(
                    f'layer "{name}" was lost with the server, and this holder keeps no copy of '
                    "its weights; set them again"
                ) from None
        self.lost_layers.discard(name)


def _create_request(info: LayerInfo) -> layer_pb2.CreateLayerRequest:
    options = layer_pb2.LayerOptions(
        input_scaling=SCALINGS.number(info.input_scaling),
        weight_scaling=SCALINGS.number(info.weight_scaling),
        grad_output_scaling=SCALINGS.number(info.grad_output_scaling),
        fast_output=info.fast_output,
        fast_grad_input=info.fast_grad_input,
        fast_grad_weight=info.fast_grad_weight,
    )
    recipe = RECIPES.number(info.recipe)
    return layer_pb2.CreateLayerRequest(name=info.name, recipe=recipe, options=options)
