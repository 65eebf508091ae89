"""Blocks under PyTorch's autograd. Importing this skips the test module if PyTorch is missing."""

import numpy as np
import pytest

import fp8d
import layer_reference as layers

torch = pytest.importorskip("torch")
F = torch.nn.functional
# These tensors are small, and PyTorch's idle threads would spin against NumPy's and the server's.
torch.set_num_threads(1)


class Product(torch.autograd.Function):
    """x @ weight.T, with the operands of all three products cast as a recipe says."""

    @staticmethod
    def forward(ctx, x, weight, recipe):
        ctx.arguments = recipe, x.detach().numpy(), weight.detach().numpy()
        return torch.from_numpy(layers.forward(*ctx.arguments))

    @staticmethod
    def backward(ctx, dy):
        dx, dw, _ = layers.backward(*ctx.arguments, dy.numpy())
        return torch.from_numpy(dx), torch.from_numpy(dw), None


def _leaf(values):
    return None if values is None else torch.tensor(values.astype(np.float64), requires_grad=True)


def _apply(part, x, h, weight, bias, quantized):
    if isinstance(part, fp8d.SwiGLU):
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up
    if isinstance(part, fp8d.Linear):
        y = Product.apply(x, weight, part.info.recipe) if quantized else F.linear(x, weight)
    else:
        norm = F.layer_norm if isinstance(part, fp8d.LayerNorm) else F.rms_norm
        y = norm(x if part.residual is None else x + h, x.shape[-1:], weight, eps=part.eps)
    return y if bias is None else y + bias


def _parameters(part):
    if isinstance(part, fp8d.SwiGLU):
        return None, None
    return part.weights() if isinstance(part, fp8d.Linear) else (part.weight, part.bias)


def _named(y, dx, pairs):
    results = {"y": y, "dx": dx}
    for index, pair in enumerate(pairs):
        results |= dict(zip((f"weight {index}", f"bias {index}"), pair, strict=True))
    return {name: result for name, result in results.items() if result is not None}


def autograd(block, x, dy, quantized):
    """The output and every gradient, in FP64, by name."""
    y = h = _leaf(x)
    leaves = [[_leaf(values) for values in _parameters(part)] for part in block.parts]
    for part, (weight, bias) in zip(block.parts, leaves, strict=True):
        y = _apply(part, y, h, weight, bias, quantized)
    y.backward(_leaf(dy))
    pairs = [[None if leaf is None else leaf.grad for leaf in pair] for pair in leaves]
    return {name: t.detach().numpy() for name, t in _named(y, h.grad, pairs).items()}


def named(block, y, gradients):
    """The server's results, under the names that `autograd` gives them."""
    pairs = [gradients.parts.get(part, (None, None)) for part in block.parts]
    return _named(y, gradients.input, pairs)
