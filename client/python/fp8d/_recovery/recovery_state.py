"""What one holder has in a session that no server stores: layers, passes and gradient sums."""

from __future__ import annotations

import contextlib
import secrets
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

from fp8d._errors import (
    REFUSALS,
    AlreadyExistsError,
    DisplacedError,
    LostError,
    NoLayerError,
    NotFoundError,
    StaleWeightsError,
    StepLostError,
    UnavailableError,
)
from fp8d._info import LayerInfo, layer_info
from fp8d._recovery.handles import Handles
from fp8d._recovery.weights import Weights
from fp8d._transport.retry_budget import RetryBudget
from fp8d._transport.server_binding import ServerBinding
from fp8d.v1 import layer_pb2, session_pb2

# For the holder that has a layer's weights to make it again.
_OTHER_HOLDER_SECONDS = 10.0


@dataclass(slots=True)
class _Layer:
    # With the weights that this holder last set or saw. It is a copy, which holds no response.
    info: layer_pb2.Layer
    # Whether it set them, or may have, so that no other holder has a copy.
    written: bool = False
    # Whether to have a copy.
    keep: bool = False
    # Of those weights. The server takes it back only if nobody has set newer ones.
    copy: Weights | None = None

    def is_all(self, weights: Weights) -> bool:
        return bool(weights.weight and (weights.bias or not self.info.has_bias))


