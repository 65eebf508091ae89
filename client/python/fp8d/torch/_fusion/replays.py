"""Keeps a transformer layer's tapes, and finds the one for a call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fp8d.torch._frozen.weight import FrozenWeight
from fp8d.torch._fusion import tape
from fp8d.torch._local.engine import tensor_guards
from fp8d.torch._modules.converted import output_type

# A few suffice for training, its reentrant checkpoints and evaluation.
_MAX_FORMS = 4


@dataclasses.dataclass
class _Form:
    """Of the calls that can share a tape."""

    described: list[object]
    fits: Callable[..., bool]
    is_recorded: bool = False
    recording: tape.Tape | None = None


class Replays:
    """A form of call is recorded when it comes a second time. `modules` own the parameters."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._parameters = [m._parameters for m in modules if m._parameters]
        self._forms: list[_Form] = []

    def run(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        described: list[object] = [torch.is_grad_enabled(), len(args), *kwargs]
        tensors: list[Tensor] = []
        caches: list[object] = []
        if not _sort((*args, *kwargs.values()), described, tensors, caches):
            return forward(*args, **kwargs)
        dtype = output_type(tensors[0])
        tensors += [p for own in self._parameters for p in own.values() if p is not None]
        frozen = [p.stored for p in tensors if type(p) is FrozenWeight]
        tensors += [t for s in frozen if s.written is None for t in (s.payload, s.scale_inv)]
        described += dtype, len(tensors)
        for form in self._forms:
            if form.described == described and form.fits(*tensors):
                break
        else:
            if all(t.layout is torch.strided and not t.is_nested for t in tensors):
                form = _Form(described, tensor_guards(tensors))
                self._forms = [form, *self._forms[: _MAX_FORMS - 1]]
            return forward(*args, **kwargs)

        if (recording := form.recording) and recording.is_current():
            return recording.replay(tensors + caches)
        if form.is_recorded and not recording:
            return forward(*args, **kwargs)
        recorder = tape.Recorder(tensors + caches)

        def watched(value: object) -> object:
            return tape.Watched(recorder, value) if tape.is_cache(value) else value

        kwargs = {name: watched(value) for name, value in kwargs.items()}
        output, form.recording = recorder.record(
            functools.partial(forward, *map(watched, args), **kwargs)
        )
        form.is_recorded = True
        return output


def _sort(
    values: Iterable[Any], described: list[object], tensors: list[Tensor], caches: list[object]
) -> bool:
    """False if a value is of a kind that no tape takes."""
    for value in values:
        kind = type(value)
        described.append(value if kind in tape.SCALARS else kind)
        if kind is Tensor:
            tensors.append(value)
        elif kind is tuple and all(type(each) is Tensor for each in value):
            described.append(len(value))
            tensors += value
        elif kind not in tape.SCALARS:
            if caches or not tape.is_cache(value):
                return False
            caches.append(value)
    return bool(tensors)
