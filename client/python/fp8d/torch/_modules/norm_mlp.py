"""A transformer's MLP with its norms, which runs as one fused block once it is converted."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fp8d.torch._binding.binding import BlockBinding
from fp8d.torch._equivalence.interception import has_global_hooks, interception
from fp8d.torch._modules.converted import output_type
from fp8d.torch._modules.linear import Linear

_PLAIN_NORM = nn.RMSNorm.forward


class NormMLP(nn.Module):
    """down(silu(gate) * up), where gate and up are the halves of gate_up(norm(x)).

    With `post_norm` it returns post_norm(x + that). The norms are RMSNorms, and nothing has a bias.
    Once `convert` has taken both layers, the norms and the activation are fused into their casts.
    A call in which a part has a hook, or is no longer what it was, runs the parts one by one.
    """

    _binding: BlockBinding | None = None

    def __init__(
        self,
        width: int,
        hidden: int,
        *,
        eps: float = 1e-5,
        post_norm: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps, device=device, dtype=dtype)
        self.gate_up = nn.Linear(width, 2 * hidden, False, device, dtype)
        self.down = nn.Linear(hidden, width, False, device, dtype)
        self.post_norm = nn.RMSNorm(width, eps, device=device, dtype=dtype) if post_norm else None

    def forward(self, x: Tensor) -> Tensor:
        norm, gate_up, down, post_norm = self.norm, self.gate_up, self.down, self.post_norm
        fused = self._binding
        if fused is None or not is_fused(self):
            gate, up = gate_up(norm(x)).chunk(2, dim=-1)
            y: Tensor = down(functional.silu(gate) * up)
            return y if post_norm is None else post_norm(x + y)
        layers: Any = gate_up, down
        parameters = [norm.weight, None, *layers[0].operands(), *layers[1].operands()]
        if post_norm is not None:
            parameters += [post_norm.weight, None]
        # A block's intermediates and output have its input's type.
        dtype = output_type(x)
        y = fused.call(x.to(dtype), parameters, dtype, self.training)
        return y if post_norm is None else y.to(torch.promote_types(x.dtype, dtype))


def fuse_blocks(model: nn.Module, prefix: str) -> None:
    """Binds each NormMLP whose layers run together. Each call then checks the rest."""
    for name, block in model.named_modules():
        if not isinstance(block, NormMLP):
            continue
        gate_up, down, fused = block.gate_up, block.down, block._binding
        norms = [norm for norm in (block.norm, block.post_norm) if norm is not None]
        epsilons = [getattr(norm, "eps", None) for norm in norms]
        block._binding = None
        if not (isinstance(gate_up, Linear) and isinstance(down, Linear)):
            continue
        first, second = gate_up._binding, down._binding
        if first.group is not second.group or first.where != second.where:
            continue
        if not (first.fuses and second.fuses):
            continue
        wanted = first, second, first.group, epsilons
        if fused and (fused.gate_up, fused.down, fused.group, fused.epsilons) == wanted:
            block._binding = fused
        elif None not in epsilons:
            numbers = [float(eps or 0) for eps in epsilons]
            block._binding = BlockBinding(prefix + name, first, second, numbers)


def is_fused(block: NormMLP) -> bool:
    """Whether a call now would be."""
    fused, gate_up, down = block._binding, block.gate_up, block.down
    if fused is None:
        return False
    norms = [block.norm] if block.post_norm is None else [block.norm, block.post_norm]
    for layer, binding in ((gate_up, fused.gate_up), (down, fused.down)):
        if type(layer) is not Linear or layer._binding is not binding or layer.bias is not None:
            return False
        if layer._wide_because:
            return False
    for norm in norms:
        if type(norm) is not nn.RMSNorm or norm.weight is None or norm.weight.ndim != 1:
            return False
    if [norm.eps for norm in norms] != fused.epsilons or nn.RMSNorm.forward is not _PLAIN_NORM:
        return False
    return not has_global_hooks() and not any(interception(p) for p in (*norms, gate_up, down))
