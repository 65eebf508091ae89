"""Tensors that are not computed until it is known which block of the engine can do it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8d.torch._binding.binding import Binding
from fp8d.torch._equivalence import proofs
from fp8d.torch._fusion.tape import RECORDER
from fp8d.torch._local.runner import LocalRunner
from fp8d.torch._modules.converted import output_type

_MAX_BLOCKS = 64
_PLAIN_TYPES = (Tensor, nn.Parameter)
_WIDE = (torch.bfloat16, torch.float16, torch.float32)


class Adapter(NamedTuple):
    a: nn.Linear
    b: nn.Linear
    scale: float


class Step(NamedTuple):
    """A part of a block, as in a Signature, with its parameters. A layer has its binding."""

    part: tuple[Hashable, ...]
    parameters: tuple[Tensor | None, ...] = ()
    binding: Binding | None = None

    @staticmethod
    def of_layer(layer: Any, kind: str, adapter: Adapter | None) -> Step:
        binding, operands = layer._binding, layer.operands()
        if adapter is None:
            return Step((kind, binding.local_options), operands, binding)
        factors = adapter.a.weight, adapter.b.weight
        return Step((kind, binding.local_options, adapter.scale), (*operands, *factors), binding)

    @staticmethod
    def of_norm(module: Any, norm: proofs.Norm, x: Tensor, any_type: bool) -> Step | None:
        """None unless its parameters are on x's device, and have x's type or may have any."""
        weight, bias = module._parameters["weight"], module._parameters.get("bias")
        for p in (weight,) if bias is None else (weight, bias):
            if not is_plain(p) or p.device != x.device:
                return None
            if not any_type and p.dtype != x.dtype:
                return None
        if norm.adds_one:
            weight = weight.float() + 1
        return Step(("norm", norm.producer, norm.eps, None), (weight, bias))


class Blocks:
    """Runs the blocks of one call of a transformer layer.

    Attributes:
        ahead: By their stand-ins, k and v with the input that they were computed from.
        has_called_out: Whether an unfused module has run, which may have added hooks.
    """

    def __init__(self, training: bool, owner: Binding) -> None:
        self._training, self._owner, self.has_called_out = training, owner, False
        self.ahead: dict[object, tuple[object, Tensor]] = {}
        # The last input of a norm, and the same tensor as its block has returned it.
        self._passed: tuple[Tensor, Tensor] | None = None

    def outputs(self, x: Tensor, steps: Sequence[Step]) -> Any:
        """A tensor, or one for each of the siblings that end the block."""
        if not (steps[0].part[0] == "norm" and x.requires_grad and torch.is_grad_enabled()):
            return self._run(x, steps)
        *outputs, passed = self._run(x, [*steps, Step(("pass",))])
        self._passed = x, passed
        return outputs if len(outputs) > 1 else outputs[0]

    def sum(self, x: Tensor, steps: Sequence[Step], residual: Tensor) -> Tensor:
        is_input = residual is x and steps[0].part[0] == "norm"
        end = Step(("add_input",)) if is_input else Step(("add",), (self.residual(residual),))
        y: Tensor = self._run(x, [*steps, end])
        return y

    def norm(self, x: Tensor, steps: Sequence[Step]) -> Tensor:
        """A block with no layer."""
        y: Tensor = run_block(x, steps, x.dtype, self._training, self._owner)
        return y

    def residual(self, x: Any) -> Any:
        """The same values. If a norm has read them, its kernel then adds up their two gradients."""
        return self._passed[1] if self._passed and self._passed[0] is x else x

    def _run(self, x: Tensor, steps: Sequence[Step]) -> Any:
        return run_block(x, steps, output_type(x), self._training)


def run_block(
    x: Tensor, steps: Sequence[Step], dtype: torch.dtype, training: bool, owner: Any = None
) -> Any:
    """A block that has no layer needs the binding of one as its `owner`."""
    parts, tensors, bindings = zip(*steps, strict=True)
    names = tuple([binding.name for binding in bindings if binding])
    owner = owner or next(filter(None, bindings))
    if (runner := owner.blocks.get((parts, names))) is None:
        if len(owner.blocks) == _MAX_BLOCKS:  # An adapter's scale may change at every step.
            owner.blocks.clear()
        runner = LocalRunner(owner.label, owner.local.scaling, names, parts)
        owner.blocks[parts, names] = runner
    return RECORDER.get().call(partial(_call, runner, dtype, training), x, *sum(tensors, ()))


def _call(
    runner: LocalRunner, dtype: torch.dtype, training: bool, x: Tensor, *parameters: Tensor | None
) -> Any:
    return runner.call(x, parameters, dtype, training)


def is_plain(x: Any) -> bool:
    return type(x) in _PLAIN_TYPES and x.dtype in _WIDE and x.numel() > 0


class Deferred:
    """Any use that a subclass does not expect computes the tensor, and acts on that.

    Attributes:
        x, steps: The input and the parts of a block that would compute it.
    """

    x: Tensor
    steps: tuple[Step, ...]
    _value: Tensor | None = None

    def _compute(self) -> Tensor:
        raise NotImplementedError

    @property
    def is_pending(self) -> bool:
        return self._value is None

    def value(self) -> Tensor:
        if self._value is None:
            self._value = self._compute()
        return self._value

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value(), name)

    def __add__(self, other: Any) -> Any:
        return self.value() + computed(other)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Activated) and not isinstance(self, Activated):
            return other * self
        return self.value() * computed(other)

    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_sum = function is Tensor.add and len(args) == 2 and not kwargs
        if is_sum and isinstance(args[1], Deferred):
            return args[1] + args[0]
        return function(*computed(args), **computed(kwargs or {}))


def _acts_on_values(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.value(), name)(*computed(others))


# Python looks operators up in the class, where __getattr__ is not asked.
for _name in "getitem matmul neg pow radd rmul rsub rtruediv sub truediv".split():  # noqa: SIM905
    setattr(Deferred, f"__{_name}__", _acts_on_values(f"__{_name}__"))


def computed(value: Any) -> Any:
    """With each deferred tensor in it replaced."""
    if isinstance(value, Deferred):
        return value.value()
    if type(value) in (tuple, list):
        return type(value)(map(computed, value))
    return {k: computed(v) for k, v in value.items()} if type(value) is dict else value


def call_unfused(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    RECORDER.get().spoil()
    return module(*computed(args), **computed(kwargs))


class Projected(Deferred):
    """The output of a block that ends in a layer.

    Attributes:
        has_lora: If so, the block adds no residual, whose rounding would erase a small adapter's
            term. That holds while the adapter is off too, so that a reference has the same bits.
    """

    def __init__(self, blocks: Blocks, x: Tensor, steps: tuple[Step, ...], has_lora: bool) -> None:
        self.blocks, self.x, self.steps, self.has_lora = blocks, x, steps, has_lora

    def _compute(self) -> Tensor:
        y: Tensor = self.blocks.outputs(self.x, self.steps)
        return y

    def __add__(self, residual: Any) -> Any:
        x, weight = self.x, self.steps[-1].parameters[0]
        assert weight is not None
        if self.has_lora:
            return self.value() + self.blocks.residual(computed(residual))
        if (
            self.is_pending
            and type(residual) is Tensor
            and (residual.shape, residual.device) == ((*x.shape[:-1], weight.shape[0]), x.device)
            and residual.dtype in (output_type(x), torch.float32)
        ):
            return self.blocks.sum(x, self.steps, residual)
        return super().__add__(residual)

    def chunk(self, chunks: int, dim: int = 0) -> Sequence[Any]:
        if (chunks, dim) == (2, -1):
            return Half(self, 0), Half(self, 1)
        return self.value().chunk(chunks, dim)


class Half(Deferred):
    """Of each row of a layer's output."""

    def __init__(self, whole: Projected, index: int) -> None:
        self.whole, self.index = whole, index

    def _compute(self) -> Tensor:
        return self.whole.value().chunk(2, -1)[self.index]


