"""The modules that run on the server."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import fp8d
from fp8d.torch import _fsdp, _ops
from fp8d.torch._mirror import Mirror
from fp8d.torch._runner import BlockRunner, LinearRunner


def _output_type(x: Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


class Converted(nn.Module):
    """The base of the classes that `convert` gives to layers. It constructs none itself."""

    _mirror: Mirror
    _runner: LinearRunner
    _plain_class: type[nn.Module]

    def __init__(self, *_: object, **__: object) -> None:
        raise fp8d.InvalidArgumentError("make a torch.nn.Linear, and call fp8d.torch.convert on it")

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """A plain layer again, as for an average of the weights."""
        plain = memo[id(self)] = object.__new__(self._plain_class)
        ours = ("_mirror", "_runner", "_plain_class")
        state = {name: value for name, value in vars(self).items() if name not in ours}
        plain.__dict__.update(copy.deepcopy(state, memo))
        return plain

    def train(self, mode: bool = True) -> Any:
        # Averaged weights are swapped in and out through `.data` around an evaluation.
        self._mirror.suspect = True
        return super().train(mode)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._mirror.suspect = True
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._mirror.mark_changed()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._mirror.gather and not keep_vars:
            destination[f"{prefix}weight"] = _fsdp.plain(destination[f"{prefix}weight"])

    def _call(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        parameters = [weight] if bias is None else [weight, bias]
        features, dtype = weight.shape[0], _output_type(x)
        return _ops.call(self._runner, x, parameters, features, dtype, self.training)


class Linear(Converted, nn.Linear):
    """What `convert` makes of a torch.nn.Linear."""

    def forward(self, input: Tensor) -> Tensor:
        return self._call(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self._mirror.recipe}"


class TransposedLinear(Converted):
    """What `convert` makes of a Conv1D of transformers, whose weight is [K, N]."""

    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return self._call(x, self.weight.t(), self.bias)

    def extra_repr(self) -> str:
        width, features = self.weight.shape
        return f"in_features={width}, out_features={features}, recipe={self._mirror.recipe}"


class NormMLP(nn.Module):
    """down(silu(gate) * up), where gate and up are the halves of gate_up(norm(x)).

    With `post_norm` it returns post_norm(x + that). The norms are RMSNorms, and nothing has a bias.
    It is plain PyTorch until `convert` takes both of its layers. Then it is one call each way, with
    the norms and the activation fused into the casts, and its children's hooks no longer run.
    """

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
        self._runner: BlockRunner | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("norm", "gate_up", "down", "post_norm"):
            self._runner = None  # Until `convert` fuses the new children.
        super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        if self._runner is None:
            gate, up = self.gate_up(self.norm(x)).chunk(2, dim=-1)
            y: Tensor = self.down(functional.silu(gate) * up)
            return y if self.post_norm is None else self.post_norm(x + y)
        weights: list[Tensor] = [self.norm.weight, self.gate_up.weight, self.down.weight]
        if self.post_norm is not None:
            weights.append(self.post_norm.weight)
        # A block's intermediates and output have its input's type.
        dtype = _output_type(x)
        y = _ops.call(self._runner, x.to(dtype), weights, x.shape[-1], dtype, self.training)
        return y if self.post_norm is None else y.to(torch.promote_types(x.dtype, dtype))
