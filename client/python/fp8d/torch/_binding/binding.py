"""What `convert` makes of a layer or a block: the ways in which its kernels can run."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

import fp8d
from fp8d.torch._binding import freezer
from fp8d.torch._binding.group import LayerGroup
from fp8d.torch._equivalence.operands import unsupported_feature
from fp8d.torch._local import engine
from fp8d.torch._remote import ops
from fp8d.torch._remote.runner import BlockRunner, LinearRunner, Runner
from fp8d.torch._remote.weight_sync import WeightSync
from fp8d.torch._steps import layers_by_table

if TYPE_CHECKING:
    from fp8d.torch._fsdp.gather import Gather
    from fp8d.torch._local.runner import LocalRunner


class SlowPathWarning(RuntimeWarning):
    """Layers on a GPU run on the server, since the engine cannot run them in this process."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _engine_takes(gpu: int) -> bool:
    return _check_gpu(gpu)


@functools.cache
def _check_gpu(gpu: int) -> bool:
    try:
        engine.open_device(torch.device("cuda", gpu))
    except fp8d.FailedPreconditionError as cause:
        warnings.warn(
            f"fp8d.torch takes the slow path, a round trip to the server for each pass, because "
            f'{cause}. Give convert where="server" to choose that path yourself',
            SlowPathWarning,
            stacklevel=1,
        )
        return False
    return True


class Runners:
    """A module's ways to run. With `where="auto"` and a session, each call's device decides."""

    group: LayerGroup

    def __init__(self, where: str) -> None:
        self.where, self.label = where, ""
        self.local: LocalRunner | None = None
        self.remote: Runner | None = None

    def __deepcopy__(self, _: object) -> None:
        """A copy of a model is plain PyTorch."""
        return

    def __reduce__(self) -> NoReturn:
        raise fp8d.InvalidArgumentError(
            f"{self.label} is converted, so its module cannot be pickled; "
            "save its state_dict(), or a copy.deepcopy() of it"
        )

    def runs_locally(self, device: torch.device) -> bool:
        if self.where != "auto":
            return self.where == "local"
        return device.type == "cuda" and _engine_takes(device.index)

    def call(
        self,
        x: Tensor,
        parameters: Sequence[Tensor | None],
        dtype: torch.dtype,
        training: bool,
    ) -> Tensor:
        """`parameters` has each layer's `operands()`, and each norm's weight and None."""
        if feature := unsupported_feature():
            raise fp8d.InvalidArgumentError(
                f"{self.label}: {feature} not supported; use a copy.deepcopy() of the model, which "
                "is plain"
            )
        if self.group.has_left_server and not torch.compiler.is_compiling():
            self.group.has_left_server = False
            warnings.warn(
                f"{self.label} and the other layers of its session now run in this process, since "
                "the session is closed",
                RuntimeWarning,
                stacklevel=1,
            )
        if self.where == "local" or self.runs_locally(x.device):
            assert self.local is not None
            y: Tensor = self.local.call(x, parameters, dtype, training)
            return y
        assert self.remote is not None
        given = [parameter for parameter in parameters if parameter is not None]
        features = [parameter for parameter in given if parameter.ndim == 2][-1].shape[0]
        return ops.call(self.remote, x, given, features, dtype, training)