class Normed(Deferred):
    """A norm of a tensor, which a layer or RoPE may take in."""

    def __init__(self, blocks: Blocks, module: nn.Module, step: Step, x: Tensor) -> None:
        self.blocks, self.module, self.x, self.steps = blocks, module, x, (step,)

    def _compute(self) -> Tensor:
        y: Tensor = call_unfused(self.module, self.x)
        return y

    def by_itself(self) -> Tensor:
        """Its value, by a block of its own unless a wider weight might widen the result."""
        if self.is_pending and self.module.weight.dtype == self.x.dtype:
            self._value = self.blocks.norm(self.x, self.steps)
        return self.value()

    def view(self, *shape: Any) -> Tensor:
        """A norm over all heads is split into them next, so RoPE cannot take it in."""
        return self.by_itself().view(*shape)

    @property
    def shape(self) -> torch.Size:
        return self.x.shape

    def transpose(self, first: int, second: int) -> Any:
        if not (self.is_pending and all(0 <= dim < self.x.ndim - 1 for dim in (first, second))):
            return self.value().transpose(first, second)
        return Normed(self.blocks, self.module, self.steps[0], self.x.transpose(first, second))


class PostNormed(Deferred):
    """A norm of a layer's output, whose backward pass runs in that layer's cast."""

    def __init__(self, step: Step, source: Projected) -> None:
        self.blocks, self.x = source.blocks, source.x
        self.steps = *source.steps, step

    def _compute(self) -> Tensor:
        y: Tensor = self.blocks.outputs(self.x, self.steps)
        return y

    def __add__(self, residual: Any) -> Any:
        return self.value() + self.blocks.residual(computed(residual))


