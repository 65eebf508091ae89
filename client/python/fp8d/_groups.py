"""How a granularity tiles a matrix into groups that share a scale."""

from typing import Any

from numpy.typing import NDArray

from fp8d._tensors import Shape, fold

# A group's height and width; None spans the matrix.
GROUP_SHAPES: dict[str, tuple[int | None, int | None]] = {
    "tensor": (None, None),
    "row": (1, None),
    "column": (None, 1),
    "1x128": (1, 128),
    "128x1": (128, 1),
    "128x128": (128, 128),
    "mx": (1, 32),
}


def table_shape(shape: Shape, granularity: str) -> tuple[int, int]:
    """The groups down and across a tensor of `shape`."""
    (rows, columns), (height, width) = fold(shape), GROUP_SHAPES[granularity]
    return -(-rows // height) if height else 1, -(-columns // width) if width else 1


def spread(table: NDArray[Any], shape: Shape, granularity: str) -> NDArray[Any]:
    """Repeats one value a group until it broadcasts against the folded matrix."""
    (rows, columns), (height, width) = fold(shape), GROUP_SHAPES[granularity]
    table = table.reshape(table_shape(shape, granularity))
    if height and height > 1:
        table = table.repeat(height, axis=0)[:rows]
    if width and width > 1:
        table = table.repeat(width, axis=1)[:, :columns]
    return table
