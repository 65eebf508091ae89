# A caller's mistake raises ValueError, and anything else RuntimeError. A `stream` is a
# cudaStream_t, and 0 on the CPU, where work ends before its call returns.

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from fp8d_engine._parts import Block, Capsule, Cast, Experts, GroupedProducts, Heads, Options

# Each a slot, its format and an amax.
_Amaxes: TypeAlias = Sequence[tuple[str, str, float]]

__version__: str
# A row of a History's table: a scale, and then the open step's totals. Those hold an fp32 amax, and
# end with the count of elements.
ROW_BYTES: int
TOTALS_OFFSET: int
AMAX_OFFSET: int
ELEMENTS_OFFSET: int
SAMPLES_OFFSET: int
# For RoPE, a head's size and its rotated part are multiples of the first, and at most the second.
HEAD_ALIGNMENT: int
MAX_HEAD_SIZE: int

class Device:
    def finish(self, stream: int) -> list[tuple[str, float]]:
        """Waits for the stream, and returns the timed kernels' names and seconds."""

def open_device(gpu: int | None) -> Device:
    """None opens the CPU."""

def check_options(options: Options) -> None: ...
def check_recipe(recipe: str, device: Device) -> None: ...
def check_experts(recipe: str, count: int, width: int, hidden: int, device: Device) -> None: ...
def weight_rule(recipe: str) -> tuple[tuple[int, int], bool]:
    """The `group` and the `pow2` of the Cast that the forward pass makes of a weight."""

class Plan:
    """A block's forward pass and then its backward pass, as phases over numbered buffers.

    The first buffers are the block's tensors. The rest are the plan's own, which the caller
    allocates for the phases from their first use to their last. With `fixed_buffers`, those that
    pass between phases are the same for any number of rows above 0.
    """

    def __init__(
        self, device: Device, block: Block | Experts | GroupedProducts, fixed_buffers: bool
    ) -> None: ...
    @property
    def forward_phases(self) -> int: ...
    @property
    def uses(self) -> list[list[int]]:
        """By phase, the buffers that it reads or writes."""

    @property
    def buffer_bytes(self) -> list[int]: ...
    def launch(
        self,
        phases: Sequence[tuple[Any, ...]],
        buffers: list[Any],
        allocate: Callable[..., Any],
        to_dlpack: Callable[[Any], Capsule],
        stream: int,
        timed: int,
        samples: bool,
    ) -> tuple[int, int] | None:
        """Runs a list of phases, of which it times the one at the index `timed`.

        A phase is its number, its uses, the buffers to make if they are None, and those to free.
        One to make is its number and the arguments of `allocate`. If a buffer needs a packed copy,
        it stops before that phase, and returns the phase's index and the buffer's number.
        """

class History:
    """Scaling state, as `fp8d.Session.state_dict()` gives it. Thread-safe.

    Kernels use it through tables on their devices, with a row for each operand. The methods take
    host copies of those, `count` of them one after another.
    """

    def __init__(self, state: Mapping[str, Any]) -> None: ...
    def load(self, state: Mapping[str, Any]) -> None: ...
    def export(self, open_amaxes: _Amaxes) -> dict[str, Any]: ...
    @property
    def step(self) -> int: ...
    @property
    def margin(self) -> int: ...
    def has_slot(self, slot: str) -> bool: ...
    def add_row(self, slot: str, format: str) -> int: ...
    def reset(self, table: Capsule) -> None:
        """Writes the open step's scales, and empty totals."""

    def counts(self, tables: Capsule, count: int) -> list[tuple[int, int, int, int]]:
        """By row, all steps' elements, nonfinite values, clipped values and recasts."""

    def qualities(self, tables: Capsule, count: int) -> list[tuple[float, float, float] | None]:
        """By row, the SQNR, the flushed share and the amax of its latest samples."""

    def forget_quality(self, row: int) -> None: ...
    def commit(
        self, device: Device, stream: int, tables: Capsule, count: int, amaxes: _Amaxes
    ) -> None:
        """Has the stream commit the step and reset the first table. It does not wait.

        The tables must last until then, or as long as a graph that captures this.
        """

    def keep_records(self) -> None: ...
    def take_records(self, seconds: float) -> list[tuple[Any, ...]]:
        """The fields of fp8d's StepRecord for each commit. It waits for one, or for `wake`."""

    def wake(self) -> None: ...

def identities(dicts: list[dict[Any, Any]]) -> bytes:
    """The addresses of the dicts, their keys and their values."""

def rope_scratch_floats(all_tokens: int, heads: int, size: int) -> int: ...
def rotate(
    device: Device,
    q: Heads,
    k: Heads,
    cos: Capsule,
    sin: Capsule,
    backward: bool,
    stream: int,
    timed: bool,
) -> bool:
    """Launches RoPE, unless a tensor is unaligned. The tables are [batch or 1, tokens, rotary]."""

def zeroed_bytes(device: Device, rows: int, cols: int, group: tuple[int, int]) -> int: ...

class Casts:
    def __init__(self, device: Device, casts: list[Cast]) -> None: ...
    def run(self, stream: int, batched: bool = False, timed: bool = False) -> None:
        """With `batched`, casts share launches, whose tables are held until `Device.finish`."""
