"""The ways to train a model that are compared: bf16, torchao and fp8d."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import fp8d
import fp8d.torch
from bench.clients import serve
from bench.models import Model

RECIPES = ["delayed", "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "bf16"]
EXPERTS_RECIPES = ["delayed", "tensorwise", "blockwise"]
TORCHAO_RECIPES = ["tensorwise", "rowwise"]
# A layer's input, weight and output gradient.
CASTS_A_LAYER = 3
SERVER_TRANSPORTS = {"cuda": "cuda_ipc", "cpu": "shared_memory"}

# Evenly spaced elements of y, dx and the weights' gradients.
Results = dict[str, NDArray[np.float32]]
_RESULT_ELEMENTS = 1 << 17
# FP8 gives about 25 dB on one layer's gradients, and a few less through a block. A wrong result
# has 0 or less.
_MIN_SQNR_DB = {"linear": 18, "norm_ffn_norm": 18, "decoder": 15}


@dataclasses.dataclass(frozen=True)
class Contender:
    library: Literal["PyTorch", "torchao", "fp8d"]
    recipe: str
    compiled: bool = False
    # What a server does for fp8d: holds the state in its store, or runs the kernels.
    server: Literal["store", "kernels"] | None = None
    guard: bool = True
    fuse: bool = True
    frozen: str = "keep"

    @property
    def mode(self) -> str:
        server = {None: "", "store": ", session with a store", "kernels": ", on the server"}
        options = ", no guard" * (not self.guard) + ", unfused" * (not self.fuse)
        options += ", frozen FP8" * (self.frozen == "fp8")
        return ("compiled" if self.compiled else "eager") + server[self.server] + options

    def __str__(self) -> str:
        return f"{self.library} {self.recipe}, {self.mode}"


EAGER_BF16 = Contender("PyTorch", "bf16")
COMPILED_BF16 = Contender("PyTorch", "bf16", compiled=True)
COMPILED_TORCHAO = [Contender("torchao", recipe, compiled=True) for recipe in TORCHAO_RECIPES]
DELAYED = Contender("fp8d", "delayed")
ON_SERVER = Contender("fp8d", "delayed", server="kernels")


def convert(
    contender: Contender,
    module: nn.Module,
    device: str,
    session: fp8d.Session | None = None,
    chosen: Callable[[nn.Module, str], bool] = lambda *_: True,
) -> None:
    """Gives the chosen linear layers to the contender's library, in place."""
    if contender.library == "fp8d":
        fp8d.torch.convert(
            module,
            session,
            contender.recipe,
            filter=chosen,
            where="server" if contender.server == "kernels" else "local",
            guard=contender.guard,
            fuse=contender.fuse,
            frozen=contender.frozen,
        )
    elif contender.library == "torchao":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig.from_recipe_name(contender.recipe)
        # The CPU has no product with a scale for each row.
        config = dataclasses.replace(config, emulate=device == "cpu")
        convert_to_float8_training(module, module_filter_fn=chosen, config=config)


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


class Training:
    """A contender's training steps on a model. Only the decoder's have an optimizer's update."""

    def __init__(self, contender: Contender, model: Model, session: fp8d.Session | None) -> None:
        self.contender, self.model, self.session = contender, model, session
        self.steps = 0
        self.module, self.x, self.dy = model.build(for_fp8d=contender.library == "fp8d")
        convert(contender, self.module, model.device, session)
        # The rate leaves the weights as they are, so that every step has the same results.
        self._optimizer = torch.optim.SGD(self.module.parameters(), 1e-12, foreach=True)
        self._tie = None
        if contender.library == "fp8d":
            self._tie = fp8d.torch.tie(session or self.module, self._optimizer)
        self._forward: Callable[[Tensor], Tensor] = self.module
        if contender.compiled:
            self._forward = torch.compile(
                self.module,
                # Inductor's C++ would take the CPU's small form minutes to compile.
                backend="inductor" if model.device == "cuda" else "aot_eager",
                dynamic=False,
                fullgraph=contender.library == "fp8d",
            )

    def step(self) -> None:
        self._passes()
        self._finish()

    def settled_results(self) -> Results:
        """Those of a third step, when delayed scales have a history and compiling is over."""
        self.step()
        self.step()
        y, dx = self._passes()
        gradients = [p.grad for p in self.module.parameters() if p.dim() == 2]
        dw = torch.cat([g.flatten() for g in gradients if g is not None])
        self._finish()
        return {"y": _thinned(y), "dx": _thinned(dx), "dw": _thinned(dw)}

    def step_seconds(self, steps: int) -> float:
        """Wall time a step, back to back with one wait at the end, after an untimed step."""
        self.step()
        synchronize(self.model.device)
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        synchronize(self.model.device)
        return (time.perf_counter() - start) / steps

    def _passes(self) -> tuple[Tensor, Tensor]:
        x = self.x.detach().requires_grad_()
        y = self._forward(x)
        torch.autograd.backward(y, self.dy)
        assert x.grad is not None
        return y.detach(), x.grad

    def _finish(self) -> None:
        if self.model.name == "decoder":
            self._optimizer.step()
        elif self._tie is not None:
            if self.contender.server == "kernels":
                # The engine casts weights in every pass, but a server only when they change.
                fp8d.torch.mark_changed(self.module)
            self._tie.step()
        self._optimizer.zero_grad()
        self.steps += 1


def _thinned(tensor: Tensor) -> NDArray[np.float32]:
    # An odd stride meets every column.
    return tensor.flatten()[:: tensor.numel() // _RESULT_ELEMENTS | 1].float().cpu().numpy()


def check(model: Model, found: Results, expected: Results) -> None:
    """Raises unless the results are as close to bf16's as FP8 allows."""
    least = _MIN_SQNR_DB[model.name]
    for name, values in expected.items():
        error = np.linalg.norm(found[name] - values) / np.linalg.norm(values)
        if not error <= 10 ** (-least / 20):
            raise AssertionError(f"{name} is {error:.3f} off bf16's, not within {least} dB")


@contextlib.contextmanager
def training(contender: Contender, model: Model, out: Path) -> Iterator[Training]:
    """Starts a server of its own if the contender needs one. A store lies in `out`."""
    with contextlib.ExitStack() as stack:
        session = None
        if contender.server:
            flags = []
            if contender.server == "store":
                folder = stack.enter_context(tempfile.TemporaryDirectory(dir=out))
                flags.append(f"--state_dir={folder}")
            server = stack.enter_context(serve(model.device, *flags))
            client = fp8d.connect(server.unix, transport=SERVER_TRANSPORTS[model.device])
            session = stack.enter_context(stack.enter_context(client).session())
        run = Training(contender, model, session)
        yield run
        # A trainer goes on without its server, and would then look faster than it is.
        if session is not None and (held := session.state_dict()["step"]) != run.steps:
            raise AssertionError(f"the server holds step {held}, after {run.steps} steps")
