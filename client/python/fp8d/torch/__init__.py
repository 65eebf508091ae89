"""FP8 training of PyTorch models, in this process or on an fp8d server.

fp8d.torch.convert(model)
scaling = fp8d.torch.tie(model, optimizer)
"""

import importlib
from typing import TYPE_CHECKING

from fp8d.torch._binding.binding import SlowPathWarning
from fp8d.torch._conversion.convert import convert, mark_changed
from fp8d.torch._conversion.pretrained import load_pretrained
from fp8d.torch._conversion.revert import disabled, revert
from fp8d.torch._diagnosis.report import Report, report
from fp8d.torch._diagnosis.suggestion import suggest_recipes
from fp8d.torch._experts.module import Experts
from fp8d.torch._modules.linear import Linear, TransposedLinear
from fp8d.torch._modules.norm_mlp import NormMLP
from fp8d.torch._tie import Tie, precompute_scales, tie

__all__ = [
    "Experts",
    "Linear",
    "NormMLP",
    "Report",
    "SlowPathWarning",
    "Tie",
    "TransposedLinear",
    "convert",
    "disabled",
    "load_pretrained",
    "mark_changed",
    "precompute_scales",
    "report",
    "revert",
    "suggest_recipes",
    "tie",
]

# Each imports its library, so they are loaded on first use, and `import *` leaves them out.
_CALLBACKS = {"LightningCallback": "lightning", "TrainerCallback": "transformers"}

if TYPE_CHECKING:
    from fp8d.torch._trainers.lightning import LightningCallback as LightningCallback
    from fp8d.torch._trainers.transformers import TrainerCallback as TrainerCallback
else:

    def __getattr__(name: str) -> type:
        if name not in _CALLBACKS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}._trainers.{_CALLBACKS[name]}"), name)
