"""Chains of layers, norms and SwiGLUs that run in one round trip each way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fp8d._chain import Chain
from fp8d._errors import InvalidArgumentError
from fp8d._frameworks import Array, TensorLike
from fp8d._linear import Linear
from fp8d._plan import Stage
from fp8d._producers import BLOCK_INPUT, LayerNorm, RMSNorm, SwiGLU
from fp8d._results import Parameters
from fp8d._session_home import SessionHome

Part: TypeAlias = Linear | LayerNorm | RMSNorm | SwiGLU


@dataclass(frozen=True, eq=False)
class BlockGradients:
    """`gradients[part]` has the gradients of a layer's or a norm's weight and bias."""

    input: Array
    parts: Mapping[Part, Parameters]

    def __getitem__(self, part: Part) -> Parameters:
        return self.parts[part]


class Block(Chain):
    """Made by `Session.block`. Its intermediates have the input's type and stay on the server.

    Each forward pass reads the norms' weights anew, so an update in place takes effect.
    """

    def __init__(self, home: SessionHome, parts: Sequence[Part]) -> None:
        _check(parts, home.session.id)
        self.parts = tuple(parts)
        self._layers = {part.name: part for part in parts if isinstance(part, Linear)}
        self._planned = _plan_stages(self.parts)
        handles = home.holdings.new_handles("the block", len(self._planned))
        super().__init__(home, handles, list(self._layers))

    def forward(
        self, x: TensorLike, *, record: bool = True, keep: bool = True, handle: str | None = None
    ) -> Array:
        """As `Linear.forward`."""
        return self._forward(x, None, record, keep, handle)

    def backward(
        self,
        dy: TensorLike,
        *,
        handle: str | None = None,
        accumulate: bool = False,
        grad_input: bool = True,
        grad_weight: bool = True,
        grad_dtype: object = None,
    ) -> BlockGradients:
        """As `Linear.backward`, for every layer. Norms' gradients are always returned, in FP32."""
        gradients = self._backward(dy, handle, accumulate, grad_input, grad_weight, grad_dtype)
        parts: dict[Part, Parameters] = {}
        for index, stage in enumerate(self._planned):
            if stage.norm:
                parts[stage.norm] = gradients.norms[index]
            if stage.layer:
                parts[self._layers[stage.layer.name]] = gradients.layers[index]
        return BlockGradients(gradients.input, parts)

    def __repr__(self) -> str:
        return f"<fp8d.Block of {', '.join(map(_name, self.parts))}>"

    def _stages(self) -> list[Stage]:
        # A layer's info is replaced with its weights, whose type may change.
        for stage in self._planned:
            if stage.layer:
                stage.layer = self._layers[stage.layer.name].info
        return self._planned


def _plan_stages(parts: Sequence[Part]) -> list[Stage]:
    """A layer takes in the producer before it."""
    stages: list[Stage] = []
    for index, part in enumerate(parts):
        if not isinstance(part, Linear):
            stages.append(Stage(_label(index, part), part, None))
        elif stages and stages[-1].layer is None:
            stages[-1].layer = part.info
        else:
            stages.append(Stage(_label(index, part), None, part.info))
    return stages


def _name(part: object) -> str:
    return f'layer "{part.name}"' if isinstance(part, Linear) else type(part).__name__


def _label(index: int, part: object) -> str:
    return f"part {index} of the block ({_name(part)})"


def _check(parts: Sequence[object], session_id: str) -> None:
    if not parts:
        raise InvalidArgumentError("a block needs at least one part")
    for index, part in enumerate(parts):
        if fault := _fault(part, parts[:index], session_id):
            raise InvalidArgumentError(f"{_label(index, part)}: {fault}")


def _fault(part: object, before: Sequence[object], session_id: str) -> str | None:
    """Why `part` cannot follow these parts, if it cannot."""
    twice = "it appears twice, and each part has one gradient"
    if isinstance(part, Linear):
        if part.session_id != session_id:
            return "it belongs to another session"
        return twice if _name(part) in map(_name, before) else None
    if isinstance(part, SwiGLU):
        if part.up is not None:
            return "a block cannot take up; stack the gate's and up's weights in one layer"
        return None
    if not isinstance(part, LayerNorm | RMSNorm):
        return "expected an fp8d.Linear, LayerNorm, RMSNorm or SwiGLU"
    if part in before:
        return twice
    if part.residual is None:
        return None
    if part.residual is not BLOCK_INPUT:
        return "a residual in a block must be fp8d.BLOCK_INPUT"
    # The server adds a residual's gradient only to that of a norm's input, and only one.
    if not before or not isinstance(before[0], LayerNorm | RMSNorm):
        return "a residual needs another norm as the block's first part"
    if any(getattr(earlier, "residual", None) is not None for earlier in before):
        return "a block can have only one residual"
    return None
