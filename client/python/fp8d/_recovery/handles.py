"""The handles under which the server keeps a layer's or a block's forward passes."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from fp8d._errors import InvalidArgumentError, NotFoundError, StepLostError
from fp8d._tensors.types import Spec
from fp8d._transport.server_binding import ServerBinding
from fp8d.v1 import layer_pb2


class KeptPass(NamedTuple):
    """A forward pass, as its backward pass needs to know it."""

    input: Spec
    output: Spec
    # The last dimension of each part's output, which bounds the size of its gradients.
    widths: Sequence[int]
    # How errors name what gave the output.
    last_part: str
    starts_with_norm: bool = False
    # A layer takes a gradient of any type and layout; a norm or a SwiGLU takes its input's.
    ends_with_producer: bool = False
    # Only for experts.
    router_weights: Spec | None = None


class Handles:
    """One owner's forward passes, by the caller's names; None names the default one.

    The server has one namespace a session, so its names start with a token that no other layer,
    block or holder of the session has.
    """

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self._token = secrets.token_urlsafe(6)
        # None for a pass that was lost with a server.
        self._kept: dict[str | None, KeptPass | None] = {}

    def on_server(self, name: str | None) -> str:
        if name is not None and (not isinstance(name, str) or not name):
            raise InvalidArgumentError(
                f"{self.owner}: a handle must be a non-empty string, got {name!r}"
            )
        return f"{self._token}/{name or ''}"

    def names(self) -> list[str | None]:
        return list(self._kept)

    def add(self, name: str | None, kept: KeptPass) -> None:
        self._kept[name] = kept

    def find(self, name: str | None) -> KeptPass:
        kept = self._kept.get(name)
        if kept:
            return kept
        which = "its default handle" if name is None else f'the handle "{name}"'
        if name not in self._kept:
            raise NotFoundError(
                f"{self.owner} keeps nothing under {which}; each backward needs its own forward"
            )
        raise StepLostError(
            f"{self.owner}: the forward pass under {which} was lost with the server; call "
            "restart_step() and repeat the step"
        )

    def lose(self) -> None:
        self._kept = dict.fromkeys(self.names())

    def forget(self, name: str | None) -> None:
        self._kept.pop(name, None)

    def drop(self, binding: ServerBinding, names: Sequence[str | None]) -> None:
        """Frees these passes on the server, and forgets them."""
        handles = [self.on_server(name) for name in names]
        binding.call_in_parts(lambda part: layer_pb2.DropHandlesRequest(handles=part), handles)
        for name in names:
            self.forget(name)
