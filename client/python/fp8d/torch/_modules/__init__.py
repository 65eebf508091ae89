"""The linear layers and the block that a converted model holds."""

from fp8d.torch._modules.norm_mlp import NormMLP

# Models that were saved whole by 0.1.0 name the class here.
__all__ = ["NormMLP"]
