"""The tensors, and the states of PyTorch, in which a converted layer would not be the plain one."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from fp8d.torch._ranks import is_sharded

_PLAIN_FORWARD = nn.Linear.forward
_PROXY = torch._C._TorchDispatchModeKey.PROXY


def why_unusable(tensor: Tensor, is_parameter: bool = True) -> str | None:
    if is_sharded(tensor):
        return (
            "it was given a DTensor; tensor parallelism is not supported, and under FSDP2 the "
            "layer must be called through its sharded parent"
        )
    if hasattr(tensor, "fsdp_pre_all_gather"):
        return (
            "it was converted with fp8_all_gather, but is not sharded; call fully_shard on the "
            "model, or leave the option out"
        )
    kind = type(tensor)
    is_wrapper = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    # Such a weight may compute its own product, as those of quantizers do.
    handler = getattr(kind.__torch_function__, "__func__", None)
    is_wrapper |= is_parameter and handler not in (
        None,
        vars(Tensor)["__torch_function__"].__func__,
    )
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    # A copy of a collective's pending result is a plain tensor, as is a frozen weight's `data`.
    if is_dense and (not is_wrapper or hasattr(tensor, "trigger_wait") or hasattr(tensor, "_loan")):
        return None
    return (
        f"it was given a {kind.__name__} that is no plain dense tensor; leave this layer out of "
        "convert with a filter"
    )


def unsupported_feature() -> str | None:
    """What is active now, and would miss or record wrongly a product that PyTorch does not see."""
    is_tracing: bool = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active() or is_tracing:
        return "torch.func, forward-mode AD and torch.jit.trace are"
    if nn.Linear.forward is not _PLAIN_FORWARD:
        return "a patch of nn.Linear.forward is"
    if nn.functional.linear is not torch._C._nn.linear:
        return "a patch of functional.linear is"
    if torch.compiler.is_compiling():
        return None
    if torch._C._get_dispatch_mode(_PROXY) is not None:
        return "make_fx is"
    if torch._C._is_torch_function_mode_enabled():
        for mode in torch.overrides._get_current_function_mode_stack():  # type: ignore[no-untyped-call]
            if not type(mode).__module__.startswith(("torch.", "fp8d.")):
                return f"the TorchFunctionMode {type(mode).__name__} is"
    return None
