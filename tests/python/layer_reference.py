"""Each recipe's three products, in FP64, of the operands as the recipe casts them."""

from functools import partial

import numpy as np
import pytest

import reference
from reference import DTYPES, matrix, normal, sqnr_db


def fp8(granularity, format="e4m3", pow2=False):
    def cast(x):
        return reference.quantize(x, format, granularity, pow2).values if x.size else x

    return cast


def bf16(x):
    return x.astype(DTYPES["bf16"])


def exact(x):
    return x


_WHOLE, _WHOLE_G = fp8("tensor"), fp8("tensor", "e5m2")
_ROWS, _COLUMNS = fp8("row", pow2=True), fp8("column", pow2=True)
_TILES = fp8("128x128")
_TENSORWISE = (_WHOLE, _WHOLE), (_WHOLE_G, _WHOLE), (_WHOLE_G, _WHOLE)
# The casts of X and W for Y, of G and W for dX, and of G and X for dW.
CASTS = {
    "delayed": _TENSORWISE,
    "tensorwise": _TENSORWISE,
    "rowwise": ((_ROWS, _ROWS), (_ROWS, _COLUMNS), (_COLUMNS, _COLUMNS)),
    "rowwise_with_gw_hp": ((_ROWS, _ROWS), (_ROWS, fp8("tensor", pow2=True)), (bf16, bf16)),
    "blockwise": ((fp8("1x128"), _TILES), (fp8("1x128"), _TILES), (fp8("128x1"), fp8("128x1"))),
    "bf16": ((bf16, bf16),) * 3,
}
RECIPES = list(CASTS)
CASTS["exact"] = ((exact, exact),) * 3
NAMES = "Y", "dX", "dW", "db"

every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def _operands(casts, *tensors):
    return (cast(matrix(t)).astype(np.float64) for cast, t in zip(casts, tensors, strict=True))


def forward(recipe, x, weight, bias=None):
    a, b = _operands(CASTS[recipe][0], x, weight)
    y = (a @ b.T).reshape(*x.shape[:-1], len(weight))
    return y if bias is None else y + bias.astype(np.float64)


def backward(recipe, x, weight, dy):
    """dX, dW and db."""
    g, w = _operands(CASTS[recipe][1], dy, weight)
    g_for_dw, a = _operands(CASTS[recipe][2], dy, x)
    return (g @ w).reshape(x.shape), g_for_dw.T @ a, matrix(dy).astype(np.float64).sum(axis=0)


def both(recipe, x, weight, bias, dy):
    """Y, dX, dW and db; db is None without a bias."""
    dx, dw, db = backward(recipe, x, weight, dy)
    return forward(recipe, x, weight, bias), dx, dw, None if bias is None else db


def operands(m, k, n, dtype="bf16", seed=0):
    """X, W, b and G."""
    make = partial(normal, dtype=dtype)
    return (
        make((m, k), seed=seed),
        make((n, k), std=k**-0.5, seed=seed + 100),
        make(n, seed=seed + 200),
        make((m, n), seed=seed + 300),
    )


def run(fc, x, dy):
    """The server's Y, dX, dW and db."""
    return fc.forward(x), *fc.backward(dy)


def assert_accurate(actual, expected):
    """The bar against the products of the dequantized operands."""
    for name, ours, theirs in zip(NAMES, actual, expected, strict=True):
        if theirs is None:
            assert ours is None, name
        else:
            assert ours.shape == theirs.shape, name
            assert sqnr_db(theirs, ours) >= 50, name


def assert_all_identical(actual, expected):
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        reference.assert_identical(ours, theirs, f"result {index}")
