"""Arguments that are one value, or a list, tuple or dict of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from fp8d._errors import InvalidArgumentError


class Batch:
    """Flattens such an argument, and gives its results the same form."""

    def __init__(self, given: object) -> None:
        self._given = given
        self.keys: list[Any] | None = None
        if isinstance(given, Mapping):
            self.keys, self.values = list(given), list(given.values())
            self.names = [str(key) for key in self.keys]
        elif isinstance(given, list | tuple):
            self.values = list(given)
            self.names = [str(index) for index in range(len(given))]
        else:
            self.values, self.names = [given], [""]

    def align(self, option: object, what: str) -> list[Any]:
        """One value an item, from a single value for all or from a batch of the same form."""
        if isinstance(option, Mapping):
            if self.keys is None or set(option) != set(self.keys):
                raise InvalidArgumentError(f"{what} is a dict, so it needs the tensors' own keys")
            return [option[key] for key in self.keys]
        if isinstance(option, list | tuple):
            if len(option) != len(self.values):
                raise InvalidArgumentError(
                    f"{what} has {len(option)} entries for {len(self.values)} tensors"
                )
            return list(option)
        return [option] * len(self.values)

    def rebuild(self, results: Sequence[object]) -> Any:
        if self.keys is not None:
            return dict(zip(self.keys, results, strict=True))
        if isinstance(self._given, list):
            return list(results)
        return tuple(results) if isinstance(self._given, tuple) else results[0]


def label_of(name: str) -> str:
    """How errors refer to an item, in the server's own words."""
    return f'tensor "{name}"' if name else "tensor"
