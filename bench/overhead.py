"""What the engine adds to training: its host time, the guard, and an attached server."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import fp8d.torch
from bench import contenders
from bench.contenders import DELAYED, EAGER_BF16, Contender, Training
from bench.failures import Failures
from bench.models import Model, Name
from bench.report import Table
from bench.timing import turns

_MODELS: list[Name] = ["norm_ffn_norm", "decoder"]

# Tokens and width. A GPU finishes these kernels sooner than the host launches them.
_TINY = {"cuda": 128, "cpu": 16}
# Autograd's start and end are shared among this many layers, as they are in a model.
_DEPTH = 8
_HOST_ROUNDS = {"cuda": 200, "cpu": 20}

_VARIANTS = {
    "none": DELAYED,
    "none again, to show the noise": DELAYED,
    "a session with a store": dataclasses.replace(DELAYED, server="store"),
}
# Samples of each variant, and steps in a sample. A sample outlasts the time for which a session
# gathers steps, so that it holds the cost of sending them.
_VARIANT_SAMPLING = {"cuda": (12, 48), "cpu": (3, 2)}

_PROFILED_STEPS = 7
# Kernels that only the guard launches. Pass 2 is Pass::kRecast, and the dense rows' variant loops.
_GUARD_VARIANT = re.compile(r"::Recast\w*<|Pass\)2[,>]|::CastDenseRows<.*, true>")
_CAST_KERNEL = re.compile(r"fp8d::.*::Cast\w*[<(]")


def _host_timer(contender: Contender, bias: bool, device: str) -> Callable[[], list[float]]:
    """Its function gives the seconds of one layer's forward, its backward, and the commit."""
    side = _TINY[device]
    torch.manual_seed(0)
    layers = (nn.Linear(side, side, bias, device, torch.bfloat16) for _ in range(_DEPTH))
    module = nn.Sequential(*layers)
    x = torch.randn(side, side, dtype=torch.bfloat16, device=device)
    contenders.convert(contender, module, device)
    tie = None
    if contender.library == "fp8d":
        tie = fp8d.torch.tie(module, torch.optim.SGD(module.parameters()))

    def sample() -> list[float]:
        leaf = x.detach().requires_grad_()
        module.zero_grad()
        contenders.synchronize(device)
        start = time.perf_counter()
        y = module(leaf)
        forward = time.perf_counter()
        y.backward(x)
        backward = time.perf_counter()
        if tie is not None:
            tie.step()
        commit = time.perf_counter() - backward
        return [(forward - start) / _DEPTH, (backward - forward) / _DEPTH, commit]

    return sample


def host_time(device: str, failures: Failures) -> Iterator[Table]:
    """On the CPU the kernels run on the host too, so there this includes them."""
    table = Table(f"Host time of a linear layer, one of {_DEPTH} of width {_TINY[device]}")
    for recipe, bias in itertools.product(contenders.RECIPES[:-1], (False, True)):
        with failures.attempt(f"host time of {recipe}"):
            timers = [_host_timer(c, bias, device) for c in (EAGER_BF16, Contender("fp8d", recipe))]
            samples: list[list[list[float]]] = [[], []]
            for index in turns([0, 1], _HOST_ROUNDS[device]):
                samples[index].append(timers[index]())
            plain, ours = (np.median(micros, 0).tolist() for micros in np.array(samples) * 1e6)
            table.add(
                {
                    "Recipe": recipe,
                    "Bias": "yes" if bias else "no",
                    "Forward µs": ours[0],
                    "Backward µs": ours[1],
                    "nn.Linear forward µs": plain[0],
                    "nn.Linear backward µs": plain[1],
                    "Over nn.Linear": sum(ours[:2]) / sum(plain[:2]),
                    f"Commit of all {_DEPTH} µs": ours[2],
                }
            )
    yield table


def _variant_seconds(model: Model, out: Path, failures: Failures) -> dict[str, list[float]]:
    """A sample a round of each variant that works."""
    rounds, steps = _VARIANT_SAMPLING[model.device]
    expected = Training(EAGER_BF16, model, None).settled_results()
    with contextlib.ExitStack() as stack:
        runs = {}
        for name, contender in _VARIANTS.items():
            with failures.attempt(f"{model.name}, {name}"):
                run = stack.enter_context(contenders.training(contender, model, out))
                contenders.check(model, run.settled_results(), expected)
                runs[name] = run
        samples: dict[str, list[float]] = {name: [] for name in runs}
        for name in turns(list(runs), rounds):
            samples[name].append(runs[name].step_seconds(steps))
            if session := runs[name].session:
                session.info()  # Its last steps must not be sent in another variant's time.
    return samples


