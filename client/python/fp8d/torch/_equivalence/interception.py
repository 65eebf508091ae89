"""Finds what would notice if a module's work were done without calling the module."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as nn_module


def interception(module: nn.Module, forward_hooks: bool = True) -> str | None:
    """It completes a sentence about the module."""
    if (
        (forward_hooks and module._forward_hooks)
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    ):
        return "has a hook"
    if "forward" in module.__dict__ or module._compiled_call_impl is not None:
        return "has had its forward replaced"
    if not (torch.compiler.is_compiling() or is_library_code(type(module).__call__)):
        return "has had its class's __call__ replaced"
    return None


def has_global_hooks() -> bool:
    return bool(
        nn_module._global_forward_hooks
        or nn_module._global_forward_pre_hooks
        or nn_module._global_backward_hooks
        or nn_module._global_backward_pre_hooks
    )


def is_library_code(function: Any) -> bool:
    """Whether PyTorch, transformers or peft has it. `functools.wraps` cannot change that."""
    home: str = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(("torch.nn.", "transformers.", "peft."))
