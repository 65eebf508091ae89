"""What a client and a session both offer: casts, shared memory and background calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, TypeVar, overload

from fp8d._calls import casts
from fp8d._calls.batch import Batch, label_of
from fp8d._calls.call_queue import enqueue
from fp8d._calls.producers import load_producer
from fp8d._errors import InvalidArgumentError, over_limit
from fp8d._producers import LayerNorm, RMSNorm, SwiGLU
from fp8d._recovery.failover import Failover, recovering
from fp8d._recovery.session_failover import SessionFailover
from fp8d._results import Quantized, TensorScale
from fp8d._routes import TransportChoice
from fp8d._tensors.enums import FORMATS
from fp8d._tensors.frameworks import (
    NUMPY,
    Array,
    Framework,
    TensorLike,
    framework_of,
    framework_on,
    load,
    whereabouts,
)
from fp8d._tensors.types import FLOATS, Tensor, float_type
from fp8d._transport.tensor_codec import Item
from fp8d.v1 import quantize_pb2

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Result = TypeVar("_Result")
_Key = TypeVar("_Key")
_T = TypeVar("_T")

# One value for all tensors, or one for each, in a batch of the tensors' own form.
Each: TypeAlias = _T | Sequence[_T | None] | Mapping[Any, _T | None] | None


class QuantizeOptions(TypedDict, total=False):
    format: str
    granularity: str
    pow2: bool
    layout: str
    scale: Each[float | TensorLike]
    delayed: Each[str] | bool
    record: bool
    guard: bool
    norm: Each[LayerNorm | RMSNorm]
    swiglu: Each[SwiGLU]
    statistics: bool


class Endpoint:
    """The base of `Client` and `Session`.

    A cast takes one tensor, or a list, tuple or dict of them, and answers in that form.
    """

    def __init__(self, failover: Failover) -> None:
        self._failover = failover
        self._queue = ThreadPoolExecutor(1, "fp8d-submit")

    @property
    def address(self) -> str:
        """Of the server that this object's calls go to now."""
        return self._failover.binding.server.address

    @recovering
    def transport(self, device: object = "cpu") -> TransportChoice:
        """How tensors on this device travel, and why. It sets the transport up and tests it."""
        return self._failover.binding.choice(None if device == "cpu" else framework_on(device).gpu)

    @recovering
    def empty(
        self, shape: int | Sequence[int], dtype: object = "fp32", *, device: object = None
    ) -> Array:
        """A tensor that this object's calls read where it lies. Its elements are not set.

        It is PyTorch's if `dtype` is or a `device` is given, and otherwise NumPy's. Where no memory
        is shared on that device, it is an ordinary tensor.
        """
        sides = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        if any(side < 0 for side in sides):
            raise InvalidArgumentError(f"the shape {list(sides)} has a negative dimension")
        if device is None and type(dtype).__module__ == "torch":
            device = "cpu"
        framework = NUMPY if device is None else framework_on(device)
        return self._failover.binding.empty(float_type(dtype), sides, framework)

    def submit(
        self,
        call: Callable[..., _Result],
        /,
        *args: Any,
        timeout: float | None = None,
        **kwargs: Any,
    ) -> Future[_Result]:
        """Runs `call(*args, **kwargs)` in the background, after this object's earlier submissions.

        `call` is any method of the client, a session, a layer or a block, or a function that calls
        several. Leave its tensors unchanged until it has ended. The future's `cancel` also stops a
        call that is running, which the server may then have carried out or not.

        Args:
            timeout: The seconds from now until its deadline.
        """
        return enqueue(self._queue, partial(call, *args, **kwargs), timeout)

    @overload
    def quantize(self, tensors: TensorLike, **options: Unpack[QuantizeOptions]) -> Quantized: ...
    @overload
    def quantize(
        self, tensors: Mapping[_Key, TensorLike], **options: Unpack[QuantizeOptions]
    ) -> dict[_Key, Quantized]: ...
    @overload
    def quantize(
        self, tensors: Sequence[TensorLike], **options: Unpack[QuantizeOptions]
    ) -> Sequence[Quantized]: ...

    def quantize(
        self,
        tensors: object,
        *,
        format: str = "e4m3",
        granularity: str = "tensor",
        pow2: bool = False,
        layout: str = "row_major",
        scale: Each[float | TensorLike] = None,
        delayed: Each[str] | bool = None,
        record: bool = True,
        guard: bool = False,
        norm: Each[LayerNorm | RMSNorm] = None,
        swiglu: Each[SwiGLU] = None,
        statistics: bool = False,
    ) -> Any:
        """Casts FP32, BF16 or FP16 tensors to FP8.

        Args:
            format: "e4m3" or "e5m2".
            granularity: "tensor", "row", "column", "1x128", "128x1", "128x128" or "mx".
            pow2: Rounds scales down to powers of two.
            layout: "row_major", "transposed" or "both".
            scale: Casts with this scale, one a group, instead of a dynamic one.
            delayed: Takes the scale from the history of the session's slot of this name.
                True names the slots by a dict's keys.
            record: False leaves the slots as they were, as evaluation should.
            guard: With `delayed`, casts again, dynamically, if the slot's scale clipped the tensor
                or was over 16 times too small. Shards that share a scale must leave it off.
            norm: Casts the norm of the input.
            swiglu: Casts the gated activation of the input.
            statistics: Also measures what the cast lost.

        `scale`, `delayed`, `norm` and `swiglu` take one value for all tensors or one for each.
        """
        options = casts.CastOptions(format, granularity, layout, pow2, record, guard, statistics)
        batch, failover, key = Batch(tensors), self._failover, None
        if delayed is True and batch.keys is None:
            raise InvalidArgumentError("delayed=True names slots by keys, so it needs a dict")
        named = batch.keys if delayed is True else None if delayed is False else delayed
        slots = batch.align(named, "delayed")
        session = failover if named is not None and isinstance(failover, SessionFailover) else None
        if session:
            session.drain()
        if scale is norm is swiglu is None and set(map(type, slots)) <= {str, type(None)}:
            key = self._key(batch, options.delayed_template.SerializeToString(), *slots)

        def cast() -> list[casts.CastResult]:
            step = session.ledger.step if session else 0
            if (results := failover.binding.repeat(key, step=step)) is None:
                given = map(batch.align, (scale, norm, swiglu), ("scale", "norm", "swiglu"))
                plan = partial(self._plan_cast, options)
                items = list(map(plan, batch.names, batch.values, slots, *given))
                new_request = partial(quantize_pb2.QuantizeRequest, step=step)
                results = failover.binding.send(new_request, items, key)
            if session and record:
                pairs, number = zip(slots, results, strict=True), options.template.format
                session.record(step, [(slot, number, result[-1]) for slot, result in pairs if slot])
            return results

        return batch.rebuild(casts.assemble(failover.run(cast)))

    @overload
    def dequantize(self, tensors: Quantized, dtype: object = ...) -> Array: ...
    @overload
    def dequantize(
        self, tensors: Mapping[_Key, Quantized], dtype: object = ...
    ) -> dict[_Key, Array]: ...
    @overload
    def dequantize(self, tensors: Sequence[Quantized], dtype: object = ...) -> Sequence[Array]: ...

    @recovering
    def dequantize(self, tensors: object, dtype: object = "fp32") -> Any:
        """Widens payloads on the server to `dtype`: "fp32", "bf16", "fp16" or such a dtype."""
        batch, result_type = Batch(tensors), float_type(dtype)
        items = [
            casts.dequantization(self._checked_name(name), value, result_type)
            for name, value in zip(batch.names, batch.values, strict=True)
        ]
        return batch.rebuild(self._failover.binding.send(quantize_pb2.DequantizeRequest, items))

    @overload
    def compute_scales(
        self, tensors: TensorLike, *, format: str = ..., pow2: bool = ...
    ) -> TensorScale: ...
    @overload
    def compute_scales(
        self, tensors: Mapping[_Key, TensorLike], *, format: str = ..., pow2: bool = ...
    ) -> dict[_Key, TensorScale]: ...
    @overload
    def compute_scales(
        self, tensors: Sequence[TensorLike], *, format: str = ..., pow2: bool = ...
    ) -> Sequence[TensorScale]: ...

    @recovering
    def compute_scales(self, tensors: object, *, format: str = "e4m3", pow2: bool = False) -> Any:
        """Finds each tensor's amax and dynamic scale, and casts nothing."""
        batch, binding, number = Batch(tensors), self._failover.binding, FORMATS.number(format)
        key = self._key(batch, number, bool(pow2))
        if (results := binding.repeat(key)) is None:
            items = [
                casts.scale_query(self._load(value, label_of(name)))
                for name, value in zip(batch.names, batch.values, strict=True)
            ]
            new_request = partial(quantize_pb2.ComputeScalesRequest, format=number, pow2=bool(pow2))
            results = binding.send(new_request, items, key)
        return batch.rebuild(results)

    def _key(self, batch: Batch, *options: Hashable) -> Hashable:
        """The same for two batches only if they make the same request; None if it is of no use."""
        found = self._failover.binding.shares_memory and whereabouts(batch.values)
        return (options, tuple(batch.names), found) if found else None

    # The server checks all of the following too, but only a call at a time: a batch that takes
    # several calls would by then have recorded its first amaxes.

    def _plan_cast(
        self,
        options: casts.CastOptions,
        name: str,
        value: object,
        slot: Any,
        scale: object,
        norm: object,
        swiglu: object,
    ) -> Item[casts.CastResult]:
        label = label_of(self._checked_name(name))
        framework = framework_of(value, label)
        source = self._load(value, label, framework)
        producer = load_producer(norm, swiglu, source.spec, label)
        if slot is not None:
            if not isinstance(self._failover, SessionFailover):
                raise InvalidArgumentError("delayed scaling needs a session; see client.session()")
            if options.granularity != "tensor":
                raise InvalidArgumentError(
                    f"{label}: delayed scaling needs granularity tensor, not {options.granularity}"
                )
            self._checked_slot(slot)
        return casts.cast(name, source, framework, options, producer, slot, scale)

    def _load(self, value: object, label: str, framework: Framework | None = None) -> Tensor:
        tensor = load(value, label, FLOATS, framework)
        limit = self._failover.binding.limits.max_rank
        if len(tensor.shape) > limit:
            raise over_limit(f"{label}: rank", len(tensor.shape), limit, "max_rank")
        return tensor

    def _checked_name(self, name: str) -> str:
        limit = self._failover.binding.limits.max_name_bytes
        if (size := len(name.encode())) > limit:
            raise over_limit(f'the length of "{name[:40]}"', size, limit, "max_name_bytes")
        return name

    def _checked_slot(self, slot: object) -> str:
        if not isinstance(slot, str) or not slot:
            raise InvalidArgumentError(f"a slot's name must be a non-empty string, got {slot!r}")
        return self._checked_name(slot)
