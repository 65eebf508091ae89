"""What a client and a session offer beside their calls: shared memory and background calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from fp8d._errors import InvalidArgumentError
from fp8d._frameworks import NUMPY, Array, framework_on
from fp8d._futures import CallQueue
from fp8d._home import Home, recovering
from fp8d._routes import TransportChoice
from fp8d._tensors import float_type

_Result = TypeVar("_Result")


class Endpoint:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._queue = CallQueue()

    @property
    def address(self) -> str:
        """Of the server that this object's calls go to now."""
        return self._home.transport.server.address

    @recovering
    def transport(self, device: object = "cpu") -> TransportChoice:
        """How tensors on this device travel, and why. It sets the transport up and tests it."""
        return self._home.transport.choice(None if device == "cpu" else framework_on(device).gpu)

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
        return self._home.transport.empty(float_type(dtype), sides, framework)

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
        return self._queue.submit(partial(call, *args, **kwargs), timeout)
