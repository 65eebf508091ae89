"""Makes an optimizer's step the step of the scaling state, on every rank."""

from __future__ import annotations

import json
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import distributed, nn
from torch.optim import Optimizer

import fp8d
from fp8d.torch import _ranks
from fp8d.torch._binding.group import LayerGroup
from fp8d.torch._fsdp import gather
from fp8d.torch._modules.converted import bindings_in
from fp8d.torch._modules.norm_mlp import fuse_blocks
from fp8d.torch._steps import OPERANDS, OPTIMIZER_KEY, was_skipped

_FORMAT_VERSION = 1


def tie(
    session: fp8d.Session | nn.Module, optimizer: Optimizer, *, group: _ranks.Group = None
) -> Tie:
    """Commits the scaling step after each of the optimizer's. Of several, tie the last.

    `session` is a session, or a converted model. The tie replaces its earlier one. Under
    torch.distributed every rank of `group`, by default all, must call it.
    """
    return Tie(session, optimizer, group)


def precompute_scales(session: fp8d.Session | nn.Module) -> None:
    """Finds the scale of every changed weight that is all-gathered in FP8.

    It takes one all-reduce for each group of ranks that weights are sharded over, so all ranks
    must call it together. A tie does so after each step, and an all-gather if need be.
    """
    for layers in _groups_of(session):
        gather.precompute(layers)


class Tie:
    """Made by `tie`. It saves and loads the scaling state, as its optimizer then does too."""

    def __init__(
        self, session: fp8d.Session | nn.Module, optimizer: Optimizer, group: _ranks.Group
    ) -> None:
        # The wrappers of accelerate and Lightning have no hooks of their own.
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner
        self._layers, self._ranks = _one_group_of(session), group
        self._session = self._layers.session  # The group does not keep it alive.
        self._reduces = (
            distributed.is_available()
            and distributed.is_initialized()
            and distributed.get_world_size(group) > 1
        )
        if self._reduces and self._session:
            self._leave_shared_session(self._session)
        self._take_loaded_state(optimizer)
        self._layers.remove_tie()
        self._layers.tie = weakref.ref(self)
        self._hooks = [
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_state_dict_post_hook(self._add_state),
            optimizer.register_load_state_dict_post_hook(self._take_loaded_state),
        ]

    def step(self) -> None:
        """What follows the optimizer's step: reduces the amaxes, commits, and scales FP8 shards."""
        reduces = self._reduces and not _ranks.may_have_joined()
        self._layers.commit(self._layers.reduce_amaxes(self._ranks) if reduces else {})
        gather.precompute(self._layers)

    def state_dict(self) -> dict[str, Any]:
        """Its keys never vary, as torch.distributed.checkpoint loads only those that it finds."""
        return {"format_version": _FORMAT_VERSION, "session": json.dumps(self._layers.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved state. A session does so as in `Session.load_state_dict`."""
        if (version := state.get("format_version", _FORMAT_VERSION)) != _FORMAT_VERSION:
            raise fp8d.InvalidArgumentError(
                f"the scaling state has format version {version}, but this fp8d reads "
                f"{_FORMAT_VERSION}; load it with the release that saved it"
            )
        try:
            saved = json.loads(state["session"])
        except (KeyError, TypeError, ValueError) as error:
            raise fp8d.InvalidArgumentError(
                f"the scaling state is malformed ({error!r}); use Tie.state_dict()'s"
            ) from None
        self._layers.load_state_dict(saved)
        theirs, ours = list(saved["slots"]), self._layers.slots
        if theirs and ours and set(theirs).isdisjoint(ours):
            warnings.warn(
                f"the scaling state has slots such as {theirs[0]!r}, but the model has "
                f"{ours[0]!r}, so its histories start again; convert the same module with the same "
                "prefix",
                stacklevel=2,
            )

    def remove(self) -> None:
        """Leaves the optimizer's later steps, and its state, alone."""
        for hook in self._hooks:
            hook.remove()

    def _share_open_amaxes(self) -> None:
        """Lets one rank save the local layers' amaxes for all, in a step that is not committed.

        The run is the same with and without it, since the commit takes the largest anyway.
        """
        if self._reduces and not _ranks.may_have_joined():
            self._layers.reduce_amaxes(self._ranks)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not was_skipped(optimizer):
            self.step()

    def _add_state(self, _: Optimizer, state: dict[str, Any]) -> None:
        # Once all layers have moved to another session, this one's state is stale.
        if self._layers.bindings or not self._layers.slots:
            state["param_groups"][0][OPTIMIZER_KEY] = json.dumps(self.state_dict())

    def _take_loaded_state(self, optimizer: Optimizer) -> None:
        text = optimizer.param_groups[0].pop(OPTIMIZER_KEY, None)
        # accelerate saves and loads an optimizer to move it, which must not cost a session its id.
        if text is not None and (state := json.loads(text)) != self.state_dict():
            self.load_state_dict(state)

    def _leave_shared_session(self, session: fp8d.Session) -> None:
        """Ranks cannot share layers: one's upload would make another's passes stale."""
        # Exported before the ranks meet, since afterwards the session's owner deletes it.
        state = session.state_dict()
        ids: list[str | None] = [None] * distributed.get_world_size(self._ranks)
        distributed.all_gather_object(ids, session.id, self._ranks)
        if ids.count(session.id) > 1:
            session.load_state_dict(state)


def _groups_of(given: fp8d.Session | nn.Module) -> list[LayerGroup]:
    if isinstance(given, fp8d.Session):
        return [LayerGroup.of(given)]
    if not isinstance(given, nn.Module):
        raise fp8d.InvalidArgumentError(
            f"expected a session or a converted model, not a {type(given).__name__}"
        )
    if groups := list(dict.fromkeys(binding.group for binding in bindings_in(given).values())):
        return groups
    raise fp8d.InvalidArgumentError(
        "the model has no converted layer; call fp8d.torch.convert on it first"
    )


def _one_group_of(given: fp8d.Session | nn.Module) -> LayerGroup:
    """Parts of a model that were converted apart are joined, and keep their histories."""
    groups = _groups_of(given)
    if len(groups) == 1 or not isinstance(given, nn.Module):
        return groups[0]
    if any(group.session for group in groups):
        raise fp8d.InvalidArgumentError(
            "the model's layers are not all of one session; tie each session by itself"
        )
    states = {group: group.state_dict() for group in groups}
    bindings = bindings_in(given)
    slots = {
        f"{name}{layer.removeprefix(binding.name)}/{operand}": slot
        for name, binding in bindings.items()
        for layer in binding.layers
        for operand in OPERANDS
        if (slot := states[binding.group]["slots"].get(f"{layer}/{operand}"))
    }
    joined = LayerGroup(None)
    joined.load_state_dict(states[groups[0]] | {"checksum": None, "slots": slots})
    joined.local_scaling().add_layers({name: b.experts for name, b in bindings.items()})
    for name, binding in bindings.items():
        del binding.group.bindings[binding.name]
        binding.enter(joined, name, replay=False)
        binding.prepare()
    joined.add(bindings)
    joined.models.add(given)
    for group in groups:
        if not group.bindings:
            group.remove_tie()
    fuse_blocks(given, "")
    return joined
