"""A weight that needs no gradient, kept as FP8 alone."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import fp8d
from fp8d._tensors.frameworks import outside_inference_mode

BLOCK = 128
_View = Callable[[Tensor], Tensor]


@dataclasses.dataclass(eq=False)
class Stored:
    """What a frozen weight and its views share.

    Attributes:
        payload: E4M3 bytes as [N, K], or as [experts, N, K]. Nothing writes to them.
        scale_inv: In fp32: a scalar, one for each row, or a matrix for blocks of 128 x 128.
            A stack of experts has a scalar or such a matrix for each.
        transposed: Whether the module holds the weight as [K, N].
        written: The values, once a write has changed them. They are then the weight.
    """

    payload: Tensor
    scale_inv: Tensor
    dtype: torch.dtype
    transposed: bool = False
    written: Tensor | None = None
    on_write: Callable[[], None] | None = None

    def to(self, device: torch.device, dtype: torch.dtype) -> Stored:
        payload, scale_inv = self.payload.to(device), self.scale_inv.to(device)
        return dataclasses.replace(self, payload=payload, scale_inv=scale_inv, dtype=dtype)

    def values(self) -> Tensor:
        if self.written is not None:
            return self.written
        values, scales = self.payload.view(torch.float8_e4m3fn).float(), self.scale_inv
        if scales.ndim == values.ndim:
            scales = scales.repeat_interleave(BLOCK, -1)[..., : values.shape[-1]]
            bands = zip(torch.split(values, BLOCK, -2), torch.split(scales, 1, -2), strict=True)
            for band, band_scales in bands:
                band.mul_(band_scales)
        else:
            values *= scales.reshape(-1, *[1] * (values.ndim - 1))
        return (values.t() if self.transposed else values).to(self.dtype).contiguous()


class FrozenWeight(Tensor):
    """It reads as a wide tensor. A write that changes it, or a wish for a gradient, thaws it.

    Attributes:
        is_whole: Whether it has all of the stored values in their places, as few views have.
    """

    stored: Stored
    is_whole: bool
    _views: tuple[_View, ...]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, stored: Stored, views: tuple[_View, ...] = (), like: Tensor | None = None
    ) -> FrozenWeight:
        """Without views, it is a parameter."""
        _refuse_as_data()
        shape = stored.payload.shape[:: -1 if stored.transposed else 1]
        whole = torch.empty(shape, dtype=stored.dtype, device="meta")
        like = whole if like is None else like
        weight = Tensor._make_wrapper_subclass(
            cls, like.shape, strides=like.stride(), dtype=like.dtype, device=stored.payload.device
        )
        is_whole = (like.shape, like.stride(), like.dtype) == (shape, whole.stride(), whole.dtype)
        vars(weight).update(stored=stored, is_whole=is_whole, _views=views, _is_param=not views)
        return weight

    def has_bytes(self, transposed: bool = False) -> bool:
        """Whether the stored bytes are this weight, for a module that holds it so."""
        stored = self.stored
        return self.is_whole and stored.written is None and stored.transposed == transposed

    def widen(self) -> Tensor:
        return functools.reduce(
            lambda values, view: view(values), self._views, self.stored.values()
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenWeight(size={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._plain())  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def _plain(self) -> Tensor:
        values = self.widen().clone()
        return values if self._views else nn.Parameter(values, False)

    @property
    def data(self) -> Tensor:
        """It has real memory, since it may be assigned to another tensor's `data`."""
        if self.stored.written is not None:
            return self.widen().detach()
        with outside_inference_mode():
            loan = _Loan(self.stored)
        return _Lent.of(functools.reduce(lambda x, view: view(x), self._views, loan.values), loan)

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is self:
            return
        wide = values.widen() if isinstance(values, FrozenWeight) else values.detach()
        wide, stored = wide.as_subclass(Tensor), self.stored
        replacement: Tensor = nn.Parameter(wide, False)
        if not self._views:
            is_same = stored.written is None and wide.shape == self.shape
            if is_same and wide.is_floating_point() and torch.equal(self.widen().to(wide), wide):
                replacement = FrozenWeight(stored.to(wide.device, wide.dtype))
            else:
                _announce(stored)
        torch.utils.swap_tensors(self, replacement)  # type: ignore[no-untyped-call]

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            self.thaw()
            self.requires_grad_()
        return self

    def thaw(self) -> None:
        """Makes this very object a plain parameter. PyTorch raises if a view of it is held."""
        with outside_inference_mode():
            plain = nn.Parameter(self.widen(), False)
        torch.utils.swap_tensors(self, plain)  # type: ignore[no-untyped-call]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func._can_decompose():
            return func.decompose(*args, **kwargs)
        if func.is_view:
            return args[0]._view(lambda base: func(base, *args[1:], **kwargs))
        given = dict(zip((spec.name for spec in func._schema.arguments), args, strict=False))
        targets = [
            (given | kwargs).get(spec.name)
            for spec in func._schema.arguments
            if spec.alias_info and spec.alias_info.is_write
        ]
        frozen = [target.stored for target in tree_leaves(targets) if isinstance(target, cls)]
        with contextlib.ExitStack() as writes:
            for stored in frozen:
                writes.enter_context(_writing(stored))
            wide_args, wide_kwargs = tree_map_only(cls, cls.widen, (args, kwargs))
            result = func(*wide_args, **wide_kwargs)
        return targets[0] if frozen and isinstance(result, Tensor) else result

    def _view(self, view: Callable[[Tensor], Any]) -> Any:
        """The view is noted, so that a write through it reaches the weight."""
        found = view(
            torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")
        )
        if isinstance(found, Tensor):
            return FrozenWeight(self.stored, (*self._views, view), found)
        return [
            FrozenWeight(self.stored, (*self._views, functools.partial(_one_of, view, i)), like)
            for i, like in enumerate(found)
        ]


