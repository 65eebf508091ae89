"""FP8 training of PyTorch models, with their linear layers on an fp8d server.

fp8d.torch.convert(model, session, recipe="delayed")
scaling = fp8d.torch.tie(session, optimizer)
"""

from fp8d.torch._convert import convert, mark_changed
from fp8d.torch._fsdp import precompute_scales
from fp8d.torch._modules import Linear, NormMLP, TransposedLinear
from fp8d.torch._tie import Tie, tie

__all__ = [
    "Linear",
    "NormMLP",
    "Tie",
    "TransposedLinear",
    "convert",
    "mark_changed",
    "precompute_scales",
    "tie",
]
