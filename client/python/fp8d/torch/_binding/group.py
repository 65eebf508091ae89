"""The converted layers that share one scaling state, and what advances it."""

from __future__ import annotations

import functools
import itertools
import warnings
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import fp8d
from fp8d.torch import _ranks
from fp8d.torch._steps import OPTIMIZER_KEY, delayed_operands, was_skipped

if TYPE_CHECKING:
    from fp8d.torch._binding.binding import Binding
    from fp8d.torch._local.scaling import LocalScaling

# So many updates with no commit between them mean that nothing will ever make one.
_STUCK_AFTER = 16
_SAMPLE_EVERY = 64
_GROUPS: weakref.WeakSet[LayerGroup] = weakref.WeakSet()
_OF_SESSIONS: weakref.WeakKeyDictionary[fp8d.Session, LayerGroup] = weakref.WeakKeyDictionary()


class LayerGroup:
    """A session's layers, or those of a model that has none.

    Attributes:
        bindings: By name. Each lives as long as its module.
        models: Those that were given to `convert`.
        scaling: Set once any of the layers may run in this process.
        slots: The delayed ones of every layer that it has had, in the same order on all ranks.
        made_on_server: By each name that was given to a layer there, the session's id at that time.
        tie: Its Tie, if it has or had one.
        may_freeze: Whether the next update is to look for weights that need no gradient.
        has_left_server: Whether its layers have come to this process, and have yet to say so.
    """

    def __init__(self, session: fp8d.Session | None) -> None:
        self._session = session and weakref.ref(session)
        self.bindings: weakref.WeakValueDictionary[str, Binding] = weakref.WeakValueDictionary()
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.scaling: LocalScaling | None = None
        self.slots: list[str] = []
        self.made_on_server: dict[str, str] = {}
        self.tie: weakref.ref[Any] | None = None
        self._optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, bool] = (
            weakref.WeakKeyDictionary()
        )
        self._updates = (0, 0)
        self.may_freeze = False
        self._sample_every, self.has_left_server = _SAMPLE_EVERY, False
        _GROUPS.add(self)
        _watch_optimizers()

    @staticmethod
    def of(session: fp8d.Session) -> LayerGroup:
        if session not in _OF_SESSIONS:
            _OF_SESSIONS[session] = LayerGroup(session)
        return _OF_SESSIONS[session]

    @property
    def session(self) -> fp8d.Session | None:
        return self._session() if self._session else None

    @property
    def started_scaling(self) -> LocalScaling | None:
        """Set if the state is in this process."""
        return self.scaling if self.scaling and self.scaling.is_started else None

    def local_scaling(self) -> LocalScaling:
        from fp8d.torch._local.scaling import LocalScaling

        self.scaling = self.scaling or LocalScaling(self.session, self._sample_every)
        return self.scaling

    @property
    def sample_every(self) -> int:
        """One in so many of each layer's passes measures its casts; 0 for none."""
        return self._sample_every

    @sample_every.setter
    def sample_every(self, passes: int) -> None:
        self._sample_every = passes
        if self.scaling:
            self.scaling.sample_every = passes

    def forget_session(self) -> None:
        """The layers go on as those of a model that has none."""
        if session := self.session:
            del _OF_SESSIONS[session]
        self._session, self.made_on_server = None, {}
        if self.scaling:
            self.scaling.forget_session()

    def add(self, bindings: Mapping[str, Binding]) -> None:
        self.bindings.update(bindings)
        slots = (
            f"{layer}/{operand}"
            for binding in bindings.values()
            for operand in delayed_operands(binding.options)
            for layer in binding.layers
        )
        self.slots = sorted({*self.slots, *slots})
        self._optimizers.clear()
        self.may_freeze |= any(binding.freezes for binding in bindings.values())

    def free_name(self, name: str, experts: int) -> str:
        """Parts of a model that are converted apart may repeat a name, as may a replaced layer."""
        names = itertools.chain([name], (f"{name}#{i}" for i in itertools.count(2)))
        free = (name for name in names if name not in self.bindings)
        return next(n for n in free if not self.scaling or self.scaling.can_add(n, experts))

    def remove_tie(self) -> None:
        if self.tie and (tie := self.tie()):
            tie.remove()

    def state_dict(self) -> dict[str, Any]:
        return (self.session or self.local_scaling()).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if session := self.session:
            session.load_state_dict(state)
        else:
            self.local_scaling().load(state)

    def commit(self, amaxes: Mapping[str, float]) -> None:
        """With layers in this process, it waits for neither the GPU nor the server."""
        if session := self.session:
            session._end_step(amaxes)
        else:
            self.local_scaling().commit(amaxes)

    def reduce_amaxes(self, ranks: _ranks.Group) -> dict[str, float]:
        """Takes the largest of each open amax over the ranks, and returns those for `commit`.

        It is the same all-reduce whichever layers a rank has used, and wherever it runs them.
        """
        slots, scaling, session = self.slots, self.started_scaling, self.session
        if not slots:
            return {}
        amaxes = scaling.read_amaxes(slots) if scaling else torch.zeros(len(slots), device="cpu")
        uses_server = scaling is None or not scaling.holds_all(slots, amaxes.device)
        if session and (uses_server or self.made_on_server):
            seen = session.open_amaxes
            amaxes = amaxes.maximum(amaxes.new_tensor([seen.get(slot, 0.0) for slot in slots]))
        on_gpu = any(binding.device.type == "cuda" for binding in self.bindings.values())
        place = amaxes.device if amaxes.is_cuda == on_gpu else "cuda" if on_gpu else "cpu"
        amaxes = _ranks.all_reduce_max(amaxes.float().to(place), ranks).to(amaxes.device)
        if scaling:
            scaling.write_amaxes(slots, amaxes)
        found = zip(slots, amaxes.tolist(), strict=True) if uses_server else ()
        return {slot: amax for slot, amax in found if amax}

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._is_trained_by(optimizer) or was_skipped(optimizer):
            return
        if self.may_freeze:  # A compiled pass cannot.
            self.may_freeze = False
            for binding in self.bindings.values():
                for name, weight in binding.module._parameters.items():
                    if weight is not None and weight.requires_grad:
                        binding.to_freeze.pop(name, None)  # It trains, though it may rest.
                binding.prepare()
        optimizer.param_groups[0].pop(OPTIMIZER_KEY, None)
        if self._session is None and self.tie is None:
            self.commit({})
        elif self.slots:
            self._check_progress()

    def _is_trained_by(self, optimizer: torch.optim.Optimizer) -> bool:
        """Any parameter of the model counts, such as an adapter's."""
        if (known := self._optimizers.get(optimizer)) is None:
            modules = [*self.models, *(binding.module for binding in self.bindings.values())]
            ours = {id(p) for module in modules for p in module.parameters()}
            theirs = (id(p) for group in optimizer.param_groups for p in group["params"])
            known = self._optimizers[optimizer] = not ours.isdisjoint(theirs)
        return known and bool(self.bindings)

    def _check_progress(self) -> None:
        scaling, session = self.started_scaling, self.session
        progress = scaling.commits if scaling else session.step_number if session else 0
        last, updates = self._updates
        self._updates = progress, 1 + updates * (progress == last)
        if self._updates[1] == _STUCK_AFTER:
            warnings.warn(
                f"an optimizer has updated a converted model {_STUCK_AFTER} times, and its delayed "
                "scales have not advanced; call fp8d.torch.tie(model, optimizer)",
                RuntimeWarning,
                stacklevel=1,
            )


@functools.cache
def _watch_optimizers() -> None:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group in list(_GROUPS):
            group.after_update(optimizer)

    register_optimizer_step_post_hook(after_step)
