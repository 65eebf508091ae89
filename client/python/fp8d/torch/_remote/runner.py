"""Runs a module's passes on the server, and ties what is kept there to autograd's graph."""

from __future__ import annotations

import abc
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import fp8d
from fp8d._errors import StaleWeightsError
from fp8d.torch._keys import Keyed
from fp8d.torch._ranks import note_data_parallel
from fp8d.torch._remote.weight_sync import WeightSync

Chain = fp8d.Linear | fp8d.Block

# Of a pass that is lost with its server each time.
ATTEMPTS = 8
_NUMBERS = itertools.count(1)


class _Pass(NamedTuple):
    chain: Chain
    # Its callback drops the pass, unless this tuple dies first.
    watch: weakref.ref[Any]


class Runner(Keyed, abc.ABC):
    """A pass is kept under a ticket: a host tensor with its number, which autograd saves.

    So the pass lives exactly as long as a saved activation would, under checkpointing and
    torch.compile too.

    Attributes:
        counts: The nonfinite values, clipped values and recasts of all its passes.
        replays: Whether autograd saves a pass's input too, to run it again if the server no
            longer has it.
    """

    def __init__(self, label: str, syncs: Sequence[WeightSync], replays: bool) -> None:
        super().__init__()
        self.label, self.syncs, self.replays = label, syncs, replays
        self.counts: Counter[str] = Counter()
        self._earlier: Counter[str] = Counter()
        self._passes: dict[int, _Pass] = {}

    def run(
        self, x: Tensor, parameters: Sequence[Tensor], dtype: torch.dtype, record: bool
    ) -> Tensor:
        """A forward pass that the server does not keep."""
        return self._restoring(x, parameters, dtype, {"record": record, "keep": False})

    def forward(
        self, x: Tensor, parameters: Sequence[Tensor], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Returns the output and the ticket."""
        number = next(_NUMBERS)
        memory = np.array([number])
        watch = weakref.ref(memory, lambda _: self._drop(number))

        def keep(chain: Chain) -> None:
            # Before the call, which the server may carry out even if it is interrupted.
            self._passes[number] = _Pass(chain, watch)

        y = self._restoring(x, parameters, dtype, {"handle": str(number)}, keep)
        return y, torch.from_numpy(memory)

    def keeps(self, ticket: Tensor) -> bool:
        return int(ticket) in self._passes

    def backward(self, ticket: Tensor, grad: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        """`needs` and the result have an entry for the input, and one for each parameter."""
        number = int(ticket)
        if number not in self._passes:
            raise fp8d.NotFoundError(
                f"{self.label}: the server frees a forward pass at its first backward, and with "
                "replay=False neither retain_graph=True nor a saved-tensor hook can repeat it"
            )
        self._passes[number].chain._samples_health = self._is_due("backward")
        try:
            gradients = self._backward(self._passes[number].chain, grad, str(number), needs)
        except fp8d.LostError:
            raise fp8d.StepLostError(
                f"{self.label}: its forward pass was lost with the server; convert with "
                "replay=True to go on through that"
            ) from None
        except fp8d.Error as error:
            self._name_in(error)
            raise
        self._count(self._passes.pop(number).chain)
        return gradients

    def _restoring(
        self,
        x: Tensor,
        parameters: Sequence[Tensor],
        dtype: torch.dtype,
        options: dict[str, Any],
        before: Callable[[Chain], None] = lambda _: None,
    ) -> Tensor:
        """`_forward`. After a restart or a move, setting the weights makes the layers again."""
        note_data_parallel()
        samples = self._is_due("forward")
        for attempt in itertools.count(1):
            try:
                before(chain := self._chain(parameters))
                chain._weight_ids = [sync.weight_id for sync in self.syncs if sync.weight_id]
                chain._samples_health = samples
                y = self._forward(chain, x, dtype, **options)
                break
            except StaleWeightsError as error:
                for sync in self.syncs:
                    sync.forget()
                raise fp8d.FailedPreconditionError(
                    f"{error}; set weights through the module, and give each model of a session "
                    "its own prefix"
                ) from None
            except fp8d.Error as error:
                if isinstance(error, fp8d.StaleStepError) and self.syncs[0].session._catch_up():
                    continue
                if not isinstance(error, fp8d.LostError) or attempt >= ATTEMPTS:
                    self._name_in(error)
                    raise
                for sync in self.syncs:
                    sync.forget()
        self._count(chain)
        return y

    def _is_due(self, direction: str) -> bool:
        """Whether this pass measures its casts."""
        every, earlier = self.syncs[0].sample_every, self._earlier[direction]
        self._earlier[direction] += 1
        return every > 0 and earlier % every == 0

    def _count(self, chain: Chain) -> None:
        self.counts.update(nonfinite=chain.nonfinite, clipped=chain.clipped, recasts=chain.recasts)

    def _drop(self, number: int) -> None:
        if kept := self._passes.pop(number, None):
            kept.chain.drop_handles(str(number), defer=True)

    def _name_in(self, error: fp8d.Error) -> None:
        if self.label not in str(error):
            error.args = (f"{self.label}: {error}",)

    @abc.abstractmethod
    def _chain(self, parameters: Sequence[Tensor]) -> Chain:
        """With these weights."""

    @abc.abstractmethod
    def _forward(self, chain: Any, x: Tensor, dtype: torch.dtype, **options: Any) -> Tensor: ...

    @abc.abstractmethod
    def _backward(
        self, chain: Any, grad: Tensor, handle: str, needs: Sequence[bool]
    ) -> list[Tensor | None]: ...


class LinearRunner(Runner):
    """Its parameters are the weight, as [N, K], and the bias if there is one."""

    def _chain(self, parameters: Sequence[Tensor]) -> Chain:
        weight, *bias = parameters
        return WeightSync.layers({self.syncs[0]: (weight, bias[0] if bias else None)})[0]

    def _forward(self, chain: fp8d.Linear, x: Tensor, dtype: torch.dtype, **options: Any) -> Tensor:
        y: Tensor = chain.forward(x, out_dtype=None if dtype is x.dtype else dtype, **options)
        return y

    def _backward(
        self, chain: fp8d.Linear, grad: Tensor, handle: str, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        found = chain.backward(grad, handle=handle, grad_input=needs[0], grad_weight=any(needs[1:]))
        return list(found[: len(needs)])


class BlockRunner(Runner):
    """Its parameters are the weights of a NormMLP's parts, in their order."""

    def __init__(
        self, label: str, syncs: Sequence[WeightSync], replays: bool, epsilons: Sequence[float]
    ) -> None:
        super().__init__(label, syncs, replays)
        self._epsilons = epsilons
        self._block: fp8d.Block | None = None
        self._built_from: list[int] = []

    def _chain(self, parameters: Sequence[Tensor]) -> Chain:
        norm_weights = parameters[::3]
        weights = zip(self.syncs, parameters[1:], strict=False)
        gate_up, down = WeightSync.layers({sync: (weight, None) for sync, weight in weights})
        # The block keeps these objects alive, so no other can have their ids.
        sources = [id(gate_up), id(down), *map(id, norm_weights)]
        if self._block is None or sources != self._built_from:
            norms = zip(norm_weights, self._epsilons, (None, fp8d.BLOCK_INPUT), strict=False)
            first, *last = (fp8d.RMSNorm(w, eps, residual=residual) for w, eps, residual in norms)
            self._block = self.syncs[0].session.block(first, gate_up, fp8d.SwiGLU(), down, *last)
            self._built_from = sources
        return self._block

    def _forward(self, chain: fp8d.Block, x: Tensor, dtype: torch.dtype, **options: Any) -> Tensor:
        y: Tensor = chain.forward(x, **options)
        return y

    def _backward(
        self, chain: fp8d.Block, grad: Tensor, handle: str, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        found = chain.backward(
            grad, handle=handle, grad_input=needs[0], grad_weight=needs[2] or needs[3]
        )
        return [found.input, *(found[part].weight for part in chain.parts if part in found.parts)]