class Binding(Runners):
    """A layer's. It lives as long as its module.

    Attributes:
        options: The arguments of `Session.linear`.
        transposed: Whether the module holds its weight as [K, N].
        weight_sync: Set if it may run on the server.
        gather: Set if FSDP2 all-gathers the weight in FP8.
        fuses: Whether it may run in one block with its neighbours.
        local_options: `options` in the engine's terms, if it may run in this process.
        was_remote: Whether it ran on the server until its session closed. It then stays out of a
            transformer layer's blocks, which would change its bits.
        freezes: Whether it was converted with `frozen="fp8"`.
        weight_names: Of the parameters that are multiplied in FP8.
        experts: How many the module has; 0 for a linear layer.
        to_freeze: By name, the id of each weight that is to be frozen once it needs no gradient.
        blocks: The runners of the fused blocks in which it is the first layer.
    """

    name: str
    local_options: Hashable

    def __init__(
        self, module: nn.Module, options: Mapping[str, Any], where: str, fuses: bool
    ) -> None:
        super().__init__(where)
        # With no cycle, deleting a model frees its weights at once.
        self._module, self.options, self.fuses = weakref.ref(module), options, fuses
        self.transposed = not isinstance(module, nn.Linear)
        self.blocks: dict[Hashable, LocalRunner] = {}
        self.session: fp8d.Session | None = None
        self.weight_sync: WeightSync | None = None
        self.gather: Gather | None = None
        self.freezes = self.was_remote = False
        self.weight_names: Sequence[str] = ("weight",)
        self.experts = 0
        self.to_freeze: dict[str, int] = {}

    @property
    def module(self) -> nn.Module:
        """An empty one once the layer is gone, since a cycle may keep this a little longer."""
        module = self._module()
        return nn.Module() if module is None else module

    @property
    def device(self) -> torch.device:
        """A parametrized weight would have to be computed, so any parameter stands for it."""
        return next(self.module.parameters(), _NOWHERE).device

    @property
    def layers(self) -> list[str]:
        """The names that its slots start with."""
        return [each for own in layers_by_table(self.name, self.experts).values() for each in own]

    def enter(self, group: LayerGroup, name: str, replay: bool) -> None:
        """`name` has its rows in the group's scaling, if that is to run it."""
        self.group, self.session, self.name = group, group.session, name
        self.label = f'layer "{name}"'
        if self.where != "server" and group.scaling:
            from fp8d.torch._local.runner import LocalRunner, engine_options

            self.local_options = engine_options(self.options)
            part = "layer", self.local_options
            self.local = LocalRunner(self.label, group.scaling, [name], [part])
        if self.where != "local" and self.session:
            self.weight_sync = WeightSync(self, self.session)
            self.remote = LinearRunner(self.label, [self.weight_sync], replay)

    def leave(self, for_good: bool = True) -> None:
        """Unless `for_good`, another binding of the group is about to take its name."""
        del self.group.bindings[self.name]
        if self.local:
            self.local.scaling.forget_samples(self.name, self.experts)
        if for_good and not self.group.bindings and self.group.session is None:
            self.group.remove_tie()  # Its checkpoints would look current, and be stale.

    def prepare(self) -> None:
        """Does now what would make the first pass on the weight's device wait."""
        device = self.device
        if self.local and device.type != "meta" and self.runs_locally(device):
            self.local.scaling.start()
            if device.type == "cuda":
                self.local.scaling.tables.add_device(device)
            freezer.settle(self)

    def mark_changed(self) -> None:
        if self.weight_sync:
            self.weight_sync.forget()
        if self.gather:
            self.gather.reset()


_NOWHERE = torch.empty(0, device="meta")


class BlockBinding(Runners):
    """A NormMLP's, whose two layers have the same group and the same `where`."""

    def __init__(
        self, name: str, gate_up: Binding, down: Binding, epsilons: Sequence[float]
    ) -> None:
        super().__init__(gate_up.where)
        self.label, self.epsilons = f'block "{name}"', list(epsilons)
        self.gate_up, self.down, self.group = gate_up, down, gate_up.group
        if gate_up.weight_sync and down.weight_sync and gate_up.remote and down.remote:
            replays = gate_up.remote.replays or down.remote.replays
            self.remote = BlockRunner(
                self.label, [gate_up.weight_sync, down.weight_sync], replays, epsilons
            )
        if gate_up.local and down.local:
            from fp8d.torch._local.runner import LocalRunner

            first, *last = epsilons
            parts = [
                ("norm", "rms_norm", first, None),
                ("layer", gate_up.local_options),
                ("swiglu",),
                ("layer", down.local_options),
                *(("norm", "rms_norm", eps, 0) for eps in last),
            ]
            names = gate_up.name, down.name
            self.local = LocalRunner(self.label, gate_up.local.scaling, names, parts)