def step_costs(device: str, out: Path, failures: Failures) -> Iterator[Table]:
    """Means count a cost that comes only in some steps, which a median would hide."""
    table = Table("What changes an eager delayed step's wall time")
    for model in _MODELS:
        with failures.attempt(f"step costs of {model}"):
            samples = _variant_seconds(Model.standard(model, device), out, failures)
            base = np.array(samples["none"])
            for name, seconds in samples.items():
                percents = 100 * (np.array(seconds) - base) / base.mean()
                table.add(
                    {
                        "Model": model,
                        "Change": name,
                        "Mean ms": statistics.mean(seconds) * 1e3,
                        "Added %": percents.mean(),
                        "Two standard errors": 2 * percents.std(ddof=1) / len(percents) ** 0.5,
                        "Median added %": float(np.median(percents)),
                    }
                )
    yield table


class Launch(NamedTuple):
    """Its times are in µs."""

    start: float
    end: float
    name: str


def profile(work: Callable[[], object]) -> list[Launch]:
    """All that `work` runs on the GPU, in order."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    return sorted(
        Launch(event.time_range.start, event.time_range.end, event.name)
        for event in profiler.events() or []
        if event.device_type.name == "CUDA" and not event.is_user_annotation
    )


def guard_micros(launches: list[Launch]) -> list[float]:
    """For each of the guard's launches, the time from the end of the launch before it.

    Some casts have a Recast kernel for the guard. For the others it launches their kernel again.
    """
    return [
        launch.end - before.end
        for before, launch in itertools.pairwise(launches)
        if _GUARD_VARIANT.search(launch.name)
        or (launch.name == before.name and _CAST_KERNEL.search(launch.name))
    ]


def _recasts(module: nn.Module) -> int:
    return sum(row.recasts for row in fp8d.torch.report(module))


def _profile_guard(run: Training, growing: bool) -> tuple[list[float], int]:
    """The guard's launches in some steps, and the recasts in those steps."""

    def steps() -> None:
        for _ in range(_PROFILED_STEPS):
            if growing:
                with torch.no_grad():
                    torch._foreach_mul_([run.x, *run.module.parameters()], 1.1)
                    run.dy.mul_(4)
            run.step()

    before = _recasts(run.module)
    launches = profile(steps)
    micros = guard_micros(launches)
    casts = _PROFILED_STEPS * contenders.CASTS_A_LAYER * len(fp8d.torch.report(run.module))
    if len(micros) < casts:
        names = sorted({launch.name[:80] for launch in launches})
        raise AssertionError(f"{casts} casts had {len(micros)} guard launches, among {names}")
    return micros, _recasts(run.module) - before


def guard_launches(device: str, failures: Failures) -> Iterator[Table]:
    """The guard at its cheapest, and at its dearest: when operands outgrow their scales."""
    if device != "cuda":
        return
    table = Table("The guard's GPU time in an eager delayed step")
    runs = [Training(DELAYED, Model.standard(model, device), None) for model in _MODELS]
    for run in runs:
        run.settled_results()
    seconds = [run.step_seconds(10) for run in runs]
    for (run, step), growing in itertools.product(zip(runs, seconds, strict=True), (False, True)):
        with failures.attempt(f"the guard's launches in {run.model.name}"):
            micros, recasts = _profile_guard(run, growing)
            # The median leaves out the first step, in which the GPU waits for the host.
            guard = float(
                np.median([part.sum() for part in np.array_split(micros, _PROFILED_STEPS)])
            )
            table.add(
                {
                    "Model": run.model.name,
                    "Operands": "grow in every step" if growing else "steady",
                    "Casts": contenders.CASTS_A_LAYER * len(fp8d.torch.report(run.module)),
                    "Guard launches": len(micros) / _PROFILED_STEPS,
                    "Recasts": recasts / _PROFILED_STEPS,
                    "Guard µs": guard,
                    "Steady step ms": step * 1e3,
                    "Share %": 100 * guard / (step * 1e6),
                }
            )
    yield table
