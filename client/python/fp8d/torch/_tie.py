"""Makes an optimizer's step the session's step, on every rank."""

from __future__ import annotations

import json
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import distributed

import fp8d
from fp8d.torch._fsdp import precompute_scales
from fp8d.torch._mirror import TIED, mark_updated, mirrors_of, was_skipped
from fp8d.torch._ranks import Group, reduce_max

_FORMAT_VERSION = 1
_TIES: weakref.WeakKeyDictionary[fp8d.Session, weakref.ref[Tie]] = weakref.WeakKeyDictionary()


def tie(session: fp8d.Session, optimizer: torch.optim.Optimizer, *, group: Group = None) -> Tie:
    """Commits the session's step after each of the optimizer's. Of several, tie the last.

    It replaces the session's earlier tie. Under torch.distributed every rank of `group`, by default
    all, must call it.
    """
    return Tie(session, optimizer, group)


class Tie:
    """Made by `tie`. It holds a run's scaling state, to save and load beside the optimizer's."""

    def __init__(
        self, session: fp8d.Session, optimizer: torch.optim.Optimizer, group: Group
    ) -> None:
        self._session, self._group = session, group
        self._reduces = (
            distributed.is_available()
            and distributed.is_initialized()
            and distributed.get_world_size(group) > 1
        )
        if self._reduces:
            self._leave_shared_session()
        if earlier := _TIES.get(session, lambda: None)():
            earlier.remove()
        _TIES[session] = weakref.ref(self)
        self._optimizer = optimizer
        TIED.add(optimizer)
        self._hook = optimizer.register_step_post_hook(self._after_step)

    def step(self) -> None:
        """What follows the optimizer's step: reduces the amaxes, commits, and scales FP8 shards."""
        self._session.step(self._reduced_amaxes() if self._reduces else None)
        precompute_scales(self._session)

    def state_dict(self) -> dict[str, Any]:
        """Its keys never vary, as torch.distributed.checkpoint loads only those that it finds."""
        return {
            "format_version": _FORMAT_VERSION,
            "session": json.dumps(self._session.state_dict()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves the session to the saved state, as `Session.load_state_dict` does."""
        if (version := state.get("format_version")) != _FORMAT_VERSION:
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
        self._session.load_state_dict(saved)

    def remove(self) -> None:
        """Leaves the optimizer's later steps alone."""
        self._hook.remove()
        TIED.discard(self._optimizer)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not was_skipped(optimizer):
            mark_updated(optimizer)
            self.step()

    def _reduced_amaxes(self) -> dict[str, float]:
        # Every slot has its place, since ranks may have used different layers.
        slots = sorted(slot for mirror in mirrors_of(self._session) for slot in mirror.slots)
        if not slots:
            return {}
        seen = self._session.open_amaxes
        amaxes = reduce_max([seen.get(slot, 0.0) for slot in slots], self._group)
        return {slot: amax for slot, amax in zip(slots, amaxes, strict=True) if amax}

    def _leave_shared_session(self) -> None:
        """Ranks cannot share layers: one's upload would make another's passes stale."""
        # Exported before the ranks meet, since afterwards the session's owner deletes it.
        state = self._session.state_dict()
        ids: list[str | None] = [None] * distributed.get_world_size(self._group)
        distributed.all_gather_object(ids, self._session.id, self._group)
        if ids.count(self._session.id) > 1:
            self._session.load_state_dict(state)
