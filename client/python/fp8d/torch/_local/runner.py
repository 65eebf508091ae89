"""Runs a module's passes in this process, on PyTorch's stream and with PyTorch's memory."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import fp8d
import fp8d_engine
from fp8d.torch._equivalence.operands import why_unusable
from fp8d.torch._keys import Keyed
from fp8d.torch._local import engine, function, traced
from fp8d.torch._local.engine import memory_of
from fp8d.torch._local.gathered import GatheredWeight
from fp8d.torch._local.plan import Buffers, Phase, Plan
from fp8d.torch._local.scaling import LocalScaling
from fp8d.torch._local.signature import signature_of
from fp8d.torch._ranks import note_data_parallel
from fp8d.torch._steps import OPERANDS, delayed_operands

_MAX_PLANS = 1024
# Equal layers share their plans.
_PLANS: dict[tuple[object, ...], Plan] = {}


def engine_options(options: Mapping[str, Any]) -> fp8d_engine.Options:
    """Checks the arguments of `Session.linear`, and puts them in the engine's terms."""
    delayed = delayed_operands(options)
    fast = [options[f"fast_{product}"] for product in ("output", "grad_input", "grad_weight")]
    flags = [*(operand in delayed for operand in OPERANDS), *fast, options["guard"]]
    described = fp8d_engine.Options(options["recipe"], *flags)
    try:
        fp8d_engine.check_options(described)
    except ValueError as error:
        raise fp8d.InvalidArgumentError(str(error)) from None
    return described


def _launch_packed(
    plan: Plan, phases: Sequence[Phase], buffers: Any, how: Any, unfit: tuple[int, int] | None
) -> None:
    """Goes on from a phase that has met a buffer with gaps, or an unaligned one."""
    *before, timed, samples = how
    packed = set()
    while unfit:
        index, number = unfit
        if number in packed:
            raise ValueError("it was given a tensor that has no memory of its own")
        packed.add(number)
        buffers[number] = plan.packed(number, buffers[number])
        phases, how = phases[index:], (*before, (timed := timed - index), samples)
        unfit = plan.native.launch(phases, buffers, *how)


class LocalRunner(Keyed):
    """Of a layer or a block.

    Attributes:
        parts: As in a Signature.
        layers: The names in `scaling` of its layers, or of its stacks of experts.
    """

    def __init__(
        self,
        label: str,
        scaling: LocalScaling,
        layers: Sequence[str],
        parts: Sequence[Sequence[object]],
    ) -> None:
        super().__init__()
        self.label, self.scaling, self.layers = label, scaling, layers
        self.parts = json.dumps(parts)
        # Inductor's CUDA graphs fail on a host tensor that a forward pass both reads and saves.
        self._backward_key = torch.from_numpy(self.key.numpy().copy())
        # By the first phase of each.
        self._launches: dict[int, int] = {}
        self._latest: tuple[tuple[object, ...], Callable[..., bool], Plan] | None = None

    def call(
        self, x: Tensor, parameters: Sequence[Tensor | None], dtype: torch.dtype, training: bool
    ) -> Any:
        """The output, or a tuple of them. `parameters` and `dtype` are as in a Signature."""
        if torch.compiler.is_compiling():
            return traced.call(
                self.parts, self.key, self._backward_key, dtype, training, x, *parameters
            )
        if not self.scaling.is_started:
            self.scaling.start()
        enabled = torch.is_grad_enabled()
        mode = self.scaling.margin, dtype, enabled, training, *[t is None for t in parameters]
        tensors = [t for t in (x, *parameters) if t is not None]
        if not ((latest := self._latest) and latest[0] == mode and latest[1](*tensors)):
            if any(t.is_neg() for t in tensors):
                resolved = [t if t is None else t.resolve_neg() for t in parameters]
                return self.call(x.resolve_neg(), resolved, dtype, training)
            forms = [(type(t), t.shape, t.stride(), t.dtype, t.requires_grad) for t in tensors]
            key = self.parts, mode, x.device, *forms
            plan = _PLANS.get(key) or self._plan(key, x, parameters, dtype, enabled and training)
            latest = self._latest = mode, engine.tensor_guards(tensors), plan
        return function.run(latest[2], self, (x, *parameters))

    def launch(self, plan: Plan, phases: Sequence[Phase], buffers: Buffers) -> None:
        device, scaling = plan.device, self.scaling
        stream = engine.current_stream(device)
        for number, layer in zip(plan.layout.tables, self.layers, strict=True):
            buffers[number] = scaling.rows(layer, device)
        scaling.tables.note_stream(stream)
        note_data_parallel()
        if plan.is_empty:
            for new in (new for phase in phases for new in phase.makes):
                buffers[new.number] = torch.zeros(new.shape, dtype=new.dtype, device=device)
            return
        first, every = phases[0].number, scaling.sample_every
        earlier = self._launches[first] = self._launches.get(first, -1) + 1
        samples = every > 0 and earlier % every == 0
        # A graph would take one at every replay.
        samples = samples and not (stream and torch.cuda.is_current_stream_capturing())
        how = (
            engine.allocator(device),
            memory_of,
            stream,
            scaling.phase_to_time(len(phases)),
            samples,
        )
        try:
            if unfit := plan.native.launch(phases, buffers, *how):
                _launch_packed(plan, phases, buffers, how, unfit)
        except ValueError as error:
            raise fp8d.InvalidArgumentError(f"{self.label}: {error}") from None
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise fp8d.Error(f"{self.label}: {error}") from None

    def _plan(
        self,
        key: tuple[object, ...],
        x: Tensor,
        parameters: Sequence[Tensor | None],
        dtype: torch.dtype,
        records: bool,
    ) -> Plan:
        tensors = [t for t in (x, *parameters) if t is not None]
        differentiable = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        try:
            for tensor in tensors:
                cause = why_unusable(tensor, tensor is not x)
                if cause and not isinstance(tensor, GatheredWeight):
                    raise ValueError(cause)
            signature = signature_of(self.parts, x, parameters, dtype, differentiable, records)
            plan = Plan(signature, x.shape, x.device, self.scaling.margin)
        except ValueError as error:
            raise fp8d.InvalidArgumentError(f"{self.label}: {error}") from None
        except RuntimeError as error:
            raise fp8d.FailedPreconditionError(f"{self.label}: {error}") from None
        if len(_PLANS) >= _MAX_PLANS:
            _PLANS.pop(next(iter(_PLANS)), None)
        _PLANS[key] = plan
        return plan
