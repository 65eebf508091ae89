"""Lets a model go on when its session closes."""

from __future__ import annotations

import contextlib

import fp8d
from fp8d.torch._binding.group import LayerGroup
from fp8d.torch._local import engine
from fp8d.torch._modules.norm_mlp import NormMLP, fuse_blocks

_EXPORT_SECONDS = 1.0


def go_on_alone(session: fp8d.Session) -> None:
    """The layers take the scaling state with them, and run in this process.

    Those that cannot, for want of the engine or under `fp8_all_gather` on the server, stay as they
    are, and their next pass raises.
    """
    group = LayerGroup.of(session)
    remote = [b for b in group.bindings.values() if not b.runs_locally(b.device)]
    if not group.bindings or engine.import_fault() or any(binding.gather for binding in remote):
        return
    try:
        for binding in group.bindings.values():
            if binding.device.type != "meta":
                engine.check(binding.device, binding.options["recipe"])
    except fp8d.FailedPreconditionError:
        return
    scaling = group.local_scaling()
    if not scaling.is_started:
        # The guard makes up for the histories of a server that is away.
        with contextlib.suppress(fp8d.Error), fp8d.deadline(_EXPORT_SECONDS):
            scaling.load(session.state_dict())
    group.forget_session()
    scaling.add_layers({name: binding.experts for name, binding in group.bindings.items()})
    for binding in remote:
        binding.was_remote = True
    for name, binding in list(group.bindings.items()):
        binding.where, binding.session, binding.weight_sync = "local", None, None
        if binding.local is None:
            binding.enter(group, name, replay=False)
    for model in group.models:
        for module in model.modules():
            if isinstance(module, NormMLP) and module._binding and module._binding.group is group:
                module._binding = None
        fuse_blocks(model, "")
    group.has_left_server = bool(remote)