class RecoveryState:
    """Its methods run within `Failover.run`, or while it finds a server and nothing else runs.

    Attributes:
        lost_layers, lost_sums: By the layers' names. Lost sums have the server's message, if any.
        sums: The layers that this holder has accumulated gradients in since it last fetched them.
        counts: By layer, the nonfinite, clipped and recast counts of its last pass, or its block's.
    """

    def __init__(self, reconnect: float) -> None:
        self._reconnect = reconnect
        self._layers: dict[str, _Layer] = {}
        self._lock = threading.Lock()
        self._handles: weakref.WeakSet[Handles] = weakref.WeakSet()
        self.lost_layers: set[str] = set()
        self.lost_sums: dict[str, str | None] = {}
        self.sums: set[str] = set()
        self.counts: dict[str, tuple[int, int, int]] = {}

    def new_handles(self, owner: str) -> Handles:
        handles = Handles(owner)
        with self._lock:
            self._handles.add(handles)
        return handles

    def copy_to_keep(self, weights: Weights, keep: bool | None = None) -> Weights | None:
        """Taken before the call that sets them, so that a lack of memory changes nothing."""
        if keep is None:
            keep = (layer := self._layers.get(weights.layer)) is not None and layer.keep
        return weights.copy() if keep and self._reconnect else None

    def find(self, binding: ServerBinding, name: str, keep: bool) -> LayerInfo:
        """A layer that any holder made. `keep` applies if this holder does not know it yet."""
        self.need_layers(binding, [name])
        layer = self._await_layer(binding, name)
        self._layers.setdefault(name, _Layer(deepcopy(layer), keep=keep))
        return layer_info(layer)

    def made(self, layer: layer_pb2.Layer, copy: Weights | None) -> LayerInfo:
        self._layers[layer.name] = _Layer(deepcopy(layer), True, copy is not None, copy)
        self.lost_layers.discard(layer.name)
        self.sums.discard(layer.name)
        return layer_info(layer)

    @contextlib.contextmanager
    def setting(self, binding: ServerBinding, weights: Sequence[Weights]) -> Iterator[None]:
        """Around the calls that set these weights, and `updated`."""
        if lost := [each for each in weights if each.layer in self.lost_layers]:
            self._replace_lost(binding, lost)
        try:
            yield
        except BaseException as error:
            refused = len(weights) == 1 and isinstance(error, REFUSALS)
            if not refused and not isinstance(error, DisplacedError):
                # The server may have taken any of them. It then refuses the old copy by its id.
                for each in weights:
                    if layer := self._layers.get(each.layer):
                        layer.copy = layer.copy if layer.info.weight_id else None
                        layer.written = True
            raise

    def updated(self, new: layer_pb2.Layer, copy: Weights | None) -> LayerInfo:
        with self._lock:
            layer = self._layers.setdefault(new.name, _Layer(new))
            if copy and not layer.is_all(copy):
                # Otherwise another holder has set weights since the last copy was made.
                current = layer.copy if new.weight_id in (0, layer.info.weight_id + 1) else None
                copy = current and copy.over(current)
            layer.info, layer.written, layer.copy = deepcopy(new), True, copy
        return layer_info(new)

    def weight_id(self, name: str) -> int:
        return self._layers[name].info.weight_id

    def records(self) -> list[layer_pb2.LayerRecord]:
        """For a session that no server has. Any copy may be old, so none matches these ids."""
        summed = self.sums | set(self.lost_sums)
        return [
            layer_pb2.LayerRecord(
                name=name,
                weight_version=layer.info.weight_version,
                weight_id=secrets.randbits(64) | 1,
                has_sums=name in summed,
            )
            for name, layer in self._layers.items()
        ]

    def deleted(self, name: str) -> None:
        self._layers.pop(name, None)
        self.counts.pop(name, None)
        self.lost_sums.pop(name, None)
        self.lost_layers.discard(name)
        self.sums.discard(name)

    def lose(self) -> None:
        """On coming to a server that has none of it."""
        self.lost_sums |= dict.fromkeys(self.sums)
        self.sums.clear()
        for handles in self._all_handles():
            handles.lose()
        self.lost_layers.update(self._layers)

    def restore(self, binding: ServerBinding) -> None:
        """For the other holders' sake. What fails here is tried again at the layer's next use."""
        for name in self._layers:
            with contextlib.suppress(*REFUSALS):
                self._restore(binding, name)

    def need_layers(self, binding: ServerBinding, names: Iterable[str]) -> None:
        """Makes those that were lost again, or raises LostError."""
        for name in self.lost_layers.intersection(names):
            if not self._restore(binding, name):
                self._await_layer(binding, name)
                self.lost_layers.discard(name)

    def need_sums(self, names: Iterable[str]) -> None:
        for name in self.lost_sums.keys() & names:
            raise StepLostError(
                self.lost_sums[name]
                or f'layer "{name}": its accumulated gradients were lost with the server; call '
                "restart_step() and repeat the step"
            )

    def discard_step(self, binding: ServerBinding) -> None:
        """Frees the holder's passes and sums, and forgets those that were lost."""
        for handles in self._all_handles():
            handles.drop(binding, handles.names())
        for layer in self.sums | set(self.lost_sums):
            # Another holder may have discarded the lost sums, and begun new ones.
            request = layer_pb2.FetchGradientsRequest(
                layer=layer, discard=layer in self.sums, discard_if_lost=True
            )
            with contextlib.suppress(NoLayerError):
                binding.call(request)
            self.sums.discard(layer)
            self.lost_sums.pop(layer, None)

    def _all_handles(self) -> list[Handles]:
        with self._lock:
            return list(self._handles)

    def _restore(self, binding: ServerBinding, name: str) -> bool:
        """From this holder's copy. Returns whether the server has the layer now."""
        layer = self._layers[name]
        if (copy := layer.copy) is None:
            return False
        try:
            binding.send(partial(_restore_request, layer.info, layer.info.weight_id), [copy.item()])
        except AlreadyExistsError:
            pass
        except StaleWeightsError:
            layer.copy = None
            return False
        self.lost_layers.discard(name)
        return True

    def _replace_lost(self, binding: ServerBinding, weights: Sequence[Weights]) -> None:
        """Has the server ready to take these weights for layers that were lost."""
        records = {r.name for r in binding.call(session_pb2.GetSessionRequest()).lost_layers}
        for each in weights:
            layer = self._layers[each.layer]
            # Without a record it is live or deleted, unless its server gave no ids and left none.
            if layer.is_all(each) and (each.layer in records or not layer.info.weight_id):
                with contextlib.suppress(AlreadyExistsError):
                    binding.send(partial(_restore_request, layer.info, 0), [each.item()])
                self.lost_layers.discard(each.layer)
            self.need_layers(binding, [each.layer])

    def _await_layer(self, binding: ServerBinding, name: str) -> layer_pb2.Layer:
        """Gives the holder that has a lost layer's last weights the time to restore it."""
        known = self._layers.get(name)
        budget = RetryBudget(min(_OTHER_HOLDER_SECONDS, self._reconnect))
        while True:
            found: session_pb2.GetSessionResponse = binding.call(session_pb2.GetSessionRequest())
            if layer := next((layer for layer in found.layers if layer.name == name), None):
                return layer
            record = next((record for record in found.lost_layers if record.name == name), None)
            if record is None and (known is None or known.info.weight_id):
                raise NotFoundError(f'the session has no layer "{name}"')
            newest = not record or (known and known.info.weight_version >= record.weight_version)
            if not (known and known.written and newest):
                with contextlib.suppress(UnavailableError):
                    budget.await_server(f'layer "{name}" has not been made again')
                    continue
            raise LostError(
                f'layer "{name}" was lost with the server or the lease, and this holder has no '
                "copy of its last weights; set them again"
            )


def _restore_request(layer: layer_pb2.Layer, weight_id: int) -> layer_pb2.CreateLayerRequest:
    """With 0 for `weight_id`, the weights are new ones."""
    restore = layer_pb2.LayerRestore(weight_id=weight_id, weight_dtype=layer.weight_dtype)
    return layer_pb2.CreateLayerRequest(
        name=layer.name, recipe=layer.recipe, options=layer.options, restore=restore
    )
