"""Has a converted layer run as the plain one does, in its own type."""

from __future__ import annotations

from torch import nn

# An instance has it only while it runs wide, so a transformer layer's snapshot sees each change.
ATTRIBUTE = "_wide_because"


def set_wide(layer: nn.Module, cause: str, applies: bool) -> None:
    """A cause may apply several times, as under nested blocks."""
    causes = list(vars(layer).pop(ATTRIBUTE, ()))
    if applies:
        causes.append(cause)
    elif cause in causes:
        causes.remove(cause)
    if causes:
        vars(layer)[ATTRIBUTE] = tuple(causes)