@functools.cache
def _refuse_as_data() -> torch.library.Library:
    """Makes `plain.data = frozen` raise. PyTorch would allow it, and crash on the missing memory.

    No hook of the subclass sees that assignment, but its check of the two types is an operator.
    The kernel's key is above autograd's, and only subclasses and dispatch modes have it.
    """
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(target: Tensor, source: Tensor) -> bool:
        if isinstance(source, FrozenWeight) and not isinstance(target, FrozenWeight):
            raise fp8d.InvalidArgumentError(
                "a frozen FP8 weight has no wide memory to share; assign its .data or its .clone()"
            )
        return bool(check.decompose(target, source))

    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    library.impl(check, is_compatible, "PythonTLSSnapshot")  # type: ignore[no-untyped-call]
    return library


class _Loan:
    """A frozen weight's values, which become the weight if they are changed."""

    def __init__(self, stored: Stored) -> None:
        self._stored, self.values = stored, stored.values()
        self._version = self.values._version

    def notice_writes(self) -> None:
        if self.values._version != self._version:
            self._version = self.values._version
            self._compare()

    def __del__(self) -> None:
        """Not every write counts as a version."""
        if not sys.is_finalizing():
            self._compare()

    def _compare(self) -> None:
        stored = self._stored
        if stored.written is None and not _have_same_bits(self.values, stored.values()):
            stored.written = self.values
            _announce(stored)


class _Lent(Tensor):
    """A view of a loan's values."""

    _loan: _Loan

    @staticmethod
    def of(view: Tensor, loan: _Loan) -> Tensor:
        lent = view.as_subclass(_Lent)
        lent._loan = loan
        return lent

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        loans = [each._loan for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]

        is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]

        def relend(result: Tensor) -> Tensor:
            shares = (loan for loan in loans if is_alias(result, loan.values))
            loan = None if type(result) is not Tensor else next(shares, None)
            return result if loan is None else cls.of(result, loan)

        with torch._C.DisableTorchFunctionSubclass():
            if func in (Tensor.__deepcopy__, Tensor.__reduce_ex__):
                args = args[0].clone(), *args[1:]
            result = func(*args, **kwargs or {})
            for loan in loans:
                loan.notice_writes()
            is_sequence = type(result) in (tuple, list)
            if not (isinstance(result, Tensor) or is_sequence) or func is Tensor.__reduce_ex__:
                return result
            return tree_map_only(Tensor, relend, result)


def _have_same_bits(a: Tensor, b: Tensor) -> bool:
    return a.is_meta or torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def _one_of(views: Callable[[Tensor], Sequence[Tensor]], index: int, base: Tensor) -> Tensor:
    return views(base)[index]


@contextlib.contextmanager
def _writing(stored: Stored) -> Any:
    """A write that changes nothing, as DDP's first broadcast, leaves the weight frozen."""
    if stored.written is not None:
        yield
        return
    with outside_inference_mode():
        stored.written = written = stored.values()
    try:
        yield
    finally:
        stored.written = None
        if not _have_same_bits(written, stored.values()):
            stored.written = written
            _announce(stored)


def _announce(stored: Stored) -> None:
    if stored.on_write:
        stored.on_write()
