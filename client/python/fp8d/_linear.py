"""Linear layers whose weights stay on the server."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import TYPE_CHECKING

from fp8d._errors import InvalidArgumentError, NotFoundError
from fp8d._frameworks import Array, TensorLike, framework_of, load
from fp8d._info import LayerInfo, layer_info
from fp8d._items import Product, Weights
from fp8d._tensors import float_type
from fp8d._transport import Transport
from fp8d.v1 import layer_pb2

if TYPE_CHECKING:
    from fp8d._session import Session


class Linear:
    """y = x @ weight.T + bias in FP8. Made by `Session.linear` or found by `Session.layer`.

    Attributes:
        info: The layer as of this object's last change to it.
        nonfinite: The NaNs and infinities in the operands that the last forward cast.
        clipped: The clipped elements in those operands.
    """

    def __init__(self, transport: Transport, session: Session, info: LayerInfo) -> None:
        self._transport = transport
        self._stub = transport.connection.stub
        self._session = session
        self.info = info
        self.nonfinite = 0
        self.clipped = 0

    @property
    def name(self) -> str:
        return self.info.name

    def forward(self, x: TensorLike, *, out_dtype: object = None, record: bool = True) -> Array:
        """Maps [..., K] to [..., N], in `x`'s type unless `out_dtype` is given.

        `record=False` leaves the layer's slots as they were, as evaluation should.
        """
        label = f'layer "{self.name}": input'
        source, framework = load(x, label), framework_of(x, label)
        if source.shape[-1:] != (self.info.in_features,):
            raise InvalidArgumentError(
                f"{label} is {source}, but its last dimension must be {self.info.in_features}"
            )
        dtype = source.dtype if out_dtype is None else float_type(out_dtype)
        # A type that cannot be returned must fail before the call records an amax.
        framework.native_type(dtype)
        item = Product(self.name, source, dtype, (*source.shape[:-1], self.info.out_features))
        new_request = partial(
            layer_pb2.ForwardRequest, step=self._session.step_number, read_only=not record
        )
        [(output, self.nonfinite, self.clipped)] = self._transport.send(
            self._stub.Forward, new_request, self._session.id, [item]
        )
        return framework.export(output)

    def set_weights(self, weight: TensorLike | None = None, bias: TensorLike | None = None) -> None:
        """Replaces the weight, the bias or both. Their shapes cannot change."""
        new_request = partial(layer_pb2.SetWeightsRequest, layer=self.name)
        [layer] = self._transport.send(
            self._stub.SetWeights, new_request, self._session.id, [Weights(self.name, weight, bias)]
        )
        self.info = layer_info(layer)

    def close(self) -> None:
        """Frees the layer on the server, for every holder of the session. Its slots stay."""
        request = layer_pb2.DeleteLayerRequest(session_id=self._session.id, layer=self.name)
        with contextlib.suppress(NotFoundError):
            self._transport.connection.call(self._stub.DeleteLayer, request)

    def __repr__(self) -> str:
        info = self.info
        return (
            f"<fp8d.Linear {info.name!r} {info.in_features} -> {info.out_features} {info.recipe}>"
        )
