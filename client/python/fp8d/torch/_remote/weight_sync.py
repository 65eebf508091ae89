"""Keeps the server's copy of a module's weights current."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import fp8d
from fp8d.torch._equivalence.operands import why_unusable
from fp8d.torch._ranks import is_sharded
from fp8d.torch._steps import delayed_operands

if TYPE_CHECKING:
    from fp8d.torch._binding.binding import Binding

# A weight as [N, K], a bias, and the scale of a weight that is FP8 already.
Weights = tuple[Tensor, Tensor | None, float | None]


class WeightSync:
    """One module's layer on the server, which is made at its first use.

    No counter shows every write to a tensor. So it keeps a copy of what it sent last, and each
    pass compares its weights with that.

    Attributes:
        weight_id: The server's name for what it sent last, which shows another holder's write.
    """

    def __init__(self, binding: Binding, session: fp8d.Session) -> None:
        self._binding, self.session = binding, session
        self._layer: fp8d.Linear | None = None
        self._sent: Weights | None = None
        self.weight_id = 0
        # The session's id and step when the layer was last used or sent.
        self._checked = ("", 0)

    def forget(self) -> None:
        """The weights go up at their next use."""
        self._sent = None

    def close(self) -> None:
        """Frees the layer on the server, if that can be reached."""
        if self._layer is not None:
            with contextlib.suppress(fp8d.Error):
                self._layer.close()

    @property
    def sample_every(self) -> int:
        return self._binding.group.sample_every

    @staticmethod
    def layers(wanted: Mapping[WeightSync, tuple[Tensor, Tensor | None]]) -> list[fp8d.Linear]:
        """Of one group, with these weights. If any must go up, all others that must go too."""
        own = {sync: sync._checked_weights(*weights) for sync, weights in wanted.items()}
        if batch := [(s, weights) for s, weights in own.items() if s._is_behind(weights)]:
            first = batch[0][0]
            others = (
                b.weight_sync for b in first._binding.group.bindings.values() if b.weight_sync
            )
            at_hand = [(s, w) for s in others if s not in own and (w := s._weights_at_hand())]
            first._send([*batch, *((s, w) for s, w in at_hand if s._is_behind(w))])
        return [sync._layer for sync in wanted if sync._layer]

    def _checked_weights(self, weight: Tensor, bias: Tensor | None) -> Weights:
        if cause := self._why_unusable(weight):
            raise fp8d.InvalidArgumentError(f'layer "{self._binding.name}": {cause}')
        return self._to_send(weight, bias)

    def _why_unusable(self, weight: Tensor) -> str | None:
        return why_unusable(weight) if self._binding.gather is None or is_sharded(weight) else None

    def _to_send(self, weight: Tensor, bias: Tensor | None) -> Weights:
        if (gather := self._binding.gather) is None:
            return weight, bias, None
        payload, scale = gather.whole()
        return payload.t() if self._binding.transposed else payload, bias, scale

    def _weights_at_hand(self) -> Weights | None:
        """Layers that are not in use are never made, and only plain parameters are always whole."""
        parameters = self._binding.module._parameters
        weight = parameters.get("weight")
        if self._checked[0] != self.session.id or weight is None or "bias" not in parameters:
            return None
        if weight.is_meta or self._why_unusable(weight):
            return None
        return self._to_send(weight.t() if self._binding.transposed else weight, parameters["bias"])

    def _is_behind(self, weights: Weights) -> bool:
        now = self.session.id, self.session.step_number
        if now != self._checked:
            self._begin_step()
            self._checked = now
        return self._sent is None or not all(map(_same, weights, self._sent))

    def _begin_step(self) -> None:
        """A new session lacks the layer, and a weight that is frozen or thawed needs a new one."""
        if self._checked[0] != self.session.id:
            self._layer = self._sent = None
        elif self._layer is not None:
            delayed = self._layer.info.weight_scaling == "delayed"
            if delayed != self._delays_weight():
                self._sent = None

    def _delays_weight(self) -> bool:
        binding = self._binding
        weight = binding.module._parameters.get("weight")
        is_frozen = weight is not None and not weight.requires_grad
        return (
            "weight" in delayed_operands(binding.options) and not is_frozen and not binding.gather
        )

    def _send(self, batch: Sequence[tuple[WeightSync, Weights]]) -> None:
        updates = {}
        for sync, weights in batch:
            sync.forget()  # In case the upload is interrupted.
            if not sync._make_layer(weights) and sync._layer:
                updates[sync._layer] = weights
        self.session.set_weights(updates)
        for sync, (weight, bias, scale) in batch:
            sync.weight_id = self.session._failover.recovery_state.weight_id(sync._binding.name)
            sync._sent = weight.detach().clone(), _copy(bias), scale

    def _make_layer(self, weights: Weights) -> bool:
        """Makes it anew unless it suits the weights, and returns whether it has them now."""
        weight, bias, scale = weights
        name, delays = self._binding.name, self._delays_weight()
        if self._layer is not None:
            info = self._layer.info
            form = (
                info.out_features,
                info.in_features,
                info.has_bias,
                info.weight_scaling == "delayed",
            )
            if form == (*weight.shape, bias is not None, delays):
                return False
        made = self._binding.group.made_on_server
        if made.get(name) == self.session.id:  # Perhaps by a module that has been replaced.
            with contextlib.suppress(fp8d.NotFoundError, fp8d.LostError):
                (self._layer or self.session.layer(name)).close()
        self.session._back_up()
        self._layer, made[name] = None, self.session.id
        options: dict[str, Any] = dict(self._binding.options)
        if "weight" in delayed_operands(options) and not delays:
            options["weight_scaling"] = "dynamic"
        if scale is not None:  # This sets the type in which the server holds the payload's values.
            weight = weight.to(self._binding.module.get_parameter("weight").dtype)
        self._layer = self.session.linear(name, weight, bias, keep_weights=False, **options)
        return scale is None


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone()


def _same(ours: object, theirs: object) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return not isinstance(ours, Tensor) and not isinstance(theirs, Tensor) and ours == theirs
    if (ours.dtype, ours.device) != (theirs.dtype, theirs.device):
        return False
    integer = getattr(torch, f"int{8 * ours.element_size()}")
    return torch.equal(ours.detach().resolve_neg().view(integer), theirs.view(integer))