class Activated(Deferred):
    """An activation of a layer's output, or of the first half of that."""

    def __init__(self, module: nn.Module, name: str, gate: Projected | Half) -> None:
        self.module, self.name, self.gate = module, name, gate

    def _compute(self) -> Tensor:
        y: Tensor = call_unfused(self.module, self.gate)
        return y

    def as_input(self) -> tuple[Tensor, tuple[Step, ...]] | None:
        gate = self.gate
        if isinstance(gate, Half) or not gate.is_pending:
            return None
        return gate.x, (*gate.steps, Step(("activation", self.name)))

    def __mul__(self, up: Any) -> Any:
        gate = self.gate
        if isinstance(gate, Half) and isinstance(up, Half):
            whole = gate.whole
            is_swiglu = (self.name, gate.index, up.index) == ("silu", 0, 1)
            if is_swiglu and up.whole is whole and whole.is_pending:
                return Gated(self, up, whole.x, (*whole.steps, Step(("swiglu",))))
        elif isinstance(gate, Projected) and isinstance(up, Projected) and _are_siblings(gate, up):
            sibling = up.steps[-1]._replace(part=("sibling", *up.steps[-1].part[1:]))
            return Gated(self, up, up.x, (*gate.steps, sibling, Step(("activation", self.name))))
        return self.value() * computed(up)


def _are_siblings(a: Projected, b: Projected) -> bool:
    return (
        a.is_pending
        and b.is_pending
        and a.x is b.x
        and a.steps[-1].part[:2] == b.steps[-1].part[:2]
        and list(map(id, a.steps[:-1])) == list(map(id, b.steps[:-1]))
    )


class Gated(Deferred):
    """activation(gate) * up, which a layer may take in."""

    def __init__(self, gate: Activated, up: Deferred, x: Tensor, steps: tuple[Step, ...]) -> None:
        self.gate, self.up, self.x, self.steps = gate, up, x, steps

    def _compute(self) -> Tensor:
        return self.gate.value() * self.up.value()


def as_input(value: Any) -> tuple[Any, tuple[Step, ...]]:
    """The input and the first parts of a block whose next part is a layer that reads `value`."""
    if isinstance(value, Deferred) and value.is_pending:
        if isinstance(value, (Normed, Gated)):
            return value.x, value.steps
        if isinstance(value, Activated) and (found := value.as_input()):
            return found
    return computed(value), ()
