"""Joins a checkpoint's weights, of which it has one for each expert and projection, into stacks."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn

from fp8d.torch._experts import variants
from fp8d.torch._frozen.stored_scales import Unread, take_scales
from fp8d.torch._frozen.weight import BLOCK, FrozenWeight, Stored
from fp8d.torch._steps import STACKS

_EXPERTS_WEIGHT = re.compile(r"\.(\d+)\.\w+\.weight$")


def load_stacks(model: nn.Module, left: Unread, device: torch.device) -> None:
    """Takes their tensors from `left`. FP8 ones keep their bytes. It raises ValueError."""
    parts = _parts_by_stack(model, left)
    for name, module in model.named_modules():
        names = {stack: parts[key] for stack in STACKS if (key := f"{name}.{stack}") in parts}
        if not names or not variants.is_experts(module):
            continue
        read = {
            stack: _Parts(f"{name}.{stack}", getattr(module, stack), own, left)
            for stack, own in names.items()
        }
        frozen = [each for each in read.values() if each.scales]
        if frozen and (cause := variants.obstacle(module, type(module))):
            raise ValueError(f'the experts "{name}" cannot be loaded as FP8, since {cause}')
        by_block = not all(each.has_one_scale_an_expert() for each in frozen)
        for stack, each in read.items():
            module._parameters[stack] = each.joined(by_block, device)


def _parts_by_stack(model: Any, left: Unread) -> dict[str, dict[tuple[int, int], str]]:
    """Each stored weight's name, by its expert and its place in that expert's rows."""
    from transformers import conversion_mapping, core_model_loading

    converters = [
        each
        for each in conversion_mapping.get_model_conversion_mapping(model)
        if isinstance(each, core_model_loading.WeightConverter)
        and [(type(step).__name__, getattr(step, "dim", None)) for step in each.operations]
        in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
    ]
    expected = model.state_dict()
    found: dict[str, dict[tuple[int, int], str]] = {}
    for name in left:
        if not (number := _EXPERTS_WEIGHT.search(name)):
            continue
        for converter in converters:
            stack, pattern = core_model_loading.rename_source_key(
                name, [], [converter], model.base_model_prefix, expected
            )
            if pattern is not None:
                place = int(number[1]), converter.source_patterns.index(pattern)
                found.setdefault(stack, {})[place] = name
                break
    return found


class _Parts:
    """The matrices of one stack, in its order.

    Attributes:
        scales: One entry for each matrix, or none if they are wide.
    """

    def __init__(
        self, name: str, like: Tensor, names: dict[tuple[int, int], str], left: Unread
    ) -> None:
        self._like, self._per_expert = like, 2 if name.endswith(STACKS[0]) else 1
        experts, rows, cols = like.shape
        places = [(expert, i) for expert in range(experts) for i in range(self._per_expert)]
        if odd := sorted(names.keys() ^ places):
            fault = "has no place for" if odd[0] in names else "lacks a weight of"
            raise ValueError(f'"{name}" {fault} expert {odd[0][0]}')
        self._names = [names[place] for place in places]
        self._shape = torch.Size([rows // self._per_expert, cols])
        self._matrices = [left.pop(each)() for each in self._names]
        dtype = self._matrices[0].dtype
        for each, matrix in zip(self._names, self._matrices, strict=True):
            if matrix.shape != self._shape:
                raise ValueError(
                    f'"{each}" is {list(matrix.shape)}, but the model needs {list(self._shape)}'
                )
            if matrix.dtype != dtype or (dtype.itemsize == 1 and dtype != torch.float8_e4m3fn):
                raise ValueError(
                    f'"{each}" is {matrix.dtype}, but a stack must be all float8_e4m3fn or all wide'
                )
        is_fp8 = dtype.itemsize == 1
        self.scales = [take_scales(each, self._shape, left) for each in self._names if is_fp8]

    def has_one_scale_an_expert(self) -> bool:
        if any(scale.ndim for scale in self.scales):
            return False
        by_expert = torch.stack(self.scales).view(-1, self._per_expert)
        return bool((by_expert == by_expert[:, :1]).all())

    def joined(self, by_block: bool, device: torch.device) -> Any:
        like = self._like
        if not self.scales:
            values = torch.cat(self._matrices).view(like.shape)
            return nn.Parameter(values.to(device, like.dtype), False)
        payload = torch.cat([matrix.view(torch.uint8) for matrix in self._matrices])
        if by_block:
            scales = torch.cat(list(map(self._by_block, self._names, self.scales)))
            scales = scales.view(len(like), -1, scales.shape[-1])
        else:
            scales = torch.stack(self.scales[:: self._per_expert])
        stored = Stored(payload.view(like.shape).to(device), scales.to(device), like.dtype)
        return FrozenWeight(stored)

    def _by_block(self, name: str, scales: Tensor) -> Tensor:
        """A matrix's one scale goes to each of its blocks, so gate and up may differ."""
        if scales.ndim == 1:
            raise ValueError(
                f'"{name}" has a scale for each channel, which experts cannot use; `fp8ctl '
                "convert --scheme tensor` gives scales that they can, as does `block` where their "
                "sizes are multiples of 128"
            )
        if self._per_expert > 1 and self._shape[0] % BLOCK:
            raise ValueError(
                f'"{name}" has {self._shape[0]} rows, but gate and up can have scales of their own '
                f"only if that is a multiple of {BLOCK}; `fp8ctl convert --scheme bf16` widens them"
            )
        return scales.expand([-(-size // BLOCK) for size in self._shape])
